// Level 1: what surrounds the attention in a layer. Spec.md has each op's
// semantics and numbered constraints.

#ifndef ATTN_LAYER_OPS_TD
#define ATTN_LAYER_OPS_TD

include "dialect/GraphOps.td"
include "mlir/Interfaces/DestinationStyleOpInterface.td"

def Attn_Positions : AnyTypeOf<[Index, RankedTensorOf<[I32, I64, Index]>]>;

// An op that is decomposed before anything is matched.
class Attn_ShorthandOp<string mnemonic, list<Trait> traits = []>
    : Attn_GraphOp<mnemonic, [Attn_Decomposes] # traits> {
  let extraClassDeclaration = "bool isShorthand() { return true; }";
}

def Attn_LinearOp : Attn_ShorthandOp<"linear"> {
  let summary = "projects the last dimension: x Wᵀ + bias";
  let description = [{
    The weight is `[out, in]`, as in PyTorch, or `[in, out]` with `transposed`.

    ```mlir
    !x = tensor<?x?x512xf32>
    !w = tensor<256x512xf32>
    !b = tensor<256xf32>
    !y = tensor<?x?x256xf32>
    func.func @project(%x: !x, %w: !w, %bias: !b) -> !y {
      %y = attn.linear %x, %w, %bias : (!x, !w, !b) -> !y
      return %y : !y
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, Attn_Tensor:$weight,
                       Optional<Attn_Tensor>:$bias, UnitAttr:$transposed);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $input `,` $weight (`,` $bias^)? (`transposed` $transposed^)? attr-dict
    `:` functional-type(operands, results)
  }];
}

def Attn_SplitHeadsOp : Attn_ShorthandOp<"split_heads",
    [AllElementTypesMatch<["input", "result"]>]> {
  let summary = "views [..., tokens, heads · d] as [..., heads, tokens, d]";
  let description = [{
    ```mlir
    func.func @split(%q: tensor<?x512xf32>) -> tensor<8x?x64xf32> {
      %heads = attn.split_heads %q into 8 : tensor<?x512xf32> -> tensor<8x?x64xf32>
      return %heads : tensor<8x?x64xf32>
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, I64Attr:$heads);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $input `into` $heads attr-dict `:` type($input) `->` type($result)
  }];
}

def Attn_ConcatHeadsOp : Attn_ShorthandOp<"concat_heads",
    [AllElementTypesMatch<["input", "result"]>]> {
  let summary = "views [..., heads, tokens, d] as [..., tokens, heads · d]";
  let description = [{
    ```mlir
    func.func @join(%heads: tensor<8x?x64xf32>) -> tensor<?x512xf32> {
      %joined = attn.concat_heads %heads : tensor<8x?x64xf32> -> tensor<?x512xf32>
      return %joined : tensor<?x512xf32>
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
}

def Attn_RopeOp : Attn_GraphOp<"rope", [AttrSizedOperandSegments,
    Attn_Decomposes, AllTypesMatch<["input", "result"]>]> {
  let summary = "rotates pairs of channels by an angle that grows with position";
  let description = [{
    The input is `[..., tokens, d]`. Pair i of the first `width` channels turns
    by position · base^(−2i / width), or by position · `frequencies[i]`. `at`
    is the position of the first token, or a tensor such as `[batch, tokens]`.

    ```mlir
    !heads = tensor<?x8x?x64xf32>
    func.func @rotate(%q: !heads, %past: index, %positions: tensor<?x?xi64>,
                      %f: tensor<32xf32>) -> (!heads, !heads) {
      %0 = attn.rope %q interleaved at(%past : index)
          {base = 5.0e5, width = 32} : !heads
      %1 = attn.rope %q half_split at(%positions : tensor<?x?xi64>)
          frequencies(%f : tensor<32xf32>) : !heads
      return %0, %1 : !heads, !heads
    }
    ```
  }];
  let arguments = (ins
    Attn_Tensor:$input,
    Optional<Attn_Positions>:$positions,
    Optional<Attn_Tensor>:$frequencies,
    Attn_Pairing:$pairing,
    OptionalAttr<F64Attr>:$base,
    OptionalAttr<I64Attr>:$width
  );
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $input $pairing (`at` `(` $positions^ `:` type($positions) `)`)?
    (`frequencies` `(` $frequencies^ `:` type($frequencies) `)`)?
    attr-dict `:` type($input)
  }];
  let extraClassDeclaration = [{
    bool isShorthand() { return true; }
    /// `width`, or else the whole of the last dimension.
    int64_t getRotatedWidth() {
      return getWidthAttr() ? getWidthAttr().getInt()
                            : getInput().getType().getShape().back();
    }
  }];
  let hasVerifier = 1;
}

def Attn_AppendOp : Attn_GraphOp<"append", [DestinationStyleOpInterface,
    Attn_Decomposes, AllTypesMatch<["cache", "result"]>,
    AllElementTypesMatch<["rows", "cache"]>]> {
  let summary = "writes new keys or values into a cache";
  let description = [{
    Gives the whole cache, `[..., capacity, d]`, with `rows` in place of its
    rows from `at` on. `at` is one position, or a tensor such as `[batch]`. If
    the cache is an argument and the result is returned, the caller may pass
    the same memory for both, and only the new rows are written. With
    `pages(%table : ...)`, the cache and the table are as for `attn.paged`.

    ```mlir
    !row = tensor<?x8x1x64xf16>
    !cache = tensor<?x8x?x64xf16>
    func.func @append(%new: !row, %cache: !cache, %past: index) -> !cache {
      %keys = attn.append %new to %cache at(%past : index) : !row, !cache
      return %keys : !cache
    }
    ```
  }];
  let arguments = (ins Attn_Cache:$rows, Attn_Cache:$cache,
                       Attn_Positions:$positions,
                       Optional<RankedTensorOf<[I32]>>:$table);
  let results = (outs Attn_Cache:$result);
  let assemblyFormat = [{
    $rows `to` $cache (`pages` `(` $table^ `:` type($table) `)`)?
    `at` `(` $positions `:` type($positions) `)` attr-dict
    `:` type($rows) `,` type($cache)
  }];
  let builders = [
    OpBuilder<(ins "::mlir::Value":$rows, "::mlir::Value":$cache,
                   "::mlir::Value":$positions), [{
      build($_builder, $_state, rows, cache, positions, ::mlir::Value());
    }]>
  ];
  let extraClassDeclaration = [{
    ::mlir::MutableOperandRange getDpsInitsMutable() {
      return getCacheMutable();
    }
  }];
}

#endif // ATTN_LAYER_OPS_TD
