// A few bits of a register. Integer code that only picks such bits out of
// stored bytes need not run: they become a float in two instructions, where the
// chip's own conversion has an eighth of the rate.

#ifndef ATTN_BACKEND_NVGPU_LOADS_BITFIELD_H
#define ATTN_BACKEND_NVGPU_LOADS_BITFIELD_H

#include "dialect/Expr.h"

namespace attn::nvgpu {

/// The number `(field << up) + addend`, modulo the range of its type.
struct BitField {
  /// What an op gives for this as its first operand, and `number` as its second
  /// if it has one.
  std::optional<BitField> apply(mlir::Operation &op,
                                std::optional<int64_t> number) const;
  /// The same bits, if they mean the same number in an integer of that kind.
  std::optional<BitField> as(int width, bool isSigned) const;

  /// Nothing if it is not exact or not cheap.
  std::optional<Expr> toF32() const;
  /// The field alone, as an integer or a float of its width.
  Expr toElement(mlir::Type type) const;
  /// The same for a float of one byte, by Hopper's conversion of pairs.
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
