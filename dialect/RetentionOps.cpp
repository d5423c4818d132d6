// Verifiers and shapes of retention's graph ops. The labels are Spec.md's.

#include "dialect/Verify.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace attn;

/// A scalar's shape is empty.
static Shape shapeOf(Value value) {
  auto shaped = dyn_cast<ShapedType>(value.getType());
  return shaped ? shaped.getShape() : Shape();
}

/// Gives `result` the sizes of `model`, except that its final dimensions have
/// those of `last`.
static LogicalResult reifyLike(OpBuilder &b, Value result, Value model,
                               ReifiedRankedShapedTypeDims &shapes,
                               ArrayRef<Extent> last = {}) {
  SmallVector<OpFoldResult> &sizes = shapes.emplace_back();
  Location loc = result.getLoc();
  for (auto [i, size] : llvm::enumerate(shapeOf(result))) {
    size_t fromEnd = shapeOf(result).size() - i;
    Extent source =
        fromEnd > last.size() ? Extent(model, i) : last[last.size() - fromEnd];
    if (ShapedType::isStatic(size))
      sizes.push_back(b.getIndexAttr(size));
    else
      sizes.push_back(
          b.createOrFold<tensor::DimOp>(loc, source.tensor, source.dimension));
  }
  return success();
}

/// Constraints C2 and C3 of attn.decay, which the ops on states share.
static LogicalResult verifyGamma(Operation *op, Value gamma, Shape matrices) {
  // C2
  if (!mayBroadcast(shapeOf(gamma), matrices.drop_back(2)))
    return op->emitOpError()
           << "cannot broadcast gamma's " << toString(shapeOf(gamma))
           << " to the batch of " << toString(matrices);
  // C3
  Attribute constant;
  SmallVector<APFloat> numbers;
  matchPattern(gamma, m_Constant(&constant));
  if (auto scalar = dyn_cast_if_present<FloatAttr>(constant))
    numbers.push_back(scalar.getValue());
  else if (auto splat = dyn_cast_if_present<SplatElementsAttr>(constant))
    numbers.push_back(splat.getSplatValue<APFloat>());
  else if (auto dense = dyn_cast_if_present<DenseFPElementsAttr>(constant))
    llvm::append_range(numbers, dense);
  for (const APFloat &number : numbers)
    if (double x = FloatAttr::getValueAsDouble(number); !(x > 0 && x <= 1)) {
      SmallString<16> text;
      number.toString(text);
      return op->emitOpError() << "needs gamma in (0, 1], not " << text;
    }
  return success();
}

template <typename Op>
static LogicalResult verifyResultShape(Op op) {
  SmallVector<ShapedTypeComponents> inferred;
  if (failed(Op::inferReturnTypeComponents(op.getContext(), op.getLoc(),
                                           op->getOperands(), {}, nullptr, {},
                                           inferred)))
    return failure();
  if (failed(verifyCompatibleShape(inferred[0].getDims(), shapeOf(op))))
    return op.emitOpError() << "gives " << toString(inferred[0].getDims())
                            << ", not " << toString(shapeOf(op));
  return success();
}

//===----------------------------------------------------------------------===//
// attn.decay
//===----------------------------------------------------------------------===//

LogicalResult DecayOp::verify() {
  // C1
  if (getType().getRank() < 2)
    return emitOpError() << "needs queries and keys, not "
                         << toString(shapeOf(getInput()));
  return verifyGamma(*this, getGamma(), shapeOf(getInput()));
}

LogicalResult DecayOp::reifyResultShapes(OpBuilder &b,
                                         ReifiedRankedShapedTypeDims &shapes) {
  return reifyLike(b, getResult(), getInput(), shapes);
}

//===----------------------------------------------------------------------===//
// attn.read_state
//===----------------------------------------------------------------------===//

LogicalResult ReadStateOp::inferReturnTypeComponents(
    MLIRContext *, std::optional<Location> loc, ValueShapeRange operands,
    DictionaryAttr, OpaqueProperties, RegionRange,
    SmallVectorImpl<ShapedTypeComponents> &results) {
  Shape query = shapeOf(operands[0]), state = shapeOf(operands[1]);
  // C1
  if (query.size() < 2 || query.size() != state.size() ||
      failed(verifyCompatibleShape(query.drop_back(2), state.drop_back(2))) ||
      !mayEqual(query.back(), state.end()[-2]))
    return emitOptionalError(loc,
                             "'attn.read_state' op needs Q of [batch, n, dk] "
                             "and a state of [batch, dk, dv], not ",
                             toString(query), " and ", toString(state));
  SmallVector<int64_t> shape(query);
  shape.back() = state.back();
  results.emplace_back(shape, getElementTypeOrSelf(operands[0]));
  return success();
}

