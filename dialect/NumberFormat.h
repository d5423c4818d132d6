// The arithmetic of quantised numbers, one element at a time.

#ifndef ATTN_DIALECT_NUMBERFORMAT_H
#define ATTN_DIALECT_NUMBERFORMAT_H

#include "dialect/Expr.h"

namespace attn {

/// Whether `type`, or its element, is one of the two floats of one byte.
bool isFloat8(mlir::Type type);

/// The same bits as elements of another type.
Expr reinterpret(Expr x, mlir::Type element);

/// An integer without its sign extended.
Expr extendUnsigned(Expr x, mlir::Type element);

struct NumberFormat {
  static constexpr NumberFormat ofSigned(int bits) {
    return {bits, -double(1 << (bits - 1)), double((1 << (bits - 1)) - 1)};
  }
  static constexpr NumberFormat ofUnsigned(int bits) {
    return {bits, 0, double((1 << bits) - 1)};
  }
  static constexpr NumberFormat ofE4M3() { return {8, -448, 448, 3}; }
  static constexpr NumberFormat ofE5M2() { return {8, -57344, 57344, 2}; }

  bool isFloat() const { return fractionBits > 0; }
  mlir::FloatType getFloatType(mlir::MLIRContext *context) const;
  /// How many numbers share a stored word. The first has the lowest bits.
  int64_t perWord() const { return std::max(8 / bits, 1); }

  /// The number at `place` within `word`, as an i32 or an f32.
  Expr decode(Expr word, Expr place) const;
  /// The number nearest to the float `x + zero`, as an i32 or a float of one
  /// byte. An integer is rounded before `zero` is added, and always saturates.
  Expr round(Expr x, Expr zero, bool saturates = true) const;

  int bits;
  double lowest, highest;
  int fractionBits = 0;
};

/// `(number − zero) · scale`, in f32 or f64 and then rounded to `element`.
/// Integers are subtracted exactly.
Expr restore(Expr number, Expr scale, Expr zero, mlir::Type element);

} // namespace attn

#endif // ATTN_DIALECT_NUMBERFORMAT_H
