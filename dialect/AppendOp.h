// Where attn.append puts its rows.

#ifndef ATTN_DIALECT_APPENDOP_H
#define ATTN_DIALECT_APPENDOP_H

#include "dialect/AttnDialect.h"
#include "dialect/Expr.h"

namespace attn {

/// The destination through which a kernel appends to `cache`.
mlir::Value makeCacheWritable(Builder &b, mlir::Value cache);

/// The page is −1 if the table or the cache has no such page.
struct PagedRow {
  Expr page, row;
};

/// The place of a sequence's token. `table` is a tensor or a buffer.
PagedRow findPagedRow(mlir::Value table, mlir::Value cache, Expr sequence,
                      Expr token);

/// For each page and row of a paged cache, the new row that it gets, counted
/// through all the sequences, or −1.
mlir::Value findNewRows(Builder &b, AppendOp op);

} // namespace attn

#endif // ATTN_DIALECT_APPENDOP_H
