#include "lib/Frontend/Raise/Factors.h"

using namespace mlir;

namespace attn {

std::pair<Element, Element> getFactors(MatmulOp op, ArrayRef<int64_t> at,
                                       int64_t depth) {
  Loops lhs(at), rhs(at);
  atColumns(lhs) = atRows(rhs) = depth;
  if (op.getTransposeRhs())
    std::swap(atRows(rhs), atColumns(rhs));
  return {Element::of(op.getLhs(), lhs), Element::of(op.getRhs(), rhs)};
}

Product Product::of(MatmulOp op) {
  int64_t depth = op.getType().getRank();
  auto [lhs, rhs] = getFactors(op, Element::of(op).at, depth);
  return {*lhs.stored(), *rhs.stored(), depth, op.getType().getElementType()};
}

Element Product::create(Builder &b, ArrayRef<int64_t> loops,
                        bool grouped) const {
  Loops left(loops), right(loops);
  atColumns(left) = atRows(right) = depth;
  if (prefersTranspose())
    std::swap(atRows(right), atColumns(right));
  // A matrix of weights stays a matrix.
  while (right.size() > std::max<size_t>(rhs.at.size(), 2) &&
         !rhs.runsAlong(right.front()))
    right.erase(right.begin());
  Value leftView = arrange(b, lhs, left);
  Value rightView = arrange(b, rhs, right);
  return Element::of(createInferred<MatmulOp>(b, elementType, leftView,
                                              rightView, prefersTranspose(),
                                              grouped),
                     loops);
}

} // namespace attn
