// The shapes of the graph ops' results: as types, and as values at run time.

#include "dialect/Shapes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace attn;

/// The size of a dimension counted from the end; 1 if there is none.
static int64_t sizeFromEnd(Value tensor, int64_t dimension) {
  Shape shape = shapeOf(tensor);
  return -dimension > std::ssize(shape) ? 1 : shape.end()[dimension];
}

static OpFoldResult reify(OpBuilder &b, Location loc, Extent extent) {
  return tensor::getMixedSize(b, loc, extent.tensor, extent.dimension);
}

LogicalResult attn::verifyResultShape(Operation *op) {
  SmallVector<ShapedTypeComponents> inferred;
  if (failed(cast<InferShapedTypeOpInterface>(op).inferReturnTypeComponents(
          op->getContext(), op->getLoc(), op->getOperands(),
          op->getRawDictionaryAttrs(), op->getPropertiesStorage(),
          op->getRegions(), inferred)))
    return failure();
  Shape declared = shapeOf(op->getResult(0));
  if (failed(verifyCompatibleShape(inferred[0].getDims(), declared)))
    return op->emitOpError() << "gives " << toString(inferred[0].getDims())
                             << ", not " << toString(declared);
  return success();
}

LogicalResult attn::reifyAs(OpBuilder &b, Value result,
                            ReifiedRankedShapedTypeDims &shapes,
                            function_ref<OpFoldResult(int64_t)> sizeOf) {
  SmallVector<OpFoldResult> &sizes = shapes.emplace_back();
  for (auto [dimension, size] : llvm::enumerate(shapeOf(result))) {
    if (ShapedType::isStatic(size))
      sizes.push_back(b.getIndexAttr(size));
    else
      sizes.push_back(getValueOrCreateConstantIndexOp(b, result.getLoc(),
                                                      sizeOf(dimension)));
  }
  return success();
}

LogicalResult attn::reifyLike(OpBuilder &b, Value result, Value model,
                              ReifiedRankedShapedTypeDims &shapes) {
  return reifyAs(b, result, shapes, [&](int64_t dimension) {
    return reify(b, result.getLoc(), {model, dimension});
  });
}

//===----------------------------------------------------------------------===//
// attn.matmul
//===----------------------------------------------------------------------===//

LogicalResult MatmulOp::inferReturnTypeComponents(
    MLIRContext *, std::optional<Location> loc, ValueShapeRange operands,
    DictionaryAttr attributes, OpaqueProperties properties, RegionRange,
    SmallVectorImpl<ShapedTypeComponents> &results) {
  Adaptor op(operands.getValues(), attributes, properties);
  Shape lhs = shapeOf(op.getLhs()), rhs = shapeOf(op.getRhs());
  auto refuse = [&](StringRef why) {
    return emitOptionalError(
        loc, "'attn.matmul' op cannot multiply ", toString(lhs), " by ",
        toString(rhs), op.getTransposeRhs() ? " transposed: " : ": ", why);
  };
  // C1
  size_t lowestRank = std::min(lhs.size(), rhs.size());
  if (lowestRank < 2)
    return refuse("both must be matrices");
  // C2
  if (!mayEqual(lhs.back(), rhs.end()[op.getTransposeRhs() ? -1 : -2]))
    return refuse("the contracted sizes differ");
  // C3
  if (op.getGrouped() && lowestRank < 3)
    return refuse("'grouped' needs heads in both");

  SmallVector<int64_t> shape;
  for (int64_t i = -std::max(std::ssize(lhs), std::ssize(rhs)); i < -2; ++i) {
    int64_t left = sizeFromEnd(op.getLhs(), i);
    int64_t right = sizeFromEnd(op.getRhs(), i);
    if (op.getGrouped() && i == -3) {
      // C3
      if (!mayEqual(left, right) && (right == 0 || left % right != 0))
        return refuse("the right side's heads must divide the left side's");
      right = 1;
    }
    // C4
    if (left != 1 && right != 1 && !mayEqual(left, right))
      return refuse("the batch sizes differ");
    bool takeRight = left == 1 || (ShapedType::isDynamic(left) && right != 1);
    shape.push_back(takeRight ? right : left);
  }
  shape.append({lhs.end()[-2], rhs.end()[op.getTransposeRhs() ? -2 : -1]});
  results.emplace_back(shape, getElementTypeOrSelf(op.getLhs()));
  return success();
}

Extent MatmulOp::getSourceOf(int64_t dimension) {
  int64_t i = dimension - getType().getRank();
  if (i == -1)
    return {getRhs(), getTransposeRhs() ? -2 : -1};
  bool lhsDecides = i == -2 || (i == -3 && getGrouped()) ||
                    sizeFromEnd(getLhs(), i) != 1 ||
                    -i > getRhs().getType().getRank();
  return {lhsDecides ? getLhs() : getRhs(), i};
}

