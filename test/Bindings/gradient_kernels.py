# RUN: %pytest %s
"""attnc.compile(..., gradient=True)"""

from pathlib import Path

import numpy as np
import pytest

import attnc

GRAPH = """
!x = tensor<?x4xf32>
func.func @f(%x: !x, %w: tensor<4x4xf32>, %s: f32, %n: index) -> (!x, !x) {
  %y = attn.linear %x, %w : (!x, tensor<4x4xf32>) -> !x
  %z = attn.scale %y by %s : !x
  return %z, %x : !x, !x
}"""


def test_chosen_gradients():
    f = attnc.compile(GRAPH, gradient=True, wrt=["s", 1], of=[0])
    x, w, dz = np.random.default_rng(0).standard_normal((3, 4, 4), np.float32)
    outputs = f.forward(x, w, 2.0, 0)
    assert f.saved == (2,) and [y.name for y in f.backward.outputs] == ["d_w", "d_s"]
    dw, ds = f.backward(x, w, 2.0, 0, outputs[2], d_out0=dz)
    np.testing.assert_allclose(dw, 2 * dz.T @ x, atol=1e-5)
    np.testing.assert_allclose(ds, (dz * (x @ w.T)).sum(), atol=1e-5)
    assert attnc.compile(GRAPH, gradient=True, wrt=["x"]).saved == ()


def test_wrong_requests():
    with pytest.raises(attnc.CompileError, match="no gradient for the argument 'n'"):
        attnc.compile(GRAPH, gradient=True, wrt=["n"])
    for names in ([], "x"):
        with pytest.raises(TypeError, match="list of one or more names"):
            attnc.compile(GRAPH, gradient=True, wrt=names)


def test_a_scatter_that_adds():
    """To test each edge against each node would take hours."""
    send = attnc.compile(Path(__file__).parent / "Inputs/scatter.mlir", gradient=True)
    rng = np.random.default_rng(0)
    nodes, edges, d_out = rng.integers(-3, 4, (3, 2**20, 4)).astype(np.float32)
    sources, targets = rng.integers(2**20, size=(2, 2**20))
    outputs = send.forward(nodes, edges, sources, targets)
    saved = [outputs[i] for i in send.saved]
    d_nodes, d_edges = send.backward(nodes, edges, sources, targets, *saved, d_out)
    np.testing.assert_array_equal(d_edges, d_out[targets] * nodes[sources])
    np.add.at(d_out, sources, d_out[targets] * edges)
    np.testing.assert_array_equal(d_nodes, d_out)
