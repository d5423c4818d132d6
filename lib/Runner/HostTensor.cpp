#include "lib/Runner/HostTensor.h"

#include "llvm/ADT/APFloat.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/CheckedArithmetic.h"

#include <fmt/ranges.h>

using namespace llvm;

namespace attn {

ArrayRef<ElementType> ElementType::all() {
  // NumPy has no bfloat16; it saves that of ml_dtypes as two raw bytes, and
  // float8_e4m3fn as one.
  static constexpr ElementType types[] = {
      {ATTN_F32, 4, "f32", "float32", "f4", "F32", 0x1p-23},
      {ATTN_F16, 2, "f16", "float16", "f2", "F16", 0x1p-10},
      {ATTN_BF16, 2, "bf16", "bfloat16", "V2", "BF16", 0x1p-7},
      {ATTN_F64, 8, "f64", "float64", "f8", "F64", 0x1p-52},
      {ATTN_BOOL, 1, "i1", "bool", "b1", "BOOL", 0},
      {ATTN_I8, 1, "i8", "int8", "i1", "I8", 0},
      {ATTN_I16, 2, "i16", "int16", "i2", "I16", 0},
      {ATTN_I32, 4, "i32", "int32", "i4", "I32", 0},
      {ATTN_I64, 8, "i64", "int64", "i8", "I64", 0},
      {ATTN_U8, 1, "ui8", "uint8", "u1", "U8", 0},
      {ATTN_F8E4M3FN, 1, "f8E4M3FN", "float8_e4m3fn", "V1", "F8_E4M3", 0x1p-3},
      {ATTN_F8E5M2, 1, "f8E5M2", "float8_e5m2", "f1", "F8_E5M2", 0x1p-2}};
  return types;
}

const ElementType &ElementType::of(int32_t dtype) {
  return all()[dtype - ATTN_F32];
}

const fltSemantics &ElementType::semantics() const {
  return dtype == ATTN_F16        ? APFloat::IEEEhalf()
         : dtype == ATTN_BF16     ? APFloat::BFloat()
         : dtype == ATTN_F8E4M3FN ? APFloat::Float8E4M3FN()
         : dtype == ATTN_F8E5M2   ? APFloat::Float8E5M2()
         : dtype == ATTN_F32      ? APFloat::IEEEsingle()
                                  : APFloat::IEEEdouble();
}

/// A double holds every integer of a type that an i64 would be narrowed to.
std::optional<uint64_t> ElementType::encode(double number) const {
  if (epsilon == 0) {
    double values = std::ldexp(1, static_cast<int>(8 * bytes));
    double lowest = numpy.starts_with("uint") ? 0 : -values / 2;
    if (number < lowest || number >= lowest + values)
      return std::nullopt;
    return static_cast<int64_t>(number);
  }
  APFloat rounded(number);
  bool isInexact = false;
  if (rounded.convert(semantics(), APFloat::rmNearestTiesToEven, &isInexact) &
      APFloat::opOverflow)
    return std::nullopt;
  return rounded.bitcastToAPInt().getZExtValue();
}

Expected<size_t> HostTensor::bytesFor(const ElementType &type,
                                      ArrayRef<int64_t> sizes) {
  if (sizes.size() > ATTN_MAX_RANK)
    return runError("the tensor has {} dimensions; the limit is {}",
                    sizes.size(), ATTN_MAX_RANK);
  // Empty dimensions count as 1 here, because strides multiply the others.
  std::optional<int64_t> bytes = type.bytes;
  for (int64_t size : sizes) {
    if (size < 0 || size > ATTN_MAX_SIZE)
      return runError("shape [{}] has a size outside 0 to {}",
                      fmt::join(sizes, ", "), ATTN_MAX_SIZE);
    bytes = checkedMul(*bytes, std::max<int64_t>(size, 1));
    if (!bytes)
      return runError("shape [{}] is too large", fmt::join(sizes, ", "));
  }
  return is_contained(sizes, 0) ? 0 : *bytes;
}

Expected<HostTensor> HostTensor::allocate(const ElementType &type,
                                          ArrayRef<int64_t> sizes,
                                          Order order) {
  Expected<size_t> bytes = bytesFor(type, sizes);
  if (!bytes)
    return bytes.takeError();

  HostTensor tensor;
  tensor.layout = order;
  tensor.storage =
      WritableMemoryBuffer::getNewUninitMemBuffer(*bytes, "", Align(64));
  if (!tensor.storage)
    return runError("no memory for the {} bytes of a tensor of shape [{}]",
                    *bytes, fmt::join(sizes, ", "));

  attn_tensor &view = tensor.view;
  view.data = tensor.storage->getBufferStart();
  view.dtype = type.dtype;
  view.rank = static_cast<int32_t>(sizes.size());
  int64_t stride = 1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    size_t dim = order == Order::Fortran ? i : sizes.size() - 1 - i;
    view.sizes[dim] = sizes[dim];
    view.strides[dim] = stride;
    stride *= std::max<int64_t>(sizes[dim], 1);
  }
  return tensor;
}

Expected<HostTensor> HostTensor::copy(StringRef data, const ElementType &type,
                                      ArrayRef<int64_t> sizes, Order order) {
  Expected<size_t> bytes = bytesFor(type, sizes);
  if (!bytes)
    return bytes.takeError();
  if (data.size() != *bytes)
    return runError("{}: {} of shape [{}] takes {} bytes, but there are {}",
                    data.size() < *bytes ? "truncated" : "too much data",
                    type.numpy, fmt::join(sizes, ", "), *bytes, data.size());

  Expected<HostTensor> tensor = allocate(type, sizes, order);
  if (!tensor)
    return tensor.takeError();
  if (type.dtype == ATTN_BOOL)
    llvm::transform(data, tensor->bytes().begin(),
                    [](char byte) { return byte != 0; });
  else
    llvm::copy(data, tensor->bytes().begin());
  return tensor;
}

double HostTensor::operator[](size_t position) const {
  auto load = [&]<typename T>(T) {
    return static_cast<const T *>(view.data)[position];
  };
  switch (type().dtype) {
  case ATTN_F32:
    return load(float());
  case ATTN_F16:
  case ATTN_BF16:
    return APFloat(type().semantics(), APInt(16, load(uint16_t())))
        .convertToDouble();
  case ATTN_F8E4M3FN:
  case ATTN_F8E5M2:
    return APFloat(type().semantics(), APInt(8, load(uint8_t())))
        .convertToDouble();
  case ATTN_F64:
    return load(double());
  case ATTN_BOOL:
  case ATTN_I8:
    return load(int8_t());
  case ATTN_I16:
    return load(int16_t());
  case ATTN_I32:
    return load(int32_t());
  case ATTN_I64:
    return static_cast<double>(load(int64_t()));
  case ATTN_U8:
    return load(uint8_t());
  }
  llvm_unreachable("unknown element type");
}

} // namespace attn
