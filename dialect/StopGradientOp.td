#ifndef ATTN_STOP_GRADIENT_OP_TD
#define ATTN_STOP_GRADIENT_OP_TD

include "dialect/GraphOps.td"

def Attn_StopGradientOp : Attn_GraphOp<"stop_gradient", [Attn_Decomposes,
    AllTypesMatch<["input", "result"]>]> {
  let summary = "gives its input, which gradients take for a constant";
  let description = [{
    ```mlir
    func.func @detach(%x: tensor<?x64xf32>) -> tensor<?x64xf32> {
      %fixed = attn.stop_gradient %x : tensor<?x64xf32>
      return %fixed : tensor<?x64xf32>
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

#endif // ATTN_STOP_GRADIENT_OP_TD
