#include "lib/Fusion/PeelMasks.h"

#include "lib/Analysis/RegionValues.h"
#include "lib/Fusion/ScalarRegions.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn {

/// A constant this low stands for a mask.
static constexpr double kFiniteMask = -5e3;
/// The lowest f32 and bf16 are below this. A term that could lift them to
/// `kLowestCeiling` is within 2% of overflowing, and counts as infinite.
static constexpr double kLowest = -3.38e38, kLowestCeiling = -4e36;
static constexpr Ceiling kUnbounded = {INFINITY};

static Ceiling operator+(Ceiling x, Ceiling y) {
  return {x.constant + y.constant, x.slope + y.slope};
}

static Ceiling higher(Ceiling x, Ceiling y) {
  return {std::max(x.constant, y.constant), std::max(x.slope, y.slope)};
}

/// The ceiling of a value of the score region, or of its negation.
static Ceiling findCeiling(Value value, bool negated, int depth = 8) {
  if (std::optional<double> number = asNumber(value))
    return {negated ? -*number : *number};
  Operation *op = value.getDefiningOp();
  if (!op)
    return cast<BlockArgument>(value).getArgNumber() == 0 ? Ceiling{0, 1}
                                                          : kUnbounded;
  if (depth == 0)
    return kUnbounded;
  auto of = [&](unsigned operand, bool flips = false) {
    return findCeiling(op->getOperand(operand), negated != flips, depth - 1);
  };
  if (isa<math::TanhOp>(op))
    return {1};
  if (isa<arith::ExtFOp, arith::NegFOp>(op))
    return of(0, isa<arith::NegFOp>(op));
  if (isa<arith::AddFOp, arith::SubFOp>(op))
    return of(0) + of(1, isa<arith::SubFOp>(op));
  if (isa<arith::SelectOp>(op))
    return higher(of(1), of(2));
  if (std::optional<double> factor = getFactor(op);
      factor && std::isnormal(*factor)) {
    Ceiling part = of(0, *factor < 0);
    return {part.constant * std::abs(*factor), part.slope * std::abs(*factor)};
  }
  return kUnbounded;
}

namespace {

/// Walks up the score region from its result, through the ops that keep a low
/// score low, and collects the conditions that avoid one.
class Peeler {
public:
  /// If `isExact`, only −inf is low.
  Peeler(AttentionOp op, bool isExact)
      : op(op), values(op.getScore(), op.getRank()), isExact(isExact),
        b(op.getLoc(), op.getScore().front().getTerminator()) {}

  /// Returns the ceiling of the scores that it hid, if there are any.
  std::optional<Ceiling> run();

private:
  // `rest` bounds what is added to a value on its way to the result.
  Value peel(Value score, Ceiling rest);
  Value peelSelect(arith::SelectOp select, Ceiling rest);
  Value peelOperands(Operation *producer, ArrayRef<Ceiling> rests);
  bool takeForMask(std::optional<double> low, Ceiling rest);
  std::optional<double> findLowValue(Value term);

  AttentionOp op;
  RegionValues values;
  bool isExact;
  Builder b;
  SmallVector<Value> conditions;
  Ceiling hidden = {-INFINITY};
  DenseMap<Value, Value> peeled;
};

} // namespace

/// Whether a term of at most `low` may hide a key. If so, its ceiling counts.
bool Peeler::takeForMask(std::optional<double> low, Ceiling rest) {
  if (!low || isExact)
    return low == -INFINITY;
  Ceiling ceiling =
      *low <= kLowest ? Ceiling{kLowestCeiling} : rest + Ceiling{*low};
  // Bounding the products takes a pass over K, and a cache is mostly others'.
  bool hides = *low <= kFiniteMask && ceiling.constant <= kFiniteMask &&
               !(ceiling.slope > 0 && op.getPageTable());
  if (hides)
    hidden = higher(hidden, ceiling);
  return hides;
}

/// `score` as it is where all the conditions hold.
Value Peeler::peel(Value score, Ceiling rest) {
  Operation *producer = score.getDefiningOp();
  if (!producer)
    return score;
  if (Value known = peeled.lookup(score))
    return known;

  Value result = score;
  auto operand = [&](unsigned i, bool negated = false) {
    return findCeiling(producer->getOperand(i), negated);
  };
  if (auto select = dyn_cast<arith::SelectOp>(producer))
    result = peelSelect(select, rest);
  else if (isa<arith::AddFOp>(producer))
    result = peelOperands(producer, {rest + operand(1), rest + operand(0)});
  else if (isa<arith::SubFOp>(producer))
    result = peelOperands(producer, rest + operand(1, /*negated=*/true));
  else if (isa<arith::ExtFOp>(producer) ||
           (isa<arith::MaximumFOp, arith::MaxNumFOp>(producer) &&
            takeForMask(asNumber(producer->getOperand(1)), rest)) ||
           (isExact && getFactor(producer).value_or(0) > 0))
    result = peelOperands(producer, rest);
  else if (std::optional<double> low = findLowValue(score);
           !isExact && takeForMask(low, rest))
    conditions.push_back(!(Expr(b, score).toF32() <= *low));
  return peeled[score] = result;
}

Value Peeler::peelSelect(arith::SelectOp select, Ceiling rest) {
  Expr condition(b, select.getCondition());
  if (values.usesScore(condition))
    return select;
  if (takeForMask(asNumber(select.getFalseValue()), rest)) {
    conditions.push_back(condition);
    return peel(select.getTrueValue(), rest);
  }
  if (takeForMask(asNumber(select.getTrueValue()), rest)) {
    conditions.push_back(!condition);
    return peel(select.getFalseValue(), rest);
  }
  return select;
}

/// Peels as many of the first operands as there are `rests`.
Value Peeler::peelOperands(Operation *producer, ArrayRef<Ceiling> rests) {
  SmallVector<Value> operands(producer->getOperands());
  for (auto [rest, operand] : llvm::zip_first(rests, operands))
    operand = peel(operand, rest);
  if (isa<arith::AddFOp>(producer))
    for (unsigned i : {0, 1})
      if (asNumber(operands[i]) == 0.0)
        return operands[1 - i];
  return clone(b, producer, producer->getResultTypes(), operands)->getResult(0);
}

/// Exporters pass tensors that hold their type's lowest value, or multiply 0 or
/// 1 by a low number. Looking for masks in other terms would only cost time.
std::optional<double> Peeler::findLowValue(Value term) {
  if (values.usesScore(term))
    return std::nullopt;
  auto read = term.getDefiningOp<ReadOp>();
  if (!read)
    return getFactor(term.getDefiningOp());
  if (values.isDenseBias(read) ||
      !llvm::is_contained(read.getIndices(), values.getKey()))
    return std::nullopt;
  constexpr double lowestF16 = -65504;
  return read.getType().isF16() ? lowestF16 : kLowest;
}

std::optional<Ceiling> Peeler::run() {
  Operation *yield = op.getScore().front().getTerminator();
  yield->setOperand(0, peel(yield->getOperand(0), {}));
  if (!conditions.empty())
    addToMask(op, conditions);
  simplifyRegions(op);
  return conditions.empty() ? std::nullopt : std::optional(hidden);
}

void peelMask(AttentionOp op) {
  if (!op.getScore().empty())
    Peeler(op, /*isExact=*/true).run();
}

std::optional<Ceiling> peelFiniteMask(AttentionOp op) {
  if (op.getScore().empty() || op.getUnnormalized() || op.getSegments())
    return std::nullopt;
  return Peeler(op, /*isExact=*/false).run();
}

} // namespace attn
