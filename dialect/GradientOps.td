// The backward pass of an attention, at levels 2 and 3. Internal: these ops may
// change in any release.

#ifndef ATTN_GRADIENT_OPS_TD
#define ATTN_GRADIENT_OPS_TD

include "dialect/FusedOps.td"
include "dialect/TiledOps.td"

def Attn_Floats : AnyTypeOf<[RankedTensorOf<[F32]>, MemRefOf<[F32]>]>;

class Attn_BackwardOp<string mnemonic, list<Trait> traits>
    : Attn_Op<mnemonic, traits # [AttrSizedOperandSegments,
                                  DeclareOpInterfaceMethods<Attn_ScoreRegions>]> {
  string operandsFormat = [{
    `ins` `(` $query `,` $key `,` $value `,` $output_gradient
        `:` type($query) `,` type($key) `,` type($value) `,`
            type($output_gradient) `)`
    (`statistics` `(` $statistics^ `:` type($statistics) `)`)?
    (`captures` `(` $captures^ `:` type($captures) `)`)?
    (`dq` `(` $query_gradient^ `:` type($query_gradient) `)`)?
    (`dk` `(` $key_gradient^ `:` type($key_gradient) `)`)?
    (`dv` `(` $value_gradient^ `:` type($value_gradient) `)`)?
    (`sums` `(` $sums^ `:` type($sums) `)`)?
  }];
  string regionsFormat = [{
    (`score` $score^)? (`mask` $mask^)? (`weight` $weight^)?
    (`derivative` $derivative^)?
  }];
  string sharedMethods = [{
    /// The number of coordinates that the regions take.
    unsigned getRank() {
      return ::llvm::cast<::mlir::ShapedType>(getOutputGradient().getType())
          .getRank();
    }
    /// The number of products that `score` and `derivative` take.
    unsigned getProductCount() {
      return getSegments() ? getSegments()->size() : 1;
    }
    bool isUnnormalized() { return getStatistics().empty(); }
  }];
  let hasVerifier = 1;
}

def Attn_AttentionBackwardOp : Attn_BackwardOp<"attention_backward", [
    IsolatedFromAbove, DestinationStyleOpInterface,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>,
    DeclareOpInterfaceMethods<Attn_ShapeRule>]> {
  let summary = "internal: the gradients of an attention, with no score matrix";
  let description = [{
    Q, K, V, the captures, the attributes, `score`, `mask` and `weight` are those
    of an `attn.attention` without pages or an epilogue. `output_gradient` is dO,
    and is seen through `output_layout`.

    A softmax has three `statistics` for each row: the shift and the sum that
    the attention gave, and D = dO · O − dL, where L is the log-sum-exp. An
    unnormalized attention has none. For each query and key:

    ```text
    x  = scale · Q · K        one for each segment
    dw = dO · V
             softmax                          unnormalized
    p  =     exp(score(x) − shift) / sum      score(x)
    ds =     p · (weight(dw) − D)             dw
    dx = derivative(x…, ds, p, dw)

    dQ += scale · dx · K      dK += scale · dx · Q      dV += weight(p) · dO
    ```

    `derivative` takes the coordinates and the captures too, and yields a dx for
    each segment; if it is empty, dx is ds. Its `attn.accumulate` ops add to
    `sums`, which start at 0 and are the gradients of what the regions read.

    A pair adds nothing anywhere, whatever its key and value hold, if `mask`
    hides it or a softmax's p is 0.

    Each gradient is optional. Those of Q, K and V have their operand's sizes and
    layout, and sum over the matrices that share it. The results are the
    gradients that are present, in the order of the operands.
  }];
  let arguments = (ins
    Attn_Matrices:$query, Attn_Matrices:$key, Attn_Matrices:$value,
    Attn_Matrices:$output_gradient,
    Variadic<Attn_Floats>:$statistics,
    Variadic<AnyType>:$captures,
    Optional<Attn_Matrices>:$query_gradient,
    Optional<Attn_Matrices>:$key_gradient,
    Optional<Attn_Matrices>:$value_gradient,
    Variadic<Attn_Matrices>:$sums,
    DefaultValuedAttr<F64Attr, "1.0">:$scale,
    OptionalAttr<DenseI64ArrayAttr>:$query_layout,
    OptionalAttr<DenseI64ArrayAttr>:$key_layout,
    OptionalAttr<DenseI64ArrayAttr>:$value_layout,
    OptionalAttr<DenseI64ArrayAttr>:$output_layout,
    OptionalAttr<DenseI64ArrayAttr>:$segments
  );
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let regions = (region MaxSizedRegion<1>:$score, MaxSizedRegion<1>:$mask,
                        MaxSizedRegion<1>:$weight, MaxSizedRegion<1>:$derivative);
  let assemblyFormat = operandsFormat # "attr-dict" # regionsFormat #
                       "(`->` type($results)^)?";
  let skipDefaultBuilders = 1;
  let builders = [
    // Takes the inputs, captures, attributes and regions of `forward`, and
    // leaves `derivative` empty. Any of dQ, dK and dV may be null.
    OpBuilder<(ins "AttentionOp":$forward, "::mlir::Value":$outputGradient,
                   "::mlir::ValueRange":$statistics, "::mlir::Value":$dq,
                   "::mlir::Value":$dk, "::mlir::Value":$dv,
                   "::mlir::ValueRange":$sums)>
  ];
  let extraClassDeclaration = sharedMethods # [{
    ::mlir::MutableOperandRange getDpsInitsMutable();
    /// Gives every region that has a body an argument for one more capture.
    void addCapture(::mlir::Value capture);
    /// The attention that this op differentiates, in no block and with dO for
    /// its output. What analyses an attention can so serve both.
    ::mlir::OwningOpRef<AttentionOp> createForward();
  }];
}

