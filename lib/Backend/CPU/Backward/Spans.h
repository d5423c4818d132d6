// Which part of a tile has visible pairs, so that the products skip the rest:
// under a causal mask, half of each tile on the diagonal.

#ifndef ATTN_BACKEND_CPU_BACKWARD_SPANS_H
#define ATTN_BACKEND_CPU_BACKWARD_SPANS_H

#include "lib/Backend/CPU/Backward/Tile.h"

namespace attn::cpu {

/// It is empty if `end` is not above `begin`.
struct Span {
  Expr isEmpty() const { return end <= begin; }
  Carried carried() { return {begin, end}; }

  Expr begin, end;
};

class Spans {
public:
  explicit Spans(const Tile &tile);

  /// Runs the mask, if the step needs it. What follows is about this step.
  void evaluate(const Queries &step);

  /// The slots, in whole groups, that a row sees, or any row of a block.
  Span slotsOfRow(Expr row) const;
  Span slotsOfBlock(Expr firstRow) const;
  /// The rows that see a panel.
  Span rowsOfPanel(Expr firstSlot) const;
  /// Which lanes of a group a row sees, in a masked step.
  Expr isVisible(Expr row, Expr slot) const;

private:
  void runMask(Expr row) const;
  Span findSlots(Expr row) const;
  Span lookUp(const Buffer &spans, Expr position, Expr whole) const;

  const Tile &tile;
  Builder &b;
  Queries queries;
  /// [row][group], with a bit for each lane.
  Buffer words;
  /// [row, block or panel][begin or end]
  Buffer rows, blocks, panels;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_BACKWARD_SPANS_H
