// The rules of upstream's ops that move, make or convert tensors.

#include "dialect/Shapes.h"
#include "lib/Gradient/Rules/Rules.h"
#include "lib/Gradient/ScalarAdjoints.h"
#include "lib/Sizes/Views.h"

using namespace mlir;

namespace attn {

bool isInvertibleView(Operation *op) {
  return isa_and_present<linalg::TransposeOp, tensor::CastOp,
                         tensor::CollapseShapeOp, tensor::ExpandShapeOp>(op);
}

static SmallVector<OpFoldResult> mixedSizesOf(Builder &b, Value tensor) {
  return tensor::getMixedSizes(b, b.getLoc(), tensor);
}

Value invertView(Builder &b, Operation *view, Value result) {
  Value source = view->getOperand(0);
  if (auto op = dyn_cast<linalg::TransposeOp>(view))
    result = transpose(b, result, invertPermutationVector(op.getPermutation()));
  else if (auto op = dyn_cast<tensor::ExpandShapeOp>(view))
    result = collapse(b, result, op.getReassociationIndices());
  else if (auto op = dyn_cast<tensor::CollapseShapeOp>(view))
    result = expand(b, result, op.getReassociationIndices(),
                    mixedSizesOf(b, source));
  return castTo(b, result, source.getType());
}

static LogicalResult view(Operation *op, Adjoints &adjoints) {
  adjoints.add(op->getOperand(0),
               invertView(adjoints.b, op, adjoints.of(op->getResult(0))));
  return success();
}

/// The cotangent stays as it is, and is rounded once it has been added up.
static LogicalResult conversion(Operation *op, Adjoints &adjoints) {
  adjoints.add(op->getOperand(0), adjoints.of(op->getResult(0)));
  return success();
}

/// The part of `whole` that `op` names, in the type of `model`.
static Value extractLike(Builder &b, OffsetSizeAndStrideOpInterface op,
                         Value whole, Value model) {
  return tensor::ExtractSliceOp::create(
      b, cast<RankedTensorType>(model.getType()), whole, op.getMixedOffsets(),
      op.getMixedSizes(), op.getMixedStrides());
}

static Value insertLike(Builder &b, OffsetSizeAndStrideOpInterface op,
                        Value part, Value whole) {
  return tensor::InsertSliceOp::create(b, part, whole, op.getMixedOffsets(),
                                       op.getMixedSizes(),
                                       op.getMixedStrides());
}

/// With a stride of 0, a slice repeats elements.
static Value spellAsGather(Builder &b, tensor::ExtractSliceOp op) {
  return mapTensors(b, {}, whole(createEmptyLike(b, op)), [&](Elements) {
    auto number = [&](OpFoldResult x) {
      return Expr(b, getValueOrCreateConstantIndexOp(b, b.getLoc(), x));
    };
    return extract(b, op.getSource(),
                   *findSourcePoint<Expr>(op, getPoint(b, op), number));
  });
}

static LogicalResult extractSlice(tensor::ExtractSliceOp op,
                                  Adjoints &adjoints) {
  Builder &b = adjoints.b;
  if (llvm::any_of(op.getStaticStrides(), [](int64_t stride) {
        return stride == 0 || ShapedType::isDynamic(stride);
      }))
    return adjoints.through(op,
                            [&] { return SmallVector{spellAsGather(b, op)}; });
  // The slices of one packed tensor update one cotangent, each in its place.
  Value part = adjoints.of(op), sum = adjoints.take(op.getSource());
  if (!sum.getDefiningOp<linalg::FillOp>() ||
      !matchPattern(sum.getDefiningOp()->getOperand(0), m_AnyZeroFloat()))
    part = mapTensors(b, whole(part), whole(extractLike(b, op, sum, op)),
                      [](Elements x) { return x[0] + x[1]; });
  adjoints.add(op.getSource(), insertLike(b, op, part, sum));
  return success();
}

static LogicalResult insertSlice(tensor::InsertSliceOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Value g = adjoints.of(op);
  adjoints.add(op.getSource(), extractLike(b, op, g, op.getSource()));
  adjoints.add(op.getDest(),
               insertLike(b, op, createZeros(b, op.getSource()), g));
  return success();
}

/// The part of `whole` from `offsets` on that has the sizes of `model`.
static Value extractAt(Builder &b, Value whole, ArrayRef<OpFoldResult> offsets,
                       Value model) {
  SmallVector<OpFoldResult> strides(offsets.size(), b.getIndexAttr(1));
  return tensor::ExtractSliceOp::create(b, whole, offsets,
                                        mixedSizesOf(b, model), strides);
}

static LogicalResult concat(tensor::ConcatOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  SmallVector<OpFoldResult> offsets(op.getRank(), b.getIndexAttr(0));
  Expr first = indexConstant(b, 0);
  for (Value input : op.getInputs()) {
    offsets[op.getDim()] = getAsOpFoldResult(first.value());
    adjoints.add(input, extractAt(b, adjoints.of(op), offsets, input));
    first = first + sizeOf(b, {input, op.getDimAttr().getInt()});
  }
  return success();
}

/// A map over the result of `op`, whose region gives an element from its
/// coordinates. `finish` may change the element.
static Value spellAsMap(Builder &b, Operation *op,
                        function_ref<Expr(Expr, Elements point)> finish) {
  Value result = op->getResult(0);
  Block &body = op->getRegion(0).front();
  return mapTensors(b, {}, whole(createEmptyLike(b, result)), [&](Elements) {
    Exprs point = getPoint(b, result);
    IRMapping values;
    values.map(body.getArguments(), unwrap(point));
    copyScalarCode(b, body, values);
    return finish({b, values.lookupOrDefault(body.back().getOperand(0))},
                  point);
  });
}

static LogicalResult generate(tensor::GenerateOp op, Adjoints &adjoints) {
  return adjoints.through(op, [&] {
    return SmallVector{
        spellAsMap(adjoints.b, op, [](Expr x, Elements) { return x; })};
  });
}

static LogicalResult pad(tensor::PadOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Value source = op.getSource();
  adjoints.add(source,
               extractAt(b, adjoints.of(op), op.getMixedLowPad(), source));
  Exprs sizes = sizesOf(b, source),
        lows = wrap(b, getValueOrCreateConstantIndexOp(b, b.getLoc(),
                                                       op.getMixedLowPad()));
  auto inMargin = [&](Expr padding, Elements point) {
    Expr isMargin = constant(b, b.getI1Type(), 0);
    for (auto [at, low, size] : llvm::zip_equal(point, lows, sizes)) {
      isMargin = (at < low) | isMargin;
      isMargin = (at >= low + size) | isMargin;
    }
    return select(isMargin, padding, 0);
  };
  return adjoints.through(
      op, [&] { return SmallVector{spellAsMap(b, op, inMargin)}; });
}

static LogicalResult splat(tensor::SplatOp op, Adjoints &adjoints) {
  adjoints.add(op.getInput(),
               sumTo(adjoints.b, adjoints.of(op), op.getInput()));
  return success();
}

static LogicalResult fromElements(tensor::FromElementsOp op,
                                  Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Value g = adjoints.of(op);
  for (auto [i, element] : llvm::enumerate(op.getElements())) {
    if (!adjoints.wants(element))
      continue;
    Exprs point;
    for (int64_t at :
         delinearize(static_cast<int64_t>(i), computeStrides(shapeOf(op))))
      point.push_back(indexConstant(b, at));
    adjoints.add(element,
                 mapTensors(b, {}, whole(createEmptyCotangent(b, element)),
                            [&](Elements) { return extract(b, g, point); }));
  }
  return success();
}

static LogicalResult softmax(linalg::SoftmaxOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Loops order = loopsOf(op.getInput());
  std::swap(order[op.getDimension()], order.back());
  return adjoints.through(op, [&] {
    Value rows = transpose(b, op.getInput(), order);
    Value weights = transpose(b, SoftmaxOp::create(b, rows, Value()), order);
    return SmallVector{weights};
  });
}

void attachTensorRules(MLIRContext *context) {
  attachRule<view, linalg::TransposeOp, tensor::CastOp, tensor::CollapseShapeOp,
             tensor::ExpandShapeOp>(context);
  attachRule<conversion, arith::ExtFOp, arith::TruncFOp>(context);
  attachRule<extractSlice, tensor::ExtractSliceOp>(context);
  attachRule<insertSlice, tensor::InsertSliceOp>(context);
  attachRule<concat, tensor::ConcatOp>(context);
  attachRule<generate, tensor::GenerateOp>(context);
  attachRule<pad, tensor::PadOp>(context);
  attachRule<splat, tensor::SplatOp>(context);
  attachRule<fromElements, tensor::FromElementsOp>(context);
  attachRule<softmax, linalg::SoftmaxOp>(context);
}

} // namespace attn
