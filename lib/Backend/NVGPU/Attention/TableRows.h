// Copies a warp's rows of a dense bias or mask, for one tile of keys, into its
// shared memory.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_TABLEROWS_H
#define ATTN_BACKEND_NVGPU_ATTENTION_TABLEROWS_H

#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Emit/Regions.h"
#include "lib/Emit/Strided.h"

namespace attn::nvgpu {

struct TableRows {
  /// Half a warp loads 32 bytes from each of four rows, and the swizzle would
  /// put neighbouring rows in the same banks. So they are stored two apart.
  static Expr placeOf(Expr row) {
    return (row & ~7) | (row & 3) << 1 | (row >> 2 & 1);
  }

  /// The caller commits the copies that this starts, and waits for them. What
  /// lies past the end of `keys` may hold anything.
  void copy(const KeyTile &keys) const;

  const Strided &table;
  /// All but the last, for one of the warp's rows.
  llvm::function_ref<Exprs(Expr row)> indicesOf;
  SwizzledLayout layout;
  /// Of the warp's memory.
  Expr offset;
  Expr lane;

private:
  void copyWholeChunks(const KeyTile &keys) const;
  void copyChunks(const KeyTile &keys) const;
  void copyElements(const KeyTile &keys) const;
  Expr startOf(Expr row) const;
  Expr chunkAt(Expr row, Expr column) const;
  int elementBytes() const;
  int length() const { return layout.rowBytes / elementBytes(); }
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_TABLEROWS_H
