# Gradients are within twice the error of PyTorch's autograd over the unfused graph.
# REQUIRES: torch
# RUN: %pytest %s

import numpy as np
import pytest
from autograd import run_passes
from numerical import open_target
from passes import Passes

from harness import ops
from harness.abi import KernelError
from harness.arrays import store
from harness.builder import (
    CLAMP,
    argument,
    call,
    fill,
    generate,
    generic,
    read,
    reduce_rows,
    sizes_of,
    where,
)
from harness.graphs import Graph
from harness.oracle import require_accurate


class Case:
    """Inputs whose dynamic sizes have names, and how each is drawn."""

    def __init__(self, folder):
        self.folder, self.inputs = folder, {}
        self.rng = np.random.default_rng(0)

    def input(self, name, dims, dtype="f32", draw=None, spread=1.0):
        sizes = [n if n.isdigit() else "?" for n in dims.split()]
        value = argument(name, "x".join([*sizes, dtype]))
        self.inputs[value] = (
            dims.split(),
            draw or (lambda shape: store(self.rng.standard_normal(shape) * spread, dtype)),
        )
        return value

    def heads(self, dtype="f32", kv_heads=2):
        q = self.input("q", "b 2 i 16", dtype, spread=0.5)
        k, v = (self.input(x, f"b {kv_heads} j {n}", dtype) for x, n in [("k", 16), ("v", 24)])
        return q, k, v

    def compile(self, *results, fuses=True):
        self.results = results
        graph = Graph.of("f", list(self.inputs), results, fuses=fuses)
        device, flags, _ = open_target("cpu", self.folder)
        self.passes = Passes("cpu", device, graph, self.folder / "f.so", flags)

    def draw(self, **sizes):
        return {
            x.key: np.asarray(draw([int(sizes.get(n, n)) for n in dims]))
            for x, (dims, draw) in self.inputs.items()
        }

    def run(self, arrays):
        rng = np.random.default_rng(1)
        return run_passes(self.passes, self.inputs, self.results, arrays, rng, [1, 3])[1]

    def check(self, *problems):
        """One scalar's error says little, so the problems are judged together."""
        problems = problems or [
            self.draw(b=b, i=i, j=j)
            for b, i, j in [(2, 70, 133), (1, 150, 40), (3, 1, 17), (1, 33, 33), (2, 5, 0)]
        ]
        gradients = list(map(self.run, problems))
        for name in gradients[0]:
            triples = zip(*(each[name] for each in gradients), strict=True)
            pooled = [np.concatenate([x.ravel() for x in arrays]) for arrays in triples]
            try:
                require_accurate(*pooled)
            except AssertionError as error:
                pytest.fail(f"d_{name}: {error}")


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


def by_pair(s, body):
    return generate(sizes_of(s), body)


def distance(i, j):
    return (j - i).to("i32").to("f32")


def test_biases_groups_and_logsumexp(case):
    q, k, v = case.heads("bf16", kv_heads=1)
    scores = ops.mask(ops.dots(q, k, grouped=True), case.input("dense", "b 2 i j", "bf16"))
    scores = ops.causal(ops.mask(scores, case.input("shared", "2 1 j")), "bottom_right")
    out = ops.matmul(ops.softmax(scores).to("bf16"), v, grouped=True)
    case.compile(out, ops.logsumexp(scores))
    case.check()


def test_learned_terms_of_scores(case):
    q, k, v = case.heads()
    table, slopes = case.input("table", "2 7"), case.input("slopes", "2", spread=0.02)
    buckets = case.input("buckets", "30", "i32", lambda n: case.rng.integers(0, 7, n, np.int32))
    gates = case.input("gates", "b 2 j")
    s = ops.softcap(ops.scale(ops.dots(q, k), case.input("scale", "")), 5)
    s = s + by_pair(s, lambda b, h, i, j: read(table, h, read(buckets, i - j, attributes=CLAMP)))
    s = s + by_pair(s, lambda b, h, i, j: read(slopes, h) * distance(i, j))
    weights = ops.softmax(ops.causal(s), case.input("sink", "2"))
    gated = generic("bhj->bhij", lambda g, w, *_: w / (1 + call("exp", -g)), gates, into=weights)
    case.compile(ops.matmul(gated, v))
    case.check()


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_layer(case, dtype):
    x = case.input("x", "b i 32", dtype)
    past = case.input("past", "", "index", lambda _: 3)
    seed = case.input("seed", "", "i64", lambda _: 7)
    frequencies = case.input("frequencies", "8", spread=0.02)

    def project(name, y):
        weight = case.input(f"w{name}", "32 32", dtype, spread=32**-0.5)
        return ops.linear(
            y, weight, *([case.input(f"b{name}", "32", dtype)] if name != "k" else [])
        )

    def prepare(name, *learned):
        heads = ops.split_heads(project(name, x), 2)
        normed = ops.norm(heads, case.input(f"n{name}", "16", dtype, spread=0.5), rms=True)
        return ops.rope(normed, "half_split", past, *learned)

    q, k, v = prepare("q", frequencies), prepare("k"), ops.split_heads(project("v", x), 2)
    weights = ops.dropout(ops.softmax(ops.causal(ops.dots(q, k))), 0.25, seed)
    joined = ops.concat_heads(ops.matmul(weights.to(dtype), v))
    normed = ops.norm(joined, case.input("gain", "32", dtype), groups=2, epsilon=0.25)
    case.compile(project("o", normed) + x)
    case.check()


