// One product X = A Bᵀ of the backward kernel, and the two that carry its
// cotangent back: dA = dX B and dB = dXᵀ A. A has a row for each query and B
// one for each key.
//
// It serves Q and K, for each segment, and it serves dO and V. There X is dw,
// and the weights take the place of dX, which makes dB the gradient of V.

#ifndef ATTN_BACKEND_CPU_BACKWARD_PRODUCT_H
#define ATTN_BACKEND_CPU_BACKWARD_PRODUCT_H

#include "lib/Backend/CPU/Backward/Spans.h"

namespace attn::cpu {

/// Some columns of the one matrix of an operand that a tile works on.
struct RowsOf {
  Expr at(Expr row) const { return first + row * pitch; }

  Matrix matrix;
  Expr first, pitch;
};

class TileProduct {
public:
  struct Operands {
    /// The gradients may be null.
    mlir::Value ofQueries, ofKeys, queryGradient, keyGradient;
    /// A segment's columns; all of them if `width` is 0.
    int64_t firstColumn = 0, width = 0;
    /// What the gradients are multiplied by.
    double factor = 1;
    /// X is the product times `factor` and this.
    double unit = 1;
  };

  TileProduct(const Tile &tile, const Spans &spans, const Operands &operands);

  /// Once, before and after the steps.
  void packKeys() const;
  void storeKeyGradient() const;

  /// Rows that are `idle` become zeros, so that a NaN in them reaches nothing.
  void packQueries(const Queries &queries,
                   llvm::function_ref<Expr(Expr row)> isIdle) const;
  /// `before` runs before each register tile.
  void multiply(llvm::function_ref<void(Expr row, Expr slot)> before) const;
  /// X, which has the forward kernel's roundings.
  Expr load(Expr row, Expr slot) const;
  /// Rounds the cotangents of the rows that end a word with this one.
  void packCotangents(Expr lastRow) const;
  void addToKeyGradient() const;
  void addToQueryGradient(const Queries &queries) const;
  /// What a row of this step is going to add to, and the next step to read.
  void prefetch(const Queries &queries, const Queries &next, Expr row) const;

  /// [row][slot]: X, and then in its place dX, with zeros in all padding.
  Buffer scores;

private:
  using RowTest = llvm::function_ref<Expr(Expr row)>;

  RowsOf locate(mlir::Value operand, const Operands &operands) const;
  Buffer allocate(llvm::ArrayRef<Term> shape) const;
  void copyRows(const RowsOf &from, Expr first, Expr count, RowTest isKept,
                const Buffer &to, double scale = 1) const;
  void interleaveRows(const RowsOf &from, Expr first, Expr count,
                      RowTest isKept, bool areKeys, const Buffer &to) const;
  void addRows(const Buffer &from, Expr count, const RowsOf &to, Expr first,
               double scale) const;

  const Tile &tile;
  const Spans &spans;
  Builder &b;
  const WordFormat &format;
  int64_t lanes, perWord;
  double factor, unit;
  RowsOf ofQueries, ofKeys;
  std::optional<RowsOf> queryGradient, keyGradient;

  /// The words in a row, up to a whole step, and their pitch.
  Expr depth, depthPitch;
  /// The columns, with room for whole register tiles, and their pitch.
  Expr columns, columnPitch;
  /// The pitch of `queryColumns`.
  Expr rowPitch;

  // The factors, named for what each of their rows holds.
  Buffer queryRows;    ///< [row][word of columns]
  Buffer queryWords;   ///< [word of rows][column]
  Buffer queryColumns; ///< [column][word of rows], for a matrix unit
  Buffer keyGroups;    ///< [group][word of columns][lane]
  Buffer keyWords;     ///< [word of slots][column]
  Buffer byRows;       ///< dX as [word of rows][slot]
  Buffer bySlots;      ///< dX as [row][word of slots]

  Buffer keySums;   ///< [group][column][lane]
  Buffer querySums; ///< [row][column]
  /// One group's keys on their way to or from a transposition.
  Buffer staging;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_BACKWARD_PRODUCT_H
