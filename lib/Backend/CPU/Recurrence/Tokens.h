// A few tokens of a recurrence in scratch memory, as f32: how they get there,
// and how their outputs leave. Both of the CPU's forms work on these.

#ifndef ATTN_BACKEND_CPU_RECURRENCE_TOKENS_H
#define ATTN_BACKEND_CPU_RECURRENCE_TOKENS_H

#include "lib/Backend/CPU/Matrices.h"
#include "lib/Backend/Shared/Chunks.h"

namespace attn::cpu {

class Tokens {
public:
  /// Rows of K are padded to a multiple of `keyBlock`, and those of V to one of
  /// `valueBlock`. What lies in the padding reaches no result.
  Tokens(Builder &b, ChunksOp op, const Simd &simd, int64_t slots,
         int64_t keyBlock, int64_t valueBlock);

protected:
  /// Fills a slot of the buffers with the token at a position.
  void read(Expr position, Expr slot) const;
  /// Applies the epilogue to a slot of `outputs`, and stores it.
  void write(Expr position, Expr slot) const;
  /// Starts the sum of the gates anew.
  void resetTotal() const;
  /// Puts the decay over the `count` tokens since then in the slot `total`.
  void finishTotal(Expr count) const;

  bool gatesRows() const { return operands.kind.gating == Gating::KeyChannel; }
  /// `sums` after a slot's decay, if that is one for a whole column of the
  /// state.
  Expr decayColumns(Expr sums, Term slot, Expr column) const;
  /// `added` plus part of a row of the state, after a slot's decay.
  Expr decayAndAdd(Expr state, Term slot, Expr row, Expr column,
                   Expr added) const;
  /// A token's update of the state, given V or what the delta rule leaves of
  /// it.
  Expr applyBeta(Expr residual, Term slot) const;

  Buffer scratch(llvm::ArrayRef<Term> shape) const;
  /// Visits the first column of each vector of a row.
  void forEachVector(Expr width, const Carried &carried,
                     llvm::function_ref<void(Expr)> body) const;
  /// Visits the vectors of the row that starts at `start`.
  void loadRow(const Strided &from, Expr start, const Carried &carried,
               llvm::function_ref<void(Expr column, Expr elements)> take) const;
  void storeRow(const Strided &to, Expr start,
                llvm::function_ref<Expr(Expr column)> give) const;

  Builder &b;
  Simd simd;
  int64_t lanes;
  ChunkOperands operands;
  Expr keyWidth, valueWidth;
  /// The same with their padding.
  Expr depth, columns;
  int64_t total;
  /// [slot, depth] and [slot, columns]. Without the delta rule, V has its beta.
  Buffer keys, values;
  /// [head, slot, depth] and [head, slot, columns].
  Buffer queries, outputs;
  /// [slot, channels], as factors. One number for a token fills a vector.
  Buffer decays;

private:
  void readScaled(const Strided &from, Expr row, const Buffer &to,
                  llvm::ArrayRef<Term> at, mlir::FloatAttr epsilon,
                  double scale) const;
  void readGate(Expr position, Expr slot) const;
  Expr loadScalar(const Strided &from, Expr row) const;
  std::optional<Expr> columnDecay(Term slot, Expr column) const;

  Expr gateWidth;
  Buffer betas;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_RECURRENCE_TOKENS_H
