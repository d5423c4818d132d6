// Typed views of memory, for the C++ wrappers that attn-compile generates.

#ifndef ATTN_CALL_H
#define ATTN_CALL_H

#include "attn/Runtime.h"

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <tuple>
#include <type_traits>

namespace attn {

/// The bits of a 16-bit float. C++20 has no such type.
struct F16 {
  uint16_t bits;
};
struct BF16 {
  uint16_t bits;
};
/// The same for the floats of one byte.
struct F8E4M3FN {
  uint8_t bits;
};
struct F8E5M2 {
  uint8_t bits;
};

template <std::size_t Rank>
using Sizes = std::array<int64_t, Rank>;

/// Memory that someone else owns: the host's for a CPU kernel, the device's for
/// a GPU kernel. Strides count elements.
template <typename T, std::size_t Rank>
class View {
public:
  /// Dense, with the last dimension innermost.
  View(T *data, const Sizes<Rank> &sizes) : data(data), sizes(sizes) {
    int64_t stride = 1;
    for (std::size_t axis = Rank; axis-- > 0; stride *= sizes[axis])
      strides[axis] = stride;
  }
  View(T *data, const Sizes<Rank> &sizes, const Sizes<Rank> &strides)
      : data(data), sizes(sizes), strides(strides) {}

  template <typename U>
    requires std::is_same_v<T, const U>
  View(const View<U, Rank> &other)
      : View(other.data, other.sizes, other.strides) {}

  template <typename... Indices>
    requires(sizeof...(Indices) == Rank)
  T &operator()(Indices... indices) const {
    [[maybe_unused]] std::size_t axis = 0;
    int64_t offset = 0;
    ((offset += static_cast<int64_t>(indices) * strides[axis++]), ...);
    return data[offset];
  }

  /// The number of elements.
  int64_t size() const {
    int64_t count = 1;
    for (int64_t size : sizes)
      count *= size;
    return count;
  }

  T *data;
  Sizes<Rank> sizes, strides;
};

/// A dense tensor in host memory that it owns. It starts as zeros.
template <typename T, std::size_t Rank>
class Array : public View<T, Rank> {
public:
  explicit Array(const Sizes<Rank> &sizes)
      : View<T, Rank>(nullptr, sizes),
        storage(std::make_unique<T[]>(this->size())) {
    this->data = storage.get();
  }

  T *begin() const { return this->data; }
  T *end() const { return this->data + this->size(); }

private:
  std::unique_ptr<T[]> storage;
};

/// A kernel's failure, with its message.
class KernelError : public std::runtime_error {
public:
  explicit KernelError(const attn_status &status)
      : std::runtime_error(status.message),
        code(static_cast<attn_code>(status.code)) {}

  attn_code code;
};

namespace detail {

constexpr attn_dtype dtypeOf(const float *) { return ATTN_F32; }
constexpr attn_dtype dtypeOf(const F16 *) { return ATTN_F16; }
constexpr attn_dtype dtypeOf(const BF16 *) { return ATTN_BF16; }
constexpr attn_dtype dtypeOf(const double *) { return ATTN_F64; }
constexpr attn_dtype dtypeOf(const bool *) { return ATTN_BOOL; }
constexpr attn_dtype dtypeOf(const int8_t *) { return ATTN_I8; }
constexpr attn_dtype dtypeOf(const int16_t *) { return ATTN_I16; }
constexpr attn_dtype dtypeOf(const int32_t *) { return ATTN_I32; }
constexpr attn_dtype dtypeOf(const int64_t *) { return ATTN_I64; }
constexpr attn_dtype dtypeOf(const uint8_t *) { return ATTN_U8; }
constexpr attn_dtype dtypeOf(const F8E4M3FN *) { return ATTN_F8E4M3FN; }
constexpr attn_dtype dtypeOf(const F8E5M2 *) { return ATTN_F8E5M2; }

/// An argument of a C function, which lives as long as the call.
struct Descriptor {
  template <typename T, std::size_t Rank>
  explicit Descriptor(const View<T, Rank> &view)
      : tensor{const_cast<std::remove_const_t<T> *>(view.data),
               dtypeOf(view.data),
               Rank,
               {},
               {}} {
    std::copy(view.sizes.begin(), view.sizes.end(), tensor.sizes);
    std::copy(view.strides.begin(), view.strides.end(), tensor.strides);
  }
  template <typename T>
    requires requires(const T *scalar) { dtypeOf(scalar); }
  explicit Descriptor(const T &scalar)
      : Descriptor(View<const T, 0>(&scalar, {})) {}

  operator const attn_tensor *() const { return &tensor; }

  attn_tensor tensor;
};

inline void check(const attn_status &status) {
  if (status.code != ATTN_OK)
    throw KernelError(status);
}

/// One result as itself, and several as a tuple.
template <typename... Results>
auto unwrap(std::tuple<Results...> results) {
  if constexpr (sizeof...(Results) == 1)
    return std::get<0>(std::move(results));
  else
    return results;
}

template <std::size_t Rank>
Sizes<Rank> sizesOf(const attn_tensor &tensor) {
  Sizes<Rank> sizes = {};
  std::copy_n(tensor.sizes, Rank, sizes.begin());
  return sizes;
}

void run(auto *kernel, const attn_context *context, const auto &...arguments) {
  check(kernel(context, Descriptor(arguments)...));
}

template <std::size_t... Ranks>
std::tuple<Sizes<Ranks>...> infer(auto *shapes, const auto &...inputs) {
  return std::apply(
      [&](auto... outputs) {
        check(shapes(Descriptor(inputs)..., &outputs...));
        return std::tuple(sizesOf<Ranks>(outputs)...);
      },
      std::array<attn_tensor, sizeof...(Ranks)>{});
}

template <typename... Ts, std::size_t... Ranks>
auto runInNew(const std::tuple<Sizes<Ranks>...> &sizes, auto *kernel,
              const attn_context *context, const auto &...inputs) {
  auto outputs = std::make_from_tuple<std::tuple<Array<Ts, Ranks>...>>(sizes);
  std::apply(
      [&](const auto &...each) { run(kernel, context, inputs..., each...); },
      outputs);
  return unwrap(std::move(outputs));
}

} // namespace detail
} // namespace attn

#endif // ATTN_CALL_H
