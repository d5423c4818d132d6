// Level 2: one op for a whole attention, and the ops of its scalar regions.

#ifndef ATTN_FUSED_OPS_TD
#define ATTN_FUSED_OPS_TD

include "dialect/AttnAttributes.td"
include "mlir/Interfaces/DestinationStyleOpInterface.td"
include "mlir/Interfaces/InferTypeOpInterface.td"

def Attn_Matrices : AnyTypeOf<[RankedTensorOf<[F32, F16, BF16]>,
                               MemRefOf<[F32, F16, BF16]>]>;

def Attn_AttentionOp : Attn_Op<"attention", [
    AttrSizedOperandSegments, IsolatedFromAbove, DestinationStyleOpInterface,
    Attn_LoadRegions,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>,
    DeclareOpInterfaceMethods<Attn_ShapeRule>,
    DeclareOpInterfaceMethods<Attn_ScoreRegions>]> {
  let summary = "softmax(mask(score(scale · Q Kᵀ))) V, with no score matrix";
  let description = [{
    `score`, `mask` and `weight` take one `index` for each dimension of the
    score matrix and then the captures. A shaped capture arrives as an
    `!attn.table`. An empty region changes nothing.

    | Region | Takes first | Yields |
    |---|---|---|
    | `score` | the scaled f32 product, or one for each of `segments` | the score |
    | `mask` | | whether the key is visible |
    | `weight` | the softmax's f32 weight, in which it must be linear | what multiplies V |

    `load_query`, `load_key` and `load_value` compute an operand from stored
    data as the kernel loads it. Each takes an `index` for each dimension of that
    operand, which is then an `attn.placeholder`, and the captures, and yields the
    element as an f32. `value_in_key` promises that V is K's first columns.

    `segments` cuts the width of Q and K into parts that are multiplied apart.

    `outputs` holds the result's destination and, optionally, that of each
    row's log-sum-exp. For the backward pass there are two in its place: a shift
    near the row's highest score, and the sum of exp(score − shift).

    An operand with a layout is seen transposed: its dimension `layout[i]` is
    the attention's dimension i. With `page_table`, K and V are caches that are
    read as by `attn.paged`.

    If the op is `unnormalized`, the scores are the weights, and a hidden key's
    is 0. With a `reduction`, its second output is the sum or the maximum, over
    each row's visible keys, of the last value that `score` yields.

    `epilogue` takes an f32 element of the result, an `index` for each of its
    dimensions and the `epilogue_captures`, and yields the f32 to store. It may
    hold one `attn.normalize`.

    ```mlir
    !x = tensor<128x64xf32>
    func.func @biased(%q: !x, %k: !x, %v: !x, %bias: tensor<128xf32>) -> !x {
      %empty = tensor.empty() : !x
      %out = attn.attention ins(%q, %k, %v : !x, !x, !x)
          captures(%bias : tensor<128xf32>) outs(%empty : !x) {scale = 0.125}
      score {
      ^bb0(%score: f32, %query: index, %key: index, %table: !attn.table<1, f32>):
        %term = attn.read %table[%key : index] : !attn.table<1, f32>
        %sum = arith.addf %score, %term : f32
        attn.yield %sum : f32
      } mask {
      ^bb0(%query: index, %key: index, %table: !attn.table<1, f32>):
        %visible = arith.cmpi sle, %key, %query : index
        attn.yield %visible : i1
      } -> !x
      return %out : !x
    }
    ```
  }];
  let arguments = (ins
    Attn_Matrices:$query, Attn_Matrices:$key, Attn_Matrices:$value,
    Optional<AnyTypeOf<[2DTensorOf<[I32]>, MemRefRankOf<[I32], [2]>]>>:$page_table,
    Variadic<AnyType>:$captures,
    Variadic<AnyType>:$epilogue_captures,
    Variadic<Attn_Matrices>:$outputs,
    DefaultValuedAttr<F64Attr, "1.0">:$scale,
    OptionalAttr<DenseI64ArrayAttr>:$query_layout,
    OptionalAttr<DenseI64ArrayAttr>:$key_layout,
    OptionalAttr<DenseI64ArrayAttr>:$value_layout,
    OptionalAttr<DenseI64ArrayAttr>:$output_layout,
    OptionalAttr<Attn_ScheduleAttr>:$schedule,
    UnitAttr:$unnormalized,
    OptionalAttr<Attn_RowReduction>:$reduction,
    OptionalAttr<DenseI64ArrayAttr>:$segments,
    UnitAttr:$value_in_key
  );
  let results = (outs Variadic<AnyRankedTensor>:$results);
  // Version 1 of the dialect wrote three regions. `weight` follows them, and
  // then the three loads if there is one.
  let regions = (region MaxSizedRegion<1>:$score, MaxSizedRegion<1>:$mask,
                        MaxSizedRegion<1>:$epilogue,
                        VariadicRegion<MaxSizedRegion<1>>:$later_regions);
  let assemblyFormat = [{
    `ins` `(` $query `,` $key `,` $value
        `:` type($query) `,` type($key) `,` type($value) `)`
    (`pages` `(` $page_table^ `:` type($page_table) `)`)?
    (`captures` `(` $captures^ `:` type($captures) `)`)?
    (`epilogue_captures` `(` $epilogue_captures^
        `:` type($epilogue_captures) `)`)?
    `outs` `(` $outputs `:` type($outputs) `)`
    (`reduction` $reduction^)? attr-dict
    (`score` $score^)? (`mask` $mask^)? `` custom<LaterRegions>($later_regions)
    (`epilogue` $epilogue^)? (`->` type($results)^)?
  }];
  let skipDefaultBuilders = 1;
  let builders = [
    OpBuilder<(ins "::mlir::Value":$query, "::mlir::Value":$key,
                   "::mlir::Value":$value, "::mlir::ValueRange":$outputs)>
  ];
  let extraClassDeclaration = [{
    ::mlir::MutableOperandRange getDpsInitsMutable() {
      return getOutputsMutable();
    }
    /// The number of coordinates that the regions take.
    unsigned getRank() {
      return ::llvm::cast<::mlir::ShapedType>(getOutputs()[0].getType())
          .getRank();
    }
    /// The number of products that `score` takes.
    unsigned getProductCount() {
      return getSegments() ? getSegments()->size() : 1;
    }
    ::mlir::Region &getWeight();
    unsigned countMatrices() { return 3; }
    ::llvm::MutableArrayRef<::mlir::Region> getLoadRegions();

  private:
    static ::mlir::ParseResult
    parseLaterRegions(::mlir::OpAsmParser &parser,
                      ::llvm::SmallVectorImpl<std::unique_ptr<::mlir::Region>> &regions);
    static void printLaterRegions(::mlir::OpAsmPrinter &printer, AttentionOp op,
                                  ::mlir::RegionRange);
  }];
  let useCustomPropertiesEncoding = 1;
  let hasVerifier = 1;
  let hasCanonicalizeMethod = 1;
  let hasCanonicalizer = 1;
}

