// How an attn.product is cut up on a CPU.
//
// A register tile is a few rows by one *panel* of columns. A *strip* is whole
// panels of one output, and whole heads if those are rotated or appended. A
// *unit* of work is one block of rows by one strip, and a task is a range of
// units. It takes a *run* of neighbouring strips at a time. None of this
// changes the order of a sum, so it may depend on the number of threads.

#ifndef ATTN_BACKEND_CPU_PRODUCT_PLAN_H
#define ATTN_BACKEND_CPU_PRODUCT_PLAN_H

#include "dialect/ProductOps.h"
#include "lib/Backend/CPU/MicroKernel/MicroKernel.h"
#include "lib/Backend/CPU/Product/Codes/Layout.h"

namespace attn::cpu {

/// The part that is known at compile time. Packed weights depend on it.
struct PanelShape {
  PanelShape(ProductOp op, const Simd &simd);

  int64_t columns() const { return vectors * lanes; }
  /// A low tile spans several panels. That gives it enough sums to hide the
  /// latency of a multiply-add, and enough streams to hide that of memory.
  int64_t countPanels(int64_t height) const {
    return kernel.isMatrixUnit() ? 1 : std::max<int64_t>(4 / height, 1);
  }

  MicroKernel kernel;
  WordFormat format;
  /// A register tile has `rows` by `vectors` registers.
  int64_t rows, vectors, lanes;
  /// The heights of register tiles, from `rows` down. The lower ones are for
  /// what is left of a block.
  llvm::SmallVector<int64_t> heights;
  /// The weights were packed as floats, which tiles read where they lie.
  bool hasPanels;
  /// The weights are computed, this many along the sum at a time, or else 0.
  int64_t decodedStep;
  std::optional<CodeLayout> codes;
  /// Those codes multiply the input as integers.
  bool multipliesBytes = false;
  /// The weights have 16 bits, and are multiplied as f32.
  bool widensWeights;
  /// Packed bf16 of that kind has two vectors of a panel in the halves of one
  /// vector of words, since a shift and a mask are the cheapest way to widen
  /// it.
  bool pairsVectors;
  /// Packed weights are stored in slabs of this many columns: a panel's, unless
  /// the kernels of several CPUs read them. Zeros fill them to a multiple of
  /// `paddedColumns`.
  int64_t slabColumns, paddedColumns;
};

/// The part that host code works out for each call.
struct ProductPlan {
  ProductPlan(Builder &b, ProductOp op, const PanelShape &panel, Expr threads);

  /// The sizes of the outputs, without the last. The rows of all the batch are
  /// one group, unless the weights have a batch: then each matrix is one.
  Exprs sizes;
  Expr rowsOfGroup;
  /// The columns of each output.
  Exprs widths;
  /// The words along the sum, and their blocks.
  Expr words, depthBlocks, blockWords;
  Expr rowBlocks, blockRows;
  /// With so few rows, weights that are not packed are read where they lie.
  Expr readsInPlace;
  /// Whole tiles read a copy of the run's panels, and not the weights.
  Expr copiesPanels;
  int64_t stripColumns;
  /// The most strips of a run.
  Expr runStrips;
  /// The first strip of each output, and last the number of strips.
  Exprs firstStrips;
  Expr units, tasks;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_PLAN_H
