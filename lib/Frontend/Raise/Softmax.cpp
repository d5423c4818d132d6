// Finds softmaxes, and removes what exporters add to them for safety.

#include "lib/Emit/WidenFloats.h"
#include "lib/Frontend/Raise/Factors.h"
#include "lib/Frontend/Raise/Guards.h"
#include "lib/Frontend/Raise/Patterns.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn {

/// The softmax of a stored element along `axis`, to take the place of
/// `replaced` and in the element type of `model`.
static Element createSoftmax(Builder &b, const Element &logits, int64_t axis,
                             Value replaced, Value model) {
  Loops loops = logits.at;
  llvm::erase(loops, axis);
  loops.push_back(axis);
  auto op = SoftmaxOp::create(b, arrange(b, logits, loops), Value());
  if (isTestedForNaN(replaced))
    setGuard(op, NAN);
  return {convertFloats(b, op, getElementTypeOrSelf(model)), loops};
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
  rewriter.replaceOp(
      op, arrangeLike(b, createSoftmax(b, logits, axis, result, result),
                      Element::of(result)));
  return success();
}

/// The two sides of `x / y` or of `x · (1 / y)`.
static std::optional<std::pair<Element, Element>>
matchQuotient(const Element &element) {
  if (element.is<arith::DivFOp>())
    return std::pair(element.operand(0), element.operand(1));
  for (const auto &[x, factor] : element.bothWays<arith::MulFOp>())
    if (Element inverse = factor.unconverted();
        inverse.is<arith::DivFOp>() && inverse.operand(0).asNumber() == 1.0)
      return std::pair(x, inverse.operand(1));
  return std::nullopt;
}

