// A few bits of a register. Integer code that only picks such bits out of
// stored bytes need not run: they become a float in two instructions, where the
// chip's own conversion has an eighth of the rate.

#ifndef ATTN_BACKEND_NVGPU_LOADS_BITFIELD_H
#define ATTN_BACKEND_NVGPU_LOADS_BITFIELD_H

#include "dialect/Expr.h"

namespace attn::nvgpu {

/// A whole number as the difference of two f32s.
struct BiasedNumber {
  Expr get() const { return sum - bias; }
  /// Its product with an f32 that has the precision of a 16-bit type.
  Expr times(Expr factor) const;

  Expr sum, bias;
  /// The bias has so few bits that its product with such a factor is exact.
  bool hasShortBias;
};

/// The number `(field << up) + addend`, modulo the range of its type.
struct BitField {
  /// What an op gives for this as its first operand, and `number` as its second
  /// if it has one.
  std::optional<BitField> apply(mlir::Operation &op,
                                std::optional<int64_t> number) const;
  /// The same bits, if they mean the same number in an integer of that kind.
  std::optional<BitField> as(int width, bool isSigned) const;

  /// Nothing unless the field is a part of one byte.
  std::optional<BiasedNumber> toFloats() const;
  /// The field alone, as an integer or a float of its width.
  Expr toElement(mlir::Type type) const;
  /// A float of one byte as an f16. It is converted together with its
  /// neighbour.
  Expr widenFloat8(mlir::Type type) const;

  /// i32
  Expr word;
  int shift, bits;
  bool isSigned = false;
  int up = 0;
  int64_t addend = 0;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_LOADS_BITFIELD_H
