// Level 1: dropout. Spec.md has its generator and its numbered constraints.

#ifndef ATTN_DROPOUT_OP_TD
#define ATTN_DROPOUT_OP_TD

include "dialect/PointwiseOps.td"

def Attn_DropoutOp : Attn_PointwiseOp<"dropout"> {
  let summary = "zeroes elements at random, and scales up the others";
  let description = [{
    The pattern follows from the seed and each element's place, so no mask is
    stored and the backward pass sees the same one.

    ```mlir
    !weights = tensor<?x?xf32>
    func.func @drop(%weights: !weights, %seed: i64, %rate: f32) -> !weights {
      %0 = attn.dropout %weights rate 0.1 seed %seed : !weights
      %1 = attn.dropout %0 rate %rate seed %seed : !weights, f32
      return %1 : !weights
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, I64:$seed, Optional<AnyFloat>:$rate,
                       OptionalAttr<F64Attr>:$constant);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $input `rate` custom<Factor>($rate, $constant) `seed` $seed attr-dict
    `:` type($input) (`,` type($rate)^)?
  }];
  let extraClassDeclaration = [{
    bool needsCoordinates() { return true; }
  }];
  let hasVerifier = 1;
}

#endif // ATTN_DROPOUT_OP_TD