/// Whether `total` is the sum of all of `term` along `axis`, of that `length`.
static bool isSumOf(const Element &total, const Element &term, int64_t axis,
                    Extent length, FunctionSizes &sizes) {
  std::optional<Reduction> sum = Reduction::match(total.unconverted(), axis);
  if (!sum || total.unconverted().settled().runsAlong(axis) ||
      !isa<arith::AddFOp>(sum->combiner) || sum->start.asNumber() != 0.0)
    return false;
  Element summed = sum->term.unconverted();
  return summed.sameAs(term) &&
         (summed.settled().value == term.settled().value ||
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
      return createSoftmax(b, materialize(b, logits), axis, quotient, quotient);
  return std::nullopt;
}

/// `sink` with a dimension for each of `batch`, if it is a number or a tensor
/// that runs along no others.
static Value arrangeSink(Builder &b, const Element &sink,
                         ArrayRef<int64_t> batch) {
  if (std::optional<double> number = sink.asNumber()) {
    auto type = RankedTensorType::get({}, getElementTypeOrSelf(sink.value));
    return arith::ConstantOp::create(
        b, DenseElementsAttr::get(
               type, b.getFloatAttr(type.getElementType(), *number)));
  }
  std::optional<Element> stored = sink.stored();
  if (!stored || !Element{{}, Loops(batch)}.runsAlongAll(stored->at))
    return {};
  return arrange(b, *stored, batch);
}

/// exp(x − m) / (Σ exp(x − m) + exp(t − m)) = softmax(x) with the sink t.
/// Without a shift m, the last term may be 1.
static std::optional<Element> raiseSinkWeights(Builder &b, linalg::GenericOp op,
                                               Value quotient,
                                               const Element &power,
                                               const Element &total,
                                               FunctionSizes &sizes) {
  if (!power.is<math::ExpOp>() || power.at.size() < 2 ||
      isTestedForNaN(quotient))
    return std::nullopt;
  for (const auto &[sum, rest] :
       total.unconverted().bothWays<arith::AddFOp>()) {
    Element logits = power.operand(0).unconverted(), share = rest.unconverted();
    std::optional<Element> shift, sink;
    if (share.is<math::ExpOp>())
      sink = share.operand(0).unconverted();
    else if (share.asNumber() != 1.0)
      continue;
    if (sink && sink->is<arith::SubFOp, arith::NegFOp>() &&
        logits.is<arith::SubFOp>() &&
        sink->operand(sink->is<arith::SubFOp>()).sameAs(logits.operand(1))) {
      shift = logits.operand(1);
      logits = logits.operand(0);
      sink = sink->is<arith::SubFOp>() ? std::optional(sink->operand(0))
                                       : std::nullopt;
    }
    std::optional<Element> scores = logits.stored();
    int64_t axis = scores && scores->at.size() >= 2 ? scores->at.back() : kUnit;
    if (axis == kUnit ||
        !isSumOf(sum, power, axis, getExtent(op, axis), sizes) ||
        (shift && shift->stored().value_or(*shift).runsAlong(axis)))
      continue;
    Value logit = arrangeSink(b, sink ? *sink : Element{f32Constant(b, 0)},
                              batchOf(scores->at));
    if (!logit)
      continue;
    Value input = convertFloats(b, scores->value, quotient.getType());
    return Element{SoftmaxOp::create(b, input, logit), scores->at};
  }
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
  for (auto [side, factor] : llvm::enumerate(std::array{lhs, rhs})) {
    Element power = factor.unconverted();
    if (!power.is<math::ExpOp>() || (side == 1 && product.getGrouped()) ||
        !isSumOf(total, power, key, {product.getLhs(), -1}, sizes))
      continue;
    Element logits = power.operand(0).stored().value_or(power.operand(0));
    if (!logits.runsAlongAll(factor.at))
      continue;
    Value weights = arrangeLike(
        b,
        createSoftmax(b, materialize(b, logits), key, quotient, factor.value),
        factor);
    Operation *copy = b.clone(*product);
    copy->setOperand(side, weights);
    return Element{convertFloats(b, copy->getResult(0), quotient.getType()),
                   result.at};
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
    for (auto raise : {raiseWeights, raiseSinkWeights, raiseOutput})
      if (auto raised =
              raise(b, op, scalar.getResult(0), sides->first.unconverted(),
                    sides->second, sizes)) {
        replaceWithInput(rewriter, op, scalar.getResult(0), *raised);
        return success();
      }
  }
  return rewriter.notifyMatchFailure(
      op, "it does not divide exponentials by their sum");
}

/// Whether `total` is log Σ exp of `logits` along `axis`, of that `length`.
static bool isLogSumExpOf(const Element &total, const Element &logits,
                          int64_t axis, Extent length, FunctionSizes &sizes) {
  Element source = total.unconverted().settled();
  if (auto op = source.value.getDefiningOp<LogSumExpOp>()) {
    Element term{op.getInput(), source.at};
    term.at.push_back(axis);
    return !source.runsAlong(axis) &&
           term.unconverted().sameAs(logits.unconverted()) &&
           sizes.of(Extent(term.value, kColumns)) == sizes.of(length);
  }
  if (!source.is<math::LogOp>())
    return false;
  std::optional<Reduction> sum =
      Reduction::match(source.operand(0).unconverted(), axis);
  Element power = sum ? sum->term.unconverted() : source;
  return power.is<math::ExpOp>() && sizes.of(sum->length) == sizes.of(length) &&
         power.operand(0).unconverted().sameAs(logits.unconverted()) &&
         isSumOf(source.operand(0), power, axis, length, sizes);
}

/// exp(x − log Σ exp(x)) = softmax(x)
static LogicalResult raiseLogarithm(linalg::GenericOp op,
                                    PatternRewriter &rewriter, Builder &b,
                                    FunctionSizes &sizes) {
  for (auto power : op.getOps<math::ExpOp>()) {
    Element shifted = Element::inBody(op, power.getOperand()).unconverted();
    if (!isGraphFloat(power.getType()) || !shifted.is<arith::SubFOp>() ||
        !isCheapToStore(shifted.operand(0)))
      continue;
    Element logits = shifted.operand(0).stored().value_or(shifted.operand(0));
    for (int64_t axis : logits.at)
      if (axis != kUnit && isLogSumExpOf(shifted.operand(1), logits, axis,
                                         getExtent(op, axis), sizes)) {
        replaceWithInput(
            rewriter, op, power,
            createSoftmax(b, materialize(b, logits), axis, power, power));
        return success();
      }
  }
  return rewriter.notifyMatchFailure(
      op, "it takes no exponential of logits less their log-sum-exp");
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
  highest = highest.unconverted();
  for (const auto &[x, floor] : highest.bothWays<arith::MaximumFOp>())
    if (floor.asNumber() == -INFINITY)
      highest = x;
  std::optional<Reduction> maximum = Reduction::match(highest, axis);
  return maximum && !highest.settled().runsAlong(axis) &&
         isa<arith::MaximumFOp, arith::MaxNumFOp>(maximum->combiner) &&
         maximum->start.asNumber().value_or(1) <= 0 &&
         maximum->term.unconverted().sameAs(element.unconverted());
}

/// softmax(x − max x) = softmax(x)
static LogicalResult dropShift(SoftmaxOp op, PatternRewriter &rewriter,
                               Builder &b, FunctionSizes &) {
  Element given = Element::of(op.getInput()), shifted = given.unconverted();
  if (op.getSink() || !shifted.is<arith::SubFOp>())
    return rewriter.notifyMatchFailure(
        op, "it has a sink, or its input is no difference");
  Element logits = shifted.operand(0).stored().value_or(shifted.operand(0));
  // A floor keeps a row of −inf from becoming NaN, as attn.softmax does anyway.
  Element shift = shifted.operand(1).unconverted();
  for (const auto &[x, floor] : shift.bothWays<arith::MaximumFOp>())
    if (floor.asNumber().value_or(1) <= 0)
      shift = x;
  if (!logits.runsAlongAll(given.at) ||
      !isMaximumOf(shift, logits, given.at.back()))
    return rewriter.notifyMatchFailure(
        op, "what is subtracted is not the row's maximum");
  if (getElementTypeOrSelf(logits.value).getIntOrFloatBitWidth() >
      op.getType().getElementTypeBitWidth())
    return rewriter.notifyMatchFailure(
        op, "the logits are rounded after the shift");
  logits = materialize(b, logits);
  logits.value = convertFloats(b, logits.value, op.getType().getElementType());
  Value input = arrangeLike(b, logits, given);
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

/// A column that is added before a softmax and cut off after it is a sink.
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
      op.getType().getRank() != rank || !op.hasUnitStride())
    return rewriter.notifyMatchFailure(
        op, "it does not cut columns off a plain softmax of two parts");
  SmallVector<OpFoldResult> offsets = op.getMixedOffsets();
  bool isSinkFirst = isOneInteger(offsets.back());
  Value scores = concat.getInputs()[isSinkFirst];
  if (!llvm::all_of(llvm::drop_end(offsets, isSinkFirst), isZeroInteger) ||
      sizes.ofShape(op) != sizes.ofShape(scores))
    return rewriter.notifyMatchFailure(op, "it does not keep just one part");
  Element column = Element::of(concat.getInputs()[!isSinkFirst]);
  Value sink = column.at.back() == kUnit
                   ? arrangeSink(b, column, batchOf(column.at))
                   : Value();
  if (!sink)
    return rewriter.notifyMatchFailure(
        op, "the other part is not one logit for each matrix");
  rewriter.replaceOp(
      op, castTo(b, SoftmaxOp::create(b, scores, sink), op.getType()));
  return success();
}

void addSoftmaxRewrites(Rewrites &rewrites) {
  rewrites.add("raise-named-softmax", raiseNamedSoftmax);
  rewrites.add("generalize-after-linalg", generalizeAfterLinalg<arith::DivFOp>);
  rewrites.add("raise-quotient", raiseQuotient);
  rewrites.add("raise-logarithm", raiseLogarithm);
  rewrites.add("drop-shift", dropShift);
  addGuardRewrite(rewrites);
  rewrites.add("raise-conversion", raiseConversion);
  rewrites.add("raise-sink", raiseSink);
}

} // namespace attn
