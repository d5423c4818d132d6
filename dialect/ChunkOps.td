// Levels 2 and 3, internal: attention in linear time.

#ifndef ATTN_CHUNK_OPS_TD
#define ATTN_CHUNK_OPS_TD

include "dialect/FusedOps.td"
include "dialect/RecurrenceOps.td"
include "dialect/TiledOps.td"

def Attn_Sums : AnyTypeOf<[RankedTensorOf<[F32]>, MemRefOf<[F32]>]>;
def Attn_Sequences : AnyTypeOf<[1DTensorOf<[I32, I64]>,
                                MemRefRankOf<[I32, I64], [1]>]>;
def Attn_Layout : OptionalAttr<DenseI64ArrayAttr>;

// What levels 2 and 3 share.
defvar Attn_Rule = (ins
  UnitAttr:$delta, UnitAttr:$grouped, UnitAttr:$gates_values,
  DefaultValuedAttr<F64Attr, "1.0">:$query_scale,
  DefaultValuedAttr<F64Attr, "1.0">:$key_scale,
  OptionalAttr<F64Attr>:$query_epsilon, OptionalAttr<F64Attr>:$key_epsilon,
  DefaultValuedAttr<ConfinedAttr<I64Attr, [IntPositive]>, "64">:$every
);

class Attn_KernelOp<string mnemonic> : Attn_Op<mnemonic, [
    AttrSizedOperandSegments, IsolatedFromAbove, DestinationStyleOpInterface,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>,
    DeclareOpInterfaceMethods<Attn_ShapeRule>,
    DeclareOpInterfaceMethods<Attn_ScoreRegions>]>;

def Attn_LinearAttentionOp : Attn_KernelOp<"linear_attention"> {
  let summary = "internal: attn.recurrence and retention, as one kernel";
  let description = [{
    Each matrix of the batch has a state S, at first `state` or zeros. Key j has
    position j, and query i has position i + `offset`. At each position in turn,

        S ← decay · S
        r = V[j] − Sᵀk with `delta`, and else V[j]
        S ← S + k (beta[j] · r)ᵀ
        output[i] = epilogue(Sᵀq)

    | Part | Meaning |
    |---|---|
    | k, q | Rows of K and Q times their scale. With an epsilon, a row is first divided by √(Σx² + ε). |
    | `gate` | The log of the decay, `[batch…, n, dk]`. With `gates_values` it is `[batch…, n, dv]`, and decays the columns of S. A static 1 broadcasts. |
    | `decay` | Retention's constant decay. It takes the batch coordinates, an age n and the captures, and yields γⁿ. |
    | `beta` | `[batch…, n, 1]`. A static 1 broadcasts. |
    | `grouped` | The states have V's heads, and the output has Q's. |
    | `sequences` | As in `attn.recurrence`. The states then have one for each sequence in dimension 0. |
    | `offset` | Only with `decay`; otherwise Q and K have one length. With `state` it is 0. |
    | `residuals` | Each r, `[batch…, n, dv]`. |
    | `checkpoints` | S after each whole block of `every` positions, `[batch…, n / every, dk, dv]`. |
    | `final_state` | S after the last key. It may be the memory of `state`. |

    There is a result for each destination. Batches, layouts and the epilogue
    are those of `attn.attention`.
  }];
  let arguments = !con((ins
    Attn_Matrices:$query, Attn_Matrices:$key, Attn_Matrices:$value,
    Optional<Attn_Matrices>:$gate, Optional<Attn_Matrices>:$beta,
    Optional<Attn_Sums>:$state, Optional<Attn_Sequences>:$sequences,
    Optional<Index>:$offset,
    Variadic<AnyType>:$captures,
    Variadic<AnyType>:$epilogue_captures,
    Optional<Attn_Matrices>:$output, Optional<Attn_Sums>:$residuals,
    Optional<Attn_Sums>:$checkpoints, Optional<Attn_Sums>:$final_state,
    Attn_Layout:$query_layout, Attn_Layout:$key_layout,
    Attn_Layout:$value_layout, Attn_Layout:$gate_layout,
    Attn_Layout:$beta_layout, Attn_Layout:$output_layout
  ), Attn_Rule);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let regions = (region MaxSizedRegion<1>:$decay, MaxSizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `ins` `(` $query `,` $key `,` $value
        `:` type($query) `,` type($key) `,` type($value) `)`
    (`gate` `(` $gate^ `:` type($gate) `)`)?
    (`beta` `(` $beta^ `:` type($beta) `)`)?
    (`state` `(` $state^ `:` type($state) `)`)?
    (`sequences` `(` $sequences^ `:` type($sequences) `)`)? (`offset` $offset^)?
    (`captures` `(` $captures^ `:` type($captures) `)`)?
    (`epilogue_captures` `(` $epilogue_captures^
        `:` type($epilogue_captures) `)`)?
    (`outs` `(` $output^ `:` type($output) `)`)?
    (`residuals` `(` $residuals^ `:` type($residuals) `)`)?
    (`checkpoints` `(` $checkpoints^ `:` type($checkpoints) `)`)?
    (`final` `(` $final_state^ `:` type($final_state) `)`)? attr-dict
    (`decay` $decay^)? (`epilogue` $epilogue^)? (`->` type($results)^)?
  }];
  let builders = [OpBuilder<(ins "const RecurrenceOperands &":$operands)>];
  let extraClassDeclaration = [{
    ::mlir::MutableOperandRange getDpsInitsMutable();
    /// The result that stands for a destination, such as `getResidualsMutable()`.
    ::mlir::Value getResultFor(::mlir::MutableOperandRange destination) {
      return getTiedOpResult(&destination[0]);
    }
    /// The output's batch, or without one that of the next destination.
    ::llvm::SmallVector<Extent, 4> getBatch();
    bool isRetention() { return getOffset() != nullptr; }
    RecurrenceKind getKind();
  }];
}

