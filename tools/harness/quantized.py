"""Attention over quantised caches, and projections by quantised weights, in every format.

graph = attention(SCHEMES["int8-token"], "f32", 128)
inputs = attention_inputs(rng, SCHEMES["int8-token"], "f32", 128, Shape(1, 8, 1, 4096))
expected = graph.evaluate(inputs, exact=True)
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from harness import formats, ops
from harness.arrays import Array, store
from harness.builder import Dims, Value, argument, evaluate, named
from harness.graphs import EXAMPLES, Graph, scale_for
from harness.problems import Check, Problem
from harness.sampling import Sampler, Shape, lay_out

Arrays = dict[str, Array]
EXAMPLE_NAME = "quantized_cache"


@dataclass(frozen=True)
class Scheme:
    """A way to store a tensor, as its parts: numbers, then any scales, then any zero points."""

    format: str
    #: As the ops take it, but cut to the tensor's rank. 0 is a whole dimension.
    block: tuple[int, ...] = ()
    scale_type: str = "f32"
    zero_type: str = ""

    @property
    def is_by_token(self) -> bool:
        """Whether each token has scales of its own, which are appended and paged with it."""
        return len(self.block) <= 1

    def quantize(self, x: Value) -> list[Value]:
        if not self.block:
            return [formats.quantize(self.format, x)]
        block = self.block[-len(x.shape) :]
        return formats.quantize_blocks(self.format, x, block, self.scale_type, self.zero_type)

    def dequantize(self, parts: Sequence[Value], dtype: str) -> Value:
        block = self.block[-len(parts[0].shape) :] or None
        return formats.dequantize(self.format, *parts, dtype=dtype, block=block)

    def arguments(self, name: str, dims: Dims) -> list[Value]:
        """The parts of floats of the shape `dims`."""
        parts = self.quantize(named(name, dims, "f32"))
        suffixes = ["", "_scale", "_zero"]
        return [named(name + s, x.dims, x.dtype) for s, x in zip(suffixes, parts, strict=False)]

    def store(self, name: str, floats: Array) -> Arrays:
        """Arrays for those arguments."""
        parts = self.quantize(named(name, floats.shape, "f32"))
        arrays = evaluate(parts, {name: floats}, exact=False)
        return {
            x.key: store(array, x.dtype) if x.is_float else array
            for x, array in zip(self.arguments(name, floats.shape), arrays, strict=True)
        }


TENSOR, HEAD, TOKEN, CHANNEL = (0, 0, 0, 0), (0, 1, 0, 0), (0,), (0, 1, 0, 1)
SCHEMES = {
    "int8-tensor": Scheme("int8", TENSOR),
    "int8-head": Scheme("int8", HEAD),
    "int8-channel": Scheme("int8", CHANNEL),
    "int8-token": Scheme("int8", TOKEN),
    "int8-block": Scheme("int8", (32,), "f16"),
    "uint8-token": Scheme("uint8", TOKEN, "f32", "i8"),
    "int4-token": Scheme("int4", TOKEN, "bf16"),
    "int4-block": Scheme("int4", (32,), "f16"),
    "uint4-block": Scheme("uint4", (32,), "f32", "i8"),
    "uint4-block16": Scheme("uint4", (16,), "f16", "f16"),
    "e4m3-tensor": Scheme("f8E4M3FN", TENSOR),
    "e4m3-token": Scheme("f8E4M3FN", TOKEN),
    "e5m2-head": Scheme("f8E5M2", HEAD),
    "q8_0": Scheme("q8_0"),
    "q4_0": Scheme("q4_0"),
}


def _name(kind: str, scheme: Scheme, *traits: object) -> str:
    known = (name for name, own in SCHEMES.items() if own == scheme)
    own = [scheme.format, *map(str, scheme.block), scheme.scale_type, scheme.zero_type]
    return "-".join([kind, next(known, "_".join(own)), *map(str, traits)])


def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Floats whose rows and blocks need different scales and zero points."""
    rows = rng.uniform(0.5, 1.5, (*shape[:-1], 1)).astype(np.float32)
    return np.asarray(rng.standard_normal(shape, np.float32) * rows + rows - 1)


