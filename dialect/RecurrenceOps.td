// Level 1: gated linear attention, and the short convolution in front of it.
// Spec.md has each op's semantics and numbered constraints.

#ifndef ATTN_RECURRENCE_OPS_TD
#define ATTN_RECURRENCE_OPS_TD

include "dialect/GraphOps.td"

// Where each of several packed sequences begins, and then where the last ends.
def Attn_Boundaries : 1DTensorOf<[I32, I64]>;

def Attn_RecurrenceOp : Attn_GraphOp<"recurrence", [AttrSizedOperandSegments,
    Attn_Decomposes]> {
  let summary = "attention through a state that decays and is updated";
  let description = [{
    Each matrix of `value` has a state S of `[dk, dv]`, at first `state` or
    zeros. For each token in turn:

        S ← diag(exp(gate)) · S
        u = beta · v, or with `delta`, beta · (v − Sᵀk)
        S ← S + k uᵀ
        result = scale · Sᵀq

    Several states may share a head of Q and K. With `grouped`, several heads of
    Q share a state. `sequences` packs several sequences along the tokens, with a
    state for each.

    ```mlir
    !keys = tensor<?x16x?x128xbf16>
    !values = tensor<?x32x?x128xbf16>
    !gate = tensor<?x32x?x1xf32>
    !beta = tensor<?x32x?xf32>
    !state = tensor<?x32x128x128xf32>
    func.func @delta_net(%q: !keys, %k: !keys, %v: !values, %g: !gate, %b: !beta,
                         %state: !state) -> (!values, !state) {
      %out, %next = attn.recurrence delta %q, %k, %v gate %g beta %b from %state
          {scale = 0.0884}
          : (!keys, !keys, !values, !gate, !beta, !state) -> (!values, !state)
      return %out, %next : !values, !state
    }
    ```
  }];
  let arguments = (ins
    Attn_Tensor:$query, Attn_Tensor:$key, Attn_Tensor:$value,
    Optional<Attn_Tensor>:$gate, Optional<Attn_Tensor>:$beta,
    Optional<Attn_Tensor>:$state, Optional<Attn_Boundaries>:$sequences,
    DefaultValuedAttr<F64Attr, "1.0">:$scale,
    UnitAttr:$delta, UnitAttr:$grouped
  );
  let results = (outs Attn_Tensor:$result, Attn_Tensor:$final_state);
  let assemblyFormat = [{
    (`delta` $delta^)? $query `,` $key `,` $value (`grouped` $grouped^)?
    (`gate` $gate^)? (`beta` $beta^)? (`from` $state^)?
    (`sequences` $sequences^)? attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

defvar Attn_ConvolutionSizes = [{
  int64_t getTaps() { return Extent(getWeight(), 1).staticSize(); }
  int64_t getHistory() { return (getTaps() - 1) * getDilationAttr().getInt(); }
  Extent getTokens() { return {getInput(), getChannelsLast() ? -2 : -1}; }
  Extent getChannels() { return {getInput(), getChannelsLast() ? -1 : -2}; }
}];

def Attn_CausalConvOp : Attn_GraphOp<"causal_conv", [AttrSizedOperandSegments,
    Attn_Decomposes]> {
  let summary = "convolves each channel with its own few taps, looking back";
  let description = [{
    The input is `[..., channels, tokens]`, or `[..., tokens, channels]` with
    `channels_last`. `weight` is `[channels, taps]`, and its last tap meets the
    present token. The state holds the (taps − 1) · `dilation` tokens before the
    first, as `[..., channels, history]`, and is zeros if absent.

    ```mlir
    !x = tensor<?x?x512xf32>
    !w = tensor<512x4xf32>
    !state = tensor<?x512x3xf32>
    func.func @convolve(%x: !x, %w: !w, %state: !state) -> (!x, !state) {
      %y, %next = attn.causal_conv channels_last %x, %w from %state
          : (!x, !w, !state) -> (!x, !state)
      return %y, %next : !x, !state
    }
    ```
  }];
  let arguments = (ins
    Attn_Tensor:$input, Attn_Tensor:$weight, Optional<Attn_Tensor>:$bias,
    Optional<Attn_Tensor>:$state, Optional<Attn_Boundaries>:$sequences,
    DefaultValuedAttr<I64Attr, "1">:$dilation, UnitAttr:$channels_last
  );
  let results = (outs Attn_Tensor:$result, Attn_Tensor:$final_state);
  let assemblyFormat = [{
    (`channels_last` $channels_last^)? $input `,` $weight (`,` $bias^)?
    (`from` $state^)? (`sequences` $sequences^)? attr-dict
    `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = Attn_ConvolutionSizes;
}

#endif // ATTN_RECURRENCE_OPS_TD