def Attn_ConvolveOp : Attn_KernelOp<"convolve"> {
  let summary = "internal: attn.causal_conv and what follows it, as one kernel";
  let description = [{
    The epilogue takes an f32, the output's coordinates and the captures.
    `final_state` may be the memory of `state`.
  }];
  let arguments = (ins
    Attn_Matrices:$input, Attn_Matrices:$weight, Optional<Attn_Matrices>:$bias,
    Optional<Attn_Matrices>:$state, Optional<Attn_Sequences>:$sequences,
    Variadic<AnyType>:$captures,
    Attn_Matrices:$output, Optional<Attn_Matrices>:$final_state,
    DefaultValuedAttr<I64Attr, "1">:$dilation, UnitAttr:$channels_last
  );
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let regions = (region MaxSizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `ins` `(` $input `,` $weight `:` type($input) `,` type($weight) `)`
    (`bias` `(` $bias^ `:` type($bias) `)`)?
    (`state` `(` $state^ `:` type($state) `)`)?
    (`sequences` `(` $sequences^ `:` type($sequences) `)`)?
    (`captures` `(` $captures^ `:` type($captures) `)`)?
    `outs` `(` $output `:` type($output) `)`
    (`final` `(` $final_state^ `:` type($final_state) `)`)? attr-dict
    (`epilogue` $epilogue^)? (`->` type($results)^)?
  }];
  let extraClassDeclaration = Attn_ConvolutionSizes # [{
    ::mlir::MutableOperandRange getDpsInitsMutable();
  }];
}

def Attn_Matrix : MemRefRankOf<[F32, F16, BF16], [2]>;
def Attn_Heads : MemRefRankOf<[F32, F16, BF16], [2, 3]>;
def Attn_State : MemRefRankOf<[F32], [2]>;

