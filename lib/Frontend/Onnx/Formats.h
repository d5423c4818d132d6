// The formats that quantised numbers are stored in.

#ifndef ATTN_FRONTEND_ONNX_FORMATS_H
#define ATTN_FRONTEND_ONNX_FORMATS_H

#include "dialect/NumberFormat.h"

namespace attn::import {

/// ONNX's numbers for them. The oldest protobuf classes that we build with lack
/// most.
enum class DataType : uint8_t {
  UInt8 = 2,
  Int8 = 3,
  UInt16 = 4,
  Int16 = 5,
  Float8E4M3 = 17,
  Float8E5M2 = 19,
  UInt4 = 21,
  Int4 = 22,
  UInt2 = 25,
  Int2 = 26,
};

struct Format : NumberFormat {
  /// Null if `dataType` is no format of quantised numbers.
  static const Format *find(int64_t dataType);
  static const Format &get(DataType type);

  /// Whether every operator takes it, and not only those that dequantise or
  /// copy.
  bool isOrdinary() const;
  mlir::Type wordType(mlir::Builder &b) const;
  /// The same as callers see it, which is a float if the numbers are.
  mlir::Type declaredType(mlir::Builder &b) const;
  /// A type of signed integers or of floats that holds each number exactly.
  mlir::Type heldType(mlir::Builder &b) const;

  /// NumberFormat's, as numbers of the held type.
  Expr decodeHeld(Expr word, Expr place) const;
  Expr roundHeld(Expr x, Expr zero, bool saturates = true) const;

  DataType type;
  llvm::StringLiteral name;
};

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_FORMATS_H
