#include "lib/Fusion/ExpandLayers.h"

#include "lib/Emit/MapTensors.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

#include <numbers>

using namespace mlir;

namespace attn {

using Elements = ArrayRef<Expr>;

static RankedTensorType typeOf(Value tensor) {
  return cast<RankedTensorType>(tensor.getType());
}

static Value expand(Builder &b, LinearOp op) {
  auto multiply = [&](Type type) {
    return MatmulOp::create(b, type, op.getInput(), op.getWeight(),
                            /*transpose_rhs=*/!op.getTransposed());
  };
  if (!op.getBias())
    return multiply(op.getType());
  // The sum is rounded once, after the bias.
  Type wide = getComputeType(op);
  Value sums = multiply(op.getType().clone(wide));
  Value empty = createEmpty(b, op.getType(), sizesOf(b, sums));
  return mapTensors(
      b, {whole(sums), {op.getBias(), loopsOf(sums)}}, whole(empty),
      [&](Elements x) { return (x[0] + x[1].to(wide)).to(x[2].type()); });
}

static Value swapHeadsAndTokens(Builder &b, Value tensor) {
  Loops order = loopsOf(tensor);
  std::swap(order.end()[-3], order.end()[-2]);
  RankedTensorType type = typeOf(tensor);
  Value empty =
      createEmpty(b, type.clone(applyPermutation(type.getShape(), order)),
                  applyPermutation(sizesOf(b, tensor), order));
  return linalg::TransposeOp::create(b, tensor, empty, order)->getResult(0);
}

/// Joins the last two of `rank` dimensions.
static SmallVector<ReassociationIndices> joinLastTwo(int64_t rank) {
  SmallVector<ReassociationIndices> groups;
  for (int64_t dimension : llvm::seq(rank - 1))
    groups.push_back({dimension});
  groups.back().push_back(rank - 1);
  return groups;
}

static Value splitHeads(Builder &b, Value input, RankedTensorType result,
                        int64_t heads) {
  SmallVector<int64_t> shape(result.getShape());
  std::swap(shape.end()[-3], shape.end()[-2]);
  auto groups = joinLastTwo(result.getRank());
  input = b.createOrFold<tensor::CastOp>(
      tensor::CollapseShapeOp::inferCollapsedType(result.clone(shape), groups),
      input);
  Exprs sizes = sizesOf(b, input);
  Expr width = sizes.pop_back_val();
  sizes.append({indexConstant(b, heads), width / heads});
  SmallVector<OpFoldResult> mixed;
  for (auto [declared, size] : llvm::zip_equal(shape, sizes))
    mixed.push_back(ShapedType::isStatic(declared)
                        ? OpFoldResult(b.getIndexAttr(declared))
                        : size.value());
  return swapHeadsAndTokens(
      b, tensor::ExpandShapeOp::create(b, result.clone(shape), input, groups,
                                       mixed));
}

static Value expand(Builder &b, SplitHeadsOp op) {
  return splitHeads(b, op.getInput(), op.getType(), op.getHeadsAttr().getInt());
}

static Value expand(Builder &b, ConcatHeadsOp op) {
  Value tokens = swapHeadsAndTokens(b, op.getInput());
  Value joined = tensor::CollapseShapeOp::create(
      b, tokens, joinLastTwo(typeOf(tokens).getRank()));
  return b.createOrFold<tensor::CastOp>(op.getType(), joined);
}

/// sin(2π · turns). Whole turns drop out in f64, so late positions are as exact
/// as early ones, and what is left needs only a short series.
static Expr sineOfTurns(Expr turns, Type type) {
  Builder &b = turns.builder();
  Expr whole(b, math::RoundEvenOp::create(b, turns.value()));
  Expr x = (turns - whole).to(type);
  x = select(x > 0.25, 0.5 - x, x);
  x = select(x < -0.25, -0.5 - x, x);
  Expr angle = x * (2 * std::numbers::pi), square = angle * angle;
  Expr series = x.like(1);
  for (int power = type.isF64() ? 21 : 13; power > 1; power -= 2)
    series = 1 - series * (square * (1.0 / (power * (power - 1))));
  return series * angle;
}

/// The frequency of each rotated channel.
static Value spreadFrequencies(Builder &b, RopeOp op) {
  int64_t width = op.getRotatedWidth();
  auto pairOf = [&](auto channel) {
    return op.getPairing() == Pairing::Interleaved ? channel / 2
                                                   : channel % (width / 2);
  };
  auto type = RankedTensorType::get({width}, b.getF64Type());
  if (Value given = op.getFrequencies())
    return mapTensors(
        b, {}, whole(tensor::EmptyOp::create(b, type, ValueRange())),
        [&](Elements) {
          Value pair = pairOf(loopIndex(b, 0));
          return Expr(b, tensor::ExtractOp::create(b, given, pair))
              .to(b.getF64Type());
        });
  double base = op.getBase() ? op.getBase()->convertToDouble() : 10000;
  SmallVector<double> frequencies;
  for (int64_t channel : llvm::seq(width))
    frequencies.push_back(std::pow(base, -2.0 * double(pairOf(channel)) /
                                             static_cast<double>(width)));
  return arith::ConstantOp::create(
      b, DenseElementsAttr::get(type, ArrayRef(frequencies)));
}

/// The table of attn.rotate: cosines, then sines with the sign that each
/// channel needs.
static Value tabulate(Builder &b, RopeOp op) {
  Value positions = op.getPositions();
  bool isListed = positions && isa<TensorType>(positions.getType());
  Exprs sizes =
      isListed ? sizesOf(b, positions) : Exprs{sizeOf(b, {op.getInput(), -2})};
  int64_t tokenLoop = std::ssize(sizes) - 1, width = op.getRotatedWidth();
  sizes.append({indexConstant(b, 2), indexConstant(b, width)});
  auto shape = llvm::map_to_vector(sizes, [](Expr size) {
    return size.asConstant().value_or(ShapedType::kDynamic);
  });
  Type f64 = b.getF64Type();
  Type type = op.getType().getElementType().isF64() ? f64 : b.getF32Type();
  Value empty = createEmpty(b, RankedTensorType::get(shape, type), sizes);

  SmallVector<Indexed> inputs = {{spreadFrequencies(b, op), loopsOf(empty)}};
  if (isListed)
    inputs.push_back(whole(positions));
  return mapTensors(b, inputs, whole(empty), [&](Elements x) {
    Expr position = isListed ? x[1] : loopIndex(b, tokenLoop);
    if (positions && !isListed)
      position = position + Expr(b, positions);
    Expr channel = loopIndex(b, tokenLoop + 2);
    Expr isFirst = op.getPairing() == Pairing::Interleaved
                       ? equal(channel % 2, 0)
                       : channel < width / 2;
    Expr phase = select(isFirst, constant(b, f64, 0.5), 0);
    phase = select(equal(loopIndex(b, tokenLoop + 1), 0), 0.25, phase);
    Expr turns = x[0] * (0.5 * std::numbers::inv_pi);
    return sineOfTurns(position.toI64().to(f64) * turns + phase, type);
  });
}

static Value expand(Builder &b, RopeOp op) {
  Value table = tabulate(b, op);
  // Rotating before the heads are split puts the rotation next to the product.
  auto split = op.getInput().getDefiningOp<SplitHeadsOp>();
  int64_t headWidth = op.getType().getShape().back();
  if (!split || ShapedType::isDynamic(headWidth) ||
      typeOf(table).getRank() > op.getType().getRank())
    return RotateOp::create(b, op.getInput(), table, op.getPairing(), 0);
  Value rotated =
      RotateOp::create(b, split.getInput(), table, op.getPairing(), headWidth);
  return splitHeads(b, rotated, op.getType(), split.getHeadsAttr().getInt());
}

template <typename Op>
static bool expandAll(Operation *root) {
  bool found = false;
  root->walk([&](Op op) {
    Builder b(op.getLoc(), op);
    op.replaceAllUsesWith(expand(b, op));
    op.erase();
    found = true;
  });
  return found;
}

void expandLayerOps(Scope &scope) {
  Operation *root = scope.getModule();
  bool hasRope = expandAll<RopeOp>(root);
  expandAll<LinearOp>(root);
  expandAll<SplitHeadsOp>(root);
  expandAll<ConcatHeadsOp>(root);
  if (!hasRope || !scope.isStandalone())
    return;
  // Q and K, and all the layers of a model, come to share one table.
  resolveSizes(scope);
  IRRewriter rewriter(root->getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, root);
}

} // namespace attn
