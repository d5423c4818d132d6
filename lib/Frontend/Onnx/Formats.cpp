#include "lib/Frontend/Onnx/Formats.h"

#include "lib/Frontend/Onnx/Node.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn::import {

using enum DataType;

static constexpr Format kFormats[] = {
    {UInt2, "UINT2", 2, 0, 3},
    {Int2, "INT2", 2, -2, 1},
    {UInt4, "UINT4", 4, 0, 15},
    {Int4, "INT4", 4, -8, 7},
    {UInt8, "UINT8", 8, 0, UINT8_MAX},
    {Int8, "INT8", 8, INT8_MIN, INT8_MAX},
    {UInt16, "UINT16", 16, 0, UINT16_MAX},
    {Int16, "INT16", 16, INT16_MIN, INT16_MAX},
    {Float8E4M3, "FLOAT8E4M3FN", 8, -448, 448, 3},
    {Float8E5M2, "FLOAT8E5M2", 8, -57344, 57344, 2},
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

Type Format::heldType(mlir::Builder &b) const {
  if (isFloat())
    return b.getF32Type();
  return b.getIntegerType(std::max(lowest < 0 ? bits : 2 * bits, 8));
}

static Expr reinterpret(Expr x, Type type) {
  return {x.builder(), x.builder().createOrFold<arith::BitcastOp>(type, x)};
}

/// Moves the fields to where f16 has them, which covers subnormals too.
static Expr decodeFloat(DataType type, Expr byte) {
  Builder &b = byte.builder();
  auto asHalf = [&](Expr bits) {
    return reinterpret(bits.to(b.getI16Type()), b.getF16Type()).toF32();
  };
  if (type == Float8E5M2)
    return asHalf(byte << 8);
  Expr sign = (byte & 0x80) << 8, rest = byte & 0x7f;
  // The exponent's bias is 7, and that of f16 is 15.
  Expr number = asHalf(sign | (rest << 7)) * 0x1p8;
  return select(equal(rest, 0x7f), NAN, number);
}

Expr Format::decode(Expr word, Expr place) const {
  Expr field = word.toI32();
  if (perWord() > 1)
    field = field >> (place.toI32() * bits);
  field = field & ((1 << bits) - 1);
  if (isFloat())
    return decodeFloat(type, field);
  if (int sign = 1 << (bits - 1); lowest < 0)
    field = (field ^ sign) - sign;
  return field.to(heldType(word.builder()));
}

Expr Format::round(Expr x, Expr zero, bool saturates) const {
  Builder &b = x.builder();
  if (!isFloat())
    return clamp(apply<math::RoundEvenOp>(x) + zero, lowest, highest)
        .to(heldType(b));

  x = x + zero;
  // This keeps the arithmetic finite, and what overflows still does.
  Expr bounded = maximum(x, x.like(2 * lowest));
  bounded = minimum(bounded, x.like(2 * highest));
  constexpr int32_t kExponentOfF32 = 0x7f800000;
  Expr power = reinterpret(
      reinterpret(bounded, b.getI32Type()) & kExponentOfF32, x.type());
  int bias = (1 << (bits - fractionBits - 2)) - 1;
  Expr step = max(power, std::ldexp(1, 1 - bias)) / (1 << fractionBits);
  Expr nearest = apply<math::RoundEvenOp>(bounded / step) * step;
  double beyond = saturates ? highest : type == Float8E5M2 ? INFINITY : NAN;
  Expr overflows = magnitude(nearest) > highest;
  return select(overflows, apply<math::CopySignOp>(x.like(beyond), x), nearest);
}

} // namespace attn::import
