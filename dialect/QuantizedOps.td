// Level 1: quantised numbers. Spec.md has each op's semantics and numbered
// constraints.

#ifndef ATTN_QUANTIZED_OPS_TD
#define ATTN_QUANTIZED_OPS_TD

include "dialect/LayerOps.td"

def Attn_Numbers : RankedTensorOf<[I8, F8E4M3FN, F8E5M2]>;
def Attn_Scales : AnyTypeOf<[F32, Attn_Tensor]>;
def Attn_ZeroPoints : RankedTensorOf<[I8, F16, BF16, F32, F64]>;

def Attn_DequantizeOp
    : Attn_ShorthandOp<"dequantize", [AttrSizedOperandSegments]> {
  let summary = "gives (number − zero) · scale";
  let description = [{
    The format is `int8`, `uint8`, `int4`, `uint4`, `f8E4M3FN`, `f8E5M2`, `q8_0`
    or `q4_0`. The shapes of `scale` and `zero` divide the result's. An attention
    or a projection computes the result as it loads it, and stores no copy.

    ```mlir
    !numbers = tensor<8x?x32xi8>
    !scales = tensor<8x?x2xf16>
    !keys = tensor<8x?x64xf32>
    func.func @keys(%numbers: !numbers, %scales: !scales) -> !keys {
      %keys = attn.dequantize int4 %numbers scale %scales
          : (!numbers, !scales) -> !keys
      return %keys : !keys
    }
    ```
  }];
  let arguments = (ins
    StrAttr:$format,
    Attn_Numbers:$numbers,
    Optional<Attn_Scales>:$scale,
    Optional<Attn_ZeroPoints>:$zero,
    OptionalAttr<DenseI64ArrayAttr>:$block
  );
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    custom<FormatName>($format) $numbers (`scale` $scale^)? (`zero` $zero^)?
    (`block` $block^)? attr-dict `:` functional-type(operands, results)
  }];
}

def Attn_QuantizeOp : Attn_GraphOp<"quantize",
    [Attn_Decomposes, AttrSizedOperandSegments]> {
  let summary = "rounds to the numbers of a format, by scales that it takes or finds";
  let description = [{
    The inverse of `attn.dequantize`. With `symmetric` it finds a scale for each
    `block`, and with `asymmetric` a zero point too. They follow the numbers
    among the results.

    ```mlir
    !keys = tensor<8x?x64xf32>
    !numbers = tensor<8x?x32xi8>
    !scales = tensor<8x?x2xf16>
    func.func @store(%keys: !keys) -> (!numbers, !scales) {
      %numbers, %scales = attn.quantize int4 %keys symmetric block [32]
          : (!keys) -> (!numbers, !scales)
      return %numbers, %scales : !numbers, !scales
    }
    ```
  }];
  let arguments = (ins
    StrAttr:$format,
    Attn_Tensor:$input,
    Optional<Attn_Scales>:$scale,
    Optional<Attn_ZeroPoints>:$zero,
    UnitAttr:$symmetric,
    UnitAttr:$asymmetric,
    OptionalAttr<DenseI64ArrayAttr>:$block
  );
  let results = (outs Attn_Numbers:$numbers, Variadic<Attn_ZeroPoints>:$found);
  let assemblyFormat = [{
    custom<FormatName>($format) $input (`scale` $scale^)? (`zero` $zero^)?
    (`symmetric` $symmetric^)? (`asymmetric` $asymmetric^)? (`block` $block^)?
    attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    bool isShorthand() { return true; }
    /// How many results follow the numbers.
    unsigned countFound() { return getAsymmetric() ? 2 : getSymmetric(); }
  }];
  let hasVerifier = 1;
}

#endif // ATTN_QUANTIZED_OPS_TD
