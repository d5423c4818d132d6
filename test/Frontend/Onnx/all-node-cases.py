# The onnx package's cases for all other operators. They take minutes, so they run with the large
# tests. A case may be refused for an operator, a mode, a type or an opset that we lack.
# REQUIRES: large
# RUN: %pytest %s

import re

import node_cases
import pytest

from harness.graphs import CompileError

MODULES = """
abs add and_ argmax argmin attention bitwiseand bitwisenot bitwiseor bitwisexor cast castlike ceil
clip concat constant constantofshape cos cumsum div dropout einsum elu equal erf exp expand expm1
flatten floor gather gatherelements gathernd geglu gelu gemm greater greater_or_equal
groupnormalization hardsigmoid hardswish identity instance_normalization isinf isnan
layernormalization leakyrelu less less_or_equal log log1p logsoftmax lpnormalization matmul max mean
min mish mod mul neg not_ or_ pad pow rangeop reciprocal reducel1 reducel2 reducemax reducemean
reducemin reduceprod reducesum reducesumsquare relu reshape rmsnormalization rotaryembedding round
shape sigmoid sign sin size slice softmax softplus split sqrt squeeze sub sum swiglu swish tanh
tensorscatter tile transpose trilu unsqueeze where xor
batch_normalization causal_conv_with_state conv cumprod flexattention linear_attention matmulinteger
scatterelements scatternd dequantizelinear dynamicquantizelinear quantizelinear
"""
CASES = node_cases.collect(*MODULES.split())
LACKING = (
    "data type .* not supported|must be a tensor|operators are not supported|has opset"
    "|only inference|no reduction 'mean'|must fill whole bytes"
)


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    try:
        pairs = node_cases.run(CASES[name], tmp_path)
    except CompileError as error:
        if not re.search(LACKING, str(error)):
            raise
        pytest.skip(str(error))
    for got, expected in pairs:
        # Some cases ask for more than rounding each op of their own model would give.
        node_cases.compare(CASES[name], got, expected, roundings=1)