LogicalResult ReadStateOp::verify() {
  if (failed(verifyResultShape(*this))) // C3
    return failure();
  return verifyGamma(*this, getGamma(), shapeOf(getQuery())); // C2
}

LogicalResult
ReadStateOp::reifyResultShapes(OpBuilder &b,
                               ReifiedRankedShapedTypeDims &shapes) {
  return reifyLike(b, getResult(), getQuery(), shapes, {{getState(), -1}});
}

//===----------------------------------------------------------------------===//
// attn.update_state
//===----------------------------------------------------------------------===//

LogicalResult UpdateStateOp::inferReturnTypeComponents(
    MLIRContext *context, std::optional<Location> loc, ValueShapeRange operands,
    DictionaryAttr, OpaqueProperties, RegionRange,
    SmallVectorImpl<ShapedTypeComponents> &results) {
  Shape key = shapeOf(operands[0]), value = shapeOf(operands[1]);
  // C1
  if (key.size() < 2 || key.size() != value.size() ||
      failed(verifyCompatibleShape(key.drop_back(), value.drop_back())))
    return emitOptionalError(loc,
                             "'attn.update_state' op needs K of [batch, n, dk] "
                             "and V of [batch, n, dv], not ",
                             toString(key), " and ", toString(value));
  SmallVector<int64_t> shape(key.drop_back(2));
  shape.append({key.back(), value.back()});
  results.emplace_back(shape, Float32Type::get(context));
  return success();
}

LogicalResult UpdateStateOp::verify() {
  if (failed(verifyResultShape(*this))) // C3
    return failure();
  // C3
  if (getState() &&
      failed(verifyCompatibleShape(shapeOf(getState()), getType().getShape())))
    return emitOpError() << "needs a state of " << toString(shapeOf(*this))
                         << ", not " << toString(shapeOf(getState()));
  return verifyGamma(*this, getGamma(), shapeOf(getKey())); // C2
}

LogicalResult
UpdateStateOp::reifyResultShapes(OpBuilder &b,
                                 ReifiedRankedShapedTypeDims &shapes) {
  return reifyLike(b, getResult(), getKey(), shapes,
                   {{getKey(), -1}, {getValue(), -1}});
}

//===----------------------------------------------------------------------===//
// attn.group_norm
//===----------------------------------------------------------------------===//

LogicalResult GroupNormOp::verify() {
  Shape input = shapeOf(getInput());
  llvm::SmallDenseSet<int64_t> seen;
  // C1
  if (getAxes().empty() || llvm::any_of(getAxes(), [&](int64_t axis) {
        return axis < 0 || axis >= std::ssize(input) ||
               !seen.insert(axis).second;
      }))
    return emitOpError() << "needs one or more distinct axes of "
                         << toString(input) << ", counted from 0";
  // C2
  int64_t channels = input[getAxes().front()];
  int64_t groups = getGroupsAttr().getInt();
  if (groups < 1 || (ShapedType::isStatic(channels) && channels % groups != 0))
    return emitOpError() << "cannot divide the channels (dimension "
                         << getAxes().front() << " of " << toString(input)
                         << ") into " << groups << " groups";
  // C3
  for (auto [operand, name] :
       {std::pair(getWeight(), "weight"), {getBias(), "bias"}})
    if (operand && !mayBroadcast(shapeOf(operand), input))
      return emitOpError() << "cannot broadcast the " << name << "'s "
                           << toString(shapeOf(operand)) << " to "
                           << toString(input);
  // C4
  if (!getEpsilon().isFinite() || getEpsilon().isNegative())
    return emitOpError("needs a finite epsilon that is not negative");
  return success();
}

LogicalResult
GroupNormOp::reifyResultShapes(OpBuilder &b,
                               ReifiedRankedShapedTypeDims &shapes) {
  return reifyLike(b, getResult(), getInput(), shapes);
}
