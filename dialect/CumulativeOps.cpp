#include "dialect/CumulativeOps.h"

#include "dialect/MapTensors.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"

using namespace mlir;

namespace attn {

Cumulative::Cumulative(Operation *op) {
  auto read = [&](auto own) {
    input = own.getInput();
    axis = own.getAxisAttr().getInt();
    isExclusive = own.getExclusive();
    isReversed = own.getReverse();
  };
  isProduct = isa<CumProdOp>(op);
  isProduct ? read(cast<CumProdOp>(op)) : read(cast<CumSumOp>(op));
}

static LogicalResult stateCumulative(Operation *op, ShapeFacts &facts) {
  Cumulative own(op);
  // C1
  if (own.axis < 0 || own.axis >= rankOf(own.input))
    return op->emitOpError("has no dimension ")
           << own.axis << " among " << rankOf(own.input);
  return facts.give(formulasOf(own.input));
}

/// The difference of two long sums would be noise in their own type.
static Type getTotalType(Builder &b, Type element) {
  if (!isa<FloatType>(element))
    return element;
  return element.getIntOrFloatBitWidth() < 32 ? b.getF32Type() : b.getF64Type();
}

/// Each element folds its own prefix, which attn-distribute does in linear
/// time.
static Value foldPrefixes(Builder &b, const Cumulative &op) {
  Type element = getElementTypeOrSelf(op.input);
  Type wide = getTotalType(b, element);
  Loops kept = loopsOf(op.input), terms = kept;
  terms[op.axis] = std::ssize(kept);
  Indexed start = fillAlong(b, op.input, kept, wide, op.isProduct);
  Value totals = mapTensors(b, {{op.input, terms}}, start, [&](Elements x) {
    using enum arith::CmpIPredicate;
    constexpr arith::CmpIPredicate tests[2][2] = {{sle, slt}, {sge, sgt}};
    Expr end = loopIndex(b, op.axis), at = loopIndex(b, terms[op.axis]);
    Expr counts(b, arith::CmpIOp::create(
                       b, tests[op.isReversed][op.isExclusive], at, end));
    Expr term = x[0].to(wide);
    return select(counts, op.isProduct ? x[1] * term : x[1] + term, x[1]);
  });
  if (wide == element)
    return totals;
  return mapTensors(b, whole(totals), whole(createEmptyLike(b, op.input)),
                    [&](Elements x) { return x[0].to(element); });
}

LogicalResult CumSumOp::stateShapes(ShapeFacts &facts) {
  return stateCumulative(*this, facts);
}

LogicalResult CumProdOp::stateShapes(ShapeFacts &facts) {
  return stateCumulative(*this, facts);
}

SmallVector<Value> CumSumOp::decompose(Builder &b) {
  return {foldPrefixes(b, Cumulative(*this))};
}

SmallVector<Value> CumProdOp::decompose(Builder &b) {
  return {foldPrefixes(b, Cumulative(*this))};
}

} // namespace attn
