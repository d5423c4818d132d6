// Level 1: retention as its paper writes it. Spec.md has each op's semantics
// and numbered constraints.

#ifndef ATTN_RETENTION_OPS_TD
#define ATTN_RETENTION_OPS_TD

include "dialect/PointwiseOps.td"

// In 16 bits, the γ of most heads would round to 1.
def Attn_Gamma : AnyTypeOf<[F32, F64, RankedTensorOf<[F32, F64]>]>;

def Attn_DecayOp : Attn_PointwiseOp<"decay", [Attn_Decaying]> {
  let summary = "multiplies each score by γ to the power of its key's age";
  let description = [{
    The score of a key that lies after its query becomes 0. `gamma` is a scalar,
    or broadcasts to the batch dimensions, so `[heads]` gives each head its own.

    ```mlir
    !scores = tensor<8x?x?xf32>
    func.func @decay(%dots: !scores, %gamma: tensor<8xf64>) -> !scores {
      %0 = attn.decay %dots by %gamma causal top_left : !scores, tensor<8xf64>
      return %0 : !scores
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, Attn_Gamma:$gamma,
                       Attn_Alignment:$alignment);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $input `by` $gamma `causal` $alignment attr-dict
    `:` type($input) `,` type($gamma)
  }];
  let extraClassDeclaration = [{
    bool needsCoordinates() { return true; }
    bool hidesElements() { return true; }
    int64_t getSkippedDimensions(unsigned operand) { return operand ? 2 : 0; }
  }];
}

def Attn_ReadStateOp : Attn_GraphOp<"read_state", [Attn_Decaying,
    Attn_Decomposes]> {
  let summary = "what the tokens before this piece add to retention's output";
  let description = [{
    Row i of the result is γ^(i + 1) · `query`[i] · `state`.

    ```mlir
    !rows = tensor<8x?x64xf32>
    !state = tensor<8x64x64xf32>
    func.func @read(%q: !rows, %state: !state, %gamma: f64) -> !rows {
      %earlier = attn.read_state %q, %state by %gamma : (!rows, !state, f64) -> !rows
      return %earlier : !rows
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$query, Attn_Tensor:$state,
                       Attn_Gamma:$gamma);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $query `,` $state `by` $gamma attr-dict
    `:` functional-type(operands, results)
  }];
}

def Attn_UpdateStateOp : Attn_GraphOp<"update_state", [Attn_Decaying,
    Attn_Decomposes]> {
  let summary = "retention's state after this piece of a sequence";
  let description = [{
    Applies S ← γ · S + `key`[j]ᵀ · `value`[j] for each token in turn, starting
    from `state`, or from zeros.

    ```mlir
    !rows = tensor<8x?x64xf32>
    !state = tensor<8x64x64xf32>
    func.func @update(%k: !rows, %v: !rows, %state: !state, %gamma: f64) -> !state {
      %next = attn.update_state %k, %v by %gamma from %state
          : (!rows, !rows, f64, !state) -> !state
      return %next : !state
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$key, Attn_Tensor:$value, Attn_Gamma:$gamma,
                       Optional<Attn_Tensor>:$state);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $key `,` $value `by` $gamma (`from` $state^)? attr-dict
    `:` functional-type(operands, results)
  }];
}

def Attn_GroupNormOp : Attn_GraphOp<"group_norm", [AttrSizedOperandSegments,
    Attn_Decomposes, AllTypesMatch<["input", "result"]>]> {
  let summary = "normalises each group of elements to mean 0 and variance 1";
  let description = [{
    A group spans `axes`. The first of those holds the channels, and is cut into
    `groups` equal parts. With `rms` no mean is subtracted. `weight` and `bias`
    broadcast to the input.

    ```mlir
    !x = tensor<?x?x512xf32>
    !channels = tensor<512xf32>
    func.func @norms(%x: !x, %w: !channels, %b: !channels) -> (!x, !x) {
      %0 = attn.group_norm %x axes [2] groups 8
          weight(%w : !channels) bias(%b : !channels) : !x
      %1 = attn.group_norm rms %x axes [2] {epsilon = 1.0e-6} : !x
      return %0, %1 : !x, !x
    }
    ```
  }];
  let arguments = (ins
    Attn_Tensor:$input, Optional<Attn_Tensor>:$weight,
    Optional<Attn_Tensor>:$bias, DenseI64ArrayAttr:$axes,
    DefaultValuedAttr<I64Attr, "1">:$groups,
    DefaultValuedAttr<F64Attr, "1.0e-5">:$epsilon, UnitAttr:$rms
  );
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    (`rms` $rms^)? $input `axes` $axes (`groups` $groups^)?
    (`weight` `(` $weight^ `:` type($weight) `)`)?
    (`bias` `(` $bias^ `:` type($bias) `)`)? attr-dict `:` type($input)
  }];
  let hasVerifier = 1;
}

#endif // ATTN_RETENTION_OPS_TD
