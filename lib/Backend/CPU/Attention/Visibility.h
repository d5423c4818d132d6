// The mask of one tile as bits, for the `lanes` key loop.
//
// The mask runs before the products and with keys along the lanes, which is
// how a mask tensor lies in memory. Each row gets words of bits; loaded as a
// vector over rows, one word then serves the products' layout, untransposed.

#ifndef ATTN_BACKEND_CPU_ATTENTION_VISIBILITY_H
#define ATTN_BACKEND_CPU_ATTENTION_VISIBILITY_H

#include "lib/Backend/CPU/Attention/TermTable.h"

namespace attn::cpu {

/// The slots of a key tile that some rows have to visit.
struct SlotRange {
  Expr begin, end;
  /// i1: not every one of the rows sees every key of the tile.
  Expr hidesKeys;

  Carried carried() { return {begin, end, hidesKeys}; }
};

class Visibility {
public:
  explicit Visibility(const Task &task);

  /// Runs the mask on every row, if the tile needs it.
  void evaluate(const Keys &keys) const;

  /// From the first to the last key that any row of some groups sees.
  SlotRange rangeOf(const Keys &keys, Expr firstGroup, int64_t groups) const;

  /// Which rows of a group see a slot of a masked tile.
  Expr isVisible(Expr group, Expr slot) const;

private:
  /// The bits of a word that stand for keys of the tile.
  Expr existingBits(const Keys &keys, Expr firstSlot) const;
  Expr loadWord(Expr group, Expr slot) const;

  const Task &task;
  Builder &b;
  int64_t lanes;
  TermTable keyTerms;
  /// [slot / lanes][row], of which bit slot % lanes.
  Buffer words;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_VISIBILITY_H
