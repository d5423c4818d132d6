// Rewrites the ways of copying a tensor as the views that they are.

#include "lib/Frontend/Raise/Patterns.h"
#include "lib/Frontend/Raise/Scores.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

/// A linalg.generic that only moves elements is a transposition.
static LogicalResult raiseCopy(linalg::GenericOp op, PatternRewriter &rewriter,
                               Builder &b, FunctionSizes &) {
  if (op.getNumResults() != 1 || !isMemoryEffectFree(op))
    return rewriter.notifyMatchFailure(op,
                                       "it has several results, or effects");
  Element result = Element::of(op.getResult(0));
  Element source = *result.stored();
  if (source.value == result.value || !source.runsAlongAll(result.at))
    return rewriter.notifyMatchFailure(op, "it computes or repeats elements");
  rewriter.replaceOp(op, arrangeLike(b, source, result));
  return success();
}

/// Units that one reshape adds and another drops.
template <typename Op>
static LogicalResult cancelUnits(Op op, PatternRewriter &rewriter, Builder &b,
                                 FunctionSizes &) {
  Element result = Element::of(op);
  Element source = *result.stored();
  if (source.value == result.value || source.at != result.at)
    return rewriter.notifyMatchFailure(
        op, "no earlier tensor has the same dimensions");
  rewriter.replaceOp(op, castTo(b, source.value, op.getType()));
  return success();
}

/// Part of a shape that was put in a tensor.
static LogicalResult sliceElements(tensor::ExtractSliceOp op,
                                   PatternRewriter &rewriter, Builder &b,
                                   FunctionSizes &) {
  auto list = op.getSource().getDefiningOp<tensor::FromElementsOp>();
  if (!list || list.getType().getRank() != 1 || op.isDynamicOffset(0) ||
      op.getStaticSizes().front() != 1)
    return rewriter.notifyMatchFailure(op,
                                       "it is not one fixed element of a list");
  rewriter.replaceOpWithNewOp<tensor::SplatOp>(
      op, list.getElements()[op.getStaticOffset(0)], op.getType());
  return success();
}

/// torch-mlir reads a dimension that may broadcast at `size == 1 ? 0 : index`.
static Value skipBroadcast(Value index, Extent extent, FunctionSizes &sizes) {
  auto choice = index.getDefiningOp<arith::SelectOp>();
  auto test =
      choice ? choice.getCondition().getDefiningOp<arith::CmpIOp>() : nullptr;
  bool matches = test && test.getPredicate() == arith::CmpIPredicate::eq &&
                 matchPattern(test.getRhs(), m_One()) &&
                 matchPattern(choice.getTrueValue(), m_Zero()) &&
                 sizes.of(test.getLhs()) == sizes.of(extent);
  return matches ? choice.getFalseValue() : index;
}

/// A gather at the op's own coordinates is an input. Only a static 1
/// broadcasts, so a call checks that no dynamic size was meant to.
static LogicalResult raiseGather(linalg::GenericOp op,
                                 PatternRewriter &rewriter, Builder &b,
                                 FunctionSizes &sizes) {
  for (auto extract : op.getBody()->getOps<tensor::ExtractOp>()) {
    Element input{extract.getTensor()};
    SmallVector<std::pair<Extent, Extent>> assumedEqual;
    for (auto [i, index] : llvm::enumerate(extract.getIndices())) {
      Extent extent(input.value, i);
      Value plain = skipBroadcast(index, extent, sizes);
      auto loop = plain.getDefiningOp<linalg::IndexOp>();
      if (extent.staticSize() == 1) {
        input.at.push_back(kUnit);
      } else if (loop) {
        Extent length = getExtent(op, loop.getDim());
        bool isEqual = sizes.of(length) == sizes.of(extent);
        if (isEqual || plain != index)
          input.at.push_back(loop.getDim());
        if (!isEqual)
          assumedEqual.emplace_back(extent, length);
      }
    }
    if (input.at.size() != extract.getIndices().size())
      continue;
    for (auto [own, wanted] : assumedEqual) {
      Exprs pair = {sizeOf(b, own), sizeOf(b, wanted)};
      RequireOp::create(b, equal(pair[0], pair[1]),
                        "a dynamic size of {} does not broadcast to {}",
                        unwrap(pair));
    }
    replaceWithInput(rewriter, op, extract, input);
    return success();
  }
  return rewriter.notifyMatchFailure(
      op, "it reads no tensor at its own coordinates");
}

/// Joining dimensions and then cutting them is cutting and then joining, which
/// loses less: often one of the two steps does nothing.
static LogicalResult refineReshape(tensor::ExpandShapeOp op,
                                   PatternRewriter &rewriter, Builder &b,
                                   FunctionSizes &sizes) {
  auto joined = op.getSrc().getDefiningOp<tensor::CollapseShapeOp>();
  if (!joined)
    return rewriter.notifyMatchFailure(op, "its source is not collapsed");
  std::optional<Refinement> fine =
      Refinement::find(sizes.ofShape(joined.getSrc()), sizes.ofShape(op));
  if (!fine || !llvm::all_of(fine->pieces, [&](const Size &piece) {
        return sizes.canEmit(piece);
      }))
    return rewriter.notifyMatchFailure(op, "the two shapes share no finer one");

  SmallVector<OpFoldResult> pieces = llvm::map_to_vector(
      fine->pieces, [&](const Size &piece) { return sizes.emit(b, piece); });
  Value result =
      collapse(b, expand(b, joined.getSrc(), fine->from, pieces), fine->to);
  rewriter.replaceOp(op, castTo(b, result, op.getType()));
  return success();
}

/// Dimensions that a transposition keeps together are joined before it, so that
/// a product can take the transposition as a layout.
static LogicalResult joinBeforeTransposing(tensor::CollapseShapeOp op,
                                           PatternRewriter &rewriter,
                                           Builder &b, FunctionSizes &) {
  auto turned = op.getSrc().getDefiningOp<linalg::TransposeOp>();
  SmallVector<ReassociationIndices> groups = op.getReassociationIndices();
  if (!turned || isOfUnits(op.getSrc(), groups) || isMadeOfScores(op.getSrc()))
    return rewriter.notifyMatchFailure(
        op, "it does not join dimensions of a transposed operand");
  for (ReassociationIndices &group : groups) {
    for (int64_t &i : group)
      i = turned.getPermutation()[i];
    if (!llvm::equal(
            group, llvm::seq_inclusive(group.front(),
                                       std::max(group.front(), group.back()))))
      return rewriter.notifyMatchFailure(
          op, "the dimensions were not neighbours before");
  }
  SmallVector<ReassociationIndices> sorted = groups;
  llvm::sort(sorted);
  auto order = llvm::map_to_vector(
      groups, [&](const ReassociationIndices &group) -> int64_t {
        return llvm::find(sorted, group) - sorted.begin();
      });
  Value result = transpose(b, collapse(b, turned.getInput(), sorted), order);
  rewriter.replaceOp(op, castTo(b, result, op.getType()));
  return success();
}

void addViewRewrites(Rewrites &rewrites) {
  rewrites.add("raise-copy", raiseCopy);
  rewrites.add("cancel-units", cancelUnits<tensor::CollapseShapeOp>);
  rewrites.add("cancel-units", cancelUnits<tensor::ExpandShapeOp>);
  rewrites.add("slice-elements", sliceElements);
  rewrites.add("raise-gather", raiseGather);
  rewrites.add("refine-reshape", refineReshape);
  rewrites.add("join-before-transposing", joinBeforeTransposing);
}

} // namespace attn
