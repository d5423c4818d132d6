#include "lib/Tiling/Splits.h"

using namespace mlir;

namespace attn {

Expr countCpuSplits(Expr tiles, Expr keys) {
  constexpr int64_t wantedTasks = 32, fewestKeys = 1024;
  return clamp(wantedTasks / max(tiles, 1), 1, keys / fewestKeys);
}

/// Blocks run in waves, so only the numbers that just fill one are tried.
Expr countGpuSplits(Expr tiles, Expr keys, ScheduleAttr schedule) {
  constexpr int64_t fewestKeys = 256, mostWaves = 4;
  // In keys: a task's start, and the way of a share's f32 rows to the merge.
  constexpr int64_t startCost = 128;
  int64_t mergeCost = 4 * int64_t{schedule.getQueryTile()};
  // Eight warps fill a multiprocessor's registers, and four decoding blocks of
  // one warp have enough bytes in flight.
  int64_t residents =
      std::clamp<int64_t>(8 / std::max(schedule.getWarps(), 1U), 1, 4);

  Builder &b = tiles.builder();
  Expr places = Expr(b, ThreadsOp::create(b, b.getIndexType())) * residents;
  tiles = max(tiles, 1);
  Expr best = tiles.like(1),
       least = ceilDiv(tiles, places) * (keys + startCost);
  for (int64_t waves = 1; waves <= mostWaves; ++waves) {
    Expr splits = clamp(places * waves / tiles, 1, keys / fewestKeys);
    Expr cost = ceilDiv(tiles * splits, places) *
                (keys / splits + (startCost + mergeCost));
    // A small gain is lost where a mask makes the tiles uneven.
    Expr isBetter = cost < least - least / 16;
    best = select(isBetter, splits, best);
    least = select(isBetter, cost, least);
  }
  return best;
}

} // namespace attn
