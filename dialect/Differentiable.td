#ifndef ATTN_DIFFERENTIABLE_TD
#define ATTN_DIFFERENTIABLE_TD

include "mlir/IR/OpBase.td"

def Attn_Differentiable : OpInterface<"Differentiable"> {
  let cppNamespace = "::attn";
  let description = [{
    An op with a rule of its own for reverse mode. A Pointwise or Decomposable
    op needs none, since its spelling can be differentiated. lib/Gradient has
    the models, for upstream's ops too.
  }];
  let methods = [
    InterfaceMethod<"Given the cotangents of the results, adds to those of the values that the op reads.",
      "::llvm::LogicalResult", "differentiate", (ins "::attn::Adjoints &":$adjoints)>
  ];
}

#endif // ATTN_DIFFERENTIABLE_TD