def test_dense_decay_and_row_maximum(case):
    q, k, v = case.heads()
    s = ops.scale(ops.dots(q, k), call("exp", case.input("temperature", "", spread=0.1)))
    s = generic("hij->bhij", lambda d, x, *_: d * x, case.input("decay", "2 i j"), into=s)
    case.compile(ops.norm(ops.matmul(s, v), groups=2), reduce_rows("maximumf", s, -np.inf))
    # Keys that repeat tie, and share the maximum's gradient.
    tied = case.draw(b=1, i=9, j=20)
    tied["k"][:, :, 10:], tied["decay"][..., 10:] = tied["k"][:, :, :10], tied["decay"][..., :10]
    case.check(case.draw(b=2, i=70, j=90), case.draw(b=1, i=3, j=40), tied)


def test_kinks_follow_pytorch(case):
    def draw(shape):
        return case.rng.integers(-2, 3, shape).astype(np.float32)

    x, y = case.input("x", "i j", draw=draw), case.input("y", "i j", draw=draw)
    least = generic("ij->j", lambda a, *_: a, y, into=fill(9, sizes_of(y)[1:]), combine="minimumf")
    pointwise = call("maximumf", x, y) + call("maxnumf", x, y) * abs(x)
    sigmoid = 1 / (1 + call("exp", x * -100))
    results = [reduce_rows("maximumf", x, -np.inf), least, reduce_rows("mulf", y, 1)]
    case.compile(pointwise, sigmoid, *results, fuses=False)
    case.check(case.draw(i=20, j=5))


@pytest.mark.parametrize("fuses", [True, False])
def test_what_is_hidden_stays_hidden(case, fuses):
    q, k, v = case.heads("f32" if fuses else "f64")
    bias = case.input("bias", "i j", q.dtype)
    seen = case.input("seen", "i j", "i1", lambda shape: case.rng.random(shape) < 0.7)
    s = ops.mask(ops.softcap(ops.mask(ops.matmul(q, k, transposed=True), bias), 5), seen)
    case.compile(ops.matmul(ops.softmax(s), v), fuses=fuses)

    clean = case.draw(b=1, i=40, j=50)
    clean["seen"][:, 7] = clean["seen"][3] = False
    dirty = {name: array.copy() for name, array in clean.items()}
    dirty["q"][:, :, 3] = dirty["k"][:, 0, 7] = dirty["v"][:, 0, 7] = np.nan
    dirty["k"][:, 1, 7] = dirty["v"][:, 1, 7] = np.inf
    dirty["bias"][~clean["seen"]] = np.nan
    case.check(clean)
    expected, found = case.run(clean), case.run(dirty)
    for name in expected:
        np.testing.assert_allclose(found[name][0], expected[name][0], rtol=0, atol=1e-5)
    assert not found["q"][0][:, :, 3].any() and not found["k"][0][:, :, 7].any()


def test_rows_behind_a_finite_mask(case):
    """In f32 their scores are all equal, so each key has the same weight."""
    q, k, v = case.heads()
    bias = case.input("bias", "i j", draw=lambda shape: np.full(shape, -1e9, np.float32))
    case.compile(ops.matmul(ops.softmax(ops.mask(ops.dots(q, k), bias)), v))
    for ours, _, unfused in case.run(case.draw(b=1, i=20, j=30)).values():
        np.testing.assert_allclose(ours, unfused, atol=1e-5)


def test_stop_gradient_on_scores_and_wrong_sizes(case):
    q, k, v = case.heads()
    s = ops.dots(q, k)
    top = reduce_rows("maximumf", s)
    held = top.then(f"attn.stop_gradient {top} : $", lambda rows: rows.detach())
    weights = generic("bhi->bhij", lambda m, x, *_: call("exp", x - m), held, into=s)
    case.compile(ops.matmul(where(s > 0, weights, 0), v))
    case.check(case.draw(b=2, i=30, j=50))

    inputs = list(case.draw(b=1, i=4, j=5).values())
    (out,), saved = case.passes.forward(inputs)
    with pytest.raises(KernelError, match="dimension 2 of 'd_out0' is 3, but must be 4"):
        case.passes.backward([*inputs, *saved, out[:, :, :3]], 3)
    with pytest.raises(KernelError, match=r"dimension 2 of 'saved\d' is 3, but must be 4"):
        case.passes.backward([*inputs, *(x[:, :, :3] for x in saved), out], 3)


