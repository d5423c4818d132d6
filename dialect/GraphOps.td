// Level 1: attention as the textbook writes it. Spec.md has each op's
// semantics and numbered constraints.

#ifndef ATTN_GRAPH_OPS_TD
#define ATTN_GRAPH_OPS_TD

include "dialect/AttnAttributes.td"
include "mlir/Interfaces/InferTypeOpInterface.td"

def Attn_Tensor : RankedTensorOf<[F16, BF16, F32, F64]>;

class Attn_GraphOp<string mnemonic, list<Trait> traits = []>
    : Attn_Op<mnemonic, traits # [Pure,
        DeclareOpInterfaceMethods<ReifyRankedShapedTypeOpInterface,
                                  ["reifyResultShapes"]>]> {
  let hasVerifier = 1;
}

// The result's shape follows from the operands; its element type need not.
def Attn_InfersShape : DeclareOpInterfaceMethods<InferShapedTypeOpInterface,
                                                 ["inferReturnTypeComponents"]>;

def Attn_MatmulOp : Attn_GraphOp<"matmul", [Attn_InfersShape]> {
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
    /// The pairs of operand dimensions whose sizes must be equal.
    ::llvm::SmallVector<std::pair<Extent, Extent>> getEqualExtents();
  }];
  let hasCanonicalizeMethod = 1;
}

def Attn_ScaleOp : Attn_GraphOp<"scale", [AllTypesMatch<["input", "result"]>,
    OptionalTypesMatchWith<"factor has the input's element type", "input",
        "factor", "::mlir::getElementTypeOrSelf($_self)">]> {
  let summary = "multiplies by a constant or by a run-time scalar";
  let description = [{
    ```mlir
    !scores = tensor<?x?xf32>
    func.func @scale(%dots: !scores, %factor: f32) -> !scores {
      %fixed = attn.scale %dots by 0.125 : !scores
      %scaled = attn.scale %fixed by %factor : !scores
      return %scaled : !scores
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, Optional<AnyFloat>:$factor,
                       OptionalAttr<F64Attr>:$constant);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $input `by` custom<Factor>($factor, $constant) attr-dict `:` type($input)
  }];
  let hasFolder = 1;
}

def Attn_MaskOp : Attn_GraphOp<"mask", [AllTypesMatch<["input", "result"]>]> {
  let summary = "hides keys from queries by setting their scores to −inf";
  let description = [{
    ```mlir
    !scores = tensor<?x?xf32>
    func.func @masks(%s: !scores, %past: index, %keep: tensor<?xi1>,
                     %bias: !scores) -> !scores {
      %0 = attn.mask %s causal top_left : !scores
      %1 = attn.mask %0 causal bottom_right : !scores
      %2 = attn.mask %1 causal offset %past : !scores
      %3 = attn.mask %2 where %keep : !scores, tensor<?xi1>
      %4 = attn.mask %3 add %bias : !scores, !scores
      return %4 : !scores
    }
    ```
  }];
  let arguments = (ins
    Attn_Tensor:$input,
    Optional<AnyTypeOf<[Index, RankedTensorOf<[I1]>, Attn_Tensor]>>:$rule,
    OptionalAttr<Attn_Alignment>:$alignment
  );
  let results = (outs Attn_Tensor:$result);
  let extraClassDeclaration = [{
    bool isCausal() { return !getRule() || getRule().getType().isIndex(); }
    bool isBoolean() {
      return getRule() && ::mlir::getElementTypeOrSelf(getRule()).isInteger(1);
    }
  }];
  let hasCustomAssemblyFormat = 1;
  let hasFolder = 1;
}

def Attn_SoftmaxOp : Attn_GraphOp<"softmax",
    [AllTypesMatch<["input", "result"]>]> {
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
}

def Attn_LogSumExpOp : Attn_GraphOp<"logsumexp", [Attn_InfersShape]> {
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

def Attn_MergeOp : Attn_GraphOp<"merge", [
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

def Attn_PagedOp : Attn_GraphOp<"paged", [Attn_InfersShape]> {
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
  let arguments = (ins Attn_Tensor:$cache, RankedTensorOf<[I32]>:$table);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $cache `,` $table attr-dict `:` functional-type(operands, results)
  }];
}

#endif // ATTN_GRAPH_OPS_TD
