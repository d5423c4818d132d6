// A ring of stages in shared memory, between producers and consumers.

#ifndef ATTN_BACKEND_NVGPU_RING_H
#define ATTN_BACKEND_NVGPU_RING_H

#include "lib/Emit/Expr.h"

namespace attn::nvgpu {

/// An mbarrier in shared memory. It flips its phase each time it has seen all
/// the arrivals, and all the bytes, that it expects.
class MBarrier {
public:
  static constexpr int bytes = 8;

  explicit MBarrier(Expr byteOffset);

  void init(int arrivals) const;
  /// Arrives if `condition` holds. It is one predicated instruction: after a
  /// branch that lanes take differently, ptxas stops keeping wgmma's
  /// descriptors in uniform registers.
  void arriveIf(Expr condition, Term expectedBytes = 0) const;
  /// Waits until the barrier has finished its phase of this parity.
  void wait(Expr parity) const;

  Expr pointer;
};

/// Tiles are numbered from the kernel's start, so a tile's number gives both
/// its stage and the phase of that stage's two barriers: `full`, which the copy
/// completes, and `empty`, on which every consumer arrives.
struct Ring {
  /// Byte offsets in shared memory, and the size of one stage.
  int memory, barriers, stageBytes;
  int stages;

  int barriersEnd() const { return barriers + 2 * stages * MBarrier::bytes; }
  void init(Builder &b, int consumers, int producers = 1) const;

  Expr offsetOf(Expr tile) const { return tile % stages * stageBytes + memory; }
  MBarrier full(Expr tile) const;
  MBarrier empty(Expr tile) const;

  /// The producer waits until the tile that had this stage was released. A new
  /// barrier counts as having finished an odd phase, so the first round is
  /// free.
  void waitUntilFree(Expr tile) const { empty(tile).wait(parity(tile) ^ 1); }
  void waitUntilFull(Expr tile) const { full(tile).wait(parity(tile)); }
  /// A warp that has written its part of a tile itself arrives on `full`.
  void handOver(Expr tile) const;

  Expr parity(Expr tile) const { return tile / stages % 2; }
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_RING_H
