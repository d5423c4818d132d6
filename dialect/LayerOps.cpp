// Verifiers and shapes of the ops around an attention. The labels are
// Spec.md's.

#include "dialect/Shapes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace attn;

static Value sizeOf(OpBuilder &b, Extent extent) {
  return b.createOrFold<tensor::DimOp>(extent.tensor.getLoc(), extent.tensor,
                                       extent.dimension);
}

//===----------------------------------------------------------------------===//
// attn.linear
//===----------------------------------------------------------------------===//

LogicalResult LinearOp::inferReturnTypeComponents(
    MLIRContext *, std::optional<Location> loc, ValueShapeRange operands,
    DictionaryAttr attributes, OpaqueProperties properties, RegionRange,
    SmallVectorImpl<ShapedTypeComponents> &results) {
  Adaptor op(operands.getValues(), attributes, properties);
  Shape input = shapeOf(op.getInput()), weight = shapeOf(op.getWeight());
  auto refuse = [&](const Twine &why) {
    return emitOptionalError(
        loc, "'attn.linear' op cannot project ", toString(input), " by ",
        toString(weight),
        op.getTransposed() ? " as [in, out]: " : " as [out, in]: ", why);
  };
  // C1
  if (input.size() < 2 || weight.size() != 2)
    return refuse("the input needs tokens and the weight must be a matrix");
  // C2
  if (!mayEqual(input.back(), weight[op.getTransposed() ? 0 : 1]))
    return refuse("the input widths differ");
  SmallVector<int64_t> shape(input);
  shape.back() = weight[op.getTransposed() ? 1 : 0];
  // C3
  if (op.getBias() &&
      failed(verifyCompatibleShape(shapeOf(op.getBias()), shape.back())))
    return refuse("the bias is " + toString(shapeOf(op.getBias())) + ", not " +
                  toString(shape.back()));
  results.emplace_back(shape, getElementTypeOrSelf(op.getInput()));
  return success();
}

LogicalResult LinearOp::verify() { return verifyResultShape(*this); } // C4

LogicalResult LinearOp::reifyResultShapes(OpBuilder &b,
                                          ReifiedRankedShapedTypeDims &shapes) {
  return reifyAs(b, getResult(), shapes, [&](int64_t dimension) {
    bool isLast = dimension == getType().getRank() - 1;
    return sizeOf(b, isLast ? getOutputWidth() : Extent(getInput(), dimension));
  });
}

//===----------------------------------------------------------------------===//
// attn.split_heads and attn.concat_heads
//===----------------------------------------------------------------------===//

LogicalResult SplitHeadsOp::inferReturnTypeComponents(
    MLIRContext *, std::optional<Location> loc, ValueShapeRange operands,
    DictionaryAttr attributes, OpaqueProperties properties, RegionRange,
    SmallVectorImpl<ShapedTypeComponents> &results) {
  Adaptor op(operands.getValues(), attributes, properties);
  Shape input = shapeOf(op.getInput());
  int64_t heads = op.getHeadsAttr().getInt();
  // C1
  if (input.size() < 2)
    return emitOptionalError(
        loc, "'attn.split_heads' op needs [..., tokens, width], not ",
        toString(input));
  // C2
  int64_t width = input.back();
  if (heads < 1)
    return emitOptionalError(
        loc, "'attn.split_heads' op needs at least one head, not ", heads);
  if (ShapedType::isStatic(width) && width % heads != 0)
    return emitOptionalError(loc, "'attn.split_heads' op has ", heads,
                             " heads, which do not divide the width ", width);
  SmallVector<int64_t> shape(input.drop_back(2));
  shape.append({heads, input.end()[-2],
                ShapedType::isStatic(width) ? width / heads : width});
  results.emplace_back(shape, getElementTypeOrSelf(op.getInput()));
  return success();
}

LogicalResult SplitHeadsOp::verify() { return verifyResultShape(*this); } // C3

LogicalResult
SplitHeadsOp::reifyResultShapes(OpBuilder &b,
                                ReifiedRankedShapedTypeDims &shapes) {
  return reifyAs(b, getResult(), shapes, [&](int64_t dimension) {
    int64_t fromEnd = dimension - getType().getRank();
    if (fromEnd < -3 || fromEnd == -2)
      return sizeOf(b, {getInput(), fromEnd == -2 ? -2 : dimension});
    Value heads =
        arith::ConstantIndexOp::create(b, getLoc(), getHeadsAttr().getInt());
    if (fromEnd == -3)
      return heads;
    return b.createOrFold<arith::DivUIOp>(getLoc(), sizeOf(b, {getInput(), -1}),
                                          heads);
  });
}

