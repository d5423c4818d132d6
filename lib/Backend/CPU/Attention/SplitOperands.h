// The copies in bf16 parts with which the `lanes` key loop runs f32 on AMX.
//
// They have zeros in place of elements that cannot be split. The products of
// those follow in f32, which adds exactly 0 to the rows that meet none.

#ifndef ATTN_BACKEND_CPU_ATTENTION_SPLITOPERANDS_H
#define ATTN_BACKEND_CPU_ATTENTION_SPLITOPERANDS_H

#include "lib/Backend/CPU/Attention/Packing.h"

namespace attn::cpu {

class SplitOperands {
public:
  /// A panel has at most `groups`.
  SplitOperands(const Task &task, const PackedOperands &packed, int64_t groups);

  // Each splits a packed copy.
  void splitQueries(Expr group) const;
  void splitKeys(const KeyWords &words, const Keys &tile) const;
  /// Returns whether it left no element out.
  Expr splitValues(const Keys &tile) const;
  /// A softmax's weights can all be split.
  void splitWeights(const Buffer &from, Expr begin, Expr end,
                    int64_t groups) const;

  /// Adds what the split left out to the `products` of a segment, which are
  /// [slot][group of the panel][lane].
  void completeScores(const KeyWords &words, const Segment &segment,
                      const Buffer &products, Expr begin, Expr end,
                      Expr firstGroup, int64_t groups) const;

  // The factors of the two products.
  Place keyAt(Expr slot, Expr word) const;
  Place queriesAt(Expr group, Expr word) const;
  Place valueAt(Expr column, Expr slot) const;
  Place weightsAt(int64_t group, Expr slot) const;
  /// One key tile's share of the outputs. Adding up each tile from zero keeps
  /// the error of long rows small.
  Place sumsAt(Expr column, int64_t group) const;

private:
  void store(llvm::ArrayRef<Expr> planes, const Place &place) const;
  /// Splits `rows` by `words` vectors. Returns whether it left no element out.
  Expr
  splitAll(Expr rows, Expr words, int64_t step,
           llvm::function_ref<Expr(Expr row, Expr word)> load,
           llvm::function_ref<void(Expr x, Expr row, Expr word)> put) const;

  const PackedOperands &packed;
  Builder &b;
  int64_t lanes;
  Expr keyPitch, valuePitch;
  Buffer queries, keys, values, weights, sums;
  /// i1: no element was left out of a group of Q, or of the tile of K.
  Buffer hasAllQueries, hasAllKeys;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_SPLITOPERANDS_H