def _attend(q: Value, k: Value, v: Value, past: Value) -> Value:
    scores = ops.scale(ops.dots(q, k, grouped=True), scale_for(int(q.shape[-1])))
    return ops.matmul(ops.softmax(ops.causal(scores, past)), v, grouped=True)


def _caches(scheme: Scheme, widths: Sequence[int]) -> list[list[Value]]:
    pairs = zip("kv", widths, strict=True)
    return [scheme.arguments(name, ["?", "?", "?", width]) for name, width in pairs]


def attention(scheme: Scheme, dtype: str, dk: int, dv: int = 0, *, page: int = 0) -> Graph:
    """Causal attention, with grouped heads, by queries that follow `past` keys of a cache."""
    q, past = argument("q", f"?x?x?x{dk}x{dtype}"), argument("past", "index")
    rows = page or "?"
    caches = [scheme.arguments(x, ["?", "?", rows, n]) for x, n in [("k", dk), ("v", dv or dk)]]
    k, v = (scheme.dequantize(parts, dtype) for parts in caches)
    tables = [argument("table", "?x?xi32")] if page else []
    if page:
        k, v = ops.paged(k, tables[0]), ops.paged(v, tables[0])
    name = _name(f"paged{page}" if page else "cache", scheme, dtype, f"d{dk}v{dv or dk}")
    return Graph.of(name, [q, *caches[0], *caches[1], *tables, past], [_attend(q, k, v, past)])


