"""Checks of attn.attention's weights, reductions, segments and epilogues.

Each has grouped heads, a causal mask, and padding keys whose data are NaN.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from harness import builder
from harness.arrays import Array, load, store
from harness.builder import Value, argument, call, where
from harness.fused import Attention, Region
from harness.graphs import Graph, scale_for
from harness.problems import Check, Problem
from harness.sampling import Sampler, Shape, lay_out

#: A form makes the results of a graph, given a way to turn an attention into values.
Build = Callable[[Attention], list[Value]]
Form = Callable[[Build, Attention], list[Value]]

PAGE = 5
TABLES = {
    "real": "?x?xi1",
    "position": "?xi64",
    "gate": "?x?x?xf32",
    "dense": "?x?xf32",
    "channels": "?xf32",
}
REAL, POSITION, GATE, DENSE, CHANNELS = (argument(*table) for table in TABLES.items())

# Ragged tiles; few queries, whose keys are split; a GPU's shares; no keys.
SHAPES = [Shape(2, 2, 70, 135), Shape(1, 2, 2, 2060), Shape(1, 4, 19, 530), Shape(1, 1, 3, 0)]


def _visible(read: Region, b: Value, _: Value, i: Value, j: Value) -> Value:
    return (j.to("i64") <= read(POSITION, i)) & read(REAL, b, j)


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + call("exp", -x))


def _shift(read: Region, x: Value, _b: Value, _h: Value, _i: Value, column: Value) -> Value:
    return x + read(CHANNELS, column)


def _gain(read: Region, x: Value, _b: Value, h: Value, i: Value, column: Value) -> Value:
    return x * _sigmoid(read(CHANNELS, column)) + (h + i).to("i32").to("f32") / 64


def gated(build: Build, base: Attention) -> list[Value]:
    """Work between the softmax and V, and a group norm."""

    def weight(read: Region, w: Value, b: Value, h: Value, i: Value, j: Value) -> Value:
        return where(read(DENSE, i, j) > -1, w * _sigmoid(read(GATE, b, h, j)), 0)

    return build(replace(base, weight=weight, epilogue=(_shift, _gain), groups=2))


def finished(build: Build, base: Attention) -> list[Value]:
    """An epilogue, a neighbourhood on a grid, and a finite mask that makes the tiler redo rows."""

    def score(read: Region, s: Value, b: Value, h: Value, i: Value, j: Value) -> list[Value]:
        return [where(i - 1 < j * 9, s, -1e4)]

    def mask(read: Region, b: Value, h: Value, i: Value, j: Value) -> Value:
        width = call("maxsi", read(POSITION, 1), 7).to("index")
        columns = abs((call("remsi", i, width) - call("remsi", j, width)).to("i32"))
        return _visible(read, b, h, i, j) & (columns < 5)

    return build(replace(base, score=score, mask=mask, epilogue=(_shift, _gain)))[:1]


def sigmoid(build: Build, base: Attention) -> list[Value]:
    """The sum of the weights, terms of the row and of the key, and an RMS norm."""

    def score(read: Region, s: Value, b: Value, h: Value, i: Value, j: Value) -> list[Value]:
        distance = (read(POSITION, i) - j.to("i64")).to("f32")
        return [_sigmoid(s + call("tanh", read(GATE, b, h, j)) - distance / 512)]

    epilogue = (_shift, _gain)
    return build(replace(base, score=score, kind="sum", epilogue=epilogue, groups=1, rms=True))


def softpick(build: Build, base: Attention) -> list[Value]:
    """A maximum alone, and then an op that reads it and reduces a second value."""
    peak = build(replace(base, v=builder.part(base.k, 3, 0, 1), kind="max"))[1]

    def score(read: Region, s: Value, b: Value, h: Value, i: Value, j: Value) -> list[Value]:
        excess = call("exp", s - read(peak, b, h, i)) - call("exp", -abs(read(peak, b, h, i)))
        return [call("maximumf", excess, 0), abs(excess)]

    tables = [*base.tables, peak]
    return [*build(replace(base, tables=tables, score=score, kind="sum", dtype="f32")), peak]


def extremes(build: Build, base: Attention) -> list[Value]:
    """Weights below and above the range of f16, and a maximum of terms that may be NaN."""

    def score(read: Region, s: Value, b: Value, h: Value, i: Value, j: Value) -> list[Value]:
        return [s * s * s * size(i), call("log", read(DENSE, i, j) + 2.8) - 9]

    def size(i: Value) -> Value:
        return where((i & 1) > 0, 1e9, 1e-12)

    epilogue = (lambda _, x, b, h, i, c: x / size(i), lambda _, x, *at: x)
    return build(replace(base, score=score, kind="max", epilogue=epilogue))


def logsumexp(build: Build, base: Attention) -> list[Value]:
    return build(replace(base, v=builder.part(base.k, 3, 0, 8)))[1:]


def mixed(segments: tuple[int, ...], kind: str, build: Build, base: Attention) -> list[Value]:
    """Several products for one score."""

    def score(_: Region, *arguments: Value) -> list[Value]:
        first, *others, _b, _h, i, j = arguments
        for other in others[1:]:
            first = first * _sigmoid(other)
        return [where(abs(i - j) < 40, first, others[0])]

    return build(replace(base, score=score, segments=segments, kind=kind))


def distance(build: Build, base: Attention) -> list[Value]:
    """A long region: the L1 distance of a query and a key."""

    def score(read: Region, _: Value, b: Value, h: Value, i: Value, j: Value) -> list[Value]:
        terms = [
            abs(read(base.q, b, h, i, c).to("f32") - read(base.k, b, 0, j, c).to("f32"))
            for c in range(int(base.q.shape[-1]))
        ]
        return [sum(terms[1:], terms[0]) * -base.scale]

    return build(replace(base, score=score, tables=[*base.tables, base.q, base.k]))[:1]


def _draw(sampler: Sampler, shape: Shape, dtype: str, dk: int, dv: int) -> dict[str, Array]:
    """The first query sees no key, and the last all that are real."""
    shared = max(shape.heads // 2, 1)
    return {
        "q": sampler.normal((shape.batch, shape.heads, shape.queries, dk), dtype),
        "k": sampler.normal((shape.batch, shared, shape.keys, dk), dtype),
        "v": sampler.normal((shape.batch, shared, shape.keys, dv), dtype),
        "real": (sampler.rng.random((shape.batch, shape.keys)) < 0.8)
        | (np.arange(shape.keys) < shape.keys * 3 // 4),
        "position": np.linspace(-1, shape.keys, shape.queries).astype(np.int64),
        "gate": sampler.normal((shape.batch, shape.heads, shape.keys)),
        "dense": sampler.normal((shape.queries, shape.keys)),
        "channels": sampler.normal((dv,)),
    }


def _poison(inputs: dict[str, Array], dtype: str) -> dict[str, Array]:
    real = inputs["real"][:, None]
    poisoned = {x: store(np.where(real[..., None], load(inputs[x]), np.nan), dtype) for x in "kv"}
    return inputs | poisoned | {"gate": store(np.where(real, inputs["gate"], np.nan), "f32")}


def _page(inputs: dict[str, Array]) -> dict[str, Array]:
    """The pages lie in reverse order."""
    batch, heads, keys, _ = inputs["k"].shape
    count = batch * keys // PAGE

    def cache(x: Array) -> Array:
        pages = x.reshape(batch, heads, keys // PAGE, PAGE, x.shape[-1]).swapaxes(1, 2)
        return pages.reshape(count, heads, PAGE, x.shape[-1])[::-1].copy()

    table = np.arange(count, dtype=np.int32)[::-1].reshape(batch, keys // PAGE).copy()
    return inputs | {"k": cache(inputs["k"]), "v": cache(inputs["v"]), "pages": table}


def _check(name: str, form: Form, dtype: str, dk: int, dv: int, paged: bool = False) -> Check:
    widths = {"q": dk, "k": dk, "v": dv}
    q, k, v = (argument(x, f"?x?x?x{width}x{dtype}") for x, width in widths.items())
    tables = [REAL, POSITION, GATE, DENSE, CHANNELS]
    pages = [argument("pages", "?x?xi32")] * paged
    base = Attention(q, k, v, scale_for(dk), tables, _visible, epilogue_tables=[CHANNELS])
    base = replace(base, pages=pages[0]) if paged else base
    name = f"{name}-{dtype}-d{dk}v{dv}" + "-paged" * paged
    graph = Graph.of(name, [q, k, v, *tables, *pages], form(Attention.fused, base))
    expected = partial(builder.evaluate, form(Attention.plain, base))

    def problems(sampler: Sampler) -> Iterator[Problem]:
        for shape in SHAPES:
            clean = _draw(sampler, shape, dtype, dk, dv)
            # Clean data keep a GPU on its fast path.
            for note, inputs in [("", clean), (", NaN", _poison(clean, dtype))]:
                own, model = (_page(x) if paged else x for x in (inputs, clean))
                laid = {x: lay_out(own[x], sampler.layout()) for x in ("q", "k", "v", "dense")}
                yield Problem(f"{shape}{note}", own | laid, partial(expected, model), False, 8)

    return Check(f"forms/{name}", graph, problems)


def checks() -> list[Check]:
    return [
        _check("gated", gated, "f32", 17, 22),
        _check("gated", gated, "bf16", 32, 32, paged=True),
        _check("finished", finished, "f16", 16, 8),
        _check("sigmoid", sigmoid, "f32", 16, 7, paged=True),
        _check("sigmoid", sigmoid, "bf16", 64, 64),
        _check("softpick", softpick, "f32", 20, 16),
        _check("softpick", softpick, "bf16", 32, 16),
        _check("extremes", extremes, "f16", 16, 16),
        _check("logsumexp", logsumexp, "bf16", 16, 16),
        _check("mixed", partial(mixed, (3, 72, 5, 16), "softmax"), "f32", 96, 16),
        _check("mixed", partial(mixed, (32, 32), "none"), "bf16", 64, 16, paged=True),
        _check("mixed", partial(mixed, (7, 20, 13), "sum"), "bf16", 40, 8),
        _check("distance", distance, "bf16", 64, 16),
    ]
