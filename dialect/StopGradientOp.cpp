#include "dialect/GradientOps.h"
#include "dialect/Shapes.h"

using namespace mlir;

namespace attn {

LogicalResult StopGradientOp::stateShapes(ShapeFacts &facts) {
  return facts.give(formulasOf(getInput()));
}

SmallVector<Value> StopGradientOp::decompose(Builder &) { return {getInput()}; }

} // namespace attn
