// A kernel can take a slice of Q, K, V and tables, or stretch them, but not the
// scores, which it never holds. Here such a view moves up through the ops that
// it commutes with.

#include "lib/Analysis/Reach.h"
#include "lib/Frontend/Raise/Factors.h"
#include "lib/Frontend/Raise/Patterns.h"
#include "lib/Frontend/Raise/Scores.h"
#include "lib/Sizes/Stretch.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"

using namespace mlir;

namespace attn {

namespace {

/// A slice along one dimension.
struct Slice {
  Value apply(Builder &b, Value tensor, int64_t dimension) const;

  int64_t axis;
  OpFoldResult size, step;
  /// Null for a stretch.
  OpFoldResult offset;
};

} // namespace

/// Names the dimension of a slice that takes all of every other.
static constexpr StringLiteral kSliceAttr = "attn.slice";

Value Slice::apply(Builder &b, Value tensor, int64_t dimension) const {
  Value view = Stretch{axis, size, step}.apply(b, tensor, dimension);
  auto op = view.getDefiningOp<tensor::ExtractSliceOp>();
  if (!offset || !op)
    return view;
  SmallVector<OpFoldResult> offsets = op.getMixedOffsets();
  offsets[dimension] = offset;
  auto result = tensor::ExtractSliceOp::create(
      b, tensor, offsets, op.getMixedSizes(), op.getMixedStrides());
  result->setAttr(kSliceAttr, b.getI64IntegerAttr(dimension));
  return result;
}

void dropSliceMarks(func::FuncOp function) {
  function.walk([](tensor::ExtractSliceOp op) { op->removeAttr(kSliceAttr); });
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

static Value hoist(Builder &b, const Slice &slice, linalg::LinalgOp op) {
  if (op->getNumResults() != 1 || !hasPlainMaps(op))
    return {};
  auto loop = dyn_cast<AffineDimExpr>(
      op.getIndexingMapsArray().back().getResult(slice.axis));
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
    operands.push_back(along ? slice.apply(b, input->get(), *along)
                             : input->get());
  }
  SmallVector<OpFoldResult> sizes = tensor::getMixedSizes(b, b.getLoc(), init);
  sizes[slice.axis] = slice.size;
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
          b, index, getValueOrCreateConstantIndexOp(b, b.getLoc(), slice.step));
      Value moved = scaled;
      if (slice.offset)
        moved = arith::AddIOp::create(
            b, scaled,
            getValueOrCreateConstantIndexOp(b, b.getLoc(), slice.offset));
      index.getResult().replaceAllUsesExcept(moved, scaled);
    }
  return copy->getResult(0);
}

static Value hoist(Builder &b, const Slice &slice, MatmulOp op) {
  int64_t depth = op.getType().getRank();
  if (op.getGrouped() && slice.axis == depth - 3)
    return {};
  auto [lhs, rhs] = getFactors(op, loopsOf(op), depth);
  for (Element *factor : {&lhs, &rhs})
    if (factor->runsAlong(slice.axis))
      factor->value =
          slice.apply(b, factor->value,
                      llvm::find(factor->at, slice.axis) - factor->at.begin());
  return createInferred<MatmulOp>(b, getElementTypeOrSelf(op), lhs.value,
                                  rhs.value, op.getTransposeRhs(),
                                  op.getGrouped());
}

static Value hoist(Builder &b, const Slice &slice, tensor::CollapseShapeOp op) {
  ReassociationIndices group = op.getReassociationIndices()[slice.axis];
  llvm::erase_if(group,
                 [&](int64_t i) { return op.getSrcType().getDimSize(i) == 1; });
  if (group.size() != 1)
    return {};
  return tensor::CollapseShapeOp::create(
      b, slice.apply(b, op.getSrc(), group.front()),
      op.getReassociationIndices());
}

static Value hoist(Builder &b, const Slice &slice, tensor::ExpandShapeOp op) {
  SmallVector<ReassociationIndices> groups = op.getReassociationIndices();
  auto *group = llvm::find_if(groups, [&](const ReassociationIndices &parts) {
    return llvm::is_contained(parts, slice.axis);
  });
  if (group == groups.end() || !isOfUnits(op, *group) ||
      op.getType().getDimSize(slice.axis) == 1)
    return {};
  SmallVector<OpFoldResult> sizes = op.getMixedOutputShape();
  sizes[slice.axis] = slice.size;
  return expand(b, slice.apply(b, op.getSrc(), group - groups.begin()), groups,
                sizes);
}

