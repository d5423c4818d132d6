#include "lib/Backend/Shared/Dependences.h"

#include "dialect/Axes.h"
#include "dialect/GradientOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

Dependences::Dependences(Region &region, unsigned rank, size_t captures,
                         bool hasHeads)
    : region(region) {
  if (region.empty())
    return;
  auto own = region.getArguments().drop_back(captures);
  for (Value score : own.drop_back(rank))
    known[score] = {.score = true};
  key = own.back();
  known[key] = {.key = true, .slopes = std::pair(1, 0)};
  known[atRows(own)] = {.query = true, .slopes = std::pair(0, 1)};
  if (hasHeads)
    known[atHeads(own)] = {.head = true};
  for (Operation &inner : region.front())
    for (Value result : inner.getResults()) {
      Dependence dependence = combine(inner);
      known[result] = dependence;
    }
}

static bool isFunction(Operation &op) {
  // Vectors have no product of 64 bits, which a hash takes.
  if (APInt factor; isa<arith::MulIOp>(op) &&
                    matchPattern(op.getOperand(1), m_ConstantInt(&factor)))
    return !factor.isSignedIntN(32);
  if (isa<arith::DivSIOp, arith::DivUIOp, arith::FloorDivSIOp,
          arith::CeilDivSIOp, arith::RemSIOp, arith::RemUIOp>(op))
    return !matchPattern(op.getOperand(1), m_Constant());
  return isa<arith::DivFOp>(op) || (isa<math::MathDialect>(op.getDialect()) &&
                                    !isa<math::AbsFOp, math::AbsIOp>(op));
}

Dependence Dependences::of(ValueRange values) const {
  Dependence all;
  for (Dependence part :
       llvm::map_range(values, [&](Value value) { return of(value); })) {
    all.score |= part.score;
    all.key |= part.key;
    all.query |= part.query;
    all.head |= part.head;
    all.reads = std::min(all.reads + part.reads, 2);
    all.hasFunction |= part.hasFunction;
    if (!part.isOnDiagonals())
      all.slopes.reset();
  }
  return all;
}

Dependence Dependences::combine(Operation &op) const {
  Dependence all = of(op.getOperands());
  all.reads = std::min(all.reads + isa<ReadOp>(op), 2);
  all.hasFunction |= isFunction(op);
  if (all.slopes)
    return all;
  // A coordinate is the same number in any wider type.
  if (isa<arith::ExtSIOp, arith::IndexCastOp>(op) &&
      isa<BlockArgument>(op.getOperand(0)))
    all.slopes = of(op.getOperand(0)).slopes;
  if (isa<arith::AddIOp, arith::SubIOp>(op)) {
    auto lhs = of(op.getOperand(0)).slopes, rhs = of(op.getOperand(1)).slopes;
    int64_t sign = isa<arith::AddIOp>(op) ? 1 : -1;
    constexpr int64_t steepest = 16;
    if (lhs && rhs && std::abs(lhs->first) + std::abs(lhs->second) < steepest)
      all.slopes = {lhs->first + sign * rhs->first,
                    lhs->second + sign * rhs->second};
  }
  return all;
}

SmallVector<Value> Dependences::findLargest(function_ref<bool(Value)> wanted,
                                            ArrayRef<Value> skipped) const {
  SetVector<Value> reached;
  if (!region.empty())
    reached.insert_range(region.front().back().getOperands());
  for (AccumulateOp add : region.getOps<AccumulateOp>())
    reached.insert_range(add.getOperands());
  SmallVector<Value> found;
  for (size_t i = 0; i < reached.size(); ++i) {
    Operation *op = reached[i].getDefiningOp();
    if (!op || llvm::is_contained(skipped, reached[i]))
      continue;
    if (wanted(reached[i]))
      found.push_back(reached[i]);
    else
      reached.insert_range(op->getOperands());
  }
  return found;
}

} // namespace attn