LogicalResult ConcatHeadsOp::inferReturnTypeComponents(
    MLIRContext *, std::optional<Location> loc, ValueShapeRange operands,
    DictionaryAttr, OpaqueProperties, RegionRange,
    SmallVectorImpl<ShapedTypeComponents> &results) {
  Shape input = shapeOf(operands[0]);
  // C1
  if (input.size() < 3)
    return emitOptionalError(
        loc, "'attn.concat_heads' op needs [..., heads, tokens, d], not ",
        toString(input));
  SaturatedInteger width = SaturatedInteger::wrap(input.end()[-3]) *
                           SaturatedInteger::wrap(input.back());
  SmallVector<int64_t> shape(input.drop_back(3));
  shape.append({input.end()[-2], width.asInteger()});
  results.emplace_back(shape, getElementTypeOrSelf(operands[0]));
  return success();
}

LogicalResult ConcatHeadsOp::verify() { return verifyResultShape(*this); } // C2

LogicalResult
ConcatHeadsOp::reifyResultShapes(OpBuilder &b,
                                 ReifiedRankedShapedTypeDims &shapes) {
  return reifyAs(b, getResult(), shapes, [&](int64_t dimension) {
    int64_t fromEnd = dimension - getType().getRank();
    if (fromEnd < -1)
      return sizeOf(b, {getInput(), fromEnd == -2 ? -2 : dimension});
    Value heads = sizeOf(b, {getInput(), -3});
    return b.createOrFold<arith::MulIOp>(getLoc(), heads,
                                         sizeOf(b, {getInput(), -1}));
  });
}

//===----------------------------------------------------------------------===//
// attn.rope
//===----------------------------------------------------------------------===//

/// The frequencies are worked out at compile time, one for each pair.
static constexpr int64_t kMaxRotatedWidth = 1 << 16;

LogicalResult RopeOp::verify() {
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
  if (ShapedType::isStatic(input.back()) && width > input.back())
    return emitOpError() << "cannot rotate " << width << " channels of "
                         << toString(input);
  // C3
  if (getBase() && getFrequencies())
    return emitOpError("takes a base or frequencies, not both");
  if (getBase() && (!getBase()->isFiniteNonZero() || getBase()->isNegative()))
    return emitOpError() << "needs a positive, finite base, not "
                         << getBase()->convertToDouble();
  if (getFrequencies() &&
      failed(verifyCompatibleShape(shapeOf(getFrequencies()), width / 2)))
    return emitOpError() << "needs a frequency for each of " << width / 2
                         << " pairs, not "
                         << toString(shapeOf(getFrequencies()));
  // C4
  if (!getPositions() || getPositions().getType().isIndex())
    return success();
  Shape positions = shapeOf(getPositions());
  if (positions.empty() || !mayEqual(positions.back(), input.end()[-2]) ||
      !mayLead(positions.drop_back(), input.drop_back(2)))
    return emitOpError() << "needs a position for each token of "
                         << toString(input) << ", not " << toString(positions);
  return success();
}

LogicalResult RopeOp::reifyResultShapes(OpBuilder &b,
                                        ReifiedRankedShapedTypeDims &shapes) {
  return reifyLike(b, getResult(), getInput(), shapes);
}

//===----------------------------------------------------------------------===//
// attn.append
//===----------------------------------------------------------------------===//

LogicalResult AppendOp::verify() {
  Shape rows = shapeOf(getRows()), cache = shapeOf(getCache());
  auto refuse = [&] {
    return emitOpError() << "cannot write " << toString(rows) << " into "
                         << toString(cache) << ": ";
  };
  // C1
  if (cache.size() < 2 || rows.size() != cache.size() ||
      failed(verifyCompatibleShape(rows.drop_back(2), cache.drop_back(2))) ||
      !mayEqual(rows.back(), cache.back()))
    return refuse() << "only their numbers of rows may differ";
  // C2
  if (ShapedType::isStatic(cache.end()[-2]) && rows.end()[-2] > cache.end()[-2])
    return refuse() << "the cache is too short";
  // C3
  if (!getPositions().getType().isIndex() &&
      !mayLead(shapeOf(getPositions()), cache.drop_back(2)))
    return refuse() << "the positions' " << toString(shapeOf(getPositions()))
                    << " does not match the batch";
  return success();
}

LogicalResult AppendOp::reifyResultShapes(OpBuilder &b,
                                          ReifiedRankedShapedTypeDims &shapes) {
  return reifyLike(b, getResult(), getCache(), shapes);
}
