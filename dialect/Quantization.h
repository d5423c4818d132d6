// What the shape rules of attn.quantize and attn.dequantize share with their
// decompositions. Private to the dialect.

#ifndef ATTN_DIALECT_QUANTIZATION_H
#define ATTN_DIALECT_QUANTIZATION_H

#include "dialect/NumberFormat.h"
#include "dialect/Shapes.h"

namespace attn {

/// How numbers lie along the last dimension: in units of whole bytes.
struct StoredFormat {
  /// Null if there is none of that name.
  static const StoredFormat *find(llvm::StringRef name);

  /// llama.cpp's units begin with their scale, an f16.
  bool holdsScales() const { return count > numbers.perWord(); }
  int64_t getScaleBytes() const { return holdsScales() ? 2 : 0; }
  int64_t getBytes() const {
    return getScaleBytes() + count / numbers.perWord();
  }

  llvm::StringLiteral name;
  NumberFormat numbers;
  /// The numbers in a unit.
  int64_t count;
};

/// In a block, stands for all of a dimension.
constexpr int64_t kWholeDimension = 0;

using OptionalBlock = std::optional<llvm::ArrayRef<int64_t>>;

/// `block`, with a 1 for each dimension that it leaves out.
llvm::SmallVector<int64_t> padBlock(llvm::ArrayRef<int64_t> block,
                                    int64_t rank);

/// Along each dimension of `table`, how many of the elements of `shape` share
/// one of its own.
llvm::SmallVector<int64_t> findBlock(mlir::Value table,
                                     llvm::ArrayRef<int64_t> shape,
                                     OptionalBlock block);

} // namespace attn

#endif // ATTN_DIALECT_QUANTIZATION_H
