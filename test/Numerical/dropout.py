# attn.dropout has one pattern on every path, and that pattern looks random.
# RUN: %simulate %pytest %s

import numpy as np
import pytest
from numerical import open_target

from harness import ops
from harness.abi import KernelError
from harness.builder import argument, reshape, sizes_of, static, transpose
from harness.calls import Call
from harness.graphs import Graph
from harness.oracle import dropout_keeps

SEED, RATE = argument("seed", "i64"), argument("rate", "f32")


@pytest.fixture
def check(tmp_path):
    """Compiles a graph, and gives a function that compares it with its twin."""

    def build(inputs, result, target="cpu", *flags, fuses=True):
        graph = Graph.of("f", inputs, [result], fuses=fuses)
        device, own, _ = open_target(target, tmp_path)
        graph.compile(tmp_path / "f.so", [*own, *flags])

        def run(*arrays):
            given = {x.key: np.asarray(a) for x, a in zip(inputs, arrays, strict=True)}
            with device.scope():
                call = Call(device, str(tmp_path / "f.so"), "f", [*given.values()], 1, False)
                (ours,) = call.run(2)
            np.testing.assert_allclose(ours, graph.evaluate(given, True)[0], atol=1e-5)

        return run

    return build


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "way", [["cpu"], ["cpu", "--schedule=query_tile=32,key_tile=48"], ["sm_80"]], ids=" ".join
)
def test_fused(check, way):
    q, k = argument("q", "?x?x?x16xf32"), argument("k", "?x?x?x16xf32")
    weights = ops.softmax(ops.causal(ops.dots(q, k, grouped=True), "bottom_right"))
    result = ops.matmul(ops.dropout(weights, RATE, SEED), k, grouped=True)
    run = check([q, k, RATE, SEED], result, *way)
    for queries, keys, rate, seed in (70, 99, 0.3, 1), (1, 2100, 0.5, -(2**63)), (9, 9, 1, 2):
        run(normal(2, 2, queries, 16) / 4, normal(2, 1, keys, 16), np.float32(rate), seed)
    with pytest.raises(KernelError, match=r"the rate -0.5 is not in \[0, 1\]"):
        run(normal(1, 1, 1, 16), normal(1, 1, 1, 16), np.float32(-0.5), 0)


@pytest.mark.parametrize("shape", [(37,), (3, 1, 5, 21)])
def test_alone(check, shape):
    x = argument("x", "?x" * len(shape) + "f32")
    check([x, SEED], ops.dropout(x, 0.25, SEED))(normal(*shape), 2**40 + 3)


@pytest.mark.parametrize("view", ["folded", "permuted", "transposed"])
def test_views_of_the_weights_keep_their_own_pattern(check, view):
    q = argument("q", "2x3x?x16xf32")
    weights, groups = ops.softmax(ops.dots(q, q)), [[0, 1], [2], [3]]
    if view == "folded":
        folded = reshape(weights, groups, [static(6), *sizes_of(weights)[2:]])
        dropped = reshape(ops.dropout(folded, 0.5, SEED), groups, sizes_of(weights))
    else:
        order = [1, 0, 2, 3] if view == "permuted" else [0, 1, 3, 2]
        dropped = transpose(ops.dropout(transpose(weights, order), 0.5, SEED), order)
    check([q, SEED], ops.matmul(dropped, q))(normal(2, 3, 21, 16) / 4, 5)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_statistics(rate):
    """Of the oracle, to which the tests above tie the kernels. Each score is a standard normal."""
    keeps = np.stack([dropout_keeps((4, 256, 1024), rate, seed) for seed in range(4)])
    x = ((keeps - (1 - rate)) / np.sqrt(rate * (1 - rate))).astype(np.float32)

    def score(terms):
        return abs(terms.sum(dtype=np.float64)) / np.sqrt(terms.size)

    assert score(x) < 4.5
    for axis, length in enumerate(x.shape):  # Seeds, heads, rows and keys.
        y = np.moveaxis(x, axis, 0)
        for lag in (n for n in (1, 2, 3, 8, 64, 128) if n < length):
            assert score(y[lag:] * y[:-lag]) < 4.5, (axis, lag)
    # A pattern that is a row's bit plus a column's would pass the rest, but not this.
    assert score(x[..., 1:, 1:] * x[..., :-1, 1:] * x[..., 1:, :-1] * x[..., :-1, :-1]) < 4.5
    for sums in x.sum(-1) / 32, x.sum((0, 1, 2)) / 64:
        assert abs(sums.var() - 1) < 4.5 * np.sqrt(2 / sums.size)
