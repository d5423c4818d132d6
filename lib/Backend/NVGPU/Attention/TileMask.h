// Which elements of a thread's part of one tile of scores are visible.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_TILEMASK_H
#define ATTN_BACKEND_NVGPU_ATTENTION_TILEMASK_H

#include "lib/Backend/NVGPU/Attention/StagedTerms.h"

namespace attn::nvgpu {

constexpr int wordBits = 32;

/// A column's bit, in the word that holds it.
inline int32_t bitOf(int column) {
  return static_cast<int32_t>(1U << column % wordBits);
}

class TileMask {
public:
  /// `rows` holds the coordinates of the thread's rows.
  TileMask(const StagedTerms &terms, llvm::ArrayRef<Exprs> rows, Expr lane,
           const KeyTile &keys);

  Expr keyOf(int column) const {
    return firstKey + FragmentLayout::columnOffset(column);
  }
  Expr isRagged() const { return keys.end - keys.begin < code.keyTile; }

  /// Takes whether a key is visible, for an element of the thread's matrix.
  using Hide = llvm::function_ref<void(int row, int column, Expr visible)>;

  /// Asks the mask and then the tile's end, each only if it can hide a key.
  /// `hide` assigns to `carried`.
  void forEachCondition(const Carried &carried, StagedTerms::Loaded &loaded,
                        Hide hide) const;

private:
  Expr isVisible(llvm::ArrayRef<Expr> row, Expr key,
                 mlir::IRMapping known = {}) const;
  void maskThroughBits(Hide hide) const;

  const StagedTerms &terms;
  const TileCode &code;
  llvm::ArrayRef<Exprs> rows;
  const KeyTile &keys;
  FragmentLayout layout;
  Expr firstKey;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_TILEMASK_H
