// An `If` that only the call decides. If sizes or a scalar argument do, it
// becomes an scf.if. If other data does, both sides run.

#ifndef ATTN_FRONTEND_ONNX_BRANCH_H
#define ATTN_FRONTEND_ONNX_BRANCH_H

#include "lib/Frontend/Onnx/Emitter.h"

namespace attn::import {

/// One side of an scf.if, while it is imported.
class Branch {
public:
  /// `isTaken` is a scalar of the prologue.
  Branch(Emitter &emit, Expr isTaken) : emit(emit), isTaken(isTaken) {}

  /// The tensor that `find` gives in front of the scf.if, as this side sees it.
  Tensor admit(llvm::function_ref<Tensor()> find);

private:
  Tensor admit(const Tensor &tensor);
  Size admit(const Size &size);

  Emitter &emit;
  Expr isTaken;
  /// The side has symbols of its own, so that what it requires of them says
  /// nothing about the rest of the model.
  std::map<Size, Size> sizes;
};

/// The results of the side that `condition` chooses. `import` is given a
/// `Branch` if the condition is known in the prologue, and only then may the
/// sides' shapes differ.
Tensors choose(Emitter &emit, const Tensor &condition,
               llvm::function_ref<Tensors(bool side, Branch *)> import);

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_BRANCH_H