def Attn_PlaceholderOp : Attn_Op<"placeholder", [Pure,
    DeclareOpInterfaceMethods<ReifyRankedShapedTypeOpInterface,
                              ["reifyResultShapes"]>]> {
  let summary = "the sizes of an operand that a load region computes";
  let description = [{
    It has no elements and takes no memory. Its operands are the dynamic sizes.

    ```mlir
    !x = tensor<?x64xf32>
    !bytes = tensor<?x64xi8>
    func.func @dequantized(%q: !x, %stored: !bytes, %v: !x) -> !x {
      %c0 = arith.constant 0 : index
      %queries = tensor.dim %q, %c0 : !x
      %keys = tensor.dim %stored, %c0 : !bytes
      %empty = tensor.empty(%queries) : !x
      %k = attn.placeholder(%keys) : !x
      %out = attn.attention ins(%q, %k, %v : !x, !x, !x)
          captures(%stored : !bytes) outs(%empty : !x)
      load_key {
      ^bb0(%key: index, %column: index, %table: !attn.table<2, i8>):
        %byte = attn.read %table[%key, %column : index, index] : !attn.table<2, i8>
        %element = arith.sitofp %byte : i8 to f32
        attn.yield %element : f32
      } -> !x
      return %out : !x
    }
    ```
  }];
  let arguments = (ins Variadic<Index>:$sizes);
  let results = (outs RankedTensorOf<[F32, F16, BF16]>:$result);
  let assemblyFormat = "`(` $sizes `)` attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Attn_ReadOp : Attn_Op<"read", [Pure,
    TypesMatchWith<"result is the table's element", "table", "result",
                   "::llvm::cast<TableType>($_self).getElementType()">]> {
  let summary = "one element of a captured tensor";
  let description = [{
    An index outside its dimension fails the call, unless `attn.clamp` is set.
  }];
  let arguments = (ins Attn_TableType:$table,
                       Variadic<AnyTypeOf<[Index, I32]>>:$indices);
  let results = (outs AnyType:$result);
  let assemblyFormat = [{
    $table `[` ($indices^ `:` type($indices))? `]` attr-dict
    `:` qualified(type($table))
  }];
  let hasVerifier = 1;
}

def Attn_YieldOp : Attn_Op<"yield", [Pure, Terminator]> {
  let summary = "ends a region of an attn op";
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict $values `:` type($values)";
}

def Attn_RequireOp : Attn_Op<"require", [MemoryEffects<[MemWrite]>]> {
  let summary = "internal: fails the call unless a condition holds";
  let description = [{
    Each `{}` in the message stands for the next of `values`.
  }];
  let arguments = (ins I1:$condition, StrAttr:$message, Variadic<Index>:$values);
  let assemblyFormat = "$condition `,` $message (`(` $values^ `)`)? attr-dict";
  let hasVerifier = 1;
  let hasCanonicalizeMethod = 1;
}

#endif // ATTN_FUSED_OPS_TD
