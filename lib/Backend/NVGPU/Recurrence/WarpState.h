// A warp's columns of a recurrence's state, and its work on one chunk.
//
// The warp keeps its part of Sᵀ in f32 registers from the first chunk to the
// last. That is the left side of every product, so its results are transposed
// too: a row is a column of V, and a column is a token. Tensor cores do the
// work that is proportional to the state,
//
//   Sᵀ Kᵀ,   Sᵀ Qᵀ,   and   Sᵀ ← decay · Sᵀ + Uᵀ K,
//
// and the tokens of a chunk then meet each other in order, by Horner's rule:
//
//   for each j, and each i ≥ j:   xᵢ ← aⱼ · xᵢ + (row i · key j) · uⱼ
//
// For K this is the delta rule's substitution. It needs no exponential of a
// difference, and a token never touches an earlier one.

#ifndef ATTN_BACKEND_NVGPU_RECURRENCE_WARPSTATE_H
#define ATTN_BACKEND_NVGPU_RECURRENCE_WARPSTATE_H

#include "lib/Backend/NVGPU/Recurrence/ChunkMemory.h"
#include "lib/Emit/Strided.h"

namespace attn::nvgpu {

class WarpState {
public:
  WarpState(const ChunkMemory &memory, Expr thread);

  /// False for a warp that only helps to fill shared memory.
  Expr hasColumns() const;
  void load(const Strided &matrix);
  void store(const Strided &matrices, llvm::ArrayRef<Expr> which = {});

  /// Calls `body` for each element that the thread holds of the chunk's V.
  void
  forEachValue(Fragment &values,
               llvm::function_ref<void(Expr &element, Expr token, Expr column)>
                   body) const;
  Fragment createValues() const;

  /// Gives what multiplies each key as it is staged. `values` become the
  /// residuals.
  Fragment findUpdates(Fragment &values);
  /// Leaves Sᵀq, for the staged queries, in shared memory.
  void writeOutputs(Fragment &updates);
  void advance(Fragment updates);

  Carried carried() { return state.carried(); }

private:
  Expr tokenOf(int column) const;
  Expr columnOf(int row) const;
  /// The decays of a token or of the chunk, for each of the thread's rows.
  std::optional<Exprs> decaysAt(const Floats &decays, int token) const;
  Fragment read(const Factor &factor);
  Exprs broadcast(Fragment &matrix, int token) const;
  void decayFrom(Fragment &sums, int token) const;
  void addFrom(Fragment &sums, int first, const Factor &factor, int token,
               llvm::ArrayRef<Expr> update) const;
  void forEachElement(const Strided &matrices, llvm::ArrayRef<Expr> which,
                      llvm::function_ref<void(Expr &, Expr pointer)> body);

  const ChunkMemory &memory;
  Builder &b;
  Expr lane, firstColumn;
  Position<Expr> origin;
  Fragment state;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_RECURRENCE_WARPSTATE_H