SmallVector<std::pair<Extent, Extent>> MatmulOp::getEqualExtents() {
  SmallVector<std::pair<Extent, Extent>> pairs;
  for (int64_t i = -getType().getRank(); i < (getGrouped() ? -3 : -2); ++i)
    if (sizeFromEnd(getLhs(), i) != 1 && sizeFromEnd(getRhs(), i) != 1)
      pairs.push_back({{getLhs(), i}, {getRhs(), i}});
  pairs.push_back({{getLhs(), -1}, {getRhs(), getTransposeRhs() ? -1 : -2}});
  return pairs;
}

LogicalResult MatmulOp::reifyResultShapes(OpBuilder &b,
                                          ReifiedRankedShapedTypeDims &shapes) {
  return reifyAs(b, getResult(), shapes, [&](int64_t dimension) {
    return reify(b, getLoc(), getSourceOf(dimension));
  });
}

//===----------------------------------------------------------------------===//
// attn.paged
//===----------------------------------------------------------------------===//

LogicalResult PagedOp::inferReturnTypeComponents(
    MLIRContext *, std::optional<Location> loc, ValueShapeRange operands,
    DictionaryAttr, OpaqueProperties, RegionRange,
    SmallVectorImpl<ShapedTypeComponents> &results) {
  Shape cache = shapeOf(operands[0]), table = shapeOf(operands[1]);
  // C1
  if (cache.size() != 4 || table.size() != 2)
    return emitOptionalError(
        loc,
        "'attn.paged' op needs a cache of [pages, heads, page size, d] and a "
        "table of [batch, n], not ",
        toString(cache), " and ", toString(table));
  SaturatedInteger tokens =
      SaturatedInteger::wrap(table[1]) * SaturatedInteger::wrap(cache[2]);
  results.emplace_back(Shape{table[0], cache[1], tokens.asInteger(), cache[3]},
                       getElementTypeOrSelf(operands[0]));
  return success();
}

LogicalResult PagedOp::reifyResultShapes(OpBuilder &b,
                                         ReifiedRankedShapedTypeDims &shapes) {
  auto size = [&](Value tensor, int64_t dimension) {
    return b.createOrFold<tensor::DimOp>(getLoc(), tensor, dimension);
  };
  return reifyAs(b, getResult(), shapes, [&](int64_t dimension) {
    Value own =
        dimension == 0 ? size(getTable(), 0) : size(getCache(), dimension);
    if (dimension != 2)
      return own;
    return b.createOrFold<arith::MulIOp>(getLoc(), size(getTable(), 1), own);
  });
}

//===----------------------------------------------------------------------===//
// Ops whose results take their sizes from one operand
//===----------------------------------------------------------------------===//

LogicalResult LogSumExpOp::inferReturnTypeComponents(
    MLIRContext *, std::optional<Location> loc, ValueShapeRange operands,
    DictionaryAttr, OpaqueProperties, RegionRange,
    SmallVectorImpl<ShapedTypeComponents> &results) {
  // C1
  Shape scores = shapeOf(operands[0]);
  if (scores.empty())
    return emitOptionalError(loc,
                             "'attn.logsumexp' op needs a dimension to sum");
  results.emplace_back(scores.drop_back(), getElementTypeOrSelf(operands[0]));
  return success();
}

LogicalResult
LogSumExpOp::reifyResultShapes(OpBuilder &b,
                               ReifiedRankedShapedTypeDims &shapes) {
  return reifyLike(b, getResult(), getInput(), shapes);
}

LogicalResult ScaleOp::reifyResultShapes(OpBuilder &b,
                                         ReifiedRankedShapedTypeDims &shapes) {
  return reifyLike(b, getResult(), getInput(), shapes);
}

LogicalResult MaskOp::reifyResultShapes(OpBuilder &b,
                                        ReifiedRankedShapedTypeDims &shapes) {
  return reifyLike(b, getResult(), getInput(), shapes);
}

LogicalResult
SoftmaxOp::reifyResultShapes(OpBuilder &b,
                             ReifiedRankedShapedTypeDims &shapes) {
  return reifyLike(b, getResult(), getInput(), shapes);
}

LogicalResult MergeOp::reifyResultShapes(OpBuilder &b,
                                         ReifiedRankedShapedTypeDims &shapes) {
  return success(succeeded(reifyLike(b, getResult(), getLhs(), shapes)) &&
                 succeeded(reifyLike(b, getLse(), getLhsLse(), shapes)));
}
