#include "dialect/NumberFormat.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace attn {

bool isFloat8(Type type) {
  return isa<Float8E4M3FNType, Float8E5M2Type>(getElementTypeOrSelf(type));
}

template <typename Op>
static Expr convert(Expr x, Type element) {
  if (getElementTypeOrSelf(x.type()) == element)
    return x;
  auto vector = dyn_cast<VectorType>(x.type());
  return {x.builder(), x.builder().createOrFold<Op>(
                           vector ? vector.clone(element) : element, x)};
}

Expr reinterpret(Expr x, Type element) {
  return convert<arith::BitcastOp>(x, element);
}

Expr extendUnsigned(Expr x, Type element) {
  return convert<arith::ExtUIOp>(x, element);
}

FloatType NumberFormat::getFloatType(MLIRContext *context) const {
  if (fractionBits == ofE4M3().fractionBits)
    return Float8E4M3FNType::get(context);
  return Float8E5M2Type::get(context);
}

Expr NumberFormat::decode(Expr word, Expr place) const {
  Builder &b = word.builder();
  if (isFloat())
    return reinterpret(word, getFloatType(b.getContext())).toF32();
  if (perWord() == 1 && lowest < 0)
    return word.toI32();
  Expr field = extendUnsigned(word, b.getI32Type());
  if (perWord() == 1)
    return field;
  field = (field >> (place.toI32() * bits)) & ((1 << bits) - 1);
  int sign = 1 << (bits - 1);
  return lowest < 0 ? (field ^ sign) - sign : field;
}

Expr NumberFormat::round(Expr x, Expr zero, bool saturates) const {
  Builder &b = x.builder();
  if (!isFloat()) {
    Expr whole(b, math::RoundEvenOp::create(b, x.value()));
    return clamp(whole + zero, lowest, highest).toI32();
  }
  if (!matchPattern(zero.value(), m_AnyZeroFloat()))
    x = x + zero;
  // Comparisons let NaN pass.
  if (saturates) {
    x = select(x > highest, highest, x);
    x = select(x < lowest, lowest, x);
  }
  return x.to(getFloatType(b.getContext()));
}

Expr restore(Expr number, Expr scale, Expr zero, Type element) {
  Builder &b = number.builder();
  Type wide = scale.type().isF64() ? b.getF64Type() : b.getF32Type();
  Type exact = isa<FloatType>(zero.type()) ? wide : b.getI32Type();
  number = number.to(exact);
  number = (number - zero.to(exact)).to(wide);
  return (number * scale.to(wide)).to(element);
}

} // namespace attn
