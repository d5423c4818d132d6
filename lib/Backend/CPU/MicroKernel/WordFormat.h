// What the two factors of a product hold in each 32-bit word.

#ifndef ATTN_BACKEND_CPU_MICROKERNEL_WORDFORMAT_H
#define ATTN_BACKEND_CPU_MICROKERNEL_WORDFORMAT_H

#include "lib/Backend/CPU/Vectors.h"

namespace attn::cpu {

/// One f32, or two 16-bit floats that are neighbours along the sum. Either way
/// a word is typed f32.
class WordFormat {
public:
  explicit WordFormat(mlir::Type element) : element(element) {}

  mlir::Type elementType() const { return element; }
  int64_t elements() const { return 32 / element.getIntOrFloatBitWidth(); }

  /// Words from `elements()` vectors of f32.
  Expr pack(llvm::ArrayRef<Expr> vectors) const;
  /// One element of each word, as f32.
  Expr unpack(Expr words, int64_t position) const;
  /// One register of words from a buffer of words or of elements.
  Expr load(const Buffer &buffer, llvm::ArrayRef<Term> indices,
            int64_t lanes) const;

  /// The elements without their signs, as integers, so that NaN is greatest.
  Expr magnitudes(Expr words) const;
  /// One i1 for each of such magnitudes.
  Expr isFinite(Expr magnitudes) const;
  /// `words` with zeros for the elements that `flags` marks.
  Expr drop(Expr words, Expr flags) const;
  /// `values` with zeros where `weights` has, since 0 times NaN is not 0.
  Expr dropUnweighted(Expr values, Expr weights) const;

private:
  Expr asIntegers(Expr words) const;

  mlir::Type element;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_MICROKERNEL_WORDFORMAT_H
