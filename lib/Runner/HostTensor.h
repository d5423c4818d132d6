// A tensor that owns host memory.
#ifndef ATTN_RUNNER_HOSTTENSOR_H
#define ATTN_RUNNER_HOSTTENSOR_H

#include "attn/Runtime.h"

#include "llvm/ADT/APFloat.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

#include <fmt/format.h>

namespace attn {

template <typename... Args>
llvm::Error runError(fmt::format_string<Args...> format, Args &&...args) {
  return llvm::createStringError(
      fmt::format(format, std::forward<Args>(args)...));
}

/// An element type, as each of the formats that we meet spells it.
struct ElementType {
  attn_dtype dtype;
  size_t bytes;
  std::string_view mlir, numpy, npy, safetensors;
  /// The distance from 1 to the next number; 0 for integers.
  double epsilon;

  /// Whether NumPy has it without ml_dtypes.
  bool isInNumPy() const { return epsilon < 0x1p-7; }
  /// Of a floating-point type.
  const llvm::fltSemantics &semantics() const;
  /// The bits of `number`, rounded, if this type has the range for it.
  std::optional<uint64_t> encode(double number) const;

  static llvm::ArrayRef<ElementType> all();
  static const ElementType &of(int32_t dtype);
};

/// A tensor whose elements fill one block of memory, in C or Fortran order.
class HostTensor {
public:
  enum class Order : uint8_t { C, Fortran };

  /// The bytes that such a tensor needs. Fails if the ABI cannot describe it.
  static llvm::Expected<size_t> bytesFor(const ElementType &type,
                                         llvm::ArrayRef<int64_t> sizes);

  /// The elements are left uninitialised.
  static llvm::Expected<HostTensor> allocate(const ElementType &type,
                                             llvm::ArrayRef<int64_t> sizes,
                                             Order order = Order::C);

  /// Copies `data`, which must be exactly as long as the tensor.
  static llvm::Expected<HostTensor> copy(llvm::StringRef data,
                                         const ElementType &type,
                                         llvm::ArrayRef<int64_t> sizes,
                                         Order order = Order::C);

  const attn_tensor &descriptor() const { return view; }
  const ElementType &type() const { return ElementType::of(view.dtype); }
  llvm::ArrayRef<int64_t> sizes() const {
    return {view.sizes, static_cast<size_t>(view.rank)};
  }
  llvm::MutableArrayRef<char> bytes() { return storage->getBuffer(); }
  llvm::StringRef bytes() const { return storage->MemoryBuffer::getBuffer(); }
  Order order() const { return layout; }
  size_t numElements() const { return bytes().size() / type().bytes; }

  /// The element at `position` in memory order.
  double operator[](size_t position) const;

private:
  attn_tensor view = {};
  Order layout = Order::C;
  std::unique_ptr<llvm::WritableMemoryBuffer> storage;
};

} // namespace attn

#endif // ATTN_RUNNER_HOSTTENSOR_H
