// The sizes of an attn.product on buffers, and where its rows go in a cache.

#ifndef ATTN_BACKEND_SHARED_PRODUCTS_H
#define ATTN_BACKEND_SHARED_PRODUCTS_H

#include "dialect/ProductOps.h"
#include "lib/Emit/Strided.h"

namespace attn {

/// The sizes that the outputs share: the batch, then the rows.
Exprs countRows(Builder &b, ProductOp op);
/// Through all the heads, if the output is a cache.
Expr countColumns(Builder &b, ProductOp op, unsigned output);

/// The place in a cache of the row with the coordinates `row`.
struct CacheRow {
  CacheRow(ProductOp op, const Strided &cache, llvm::ArrayRef<Expr> row);

  /// In the first head.
  Expr offset;
  /// Otherwise a check has failed, and nothing may be stored.
  Expr isInside;
};

} // namespace attn

#endif // ATTN_BACKEND_SHARED_PRODUCTS_H
