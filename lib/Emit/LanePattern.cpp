#include "lib/Emit/LanePattern.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <numeric>

using namespace mlir;

namespace attn {

using MaybePattern = std::optional<LanePattern>;

/// Patterns stay far from where an i32 wraps.
static constexpr int64_t kLargest = INT32_MAX;

LanePattern LanePattern::uniform(Expr number, int64_t count) {
  LanePattern pattern = {number, SmallVector<int64_t>(count, 0)};
  if (std::optional<int64_t> known = number.asConstant();
      known && *known > -kLargest && *known < kLargest) {
    pattern.multiple = std::abs(*known);
    pattern.range = {*known, *known};
  }
  return pattern;
}

bool LanePattern::isWithin(int64_t lowest, int64_t highest) const {
  return range && range->first + getLeast() >= lowest &&
         range->second + getSpread() <= highest;
}

Expr LanePattern::materialize() const {
  if (isUniform())
    return base;
  Builder &b = base.builder();
  auto type = VectorType::get(std::ssize(offsets), base.type());
  auto numbers = llvm::map_to_vector(offsets, [&](int64_t offset) -> Attribute {
    return b.getIntegerAttr(base.type(), offset);
  });
  return base + Expr(b, arith::ConstantOp::create(
                            b, DenseElementsAttr::get(type, numbers)));
}

static std::optional<int64_t> asNumber(const LanePattern &x) {
  if (!x.isUniform() || !x.range || x.range->first != x.range->second)
    return std::nullopt;
  return x.range->first;
}

static LanePattern add(LanePattern x, const LanePattern &y) {
  x.base = x.base + y.base;
  for (auto [own, other] : llvm::zip_equal(x.offsets, y.offsets))
    own += other;
  x.multiple = std::gcd(x.multiple, y.multiple);
  if (x.range && y.range)
    x.range = {x.range->first + y.range->first,
               x.range->second + y.range->second};
  else
    x.range.reset();
  return x;
}

static MaybePattern multiply(LanePattern x, int64_t factor) {
  if (factor < 0 && !x.isUniform())
    return std::nullopt;
  x.base = x.base * factor;
  for (int64_t &offset : x.offsets)
    offset *= factor;
  x.multiple *= std::abs(factor);
  if (x.range)
    x.range = std::minmax({x.range->first * factor, x.range->second * factor});
  return x;
}

/// Whether no multiple of `boundary` lies after the first lane's base and at or
/// before another lane.
static bool staysBetween(const LanePattern &x, int64_t boundary) {
  return x.getSpread() < std::gcd(x.multiple, boundary);
}

static MaybePattern divide(LanePattern x, int64_t divisor) {
  bool isExact = divisor > 0 && x.multiple % divisor == 0;
  if (divisor <= 0 || !x.range || x.range->first < 0 ||
      !(isExact || staysBetween(x, divisor)))
    return std::nullopt;
  x.base = x.base / divisor;
  for (int64_t &offset : x.offsets)
    offset = isExact ? offset / divisor : 0;
  x.multiple = isExact ? x.multiple / divisor : 1;
  x.range = {x.range->first / divisor, x.range->second / divisor};
  return x;
}

static MaybePattern takeRemainder(LanePattern x, int64_t divisor) {
  bool isExact = divisor > 0 && x.multiple % divisor == 0;
  if (divisor <= 0 || !x.range || x.range->first < 0 ||
      !(isExact || staysBetween(x, divisor)))
    return std::nullopt;
  x.base = isExact ? x.base.like(0) : x.base % divisor;
  for (int64_t &offset : x.offsets)
    offset %= divisor;
  x.multiple = isExact ? 0 : std::gcd(x.multiple, divisor);
  x.range = {0, isExact ? 0 : std::min(x.range->second, divisor - x.multiple)};
  return x;
}

static MaybePattern compare(arith::CmpIOp op, const LanePattern &x,
                            int64_t bound) {
  using enum arith::CmpIPredicate;
  arith::CmpIPredicate test = op.getPredicate();
  if (test == eq || test == ne ||
      (!llvm::is_contained({slt, sle, sgt, sge}, test) &&
       (bound < 0 || !x.isWithin(0, kLargest))))
    return std::nullopt;
  bool includesBound = llvm::is_contained({sle, sgt, ule, ugt}, test);
  int64_t boundary = includesBound ? bound + 1 : bound;
  if (!staysBetween(x, boundary) && !x.isWithin(-kLargest, boundary - 1) &&
      !x.isWithin(boundary, kLargest))
    return std::nullopt;
  Builder &b = x.base.builder();
  Expr lane = x.base + x.offsets.front();
  return LanePattern::uniform(
      {b, b.createOrFold<arith::CmpIOp>(test, lane.value(),
                                        lane.like(double(bound)).value())},
      std::ssize(x.offsets));
}

static MaybePattern convert(Operation &op, LanePattern x) {
  Type type = op.getResult(0).getType();
  int64_t lowest =
      isa<arith::ExtUIOp, arith::IndexCastUIOp>(op) ? 0 : -kLargest;
  if (!x.isWithin(-kLargest, kLargest) || x.range->first < lowest ||
      (!type.isIndex() && type.getIntOrFloatBitWidth() < 32))
    return std::nullopt;
  x.base = x.base.to(type);
  return x;
}

static MaybePattern applyWithNumber(Operation &op, const LanePattern &x,
                                    int64_t number) {
  int64_t power = number >= 0 && number < 31 ? int64_t{1} << number : 0;
  if (isa<arith::MulIOp>(op))
    return multiply(x, number);
  if (isa<arith::ShLIOp>(op) && power)
    return multiply(x, power);
  if (isa<arith::DivSIOp, arith::DivUIOp, arith::FloorDivSIOp>(op))
    return divide(x, number);
  if (isa<arith::ShRSIOp, arith::ShRUIOp>(op))
    return divide(x, power);
  if (isa<arith::RemSIOp, arith::RemUIOp>(op))
    return takeRemainder(x, number);
  if (isa<arith::AndIOp>(op) && llvm::isMask_64(number))
    return takeRemainder(x, number + 1);
  if (auto test = dyn_cast<arith::CmpIOp>(op))
    return compare(test, x, number);
  if ((isa<arith::MaxSIOp>(op) && x.isWithin(number, kLargest)) ||
      (isa<arith::MinSIOp>(op) && x.isWithin(-kLargest, number)))
    return x;
  return std::nullopt;
}

static MaybePattern applyBinary(Operation &op, const LanePattern &x,
                                const LanePattern &y) {
  if (isa<arith::AddIOp>(op))
    return add(x, y);
  if (isa<arith::SubIOp>(op) && y.isUniform())
    return add(x, *multiply(y, -1));
  if (std::optional<int64_t> number = asNumber(y))
    return applyWithNumber(op, x, *number);
  if (std::optional<int64_t> number = asNumber(x);
      number && op.hasTrait<OpTrait::IsCommutative>())
    return applyWithNumber(op, y, *number);
  return std::nullopt;
}

MaybePattern LanePattern::apply(Operation &op, ArrayRef<LanePattern> operands) {
  auto isWide = [](Type type) {
    return type.isIndex() || type.isInteger(32) || type.isInteger(64);
  };
  if (!llvm::all_of(op.getOperandTypes(), isWide))
    return std::nullopt;
  MaybePattern result;
  if (isa<arith::IndexCastOp, arith::IndexCastUIOp, arith::ExtSIOp,
          arith::ExtUIOp, arith::TruncIOp>(op))
    result = convert(op, operands[0]);
  else if (operands.size() == 2)
    result = applyBinary(op, operands[0], operands[1]);
  if (!result || result->multiple > kLargest ||
      result->getSpread() > kLargest ||
      (result->range && (result->range->first < -kLargest ||
                         !result->isWithin(-kLargest, kLargest))))
    return std::nullopt;
  if (int64_t shared = result->getLeast(); shared == result->getSpread()) {
    llvm::fill(result->offsets, 0);
    result = add(*result, uniform(result->base.like(double(shared)),
                                  std::ssize(result->offsets)));
  }
  // A base of any size may have wrapped, which keeps only powers of two.
  if (!result->range)
    result->multiple &= -result->multiple;
  return result;
}

} // namespace attn
