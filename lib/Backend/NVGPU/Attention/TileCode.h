// The scalar code of a task, as its warps see it. The last two coordinates are
// called the query and the key: the rows that a warp owns, and the columns that
// stream past. A kernel that owns keys transposes its regions first.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_TILECODE_H
#define ATTN_BACKEND_NVGPU_ATTENTION_TILECODE_H

#include "lib/Backend/Shared/Dependences.h"
#include "lib/Emit/Regions.h"

namespace attn::nvgpu {

struct TileCode {
  Dependences analyze(mlir::Region &region) const {
    return {region, rank, captures.size(), packsHeads};
  }

  /// A value of one of the regions that depends on no score. `known` holds what
  /// need not be computed.
  Expr evaluate(mlir::Value term, llvm::ArrayRef<Expr> row, Expr key,
                mlir::IRMapping known = {}) const {
    mlir::Region &region = *term.getParentRegion();
    if (region.getParentOp() != mask->getParentOp())
      return {key.builder(), term};
    bindRegion(known, region, {}, row, key, captures);
    return inlineValue(key.builder(), region, term, known, readTable);
  }

  /// Maps each of `steps` to its tile.
  mlir::Region *tiles;
  mlir::Value steps;
  mlir::Region *mask;
  /// The regions that run for every score.
  llvm::SmallVector<mlir::Region *, 2> scoring;
  mlir::ValueRange captures;
  unsigned rank;
  /// Whether a tile's rows are of several heads.
  bool packsHeads;
  int warps, rowsPerWarp, keyTile;
  /// Whether several warps have the same rows.
  bool sharesRows = false;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_TILECODE_H
