// The products outside an attention. The labels are Spec.md's.

#include "dialect/ProductOps.h"
#include "dialect/MapTensors.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "dialect/Verify.h"

using namespace mlir;

namespace attn {

static LogicalResult stateRotation(Operation *op, Value rows, Value table,
                                   int64_t headWidth, ShapeFacts &facts) {
  auto refuse = [&] {
    return op->emitOpError()
           << "cannot rotate " << toString(shapeOf(rows)) << " in heads of "
           << headWidth << " by " << toString(shapeOf(table));
  };
  if (rankOf(rows) < 2 || rankOf(table) < 3 ||
      Extent(table, -2).staticSize() != 2 ||
      !facts.equal({table, -3}, {rows, -2}) ||
      !facts.leads(table, rankOf(table) - 3, rows))
    return refuse();
  int64_t width = shapeOf(table).back();
  if (width < 2 || width % 2 != 0 || (headWidth != 0 && headWidth < width))
    return refuse();
  if (headWidth ? !facts.splits({rows, -1}, headWidth, "channels of a head")
                : !facts.atLeast({rows, -1}, width, "channels are rotated"))
    return refuse();
  return success();
}

LogicalResult RotateOp::stateShapes(ShapeFacts &facts) {
  // C1
  if (failed(stateRotation(*this, getInput(), getTable(),
                           getHeadWidthAttr().getInt(), facts)))
    return failure();
  return facts.give(formulasOf(getInput()));
}

SmallVector<Value> RotateOp::decompose(Builder &b) {
  Value input = getInput();
  Type type = getComputeType(*this);
  ArrayRef<int64_t> table = getTable().getType().getShape();
  int64_t width = table.back(), headWidth = getHeadWidthAttr().getInt();
  Value empty = createEmptyLike(b, input);
  return {mapTensors(b, whole(input), whole(empty), [&](ArrayRef<Expr> x) {
    Exprs point = getPoint(b, input);
    // Vectors divide quickly only in 32 bits. Channels that stay as they are
    // read the table too, and wrap around so that the reads stay consecutive.
    Expr column = point.back().toI32();
    Expr channel = headWidth ? column % headWidth : column;
    Expr own = channel % width;
    Expr partner = getPairing() == Pairing::Interleaved
                       ? own ^ 1
                       : (own + width / 2) % width;
    auto factor = [&](int64_t row) {
      Exprs at;
      for (auto [size, index] : llvm::zip(table.drop_back(3), point))
        at.push_back(size == 1 ? indexConstant(b, 0) : index);
      at.append({atRows(point), indexConstant(b, row), own.toIndex()});
      return extract(b, getTable(), at);
    };
    point.back() = (column - channel + partner).toIndex();
    Expr other = extract(b, input, point);
    Expr turned = x[0].to(type) * factor(0).to(type);
    turned = turned + other.to(type) * factor(1).to(type);
    return select(channel < width, turned.to(x[0].type()), x[0]);
  })};
}

static LogicalResult verifyShapes(ProductOp op, Shape weight, Shape output) {
  Shape input = shapeOf(op.getInput());
  auto refuse = [&] {
    return op.emitOpError() << "cannot multiply " << toString(input) << " by "
                            << toString(weight) << " into " << toString(output);
  };
  if (std::min({input.size(), weight.size(), output.size()}) < 2 ||
      failed(verifyCompatibleShape(output.drop_back(),
                                   shapeOf(op.getOutputs()[0]).drop_back())) ||
      !mayEqual(atRows(input), atRows(output)) || !mayServe(input, output))
    return refuse();
  if (op.getPacked())
    return success();
  int64_t depth = atRows(weight), width = weight.back();
  if (op.getTransposeWeights())
    std::swap(depth, width);
  if (!mayEqual(input.back(), depth) || !mayEqual(output.back(), width) ||
      !mayServe(weight, output) ||
      (weight.size() > 2 && op.getWeights().size() > 1))
    return refuse();
  return success();
}

LogicalResult ProductOp::verify() {
  // C1
  size_t count = getWeights().size();
  if (count == 0 || getOutputs().size() != count ||
      getEpilogues().size() != count)
    return emitOpError("needs an output and an epilogue for each weight");
  // C2
  if (!llvm::all_equal(llvm::map_range(getWeights(), [](Value weight) {
        return getElementTypeOrSelf(weight);
      })))
    return emitOpError("needs weights of one element type");
  // C3
  for (auto [weight, output] : llvm::zip(getWeights(), getOutputs()))
    if (failed(verifyShapes(*this, shapeOf(weight), shapeOf(output))))
      return failure();
  // C4
  if (!getRotation())
    return success();
  if (!getPairing() || !getHeadWidths() || getHeadWidths()->size() != count)
    return emitOpError("needs a pairing, and a head width for each output");
  ShapeFacts facts;
  for (auto [output, headWidth] : llvm::zip(getOutputs(), *getHeadWidths()))
    if (headWidth &&
        failed(stateRotation(*this, output, getRotation(), headWidth, facts)))
      return failure();
  return success();
}

SmallVector<ScalarRegion> ProductOp::getScalarRegions() {
  // C5
  return llvm::map_to_vector(getEpilogues(), [&](Region &epilogue) {
    return ScalarRegion{.region = &epilogue,
                        .name = "score",
                        .floats = 1,
                        .rank = getRank(),
                        .captures = getCaptures()};
  });
}

void ProductOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  getBufferEffects(*this, effects);
}

} // namespace attn
