// Level 1: the ops that act on each score alone. Spec.md has each op's semantics
// and numbered constraints.

#ifndef ATTN_POINTWISE_OPS_TD
#define ATTN_POINTWISE_OPS_TD

include "dialect/GraphOps.td"

class Attn_PointwiseOp<string mnemonic, list<Trait> traits = []>
    : Attn_GraphOp<mnemonic, [AllTypesMatch<["input", "result"]>,
        DeclareOpInterfaceMethods<Attn_Pointwise>] # traits>;

def Attn_ScaleOp : Attn_PointwiseOp<"scale", [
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
  let hasVerifier = 1;
  let hasFolder = 1;
}

def Attn_SoftcapOp : Attn_PointwiseOp<"softcap"> {
  let summary = "keeps scores between −cap and cap: cap · tanh(score / cap)";
  let description = [{
    ```mlir
    func.func @cap(%scores: tensor<?x?xf32>) -> tensor<?x?xf32> {
      %capped = attn.softcap %scores at 30.0 : tensor<?x?xf32>
      return %capped : tensor<?x?xf32>
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, F64Attr:$cap);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "$input `at` $cap attr-dict `:` type($input)";
  let hasVerifier = 1;
}

def Attn_MaskOp : Attn_PointwiseOp<"mask"> {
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
    bool needsCoordinates() { return isCausal(); }
    bool hidesElements() { return true; }
  }];
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
  let hasFolder = 1;
}

#endif // ATTN_POINTWISE_OPS_TD
