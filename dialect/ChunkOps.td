// Levels 2 and 3, internal: retention in linear time.

#ifndef ATTN_CHUNK_OPS_TD
#define ATTN_CHUNK_OPS_TD

include "dialect/FusedOps.td"
include "dialect/TiledOps.td"

def Attn_RetentionOp : Attn_Op<"retention", [
    AttrSizedOperandSegments, IsolatedFromAbove, DestinationStyleOpInterface,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>,
    DeclareOpInterfaceMethods<Attn_ShapeRule>,
    DeclareOpInterfaceMethods<Attn_ScoreRegions>]> {
  let summary = "internal: attention under a causal exponential decay";
  let description = [{
    Each matrix of the batch has a state S, at first `state` or zeros. Key j has
    position j, and query i has position i + `offset`. At each position in turn,

        S ← γ · S + scale · K[j]ᵀ V[j]
        out[i] = epilogue(Q[i] · S)

    `decay` takes the batch coordinates, an age n and the captures, and yields
    γⁿ. `outputs` holds the result's destination and, optionally, that of S after
    the last key. With `state`, `offset` is 0.

    Batches, layouts and the epilogue are those of `attn.attention`.
  }];
  let arguments = (ins
    Attn_Matrices:$query, Attn_Matrices:$key, Attn_Matrices:$value,
    Optional<AnyTypeOf<[RankedTensorOf<[F32]>, MemRefOf<[F32]>]>>:$state,
    Index:$offset,
    Variadic<AnyType>:$captures,
    Variadic<AnyType>:$epilogue_captures,
    Variadic<Attn_Matrices>:$outputs,
    DefaultValuedAttr<F64Attr, "1.0">:$scale,
    OptionalAttr<DenseI64ArrayAttr>:$query_layout,
    OptionalAttr<DenseI64ArrayAttr>:$key_layout,
    OptionalAttr<DenseI64ArrayAttr>:$value_layout,
    OptionalAttr<DenseI64ArrayAttr>:$output_layout
  );
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let regions = (region SizedRegion<1>:$decay, MaxSizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `ins` `(` $query `,` $key `,` $value
        `:` type($query) `,` type($key) `,` type($value) `)`
    (`state` `(` $state^ `:` type($state) `)`)? `offset` $offset
    (`captures` `(` $captures^ `:` type($captures) `)`)?
    (`epilogue_captures` `(` $epilogue_captures^
        `:` type($epilogue_captures) `)`)?
    `outs` `(` $outputs `:` type($outputs) `)` attr-dict
    `decay` $decay (`epilogue` $epilogue^)? (`->` type($results)^)?
  }];
  let extraClassDeclaration = [{
    ::mlir::MutableOperandRange getDpsInitsMutable() {
      return getOutputsMutable();
    }
    unsigned getRank() {
      return ::llvm::cast<::mlir::ShapedType>(getOutputs()[0].getType())
          .getRank();
    }
  }];
}

def Attn_Matrix : MemRefRankOf<[F32, F16, BF16], [2]>;
def Attn_State : MemRefRankOf<[F32], [2]>;

def Attn_ChunksOp : Attn_Op<"chunks", [AttrSizedOperandSegments,
    DeclareOpInterfaceMethods<Attn_ScoreRegions>]> {
  let summary = "internal: one state of a retention passes a range of positions";
  let description = [{
    This is `attn.retention` for the positions from `begin` up to `end` of one
    matrix, `chunk` positions at a time. A position with no key only decays the
    state. Without `output`, only the state is computed.

    The state starts as `initial` if `has_initial` holds, and else as zeros. If
    `has_final` holds, it is written to `final`.

    `value`, `output` and the states may be a slice of the columns. For the
    regions, `origin` holds the batch coordinates and then the first column.

    A `chunk` of 1 is the recurrent form, for exactly one query and one key.
  }];
  let arguments = (ins
    Arg<Attn_Matrix, "", [MemRead]>:$query,
    Arg<Attn_Matrix, "", [MemRead]>:$key,
    Arg<Attn_Matrix, "", [MemRead]>:$value,
    Arg<Optional<Attn_Matrix>, "", [MemWrite]>:$output,
    Arg<Attn_State, "", [MemRead]>:$initial, I1:$has_initial,
    Arg<Attn_State, "", [MemWrite]>:$final, I1:$has_final,
    Index:$begin, Index:$end, Index:$offset,
    Variadic<Index>:$origin,
    Variadic<AnyType>:$captures,
    Variadic<AnyType>:$epilogue_captures,
    F64Attr:$scale,
    ConfinedAttr<I32Attr, [IntPositive]>:$chunk
  );
  let regions = (region SizedRegion<1>:$decay, MaxSizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    `ins` `(` $query `,` $key `,` $value
        `:` type($query) `,` type($key) `,` type($value) `)`
    (`outs` `(` $output^ `:` type($output) `)`)?
    `from` `(` $initial `if` $has_initial `:` type($initial) `)`
    `to` `(` $final `if` $has_final `:` type($final) `)`
    `positions` `[` $begin `,` $end `]` `offset` $offset `at` `[` $origin `]`
    (`captures` `(` $captures^ `:` type($captures) `)`)?
    (`epilogue_captures` `(` $epilogue_captures^
        `:` type($epilogue_captures) `)`)?
    attr-dict `decay` $decay (`epilogue` $epilogue^)?
  }];
  let extraClassDeclaration = [{
    bool isRecurrent() { return getChunk() == 1; }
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
