// Which parts of the score, mask and weight regions a warp fetches together,
// into its own shared memory, rather than each thread for each of its scores.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_STAGINGPLAN_H
#define ATTN_BACKEND_NVGPU_ATTENTION_STAGINGPLAN_H

#include "lib/Backend/NVGPU/Attention/TileCode.h"
#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Target/Target.h"

namespace attn::nvgpu {

struct Stage {
  enum Kind : uint8_t {
    /// One value for each key, such as a padding mask.
    Keys,
    /// One for each difference of key and query, such as ALiBi or T5's bias.
    Diagonals,
    /// Rows of a table whose last index is the key, such as a dense bias.
    Rows
  };

  Kind kind;
  /// The same term in one or more regions.
  llvm::SmallVector<mlir::Value, 2> terms;
  /// A tile that is wholly visible then has no need of it.
  bool isForMaskAlone = false;
  /// What shared memory holds it as.
  mlir::Type stored;
  /// The values of a line, rounded up to whole warps, or those of one row.
  int length;
  /// Warp w's part starts at `offset + w · warpBytes`.
  int offset, warpBytes;

  /// Null if the region lacks the term.
  mlir::Value termIn(mlir::Region &region) const;
  int elementBytes() const {
    return static_cast<int>(stored.getIntOrFloatBitWidth() / 8);
  }
};

struct StagingPlan {
  /// Stages what fits the chip's shared memory beside the op's tiles.
  StagingPlan(PartialOp op, const Chip &chip);
  StagingPlan(const TileCode &code, int tileBytes, const Chip &chip,
              llvm::ArrayRef<mlir::Value> implied = {});

  bool has(Stage::Kind kind) const {
    return llvm::any_of(stages, [&](const Stage &s) { return s.kind == kind; });
  }

  TileCode code;
  llvm::SmallVector<Stage> stages;
  /// Reads of the score and weight regions that no key affects, such as a
  /// head's slope.
  llvm::SmallVector<mlir::Value> rowTerms;
  /// The mask's conditions that a term of the score is not −inf. The sum hides
  /// such a key by itself, unless its product is not finite; and that shows.
  llvm::SmallVector<mlir::Value> implied;
  /// Whether the mask still reads global memory for each key.
  bool maskGathers = false;
  /// Of the whole block, with its tiles.
  int sharedBytes;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_STAGINGPLAN_H
