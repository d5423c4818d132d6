// A kernel can stretch Q, K, V and tables, but not the scores, which it never
// holds. Here a stretch moves up through the ops that it commutes with.

#include "lib/Analysis/Reach.h"
#include "lib/Frontend/Raise/Patterns.h"
#include "lib/Fusion/Scalarizer.h"
#include "lib/Sizes/Sizes.h"
#include "lib/Sizes/Stretch.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"

using namespace mlir;

namespace attn {

/// Scores are never further than this from their product or their softmax.
static constexpr size_t kMaxOps = 64;

static bool keepsScores(Operation *op) {
  return isPointwise(op) || isa<linalg::GenericOp>(op);
}

/// Whether `tensor` is scores, weights, or a statistic of their rows.
static bool isOfAttention(Value tensor) {
  bool hasProduct = false;
  for (Operation *op : findAbove(tensor, keepsScores, kMaxOps)) {
    auto product = dyn_cast<MatmulOp>(op);
    if (isa<SoftmaxOp>(op) ||
        (product && product.getRhs().getType().getRank() > 2 &&
         !isMadeOfScores(product.getLhs())))
      return true;
    hasProduct |= product != nullptr;
  }
  // A product of two plain matrices may as well be a projection.
  return hasProduct && llvm::any_of(findBelow(tensor, isPointwise, kMaxOps),
                                    llvm::IsaPred<SoftmaxOp>);
}

/// Whether attention can read through `op` if no stretch hides it.
static bool isLayoutOrScale(Operation *op) {
  if (isa<linalg::TransposeOp, tensor::ExpandShapeOp, tensor::CollapseShapeOp,
          tensor::CastOp>(op))
    return true;
  auto generic = dyn_cast<linalg::GenericOp>(op);
  return generic && isPointwise(op) && generic.getNumDpsInputs() == 1 &&
         llvm::all_of(generic.getBody()->without_terminator(),
                      llvm::IsaPred<arith::MulFOp, arith::DivFOp>);
}

static Value hoist(Builder &b, const Stretch &stretch, linalg::LinalgOp op) {
  if (op->getNumResults() != 1 || !hasPlainMaps(op))
    return {};
  auto loop = dyn_cast<AffineDimExpr>(
      op.getIndexingMapsArray().back().getResult(stretch.axis));
  // The op writes to its destination, which must not be stretched.
  Value init = op.getDpsInits().front();
  auto fill = init.getDefiningOp<linalg::FillOp>();
  if (!loop ||
      (!fill && op.payloadUsesValueFromOperand(op.getDpsInitOperand(0))))
    return {};

  SmallVector<Value> operands;
  for (OpOperand *input : op.getDpsInputOperands()) {
    std::optional<unsigned> along =
        op.getMatchingIndexingMap(input).getResultPosition(loop);
    operands.push_back(along ? stretch.apply(b, input->get(), *along)
                             : input->get());
  }
  SmallVector<OpFoldResult> sizes = tensor::getMixedSizes(b, b.getLoc(), init);
  sizes[stretch.axis] = stretch.size;
  init = tensor::EmptyOp::create(b, sizes, getElementTypeOrSelf(init));
  if (fill)
    init = linalg::FillOp::create(b, fill.value(), init).getResult(0);
  operands.push_back(init);
  Operation *copy = clone(b, op, init.getType(), operands);

  OpBuilder::InsertionGuard guard(b);
  for (auto index : copy->getRegion(0).getOps<linalg::IndexOp>())
    if (index.getDim() == loop.getPosition()) {
      b.setInsertionPointAfter(index);
      auto scaled = arith::MulIOp::create(
          b, index,
          getValueOrCreateConstantIndexOp(b, b.getLoc(), stretch.step));
      index.getResult().replaceAllUsesExcept(scaled, scaled);
    }
  return copy->getResult(0);
}

static Value hoist(Builder &b, const Stretch &stretch, MatmulOp op) {
  int64_t depth = op.getType().getRank();
  if (op.getGrouped() && stretch.axis == depth - 3)
    return {};
  auto [lhs, rhs] = getFactors(op, loopsOf(op), depth);
  for (Element *factor : {&lhs, &rhs})
    if (factor->runsAlong(stretch.axis))
      factor->value = stretch.apply(b, factor->value,
                                    llvm::find(factor->at, stretch.axis) -
                                        factor->at.begin());
  return createMatmul(b, lhs.value, rhs.value, op.getTransposeRhs(),
                      op.getGrouped(), op.getType().getElementType());
}

static Value hoist(Builder &b, const Stretch &stretch,
                   tensor::CollapseShapeOp op) {
  ReassociationIndices group = op.getReassociationIndices()[stretch.axis];
  llvm::erase_if(group,
                 [&](int64_t i) { return op.getSrcType().getDimSize(i) == 1; });
  if (group.size() != 1)
    return {};
  return tensor::CollapseShapeOp::create(
      b, stretch.apply(b, op.getSrc(), group.front()),
      op.getReassociationIndices());
}

static Value hoist(Builder &b, const Stretch &stretch,
                   tensor::ExpandShapeOp op) {
  SmallVector<ReassociationIndices> groups = op.getReassociationIndices();
  auto *group = llvm::find_if(groups, [&](const ReassociationIndices &parts) {
    return llvm::is_contained(parts, stretch.axis);
  });
  if (group == groups.end() || !isOfUnits(op, *group) ||
      op.getType().getDimSize(stretch.axis) == 1)
    return {};
  SmallVector<OpFoldResult> sizes = op.getMixedOutputShape();
  sizes[stretch.axis] = stretch.size;
  return expand(b, stretch.apply(b, op.getSrc(), group - groups.begin()),
                groups, sizes);
}

/// For an op whose operands line up with its result at the right.
static Value hoistAligned(Builder &b, const Stretch &stretch, Operation *op,
                          Type type) {
  SmallVector<Value> operands = op->getOperands();
  for (Value &operand : operands) {
    Element element = Element::of(operand, loopsOf(op->getResult(0)));
    if (element.runsAlong(stretch.axis))
      operand = stretch.apply(b, operand,
                              llvm::find(element.at, stretch.axis) -
                                  element.at.begin());
  }
  return clone(b, op, type, operands)->getResult(0);
}

static Value hoistThrough(Builder &b, const Stretch &stretch, Operation *op,
                          RankedTensorType type) {
  int64_t fromEnd = type.getRank() - stretch.axis;
  auto aligned = [&](bool commutes) {
    return commutes ? hoistAligned(b, stretch, op, type) : Value();
  };
  return TypeSwitch<Operation *, Value>(op)
      .Case<linalg::LinalgOp, MatmulOp, tensor::CollapseShapeOp,
            tensor::ExpandShapeOp>(
          [&](auto typed) { return hoist(b, stretch, typed); })
      .Case([&](tensor::CastOp cast) {
        return cast.getSource().getType().hasRank()
                   ? stretch.apply(b, cast.getSource(), stretch.axis)
                   : Value();
      })
      .Case([&](SoftmaxOp softmax) {
        return aligned(fromEnd > 1 && !softmax.getSink());
      })
      .Case(
          [&](MaskOp mask) { return aligned(fromEnd > 2 || !mask.isCausal()); })
      .Default([&](Operation *) {
        return aligned(isa<ScaleOp>(op) || isElementwiseOnTensors(op));
      });
}

static LogicalResult hoistStretch(tensor::ExtractSliceOp op,
                                  PatternRewriter &rewriter, Builder &b,
                                  FunctionSizes &) {
  std::optional<Stretch> stretch = Stretch::match(op);
  Operation *producer = op.getSource().getDefiningOp();
  if (!stretch || !producer ||
      op.getSourceType().getDimSize(stretch->axis) == 1 ||
      (!isLayoutOrScale(producer) && !isOfAttention(op.getSource())))
    return rewriter.notifyMatchFailure(
        op, "it is no stretch of scores, of a layout or of a scale");
  b.setLoc(producer->getLoc());
  Value result = hoistThrough(b, *stretch, producer, op.getType());
  if (!result)
    return rewriter.notifyMatchFailure(op,
                                       "it does not commute with its source");
  rewriter.replaceOp(op, castTo(b, result, op.getType()));
  return success();
}

void addStretchRewrite(Rewrites &rewrites) {
  rewrites.add("hoist-stretch", hoistStretch);
}

} // namespace attn
