// Takes a product's sums through the epilogue and the rotation. They come from
// shared memory, so this is one short loop in which a thread has a few
// neighbouring columns, and can reach those that rotation pairs with them.

#ifndef ATTN_BACKEND_NVGPU_PRODUCT_WRITEOUTPUT_H
#define ATTN_BACKEND_NVGPU_PRODUCT_WRITEOUTPUT_H

#include "lib/Backend/NVGPU/Fragment.h"
#include "lib/Backend/NVGPU/Product/Grid.h"

namespace attn::nvgpu {

/// Where a row lies in its output. Finding that takes divisions, so one thread
/// does it and tells the others through shared memory.
struct RowPlace {
  /// The offset of a row that is not to be stored.
  static constexpr int64_t nowhere = INT64_MIN;

  static RowPlace inOutput(ProductOp op, const ProductTask &task, Expr row);

  /// For a product of this rank.
  static int bytes(int rank) { return 8 + rank / 2 * 8; }
  static RowPlace load(Expr pointer, int rank);
  void store(Expr pointer) const;

  /// Indices.
  Expr offset;
  Exprs coordinates;
};

/// Rows of f32 sums in shared memory, each followed by its place in the output.
/// A sum may be spread over several slices.
struct SumsLayout {
  /// The padding keeps the rows that a warp writes together in different banks.
  int pitch() const {
    return 4 * columns + 32 + (RowPlace::bytes(rank) + 95) / 128 * 128;
  }
  int size() const { return slices * rows * pitch(); }

  /// Byte offsets. The rows of later slices count on from those of the first.
  Expr sumAt(Expr row, Term column) const;
  Expr placeOf(Expr row) const { return sumAt(row, columns); }
  /// Stores one of each thread's rows: eight of the warp's, from `corner` on.
  void storeRow(Fragment &sums, int row, Expr corner, Expr lane) const;

  int rows, columns, slices, rank;
};

struct OutputWriter {
  /// Emits the work of one of `threads` threads.
  void write(Expr thread, int threads) const;

  ProductOp op;
  const ProductTask &task;
  SumsLayout layout;
  /// The byte offset of the sums.
  Expr start;
  /// The tile need not hold whole heads, as its columns are in the order of
  /// `pairColumns`.
  bool arePaired = false;
};

/// The column at `position`, in an order that has each beside the partner that
/// rotation gives it.
Expr pairColumns(ProductOp op, unsigned output, Expr position);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_PRODUCT_WRITEOUTPUT_H
