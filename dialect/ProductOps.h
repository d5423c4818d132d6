// Matrix products outside an attention.

#ifndef ATTN_DIALECT_PRODUCTOPS_H
#define ATTN_DIALECT_PRODUCTOPS_H

#include "dialect/AttnDialect.h"
#include "dialect/Expr.h"

#define GET_OP_CLASSES
#include "dialect/ProductOps.h.inc"

namespace attn {

/// Marks on an attn.matmul, which become attn.product's attributes of those
/// names.
constexpr llvm::StringLiteral kMayRoundInputAttr = "attn.may_round_input",
                              kInputIsBytesAttr = "attn.input_is_bytes";

/// Packed weights that stand for `(code − zero) · scale`, where a block of
/// neighbours along the sum shares the last two.
struct Codes {
  /// None if the attribute is null or malformed.
  static std::optional<Codes> read(mlir::DictionaryAttr attribute);
  mlir::DictionaryAttr write(mlir::MLIRContext *context) const;
  bool operator==(const Codes &) const = default;

  /// Of a code and of a zero point, which are unsigned: 2, 4 or 8.
  int64_t bits;
  /// A block is a multiple of 16 codes.
  int64_t block, blocks;
  /// Null if there are no scales.
  mlir::FloatType scale;
  /// The zero point, if all blocks have the same.
  std::optional<int64_t> zero;
};

} // namespace attn

#endif // ATTN_DIALECT_PRODUCTOPS_H
