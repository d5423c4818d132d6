# RUN: %pytest %s
"""Quantised tensors as callers hold them, and caches that are updated in place."""

import ml_dtypes
import numpy as np
import pytest

import attnc
from harness import quantized
from harness.graphs import EXAMPLES
from harness.sampling import Shape

GRAPH = """
func.func @f(%a: tensor<?xf8E4M3FN>, %packed: tensor<2xi8>, %signed: tensor<2xi8>)
    -> (tensor<?xf8E5M2>, tensor<4xf32>, tensor<2xf32>) {
  %wide = arith.extf %a : tensor<?xf8E4M3FN> to tensor<?xf32>
  %b = arith.truncf %wide : tensor<?xf32> to tensor<?xf8E5M2>
  %x = attn.dequantize uint4 %packed : (tensor<2xi8>) -> tensor<4xf32>
  %y = attn.dequantize int8 %signed : (tensor<2xi8>) -> tensor<2xf32>
  return %b, %x, %y : tensor<?xf8E5M2>, tensor<4xf32>, tensor<2xf32>
}"""
SMALL = np.array([1.125, -448, 0.3], ml_dtypes.float8_e4m3fn)
PACKED, SIGNED = np.uint8([0xF1, 0x08]), np.int8([-1, 2])


@pytest.fixture(scope="module")
def kernel():
    return attnc.compile(GRAPH)


def test_numpy_and_either_sign(kernel):
    for packed in (PACKED, PACKED.view(np.int8)):
        b, x, y = kernel(SMALL[::-1], packed, SIGNED)
        assert b.dtype == ml_dtypes.float8_e5m2
        assert (b.tolist(), x.tolist(), y.tolist()) == ([0.3125, -448, 1], [1, 15, 8, 0], [-1, 2])
    with pytest.raises(ValueError, match="'signed' has dtype u8; expected i8"):
        kernel(SMALL, PACKED, PACKED)
    with pytest.raises(ValueError, match="'a' has dtype f8E5M2; expected f8E4M3FN"):
        kernel(b, PACKED, SIGNED)
    with pytest.raises(ValueError, match="'packed' has dtype f8E4M3FN; expected i8"):
        kernel(SMALL, SMALL[:2], SIGNED)


def test_pytorch(kernel):
    torch = pytest.importorskip("torch")
    small = torch.tensor([1.125, -448]).to(torch.float8_e4m3fn)
    b, _, _ = kernel(small, torch.from_numpy(PACKED), SIGNED)
    assert b.dtype == torch.float8_e5m2
    assert b.float().tolist() == [1, -448]


@pytest.mark.parametrize(("name", "ragged"), [("uint4-block", True), ("q8_0", False), ("", False)])
def test_caches_are_updated_in_place(name, ragged):
    """The last is the example."""
    scheme = quantized.SCHEMES[name or "int8-token"]
    graph = quantized.step(scheme, "f32", 64, ragged=ragged)
    kernel = attnc.compile(graph.text if name else EXAMPLES / "quantized_cache.mlir")
    inputs = quantized.step_inputs(
        np.random.default_rng(0), scheme, "f32", 64, Shape(2, 2, 3, 40), ragged
    )
    expected = graph.evaluate(inputs, exact=True)
    caches = {x: inputs[x] for x in graph.arguments if x[0] in "kv"}
    held = {x: y.view(np.uint8) if name and y.itemsize == 1 else y for x, y in caches.items()}
    out = np.empty_like(inputs["q"])
    kernel(*((inputs | held)[x.name] for x in kernel.inputs), out=(out, *held.values()))
    np.testing.assert_allclose(out, expected[0], atol=1e-5)
    for cache, right in zip(caches.values(), expected[1:], strict=True):
        np.testing.assert_array_equal(cache, right)


def test_blocks_are_checked_at_each_call():
    kernel = attnc.compile("""
    func.func @f(%n: tensor<?x2xi8>, %s: tensor<?x1xf32>) -> tensor<?x2xf32> {
      %x = attn.dequantize int8 %n scale %s block [4, 2]
          : (tensor<?x2xi8>, tensor<?x1xf32>) -> tensor<?x2xf32>
      return %x : tensor<?x2xf32>
    }""")
    numbers, scales = np.ones((8, 2), np.int8), np.float32([[2], [3]])
    assert kernel(numbers, scales)[:, 1].tolist() == [2] * 4 + [3] * 4
    with pytest.raises(ValueError, match="dimension 0 of 'n' is 7, which blocks of 4 do not fill"):
        kernel(numbers[:7], scales)
    with pytest.raises(ValueError, match="dimension 0 of 's' is 2, but should be 1"):
        kernel(numbers[:4], scales)
