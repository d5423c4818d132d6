// Finds matrix products, and reads their operands where they really lie.

#include "lib/Emit/WidenFloats.h"
#include "lib/Frontend/Raise/Patterns.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Fusion/Scalarizer.h"

using namespace mlir;

namespace attn {

MatmulOp createMatmul(Builder &b, Value lhs, Value rhs, bool transposeRhs,
                      bool grouped, Type elementType) {
  // The op infers its shape from its own operands and attributes.
  auto op = MatmulOp::create(b, lhs.getType(), lhs, rhs, transposeRhs, grouped);
  SmallVector<ShapedTypeComponents> shapes;
  (void)MatmulOp::inferReturnTypeComponents(
      b.getContext(), b.getLoc(), op->getOperands(), op->getAttrDictionary(),
      op->getPropertiesStorage(), {}, shapes);
  op.getResult().setType(
      RankedTensorType::get(shapes.front().getDims(), elementType));
  return op;
}

std::pair<Element, Element> getFactors(MatmulOp op, ArrayRef<int64_t> at,
                                       int64_t depth) {
  Loops lhs(at), rhs(at);
  atColumns(lhs) = atRows(rhs) = depth;
  if (op.getTransposeRhs())
    std::swap(atRows(rhs), atColumns(rhs));
  return {Element::of(op.getLhs(), lhs), Element::of(op.getRhs(), rhs)};
}

namespace {

/// A sum of products of two stored elements.
struct Product {
  /// Whether the last two of `loops` can be the rows and the columns.
  bool fits(ArrayRef<int64_t> loops) const {
    return !lhs.runsAlong(loops.back()) && !rhs.runsAlong(atRows(loops));
  }
  Product swapped() const { return {rhs, lhs, depth, elementType}; }
  /// Whether the factors alone give every one of `loops` its size.
  bool covers(ArrayRef<int64_t> loops) const {
    return lhs.runsAlong(depth) && rhs.runsAlong(depth) &&
           llvm::all_of(loops, [&](int64_t loop) {
             return loop == kUnit || lhs.runsAlong(loop) || rhs.runsAlong(loop);
           });
  }
  bool prefersTranspose() const { return rhs.at.back() == depth; }

  /// An attn.matmul with a dimension for each of `loops`, which must fit.
  Element create(Builder &b, ArrayRef<int64_t> loops,
                 bool grouped = false) const;

  Element lhs, rhs;
  int64_t depth;
  Type elementType;
};

} // namespace

Element Product::create(Builder &b, ArrayRef<int64_t> loops,
                        bool grouped) const {
  Loops left(loops), right(loops);
  atColumns(left) = atRows(right) = depth;
  if (prefersTranspose())
    std::swap(atRows(right), atColumns(right));
  // A matrix of weights stays a matrix.
  while (right.size() > std::max<size_t>(rhs.at.size(), 2) &&
         !rhs.runsAlong(right.front()))
    right.erase(right.begin());
  Value leftView = arrange(b, lhs, left);
  return Element::of(createMatmul(b, leftView, arrange(b, rhs, right),
                                  prefersTranspose(), grouped, elementType),
                     loops);
}

/// The product of `op`, read from the earliest tensors that hold its factors.
static Product getProduct(MatmulOp op, ArrayRef<int64_t> at, int64_t depth) {
  auto [lhs, rhs] = getFactors(op, at, depth);
  return {*lhs.stored(), *rhs.stored(), depth, op.getType().getElementType()};
}

static Product getProduct(MatmulOp op) {
  return getProduct(op, Element::of(op).at, op.getType().getRank());
}

//===----------------------------------------------------------------------===//
// Contractions
//===----------------------------------------------------------------------===//

static std::optional<Element> findFactor(const Element &factor) {
  std::optional<Element> stored = factor.stored();
  if (!stored && factor.is<arith::ExtFOp>())
    stored = factor.operand(0).stored();
  return stored;
}

/// The orders of a result's loops to try, nearest to its own first. The last
/// ones make a row of a vector.
static SmallVector<Loops> getOrders(const Loops &own) {
  auto endingIn = [&](int64_t row, int64_t column) {
    Loops loops = llvm::filter_to_vector(own, [&](int64_t loop) {
      return loop == kUnit || (loop != row && loop != column);
    });
    loops.append({row, column});
    return loops;
  };
  SmallVector<Loops> orders;
  if (own.size() >= 2 && own.back() != kUnit)
    orders.push_back(own);
  for (int64_t column : llvm::reverse(own))
    for (int64_t row : llvm::reverse(own))
      if (row != column && row != kUnit && column != kUnit)
        orders.push_back(endingIn(row, column));
  for (int64_t column : llvm::reverse(own))
    if (column != kUnit)
      orders.push_back(endingIn(kUnit, column));
  return orders;
}

static LogicalResult raiseContraction(linalg::GenericOp op,
                                      PatternRewriter &rewriter, Builder &b,
                                      FunctionSizes &) {
  if (op.getNumResults() != 1 || op.getNumReductionLoops() == 0 ||
      !isMemoryEffectFree(op))
    return rewriter.notifyMatchFailure(
        op, "it is not one reduction without effects");
  Element result = Element::of(op.getResult(0));
  int64_t depth = std::ssize(result.at);
  std::optional<Reduction> sum = Reduction::match(result, depth);
  if (!sum || !isa<arith::AddFOp>(sum->combiner) ||
      !sum->term.is<arith::MulFOp>())
    return rewriter.notifyMatchFailure(
        op, "it is not a sum of products along one loop");
  std::optional<Element> lhs = findFactor(sum->term.operand(0));
  std::optional<Element> rhs = findFactor(sum->term.operand(1));
  if (!lhs || !rhs)
    return rewriter.notifyMatchFailure(op, "a factor is computed in the body");
  Product written{*lhs, *rhs, depth, getElementTypeOrSelf(result.value)};
  if (!written.covers(result.at))
    return rewriter.notifyMatchFailure(op, "a loop belongs to neither factor");

  for (const Loops &loops : getOrders(result.at))
    for (const Product &product : {written, written.swapped()}) {
      // A weighted sum that was not written as a product is best left as it is.
      if (!product.fits(loops) ||
          (atRows(loops) == kUnit && sum->term.stored()))
        continue;
      Value total = arrangeLike(b, product.create(b, loops), result);
      if (sum->start.asNumber() != 0.0)
        total = arith::AddFOp::create(b, total, sum->start.value);
      rewriter.replaceOp(op, total);
      return success();
    }
  return rewriter.notifyMatchFailure(op, "no loop belongs to one factor alone");
}

//===----------------------------------------------------------------------===//
// Operands
//===----------------------------------------------------------------------===//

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
  Product product = getProduct(op);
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
  Product product = getProduct(op);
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
    double scale = 1;
    std::optional<Element> stored = x.stored();
    if (factor && tryScale(scale, *factor) && stored &&
        stored->runsAlongAll(scaled.at))
      return std::pair(*stored, scale);
  }
  return std::nullopt;
}

