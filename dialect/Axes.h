// Names for the last axes of a tensor: [batch…, heads, rows, columns]. They
// serve any list with an entry for each axis, such as sizes or strides.

#ifndef ATTN_DIALECT_AXES_H
#define ATTN_DIALECT_AXES_H

#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Value.h"

namespace attn {

/// Counted from the end, as an Extent takes them.
constexpr int64_t kHeads = -3, kRows = -2, kColumns = -1;

inline llvm::ArrayRef<int64_t> shapeOf(mlir::Value value) {
  return llvm::cast<mlir::ShapedType>(value.getType()).getShape();
}

decltype(auto) atHeads(auto &&axes) { return *(axes.end() + kHeads); }
decltype(auto) atRows(auto &&axes) { return *(axes.end() + kRows); }
decltype(auto) atColumns(auto &&axes) { return *(axes.end() + kColumns); }

/// The entries before those of the rows.
auto batchOf(const auto &axes) { return llvm::ArrayRef(axes).drop_back(2); }

} // namespace attn

#endif // ATTN_DIALECT_AXES_H
