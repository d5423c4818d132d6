#include "lib/Checks/Hazards.h"

#include "dialect/Decay.h"
#include "lib/Analysis/RangeEmitter.h"
#include "lib/Emit/CheckRegions.h"
#include "lib/Sizes/Sizes.h"
#include "lib/Target/KernelABI.h"
#include "mlir/IR/Matchers.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

void Hazard::require(Builder &b, Expr condition, ArrayRef<Expr> quoted) const {
  auto op = RequireOp::create(
      b, condition, message,
      llvm::map_to_vector(quoted, [](Expr x) { return x.toIndex().value(); }));
  if (isReal)
    op->setAttr(kRealAttr, b.getUnitAttr());
}

/// A `{}` in a name must not read as a place for a value.
static std::string escape(StringRef name) {
  return llvm::join(llvm::split(name, "{}"), "{ }");
}

std::string describe(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  if (!argument)
    return fmt::format("the result of {}",
                       value.getDefiningOp()->getName().getStringRef().str());
  auto function = dyn_cast<func::FuncOp>(argument.getOwner()->getParentOp());
  StringAttr name = function ? function.getArgAttrOfType<StringAttr>(
                                   argument.getArgNumber(), kNameAttr)
                             : nullptr;
  if (!name)
    return fmt::format("argument {}", argument.getArgNumber());
  return "'" + escape(name) + "'";
}

Extent traceBack(Extent extent) {
  while (std::optional<Extent> source = findSource(extent))
    extent = *source;
  return extent;
}

/// What an op passes for an argument of its body.
static Value findPassed(BlockArgument argument) {
  Region &region = *argument.getParentRegion();
  if (auto fused = dyn_cast<ScoreRegions>(region.getParentOp()))
    for (const ScalarRegion &scalar : fused.getScalarRegions())
      if (unsigned first = scalar.floats + scalar.rank;
          scalar.region == &region && argument.getArgNumber() >= first)
        return scalar.captures[argument.getArgNumber() - first];
  auto linalg = dyn_cast<linalg::LinalgOp>(region.getParentOp());
  return linalg ? linalg.getMatchingOpOperand(argument)->get() : Value();
}

std::string describeOrigin(Value value) {
  SetVector<Value> sources;
  sources.insert(value);
  for (size_t i = 0; i < sources.size(); ++i) {
    if (auto argument = dyn_cast<BlockArgument>(sources[i])) {
      if (isa<func::FuncOp>(argument.getOwner()->getParentOp()))
        return " from " + describe(argument);
      if (Value passed = findPassed(argument))
        sources.insert(passed);
      continue;
    }
    Operation *op = sources[i].getDefiningOp();
    if (isa<tensor::DimOp>(op))
      continue;
    sources.insert_range(op->getOperands());
    for (Region &region : op->getRegions())
      for (Block &block : region)
        sources.insert_range(block.getTerminator()->getOperands());
  }
  return "";
}

static std::string labelOf(Operation *op) {
  auto label = op->getAttrOfType<StringAttr>(kLabelAttr);
  return escape(label ? label.getValue() : op->getName().getStringRef());
}

bool hasHazards(Operation *op) {
  if (isa<tensor::ExtractOp, ReadOp>(op))
    return op->getNumOperands() > 1 && !op->hasAttr(kClampAttr);
  if (!isIntegerDivision(op) || matchPattern(op->getOperand(1), m_NonZero()))
    return false;
  Value divisor = op->getOperand(1);
  if (isa<ShapedType>(divisor.getType()))
    return isa<TensorType>(divisor.getType());
  RegionValues values(*op->getParentRegion(), /*scoreCount=*/0, 0, {});
  return values.getBounds(divisor).umin().isZero();
}

