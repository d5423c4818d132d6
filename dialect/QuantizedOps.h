// Quantising and dequantising, as shorthands for arithmetic.

#ifndef ATTN_DIALECT_QUANTIZEDOPS_H
#define ATTN_DIALECT_QUANTIZEDOPS_H

#include "dialect/AttnDialect.h"

#define GET_OP_CLASSES
#include "dialect/QuantizedOps.h.inc"

namespace attn {

/// A format is written as a bare word.
mlir::ParseResult parseFormatName(mlir::OpAsmParser &parser,
                                  mlir::StringAttr &name);
void printFormatName(mlir::OpAsmPrinter &printer, mlir::Operation *,
                     mlir::StringAttr name);

} // namespace attn

#endif // ATTN_DIALECT_QUANTIZEDOPS_H
