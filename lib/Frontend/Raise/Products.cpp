// Reads the operands of products where they really lie.

#include "lib/Analysis/Scale.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Frontend/Raise/Factors.h"
#include "lib/Frontend/Raise/Patterns.h"
#include "lib/Frontend/Raise/Scores.h"

using namespace mlir;

namespace attn {

static bool isReshape(Operation *op) {
  return isa_and_present<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(op);
}

/// Whether a reshape of units hides a transposition, which attention could take
/// as a layout.
static bool hidesTranspose(Value operand, const Element &stored) {
  Operation *reshape = operand.getDefiningOp();
  return isReshape(reshape) && stored.value != operand &&
         reshape->getOperand(0).getDefiningOp<linalg::TransposeOp>();
}

/// A product broadcasts its operands itself, and can transpose the right one.
static LogicalResult skipCopies(MatmulOp op, PatternRewriter &rewriter,
                                Builder &b, FunctionSizes &) {
  Element result = Element::of(op);
  Product product = Product::of(op);
  auto [lhs, rhs] = getFactors(op, result.at, product.depth);
  if (op.getGrouped() || !product.covers(result.at))
    return rewriter.notifyMatchFailure(
        op, "it is grouped, or a copy gives it a size");
  if (product.lhs.runsAlongAll(lhs.at) && product.rhs.runsAlongAll(rhs.at) &&
      product.prefersTranspose() == op.getTransposeRhs() &&
      !hidesTranspose(lhs.value, product.lhs) &&
      !hidesTranspose(rhs.value, product.rhs))
    return rewriter.notifyMatchFailure(
        op, "no operand is a repeated or transposed copy");
  rewriter.replaceOp(op, arrangeLike(b, product.create(b, result.at), result));
  return success();
}

/// Heads that are each repeated in a row are grouped heads.
static LogicalResult groupHeads(MatmulOp op, PatternRewriter &rewriter,
                                Builder &b, FunctionSizes &) {
  Element result = Element::of(op);
  Product product = Product::of(op);
  auto collapse = product.rhs.value.getDefiningOp<tensor::CollapseShapeOp>();
  if (!collapse || op.getGrouped() || result.at.size() < 3 ||
      !product.covers(result.at))
    return rewriter.notifyMatchFailure(
        op, "it is grouped, or its right side is not collapsed heads");
  int64_t head = atHeads(result.at), copy = product.depth + 1;

  // The head's loop splits into itself and one that numbers the copies.
  Element parts = Element::of(collapse.getSrc());
  for (auto [loop, group] :
       llvm::zip_equal(product.rhs.at, collapse.getReassociationIndices())) {
    llvm::erase_if(group, [&](int64_t i) { return parts.at[i] == kUnit; });
    if (group.size() > (loop == head ? 2 : 1))
      return rewriter.notifyMatchFailure(
          op, "the right side joins more than heads and their copies");
    for (int64_t i : group)
      parts.at[i] = i == group.front() ? loop : copy;
  }
  product.rhs = *parts.stored();
  if (!parts.runsAlong(copy) || product.rhs.runsAlong(copy) ||
      !product.lhs.runsAlong(head) || !product.covers(result.at))
    return rewriter.notifyMatchFailure(
        op, "the right side's heads are not repeated in a row");
  Element grouped = product.create(b, result.at, product.rhs.runsAlong(head));
  rewriter.replaceOp(op, arrangeLike(b, grouped, result));
  return success();
}

/// `x` and `c`, if `tensor` is `x · c` for a constant that attention can apply.
static std::optional<std::pair<Element, double>> matchScaling(Value tensor) {
  Element scaled = Element::of(tensor);
  SmallVector<std::pair<Element, std::optional<double>>> readings;
  if (auto scale = tensor.getDefiningOp<ScaleOp>();
      scale && scale.getConstant())
    readings.emplace_back(Element::of(scale.getInput()),
                          scale.getConstant()->convertToDouble());
  for (const auto &[x, factor] : scaled.bothWays<arith::MulFOp>())
    readings.emplace_back(x, factor.asNumber());
  if (scaled.is<arith::DivFOp>())
    readings.emplace_back(scaled.operand(0),
                          1 / scaled.operand(1).asNumber().value_or(0));
  for (const auto &[x, factor] : readings) {
    std::optional<Element> stored = x.stored();
    if (factor && canBeScale(*factor) && stored &&
        stored->runsAlongAll(scaled.at))
      return std::pair(*stored, *factor);
  }
  return std::nullopt;
}

/// (c · Q) Kᵀ = c · (Q Kᵀ), through any views. That spares a pass over Q or K,
/// and lets the other rewrites see them.
static LogicalResult moveFactor(MatmulOp op, PatternRewriter &rewriter,
                                Builder &b, FunctionSizes &) {
  if (!isBatched(op) || isMadeOfScores(op.getLhs()))
    return rewriter.notifyMatchFailure(
        op, "it is a projection, or a product of weights");
  for (OpOperand &operand : op->getOpOperands()) {
    SmallVector<Operation *> views;
    Value source = operand.get();
    while (getViewed(source.getDefiningOp()))
      source = getViewed(views.emplace_back(source.getDefiningOp()));
    auto scaling = matchScaling(source);
    if (!scaling)
      continue;

    Value plain = arrangeLike(b, scaling->first, Element::of(source));
    for (Operation *view : llvm::reverse(views)) {
      Operation *copy = b.clone(*view);
      copy->setOperand(0, plain);
      plain = copy->getResult(0);
    }
    auto dots = cast<MatmulOp>(b.clone(*op));
    dots->setOperand(operand.getOperandNumber(), plain);
    // The factor may have been there to keep 16 bits from overflowing.
    if (op.getType().getElementTypeBitWidth() < 32)
      dots.getResult().setType(op.getType().clone(b.getF32Type()));
    Value scaled =
        ScaleOp::create(b, dots, Value(), b.getF64FloatAttr(scaling->second));
    if (scaled.getType() != op.getType())
      scaled = arith::TruncFOp::create(b, op.getType(), scaled);
    rewriter.replaceOp(op, scaled);
    return success();
  }
  return rewriter.notifyMatchFailure(op, "no operand is scaled by a constant");
}

/// The softmax of which `factor` is a weight, if its rows run along `depth`.
static SoftmaxOp findWeights(const Element &factor, int64_t depth) {
  auto softmax = skipConversions(factor.value).getDefiningOp<SoftmaxOp>();
  return softmax && factor.at.back() == depth ? softmax : nullptr;
}

/// Vᵀ Pᵀ = (P V)ᵀ
static LogicalResult putWeightsLeft(MatmulOp op, PatternRewriter &rewriter,
                                    Builder &b, FunctionSizes &) {
  Element result = Element::of(op);
  Product product = Product::of(op);
  auto holdsWeights = [&](const Element &factor) {
    return findWeights(factor, product.depth) || isWeighted(factor.value);
  };
  if (op.getGrouped() || !product.covers(result.at) ||
      !holdsWeights(product.rhs) || holdsWeights(product.lhs))
    return rewriter.notifyMatchFailure(
        op, "the weights are not its right side alone");
  Loops loops = result.at;
  std::swap(atRows(loops), atColumns(loops));
  rewriter.replaceOp(
      op, arrangeLike(b, product.swapped().create(b, loops), result));
  return success();
}

/// A view of the weights that keeps their rows is a view of the scores.
static LogicalResult viewScoresNotWeights(MatmulOp op,
                                          PatternRewriter &rewriter, Builder &b,
                                          FunctionSizes &) {
  Product product = Product::of(op);
  Element lhs = getFactors(op, Element::of(op).at, product.depth).first;
  SoftmaxOp softmax = findWeights(product.lhs, product.depth);
  if (!softmax || softmax.getSink() || product.lhs.value == lhs.value ||
      !product.lhs.runsAlongAll(lhs.at))
    return rewriter.notifyMatchFailure(
        op, "its left side is no view of a softmax without a sink");
  auto type = op.getLhs().getType();
  Value scores = arrange(b, {softmax.getInput(), product.lhs.at}, lhs.at);
  scores = castTo(b, scores, type.clone(getElementTypeOrSelf(scores)));
  Value weights = clone(b, softmax, scores.getType(), scores)->getResult(0);
  weights = convertFloats(b, weights, type.getElementType());
  rewriter.modifyOpInPlace(op, [&] { op.getLhsMutable().assign(weights); });
  return success();
}

void addProductRewrites(Rewrites &rewrites) {
  rewrites.add("move-factor", moveFactor);
  rewrites.add("put-weights-left", putWeightsLeft);
  rewrites.add("view-scores-not-weights", viewScoresNotWeights);
  rewrites.add("skip-copies", skipCopies);
}

void addGroupingRewrite(Rewrites &rewrites) {
  rewrites.add("group-heads", groupHeads);
}

} // namespace attn