/// An index as it was given, before it was counted from the end.
static Expr asGiven(Expr index) {
  Value value = index;
  while (isa_and_present<arith::IndexCastOp, arith::ExtSIOp>(
      value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  Value given = matchIndexFromEnd(value);
  return given ? Expr(index.builder(), given) : index;
}

Hazard checkIndex(Operation *op, StringRef noun, Expr index, Value origin,
                  Extent dimension, Expr size) {
  std::string table = describe(dimension.tensor);
  if (matchPattern(dimension.tensor, m_Constant()))
    table = "a constant";
  else if (isa<OpResult>(dimension.tensor))
    table += describeOrigin(dimension.tensor);
  Expr isBelow = index < 0;
  return {.isBad = isBelow | (index.toIndex() >= size),
          .message = fmt::format(
              "{}: {} {{}}{} is outside dimension {} of {}, which is {{}}",
              labelOf(op), noun.str(), describeOrigin(origin),
              dimension.dimension, table),
          .values = {asGiven(index), size}};
}

Hazard checkDivisor(Operation *op, Expr divisor) {
  return {.isBad = equal(divisor, 0),
          .message = fmt::format("{}: the divisor{} is 0", labelOf(op),
                                 describeOrigin(op->getOperand(1)))};
}

/// How a message is given a float.
static Expr bitsOf(Expr real) {
  Builder &b = real.builder();
  return {b, arith::BitcastOp::create(b, b.getI64Type(),
                                      real.to(b.getF64Type()).value())};
}

Hazard checkRate(Operation *op, Expr rate) {
  return {.isBad = !((rate >= 0) & (rate <= 1)),
          .message = labelOf(op) + ": the rate {} is not in [0, 1]",
          .values = {bitsOf(rate)},
          .isReal = true};
}

Hazard checkGamma(Operation *op, Value gamma, Expr element) {
  return {.isBad = !isValidGamma(element),
          .message = fmt::format("{}: gamma {{}}{} is not in (0, 1]",
                                 labelOf(op), describeOrigin(gamma)),
          .values = {bitsOf(element)},
          .isReal = true};
}

static RegionValues valuesAround(Operation *op) {
  Region &region = *op->getParentRegion();
  auto attention = dyn_cast_if_present<AttentionOp>(region.getParentOp());
  if (attention && &region != &attention.getEpilogue())
    return {region, attention.getRank()};
  return {region, /*scoreCount=*/0, 0, {}};
}

/// Dividing by 1 instead leaves the lowest number, which is what wraps.
static void guardDivisor(Operation *op) {
  RegionValues values = valuesAround(op);
  Builder b(op->getLoc(), op);
  Expr dividend(b, op->getOperand(0)), divisor(b, op->getOperand(1));
  ConstantIntRanges bounds = values.getBounds(divisor);
  Expr traps = constant(b, b.getI1Type(), 0);
  if (bounds.umin().isZero())
    traps = equal(divisor, 0);
  if (!op->getName().getStringRef().ends_with("ui") &&
      bounds.umax().isAllOnes() &&
      values.getBounds(dividend).smin().isMinSignedValue()) {
    Expr isLowest =
        equal(dividend, everything(b, dividend.type()).low.to(dividend.type()));
    traps = traps | (isLowest & equal(divisor, -1));
  }
  op->setOperand(1, select(traps, 1, divisor));
}

/// Shifts all the bits out, if the amount is not below the width.
static void guardShift(Operation *op) {
  ConstantIntRanges bounds = valuesAround(op).getBounds(op->getOperand(1));
  unsigned bits = bounds.umax().getBitWidth();
  if (bounds.umax().ult(bits))
    return;
  Builder b(op->getLoc(), op);
  Expr amount(b, op->getOperand(1)), isNatural = amount >= 0;
  Expr fits = isNatural & (amount < bits);
  op->setOperand(1, select(fits, amount, bits - 1));
  if (!isa<arith::ShRSIOp>(op))
    op->setOperand(0, select(fits, Expr(b, op->getOperand(0)), 0));
}

void makeTotal(Operation *op) {
  if (op->getNumResults() != 1 || !op->getResult(0).getType().isIntOrIndex())
    return;
  if (isIntegerDivision(op))
    guardDivisor(op);
  else if (isa<arith::ShLIOp, arith::ShRSIOp, arith::ShRUIOp>(op))
    guardShift(op);
}

void keepWrapping(Operation *op) {
  if (!isa<arith::IndexCastOp, arith::IndexCastUIOp>(op))
    return;
  Value index = op->getOperand(0), result = op->getResult(0);
  Type narrow = getElementTypeOrSelf(result);
  if (narrow.isIndex() || narrow.getIntOrFloatBitWidth() >= 64)
    return;
  if (index.getType().isIndex()) {
    ConstantIntRanges bounds = valuesAround(op).getBounds(index);
    unsigned bits = narrow.getIntOrFloatBitWidth();
    if (bounds.smin().isSignedIntN(bits) && bounds.smax().isSignedIntN(bits))
      return;
  }
  Builder b(op->getLoc(), op);
  Type wide = b.getI64Type();
  if (auto shaped = dyn_cast<ShapedType>(index.getType()))
    wide = shaped.clone(wide);
  result.replaceAllUsesWith(arith::TruncIOp::create(
      b, result.getType(), arith::IndexCastOp::create(b, wide, index)));
  op->erase();
}

bool isSelective(Operation *op) {
  return isa<arith::SelectOp>(op) ||
         (isa<arith::AndIOp, arith::OrIOp>(op) &&
          getElementTypeOrSelf(op->getResult(0)).isInteger(1));
}

Spread::Spread(Builder &b, Block &block, ArrayRef<Hazard> hazards,
               std::function<bool(Value)> isOpaque)
    : b(b), block(block), hazards(hazards), isOpaque(std::move(isOpaque)),
      never(constant(b, b.getI1Type(), 0)) {}

Expr Spread::reaches(const Hazard *hazard, Value value) {
  if (auto found = known.find({hazard, value}); found != known.end())
    return found->second;
  Expr spoiled = never;
  for (const Hazard &each : hazards)
    if (each.spoiled == value && (!hazard || hazard == &each))
      spoiled = spoiled | Expr(b, each.isBad);
  Operation *op = value.getDefiningOp();
  if (op && op->getBlock() == &block && !isa<ShapedType>(value.getType()))
    spoiled = spoiled | findInOperands(hazard, op);
  return known[{hazard, value}] = spoiled;
}

/// Whether an operand matters, given the others.
Expr Spread::lets(Operation *op, unsigned operand) {
  bool isSelect = isa<arith::SelectOp>(op);
  // A mask of −inf that is added hides a score as a select does.
  bool addsMask = isa<arith::AddFOp>(op) &&
                  op->getOperand(1 - operand).getDefiningOp<arith::SelectOp>();
  if (!(isSelective(op) || addsMask) || (isSelect && operand == 0))
    return !never;
  Expr decider(b, op->getOperand(isSelect ? 0 : 1 - operand));
  if (isOpaque && isOpaque(decider))
    return !never;
  if (isSelect)
    return operand == 1 ? decider : !decider;
  Expr isOpen = addsMask                 ? isNotMinusInfinity(decider)
                : isa<arith::AndIOp>(op) ? decider
                                         : !decider;
  return isOpen | reaches(nullptr, decider);
}

Expr Spread::findInOperands(const Hazard *hazard, Operation *op) {
  Expr spoiled = never;
  for (OpOperand &operand : op->getOpOperands()) {
    Expr own = reaches(hazard, operand.get());
    if (own.asConstant() != 0)
      spoiled = spoiled | (own & lets(op, operand.getOperandNumber()));
  }
  return spoiled;
}

} // namespace attn