def Attn_ChunksOp : Attn_Op<"chunks", [AttrSizedOperandSegments,
    DeclareOpInterfaceMethods<Attn_ScoreRegions>]> {
  let summary = "internal: one state of a recurrence passes a range of positions";
  let description = [{
    This is `attn.linear_attention` for the positions from `begin` up to `end` of
    one matrix, `chunk` positions at a time. A position with no key only decays
    the state. Without `output`, no query is read. With `grouped`, `query` and
    `output` have a leading dimension of heads.

    The state starts as `initial` if `has_initial` holds, and else as zeros. If
    `has_final` holds, it is written to `final`, which may be `initial`.

    All that has V's columns may be a slice of them. For the regions, `origin`
    holds the batch coordinates of the first head, and then the first column.

    A `chunk` of 1 is the recurrent form, for exactly one query and one key.
  }];
  let arguments = !con((ins
    Arg<Attn_Heads, "", [MemRead]>:$query,
    Arg<Attn_Matrix, "", [MemRead]>:$key,
    Arg<Attn_Matrix, "", [MemRead]>:$value,
    Arg<Optional<Attn_Matrix>, "", [MemRead]>:$gate,
    Arg<Optional<Attn_Matrix>, "", [MemRead]>:$beta,
    Arg<Optional<Attn_Heads>, "", [MemWrite]>:$output,
    Arg<Optional<Attn_State>, "", [MemWrite]>:$residuals,
    Arg<Optional<MemRefRankOf<[F32], [3]>>, "", [MemWrite]>:$checkpoints,
    Arg<Attn_State, "", [MemRead]>:$initial, I1:$has_initial,
    Arg<Attn_State, "", [MemWrite]>:$final, I1:$has_final,
    Index:$begin, Index:$end, Index:$offset,
    Variadic<Index>:$origin,
    Variadic<AnyType>:$captures,
    Variadic<AnyType>:$epilogue_captures,
    ConfinedAttr<I32Attr, [IntPositive]>:$chunk
  ), Attn_Rule);
  let regions = (region MaxSizedRegion<1>:$decay, MaxSizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `ins` `(` $query `,` $key `,` $value
        `:` type($query) `,` type($key) `,` type($value) `)`
    (`gate` `(` $gate^ `:` type($gate) `)`)?
    (`beta` `(` $beta^ `:` type($beta) `)`)?
    (`outs` `(` $output^ `:` type($output) `)`)?
    (`residuals` `(` $residuals^ `:` type($residuals) `)`)?
    (`checkpoints` `(` $checkpoints^ `:` type($checkpoints) `)`)?
    `from` `(` $initial `if` $has_initial `:` type($initial) `)`
    `to` `(` $final `if` $has_final `:` type($final) `)`
    `positions` `[` $begin `,` $end `]` `offset` $offset `at` `[` $origin `]`
    (`captures` `(` $captures^ `:` type($captures) `)`)?
    (`epilogue_captures` `(` $epilogue_captures^
        `:` type($epilogue_captures) `)`)?
    attr-dict (`decay` $decay^)? (`epilogue` $epilogue^)?
  }];
  let extraClassDeclaration = [{
    bool isRecurrent() { return getChunk() == 1; }
    RecurrenceKind getKind();
  }];
  let hasVerifier = 1;
}

def Attn_NormalizeOp : Attn_Op<"normalize", [Pure]> {
  let summary = "internal: attn.group_norm, within an epilogue";
  let description = [{
    The row of the output is cut into `groups` equal parts. The result is
    `input`, normalised among the values that it has in its column's part.
  }];
  let arguments = (ins F32:$input, ConfinedAttr<I64Attr, [IntPositive]>:$groups,
                       F64Attr:$epsilon, UnitAttr:$rms);
  let results = (outs F32:$result);
  let assemblyFormat = "(`rms` $rms^)? $input attr-dict";
}

#endif // ATTN_CHUNK_OPS_TD
