#ifndef ATTN_DIALECT_SCOREREGIONS_H
#define ATTN_DIALECT_SCOREREGIONS_H

#include "dialect/AttnDialect.h"

namespace attn {

/// What a scalar region sees of a capture: a table, if it has a shape.
mlir::Type typeInRegion(mlir::Value capture);

/// `region` is a scalar region of an op with ScoreRegions.
ScalarRegion describeRegion(mlir::Region &region);

/// Gives an empty scalar region of an op with ScoreRegions a body that yields
/// its first argument. The builder is left before that yield.
void addIdentityBody(mlir::OpBuilder &b, mlir::Region &region);

/// Erases the captures that none of `regions` uses, and says if there was one.
bool eraseUnusedCaptures(mlir::MutableOperandRange captures,
                         llvm::SmallVector<mlir::Region *> regions);

} // namespace attn

#endif // ATTN_DIALECT_SCOREREGIONS_H
