// Recognises a causal exponential decay in the regions of an attention that has
// no softmax. It reads the algebra, so it does not matter how D was spelled.
//
// The score must be a product of Q·K, of factors that ignore the key, and of
// powers whose exponents are linear in the key. Then a score is its value on
// the diagonal times γ^age, which is all that the linear-time forms need.

#ifndef ATTN_FUSION_RETENTION_FINDDECAY_H
#define ATTN_FUSION_RETENTION_FINDDECAY_H

#include "dialect/Expr.h"
#include "lib/Analysis/RegionValues.h"
#include "lib/Sizes/Size.h"
#include "llvm/Support/Error.h"

namespace attn {

class CausalDecay {
public:
  /// Adds scalar code to the score region, which is dead if this fails.
  static llvm::Expected<CausalDecay> find(AttentionOp op);

  /// Query i sees the keys up to i + offset.
  Expr emitOffset(Builder &b) const;
  bool hasOffset() const { return offset != 0; }

  /// What the region multiplies a score by on the diagonal, if that is the same
  /// for every row.
  std::optional<double> getDiagonal() const { return diagonal; }

  /// Whether γ is known to be the element of `gamma`, a scalar or a tensor, at
  /// the batch coordinates.
  bool hasBase(mlir::Value gamma) const;
  /// Whether the decay is one power, and not a product of several.
  bool isOnePower() const { return powers == 1; }

  /// Turns the score region into the `decay` region of attn.linear_attention.
  void moveInto(mlir::Region &decay);

private:
  friend class DecayFinder;

  AttentionOp op;
  Size offset;
  /// What each symbol stands for. Those of the offset are sizes of tensors.
  llvm::SmallVector<mlir::Value> symbols;
  std::optional<double> diagonal;
  unsigned powers = 0;
  /// Values of the score region: γ if it appears there, and γ^age with the key
  /// standing for the age.
  mlir::Value base, factor;
};

} // namespace attn

#endif // ATTN_FUSION_RETENTION_FINDDECAY_H
