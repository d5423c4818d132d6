// Which tiles of scores a fused attention skips, masks and computes in full.
#ifndef ATTN_INSPECT_TILEMAP_H
#define ATTN_INSPECT_TILEMAP_H

#include "lib/Inspect/Evaluator.h"
#include "llvm/Support/Error.h"

namespace attn {

/// The tiles of the first matrix of the batch.
struct TileMap {
  /// Runs the compiler's own mask analysis on `op`, which is on tensors. The
  /// error says what the tiles depend on that `numbers` lacks.
  static llvm::Expected<TileMap> get(AttentionOp op, ScheduleAttr schedule,
                                     Evaluator &numbers);

  int64_t full = 0, partial = 0, skipped = 0;
  /// The scores in the tiles that are not skipped.
  double scores = 0;
  /// Whether a test at run time may skip a partial tile, or find it full.
  bool isTested = false;
  /// `#` is full, `+` partial and `.` skipped.
  std::vector<std::string> picture;
  /// The queries and keys that one character stands for.
  int64_t cellQueries = 0, cellKeys = 0;
};

} // namespace attn

#endif // ATTN_INSPECT_TILEMAP_H
