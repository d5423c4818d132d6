// How an attn.product is cut up on a CPU.
//
// A register tile is a few rows by one *panel* of columns. A *strip* is whole
// panels of one output, and whole heads if those are rotated. A *unit* of work
// is one block of rows by one strip, and a task is a run of units. None of this
// changes the order of a sum, so it may depend on the number of threads.

#ifndef ATTN_BACKEND_CPU_PRODUCT_PLAN_H
#define ATTN_BACKEND_CPU_PRODUCT_PLAN_H

#include "dialect/ProductOps.h"
#include "lib/Backend/CPU/MicroKernel/MicroKernel.h"

namespace attn::cpu {

/// The part that is known at compile time. Packed weights depend on it.
struct PanelShape {
  PanelShape(ProductOp op, const Simd &simd);

  int64_t columns() const { return vectors * lanes; }

  MicroKernel kernel;
  WordFormat format;
  /// A register tile has `rows` by `vectors` registers.
  int64_t rows, vectors, lanes;
  /// What is left of a block after its whole tiles goes in tiles this high.
  int64_t tailRows;
};

/// The part that host code works out for each call.
struct ProductPlan {
  ProductPlan(Builder &b, ProductOp op, const PanelShape &panel, Expr threads);

  /// The sizes of the outputs, without the last. The rows of all the batch are
  /// one run, unless the weights have a batch: then each matrix is a group.
  Exprs sizes;
  Expr rowsOfGroup;
  /// The words along the sum, and their blocks.
  Expr words, depthBlocks, blockWords;
  Expr rowBlocks, blockRows;
  /// With so few rows, weights that are not packed are read where they lie.
  Expr readsInPlace;
  Expr stripColumns;
  /// The first strip of each output, and last the number of strips.
  Exprs firstStrips;
  Expr units, tasks;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_PLAN_H
