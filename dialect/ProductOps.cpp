// Verifiers of the products outside an attention. The labels are Spec.md's.

#include "dialect/Shapes.h"

using namespace mlir;
using namespace attn;

static LogicalResult verifyRotation(Operation *op, Shape rows, Shape table,
                                    int64_t headWidth) {
  auto refuse = [&] {
    return op->emitOpError()
           << "cannot rotate " << toString(rows) << " in heads of " << headWidth
           << " by " << toString(table);
  };
  if (rows.size() < 2 || table.size() < 3 || table.end()[-2] != 2 ||
      !mayEqual(table.end()[-3], rows.end()[-2]) ||
      !mayLead(table.drop_back(3), rows.drop_back(2)))
    return refuse();
  int64_t width = table.back();
  if (width < 2 || width % 2 != 0 || (headWidth != 0 && headWidth < width))
    return refuse();
  if (ShapedType::isStatic(rows.back()) &&
      (headWidth ? rows.back() % headWidth != 0 : rows.back() < width))
    return refuse();
  return success();
}

LogicalResult RotateOp::verify() {
  // C1
  return verifyRotation(*this, shapeOf(getInput()), shapeOf(getTable()),
                        getHeadWidthAttr().getInt());
}

LogicalResult RotateOp::reifyResultShapes(OpBuilder &b,
                                          ReifiedRankedShapedTypeDims &shapes) {
  return reifyLike(b, getResult(), getInput(), shapes);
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
      !mayEqual(input.end()[-2], output.end()[-2]) || !mayServe(input, output))
    return refuse();
  if (op.getPacked())
    return success();
  bool transposed = op.getTransposeWeights();
  if (!mayEqual(input.back(), weight.end()[transposed ? -1 : -2]) ||
      !mayEqual(output.back(), weight.end()[transposed ? -2 : -1]) ||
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
  for (auto [output, headWidth] : llvm::zip(getOutputs(), *getHeadWidths()))
    if (headWidth && failed(verifyRotation(*this, shapeOf(output),
                                           shapeOf(getRotation()), headWidth)))
      return failure();
  return success();
}

LogicalResult ProductOp::verifyRegions() {
  // C5
  Type f32 = Float32Type::get(getContext());
  SmallVector<Type> leading = {f32};
  leading.append(getRank(), IndexType::get(getContext()));
  for (Region &epilogue : getEpilogues())
    if (failed(
            verifyScalarRegion(epilogue, "score", leading, getCaptures(), f32)))
      return failure();
  return success();
}

void ProductOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  getBufferEffects(*this, effects);
}
