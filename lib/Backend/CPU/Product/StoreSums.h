// Turns a product's finished sums into its outputs.

#ifndef ATTN_BACKEND_CPU_PRODUCT_STORESUMS_H
#define ATTN_BACKEND_CPU_PRODUCT_STORESUMS_H

#include "dialect/ProductOps.h"
#include "lib/Backend/CPU/Simd.h"
#include "lib/Backend/CPU/Vectors.h"

namespace attn::cpu {

/// The part of one row of an output that lies in a run.
struct FinishedRow {
  /// The batch coordinates and the row.
  Exprs coordinates;
  Expr firstColumn, columns;
  /// The sums are `sums[slot][0 … columns)`, and may be overwritten. A vector
  /// may be loaded from any of them.
  Buffer sums;
  Expr slot;
};

/// Applies the output's epilogue and rotation to the row, and stores it.
void storeRow(ProductOp op, unsigned output, const Simd &simd,
              const FinishedRow &row);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_STORESUMS_H
