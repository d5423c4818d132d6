// What a schedule needs of a chip, and whether it can run there.

#ifndef ATTN_BACKEND_NVGPU_RESOURCES_H
#define ATTN_BACKEND_NVGPU_RESOURCES_H

#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Backend/NVGPU/Loads/LoadPlan.h"
#include "lib/Target/Backend.h"

#include <numeric>

namespace attn::nvgpu {

constexpr int warpgroupSize = 4 * warpSize;

/// The widest Q, K and V whose fragments fit a warp's registers.
constexpr int maxWidth = 256;
/// The widest of a forward pass, in which warps may share their rows.
constexpr int maxSlicedWidth = 576;

inline bool isSupportedWidth(int64_t width) {
  return width >= 1 && width <= maxWidth;
}

/// What the schedules of both key loops have. Another back end's has zeros.
struct WarpsAndStages {
  static WarpsAndStages of(ScheduleAttr schedule);

  unsigned warps = 0, stages = 0;
};

/// The sizes of one block's tiles, and their places in shared memory: Q, the
/// stages of K, the stages of V unless they are K's, and then the barriers of a
/// wgmma kernel, or the scores that warps trade.
struct TileShape {
  TileShape(const Problem &problem, ScheduleAttr schedule);
  /// The op's widths must be static.
  explicit TileShape(PartialOp op);

  /// One product covers 32 bytes of a row of Q and K.
  int keySteps() const { return (keyWidth * elementBytes + 31) / 32; }
  int paddedValueWidth() const { return padded(valueWidth); }
  int panelWidth() const { return SwizzledLayout::panelBytes / elementBytes; }
  int threads() const;

  /// So many warps share 16 rows, each with a slice of V's columns. Warp w has
  /// slice w / rowWarps.
  int slices() const { return mma ? std::max(16 * warps / queryTile, 1) : 1; }
  int rowWarps() const { return warps / slices(); }
  int rowsPerWarp() const { return queryTile / rowWarps(); }
  int sliceWidth() const;
  int lastSliceStart() const;
  /// So many of those warps multiply Q by a part of the keys.
  int keyParts() const { return std::gcd(slices(), keyTile / 16); }

  /// How the key loop would load K or V from its region, if it has one and
  /// is not part of K.
  std::optional<LoadPlan> planLoad(unsigned operand, int room = INT_MAX) const;
  /// Whether that needs a staging area, as it is more than a copy.
  bool computes(unsigned operand) const;
  /// Whether it waits for each tile, as it has memory for only one.
  bool takesTurns() const;
  bool hasValuesOverKeys() const;
  /// A computed operand has its staging area for a second stage.
  int tileStages() const;

  SwizzledLayout queries() const {
    return {queryTile, keyWidth * elementBytes};
  }
  SwizzledLayout keys() const { return {keyTile, keyWidth * elementBytes}; }
  SwizzledLayout values() const { return {keyTile, valueWidth * elementBytes}; }
  int keysOffset() const { return queries().size(); }
  int valuesOffset() const;
  int valueStageBytes() const;
  int barriersOffset() const;
  int scoresOffset() const { return barriersOffset(); }
  int sharedBytes() const;

  /// Why this cannot run on `chip`; empty if it can.
  std::string whyNotOn(const Chip &chip) const;

  Problem problem;
  /// The schedule, or null if it is for another key loop.
  MmaScheduleAttr mma;
  WgmmaScheduleAttr wgmma;
  int elementBytes, keyWidth, valueWidth, queryTile, keyTile, warps, stages;

private:
  mutable LoadRegions op;
  mutable std::array<std::optional<bool>, 3> needsStaging;
};

/// The first column of Q and K, and the one past the last, for each product.
llvm::SmallVector<std::pair<int, int>>
listSegments(std::optional<llvm::ArrayRef<int64_t>> widths, int64_t whole);
inline llvm::SmallVector<std::pair<int, int>> listSegments(PartialOp op) {
  return listSegments(op.getSegments(),
                      op.getKey().getType().getShape().back());
}

/// Why the wgmma key loop cannot serve a problem; null if it can.
const char *whyNotWgmma(const Problem &problem);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_RESOURCES_H
