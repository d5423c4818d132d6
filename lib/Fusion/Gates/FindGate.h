// Recognises a decay that changes from token to token. It reads the algebra, so
// it does not matter how D was spelled.
//
// A weight must be 0 for a later key. For the others it must be a product of
// factors that each depend on one token, and of exp(Gᵢ − Gⱼ), where G is a
// running sum. The gate is then the summand itself, which has none of the
// rounding of a long sum.

#ifndef ATTN_FUSION_GATES_FINDGATE_H
#define ATTN_FUSION_GATES_FINDGATE_H

#include "lib/Fusion/Gates/Triangle.h"
#include "llvm/Support/Error.h"

namespace attn {

/// A product of a number and of values of the code.
struct Monomial {
  struct Factor {
    mlir::Value value;
    bool divides = false;
  };

  double number = 1;
  llvm::SmallVector<Factor> factors;
};

/// In f32. A lone factor keeps its type.
Expr multiplyOut(Builder &b, const Monomial &product);

struct GatedWeight {
  /// The error says what is in the way, as the subject of a Reason.
  static llvm::Expected<GatedWeight> find(Builder &outer, WeightCode &code,
                                          FunctionSizes &sizes);

  /// The logarithm of the decay at the token `code.query`.
  Expr gate;
  /// The rest of the weight. No factor depends on both tokens.
  Monomial rest;
  /// Unless all of these hold, as in padding, the weight is 0.
  llvm::SmallVector<Assumption> masks;
};

} // namespace attn

#endif // ATTN_FUSION_GATES_FINDGATE_H
