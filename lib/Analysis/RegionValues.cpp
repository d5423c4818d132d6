#include "lib/Analysis/RegionValues.h"

#include "lib/Analysis/RangeRules.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Interfaces/ShapedOpInterfaces.h"

using namespace mlir;

namespace attn {

static ValueRange capturesOf(Region &region) {
  return cast<AttentionOp>(region.getParentOp()).getCaptures();
}

RegionValues::RegionValues(Region &region, unsigned rank)
    : RegionValues(region,
                   region.getNumArguments() - rank - capturesOf(region).size(),
                   rank, capturesOf(region)) {}

RegionValues::RegionValues(Region &region, unsigned scoreCount, unsigned rank,
                           ValueRange captures, Streamed streamed)
    : region(region), captures(captures),
      scores(region.getArguments().take_front(scoreCount)),
      coordinates(region.getArguments().slice(scoreCount, rank)) {
  if (streamed == Streamed::Queries)
    std::swap(atRows(coordinates), atColumns(coordinates));
}

Value RegionValues::getCapture(Value value) const {
  auto argument = dyn_cast<BlockArgument>(value);
  unsigned first = coordinates.size() + scores.size();
  if (!argument || argument.getParentRegion() != &region ||
      argument.getArgNumber() < first || captures.empty())
    return {};
  return captures[argument.getArgNumber() - first];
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

bool RegionValues::usesScore(Value value) {
  return llvm::any_of(scores, [&](Value score) { return uses(value, score); });
}

bool RegionValues::isDenseBias(Value value) const {
  if (auto widened = value.getDefiningOp<arith::ExtFOp>())
    value = widened.getIn();
  auto read = value.getDefiningOp<ReadOp>();
  return read && isa<FloatType>(read.getType()) && coordinates.size() >= 4 &&
         llvm::all_of(getCoordinates().take_back(3), [&](Value coordinate) {
           return llvm::is_contained(read.getIndices(), coordinate);
         });
}

bool RegionValues::readsMatrix() {
  return llvm::any_of(region.getOps<ReadOp>(), [&](ReadOp read) {
    auto isAlong = [&](Value own, Value other) {
      return llvm::any_of(read.getIndices(), [&](Value index) {
        return uses(index, own) && !uses(index, other);
      });
    };
    return isAlong(getKey(), getQuery()) && isAlong(getQuery(), getKey());
  });
}

static Range toConstants(Builder &b, const ConstantIntRanges &bounds) {
  Type type = b.getIntegerType(bounds.smin().getBitWidth());
  auto number = [&](const APInt &value) {
    return constant(b, type, value.getSExtValue());
  };
  if (type.isInteger(1))
    return {number(bounds.umin()), number(bounds.umax())};
  return {number(bounds.smin()), number(bounds.smax())};
}

/// The rules that run for each tile, folded on the widest ranges.
RegionValues::Bounds RegionValues::inferBounds(Value value) {
  if (Value capture = getCapture(value))
    return findBounds(capture);
  Operation *op = value.getDefiningOp();
  if (llvm::is_contained(coordinates, value) ||
      isa_and_present<ShapedDimOpInterface, linalg::IndexOp>(op) ||
      (!op && isa_and_present<tensor::GenerateOp>(
                  value.getParentBlock()->getParentOp())))
    return {ConstantIntRanges::fromSigned(APInt(64, 0), APInt(64, kMaxSize))};

  APInt low, high;
  if (matchPattern(value, m_ConstantInt(&low)))
    return {ConstantIntRanges::constant(low)};
  Bounds any = {ConstantIntRanges::maxRange(
      ConstantIntRanges::getStorageBitwidth(value.getType()))};
  auto isInteger = [](Type type) { return type.isIntOrIndex(); };
  if (!op || op->getNumResults() != 1 || !hasRanges(op) ||
      !isInteger(value.getType()) ||
      !llvm::all_of(op->getOperandTypes(), isInteger))
    return any;

  Block scratch;
  Builder b(op->getLoc(), op->getContext());
  b.setInsertionPointToStart(&scratch);
  auto [range, isKnown] = estimate(
      b, op, llvm::map_to_vector(op->getOperands(), [&](Value operand) {
        return toConstants(b, getBounds(operand));
      }));
  if (isKnown.asConstant() != 1 ||
      !matchPattern(range.low, m_ConstantInt(&low)) ||
      !matchPattern(range.high, m_ConstantInt(&high)))
    return any;
  return {ConstantIntRanges::range(low, high, low.getBitWidth() > 1), true};
}

RegionValues::Bounds RegionValues::findBounds(Value value) {
  if (auto known = bounds.find(value); known != bounds.end())
    return known->second;
  Bounds inferred = inferBounds(value);
  bounds.insert({value, inferred});
  return inferred;
}

bool RegionValues::fitsI32(Value value) {
  ConstantIntRanges range = getBounds(value);
  return range.smin().sgt(INT32_MIN) && range.smax().slt(INT32_MAX);
}

} // namespace attn
