// What both ways of calling a kernel from Python share.
#ifndef ATTN_BINDINGS_KERNEL_H
#define ATTN_BINDINGS_KERNEL_H

#include "attn/Compiler.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

namespace attn::python {

namespace nb = nanobind;
using nb::dlpack::dtype_code;

/// Messages quote the graph and its path, which need not be UTF-8.
inline nb::str decode(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(
      text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

[[noreturn]] inline void raise(nb::handle type, std::string_view message) {
  PyErr_SetObject(type.ptr(), decode(message).ptr());
  throw nb::python_error();
}

inline void check(const attn_status &status) {
  if (status.code != ATTN_OK)
    raise(status.code == ATTN_INVALID_ARGUMENT ? PyExc_ValueError
          : status.code == ATTN_OUT_OF_MEMORY  ? PyExc_MemoryError
                                               : PyExc_RuntimeError,
          status.message);
}

template <typename Function>
auto withoutGil(Function function) {
  nb::gil_scoped_release release;
  return function();
}

struct Dtype {
  nb::dlpack::dtype toDlpack() const {
    return {static_cast<uint8_t>(code), bits, 1};
  }

  attn_dtype ours;
  dtype_code code;
  uint8_t bits;
  const char *name;
};

inline constexpr Dtype kDtypes[] = {
    {ATTN_F32, dtype_code::Float, 32, "float32"},
    {ATTN_F16, dtype_code::Float, 16, "float16"},
    {ATTN_BF16, dtype_code::Bfloat, 16, "bfloat16"},
    {ATTN_F64, dtype_code::Float, 64, "float64"},
    {ATTN_BOOL, dtype_code::Bool, 8, "bool"},
    {ATTN_I8, dtype_code::Int, 8, "int8"},
    {ATTN_I16, dtype_code::Int, 16, "int16"},
    {ATTN_I32, dtype_code::Int, 32, "int32"},
    {ATTN_I64, dtype_code::Int, 64, "int64"},
    {ATTN_U8, dtype_code::UInt, 8, "uint8"},
    {ATTN_F8E4M3FN, dtype_code::Float8_E4M3FN, 8, "float8_e4m3fn"},
    {ATTN_F8E5M2, dtype_code::Float8_E5M2, 8, "float8_e5m2"},
};

/// Null if no kernel takes `theirs`.
inline const Dtype *findDtype(nb::dlpack::dtype theirs) {
  const Dtype *dtype = std::ranges::find(kDtypes, theirs, &Dtype::toDlpack);
  return dtype == std::end(kDtypes) ? nullptr : dtype;
}

inline const Dtype &getDtype(int32_t ours) {
  return *std::ranges::find(kDtypes, ours, &Dtype::ours);
}

/// DLPack's DLManagedTensorVersioned, which nanobind keeps private.
struct ManagedTensor {
  static constexpr uint64_t kIsCopied = 2;

  uint32_t major, minor;
  void *context;
  void (*deleter)(void *self);
  uint64_t flags;
  nb::dlpack::dltensor view;
};

class Kernel {
public:
  template <typename Compile>
  Kernel(const std::vector<std::string> &options, bool onGpu, Compile compile)
      : onGpu(onGpu) {
    std::vector<const char *> list(options.size() + 1);
    std::ranges::transform(options, list.begin(), &std::string::c_str);
    handle.reset(withoutGil([&] { return compile(list.data()); }));
  }

  const attn_kernel *get() const { return handle.get(); }
  const attn_signature &signature() const {
    if (const char *error = attn_kernel_error(get()))
      raise(PyExc_ValueError, error);
    return *attn_kernel_signature(get());
  }

  const bool onGpu;

private:
  std::unique_ptr<attn_kernel, void (*)(attn_kernel *)> handle{
      nullptr, attn_kernel_free};
};

void defineShortcuts(nb::module_ &module);

} // namespace attn::python

#endif // ATTN_BINDINGS_KERNEL_H
