#include "lib/Analysis/RegionValues.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Interfaces/ShapedOpInterfaces.h"

using namespace mlir;

namespace attn {

RegionValues::RegionValues(Region &region, unsigned rank) : region(region) {
  bool hasScore =
      &region == &cast<AttentionOp>(region.getParentOp()).getScore();
  if (hasScore)
    score = region.getArgument(0);
  coordinates = region.getArguments().slice(hasScore, rank);
}

Value RegionValues::getCapture(Value value) const {
  auto argument = dyn_cast<BlockArgument>(value);
  unsigned first = coordinates.back().getArgNumber() + 1;
  if (!argument || argument.getParentRegion() != &region ||
      argument.getArgNumber() < first)
    return {};
  return cast<AttentionOp>(region.getParentOp())
      .getCaptures()[argument.getArgNumber() - first];
}

bool RegionValues::uses(Value value, Value argument) {
  Operation *op = value.getDefiningOp();
  if (!op)
    return value == argument;
  if (auto known = dependences.find({value, argument});
      known != dependences.end())
    return known->second;
  bool found = llvm::any_of(op->getOperands(), [&](Value operand) {
    return uses(operand, argument);
  });
  return dependences[{value, argument}] = found;
}

bool RegionValues::isDenseBias(Value value) const {
  if (auto widened = value.getDefiningOp<arith::ExtFOp>())
    value = widened.getIn();
  auto read = value.getDefiningOp<ReadOp>();
  return read && isa<FloatType>(read.getType()) && coordinates.size() >= 4 &&
         llvm::all_of(coordinates.take_back(3), [&](Value coordinate) {
           return llvm::is_contained(read.getIndices(), coordinate);
         });
}

ConstantIntRanges RegionValues::inferBounds(Value value) {
  if (Value capture = getCapture(value))
    return getBounds(capture);
  Operation *op = value.getDefiningOp();
  if (llvm::is_contained(coordinates, value) ||
      isa_and_present<ShapedDimOpInterface>(op))
    return ConstantIntRanges::fromSigned(APInt(64, 0), APInt(64, kMaxSize));

  auto result = ConstantIntRanges::maxRange(
      ConstantIntRanges::getStorageBitwidth(value.getType()));
  auto inference = dyn_cast_if_present<InferIntRangeInterface>(op);
  if (!inference || !llvm::all_of(op->getOperandTypes(), [](Type type) {
        return type.isIntOrIndex();
      }))
    return result;
  auto operands = llvm::map_to_vector(
      op->getOperands(), [&](Value operand) { return getBounds(operand); });
  inference.inferResultRanges(
      operands, [&](Value described, const ConstantIntRanges &range) {
        if (described == value)
          result = range;
      });
  return result;
}

ConstantIntRanges RegionValues::getBounds(Value value) {
  if (auto known = bounds.find(value); known != bounds.end())
    return known->second;
  ConstantIntRanges range = inferBounds(value);
  bounds.insert({value, range});
  return range;
}

bool RegionValues::fitsI32(Value value) {
  ConstantIntRanges range = getBounds(value);
  return range.smin().sgt(INT32_MIN) && range.smax().slt(INT32_MAX);
}

} // namespace attn
