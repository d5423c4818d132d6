// Ops that only files of earlier releases hold. Each is rewritten as it is read.

#ifndef ATTN_STORED_OPS_TD
#define ATTN_STORED_OPS_TD

include "dialect/FusedOps.td"

def Attn_StoredRetentionOp : Attn_Op<"retention", [AttrSizedOperandSegments,
    IsolatedFromAbove]> {
  let summary = "internal: attn.linear_attention, as versions 1 and 2 wrote it";
  let arguments = (ins
    Attn_Matrices:$query, Attn_Matrices:$key, Attn_Matrices:$value,
    Optional<Attn_Matrices>:$state, Index:$offset,
    Variadic<AnyType>:$captures, Variadic<AnyType>:$epilogue_captures,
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
  let hasVerifier = 1;
}

#endif // ATTN_STORED_OPS_TD
