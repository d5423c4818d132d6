#include "dialect/Expr.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace attn {
namespace {

bool isFloat(Type type) { return isa<FloatType>(getElementTypeOrSelf(type)); }

Type withElement(Type type, Type element) {
  auto vector = dyn_cast<VectorType>(type);
  return vector ? vector.clone(element) : element;
}

template <typename Op, typename... Arguments>
Expr emit(Builder &b, Arguments... arguments) {
  return {b, b.createOrFold<Op>(arguments...)};
}

/// The terms as values of one type: a vector's, if there is one among them.
Exprs unify(ArrayRef<Term> terms) {
  const Expr *model = nullptr;
  for (const Term &term : terms)
    if (term.expr() && (!model || isa<VectorType>(term.expr()->type())))
      model = term.expr();
  assert(model && "one operand must be an Expr");
  return llvm::map_to_vector<4>(terms, [&](const Term &term) {
    return term.materialize(model->builder(), model->type());
  });
}

template <typename IntegerOp, typename FloatOp = IntegerOp>
Expr binary(Term lhs, Term rhs) {
  Exprs x = unify({lhs, rhs});
  return isFloat(x[0].type())
             ? emit<FloatOp>(x[0].builder(), x[0].value(), x[1].value())
             : emit<IntegerOp>(x[0].builder(), x[0].value(), x[1].value());
}

Expr compare(arith::CmpIPredicate onIntegers, arith::CmpFPredicate onFloats,
             Term lhs, Term rhs) {
  Exprs x = unify({lhs, rhs});
  Builder &b = x[0].builder();
  return isFloat(x[0].type())
             ? emit<arith::CmpFOp>(b, onFloats, x[0].value(), x[1].value())
             : emit<arith::CmpIOp>(b, onIntegers, x[0].value(), x[1].value());
}

} // namespace

std::optional<int64_t> Expr::asConstant() const {
  APInt number;
  if (!matchPattern(ssa, m_ConstantInt(&number)))
    return std::nullopt;
  return number.getBitWidth() == 1 ? static_cast<int64_t>(number.isOne())
                                   : number.getSExtValue();
}

Expr Expr::like(double number) const {
  return constant(*emitter, type(), number);
}

Expr Expr::to(Type elementType) const {
  Builder &b = *emitter;
  Type from = getElementTypeOrSelf(type());
  Type result = withElement(type(), elementType);
  if (from == elementType)
    return *this;
  if (from.isInteger(1))
    return select(*this, constant(b, result, 1), 0);
  if (from.isIndex() || elementType.isIndex())
    return isFloat(from) || isFloat(elementType)
               ? toI64().to(elementType)
               : emit<arith::IndexCastOp>(b, result, ssa);
  if (isFloat(from) != isFloat(elementType))
    return isFloat(from) ? emit<arith::FPToSIOp>(b, result, ssa)
                         : emit<arith::SIToFPOp>(b, result, ssa);
  unsigned fromBits = from.getIntOrFloatBitWidth();
  unsigned toBits = elementType.getIntOrFloatBitWidth();
  if (!isFloat(from))
    return fromBits < toBits ? emit<arith::ExtSIOp>(b, result, ssa)
                             : emit<arith::TruncIOp>(b, result, ssa);
  if (fromBits == toBits)
    return toF32().to(elementType);
  return fromBits < toBits ? emit<arith::ExtFOp>(b, result, ssa)
                           : emit<arith::TruncFOp>(b, result, ssa);
}

Expr Expr::shapedAs(Type other) const {
  if (!isa<VectorType>(other) || isa<VectorType>(type()))
    return *this;
  return emit<vector::BroadcastOp>(*emitter, withElement(other, type()), ssa);
}

Expr Term::materialize(Builder &b, Type type) const {
  if (expr())
    return expr()->shapedAs(type);
  Type element = getElementTypeOrSelf(type);
  const int64_t *whole = std::get_if<int64_t>(&term);
  double real = whole ? static_cast<double>(*whole) : std::get<double>(term);
  TypedAttr attr;
  if (isFloat(type))
    attr = b.getFloatAttr(element, real);
  else
    attr =
        b.getIntegerAttr(element, whole ? *whole : static_cast<int64_t>(real));
  if (auto vector = dyn_cast<VectorType>(type))
    attr = SplatElementsAttr::get(vector, Attribute(attr));
  return {b, arith::ConstantOp::create(b, attr)};
}

