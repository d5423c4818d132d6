#include "lib/Memory/Branches.h"

#include "lib/Sizes/BranchSizes.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;
using bufferization::MaterializeInDestinationOp;

namespace attn {

/// Skips the casts that nothing else reads.
static Value skipCasts(Value tensor) {
  for (auto cast = tensor.getDefiningOp<tensor::CastOp>();
       cast && tensor.hasOneUse();
       cast = tensor.getDefiningOp<tensor::CastOp>())
    tensor = cast.getSource();
  return tensor;
}

/// What is inserted into an empty tensor goes to its own part of `buffer`.
static MaterializeInDestinationOp store(scf::YieldOp yield, Value tensor,
                                        Value buffer) {
  Operation *branch = yield->getParentOp();
  Builder b(yield.getLoc(), branch);
  tensor = skipCasts(tensor);
  auto insert = tensor.getDefiningOp<tensor::InsertSliceOp>();
  auto isOutside = [&](Value value) {
    return !branch->isAncestor(value.getParentBlock()->getParentOp());
  };
  if (insert && insert.getDest().getDefiningOp<tensor::EmptyOp>() &&
      insert.getDroppedDims().none() &&
      llvm::all_of(insert->getOperands().drop_front(), isOutside)) {
    tensor = insert.getSource();
    buffer = memref::SubViewOp::create(b, buffer, insert.getMixedOffsets(),
                                       insert.getMixedSizes(),
                                       insert.getMixedStrides());
  }
  b.setInsertionPoint(yield);
  return MaterializeInDestinationOp::create(
      b, TypeRange(), tensor, buffer, /*restrict=*/true, /*writable=*/true);
}

static bool moveIntoBranch(MaterializeInDestinationOp op) {
  auto result = dyn_cast<OpResult>(skipCasts(op.getSource()));
  auto branch = result ? dyn_cast<scf::IfOp>(result.getOwner()) : nullptr;
  if (!branch || !result.hasOneUse() || op->getNumResults() > 0 ||
      branch->getBlock() != op->getBlock() ||
      !DominanceInfo().properlyDominates(op.getDest(), branch))
    return false;
  for (scf::YieldOp yield : {branch.thenYield(), branch.elseYield()})
    store(yield, yield.getOperand(result.getResultNumber()), op.getDest());
  op.erase();
  return true;
}

/// Whether the side gives an outer tensor's own buffer, perhaps updated.
static bool updatesOuterTensor(OpOperand &yielded) {
  Value tensor = yielded.get();
  while (tensor.getParentBlock() == yielded.getOwner()->getBlock()) {
    auto dps = tensor.getDefiningOp<DestinationStyleOpInterface>();
    if (!dps)
      return false;
    tensor = dps.getTiedOpOperand(cast<OpResult>(tensor))->get();
  }
  return !tensor.getDefiningOp<tensor::EmptyOp>();
}

static void allocateOutside(scf::IfOp branch, OpResult result) {
  auto type = dyn_cast<RankedTensorType>(result.getType());
  std::array sides = {
      &branch.thenYield()->getOpOperand(result.getResultNumber()),
      &branch.elseYield()->getOpOperand(result.getResultNumber())};
  if (!type || (updatesOuterTensor(*sides[0]) && updatesOuterTensor(*sides[1])))
    return;
  Builder b(branch.getLoc(), branch);
  SmallVector<Value> sizes;
  for (int64_t i : llvm::seq(type.getRank())) {
    if (!type.isDynamicDim(i))
      continue;
    std::optional<Extent> source = findCommonSource(branch, {result, i});
    if (!source)
      return;
    sizes.push_back(sizeOf(b, *source));
  }
  Value shared = bufferization::AllocTensorOp::create(b, type, sizes);
  for (OpOperand *side : sides) {
    b.setInsertionPoint(side->getOwner());
    auto insert = side->get().getDefiningOp<tensor::InsertSliceOp>();
    if (insert && insert.getDest().getDefiningOp<tensor::EmptyOp>() &&
        insert->hasOneUse() && insert->getBlock() == b.getBlock())
      insert.getDestMutable().set(shared);
    else
      side->set(MaterializeInDestinationOp::create(b, side->get(), shared)
                    .getResult());
  }
}

void placeResultsOfBranches(func::FuncOp function) {
  RewritePatternSet patterns(function.getContext());
  scf::IfOp::getCanonicalizationPatterns(patterns, function.getContext());
  FrozenRewritePatternSet dropUnusedResults(std::move(patterns));
  // Each round reaches the branches one level further in.
  for (bool moved = true; std::exchange(moved, false);) {
    function.walk(
        [&](MaterializeInDestinationOp op) { moved |= moveIntoBranch(op); });
    if (moved)
      (void)applyPatternsGreedily(function, dropUnusedResults);
  }
  function.walk<WalkOrder::PreOrder>([](scf::IfOp branch) {
    for (OpResult result : branch.getResults())
      allocateOutside(branch, result);
  });
}

} // namespace attn
