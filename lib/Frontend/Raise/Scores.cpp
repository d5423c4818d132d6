#include "lib/Frontend/Raise/Scores.h"

#include "dialect/Pointwise.h"
#include "lib/Analysis/Reach.h"
#include "lib/Sizes/Views.h"

using namespace mlir;

namespace attn {

bool computes(Operation *op) {
  return isPointwise(op) && !getViewed(op) && !isa<linalg::FillOp>(op);
}

bool isMadeOfScores(Value tensor) {
  return llvm::any_of(
      findAbove(tensor, isPointwise, kMaxScoreOps), [](Operation *op) {
        auto product = dyn_cast<MatmulOp>(op);
        return isa<SoftmaxOp>(op) || (product && isBatched(product));
      });
}

static bool outgrowsFactors(MatmulOp op) {
  int64_t depth = atColumns(shapeOf(op.getLhs()));
  return ShapedType::isStatic(depth) && depth > 1 &&
         llvm::all_of(shapeOf(op).take_back(2), [&](int64_t size) {
           return ShapedType::isDynamic(size) || size > depth;
         });
}

bool isWeighted(Value tensor) {
  SetVector<Operation *> ops = findAbove(
      tensor,
      [](Operation *op) { return isPointwise(op) || isa<SoftmaxOp>(op); },
      kMaxScoreOps);
  bool hasSoftmax = llvm::any_of(ops, llvm::IsaPred<SoftmaxOp>);
  return (hasSoftmax || llvm::any_of(ops, computes)) &&
         llvm::any_of(ops, [&](Operation *op) {
           auto product = dyn_cast<MatmulOp>(op);
           return product && isBatched(product) &&
                  (hasSoftmax || outgrowsFactors(product));
         });
}

bool isOfAttention(Value tensor) {
  auto keepsScores = [](Operation *op) {
    return isPointwise(op) || isa<linalg::GenericOp, LogSumExpOp>(op);
  };
  bool hasProduct = false;
  for (Operation *op : findAbove(tensor, keepsScores, kMaxScoreOps)) {
    auto product = dyn_cast<MatmulOp>(op);
    if (isa<SoftmaxOp>(op) ||
        (product && isBatched(product) && !isMadeOfScores(product.getLhs())))
      return true;
    hasProduct |= product != nullptr;
  }
  // A product of two plain matrices may as well be a projection.
  return hasProduct &&
         llvm::any_of(findBelow(tensor, isPointwise, kMaxScoreOps),
                      llvm::IsaPred<SoftmaxOp>);
}

} // namespace attn
