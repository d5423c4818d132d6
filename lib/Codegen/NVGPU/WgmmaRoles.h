// The roles of a Hopper kernel. One warp of the first warpgroup produces tiles;
// each other warpgroup consumes them for 64 queries of its own.

#ifndef ATTN_CODEGEN_NVGPU_WGMMAROLES_H
#define ATTN_CODEGEN_NVGPU_WGMMAROLES_H

#include "lib/Codegen/NVGPU/KeyLoops.h"
#include "lib/Codegen/NVGPU/Resources.h"
#include "lib/Codegen/NVGPU/Ring.h"

namespace attn::nvgpu {

/// What the roles share, and one role's count of the tiles that went by.
struct Rings {
  Rings(Builder &b, const TileShape &shape);

  /// The count moves on when a task ends.
  void endTask(Expr steps);
  Carried carried() { return {queryTile, firstKeyTile}; }

  Ring queries, keys, values;
  /// The byte offset of a barrier that only the producer uses.
  int producerBarrier;
  Expr queryTile, firstKeyTile;
};

/// How a consumer's registers are spent.
int consumerRegisters(const TileShape &shape);

void emitProducer(Builder &b, Rings rings, const TensorMaps &maps,
                  TaskEmitter forEachTask);
void emitConsumer(Builder &b, const TileShape &shape, Rings rings, Expr warp,
                  TaskEmitter forEachTask);

} // namespace attn::nvgpu

#endif // ATTN_CODEGEN_NVGPU_WGMMAROLES_H
