#include "lib/Backend/NVGPU/Attention/Normalizers.h"

#include "lib/Backend/NVGPU/Fragment.h"
#include "lib/Backend/NVGPU/Instructions.h"

#include <numbers>

using namespace mlir;

namespace attn::nvgpu {
namespace {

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

/// No softmax keeps these weights within the range of f16.
class HalfPrecisionWeights final : public PlainWeights {
public:
  explicit HalfPrecisionWeights(PartialOp op) : PlainWeights(op, lowestLevel) {}

  Rows step(ScoreTile &tile, RowState &state) const override {
    return fitHalfPrecision(static_cast<Fragment &>(tile), state.level);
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
