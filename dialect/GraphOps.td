// Level 1: attention as the textbook writes it. Spec.md has each op's
// semantics and numbered constraints.

#ifndef ATTN_GRAPH_OPS_TD
#define ATTN_GRAPH_OPS_TD

include "dialect/AttnAttributes.td"
include "mlir/Interfaces/InferTypeOpInterface.td"

def Attn_Tensor : RankedTensorOf<[F16, BF16, F32, F64]>;
// A cache may also hold quantised numbers, or the bytes that pack them.
def Attn_Cache : RankedTensorOf<[F16, BF16, F32, F64, I8, F8E4M3FN, F8E5M2]>;

// Upstream's two interfaces for shapes answer from the op's ShapeRule.
class Attn_GraphOp<string mnemonic, list<Trait> traits = []>
    : Attn_Op<mnemonic, [Pure, DeclareOpInterfaceMethods<Attn_ShapeRule>,
        DeclareOpInterfaceMethods<InferShapedTypeOpInterface,
                                  ["inferReturnTypeComponents"]>,
        DeclareOpInterfaceMethods<ReifyRankedShapedTypeOpInterface,
                                  ["reifyResultShapes"]>] # traits> {
  let extraClassDefinition = [{
    ::llvm::LogicalResult $cppClass::inferReturnTypeComponents(
        ::mlir::MLIRContext *context, std::optional<::mlir::Location> loc,
        ::mlir::ValueShapeRange operands, ::mlir::DictionaryAttr attributes,
        ::mlir::OpaqueProperties properties, ::mlir::RegionRange,
        ::llvm::SmallVectorImpl<::mlir::ShapedTypeComponents> &shapes) {
      return inferByRule(::mlir::Operation::create(
          loc.value_or(::mlir::UnknownLoc::get(context)),
          ::mlir::OperationName(getOperationName(), context), {},
          operands.getValues(), ::mlir::NamedAttrList(attributes), properties,
          {}, 0), shapes);
    }
    ::llvm::LogicalResult $cppClass::reifyResultShapes(
        ::mlir::OpBuilder &b, ::mlir::ReifiedRankedShapedTypeDims &shapes) {
      return reifyByRule(*this, b, shapes);
    }
  }];
}

def Attn_Decomposes : DeclareOpInterfaceMethods<Attn_Decomposable>;

def Attn_MatmulOp : Attn_GraphOp<"matmul", [Attn_Decomposes]> {
  let summary = "a batched matrix product";
  let description = [{
    Batch dimensions line up at the right, and a static 1 broadcasts. With
    `grouped`, `rhs` may have fewer heads (dimension −3) than `lhs`.

    ```mlir
    !q = tensor<8x?x64xf16>
    !k = tensor<2x?x64xf16>
    !scores = tensor<8x?x?xf32>
    func.func @dots(%q: !q, %k: !k) -> !scores {
      %dots = attn.matmul %q, %k transpose_rhs grouped : (!q, !k) -> !scores
      return %dots : !scores
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$lhs, Attn_Tensor:$rhs,
                       UnitAttr:$transpose_rhs, UnitAttr:$grouped);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs oilist(`transpose_rhs` $transpose_rhs | `grouped` $grouped)
    attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    /// The operand's dimension that gives the result's `dimension` its size.
    Extent getSourceOf(int64_t dimension);
  }];
  let hasCanonicalizeMethod = 1;
}

def Attn_SoftmaxOp : Attn_GraphOp<"softmax", [Attn_Decomposes,
    AllTypesMatch<["input", "result"]>]> {
  let summary = "normalises the last dimension; a row of −inf gives zeros";
  let description = [{
    `sink` holds one more logit for each matrix, which takes its share of every
    row's weight and has no column in the result.

    ```mlir
    !scores = tensor<8x?x?xf32>
    func.func @softmax(%s: !scores, %sink: tensor<8xf32>) -> !scores {
      %weights = attn.softmax %s sink %sink : !scores, tensor<8xf32>
      return %weights : !scores
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, Optional<Attn_Tensor>:$sink);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $input (`sink` $sink^)? attr-dict `:` type($input) (`,` type($sink)^)?
  }];
  let extraClassDeclaration = [{
    /// The softmax that gives `tensor`, perhaps through conversions, or null.
    static SoftmaxOp findBehind(::mlir::Value tensor);
  }];
}

def Attn_LogSumExpOp : Attn_GraphOp<"logsumexp", [Attn_Decomposes]> {
  let summary = "log Σ exp over the last dimension; a row of −inf gives −inf";
  let description = [{
    ```mlir
    func.func @lse(%s: tensor<?x?xf32>) -> tensor<?xf32> {
      %lse = attn.logsumexp %s : tensor<?x?xf32> -> tensor<?xf32>
      return %lse : tensor<?xf32>
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
}

def Attn_MergeOp : Attn_GraphOp<"merge", [Attn_Decomposes,
    AllTypesMatch<["lhs", "rhs", "result"]>,
    AllTypesMatch<["lhs_lse", "rhs_lse", "lse"]>]> {
  let summary = "joins the results of attending to two disjoint sets of keys";
  let description = [{
    ```mlir
    !out = tensor<?x64xf32>
    !lse = tensor<?xf32>
    func.func @merge(%a: !out, %a_lse: !lse, %b: !out, %b_lse: !lse) -> !out {
      %out, %lse = attn.merge %a, %a_lse, %b, %b_lse : !out, !lse
      return %out : !out
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$lhs, Attn_Tensor:$lhs_lse,
                       Attn_Tensor:$rhs, Attn_Tensor:$rhs_lse);
  let results = (outs Attn_Tensor:$result, Attn_Tensor:$lse);
  let assemblyFormat = [{
    $lhs `,` $lhs_lse `,` $rhs `,` $rhs_lse attr-dict
    `:` type($lhs) `,` type($lhs_lse)
  }];
}

def Attn_PagedOp : Attn_GraphOp<"paged", [Attn_Decomposes]> {
  let summary = "the keys or values of each sequence, out of a paged cache";
  let description = [{
    From a cache of `[pages, heads, page size, d]` and a table of
    `[batch, n]` page numbers, gives `[batch, heads, n · page size, d]`. Page
    numbers are checked where used. A fused attention reads it in place.

    ```mlir
    !cache = tensor<?x8x16x64xf16>
    !table = tensor<?x?xi32>
    !keys = tensor<?x8x?x64xf16>
    func.func @keys(%cache: !cache, %table: !table) -> !keys {
      %keys = attn.paged %cache, %table : (!cache, !table) -> !keys
      return %keys : !keys
    }
    ```
  }];
  let arguments = (ins Attn_Cache:$cache, RankedTensorOf<[I32]>:$table);
  let results = (outs Attn_Cache:$result);
  let assemblyFormat = [{
    $cache `,` $table attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

#endif // ATTN_GRAPH_OPS_TD
