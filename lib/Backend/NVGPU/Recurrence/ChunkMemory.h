// How a block shares out a chunk of a recurrence, and what it keeps in shared
// memory.

#ifndef ATTN_BACKEND_NVGPU_RECURRENCE_CHUNKMEMORY_H
#define ATTN_BACKEND_NVGPU_RECURRENCE_CHUNKMEMORY_H

#include "dialect/RecurrenceOps.h"
#include "lib/Backend/NVGPU/SharedTile.h"

namespace attn::nvgpu {

constexpr int chunkTokens = 16;

/// A matrix of f32 in shared memory, row after row.
struct Floats {
  Expr pointerTo(Expr row, Term column) const;
  Expr at(Expr row, Term column) const;
  /// Two or four neighbours, in one access.
  Exprs run(Expr row, Term column, int count) const;

  /// In bytes.
  int offset = 0;
  int columns = 0;
};

/// Q or K.
struct Factor {
  /// The byte offset of the f32 tile that meets the state.
  int tile = 0;
  /// The rows before any decay. Only with a gate for each key channel.
  Floats undecayed;
  /// [j, i]: key j times row i. A gate for each key channel is applied.
  Floats dots;
};

struct ChunkMemory {
  explicit ChunkMemory(const RecurrenceKind &kind);

  SharedTile tileAt(Builder &b, int offset) const;
  /// What reaches the state keeps the precision of f32. An output of 16 bits
  /// needs only that of tf32.
  WarpProducts productsFor(const Factor &factor, Expr lane) const;
  int threads() const { return warps * warpSize; }
  bool gatesKeys() const { return kind.gating == Gating::KeyChannel; }
  /// Whether the state fits the registers, and the rest `available` bytes.
  bool fits(int64_t available) const;

  RecurrenceKind kind;
  int warps, columnsOfWarp;
  /// The columns of Q and K, with the zeros after them.
  int stagedWidth;

  Factor queries, keys;
  /// The tile of keys that is added to the state.
  int addedKeys;
  /// For each token: its key's factor, and that times beta.
  Floats factors;
  /// Each token's decays and their logs, and one row with the whole chunk's.
  Floats decays, logs, totals;
  Floats output;
  int bytes = 0;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_RECURRENCE_CHUNKMEMORY_H