def Attn_PartialBackwardOp : Attn_BackwardOp<"partial_backward", []> {
  let summary = "internal: one tile of keys meets a list of query tiles";
  let description = [{
    The part of an `attn.attention_backward` for the `count` keys from `origin`
    on: batch coordinates of dO, then a key. `tiles` maps each step in
    [0, `steps`) to a non-empty range of queries, as `keys` does in
    `attn.partial`. With `streams_keys`, queries and keys trade those roles.
    With `heads`, the op sums over that many consecutive heads.

    Operands are in the attention's own order of dimensions, and the batch of
    each, a gradient's too, serves dO's as in `attn.partial`. Regions have i32
    coordinates.

    With `adds`, the op adds to its gradients. Otherwise it overwrites the rows
    of its own tile, and may have no gradient of the streamed rows. It always
    adds to `sums`. No op that runs beside it may touch the same elements.
  }];
  let arguments = (ins
    Arg<Attn_Buffer, "", [MemRead]>:$query,
    Arg<Attn_Buffer, "", [MemRead]>:$key,
    Arg<Attn_Buffer, "", [MemRead]>:$value,
    Arg<Attn_Buffer, "", [MemRead]>:$output_gradient,
    Arg<Variadic<MemRefOf<[F32]>>, "", [MemRead]>:$statistics,
    Variadic<AnyType>:$captures,
    Arg<Optional<Attn_Buffer>, "", [MemRead, MemWrite]>:$query_gradient,
    Arg<Optional<Attn_Buffer>, "", [MemRead, MemWrite]>:$key_gradient,
    Arg<Optional<Attn_Buffer>, "", [MemRead, MemWrite]>:$value_gradient,
    Arg<Variadic<MemRefOf<[F32]>>, "", [MemRead, MemWrite]>:$sums,
    Variadic<Index>:$origin,
    Index:$count,
    Optional<Index>:$heads,
    Index:$steps,
    F64Attr:$scale,
    Attn_ScheduleAttr:$schedule,
    OptionalAttr<DenseI64ArrayAttr>:$segments,
    UnitAttr:$streams_keys,
    UnitAttr:$adds
  );
  let regions = (region SizedRegion<1>:$tiles, MaxSizedRegion<1>:$score,
                        MaxSizedRegion<1>:$mask, MaxSizedRegion<1>:$weight,
                        MaxSizedRegion<1>:$derivative);
  let assemblyFormat = operandsFormat # [{
    `at` `[` $origin `]` `count` $count (`heads` $heads^)? `steps` $steps
    attr-dict `tiles` $tiles
  }] # regionsFormat;
  let extraClassDeclaration = sharedMethods;
  let hasRegionVerifier = 1;
}

def Attn_AccumulateOp : Attn_Op<"accumulate", [MemoryEffects<[MemWrite]>]> {
  let summary = "internal: adds to one element of a gradient";
  let description = [{
    The transpose of `attn.read`. `sum` numbers one of the `sums` of the op
    around it. Indices are clamped, so a dimension of size 1 sums over its
    index, as the gradient of a broadcast does.
  }];
  let arguments = (ins F32:$term, I32Attr:$sum,
                       Variadic<AnyTypeOf<[Index, I32]>>:$indices);
  let assemblyFormat = [{
    $term `into` $sum `[` ($indices^ `:` type($indices))? `]` attr-dict
  }];
  let hasVerifier = 1;
}

#endif // ATTN_GRADIENT_OPS_TD
