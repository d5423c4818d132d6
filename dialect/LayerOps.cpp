// The ops around an attention. The labels are Spec.md's.

#include "dialect/MapTensors.h"
#include "dialect/Marks.h"
#include "dialect/ProductOps.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "dialect/Verify.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <numbers>

using namespace mlir;

namespace attn {

//===----------------------------------------------------------------------===//
// attn.linear
//===----------------------------------------------------------------------===//

LogicalResult LinearOp::stateShapes(ShapeFacts &facts) {
  Value input = getInput(), weight = getWeight(), bias = getBias();
  auto refuse = [&] {
    return emitOpError() << "cannot project " << toString(shapeOf(input))
                         << " by " << toString(shapeOf(weight)) << " as "
                         << (getTransposed() ? "[in, out]: " : "[out, in]: ");
  };
  // C1
  if (rankOf(input) < 2 || rankOf(weight) != 2)
    return refuse() << "the input needs tokens and the weight must be a matrix";
  // C2
  if (!facts.equal({input, kColumns}, {weight, getTransposed() ? 0 : 1}))
    return refuse() << "the input widths differ";
  // C3
  Extent width(weight, getTransposed() ? 1 : 0);
  if (bias && (rankOf(bias) != 1 || !facts.equal({bias, 0}, width)))
    return refuse() << "the bias is " << toString(shapeOf(bias)) << ", not "
                    << toString(width.staticSize());
  // C4
  SizeFormulas sizes = formulasOf(input, 1);
  sizes.emplace_back(width);
  return facts.give(sizes);
}

SmallVector<Value> LinearOp::decompose(Builder &b) {
  auto multiply = [&](Type type) {
    return MatmulOp::create(b, type, getInput(), getWeight(),
                            /*transpose_rhs=*/!getTransposed());
  };
  if (!getBias())
    return {multiply(getType())};
  // The sum is rounded once, after the bias.
  Type wide = getComputeType(*this);
  Value sums = multiply(getType().clone(wide));
  Value empty = createEmpty(b, getType(), sizesOf(b, sums));
  return {mapTensors(
      b, {whole(sums), {getBias(), loopsOf(sums)}}, whole(empty),
      [&](Elements x) { return (x[0] + x[1].to(wide)).to(x[2].type()); })};
}

//===----------------------------------------------------------------------===//
// attn.split_heads and attn.concat_heads
//===----------------------------------------------------------------------===//

LogicalResult SplitHeadsOp::stateShapes(ShapeFacts &facts) {
  Value input = getInput();
  int64_t heads = getHeadsAttr().getInt();
  // C1
  if (rankOf(input) < 2)
    return emitOpError() << "needs [..., tokens, width], not "
                         << toString(shapeOf(input));
  // C2
  Extent width(input, kColumns);
  if (heads < 1)
    return emitOpError() << "needs at least one head, not " << heads;
  if (!facts.splits(width, heads, "heads"))
    return emitOpError() << "has " << heads
                         << " heads, which do not divide the width "
                         << width.staticSize();
  // C3
  SizeFormulas sizes = formulasOf(input, 2);
  sizes.append({SizeFormula(heads), Extent(input, kRows),
                SizeFormula::quotient(width, heads)});
  return facts.give(sizes);
}

LogicalResult ConcatHeadsOp::stateShapes(ShapeFacts &facts) {
  Value input = getInput();
  // C1
  if (rankOf(input) < 3)
    return emitOpError() << "needs [..., heads, tokens, d], not "
                         << toString(shapeOf(input));
  // C2
  SizeFormula width = SizeFormula::product({input, kHeads}, {input, kColumns});
  if (SizeChecks *checks = facts.checks)
    checks->requireSize(width.emit(checks->b));
  SizeFormulas sizes = formulasOf(input, 3);
  sizes.append({Extent(input, kRows), width});
  return facts.give(sizes);
}

static Value swapHeadsAndTokens(Builder &b, Value tensor) {
  Loops order = loopsOf(tensor);
  std::swap(atHeads(order), atRows(order));
  auto type = cast<RankedTensorType>(tensor.getType());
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
  std::swap(atHeads(shape), atRows(shape));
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

SmallVector<Value> SplitHeadsOp::decompose(Builder &b) {
  return {splitHeads(b, getInput(), getType(), getHeadsAttr().getInt())};
}

SmallVector<Value> ConcatHeadsOp::decompose(Builder &b) {
  Value tokens = swapHeadsAndTokens(b, getInput());
  Value joined =
      tensor::CollapseShapeOp::create(b, tokens, joinLastTwo(rankOf(tokens)));
  return {b.createOrFold<tensor::CastOp>(getType(), joined)};
}

//===----------------------------------------------------------------------===//
// attn.rope
//===----------------------------------------------------------------------===//

/// The frequencies are worked out at compile time, one for each pair.
static constexpr int64_t kMaxRotatedWidth = 1 << 16;

LogicalResult RopeOp::verify() {
  // C3
  if (getBase() && getFrequencies())
    return emitOpError("takes a base or frequencies, not both");
  if (getBase() && (!getBase()->isFiniteNonZero() || getBase()->isNegative()))
    return emitOpError() << "needs a positive, finite base, not "
                         << getBase()->convertToDouble();
  return success();
}

LogicalResult RopeOp::stateShapes(ShapeFacts &facts) {
  Shape input = shapeOf(getInput());
  // C1
  if (input.size() < 2)
    return emitOpError() << "needs [..., tokens, d], not " << toString(input);
  // C2
  int64_t width = getRotatedWidth();
  if (!getWidthAttr() && ShapedType::isDynamic(width))
    return emitOpError("needs a 'width', since that of the heads is dynamic");
  if (width < 2 || width > kMaxRotatedWidth || width % 2 != 0)
    return emitOpError() << "needs an even width from 2 to " << kMaxRotatedWidth
                         << ", not " << width;
  if (!facts.atLeast({getInput(), kColumns}, width, "channels are rotated"))
    return emitOpError() << "cannot rotate " << width << " channels of "
                         << toString(input);
  // C3
  if (Value given = getFrequencies();
      given && (rankOf(given) != 1 ||
                !facts.exactly({given, 0}, width / 2, "pairs are rotated")))
    return emitOpError() << "needs a frequency for each of " << width / 2
                         << " pairs, not " << toString(shapeOf(given));
  // C4
  if (Value at = getPositions();
      at && !at.getType().isIndex() &&
      (rankOf(at) == 0 || !facts.leads(at, rankOf(at) - 1, getInput()) ||
       !facts.equal({at, kColumns}, {getInput(), kRows})))
    return emitOpError() << "needs a position for each token of "
                         << toString(input) << ", not "
                         << toString(shapeOf(at));
  return facts.give(formulasOf(getInput()));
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
          return extract(b, given, pairOf(loopIndex(b, 0))).to(b.getF64Type());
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
  Exprs sizes = isListed ? sizesOf(b, positions)
                         : Exprs{sizeOf(b, {op.getInput(), kRows})};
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

SmallVector<Value> RopeOp::decompose(Builder &b) {
  Value table = tabulate(b, *this);
  // Rotating before the heads are split puts the rotation next to the product.
  auto split = getInput().getDefiningOp<SplitHeadsOp>();
  int64_t headWidth = getType().getShape().back();
  if (!split || ShapedType::isDynamic(headWidth) ||
      rankOf(table) > getType().getRank())
    return {RotateOp::create(b, getInput(), table, getPairing(), 0)};
  Value rotated =
      RotateOp::create(b, split.getInput(), table, getPairing(), headWidth);
  return {splitHeads(b, rotated, getType(), split.getHeadsAttr().getInt())};
}

} // namespace attn
