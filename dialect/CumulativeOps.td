// Level 1: running sums and products. Spec.md has their semantics.

#ifndef ATTN_CUMULATIVE_OPS_TD
#define ATTN_CUMULATIVE_OPS_TD

include "dialect/GraphOps.td"

class Attn_CumulativeOp<string mnemonic> : Attn_GraphOp<mnemonic, [
    Attn_Decomposes, AllTypesMatch<["input", "result"]>]> {
  let arguments = (ins
    RankedTensorOf<[F16, BF16, F32, F64, I8, I16, I32, I64]>:$input,
    I64Attr:$axis, UnitAttr:$exclusive, UnitAttr:$reverse
  );
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = [{
    $input `along` $axis (`exclusive` $exclusive^)? (`reverse` $reverse^)?
    attr-dict `:` type($input)
  }];
}

def Attn_CumSumOp : Attn_CumulativeOp<"cumsum"> {
  let summary = "the running sum along one dimension";
  let description = [{
    Each element is the sum of those up to it. With `exclusive` its own is left
    out, and with `reverse` the sum starts at the other end.

    ```mlir
    func.func @sums(%gates: tensor<?x?xf32>) -> tensor<?x?xf32> {
      %sums = attn.cumsum %gates along 1 : tensor<?x?xf32>
      return %sums : tensor<?x?xf32>
    }
    ```
  }];
}

def Attn_CumProdOp : Attn_CumulativeOp<"cumprod"> {
  let summary = "the running product along one dimension";
  let description = [{
    ```mlir
    func.func @products(%gates: tensor<?x?xf32>) -> tensor<?x?xf32> {
      %products = attn.cumprod %gates along 1 exclusive : tensor<?x?xf32>
      return %products : tensor<?x?xf32>
    }
    ```
  }];
}

#endif // ATTN_CUMULATIVE_OPS_TD
