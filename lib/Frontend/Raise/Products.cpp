// Finds matrix products, and reads their operands where they really lie.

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
  lhs.back() = rhs.end()[-2] = depth;
  if (op.getTransposeRhs())
    std::swap(rhs.end()[-2], rhs.back());
  return {Element::of(op.getLhs(), lhs), Element::of(op.getRhs(), rhs)};
}

namespace {

/// A sum of products of two stored elements.
struct Product {
  /// Whether the last two of `loops` can be the rows and the columns.
  bool fits(ArrayRef<int64_t> loops) const {
    return !lhs.runsAlong(loops.back()) && !rhs.runsAlong(loops.end()[-2]);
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
  left.back() = right.end()[-2] = depth;
  if (prefersTranspose())
    std::swap(right.end()[-2], right.back());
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
                                      SizeAlgebra &) {
  if (op.getNumResults() != 1 || op.getNumReductionLoops() == 0 ||
      !isMemoryEffectFree(op))
    return failure();
  Element result = Element::of(op.getResult(0));
  int64_t depth = std::ssize(result.at);
  std::optional<Reduction> sum = Reduction::match(result, depth);
  if (!sum || !isa<arith::AddFOp>(sum->combiner) ||
      !sum->term.is<arith::MulFOp>())
    return failure();
  std::optional<Element> lhs = findFactor(sum->term.operand(0));
  std::optional<Element> rhs = findFactor(sum->term.operand(1));
  if (!lhs || !rhs)
    return failure();
  Product written{*lhs, *rhs, depth, getElementTypeOrSelf(result.value)};
  if (!written.covers(result.at))
    return failure();

  for (const Loops &loops : getOrders(result.at))
    for (const Product &product : {written, written.swapped()}) {
      // A weighted sum that was not written as a product is best left as it is.
      if (!product.fits(loops) ||
          (loops.end()[-2] == kUnit && sum->term.stored()))
        continue;
      Value total = arrangeLike(b, product.create(b, loops), result);
      if (sum->start.asNumber() != 0.0)
        total = arith::AddFOp::create(b, total, sum->start.value);
      rewriter.replaceOp(op, total);
      return success();
    }
  return failure();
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
                                Builder &b, SizeAlgebra &) {
  Element result = Element::of(op);
  Product product = getProduct(op);
  auto [lhs, rhs] = getFactors(op, result.at, product.depth);
  if (op.getGrouped() || !product.covers(result.at))
    return failure();
  if (product.lhs.runsAlongAll(lhs.at) && product.rhs.runsAlongAll(rhs.at) &&
      product.prefersTranspose() == op.getTransposeRhs() &&
      !hidesTranspose(lhs.value, product.lhs) &&
      !hidesTranspose(rhs.value, product.rhs))
    return failure();
  rewriter.replaceOp(op, arrangeLike(b, product.create(b, result.at), result));
  return success();
}

/// Heads that are each repeated in a row are grouped heads.
static LogicalResult groupHeads(MatmulOp op, PatternRewriter &rewriter,
                                Builder &b, SizeAlgebra &) {
  Element result = Element::of(op);
  Product product = getProduct(op);
  auto collapse = product.rhs.value.getDefiningOp<tensor::CollapseShapeOp>();
  if (!collapse || op.getGrouped() || result.at.size() < 3 ||
      !product.covers(result.at))
    return failure();
  int64_t head = result.at.end()[-3], copy = product.depth + 1;

  // The head's loop splits into itself and one that numbers the copies.
  Element parts = Element::of(collapse.getSrc());
  for (auto [loop, group] :
       llvm::zip_equal(product.rhs.at, collapse.getReassociationIndices())) {
    llvm::erase_if(group, [&](int64_t i) { return parts.at[i] == kUnit; });
    if (group.size() > (loop == head ? 2 : 1))
      return failure();
    for (int64_t i : group)
      parts.at[i] = i == group.front() ? loop : copy;
  }
  product.rhs = *parts.stored();
  if (!parts.runsAlong(copy) || product.rhs.runsAlong(copy) ||
      !product.lhs.runsAlong(head) || !product.covers(result.at))
    return failure();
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
                                Builder &b, SizeAlgebra &) {
  if (op.getRhs().getType().getRank() < 3 || isMadeOfScores(op.getLhs()))
    return failure();
  for (OpOperand &operand : op->getOpOperands()) {
    SmallVector<Operation *> views;
    Value source = operand.get();
    while (isReshape(source.getDefiningOp()) ||
           source.getDefiningOp<linalg::TransposeOp>())
      source = views.emplace_back(source.getDefiningOp())->getOperand(0);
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
  return failure();
}

//===----------------------------------------------------------------------===//
// Orientation
//===----------------------------------------------------------------------===//

/// The softmax of which `factor` is a weight, if its rows run along `depth`.
static SoftmaxOp findWeights(const Element &factor, int64_t depth) {
  Operation *op = factor.value.getDefiningOp();
  if (isa_and_present<arith::TruncFOp, arith::ExtFOp>(op))
    op = op->getOperand(0).getDefiningOp();
  auto softmax = dyn_cast_if_present<SoftmaxOp>(op);
  return softmax && factor.at.back() == depth ? softmax : nullptr;
}

/// Vᵀ Pᵀ = (P V)ᵀ
static LogicalResult putWeightsLeft(MatmulOp op, PatternRewriter &rewriter,
                                    Builder &b, SizeAlgebra &) {
  Element result = Element::of(op);
  Product product = getProduct(op);
  if (op.getGrouped() || !product.covers(result.at) ||
      !findWeights(product.rhs, product.depth) ||
      findWeights(product.lhs, product.depth))
    return failure();
  Loops loops = result.at;
  std::swap(loops.end()[-2], loops.back());
  rewriter.replaceOp(
      op, arrangeLike(b, product.swapped().create(b, loops), result));
  return success();
}

/// A view of the weights that keeps their rows is a view of the scores.
static LogicalResult viewScoresNotWeights(MatmulOp op,
                                          PatternRewriter &rewriter, Builder &b,
                                          SizeAlgebra &) {
  Product product = getProduct(op);
  Element lhs = getFactors(op, Element::of(op).at, product.depth).first;
  SoftmaxOp softmax = findWeights(product.lhs, product.depth);
  if (!softmax || softmax.getSink() || product.lhs.value == lhs.value ||
      !product.lhs.runsAlongAll(lhs.at))
    return failure();
  auto type = op.getLhs().getType();
  Value scores = arrange(b, {softmax.getInput(), product.lhs.at}, lhs.at);
  scores = castTo(b, scores, type.clone(getElementTypeOrSelf(scores)));
  Value weights = clone(b, softmax, scores.getType(), scores)->getResult(0);
  if (product.lhs.value != softmax)
    weights = clone(b, product.lhs.value.getDefiningOp(), type, weights)
                  ->getResult(0);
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
  rewrites.add(raiseContraction);
  rewrites.add(moveFactor);
  rewrites.add(putWeightsLeft);
  rewrites.add(viewScoresNotWeights);
  rewrites.add(skipCopies);
}

void addGroupingRewrite(Rewrites &rewrites) { rewrites.add(groupHeads); }

} // namespace attn
