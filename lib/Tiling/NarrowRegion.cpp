#include "lib/Tiling/NarrowRegion.h"

#include "dialect/Expr.h"
#include "dialect/GradientOps.h"
#include "dialect/ScoreRegions.h"
#include "lib/Analysis/RegionValues.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn {

static bool isWide(Type type) { return type.isIndex() || type.isInteger(64); }

namespace {

class Narrower {
public:
  Narrower(const ScalarRegion &from, Region &to);
  void copy(Operation &op);

private:
  bool fits(Value value);
  bool canNarrow(Operation &op);
  Value narrow(Value value);
  Value original(Value value);

  RegionValues values;
  Builder b;
  /// Each value's copy. A wide integer's is an i32 if it was computed as one.
  DenseMap<Value, Value> copies;
};

} // namespace

Narrower::Narrower(const ScalarRegion &from, Region &to)
    : values(*from.region, from.floats, from.rank, from.captures),
      b(to.getLoc(), to.getContext()) {
  Block *block = b.createBlock(&to);
  for (BlockArgument argument : from.region->getArguments()) {
    bool isCoordinate = llvm::is_contained(values.getCoordinates(), argument);
    copies[argument] = block->addArgument(
        isCoordinate ? b.getI32Type() : argument.getType(), argument.getLoc());
  }
}

bool Narrower::fits(Value value) {
  ConstantIntRanges bounds = values.getBounds(value);
  return bounds.smin().isSignedIntN(32) && bounds.smax().isSignedIntN(32);
}

/// An integer as an i32. One that does not fit saturates.
Value Narrower::narrow(Value value) {
  Expr copy(b, copies[value]);
  return (fits(value) ? copy : clamp(copy, INT32_MIN, INT32_MAX)).toI32();
}

Value Narrower::original(Value value) {
  return Expr(b, copies[value]).to(value.getType());
}

/// Whether `op` gives the same number on the `narrow` forms of its operands.
bool Narrower::canNarrow(Operation &op) {
  auto wide = llvm::filter_to_vector(
      op.getOperands(), [](Value value) { return isWide(value.getType()); });
  auto allFit = [&](ValueRange integers) {
    return llvm::all_of(integers, [&](Value value) { return fits(value); });
  };
  auto isSmall = [&](Value value) { return values.fitsI32(value); };
  if (wide.empty())
    return false;
  // Saturating changes neither a clamped index nor the order against, or the
  // quotient of, a smaller number.
  if (isa<ReadOp, AccumulateOp>(op))
    return true;
  if (isa<arith::CmpIOp>(op))
    return allFit(wide) || llvm::any_of(wide, isSmall);
  if (isa<arith::DivSIOp, arith::DivUIOp, arith::FloorDivSIOp, arith::RemSIOp,
          arith::RemUIOp>(op))
    return isSmall(wide[0]) && values.getBounds(wide[0]).smin().isNonNegative();
  if (isa<arith::SIToFPOp>(op))
    return allFit(wide);
  return isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::MinSIOp,
             arith::MaxSIOp, arith::AndIOp, arith::OrIOp, arith::XOrIOp,
             arith::SelectOp, math::AbsIOp>(op) &&
         allFit(wide) && allFit(op.getResults());
}

void Narrower::copy(Operation &op) {
  b.setLoc(op.getLoc());
  if (isa<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp>(op)) {
    Value input = op.getOperand(0), result = op.getResult(0);
    if ((isWide(result.getType()) || result.getType().isInteger(32)) &&
        !input.getType().isInteger(1) && fits(input)) {
      Value narrowed = narrow(input);
      copies[result] = narrowed;
      return;
    }
  }

  bool narrows = canNarrow(op);
  auto operands = llvm::map_to_vector(op.getOperands(), [&](Value operand) {
    return narrows && isWide(operand.getType()) ? narrow(operand)
                                                : original(operand);
  });
  auto types = llvm::map_to_vector(op.getResultTypes(), [&](Type type) -> Type {
    return narrows && isWide(type) && !isa<ReadOp>(op) ? b.getI32Type() : type;
  });
  Operation *copied = clone(b, &op, types, operands);
  for (auto [result, copy] : llvm::zip(op.getResults(), copied->getResults()))
    copies[result] = copy;
}

void narrowRegion(Region &from, Region &to) {
  if (from.empty())
    return;
  Narrower narrower(describeRegion(from), to);
  for (Operation &op : from.front())
    narrower.copy(op);
}

} // namespace attn
