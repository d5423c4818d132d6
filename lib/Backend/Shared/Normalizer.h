// How scores become weights, one tile at a time. A key loop knows only the
// interface; a back end chooses a policy, and may refine it.

#ifndef ATTN_BACKEND_SHARED_NORMALIZER_H
#define ATTN_BACKEND_SHARED_NORMALIZER_H

#include "lib/Emit/Regions.h"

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
  /// the results to `sums`.
  virtual Rows
  weighAndSum(const Rows &sums,
              llvm::function_ref<Expr(Expr score, size_t i)> weigh) = 0;
};

/// What rows remember of the keys so far.
struct RowState {
  /// What the weights are relative to.
  Rows level;
  /// It may be spread over threads or lanes, whose parts the back end combines
  /// before `finish`.
  Rows total;

  Carried carried() { return {level, total}; }
};

class Normalizer {
public:
  virtual ~Normalizer() = default;

  /// The state before any key, for `count` values of `type`.
  RowState init(Builder &b, mlir::Type type, size_t count) const;

  /// Turns the tile's scores into weights and updates the state. Returns the
  /// factors for what was accumulated before; when to apply them is left to
  /// the caller, who may still have a product in flight.
  virtual Rows step(ScoreTile &tile, RowState &state) const = 0;

  /// The factors that turn the accumulator into the result.
  virtual Rows finish(const RowState &state) const = 0;

  /// One row's values for the `statistics` of attn.partial.
  virtual Exprs getStatistics(Expr level, Expr total) const = 0;

  /// The score that gives a key no weight.
  const double hiddenScore;
  /// How a row's `total` is accumulated.
  const Reducer reducer;

protected:
  Normalizer(double hiddenScore, double firstLevel, RowReduction reduction)
      : hiddenScore(hiddenScore), reducer{reduction}, firstLevel(firstLevel) {}

private:
  double firstLevel;
};

/// Online softmax. The level is the highest score so far, and the total is the
/// sum of exp(score − level). When a later tile raises the level, everything
/// summed before shrinks by one factor for each row.
class Softmax : public Normalizer {
public:
  /// `toLog2` turns the tile's scores into powers of two, and is positive.
  explicit Softmax(double toLog2)
      : Normalizer(-INFINITY, -INFINITY, RowReduction::Sum), toLog2(toLog2) {}

  Rows step(ScoreTile &tile, RowState &state) const override;
  /// 1 / total, or 0 for a row that saw no key.
  Rows finish(const RowState &state) const override;
  Exprs getStatistics(Expr level, Expr total) const override;

protected:
  /// `step`, given the new levels.
  Rows stepTo(const Rows &levels, ScoreTile &tile, RowState &state) const;

  /// What to subtract from the scores of a row with this level.
  virtual Expr shiftFor(Expr level) const;
  virtual Expr weigh(Expr score, Expr shift) const;
  /// The factor that moves weights from under `level` to under `shift`.
  virtual Expr rebase(Expr level, Expr shift) const {
    return weigh(level, shift);
  }

  const double toLog2;
};

/// The scores are the weights, and the level stays 1. The total is the op's
/// `reduction`, to which the key loop adds the terms of visible keys.
class PlainWeights : public Normalizer {
public:
  explicit PlainWeights(PartialOp op, double firstLevel = 1)
      : Normalizer(0, firstLevel,
                   op.getReduction().value_or(RowReduction::Sum)) {}

  Rows step(ScoreTile &tile, RowState &state) const override;
  Rows finish(const RowState &state) const override;
  Exprs getStatistics(Expr, Expr total) const override { return {total}; }
};

} // namespace attn

#endif // ATTN_BACKEND_SHARED_NORMALIZER_H
