// Online softmax, written once for every back end.
//
// A row's state is the highest score so far and the sum of the weights so far,
// each weight being exp(score − highest). When a later tile raises the highest
// score, everything summed before shrinks by one factor for each row.

#ifndef ATTN_BACKEND_SHARED_NORMALIZER_H
#define ATTN_BACKEND_SHARED_NORMALIZER_H

#include "lib/Emit/Expr.h"

namespace attn {

/// One f32 value for each row of a tile, in the back end's own arrangement: a
/// few vectors on the CPU, the rows that a thread owns on a GPU.
using Rows = Exprs;

/// A tile of scores, wherever the back end keeps it. Hidden keys hold the
/// normaliser's `hiddenScore`.
class ScoreTile {
public:
  virtual ~ScoreTile() = default;

  /// The greater of `floor` and each row's highest score, or a little more.
  virtual Rows maxOfRows(const Rows &floor) = 0;

  /// Replaces each score by `weigh(score, i)`, where i indexes Rows, and adds
  /// the results to `sums`. A row's sum may stay spread over threads or lanes,
  /// as long as the back end adds up the parts before `finish`.
  virtual Rows
  weighAndSum(const Rows &sums,
              llvm::function_ref<Expr(Expr score, size_t i)> weigh) = 0;
};

struct SoftmaxState {
  Rows highest, sum;

  Carried carried() { return {highest, sum}; }
};

struct Normalizer {
  /// What turns the tile's scores into powers of two; positive. It is
  /// scale · log₂e for raw products, and 1 where that was folded into Q.
  double toLog2 = 1;
  /// Scale and subtract in one instruction. The highest score must be small
  /// enough for its product with `toLog2` to have digits after the point.
  bool fuseScale = false;
  /// 2^x. Unless the scale is fused, x is never positive.
  std::function<Expr(Expr)> power = [](Expr x) { return exp2(x); };
  /// If set, computes the weight of a score in place of the three above.
  std::function<Expr(Expr score, Expr shift)> shiftedWeight;
  /// If set, there is no softmax: a weight is its score times this, and the
  /// state and all factors stay as they are.
  std::optional<double> plainScale;

  /// The score that gives a key no weight.
  double hiddenScore() const { return plainScale ? 0 : -INFINITY; }

  /// The state before any key, for `count` values of `type`.
  static SoftmaxState init(Builder &b, mlir::Type type, size_t count);

  /// Turns the tile's scores into weights and updates the state. Returns the
  /// factors for what was accumulated before; when to apply them is left to
  /// the caller, who may still have a product in flight.
  Rows step(ScoreTile &tile, SoftmaxState &state) const;
  /// The same for a softmax, given what `maxOfRows` would return.
  Rows step(ScoreTile &tile, SoftmaxState &state, const Rows &highest) const;

  /// The factors that turn the accumulator into the result: 1 / sum, or 0 for
  /// a row that saw no key.
  Rows finish(const SoftmaxState &state) const;

  /// A highest score in the graph's own units.
  Expr toNatural(Expr highest) const;

private:
  /// What to subtract from scores whose highest is given.
  Expr shiftFor(Expr highest) const;
  Expr weight(Expr score, Expr shift) const;
  /// The factor that moves weights from under `highest` to under `shift`.
  Expr rebase(Expr highest, Expr shift) const;
};

} // namespace attn

#endif // ATTN_BACKEND_SHARED_NORMALIZER_H
