"""Retention in NumPy, and its checks.

The exact result of a plain decay comes from the recurrence, one token at a time, and so shares
no equation with the chunkwise kernels.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from harness.arrays import Array, load, store
from harness.graphs import EXAMPLES, Graph, example, scale_for
from harness.problems import Check, Problem
from harness.retention_graphs import Retention
from harness.sampling import Sampler, Shape, lay_out
from harness.variants import Inputs

EXAMPLE_NAMES = ("retention", "retention_layer")

#: The unfused graph takes a longer sequence in pieces of this many tokens.
PIECE = 128


def gammas(heads: int) -> Array:
    """The paper's. From the 21st head on they would be 1 in f32."""
    return np.asarray(1 - np.exp2(-5.0 - np.arange(heads)))


def recur(q: Array, k: Array, v: Array, gamma: Array, state: Array) -> tuple[Array, Array]:
    out = np.empty_like(v)
    for t in range(k.shape[2]):
        state = gamma[:, None, None] * state + k[:, :, t, :, None] * v[:, :, t, None, :]
        out[:, :, t] = (q[:, :, t, None, :] @ state)[:, :, 0]
    return out, state


def _powers(gamma: Array, ages: Array) -> Array:
    """[head, *ages.shape], with 0 for a negative age."""
    table = np.power.outer(gamma, np.arange(ages.max(initial=0) + 1))
    return np.where(ages >= 0, table[:, np.maximum(ages, 0)], 0)


def _in_pieces(
    q: Array, k: Array, v: Array, gamma: Array, state: Array, dtype: str
) -> tuple[Array, Array]:
    """The graph's ops in f32, with the left side of each product rounded to `dtype`."""
    out = np.empty_like(v)
    for first in range(0, k.shape[2], PIECE):
        piece = np.s_[:, :, first : first + PIECE]
        count = k[piece].shape[2]
        rows = np.arange(count)[:, None]
        weights = q[piece] @ k[piece].swapaxes(2, 3) * _powers(gamma, rows - rows.T)
        out[piece] = load(store(weights, dtype)) @ v[piece]
        out[piece] += q[piece] @ state * _powers(gamma, rows + 1)
        aged = load(store(k[piece] * _powers(gamma, count - 1 - rows), dtype))
        state = state * _powers(gamma, np.array([[count]])) + aged.swapaxes(2, 3) @ v[piece]
        state = state.astype(np.float32)
    return out, state


def _weigh(decay: str, dots: Array, x: Inputs) -> Array:
    queries, keys = dots.shape[2:]
    ages = np.arange(queries)[:, None] - np.arange(keys)
    gamma = x["gamma"]
    match decay:
        case "dense":
            return np.asarray(dots * x["decay"])
        case "harmonic":
            return np.where(ages >= 0, dots / (abs(ages) + gamma[:, None, None]), 0)
        case "linear":
            return np.where(ages >= 0, dots, 0)
        case "strict":
            return np.where(ages > 0, dots * _powers(gamma, ages), 0)
        case "stabilised" | "absolute":
            powers = _powers(gamma, ages)
            scores = dots * powers / np.sqrt(powers.sum(-1, keepdims=True))
            sums = (abs(scores) if decay == "absolute" else scores).sum(-1, keepdims=True)
            return np.asarray(scores / np.maximum(abs(sums), 1))
    return np.asarray(dots * _powers(gamma, ages + (keys - queries) * (decay == "bottom_right")))


def _normalize(x: Array, axes: tuple[int, ...], epsilon: float = 1e-5, rms: bool = False) -> Array:
    count = max(np.prod([x.shape[axis] for axis in axes]), 1)
    centred = x if rms else x - x.sum(axes, keepdims=True) / count
    return np.asarray(centred / np.sqrt((centred**2).sum(axes, keepdims=True) / count + epsilon))


