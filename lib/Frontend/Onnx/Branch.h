// An `If` that only the call decides. The graph has no control flow, so both
// branches are in it. If sizes or a scalar argument decide, the one that is not
// taken sees all dynamic sizes as 0, and so has next to nothing to do.

#ifndef ATTN_FRONTEND_ONNX_BRANCH_H
#define ATTN_FRONTEND_ONNX_BRANCH_H

#include "lib/Frontend/Onnx/Emitter.h"
#include "llvm/Support/SaveAndRestore.h"

namespace attn::import {

/// Exists while a branch is imported. Its checks fail only if it is taken.
class Branch {
public:
  /// `isTaken` is a scalar of the prologue.
  Branch(Emitter &emit, Expr isTaken);

  /// A tensor from outside, as the branch sees it.
  Tensor admit(const Tensor &tensor);

private:
  Size admit(const Size &size);

  Emitter &emit;
  Expr isTaken;
  llvm::SaveAndRestore<std::optional<Expr>> excuse;
  /// The branch has symbols of its own, so that what it requires of them says
  /// nothing about the rest of the model.
  std::map<Size, Size> sizes;
};

/// One of two results. Their shapes may differ if `condition` is known.
Tensor choose(Emitter &emit, const Tensor &condition, const Tensor &ifTrue,
              const Tensor &ifFalse);

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_BRANCH_H
