// Level 3: the unit of work that back ends lower. Internal: these ops may
// change in any release.

#ifndef ATTN_TILED_OPS_TD
#define ATTN_TILED_OPS_TD

include "dialect/AttnAttributes.td"

def Attn_Buffer : MemRefOf<[F32, F16, BF16]>;

def Attn_PartialOp : Attn_Op<"partial", [AttrSizedOperandSegments,
    Attn_LoadRegions,
    DeclareOpInterfaceMethods<Attn_ScoreRegions>]> {
  let summary = "internal: one tile of queries attends to a list of key tiles";
  let description = [{
    `origin` is the tile's first row in `output`: its batch coordinates, then a
    query. The tile has `queries` queries, at least one, of `heads` consecutive
    heads that share their K and V (one head if absent). Row r is query
    r % queries of head r / queries, and there are at most `query_tile` rows.

    An operand's batch dimensions line up with the last ones of `output`. Where
    its size is smaller, coordinate c reads c / (output size / its size), which
    covers broadcasting and grouped heads.

    With `page_table`, K and V are `[pages, heads, page size, d]`. Key j is row
    j % page size of page `page_table[origin[−3], j / page size]`, clamped.

    `keys` maps each step in [0, `steps`) to `begin`, `end` and `unmasked`: a
    non-empty range of at most `key_tile` keys, and whether all of them are
    visible to every row, so that `mask` need not run. It may use values from
    above. Keys outside these ranges never affect the result.

    `score`, `mask`, `weight` and the loads are those of `attn.attention`, with
    i32 coordinates and no value from above but constants. So are `unnormalized`,
    `reduction`, `segments`, `value_in_key` and `epilogue`.

    The op writes the result, which is zeros for a row with no visible key, and
    `statistics`, which are indexed like `output` without its last dimension.
    A softmax has none or two: a shift within 45 of the row's highest score
    (−inf without a visible key) and the sum of exp(score − shift). A
    `reduction` has one.
  }];
  let arguments = (ins
    Arg<Attn_Buffer, "", [MemRead]>:$query,
    Arg<Attn_Buffer, "", [MemRead]>:$key,
    Arg<Attn_Buffer, "", [MemRead]>:$value,
    Arg<Optional<MemRefRankOf<[I32], [2]>>, "", [MemRead]>:$page_table,
    Variadic<AnyType>:$captures,
    Variadic<AnyType>:$epilogue_captures,
    Arg<Attn_Buffer, "", [MemWrite]>:$output,
    Arg<Variadic<MemRefOf<[F32]>>, "", [MemWrite]>:$statistics,
    Variadic<Index>:$origin,
    Index:$queries,
    Optional<Index>:$heads,
    Index:$steps,
    F64Attr:$scale,
    Attn_ScheduleAttr:$schedule,
    UnitAttr:$unnormalized,
    OptionalAttr<Attn_RowReduction>:$reduction,
    OptionalAttr<DenseI64ArrayAttr>:$segments,
    UnitAttr:$value_in_key
  );
  let regions = (region SizedRegion<1>:$keys, MaxSizedRegion<1>:$score,
                        MaxSizedRegion<1>:$mask, MaxSizedRegion<1>:$weight,
                        MaxSizedRegion<1>:$epilogue, MaxSizedRegion<1>:$load_query,
                        MaxSizedRegion<1>:$load_key, MaxSizedRegion<1>:$load_value);
  let assemblyFormat = [{
    `ins` `(` $query `,` $key `,` $value
        `:` type($query) `,` type($key) `,` type($value) `)`
    (`pages` `(` $page_table^ `:` type($page_table) `)`)?
    (`captures` `(` $captures^ `:` type($captures) `)`)?
    (`epilogue_captures` `(` $epilogue_captures^
        `:` type($epilogue_captures) `)`)?
    `outs` `(` $output `:` type($output) `)`
    (`statistics` `(` $statistics^ `:` type($statistics) `)`)?
    `at` `[` $origin `]` `queries` $queries (`heads` $heads^)? `steps` $steps
    (`reduction` $reduction^)? attr-dict
    `keys` $keys (`score` $score^)? (`mask` $mask^)? (`weight` $weight^)?
    (`load_query` $load_query^)? (`load_key` $load_key^)?
    (`load_value` $load_value^)? (`epilogue` $epilogue^)?
  }];
  let extraClassDeclaration = [{
    unsigned countMatrices() { return 3; }
    ::llvm::MutableArrayRef<::mlir::Region> getLoadRegions() {
      return (*this)->getRegions().take_back(countMatrices());
    }
    /// The number of coordinates that the regions take.
    unsigned getRank() { return getOutput().getType().getRank(); }
    /// The number of products that `score` takes.
    unsigned getProductCount() {
      return getSegments() ? getSegments()->size() : 1;
    }
  }];
  let hasVerifier = 1;
  let hasRegionVerifier = 1;
}

#endif // ATTN_TILED_OPS_TD
