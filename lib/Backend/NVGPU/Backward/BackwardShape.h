// The tiles of a backward kernel, and their places in shared memory.

#ifndef ATTN_BACKEND_NVGPU_BACKWARD_BACKWARDSHAPE_H
#define ATTN_BACKEND_NVGPU_BACKWARD_BACKWARDSHAPE_H

#include "dialect/GradientOps.h"
#include "lib/Backend/NVGPU/Attention/TileCode.h"
#include "lib/Backend/NVGPU/Resources.h"

namespace attn::nvgpu {

/// With longer rows of K and V together, dK and dV take a kernel each.
constexpr int maxGradientBytes = 640;

/// A task owns `rows` of Q and dO, and streams `columns` of K and V at a time;
/// or the other way round. Side 0 is that of Q and K, and side 1 that of dO and
/// V. Shared memory has the owned tiles, the stages of the streamed ones, and
/// then the small buffers.
struct BackwardShape {
  BackwardShape(const Problem &problem, ScheduleAttr schedule);
  /// The op's widths must be static.
  explicit BackwardShape(PartialBackwardOp op);

  int rowsPerWarp() const { return rows / warps; }
  int threads() const { return warps * warpSize; }
  int rowBytes(int side) const { return widths[side] * elementBytes; }

  SwizzledLayout owned(int side) const { return {rows, rowBytes(side)}; }
  SwizzledLayout streamed(int side) const { return {columns, rowBytes(side)}; }
  int ownedOffset(int side) const { return side * owned(0).size(); }
  int streamedOffset(int side) const {
    return owned(0).size() + owned(1).size() + side * streamed(0).size();
  }
  int stageBytes() const { return streamed(0).size() + streamed(1).size(); }

  /// Each stage has the statistics of its queries, if those are streamed.
  int statisticsOffset() const {
    return streamedOffset(0) + stages * stageBytes();
  }
  int statisticsBytes() const;
  /// Each warp has eight rows of floats, in which it sums along diagonals.
  int diagonalsOffset() const {
    return statisticsOffset() + stages * statisticsBytes();
  }
  int diagonalsWidth() const { return columns + rowsPerWarp() - 8; }
  int sharedBytes() const;

  /// How many registers of a thread its gradients and its scores leave free,
  /// beside addresses and what the regions need.
  int spareRegisters() const;

  /// Why this cannot run on `chip`; empty if it can.
  std::string whyNotOn(const Chip &chip) const;

  Problem problem;
  /// Null if the schedule is for another loop.
  MmaScheduleAttr mma;
  std::array<int, 2> widths;
  int elementBytes, rows, columns, warps, stages;
};

/// The default for a problem of the backward pass.
ScheduleAttr chooseBackwardSchedule(const Problem &problem, const Chip &chip);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_BACKWARD_BACKWARDSHAPE_H
