"""Retention in NumPy, and its checks.

The exact result of a plain decay comes from the recurrence, one token at a time, and so shares
no equation with the chunkwise kernels.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from harness import builder, ops
from harness.arrays import Array, load, store
from harness.builder import argument, call, map_elements, read, where
from harness.graphs import EXAMPLES, Graph, example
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


def evaluate(form: Retention, x: Inputs, exact: bool) -> list[Array]:
    """The graph's results: in float64 if `exact`, else rounded as its types say."""
    if form.decay in ("op", "pow", "exp") and x["q"].shape == x["k"].shape:
        operands = [form.values[name] for name in ("queries", "k", "v", "gamma")]
        q, k, v, gamma = builder.evaluate(operands, x, exact)
        state = x["state"] if form.state else np.zeros((*k.shape[:2], form.dk, form.dv))
        run = recur if exact else partial(_in_pieces, dtype=form.dtype)
        sums, state = run(q, k, v, gamma, state.astype(q.dtype))
        x = x | {form.values["sums"].key: sums, form.values["next"].key: state}
    return form.graph.evaluate(x, exact)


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
    q, k, v = (argument(name, f"?x16x{dtype}") for name in "qkv")
    keep = argument("keep", "?x?xi1")
    dots = ops.dots(q, k)
    weights = map_elements(dots, lambda s, i, j: where(read(keep, i, call("divui", j, step)), s, 0))
    return Graph.of(f"retention-masked-{dtype}-{step}", [q, k, v, keep], [ops.matmul(weights, v)])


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


def _layer(inputs: Inputs, exact: bool) -> list[Array]:
    """The twin of examples/retention_layer.mlir."""
    x = builder.arguments_like(inputs)
    gamma = builder.constant(gammas(4), "f64")
    q, k, v = (ops.split_heads(ops.linear(x["x"], x[f"w{name}"]), 4) for name in "qkv")
    q, k = (ops.rope(heads, "interleaved", x["past"]) for heads in (q, k))
    k = ops.scale(k, 0.125)
    heads = ops.matmul(ops.decay(ops.dots(q, k), gamma), v) + ops.read_state(q, x["state"], gamma)
    normed = ops.norm(ops.concat_heads(heads), x["weight"], groups=4) + x["bias"]
    gate = ops.linear(x["x"], x["wg"])
    out = ops.linear(gate / (1 + call("exp", -gate)) * normed, x["wo"])
    return builder.evaluate([out, ops.update_state(k, v, gamma, x["state"])], inputs, exact)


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
    token = replace(NARROW, tokens="1")
    yield Check("retention/static-token", token.graph, partial(_random, token, [Shape(2, 3, 1, 1)]))
    layer = Graph("retention_layer", (EXAMPLES / "retention_layer.mlir").read_text())
    yield Check("retention/example-layer", layer, _layer_problems)