def evaluate(form: Retention, x: Inputs, exact: bool) -> list[Array]:
    """The graph's results: in float64 if `exact`, else rounded as its types say."""
    dtype = "f64" if exact else form.dtype
    real = np.float64 if exact else np.float32

    def rounded(array: Array) -> Array:
        return load(store(array, dtype)).astype(real)

    q, k, v = (np.asarray(load(x[name]), np.dtype(real).name) for name in "qkv")
    q = rounded(q * scale_for(form.dk))
    state = x["state"] if form.state else np.zeros((*k.shape[:2], form.dk, form.dv), np.float32)
    if form.decay in ("op", "pow", "exp") and q.shape == k.shape:
        operands = (q, k, v, x["gamma"], state.astype(real))
        out, state = recur(*operands) if exact else _in_pieces(*operands, dtype)
    else:
        out = rounded(_weigh(form.decay, q @ k.swapaxes(2, 3), x)) @ v
        if form.state:
            out += q @ state * _powers(x["gamma"], np.arange(q.shape[2])[:, None] + 1)
            state = _in_pieces(k, k, v, x["gamma"], state, dtype)[1]
            state = recur(k, k, v, x["gamma"], x["state"])[1] if exact else state

    out = rounded(out)
    if form.norm == "gated":
        halves = _normalize(out.reshape(*out.shape[:3], 2, form.dv // 2), (4,), 0.25, rms=True)
        out = rounded(halves.reshape(out.shape) * x["weight"]) * load(x["gate"])
    elif form.norm:
        out = _normalize(out, (2, 3) if form.norm == "tokens" else (3,))
    return [rounded(out), state][: 1 + form.state]


def draw(form: Retention, sampler: Sampler, shape: Shape) -> Inputs:
    batch = (shape.batch, shape.heads)
    # A long sequence tests most when it is remembered longest.
    choices = np.array([0.99999, 1, 0.96875, 0.75, 0.01], np.float32).astype(np.float64)
    gamma = (choices if shape.keys > 500 else sampler.rng.permutation(choices))[: shape.heads]
    dense = (*batch, shape.queries, shape.keys) if form.decay == "dense" else ()
    return {
        "q": sampler.normal((*batch, shape.queries, form.dk), form.dtype),
        "k": sampler.normal((*batch, shape.keys, form.dk), form.dtype),
        "v": sampler.normal((*batch, shape.keys, form.dv), form.dtype),
        "gamma": gammas(shape.heads) if shape.heads > 4 else gamma,
        "decay": sampler.normal(dense),
        "state": sampler.normal((*batch, form.dk, form.dv)),
        "weight": sampler.normal((form.dv,)),
        "gate": sampler.normal((*batch, shape.queries, form.dv), form.dtype),
    }


def _shapes(form: Retention, sampler: Sampler) -> Iterator[Shape]:
    """One token, ragged chunks, more queries than keys and fewer, and nothing at all."""
    tokens = sampler.integer(130, 200)
    yield from [Shape(2, 3, 1, 1), Shape(1, 2, tokens, tokens), Shape(2, 1, 3, 70)]
    yield from [Shape(1, 2, 70, 37), Shape(1, 1, 0, 0), Shape(0, 2, 5, 5)]
    if form.decay not in ("stabilised", "absolute"):
        yield from [Shape(1, 1, 5, 0), Shape(1, 1, 0, 5)]
    for _ in range(sampler.effort.shapes // 2):
        tokens = sampler.length()
        shape = Shape(sampler.integer(1, 2), sampler.integer(1, 3), tokens, tokens)
        if sampler.affordable(shape, max(form.dk, form.dv)):
            yield shape


def _random(form: Retention, shapes: Iterable[Shape], sampler: Sampler) -> Iterator[Problem]:
    for shape in shapes or _shapes(form, sampler):
        inputs = draw(form, sampler, shape)
        layouts = {name: sampler.layout() for name, array in inputs.items() if array.ndim > 1}
        notes = [f"{name} {layout}" for name, layout in layouts.items() if layout != "dense"]
        yield Problem(
            ", ".join([str(shape), f"gamma {inputs['gamma'][:4]}", *notes]),
            inputs | {name: lay_out(inputs[name], layout) for name, layout in layouts.items()},
            partial(evaluate, form, inputs),
            strided_results=sampler.integer(0, 5) == 0,
            # The power that decays a state is rounded once, and applied once for each chunk.
            largest_score=shape.keys / 128,
        )


def _just(results: list[Array], exact: bool) -> list[Array]:
    return results


def _masked_graph(dtype: str, step: int) -> Graph:
    """Products without a softmax, under a table that has an entry for each `step` keys."""
    text = f"""
    !heads = tensor<?x16x{dtype}>
    !scores = tensor<?x?xf32>
    func.func @masked(%q: !heads, %k: !heads, %v: !heads, %keep: tensor<?x?xi1>) -> !heads {{
      %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
      %weights = linalg.map ins(%dots : !scores) outs(%dots : !scores) (%s: f32, %unused: f32) {{
        %i = linalg.index 0 : index
        %j = linalg.index 1 : index
        %step = arith.constant {step} : index
        %entry = arith.divui %j, %step : index
        %seen = tensor.extract %keep[%i, %entry] : tensor<?x?xi1>
        %zero = arith.constant 0.0 : f32
        %weight = arith.select %seen, %s, %zero : f32
        linalg.yield %weight : f32
      }}
      %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
      return %out : !heads
    }}"""
    return Graph(f"retention-masked-{dtype}-{step}", text)


def _masked_problems(dtype: str, step: int, sampler: Sampler) -> Iterator[Problem]:
    """Small integers, whose sums are exact. With a `size`, the weights are past f16's range."""
    for queries, share, size in [(40, 1, 1), (40, 0.5, 1), (3, 0.5, 1), (40, 0.5, 2**8)]:
        q, k, v = (1.0 * sampler.rng.integers(-2, 3, (rows, 16)) for rows in (queries, 42, 42))
        q, k, v = q * size, k * size, v / size**2
        keep = sampler.rng.random((queries, 42 // step)) < share
        sums = np.where(keep.repeat(step, axis=1), q @ k.T, 0) @ v
        inputs = {"q": store(q, dtype), "k": store(k, dtype), "v": store(v, dtype), "keep": keep}
        yield Problem(f"{queries} queries of {size}, {share} seen", inputs, partial(_just, [sums]))


def _pitfalls(form: Retention, sampler: Sampler) -> Iterator[Problem]:
    ones = {name: store(np.ones((1, 1, 3, 1)), form.dtype) for name in "qkv"}
    inputs = ones | {"gamma": np.ones(1)}
    counts = [np.arange(1.0, 4).reshape(1, 1, 3, 1)]
    yield Problem("gamma = 1 hides the future", inputs, lambda exact: counts)
    future = inputs | {"k": store(np.reshape([1, 1, np.nan], (1, 1, 3, 1)), form.dtype)}
    future["q"] = ones["q"][:, :, :2]
    yield Problem("NaN in a future key", future, lambda exact: [counts[0][:, :, :2]])
    for bad in (np.nan, np.inf):
        future = inputs | {"v": store(np.reshape([1, 1, bad], (1, 1, 3, 1)), form.dtype)}
        sums = [np.reshape([1, 2, bad], (1, 1, 3, 1))]
        yield Problem(f"{bad} in the last value", future, partial(_just, sums))
    sizes = {"q": 1024, "k": 4096, "v": 2**-12}
    large = inputs | {name: ones[name] * size for name, size in sizes.items()}
    yield Problem("weights past f16's range", large, partial(_just, [1024 * counts[0]]))
    two = inputs | {"gamma": np.ones(2)}
    yield Problem("2 gammas for 1 head", two, re.compile(r"\b2\b.*\b1\b"))


def _rotate(heads: Array, past: int) -> Array:
    tokens, width = heads.shape[2:]
    angles = np.outer(past + np.arange(tokens), 1e4 ** -(np.arange(0, width, 2) / width))
    turned = (heads[..., ::2] + 1j * heads[..., 1::2]) * np.exp(1j * angles)
    return np.stack([turned.real, turned.imag], -1).reshape(heads.shape).astype(heads.dtype)


def _layer(x: Inputs, exact: bool) -> list[Array]:
    """The twin of examples/retention_layer.mlir."""
    real = np.float64 if exact else np.float32
    x = {name: array.astype(real) for name, array in x.items()}
    batch, tokens = x["x"].shape[:2]
    q, k, v, gate = (x["x"] @ x[f"w{name}"].T for name in "qkvg")
    q, k, v = (a.reshape(batch, tokens, 4, a.shape[2] // 4).swapaxes(1, 2) for a in (q, k, v))
    q, k = _rotate(q, int(x["past"])), _rotate(k, int(x["past"])) / 8
    heads, state = recur(q, k, v, gammas(4).astype(real), x["state"])
    normed = _normalize(heads, (3,)).swapaxes(1, 2).reshape(gate.shape) * x["weight"] + x["bias"]
    return [gate / (1 + np.exp(-gate)) * normed @ x["wo"].T, state]


def _layer_problems(sampler: Sampler) -> Iterator[Problem]:
    shapes = {"wq": (256, 256), "wk": (256, 256), "wv": (512, 256), "wg": (512, 256)}
    shapes["wo"] = (256, 512)
    weights = {name: sampler.normal(shape, deviation=1 / 16) for name, shape in shapes.items()}
    weights |= {name: sampler.normal((512,)) for name in ("weight", "bias")}
    for batch, tokens, past in [(1, 67, 0), (2, 1, 1000)]:
        inputs = weights | {
            "x": sampler.normal((batch, tokens, 256)),
            "state": sampler.normal((batch, 4, 64, 128)) * (past > 0),
            "past": np.array(past),
        }
        yield Problem(f"{tokens} tokens after {past}", inputs, partial(_layer, inputs))


FORMS = [
    Retention("op", "f32", 64, 64, state=True),
    Retention("op", "bf16", 128, 128, "norm", state=True),
    Retention("op", "f16", 40, 72, "gated", state=True),
    Retention("op", "bf16", 256, 512, "norm"),
    Retention("op", "f32", 7, 5, "tokens"),
    Retention("bottom_right", "f32", 17, 34, "gated"),
    Retention("pow", "f32", 12, 20, state=True),
    Retention("exp", "bf16", 32, 16, state=True),
    Retention("strict", "f32", 8, 8),
    Retention("linear", "f16", 16, 32),
    Retention("stabilised", "f32", 12, 24, "norm"),
    Retention("absolute", "f32", 8, 8),
    Retention("dense", "f32", 17, 34, "gated"),
    Retention("harmonic", "bf16", 64, 64, "norm"),
]

# With few states, each sequence is cut into segments: from 512 tokens on a GPU, and 4096 on a CPU.
NARROW = Retention("op", "f32", 16, 16, state=True)
LONG = {
    "segments": (NARROW, [Shape(1, 2, 1100, 1100), Shape(1, 1, 900, 600)]),
    "long-100k": (NARROW, [Shape(1, 1, 8300, 8300), Shape(1, 2, 100_000, 100_000)]),
    "long-32-heads": (replace(NARROW, dtype="bf16", norm="norm"), [Shape(1, 32, 2100, 2100)]),
}


def checks() -> Iterator[Check]:
    for form in FORMS:
        name = form.graph.name.removeprefix("retention-")
        yield Check(f"retention/{name}", form.graph, partial(_random, form, []))
    for name, (form, shapes) in LONG.items():
        yield Check(f"retention/{name}", form.graph, partial(_random, form, shapes))
    for dtype in ("f32", "f16"):
        form = Retention("op", dtype, 1, 1)
        yield Check(f"retention/pitfalls-{dtype}", form.graph, partial(_pitfalls, form))
        for step in (1, 3):
            problems = partial(_masked_problems, dtype, step)
            yield Check(f"retention/masked-{dtype}-{step}", _masked_graph(dtype, step), problems)
    for dtype in ("f32", "bf16"):
        problems = partial(_random, Retention("op", dtype, 64, 64, "norm"), [])
        yield Check(f"retention/example-{dtype}", example("retention", dtype, 64), problems)
    token = NARROW.graph.text.replace("x?x16x", "x1x16x").replace("x?x?xf32", "x1x1xf32")
    token = token.replace("tensor<?x1x16x16", "tensor<?x?x16x16")
    problems = partial(_random, NARROW, [Shape(2, 3, 1, 1)])
    yield Check("retention/static-token", Graph("retention-static-token", token), problems)
    layer = Graph("retention_layer", (EXAMPLES / "retention_layer.mlir").read_text())
    yield Check("retention/example-layer", layer, _layer_problems)