/// (c · Q) Kᵀ = c · (Q Kᵀ), through any views. That spares a pass over Q or K,
/// and lets the other rewrites see them.
static LogicalResult moveFactor(MatmulOp op, PatternRewriter &rewriter,
                                Builder &b, FunctionSizes &) {
  if (op.getRhs().getType().getRank() < 3 || isMadeOfScores(op.getLhs()))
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

//===----------------------------------------------------------------------===//
// Orientation
//===----------------------------------------------------------------------===//

/// The softmax of which `factor` is a weight, if its rows run along `depth`.
static SoftmaxOp findWeights(const Element &factor, int64_t depth) {
  auto softmax = skipConversions(factor.value).getDefiningOp<SoftmaxOp>();
  return softmax && factor.at.back() == depth ? softmax : nullptr;
}

/// Vᵀ Pᵀ = (P V)ᵀ
static LogicalResult putWeightsLeft(MatmulOp op, PatternRewriter &rewriter,
                                    Builder &b, FunctionSizes &) {
  Element result = Element::of(op);
  Product product = getProduct(op);
  if (op.getGrouped() || !product.covers(result.at) ||
      !findWeights(product.rhs, product.depth) ||
      findWeights(product.lhs, product.depth))
    return rewriter.notifyMatchFailure(op,
                                       "a softmax is not its right side alone");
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
  Product product = getProduct(op);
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

/// The first product that `scores` comes from by pointwise ops.
static std::optional<Element> findDots(const Element &scores) {
  SmallVector<Element> stack = {scores};
  DenseSet<Value> seen;
  while (!stack.empty()) {
    Element element = stack.pop_back_val().settled();
    Operation *op = element.value.getDefiningOp();
    if (!op || !seen.insert(element.value).second)
      continue;
    if (isa<MatmulOp>(op))
      return element;
    if (isa<ScaleOp, MaskOp>(op))
      stack.push_back(element.operand(0));
    else if (OpTrait::hasElementwiseMappableTraits(op))
      for (unsigned i : llvm::reverse(llvm::seq(op->getNumOperands())))
        stack.push_back(element.operand(i));
  }
  return std::nullopt;
}

static void orient(SoftmaxOp softmax) {
  Element scores = Element::of(softmax.getInput());
  std::optional<Element> dots = findDots(scores);
  if (!dots || scores.at.size() < 2 ||
      llvm::none_of(softmax->getUsers(),
                    llvm::IsaPred<MatmulOp, arith::TruncFOp, arith::ExtFOp>) ||
      (dots->at.size() <= scores.at.size() &&
       dots->at == Element::of(dots->value, scores.at).at))
    return;
  auto op = dots->value.getDefiningOp<MatmulOp>();
  Product written = getProduct(op, dots->at, std::ssize(scores.at));
  if (op.getGrouped() || !written.covers(dots->at))
    return;
  for (const Product &product : {written, written.swapped()})
    if (product.fits(scores.at)) {
      Builder b(op.getLoc(), op);
      op.replaceAllUsesWith(
          arrangeLike(b, product.create(b, scores.at), *dots));
      return;
    }
}

void orientScores(func::FuncOp function) { function.walk(orient); }

void addProductRewrites(Rewrites &rewrites) {
  rewrites.add("raise-contraction", raiseContraction);
  rewrites.add("move-factor", moveFactor);
  rewrites.add("put-weights-left", putWeightsLeft);
  rewrites.add("view-scores-not-weights", viewScoresNotWeights);
  rewrites.add("skip-copies", skipCopies);
}

void addGroupingRewrite(Rewrites &rewrites) {
  rewrites.add("group-heads", groupHeads);
}

} // namespace attn
