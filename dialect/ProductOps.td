// Level 2, internal: matrix products outside an attention.

#ifndef ATTN_PRODUCT_OPS_TD
#define ATTN_PRODUCT_OPS_TD

include "dialect/FusedOps.td"
include "dialect/GraphOps.td"

def Attn_RotateOp : Attn_GraphOp<"rotate", [Attn_Decomposes,
    AllTypesMatch<["input", "result"]>]> {
  let summary = "internal: attn.rope, given its cosines and sines";
  let description = [{
    A row of the input, `[..., tokens, n]`, holds heads of `head_width`
    channels, or one head if that is 0. The table is `[..., tokens, 2, w]`; its
    batch lines up with the input's at the left, and a static 1 broadcasts.
    Channel c of a head stays as it is from w on, and else becomes

        x[c] · table[..., 0, c] + x[partner of c] · table[..., 1, c]

    The partner is c xor 1 if pairs are interleaved, and else (c + w/2) mod w.
  }];
  let arguments = (ins Attn_Tensor:$input, RankedTensorOf<[F32, F64]>:$table,
                       Attn_Pairing:$pairing, I64Attr:$head_width);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $input $pairing `by` $table attr-dict `:` type($input) `,` type($table)
  }];
}

def Attn_ProductOp : Attn_Op<"product", [
    AttrSizedOperandSegments, IsolatedFromAbove, DestinationStyleOpInterface,
    Attn_LoadRegions,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>,
    DeclareOpInterfaceMethods<Attn_ScoreRegions>]> {
  let summary = "internal: one input times several weights, with epilogues";
  let description = [{
    `outputs[i] = rotate(epilogues[i](input · weights[i]))`, computed in f32.

    The input is `[..., m, k]`, or `[..., k, m]` with `transpose_input`, and
    output i is `[..., m, nᵢ]`. Weight i is `[..., k, nᵢ]`, or `[..., nᵢ, k]`
    with `transpose_weights`. The weights have one element type, and only a
    single one may have a batch. Batches broadcast and group as those of
    `attn.attention` do.

    An epilogue is like a score region: it takes the f32 sum, an `index` for
    each dimension of the output and then the captures, and yields an f32. A
    bias is one of its reads. An empty region changes nothing.

    With `rotation`, each output whose entry in `head_widths` is not 0 then
    goes through `attn.rotate` with that table.

    With `at`, an output that has one dimension more than the input is a cache,
    `[..., heads, capacity, nᵢ / heads]`. Its rows go through `attn.split_heads`
    and `attn.append`, and those that lie outside the cache are not stored.

    `loads` has a region for the input and one for each weight, as those of
    `attn.attention`. An empty one stands for a matrix that is stored.

    With `packed`, `attn-pack-weights` has laid the weights out in the panels
    that the CPU kernel reads. With `codes` too, they are small integers with
    scales: see `attn::Codes`.

    Two promises let a kernel multiply integers. `may_round_input` permits it to
    round each block of the input to 8 bits. `input_is_bytes` says that each row
    holds bytes less a zero point that is a byte too.
  }];
  let arguments = (ins
    Attn_Matrices:$input,
    Variadic<Attn_Matrices>:$weights,
    Optional<AnyTypeOf<[RankedTensorOf<[F32]>, MemRefOf<[F32]>]>>:$rotation,
    Optional<AnyTypeOf<[Index, RankedTensorOf<[I32, I64, Index]>,
                        MemRefOf<[I32, I64, Index]>]>>:$positions,
    Variadic<AnyType>:$captures,
    Variadic<Attn_Matrices>:$outputs,
    UnitAttr:$transpose_input,
    UnitAttr:$transpose_weights,
    UnitAttr:$packed,
    OptionalAttr<Attn_Pairing>:$pairing,
    OptionalAttr<DenseI64ArrayAttr>:$head_widths,
    OptionalAttr<DictionaryAttr>:$codes,
    UnitAttr:$may_round_input,
    UnitAttr:$input_is_bytes
  );
  let results = (outs Variadic<AnyRankedTensor>:$results);
  // The epilogues, and then the loads if there is one.
  let regions = (region VariadicRegion<MaxSizedRegion<1>>:$bodies);
  let builders = [
    OpBuilder<(ins "::mlir::Value":$input, "::mlir::ValueRange":$weights,
                   "::mlir::ValueRange":$captures,
                   "::mlir::ValueRange":$outputs)>
  ];
  let assemblyFormat = [{
    `ins` `(` $input `:` type($input) `)`
    `weights` `(` $weights `:` type($weights) `)`
    (`rotation` `(` $pairing `by` $rotation^ `:` type($rotation) `)`)?
    (`at` `(` $positions^ `:` type($positions) `)`)?
    (`captures` `(` $captures^ `:` type($captures) `)`)?
    `outs` `(` $outputs `:` type($outputs) `)` attr-dict
    `epilogues` custom<Bodies>($bodies) (`->` type($results)^)?
  }];
  let extraClassDeclaration = [{
    ::mlir::MutableOperandRange getDpsInitsMutable() {
      return getOutputsMutable();
    }
    ::llvm::MutableArrayRef<::mlir::Region> getEpilogues() {
      return getBodies().take_front(getOutputs().size());
    }
    unsigned countMatrices() { return 1 + getWeights().size(); }
    ::llvm::MutableArrayRef<::mlir::Region> getLoadRegions() {
      return getBodies().drop_front(getEpilogues().size());
    }
    /// The number of coordinates that the epilogues take.
    unsigned getRank();
    /// Dimension i of the outputs, as they are before any goes to a cache.
    Extent getRowExtent(int64_t i);
    /// The input's dimension k.
    Extent getDepth();
    bool isCache(unsigned output);
    /// 0 if the output is not rotated.
    int64_t getHeadWidth(unsigned output) {
      return getRotation() ? (*getHeadWidths())[output] : 0;
    }

  private:
    static ::mlir::ParseResult
    parseBodies(::mlir::OpAsmParser &parser,
                ::llvm::SmallVectorImpl<std::unique_ptr<::mlir::Region>> &regions);
    static void printBodies(::mlir::OpAsmPrinter &printer, ProductOp op,
                            ::mlir::RegionRange);
  }];
  let useCustomPropertiesEncoding = 1;
  let hasVerifier = 1;
}

def Attn_ThreadsOp : Attn_Op<"threads", [Pure]> {
  let summary = "internal: a CPU's threads or a GPU's multiprocessors, for this call";
  let description = [{
    It may decide how work is shared out. On a CPU it never decides the order of
    a sum.
  }];
  let results = (outs Index:$result);
  let assemblyFormat = "attr-dict";
}

#endif // ATTN_PRODUCT_OPS_TD
