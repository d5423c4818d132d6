// The geometry of the backward kernel: a tile of scores, whose keys stay while
// its queries change from step to step.
//
// Keys lie along the vector lanes. A `slot` is a key's place in the tile, a
// `group` is one vector of slots, and a `panel` is as many groups as a register
// tile is wide. A `block` is as many rows as it is high.

#ifndef ATTN_BACKEND_CPU_BACKWARD_TILE_H
#define ATTN_BACKEND_CPU_BACKWARD_TILE_H

#include "dialect/GradientOps.h"
#include "lib/Backend/CPU/Attention/Blocking.h"

namespace attn::cpu {

/// The queries of one step. A `row` is a query's place among them.
struct Queries {
  /// index
  Expr begin, count;
  /// i1: the step takes the careful path, as some pair is hidden, the last
  /// group has spare lanes, or a table is strided.
  Expr masked;
};

struct Tile {
  Tile(Builder &b, PartialBackwardOp op, const Simd &simd);

  Queries queriesAt(Expr step) const;
  /// The batch coordinates and the query, as regions take them.
  Exprs coordinatesOf(const Queries &queries, Expr row) const;
  /// The i32 key in a slot, and those of the group that starts there.
  Expr keyAt(Expr slot) const { return (firstKey + slot).toI32(); }
  Expr keysAt(Expr slot) const { return keyAt(slot) + laneNumbers(b, lanes); }
  /// The rows that the products read: whole blocks, steps and squares.
  Expr padRows(Expr count) const;
  /// Scratch memory of [row][slot].
  Buffer allocateScores(int64_t rows) const;

  Builder &b;
  mutable PartialBackwardOp op;
  Simd simd;
  MicroKernel kernel;
  Blocking blocking;
  int64_t lanes, perWord, panelSlots;
  /// Slots are padded to a multiple of this: whole panels and words.
  int64_t slotStep;
  /// What scratch memory has room for, padding included.
  int64_t mostRows, mostSlots, scorePitch;
  /// index
  Exprs batch;
  Expr firstKey, keys, paddedKeys;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_BACKWARD_TILE_H
