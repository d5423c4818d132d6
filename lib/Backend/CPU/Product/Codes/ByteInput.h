// A block of the input's rows as signed bytes, for integer dot products.

#ifndef ATTN_BACKEND_CPU_PRODUCT_CODES_BYTEINPUT_H
#define ATTN_BACKEND_CPU_PRODUCT_CODES_BYTEINPUT_H

#include "lib/Backend/CPU/Product/Codes/Layout.h"
#include "lib/Backend/CPU/Simd.h"
#include "lib/Backend/CPU/Vectors.h"

namespace attn::cpu {

/// Where the weights have totals, the input is exactly `byte + offset`, with
/// one offset for a row. Else it is about `byte · scale`, with one scale for
/// each of the weights' blocks.
class ByteInput {
public:
  ByteInput(const CodeLayout &layout, const Simd &simd, Expr rows);

  /// `source` has floats from `start` on, with zeros up to a whole block.
  void setRow(Expr row, const Buffer &source, Expr start) const;

  bool isExact() const { return layout.totals.count != 0; }
  /// `perWord` numbers as an i32. Its parts line up with those of a word of
  /// codes, first with the lowest code of each, and in the next word with the
  /// next.
  Expr loadWord(Expr row, Expr word) const { return load(row, word); }
  /// An i32 offset, or an f32 scale.
  Expr loadFactor(Expr row, Expr block) const;
  /// Minus the sum of a block's bytes, times the weights' zero point if they
  /// have only one.
  Expr loadCorrection(Expr row, Expr block) const {
    return load(row, block * 2 + (words + 1));
  }

  /// 4, or 2 where sums of two products of bytes would saturate in 16 bits.
  int64_t perWord;

private:
  Expr load(Expr row, Expr word) const { return rows.load({row, word}); }

  CodeLayout layout;
  int64_t words;
  /// [row][the words, and then two for each block]
  Buffer rows;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_CODES_BYTEINPUT_H
