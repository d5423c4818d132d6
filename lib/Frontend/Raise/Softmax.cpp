// Finds softmaxes, and removes what exporters add to them for safety.

#include "lib/Frontend/Raise/Guards.h"
#include "lib/Frontend/Raise/Patterns.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn {

/// The softmax of a stored element along `axis`, which goes into `replaced`.
static Element createSoftmax(Builder &b, const Element &logits, int64_t axis,
                             Value replaced) {
  Loops loops = logits.at;
  llvm::erase(loops, axis);
  loops.push_back(axis);
  auto op = SoftmaxOp::create(b, arrange(b, logits, loops), Value());
  if (isTestedForNaN(replaced))
    setGuard(op, NAN);
  return {op, loops};
}

static bool isGraphFloat(Type type) {
  return isa<Float16Type, BFloat16Type, Float32Type, Float64Type>(type);
}

static LogicalResult raiseNamedSoftmax(linalg::SoftmaxOp op,
                                       PatternRewriter &rewriter, Builder &b,
                                       FunctionSizes &) {
  Element logits = Element::of(op.getInput());
  int64_t axis = op.getDimension();
  if (!op.hasPureTensorSemantics() || !logits.runsAlong(axis) ||
      !isGraphFloat(getElementTypeOrSelf(op.getInput())))
    return rewriter.notifyMatchFailure(
        op, "it is on buffers, of one column, or of another type");
  Value result = op->getResult(0);
  rewriter.replaceOp(op, arrangeLike(b, createSoftmax(b, logits, axis, result),
                                     Element::of(result)));
  return success();
}

/// The two sides of `x / y` or of `x · (1 / y)`.
static std::optional<std::pair<Element, Element>>
matchQuotient(const Element &element) {
  if (element.is<arith::DivFOp>())
    return std::pair(element.operand(0), element.operand(1));
  for (const auto &[x, inverse] : element.bothWays<arith::MulFOp>())
    if (inverse.is<arith::DivFOp>() && inverse.operand(0).asNumber() == 1.0)
      return std::pair(x, inverse.operand(1));
  return std::nullopt;
}

/// Whether `total` is the sum of all of `term` along `axis`, of that `length`.
static bool isSumOf(const Element &total, const Element &term, int64_t axis,
                    Extent length, FunctionSizes &sizes) {
  std::optional<Reduction> sum = Reduction::match(total, axis);
  return sum && !total.settled().runsAlong(axis) &&
         isa<arith::AddFOp>(sum->combiner) && sum->start.asNumber() == 0.0 &&
         sum->term.sameAs(term) &&
         (sum->term.settled().value == term.settled().value ||
          sizes.of(sum->length) == sizes.of(length));
}

/// Whether `element` can have a tensor no larger than those that exist.
static bool isCheapToStore(const Element &element) {
  Operation *owner = Value(element.value).getParentBlock()->getParentOp();
  return element.stored() ||
         (isa<linalg::LinalgOp>(owner) &&
          cast<linalg::LinalgOp>(owner).getNumReductionLoops() == 0);
}

/// exp(x) / Σ exp(x) = softmax(x)
static std::optional<Element> raiseWeights(Builder &b, linalg::GenericOp op,
                                           Value quotient, const Element &power,
                                           const Element &total,
                                           FunctionSizes &sizes) {
  if (!power.is<math::ExpOp>() || !isCheapToStore(power.operand(0)))
    return std::nullopt;
  Element logits = power.operand(0).stored().value_or(power.operand(0));
  for (int64_t axis : logits.at)
    if (axis != kUnit &&
        isSumOf(total, power, axis, getExtent(op, axis), sizes))
      return createSoftmax(b, materialize(b, logits), axis, quotient);
  return std::nullopt;
}

/// (exp(x) · V) / Σ exp(x) = softmax(x) · V
static std::optional<Element> raiseOutput(Builder &b, linalg::GenericOp op,
                                          Value quotient, const Element &output,
                                          const Element &total,
                                          FunctionSizes &sizes) {
  Element result = output.settled();
  auto product = result.value.getDefiningOp<MatmulOp>();
  if (!product)
    return std::nullopt;
  int64_t key = op.getNumLoops();
  auto [lhs, rhs] = getFactors(product, result.at, key);
  for (auto [side, power] : llvm::enumerate(std::array{lhs, rhs})) {
    if (!power.is<math::ExpOp>() || (side == 1 && product.getGrouped()) ||
        !isSumOf(total, power, key, {product.getLhs(), -1}, sizes))
      continue;
    Element logits = power.operand(0).stored().value_or(power.operand(0));
    if (!logits.runsAlongAll(power.at))
      continue;
    Value weights = arrangeLike(
        b, createSoftmax(b, materialize(b, logits), key, quotient), power);
    Operation *copy = b.clone(*product);
    copy->setOperand(side, weights);
    return Element{copy->getResult(0), result.at};
  }
  return std::nullopt;
}

static LogicalResult raiseQuotient(linalg::GenericOp op,
                                   PatternRewriter &rewriter, Builder &b,
                                   FunctionSizes &sizes) {
  for (Operation &scalar : op.getBody()->without_terminator()) {
    if (!isa<arith::DivFOp, arith::MulFOp>(scalar) ||
        !isGraphFloat(scalar.getResult(0).getType()))
      continue;
    auto sides = matchQuotient(Element::inBody(op, scalar.getResult(0)));
    if (!sides)
      continue;
    for (auto raise : {raiseWeights, raiseOutput})
      if (auto raised = raise(b, op, scalar.getResult(0), sides->first,
                              sides->second, sizes)) {
        replaceWithInput(rewriter, op, scalar.getResult(0), *raised);
        return success();
      }
  }
  return rewriter.notifyMatchFailure(
      op, "it does not divide exponentials by their sum");
}