def attention_inputs(
    rng: np.random.Generator,
    scheme: Scheme,
    dtype: str,
    dk: int,
    shape: Shape,
    dv: int = 0,
    *,
    page: int = 0,
    group: int = 1,
    spare: int = 0,
) -> Arrays:
    """`shape` has the cache's heads, which `group` queries share, and `spare` more rows."""
    rows = shape.keys + spare
    slots = -(-rows // page) if page else 0
    outer = (
        (shape.batch * slots + 1, shape.heads, page) if page else (shape.batch, shape.heads, rows)
    )
    q = rng.standard_normal((shape.batch, shape.heads * group, shape.queries, dk), np.float32)
    inputs = {"q": store(q, dtype), "past": np.array(shape.keys - shape.queries, np.int64)}
    if page:
        inputs["table"] = rng.permutation(outer[0])[1:].reshape(shape.batch, slots).astype(np.int32)
    for name, width in [("k", dk), ("v", dv or dk)]:
        inputs |= scheme.store(name, draw(rng, (*outer, width)))
    return inputs


def _spoil_spare_rows(inputs: Mapping[str, Array], scheme: Scheme, keys: int) -> Arrays:
    """Bytes that are all ones make NaN of every float in the rows that no query sees."""
    spoiled = {name: array.copy() for name, array in inputs.items()}
    for name, array in spoiled.items():
        if name[0] not in "kv" or ("_" in name and not scheme.is_by_token):
            continue
        bits = array.view(f"i{array.itemsize}")
        if "table" not in inputs:
            bits[:, :, keys:] = -1
            continue
        page = array.shape[2]
        for row in range(keys, inputs["table"].shape[1] * page):
            bits[inputs["table"][:, row // page], :, row % page] = -1
    return spoiled


def _in_random_layouts(sampler: Sampler, label: str, inputs: Arrays) -> tuple[str, Arrays]:
    layouts = {name: sampler.layout() for name, array in inputs.items() if array.ndim > 1}
    notes = [f"{name} {layout}" for name, layout in layouts.items() if layout != "dense"]
    moved = {name: lay_out(inputs[name], layout) for name, layout in layouts.items()}
    return ", ".join([label, *notes]), inputs | moved


def attention_check(scheme: Scheme, dtype: str, dk: int, dv: int = 0, *, page: int = 0) -> Check:
    graph = attention(scheme, dtype, dk, dv, page=page)

    def problems(sampler: Sampler) -> Iterator[Problem]:
        for number, shape in enumerate(sampler.shapes(max(dk, dv))):
            group, spare = sampler.integer(1, 4), sampler.integer(1, 20)
            inputs = attention_inputs(
                sampler.rng, scheme, dtype, dk, shape, dv, page=page, group=group, spare=spare
            )
            label = f"{shape}, groups of {group}"
            given = _spoil_spare_rows(inputs, scheme, shape.keys)
            if number > 1:
                label, given = _in_random_layouts(sampler, label, given)
            yield Problem(label, given, partial(graph.evaluate, inputs), largest_score=4)

    return Check(f"quantized/{graph.name}", graph, problems)


def step(scheme: Scheme, dtype: str, width: int, *, ragged: bool = False) -> Graph:
    """Quantises new keys and values, appends them, attends, and returns the caches too.

    If `ragged`, each sequence has its own `past`.
    """
    q, *rows = (argument(x, f"?x?x?x{width}x{dtype}") for x in ("q", "new_k", "new_v"))
    past, offset = argument("past", "?xi32" if ragged else "index"), argument("offset", "index")
    caches = _caches(scheme, [width, width])
    updated, restored = [], []
    for new, parts in zip(rows, caches, strict=True):
        if scheme.is_by_token:
            own = [
                ops.append(*pair, past) for pair in zip(scheme.quantize(new), parts, strict=True)
            ]
        else:
            own = [ops.append(formats.quantize(scheme.format, new, *parts[1:]), parts[0], past)]
        updated += own
        restored.append(scheme.dequantize([*own, *parts[len(own) :]], dtype))
    inputs = [q, *rows, *caches[0], *caches[1], past, offset]
    name = _name("ragged" if ragged else "step", scheme, dtype, f"d{width}")
    return Graph.of(name, inputs, [_attend(q, restored[0], restored[1], offset), *updated])


def step_inputs(
    rng: np.random.Generator, scheme: Scheme, dtype: str, width: int, shape: Shape, ragged: bool
) -> Arrays:
    inputs = attention_inputs(rng, scheme, dtype, width, shape, group=2, spare=3)
    inputs["offset"] = inputs["past"]
    if ragged:
        inputs["past"] = rng.integers(0, inputs["past"] + 1, shape.batch, np.int32)
    for name in ("new_k", "new_v"):
        inputs[name] = store(draw(rng, (shape.batch, shape.heads, shape.queries, width)), dtype)
    return inputs


def step_check(scheme: Scheme, dtype: str, width: int, *, ragged: bool = False) -> Check:
    graph = step(scheme, dtype, width, ragged=ragged)

    def problems(sampler: Sampler) -> Iterator[Problem]:
        for shape in [Shape(2, 2, 1, 150), Shape(3, 1, 19, 40), Shape(1, 2, 0, 5)]:
            inputs = step_inputs(sampler.rng, scheme, dtype, width, shape, ragged)
            label, given = _in_random_layouts(sampler, str(shape), inputs)
            yield Problem(label, given, partial(graph.evaluate, inputs), largest_score=4)

    return Check(f"quantized/{graph.name}", graph, problems)


def round_trip_check(scheme: Scheme, width: int) -> Check:
    """V is quantised and restored in one graph, with the same rounded scales both times."""
    q, k, v = (argument(name, f"?x?x?x{width}xf32") for name in "qkv")
    past = argument("past", "index")
    result = _attend(q, k, scheme.dequantize(scheme.quantize(v), "f32"), past)
    graph = Graph.of(_name("round-trip", scheme), [q, k, v, past], [result])

    def problems(sampler: Sampler) -> Iterator[Problem]:
        for queries in (1, 40):
            inputs = {name: draw(sampler.rng, (2, 2, 40, width)) for name in "kv"}
            inputs |= {"q": sampler.normal((2, 2, queries, width)), "past": np.array(40 - queries)}
            yield Problem(
                f"{queries} queries", inputs, partial(graph.evaluate, inputs), largest_score=8
            )

    return Check(f"quantized/{graph.name}", graph, problems)


def projection(scheme: Scheme, dtype: str, outputs: int, depth: int) -> Graph:
    """x Wᵀ + bias. A token's scales are here those of a row of W."""
    x, bias = argument("x", f"?x?x{depth}x{dtype}"), argument("bias", f"{outputs}x{dtype}")
    parts = scheme.arguments("w", [outputs, depth])
    y = ops.linear(x, scheme.dequantize(parts, dtype), bias)
    return Graph.of(_name("linear", scheme, dtype, f"{outputs}x{depth}"), [x, *parts, bias], [y])


def projection_inputs(
    rng: np.random.Generator, scheme: Scheme, dtype: str, outputs: int, depth: int, tokens: int
) -> Arrays:
    return {
        "x": store(rng.standard_normal((1, tokens, depth), np.float32), dtype),
        "bias": store(rng.standard_normal(outputs, np.float32), dtype),
        **scheme.store("w", draw(rng, (outputs, depth)) * depth**-0.5),
    }


def projection_check(scheme: Scheme, dtype: str, outputs: int, depth: int) -> Check:
    graph = projection(scheme, dtype, outputs, depth)

    def problems(sampler: Sampler) -> Iterator[Problem]:
        for number, tokens in enumerate([1, 70, 3, 1, 17, 0]):
            inputs = projection_inputs(sampler.rng, scheme, dtype, outputs, depth, tokens)
            label, given = f"{tokens} tokens", inputs
            if number > 2:
                label, given = _in_random_layouts(sampler, label, inputs)
            yield Problem(label, given, partial(graph.evaluate, inputs))

    return Check(f"quantized/{graph.name}", graph, problems)


def tables_check(dtype: str) -> Check:
    """fp8 where no matrix is: a bias, a term for each key, a scalar, and a rounded result."""
    q, k, v = (argument(name, f"?x?x?x64x{dtype}") for name in "qkv")
    bias, term = argument("bias", "?x?xf8E4M3FN"), argument("term", "?xf8E5M2")
    factor = argument("factor", "f8E4M3FN")
    scores = ops.scale(ops.scale(ops.dots(q, k), 0.125), factor.to("f32"))
    for table in (formats.dequantize("f8E4M3FN", bias), term.to("f32")):
        scores = ops.mask(scores, table)
    out = ops.matmul(ops.softmax(scores), v)
    # Whatever the kernel's last bits are, this rounds to 16.
    rounded = (out * 0.125 + 16.5).to("f8E5M2").to(dtype)
    graph = Graph.of(f"tables-{dtype}", [q, k, v, bias, term, factor], [out + (rounded - 16)])

    def problems(sampler: Sampler) -> Iterator[Problem]:
        for shape in sampler.shapes(64):
            rows = {"q": shape.queries, "k": shape.keys, "v": shape.keys}
            inputs = {
                name: sampler.normal((shape.batch, shape.heads, n, 64), dtype)
                for name, n in rows.items()
            }
            inputs["bias"] = sampler.normal((shape.queries, shape.keys), bias.dtype)
            hidden = np.where(sampler.rng.random(shape.keys) < 0.2, -np.inf, 0)
            inputs["term"] = store(hidden + sampler.normal((shape.keys,)), term.dtype)
            inputs["factor"] = store(0.75, factor.dtype)
            label, given = _in_random_layouts(sampler, str(shape), inputs)
            yield Problem(label, given, partial(graph.evaluate, inputs), largest_score=8)

    return Check(f"quantized/{graph.name}", graph, problems)


def checks() -> Iterator[Check]:
    example = Graph(EXAMPLE_NAME, (EXAMPLES / f"{EXAMPLE_NAME}.mlir").read_text())
    twin = step_check(SCHEMES["int8-token"], "f32", 64)
    yield replace(twin, name="quantized/example", graph=example)
    yield from map(tables_check, ("f32", "bf16"))
    for scheme in SCHEMES.values():
        for dtype in ("f32", "bf16", "f16"):
            yield attention_check(scheme, dtype, 64)
            yield attention_check(scheme, dtype, 128, page=16)
            yield projection_check(scheme, dtype, 72, 256)
        yield step_check(scheme, "f32", 64)
        yield step_check(scheme, "bf16", 64, ragged=True)
    yield from (round_trip_check(SCHEMES[name], 32) for name in ("int4-token", "uint4-block16"))
    yield attention_check(SCHEMES["int4-token"], "f32", 22, 50)
    yield attention_check(SCHEMES["uint8-token"], "bf16", 41, 7, page=5)
    yield projection_check(SCHEMES["int4-token"], "f32", 19, 38)
