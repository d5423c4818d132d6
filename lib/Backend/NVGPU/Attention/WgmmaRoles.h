// The roles of a Hopper kernel. The first warpgroup produces tiles;
// each other warpgroup consumes them for 64 queries of its own.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_WGMMAROLES_H
#define ATTN_BACKEND_NVGPU_ATTENTION_WGMMAROLES_H

#include "lib/Backend/NVGPU/Resources.h"
#include "lib/Backend/NVGPU/Ring.h"
#include "lib/Backend/NVGPU/Tma.h"
#include "lib/Backend/Shared/Operands.h"

namespace attn::nvgpu {

struct TensorMaps {
  TensorMap query, key, value;
  /// The rows that one copy of Q fills, as an i32. Where a tile has several
  /// heads, that is a whole number of them.
  Expr queryRows;
  /// The same for a copy out of a page.
  Expr pageRows;
};

/// What the roles share, and one role's count of the tiles that went by.
struct Rings {
  Rings(Builder &b, const TileShape &shape);

  /// The count moves on when a task ends.
  void endTask(Expr steps);
  Carried carried() { return {queryTile, firstKeyTile}; }

  Ring queries, keys, values;
  /// Holds the numbers of tasks.
  Ring tasks;
  /// The byte offset of a barrier that only the producer uses.
  int producerBarrier;
  /// V as it is stored, where the producers transpose it.
  Ring storedValues = {};
  Expr queryTile, firstKeyTile;
};

/// How a consumer's registers are spent.
int consumerRegisters(const TileShape &shape);

/// Emits a role's loop over its block's tasks, with `lower` in place of the
/// attn.partial. The variables are carried from one task to the next.
using TaskLoop = llvm::function_ref<void(
    const Carried &variables, llvm::function_ref<void(PartialOp)> lower)>;

/// One warp asks TMA for the task's tile of Q.
void produceQueries(const Operands &operands, const TensorMaps &maps,
                    SwizzledLayout layout, const Rings &rings);
/// A task's part for each of four warps that compute K and V by their load
/// regions, and the shared memory of a block that has them.
void produceComputedTiles(PartialOp op, const Chip &chip,
                          const TensorMaps &maps, Rings &rings, Expr warp);
int measureComputedTiles(PartialOp op, const Chip &chip);

void emitProducer(Builder &b, const Chip &chip, Rings rings,
                  const TensorMaps &maps, Expr warp, TaskLoop forEachTask);
void emitConsumer(Builder &b, const TileShape &shape, const Chip &chip,
                  Rings rings, Expr warp, TaskLoop forEachTask);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_WGMMAROLES_H
