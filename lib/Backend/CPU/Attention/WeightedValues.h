// The second product of the `lanes` key loop.

#ifndef ATTN_BACKEND_CPU_ATTENTION_WEIGHTEDVALUES_H
#define ATTN_BACKEND_CPU_ATTENTION_WEIGHTEDVALUES_H

#include "lib/Backend/CPU/Attention/Lookahead.h"
#include "lib/Backend/CPU/Attention/SplitOperands.h"

namespace attn::cpu {

/// The weights of one panel for one key tile.
struct PanelWeights {
  const Task &task;
  const PackedOperands &packed;
  const std::optional<SplitOperands> &split;
  const Lookahead &lookahead;
  Blocking blocking;
  Expr firstGroup;
  /// [word of slots][group of the panel][lane], and the size of a row.
  Buffer words;
  int64_t pitch;
  /// The slots that have weights. The first starts a step.
  Expr begin, end;
  /// i1: a weight of zero may stand for a hidden key.
  Expr hidesKeys;
  /// [word of slots][column]
  Buffer values;
};

/// outputs = outputs · rescale + weights V. Unless `isFinite`, V may hold a NaN
/// or an infinity, which must not reach the rows that cannot see it, or a
/// number that has no parts.
void addWeightedValues(const PanelWeights &weights, const Rows &rescale,
                       Expr isFinite);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_WEIGHTEDVALUES_H
