#include "lib/Backend/NVGPU/Attention/Normalizers.h"

#include "lib/Backend/NVGPU/Fragment.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

using namespace mlir;

namespace attn::nvgpu {
namespace {

Expr magnitude(Expr x) {
  return {x.builder(), math::AbsFOp::create(x.builder(), x.value())};
}

/// Scales a score and subtracts the shift in one instruction.
class FusedScaleSoftmax final : public Softmax {
public:
  using Softmax::Softmax;

  /// The shift is the rounded product of the level. Where that rounding would
  /// show, the level itself is subtracted first.
  Rows step(ScoreTile &tile, RowState &state) const override {
    auto &scores = static_cast<Fragment &>(tile);
    Builder &b = state.level.front().builder();
    Rows levels = scores.maxOfRows(state.level), lowered = levels;
    Exprs isFar;
    Expr isAnyFar = constant(b, b.getI1Type(), 0);
    for (Expr level : levels) {
      isFar.push_back((magnitude(level) > 1024 / toLog2) & (level > -INFINITY));
      isAnyFar = isAnyFar | isFar.back();
    }
    ifThen(anyLane(isAnyFar), {scores, state.level, lowered}, [&] {
      Rows amounts;
      for (auto [i, level] : llvm::enumerate(levels)) {
        amounts.push_back(select(isFar[i], level, 0));
        state.level[i] = state.level[i] - amounts[i];
        lowered[i] = level - amounts[i];
      }
      scores.map(
          [&](Expr score, int row, int) { return score - amounts[row]; });
    });
    Rows factors = stepTo(lowered, scores, state);
    llvm::copy(levels, state.level.begin());
    return factors;
  }

protected:
  Expr shiftFor(Expr level) const override {
    return Softmax::shiftFor(level) * toLog2;
  }
  Expr weigh(Expr score, Expr shift) const override {
    return exp2(fma(score, toLog2, -shift));
  }
  /// Rounded as the earlier shift was, so that an unchanged row gets exactly 1.
  Expr rebase(Expr level, Expr shift) const override {
    return exp2(level * toLog2 - shift);
  }
};

/// No softmax bounds these weights, and f16 has little range. So they are
/// divided by the level: a power of two that brings the row's largest weight so
/// far near the top of that range.
class HalfPrecisionWeights final : public PlainWeights {
public:
  explicit HalfPrecisionWeights(PartialOp op)
      : PlainWeights(op, /*firstLevel=*/0x1p-120) {}

  Rows step(ScoreTile &tile, RowState &state) const override {
    constexpr double top = 0x1p14;
    constexpr int32_t exponentBits = 0xff << 23, twiceBias = 254 << 23;
    auto &weights = static_cast<Fragment &>(tile);
    Builder &b = state.level.front().builder();
    Fragment sizes = weights;
    sizes.map([](Expr weight, int, int) { return magnitude(weight); });
    Rows largest = sizes.maxOfRows(llvm::map_to_vector<4>(
        state.level, [&](Expr level) { return level * top; }));

    Rows inverses, factors;
    for (auto [level, size] : llvm::zip_equal(state.level, largest)) {
      Expr finite = min(size, std::numeric_limits<float>::max());
      Expr bits = bitcast(finite * (1 / top), b.getI32Type()) & exponentBits;
      inverses.push_back(bitcast(twiceBias - bits, b.getF32Type()));
      factors.push_back(level * inverses.back());
      level = bitcast(bits, b.getF32Type());
    }
    weights.scaleRows(inverses);
    return factors;
  }

  Rows finish(const RowState &state) const override { return state.level; }
};

double getToLog2(PartialOp op) {
  return op.getScale().convertToDouble() * std::numbers::log2e;
}

} // namespace

std::unique_ptr<const Normalizer> chooseExactNormalizer(PartialOp op) {
  if (op.getUnnormalized())
    return std::make_unique<PlainWeights>(op);
  return std::make_unique<Softmax>(getToLog2(op));
}

std::unique_ptr<const Normalizer> chooseFragmentNormalizer(PartialOp op) {
  Type type = getElementTypeOrSelf(op.getValue());
  if (!op.getUnnormalized() && !type.isF32())
    return std::make_unique<FusedScaleSoftmax>(getToLog2(op));
  if (op.getUnnormalized() && type.isF16() && !weighsNothing(op))
    return std::make_unique<HalfPrecisionWeights>(op);
  return chooseExactNormalizer(op);
}

} // namespace attn::nvgpu