def log_gates(case):
    """Long memories or short ones, with steps that forget nothing and steps that forget all."""

    def draw(shape):
        usual = -case.rng.random(shape) * case.rng.choice([0.01, 0.3, 3])
        extreme = case.rng.choice([0, -60, -200], shape)
        return store(np.where(case.rng.random(shape) < 0.03, extreme, usual), "f32")

    return draw


def boundaries(case, problems):
    """Problems of one batch of `n` tokens in `s` sequences."""
    drawn = [case.draw(b=1, n=sum(lengths), s=len(lengths), ends=0) for lengths in problems]
    return [
        arrays | {"sequences": np.cumsum([0, *lengths], dtype=np.int32)}
        for arrays, lengths in zip(drawn, problems, strict=True)
    ]


@pytest.mark.parametrize(
    ("rule", "gate", "heads", "dtype", "is_packed"),
    [
        ("add", "b 2 n 12", (4, 2, 2), "bf16", False),
        ("add", "2 1 1", (1, 1, 2), "f32", True),
        ("delta", "b 4 n 1", (2, 2, 4), "f32", False),
        ("delta", "b 2 n 12", (4, 2, 2), "f32", True),
    ],
)
def test_recurrence(case, rule, gate, heads, dtype, is_packed):
    q, k, v = (
        case.input(name, f"b {count} n {width}", dtype, spread=0.25)
        for name, count, width in zip("qkv", heads, (12, 12, 20), strict=True)
    )
    optional = {
        "gate": case.input("gate", gate, draw=log_gates(case)),
        "beta": case.input(
            "beta", f"b {heads[2]} n", draw=lambda n: store(case.rng.random(n).round(1), "f32")
        ),
        "state": case.input("state", f"s {heads[2]} 12 20"),
    }
    if is_packed:
        optional["sequences"] = case.input("sequences", "ends", "i32", np.zeros)
        problems = boundaries(case, [(63, 0, 1, 130, 64), (5,), (0, 0)])
    else:
        problems = [case.draw(b=b, s=b, n=n) for b, n in [(2, 150), (1, 63), (1, 1), (1, 0)]]
    grouped = heads[0] > heads[2]
    case.compile(
        *ops.recurrence(q, k, v, optional, factor=0.5, delta=rule == "delta", grouped=grouped)
    )
    case.check(*problems)


def test_closed_gates_pass_no_rounding_error(case):
    q, k, v = (case.input(name, "2 n 8") for name in "qkv")
    gate = case.input("gate", "2 n 1", draw=lambda shape: np.full(shape, -30, np.float32))
    case.compile(ops.recurrence(q, k, v, {"gate": gate})[0])
    ours, exact, _ = case.run(case.draw(n=200))["gate"]
    assert np.abs(ours - exact).max() < 1e-5 * np.abs(exact).max() < 1e-15


@pytest.mark.parametrize("alignment", ["top_left", "bottom_right"])
def test_retention_with_unequal_lengths(case, alignment):
    q, k, v = case.heads()
    gamma = case.input("gamma", "2", "f64", lambda _: np.array([0.9, 1 - 2.0**-20]))
    out = ops.matmul(ops.decay(ops.dots(q, k), gamma, alignment=alignment), v)
    case.compile(ops.norm(out, case.input("weight", "24"), rms=True, epsilon=0.25))
    sizes = [(2, 70, 133), (1, 150, 40), (1, 1500, 1500), (2, 5, 0), (1, 0, 5)]
    case.check(*(case.draw(b=b, i=i, j=j) for b, i, j in sizes))


@pytest.mark.parametrize("is_packed", [False, True])
def test_convolution(case, is_packed):
    x = case.input("x", "b n 20" if is_packed else "b 20 n")
    weight = case.input("weight", "20 3")
    optional = {"bias": case.input("bias", "20"), "state": case.input("state", "s 20 4")}
    if is_packed:
        optional["sequences"] = case.input("sequences", "ends", "i32", np.zeros)
        problems = boundaries(case, [(30, 0, 1, 9), (0,)])
    else:
        problems = [case.draw(b=b, s=b, n=n) for b, n in [(2, 37), (1, 2), (1, 0)]]
    case.compile(*ops.causal_conv(x, weight, optional, dilation=2, channels_last=is_packed))
    case.check(*problems)
