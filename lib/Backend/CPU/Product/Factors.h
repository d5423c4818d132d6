// The input and the weights of a product, as the words that registers multiply.

#ifndef ATTN_BACKEND_CPU_PRODUCT_FACTORS_H
#define ATTN_BACKEND_CPU_PRODUCT_FACTORS_H

#include "dialect/ProductOps.h"
#include "lib/Backend/CPU/Matrices.h"
#include "lib/Backend/CPU/Product/Plan.h"

namespace attn::cpu {

/// A worker's copy of one block of the input's rows.
class InputBlock {
public:
  InputBlock(Builder &b, ProductOp op, const Simd &simd,
             const PanelShape &panel, const ProductPlan &plan);

  /// Copies `count` rows, from row `first` of the whole batch on.
  void pack(Expr first, Expr count) const;
  /// The batch coordinates and the row in the outputs of a row of the block.
  Exprs coordinatesOf(Expr row) const;

  /// [row][word], with zeros up to a whole vector.
  Buffer words;
  Expr pitch;

private:
  Builder &b;
  const PanelShape &panel;
  const ProductPlan &plan;
  Strided memory;
  Matrix matrix;
  Buffer coordinates;
};

/// Where a loop prefetches: `first` on its first turn, then `step` further on.
struct PrefetchCursor {
  Expr first, step;
};

/// The weights of one output. A `column` counts from that output's first.
class Weights {
public:
  /// `which` numbers the output, and `row` is any row of the block.
  Weights(ProductOp op, const Simd &simd, const PanelShape &panel,
          const ProductPlan &plan, Expr which, llvm::ArrayRef<Expr> row);

  /// Turns to words [begin, end) of the panel at `column`.
  void selectPanel(Expr column, Expr begin, Expr end);
  void copyPanelUnlessPacked() const;
  /// One register of that panel. `word` counts from `begin`.
  Place locate(Expr word, int64_t vector) const;
  /// The share of the next panel that one of `tiles` register tiles fetches
  /// from memory while it multiplies this one.
  PrefetchCursor lookAhead(Expr tile, Expr tiles) const;

  /// For `[n, k]`: the words of one column, from `word` on.
  Expr loadAlong(Expr column, Expr word) const;
  /// The same for the first `countWholeWords()`, which need no test.
  Expr loadWhole(Expr column, Expr word) const;
  Expr countWholeWords() const;
  void prefetchAlong(Expr column, Expr word) const;
  /// For `[k, n]`: one word of each column, from `column` on.
  Expr loadAcross(const Matrix &rows, Expr word, Expr column) const;

private:
  void copyPanel() const;
  void transposePanel() const;
  Expr rowAt(Expr row) const;

  Builder &b;
  bool isPacked, isTransposed;
  const PanelShape &panel;
  const ProductPlan &plan;
  Strided memory;
  /// The offset of this group's matrix.
  Expr origin;
  /// The selected panel, and its copy if the weights are not packed.
  Expr column, begin, end;
  Buffer copy;

public:
  Matrix matrix;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_FACTORS_H