/// For an op whose operands line up with its result at the right.
static Value hoistAligned(Builder &b, const Slice &slice, Operation *op,
                          Type type) {
  SmallVector<Value> operands = op->getOperands();
  for (Value &operand : operands) {
    Element element = Element::of(operand, loopsOf(op->getResult(0)));
    if (element.runsAlong(slice.axis))
      operand = slice.apply(
          b, operand, llvm::find(element.at, slice.axis) - element.at.begin());
  }
  return clone(b, op, type, operands)->getResult(0);
}

static Value hoistThrough(Builder &b, const Slice &slice, Operation *op,
                          RankedTensorType type) {
  int64_t fromEnd = type.getRank() - slice.axis;
  auto aligned = [&](bool commutes) {
    return commutes ? hoistAligned(b, slice, op, type) : Value();
  };
  return TypeSwitch<Operation *, Value>(op)
      .Case<linalg::LinalgOp, MatmulOp, tensor::CollapseShapeOp,
            tensor::ExpandShapeOp>(
          [&](auto typed) { return hoist(b, slice, typed); })
      .Case([&](tensor::CastOp cast) {
        return cast.getSource().getType().hasRank()
                   ? slice.apply(b, cast.getSource(), slice.axis)
                   : Value();
      })
      .Case([&](LogSumExpOp sum) {
        return clone(b, sum, type, slice.apply(b, sum.getInput(), slice.axis))
            ->getResult(0);
      })
      .Case([&](SoftmaxOp softmax) {
        return aligned(fromEnd > 1 && !softmax.getSink());
      })
      .Case(
          [&](MaskOp mask) { return aligned(fromEnd > 2 || !mask.isCausal()); })
      .Default([&](Operation *) {
        return aligned(isUniform(op) || isElementwiseOnTensors(op));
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
  Value result = hoistThrough(b, {stretch->axis, stretch->size, stretch->step},
                              producer, op.getType());
  if (!result)
    return rewriter.notifyMatchFailure(op,
                                       "it does not commute with its source");
  rewriter.replaceOp(op, castTo(b, result, op.getType()));
  return success();
}

/// Whether a body reads `tensor`, or what is made of it, at indices of its own.
/// That is how a slice is put back, which fusion sees through.
static bool isGathered(Value tensor) {
  auto isTable = [](Operation *op) {
    return llvm::any_of(op->getUsers(), llvm::IsaPred<tensor::ExtractOp>);
  };
  return isTable(tensor.getDefiningOp()) ||
         llvm::any_of(
             findBelow(tensor, isPointwise, kMaxScoreOps),
             [&](Operation *op) { return isPointwise(op) && isTable(op); });
}

/// The dimensions are taken one by one, and each goes as far as it can.
static LogicalResult hoistSlice(tensor::ExtractSliceOp op,
                                PatternRewriter &rewriter, Builder &b,
                                FunctionSizes &sizes) {
  Value source = op.getSource();
  if (Stretch::match(op) ||
      op.getType().getRank() != op.getSourceType().getRank() ||
      !isOfAttention(source) || isGathered(op))
    return rewriter.notifyMatchFailure(
        op, "it is no slice of scores, or is put back");
  SmallVector<Slice> slices;
  auto only = op->getAttrOfType<IntegerAttr>(kSliceAttr);
  for (auto [i, offset, size, step] : llvm::enumerate(
           op.getMixedOffsets(), op.getMixedSizes(), op.getMixedStrides())) {
    auto axis = static_cast<int64_t>(i);
    if (only ? only.getInt() == axis
             : !isZeroInteger(offset) || !isOneInteger(step) ||
                   sizes.of(size) != sizes.of(Extent(source, axis)))
      slices.push_back({axis, size, step, offset});
  }
  Value result = source;
  if (slices.size() == 1) {
    b.setLoc(source.getLoc());
    result =
        shapeOf(source)[slices[0].axis] == 1
            ? Value()
            : hoistThrough(b, slices[0], source.getDefiningOp(), op.getType());
  } else {
    for (const Slice &slice : slices)
      result = slice.apply(b, result, slice.axis);
  }
  if (!result)
    return rewriter.notifyMatchFailure(op,
                                       "it does not commute with its source");
  rewriter.replaceOp(op, castTo(b, result, op.getType()));
  return success();
}

void addSliceRewrites(Rewrites &rewrites) {
  rewrites.add("hoist-stretch", hoistStretch);
  rewrites.add("hoist-slice", hoistSlice);
}

} // namespace attn
