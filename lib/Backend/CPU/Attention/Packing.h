// The copies of Q, K, V and the output that the `lanes` key loop works on.
//
// Copying a key tile costs a percent or two of its products. In return the
// products see one element type, constant strides and no ragged edge.

#ifndef ATTN_BACKEND_CPU_ATTENTION_PACKING_H
#define ATTN_BACKEND_CPU_ATTENTION_PACKING_H

#include "lib/Backend/CPU/Attention/Blocking.h"
#include "lib/Backend/CPU/Attention/ComputedRows.h"

namespace attn::cpu {

/// A tile of V, and the i1s that say what holds for it.
struct ValueWords {
  /// [word of slots][column]
  Buffer words;
  Expr isFinite;
  /// The greatest magnitude is within 2^±moderateExponent. Only for whole
  /// shifts.
  Expr isModerate;
};

/// Where a tile of K lies: `memory[first + slot · depth + word]`.
struct KeyWords {
  Buffer memory;
  Expr first;
};

/// A `group` is as many consecutive rows as a vector has lanes.
class PackedOperands {
public:
  /// The copies have room for register tiles of both shapes.
  PackedOperands(const Task &task, Blocking wide, Blocking narrow);

  void clearOutputs(Expr group) const;
  /// Transposes a group of Q.
  void packQueries(Expr group) const;
  /// Copies the tile, unless K already is what its copy would be.
  KeyWords packKeys(const Keys &tile) const;
  /// Likewise, unless `keys` hold V as its copy would.
  ValueWords packValues(const Keys &tile, const KeyWords &keys) const;
  /// Transposes a group's outputs back, each row times its lane of `factors`.
  void unpackOutputs(Expr group, Expr factors) const;

  WordFormat format;
  /// The part of the task's scale that Q could not take without rounding.
  double remainingScale;
  /// The words in a row of Q or K, with zeros up to a whole step.
  Expr depth;
  /// The keys that the copies have room for.
  int64_t slots;
  /// V's width, with room for whole register tiles and whole vectors.
  Expr columns;

  Buffer queries; ///< [group][word][lane]
  Buffer outputs; ///< [group][column][lane]
  /// For a matrix unit, [column][word of slots]. It has zeros up to a whole
  /// step, and in place of NaN and infinities.
  Buffer transposedValues;
  Expr transposedPitch;

private:
  /// One register of a row of Q or K.
  Expr loadWords(const Matrix &matrix, Expr row, Expr column) const;
  void computeKeys(const ComputedRows &rows, const Keys &tile, Expr slot) const;
  /// Loads one register of the row of V in a slot, in any type.
  using ValueRow = std::function<Expr(Expr column)>;
  /// One register of V's rows for the word that starts at `slot`.
  Expr loadValueWords(const Keys &tile, llvm::ArrayRef<ValueRow> rows,
                      Expr slot, Expr column) const;
  /// Null unless the products can read V in `keys`.
  Buffer viewValues(const KeyWords &keys) const;
  void transposeValues(const Keys &tile, Expr isFinite) const;

  const Task &task;
  Builder &b;
  int64_t lanes, leastSlots;
  Buffer keyCopy, values;
  /// One group's rows on their way to or from a transposition.
  Buffer staging;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_PACKING_H
