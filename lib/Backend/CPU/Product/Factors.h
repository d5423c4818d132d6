// The input and the weights of a product, as the words that registers multiply.

#ifndef ATTN_BACKEND_CPU_PRODUCT_FACTORS_H
#define ATTN_BACKEND_CPU_PRODUCT_FACTORS_H

#include "dialect/ProductOps.h"
#include "lib/Backend/CPU/Matrices.h"
#include "lib/Backend/CPU/Product/Codes/ByteInput.h"
#include "lib/Backend/CPU/Product/Decoder.h"
#include "lib/Backend/CPU/Product/Plan.h"

namespace attn::cpu {

/// One block of the input's rows. Rows of contiguous f32 are read where they
/// lie, and of others a worker makes a copy.
class InputBlock {
public:
  InputBlock(Builder &b, ProductOp op, const Simd &simd,
             const PanelShape &panel, const ProductPlan &plan);

  /// Turns to `count` rows, from row `first` of the whole batch on.
  void selectRows(Expr first, Expr count) const;
  /// The batch coordinates and the row in the outputs of a row of the block.
  Exprs coordinatesOf(Expr row) const;
  /// The offset of a row in `words`.
  Expr startOf(Expr row) const { return starts.load({row}); }

  Buffer words;
  /// The copy has zeros up to here: whole vectors, steps and blocks of codes.
  Expr paddedWords;
  /// From one row of the copy to the next.
  Expr pitch;
  /// The same rows, for a product of integers.
  std::optional<ByteInput> bytes;

private:
  Expr sourceOf(llvm::ArrayRef<Expr> row) const;
  void copyRows(Expr begin, Expr end) const;
  void transposeRows(Expr count) const;

  Builder &b;
  const Simd &simd;
  const PanelShape &panel;
  const ProductPlan &plan;
  bool isTransposed;
  Strided memory;
  Matrix matrix;
  Expr isInPlace;
  Buffer copy, coordinates, starts;
};

/// Where a tile's loop prefetches: `first` on its first turn, then `step`
/// further on. That is for the run's first panel, and each column adds
/// `columnStep`.
struct PrefetchCursor {
  Expr first, step, columnStep;
};

/// The weights of one output. A `column` counts from that output's first, and
/// an `offset` from the run's.
class Weights {
public:
  /// `which` numbers the output, and `row` is any row of the block.
  Weights(ProductOp op, const Simd &simd, const PanelShape &panel,
          const ProductPlan &plan, Expr which, llvm::ArrayRef<Expr> row);

  /// Turns to words [begin, end) of a run of `count` columns, and copies them
  /// if the plan says so, from `decoder` if there is one.
  void selectRun(Expr column, Expr count, Expr begin, Expr end,
                 const Decoder *decoder);
  /// One register of the panel at `offset`. `word` counts from `begin`.
  Place locateCopy(Expr offset, Expr word, int64_t vector) const;
  Place locatePacked(Expr offset, Expr word, int64_t vector) const;
  Expr loadPacked(Expr offset, Expr word, int64_t vector) const;
  /// The share of the next run that one of `tiles` rows of register tiles
  /// fetches from memory while it multiplies this one.
  PrefetchCursor lookAhead(Expr tile, Expr tiles) const;

  /// For `[n, k]`: the words of one column, from `word` on.
  Expr loadAlong(Expr column, Expr word) const;
  /// The same for the first `countWholeWords()`, which need no test.
  Expr loadWhole(Expr column, Expr word) const;
  Expr countWholeWords() const;
  /// For `[k, n]`: one word of each column, from `column` on.
  Expr loadAcross(const Matrix &rows, Expr word, Expr column) const;

private:
  void widenPanel(Expr offset) const;
  void copyPanel(Expr offset) const;
  void transposePanel(Expr offset) const;
  void storeCopy(Expr words, Expr offset, Expr word, Term column) const;
  Expr rowAt(Expr row) const;

  Builder &b;
  bool isPacked, isTransposed;
  const PanelShape &panel;
  const ProductPlan &plan;
  /// The selected run.
  Expr column, columns, begin, end;
  /// [panel and word][column]
  Buffer copy;

public:
  Strided memory;
  /// The offset of this group's matrix.
  Expr origin;
  Matrix matrix;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_FACTORS_H