Expr constant(Builder &b, Type type, Term number) {
  return number.materialize(b, type);
}
Expr indexConstant(Builder &b, int64_t number) {
  return constant(b, b.getIndexType(), number);
}
Expr i32Constant(Builder &b, int64_t number) {
  return constant(b, b.getI32Type(), number);
}
Expr f32Constant(Builder &b, double number) {
  return constant(b, b.getF32Type(), number);
}

Exprs wrap(Builder &b, ValueRange values) {
  return llvm::map_to_vector<4>(values, [&](Value v) { return Expr(b, v); });
}
SmallVector<Value> unwrap(ArrayRef<Expr> exprs) {
  return {exprs.begin(), exprs.end()};
}

Expr operator+(Term lhs, Term rhs) {
  return binary<arith::AddIOp, arith::AddFOp>(lhs, rhs);
}
Expr operator-(Term lhs, Term rhs) {
  return binary<arith::SubIOp, arith::SubFOp>(lhs, rhs);
}
Expr operator*(Term lhs, Term rhs) {
  return binary<arith::MulIOp, arith::MulFOp>(lhs, rhs);
}
Expr operator/(Term lhs, Term rhs) {
  return binary<arith::DivUIOp, arith::DivFOp>(lhs, rhs);
}
Expr operator%(Term lhs, Term rhs) { return binary<arith::RemUIOp>(lhs, rhs); }
Expr operator&(Term lhs, Term rhs) { return binary<arith::AndIOp>(lhs, rhs); }
Expr operator|(Term lhs, Term rhs) { return binary<arith::OrIOp>(lhs, rhs); }
Expr operator^(Term lhs, Term rhs) { return binary<arith::XOrIOp>(lhs, rhs); }
Expr operator<<(Term lhs, Term rhs) { return binary<arith::ShLIOp>(lhs, rhs); }
Expr operator>>(Term lhs, Term rhs) { return binary<arith::ShRUIOp>(lhs, rhs); }

Expr operator<(Term lhs, Term rhs) {
  return compare(arith::CmpIPredicate::slt, arith::CmpFPredicate::OLT, lhs,
                 rhs);
}
Expr operator<=(Term lhs, Term rhs) {
  return compare(arith::CmpIPredicate::sle, arith::CmpFPredicate::OLE, lhs,
                 rhs);
}
Expr operator>(Term lhs, Term rhs) { return rhs < lhs; }
Expr operator>=(Term lhs, Term rhs) { return rhs <= lhs; }
Expr equal(Term lhs, Term rhs) {
  return compare(arith::CmpIPredicate::eq, arith::CmpFPredicate::OEQ, lhs, rhs);
}
Expr notEqual(Term lhs, Term rhs) {
  return compare(arith::CmpIPredicate::ne, arith::CmpFPredicate::UNE, lhs, rhs);
}

Expr operator-(Expr operand) {
  return isFloat(operand.type())
             ? emit<arith::NegFOp>(operand.builder(), operand.value())
             : 0 - operand;
}
Expr operator!(Expr operand) { return operand ^ 1; }

Expr min(Term lhs, Term rhs) {
  return binary<arith::MinSIOp, arith::MinNumFOp>(lhs, rhs);
}
Expr max(Term lhs, Term rhs) {
  return binary<arith::MaxSIOp, arith::MaxNumFOp>(lhs, rhs);
}
Expr clamp(Term operand, Term lowest, Term highest) {
  return max(min(operand, highest), lowest);
}
Expr ceilDiv(Term lhs, Term rhs) {
  Exprs x = unify({lhs, rhs});
  return (x[0] + (x[1] - 1)) / x[1];
}

Expr fma(Term a, Term b, Term c) {
  Exprs x = unify({a, b, c});
  return emit<math::FmaOp>(x[0].builder(), x[0].value(), x[1].value(),
                           x[2].value());
}

Expr select(Expr condition, Term ifTrue, Term ifFalse) {
  Exprs x = unify({ifTrue, ifFalse});
  return emit<arith::SelectOp>(condition.builder(), condition.value(),
                               x[0].shapedAs(condition.type()).value(),
                               x[1].shapedAs(condition.type()).value());
}

Expr exp2(Expr operand) {
  return emit<math::Exp2Op>(operand.builder(), operand.value(),
                            arith::FastMathFlags::afn);
}

} // namespace attn
