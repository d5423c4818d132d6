// Rewrites the ways of copying a tensor as the views that they are.

#include "lib/Frontend/Raise/Patterns.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

/// A linalg.generic that only moves elements is a transposition.
static LogicalResult raiseCopy(linalg::GenericOp op, PatternRewriter &rewriter,
                               Builder &b, SizeAlgebra &) {
  if (op.getNumResults() != 1 || !isMemoryEffectFree(op))
    return failure();
  Element result = Element::of(op.getResult(0));
  Element source = *result.stored();
  if (source.value == result.value || !source.runsAlongAll(result.at))
    return failure();
  rewriter.replaceOp(op, arrangeLike(b, source, result));
  return success();
}

/// Units that one reshape adds and another drops.
template <typename Op>
static LogicalResult cancelUnits(Op op, PatternRewriter &rewriter, Builder &b,
                                 SizeAlgebra &) {
  Element result = Element::of(op);
  Element source = *result.stored();
  if (source.value == result.value || source.at != result.at)
    return failure();
  rewriter.replaceOp(op, castTo(b, source.value, op.getType()));
  return success();
}

/// Part of a shape that was put in a tensor.
static LogicalResult sliceElements(tensor::ExtractSliceOp op,
                                   PatternRewriter &rewriter, Builder &b,
                                   SizeAlgebra &) {
  auto list = op.getSource().getDefiningOp<tensor::FromElementsOp>();
  if (!list || list.getType().getRank() != 1 || op.isDynamicOffset(0) ||
      op.getStaticSizes().front() != 1)
    return failure();
  rewriter.replaceOpWithNewOp<tensor::SplatOp>(
      op, list.getElements()[op.getStaticOffset(0)], op.getType());
  return success();
}

/// torch-mlir reads a dimension that may broadcast at `size == 1 ? 0 : index`.
static Value skipBroadcast(Value index, Extent extent, SizeAlgebra &sizes) {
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
                                 SizeAlgebra &sizes) {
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
  return failure();
}

namespace {

/// The finest shape that two others are both collapsed forms of.
struct Refinement {
  static std::optional<Refinement> find(ArrayRef<Polynomial> source,
                                        ArrayRef<Polynomial> target);

  SmallVector<Polynomial> pieces;
  /// The pieces of each dimension of the source and of the target.
  std::array<SmallVector<ReassociationIndices>, 2> groups;
};

} // namespace

std::optional<Refinement> Refinement::find(ArrayRef<Polynomial> source,
                                           ArrayRef<Polynomial> target) {
  Refinement result;
  std::array<ArrayRef<Polynomial>, 2> ahead = {source, target};
  // What is left of each side's current dimension.
  std::array<Polynomial, 2> rest = {1, 1};
  while (!ahead[0].empty() || !ahead[1].empty() || rest[0] != 1 ||
         rest[1] != 1) {
    auto peek = [&](int side) {
      return rest[side] == 1 && !ahead[side].empty() ? ahead[side].front()
                                                     : rest[side];
    };
    auto isUnit = [&](int side) {
      return rest[side] == 1 && !ahead[side].empty() &&
             ahead[side].front() == 1;
    };
    // A unit is a piece of its own, which the other side has no need to start.
    bool takesUnit = isUnit(0) || isUnit(1);
    Polynomial piece = takesUnit ? 1 : peek(peek(0).divide(peek(1)) ? 1 : 0);
    if (!takesUnit && piece == 1)
      return std::nullopt;
    for (int side : {0, 1}) {
      bool starts = !takesUnit || isUnit(side) || result.groups[side].empty();
      if (rest[side] == 1 && starts && !ahead[side].empty()) {
        rest[side] = ahead[side].consume_front();
        result.groups[side].emplace_back();
      }
      std::optional<Polynomial> quotient = rest[side].divide(piece);
      if (!quotient || result.groups[side].empty())
        return std::nullopt;
      rest[side] = *quotient;
      result.groups[side].back().push_back(std::ssize(result.pieces));
    }
    result.pieces.push_back(piece);
  }
  return result;
}

/// Joining dimensions and then cutting them is cutting and then joining, which
/// loses less: often one of the two steps does nothing.
static LogicalResult refineReshape(tensor::ExpandShapeOp op,
                                   PatternRewriter &rewriter, Builder &b,
                                   SizeAlgebra &sizes) {
  auto collapse = op.getSrc().getDefiningOp<tensor::CollapseShapeOp>();
  if (!collapse)
    return failure();
  auto shapeOf = [&](Value tensor) {
    return llvm::map_to_vector(loopsOf(tensor), [&](int64_t i) {
      return sizes.of(Extent(tensor, i));
    });
  };
  std::optional<Refinement> fine =
      Refinement::find(shapeOf(collapse.getSrc()), shapeOf(op));
  if (!fine || !llvm::all_of(fine->pieces, [&](const Polynomial &piece) {
        return sizes.isSymbolic(piece);
      }))
    return failure();

  SmallVector<OpFoldResult> pieces =
      llvm::map_to_vector(fine->pieces, [&](const Polynomial &piece) {
        return sizes.emit(b, piece);
      });
  Value result = expand(b, collapse.getSrc(), fine->groups[0], pieces);
  if (pieces.size() > fine->groups[1].size())
    result = tensor::CollapseShapeOp::create(b, result, fine->groups[1]);
  rewriter.replaceOp(op, castTo(b, result, op.getType()));
  return success();
}

Value expand(Builder &b, Value tensor, ArrayRef<ReassociationIndices> groups,
             ArrayRef<OpFoldResult> sizes) {
  auto type = RankedTensorType::get(decomposeMixedValues(sizes).first,
                                    getElementTypeOrSelf(tensor));
  tensor = castTo(b, tensor,
                  tensor::CollapseShapeOp::inferCollapsedType(type, groups));
  if (groups.size() == sizes.size())
    return tensor;
  return tensor::ExpandShapeOp::create(b, type, tensor, groups, sizes);
}

void addViewRewrites(Rewrites &rewrites) {
  rewrites.add(raiseCopy);
  rewrites.add(cancelUnits<tensor::CollapseShapeOp>);
  rewrites.add(cancelUnits<tensor::ExpandShapeOp>);
  rewrites.add(sliceElements);
  rewrites.add(raiseGather);
  rewrites.add(refineReshape);
}

} // namespace attn