/// The rewrites start from scalars in a body.
template <typename Op>
static LogicalResult generalizeAfterLinalg(Op op, PatternRewriter &rewriter,
                                           Builder &, FunctionSizes &) {
  if (!isElementwiseOnTensors(op) ||
      llvm::none_of(op->getOperands(), [](Value operand) {
        return operand.getDefiningOp<linalg::GenericOp>();
      }))
    return rewriter.notifyMatchFailure(
        op, "no operand comes from a linalg.generic");
  generalize(op, rewriter);
  return success();
}

bool isMaximumOf(Element highest, const Element &element, int64_t axis) {
  for (const auto &[x, floor] : highest.bothWays<arith::MaximumFOp>())
    if (floor.asNumber() == -INFINITY)
      highest = x;
  std::optional<Reduction> maximum = Reduction::match(highest, axis);
  return maximum && !highest.settled().runsAlong(axis) &&
         isa<arith::MaximumFOp, arith::MaxNumFOp>(maximum->combiner) &&
         maximum->start.asNumber().value_or(1) <= 0 &&
         maximum->term.sameAs(element);
}

/// softmax(x − max x) = softmax(x)
static LogicalResult dropShift(SoftmaxOp op, PatternRewriter &rewriter,
                               Builder &b, FunctionSizes &) {
  Element shifted = Element::of(op.getInput());
  if (op.getSink() || !shifted.is<arith::SubFOp>())
    return rewriter.notifyMatchFailure(
        op, "it has a sink, or its input is no difference");
  Element logits = shifted.operand(0).stored().value_or(shifted.operand(0));
  if (!logits.runsAlongAll(shifted.at) ||
      !isMaximumOf(shifted.operand(1), logits, shifted.at.back()))
    return rewriter.notifyMatchFailure(
        op, "what is subtracted is not the row's maximum");
  Value input = arrangeLike(b, materialize(b, logits), shifted);
  rewriter.modifyOpInPlace(op, [&] { op.getInputMutable().assign(input); });
  return success();
}

/// attn-fuse knows a change of the weights' type as an arith op on the tensor.
static LogicalResult raiseConversion(linalg::GenericOp op,
                                     PatternRewriter &rewriter, Builder &b,
                                     FunctionSizes &) {
  if (op.getNumResults() != 1 || !isMemoryEffectFree(op))
    return rewriter.notifyMatchFailure(op,
                                       "it has several results, or effects");
  Element result = Element::of(op.getResult(0));
  if (!result.is<arith::TruncFOp, arith::ExtFOp>())
    return rewriter.notifyMatchFailure(op, "it is no change of a float's type");
  Element weights = result.operand(0).settled();
  if (!weights.value.getDefiningOp<SoftmaxOp>() ||
      !weights.runsAlongAll(result.at))
    return rewriter.notifyMatchFailure(op,
                                       "it does not convert all of a softmax");
  Type type = cast<ShapedType>(weights.value.getType())
                  .clone(getElementTypeOrSelf(result.value));
  weights.value =
      clone(b, result.settled().value.getDefiningOp(), type, weights.value)
          ->getResult(0);
  rewriter.replaceOp(op, arrangeLike(b, weights, result));
  return success();
}

/// A column that is appended before a softmax and cut off after it is a sink.
static LogicalResult raiseSink(tensor::ExtractSliceOp op,
                               PatternRewriter &rewriter, Builder &b,
                               FunctionSizes &sizes) {
  auto softmax = op.getSource().getDefiningOp<SoftmaxOp>();
  auto concat = softmax && !softmax.getSink() && !getGuard(softmax)
                    ? softmax.getInput().getDefiningOp<tensor::ConcatOp>()
                    : nullptr;
  int64_t rank = op.getSourceType().getRank();
  if (!concat || concat.getInputs().size() != 2 || rank < 2 ||
      std::cmp_not_equal(concat.getDim(), rank - 1) ||
      op.getType().getRank() != rank || !op.hasZeroOffset() ||
      !op.hasUnitStride())
    return rewriter.notifyMatchFailure(
        op,
        "it does not cut the last columns off a plain softmax of two parts");
  Value scores = concat.getInputs()[0];
  for (int64_t i : llvm::seq(rank))
    if (sizes.of(Extent(op, i)) != sizes.of(Extent(scores, i)))
      return rewriter.notifyMatchFailure(
          op, "it does not keep just the first part");
  Element column = Element::of(concat.getInputs()[1]);
  Element sink = *column.stored();
  if (column.at.back() != kUnit || sink.runsAlong(rank - 2))
    return rewriter.notifyMatchFailure(
        op, "the second part is not one logit for each matrix");
  Value weights = SoftmaxOp::create(
      b, scores, arrange(b, sink, ArrayRef(column.at).drop_back(2)));
  rewriter.replaceOp(op, castTo(b, weights, op.getType()));
  return success();
}

void addSoftmaxRewrites(Rewrites &rewrites) {
  rewrites.add("raise-named-softmax", raiseNamedSoftmax);
  rewrites.add("generalize-after-linalg", generalizeAfterLinalg<arith::DivFOp>);
  rewrites.add("raise-quotient", raiseQuotient);
  rewrites.add("drop-shift", dropShift);
  addGuardRewrite(rewrites);
  rewrites.add("raise-conversion", raiseConversion);
  rewrites.add("raise-sink", raiseSink);
}

} // namespace attn
