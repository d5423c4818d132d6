#include "lib/Fusion/Gates/Triangle.h"

#include "dialect/CumulativeOps.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/Views.h"

using namespace mlir;

namespace attn {

/// Symbols that no size of the function has.
static Size querySymbol() { return Size::symbol(UINT_MAX); }
static Size keySymbol() { return Size::symbol(UINT_MAX - 1); }

Triangle::Triangle(WeightCode &code, FunctionSizes &sizes, Part part,
                   ArrayRef<Assumption> assumptions)
    : code(code), sizes(sizes), part(part) {
  for (auto [condition, holds] : assumptions)
    spans[condition] = {double(holds), double(holds)};
}

/// `scalar` as a sum of the two positions and of sizes.
std::optional<Size> Triangle::readPosition(Value scalar) {
  if (scalar == code.query.value() || scalar == code.key.value())
    return scalar == code.query.value() ? querySymbol() : keySymbol();
  if (std::optional<double> number = asNumber(scalar);
      number && std::abs(*number) <= INT_MAX && *number == std::trunc(*number))
    return static_cast<int64_t>(*number);
  Type type = scalar.getType();
  Operation *op = scalar.getDefiningOp();
  if (!op) {
    auto isIt = [&](Expr coordinate) { return coordinate.value() == scalar; };
    if (!type.isIndex() || llvm::any_of(code.code.getCoordinates(), isIt))
      return std::nullopt;
    return sizes.of(OpFoldResult(code.code.getCapture(scalar)));
  }
  // Positions would wrap around, or be rounded, in a narrower type.
  if (!type.isIndex() && type.getIntOrFloatBitWidth() < 32)
    return std::nullopt;
  if (isa<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp, arith::SIToFPOp>(
          op))
    return readPosition(op->getOperand(0));
  if (!isa<arith::AddIOp, arith::AddFOp, arith::SubIOp, arith::SubFOp>(op))
    return std::nullopt;
  std::optional<Size> lhs = readPosition(op->getOperand(0));
  std::optional<Size> rhs = lhs ? readPosition(op->getOperand(1)) : lhs;
  if (!rhs)
    return std::nullopt;
  return isa<arith::AddIOp, arith::AddFOp>(op) ? *lhs + *rhs : *lhs - *rhs;
}

/// The result of a comparison, if it is the same in the whole part.
std::optional<bool> Triangle::comparePositions(Operation *op) {
  std::optional<Size> lhs = readPosition(op->getOperand(0));
  std::optional<Size> rhs = readPosition(op->getOperand(1));
  if (!lhs || !rhs)
    return std::nullopt;
  auto integers = dyn_cast<arith::CmpIOp>(op);
  auto holdsFor = [&](int64_t excess) {
    return integers ? arith::applyCmpPredicate(integers.getPredicate(),
                                               APInt(64, excess + INT_MAX),
                                               APInt(64, INT_MAX))
                    : arith::applyCmpPredicate(
                          cast<arith::CmpFOp>(op).getPredicate(),
                          APFloat(double(excess)), APFloat(0.0));
  };
  auto mayBeNegative = [](const Size &side) {
    return llvm::any_of(side.terms(), [](auto &x) { return x.second < 0; });
  };
  if (integers && integers.getPredicate() >= arith::CmpIPredicate::ult &&
      (mayBeNegative(*lhs) || mayBeNegative(*rhs)))
    return std::nullopt;
  for (int64_t sign : {1, -1}) {
    std::optional<int64_t> offset =
        (*lhs - *rhs - (querySymbol() - keySymbol()) * sign).asConstant();
    if (!offset || std::abs(*offset) > 1)
      continue;
    // From an age of 2 on, the difference keeps its sign.
    int64_t step = part == Present ? 0 : part == Past ? sign : -sign;
    if (bool nearest = holdsFor(*offset + step);
        nearest == holdsFor(*offset + 2 * step))
      return nearest;
  }
  return std::nullopt;
}

/// Gᵢ − Gⱼ keeps its sign within a part, if all terms of the sum G have one.
std::optional<Span> Triangle::spanOfAge(Operation *op) {
  if (!isa<arith::SubFOp>(op))
    return std::nullopt;
  auto lhs = op->getOperand(0).getDefiningOp<ReadOp>();
  auto rhs = op->getOperand(1).getDefiningOp<ReadOp>();
  auto sum =
      dyn_cast_if_present<CumSumOp>(code.findCumulative(op->getOperand(0)));
  if (!sum || code.findCumulative(op->getOperand(1)) != sum)
    return std::nullopt;
  SmallVector<Value> point(lhs.getIndices());
  Value &token = point[Cumulative(sum).axis];
  bool isQuery = token == code.query.value();
  if (!isQuery && token != code.key.value())
    return std::nullopt;
  token = isQuery ? code.key : code.query;
  if (!llvm::equal(point, rhs.getIndices()))
    return std::nullopt;
  Span terms = code.spanOfTensor(sum.getInput());
  Span ages = {terms.low < 0 ? -INFINITY : 0, terms.high > 0 ? INFINITY : 0};
  bool isLonger = (isQuery == (part != Future)) != sum.getReverse();
  return isLonger ? ages : -ages;
}

Span Triangle::spanOf(Value scalar) {
  if (auto found = spans.find(scalar); found != spans.end())
    return found->second;
  Operation *op = scalar.getDefiningOp();
  if (!op)
    return unknownSpan(scalar);
  if (isa<arith::CmpIOp, arith::CmpFOp>(op) && code.usesBoth(scalar))
    if (std::optional<bool> holds = comparePositions(op))
      return spans[scalar] = {double(*holds), double(*holds)};
  if (std::optional<Span> ages = spanOfAge(op))
    return spans[scalar] = *ages;
  // A rate for each head may decide the sign of an exponent.
  if (auto read = dyn_cast<ReadOp>(op); read && !code.usesTokens(scalar))
    return spans[scalar] =
               code.spanOfTensor(code.code.getCapture(read.getTable()));
  Span span = evaluateOnSpans(
      op, llvm::map_to_vector(op->getOperands(),
                              [&](Value operand) { return spanOf(operand); }));
  return spans[scalar] = span;
}

Value Triangle::resolve(Value scalar) {
  scalar = skipConversions(scalar);
  Operation *op = scalar.getDefiningOp();
  bool isLesser = isa_and_present<arith::MinimumFOp, arith::MinNumFOp>(op);
  if (isLesser || isa_and_present<arith::MaximumFOp, arith::MaxNumFOp>(op))
    for (int low : {0, 1})
      if (spanOf(op->getOperand(low)).high <=
          spanOf(op->getOperand(1 - low)).low)
        return resolve(op->getOperand(isLesser ? low : 1 - low));
  auto choice = scalar.getDefiningOp<arith::SelectOp>();
  if (!choice || !spanOf(choice.getCondition()).isPoint())
    return scalar;
  return resolve(spanOf(choice.getCondition()).is(1) ? choice.getTrueValue()
                                                     : choice.getFalseValue());
}

} // namespace attn
