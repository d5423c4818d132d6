// attn.dropout. The labels, and the generator's definition, are Spec.md's.

#include "dialect/GradientOps.h"
#include "dialect/Pointwise.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"

using namespace mlir;

namespace attn {

/// A draw has as many bits as an f32 has digits.
constexpr int kDrawBits = 24;
constexpr double kDraws = 1 << kDrawBits;

LogicalResult DropoutOp::verify() {
  // C1
  if ((getRate() != nullptr) == getConstant().has_value())
    return emitOpError("needs either a constant or a rate");
  // C2
  if (double rate = getRate() ? 0 : getConstant()->convertToDouble();
      !(rate >= 0 && rate <= 1))
    return emitOpError() << "needs a rate from 0 to 1, not " << rate;
  return success();
}

LogicalResult DropoutOp::stateShapes(ShapeFacts &facts) {
  return facts.give(formulasOf(getInput()));
}

/// A product that wraps around.
static Expr times(Expr x, uint64_t factor) {
  return x * llvm::SignExtend64(factor, x.type().getIntOrFloatBitWidth());
}

static Expr foldDown(Expr x, int bits) { return x ^ (x >> bits); }

/// Number `position` of the sequence that SplitMix64 makes from `state`.
static Expr splitMix(Expr state, Expr position) {
  Expr x = state + times(position + 1, 0x9E3779B97F4A7C15);
  x = times(foldDown(x, 30), 0xBF58476D1CE4E5B9);
  x = times(foldDown(x, 27), 0x94D049BB133111EB);
  return foldDown(x, 31);
}

/// The part that runs for each score, so it is short and in 32 bits. The key's
/// upper half tells apart two rows whose counters overlap.
static Expr draw(Expr key, Expr column) {
  Expr x = key.toI32() + times(column.toI32(), 0x9E3779B9);
  x = times(foldDown(x, 16), 0x21F0AAAD) ^ (key >> 32).toI32();
  return times(foldDown(x, 15), 0x735A2D97) >> (32 - kDrawBits);
}

Value DropoutOp::computeElement(const ElementInputs &inputs) {
  Expr wide = inputs.getWideInput(), seed = inputs.operands[1];
  Builder &b = wide.builder();
  ArrayRef<Expr> point = inputs.coordinates;
  Expr zero = seed.like(0), row = zero;
  for (int64_t axis = 0; axis + 1 < std::ssize(point); ++axis) {
    auto size = [&](Builder &outside) {
      return sizeOf(outside, {getInput(), axis});
    };
    if (axis > 0)
      row = row * inputs.hoist(size).toI64();
    row = row + point[axis].toI64();
  }
  Expr key = splitMix(splitMix(seed, zero), row);
  Expr drawn = draw(key, point.empty() ? zero : point.back());

  Expr rate =
      getRate() ? inputs.operands[2]
                : constant(b, b.getF64Type(), getConstant()->convertToDouble());
  Expr isKept = drawn >= (rate.toF32() * kDraws).toI32();
  // At a rate of 1 an infinite factor would make the gradient NaN.
  Expr factor = 1 / max(1 - rate.to(wide.type()), 1 / kDraws);
  return select(isKept, wide * factor, 0).to(getType().getElementType());
}

} // namespace attn
