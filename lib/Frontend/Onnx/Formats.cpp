#include "lib/Frontend/Onnx/Formats.h"

using namespace mlir;

namespace attn::import {

using enum DataType;

static constexpr Format kFormats[] = {
    {NumberFormat::ofUnsigned(2), UInt2, "UINT2"},
    {NumberFormat::ofSigned(2), Int2, "INT2"},
    {NumberFormat::ofUnsigned(4), UInt4, "UINT4"},
    {NumberFormat::ofSigned(4), Int4, "INT4"},
    {NumberFormat::ofUnsigned(8), UInt8, "UINT8"},
    {NumberFormat::ofSigned(8), Int8, "INT8"},
    {NumberFormat::ofUnsigned(16), UInt16, "UINT16"},
    {NumberFormat::ofSigned(16), Int16, "INT16"},
    {NumberFormat::ofE4M3(), Float8E4M3, "FLOAT8E4M3FN"},
    {NumberFormat::ofE5M2(), Float8E5M2, "FLOAT8E5M2"},
};

const Format *Format::find(int64_t dataType) {
  const Format *found = llvm::find_if(kFormats, [&](const Format &format) {
    return static_cast<int64_t>(format.type) == dataType;
  });
  return found == std::end(kFormats) ? nullptr : found;
}

const Format &Format::get(DataType type) {
  return *find(static_cast<int64_t>(type));
}

bool Format::isOrdinary() const {
  return type == UInt8 || type == Int8 || type == Int16;
}

Type Format::wordType(mlir::Builder &b) const {
  return b.getIntegerType(std::max(bits, 8));
}

Type Format::declaredType(mlir::Builder &b) const {
  return isFloat() ? getFloatType(b.getContext()) : wordType(b);
}

Type Format::heldType(mlir::Builder &b) const {
  if (isFloat())
    return b.getF32Type();
  return b.getIntegerType(std::max(lowest < 0 ? bits : 2 * bits, 8));
}

Expr Format::decodeHeld(Expr word, Expr place) const {
  return decode(word, place).to(heldType(word.builder()));
}

Expr Format::roundHeld(Expr x, Expr zero, bool saturates) const {
  return round(x, zero, saturates).to(heldType(x.builder()));
}

} // namespace attn::import
