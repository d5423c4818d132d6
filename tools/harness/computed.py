"""Attention over K and V that are computed as they are loaded: latent, gathered, joined, or read
at any indices. Those that are only dequantised are in quantized.py.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from harness import ops
from harness.arrays import Array, store
from harness.builder import (
    CLAMP,
    Value,
    argument,
    call,
    generate,
    names,
    part,
    read,
    sizes_of,
    static,
    types,
    where,
)
from harness.graphs import Graph, scale_for
from harness.problems import Check, Problem
from harness.sampling import Sampler, Shape, lay_out

Arrays = dict[str, Array]


def attend(q: Value, k: Value, v: Value, causal: bool = True) -> Value:
    scores = ops.scale(ops.dots(q, k, grouped=True), scale_for(int(q.shape[-1])))
    weights = ops.softmax(ops.causal(scores, "bottom_right") if causal else scores)
    return ops.matmul(weights, v, grouped=True)


def _join(*parts: Value) -> Value:
    dims = [*parts[0].shape[:-1], sum(int(x.shape[-1]) for x in parts)]
    text = f"tensor.concat dim({len(dims) - 1}) {names(parts)} : ({types(parts)}) -> $"
    return Value(text, dims, parts[0].dtype, lambda *a: np.concatenate(a, -1), *parts)


def _scaled(numbers: Value, scales: Value, dtype: str) -> Value:
    """Bytes, with a scale for each row."""
    return generate(
        sizes_of(numbers),
        lambda *at: (read(numbers, *at).to("f32") * read(scales, *at[:-1])).to(dtype),
    )


def _latent_cache(storage: str, dtype: str, dk: int, dv: int) -> tuple[list[Value], Value]:
    """The arguments that hold the keys, and those."""
    if storage == "one":
        cache = argument("cache", f"?x1x?x{dk}x{dtype}")
        return [cache], cache
    if storage == "two":
        parts = [argument(x, f"?x1x?x{n}x{dtype}") for x, n in [("cache", dv), ("rope", dk - dv)]]
        return parts, _join(*parts)
    parts = [argument("cache", f"?x1x?x{dk}xi8"), argument("scales", "?x1x?xf32")]
    return parts, _scaled(parts[0], parts[1], dtype)


def latent(storage: str, dtype: str, dk: int, dv: int) -> Graph:
    """V is K's first columns. They lie in "one" cache, in "two", or in one of "bytes"."""
    q = argument("q", f"?x?x?x{dk}x{dtype}")
    parts, k = _latent_cache(storage, dtype, dk, dv)
    result = attend(q, k, parts[0] if storage == "two" else part(k, 3, 0, dv))
    return Graph.of(f"latent-{storage}-{dtype}-d{dk}v{dv}", [q, *parts], [result])


def top_k(storage: str, dtype: str, dk: int, dv: int) -> Graph:
    """Latent attention over a list of keys for each query. Q is [batch, query, head, width]."""
    q, chosen = argument("q", f"?x?x?x{dk}x{dtype}"), argument("chosen", "?x?x?xi32")
    parts, cache = _latent_cache(storage, dtype, dk, dv)
    k = generate(
        [*sizes_of(chosen), static(dk)],
        lambda b, i, j, c: read(cache, b, 0, read(chosen, b, i, j), c, attributes=CLAMP),
    )
    result = attend(q, k, part(k, 3, 0, dv), causal=False)
    return Graph.of(f"top-k-{storage}-{dtype}-d{dk}v{dv}", [q, *parts, chosen], [result])


def latent_inputs(
    sampler: Sampler, storage: str, dtype: str, dk: int, dv: int, shape: Shape, listed: int = 0
) -> Arrays:
    """For `latent`, or for `top_k` with so many keys `listed`."""
    rows = (shape.batch, 1, shape.keys)
    order = (shape.queries, shape.heads) if listed else (shape.heads, shape.queries)
    inputs = {"q": sampler.normal((shape.batch, *order, dk), dtype)}
    if storage == "bytes":
        inputs["cache"] = sampler.rng.integers(-128, 128, (*rows, dk), np.int8)
        inputs["scales"] = sampler.rng.uniform(0.005, 0.02, rows).astype(np.float32)
    elif storage == "two":
        inputs["cache"] = sampler.normal((*rows, dv), dtype)
        inputs["rope"] = sampler.normal((*rows, dk - dv), dtype)
    else:
        inputs["cache"] = sampler.normal((*rows, dk), dtype)
    if listed:
        lists = [sampler.rng.permutation(shape.keys) for _ in range(shape.batch * shape.queries)]
        chosen = np.stack(lists)[:, :listed].reshape(shape.batch, shape.queries, -1)
        inputs["chosen"] = chosen.astype(np.int32)
    return inputs


def _check(graph: Graph, shapes: list[Shape], draw: Callable[[Sampler, Shape], Arrays]) -> Check:
    """Each shape runs on dense tensors, and then in random layouts."""

    def problems(sampler: Sampler) -> Iterator[Problem]:
        for shape in shapes:
            inputs = draw(sampler, shape)
            expected = partial(graph.evaluate, inputs)
            yield Problem(str(shape), inputs, expected, largest_score=4)
            layouts = {name: sampler.layout() for name, x in inputs.items() if x.ndim > 1}
            moved = {name: lay_out(inputs[name], layout) for name, layout in layouts.items()}
            yield Problem(f"{shape}, {layouts}", inputs | moved, expected, largest_score=4)

    return Check(f"computed/{graph.name}", graph, problems)


def latent_check(storage: str, dtype: str, dk: int, dv: int, listed: int = 0) -> Check:
    shapes = [Shape(1, 16, 1, 2100), Shape(2, 3, 2, 70), Shape(1, 40, 5, 130)]
    return _check(
        (top_k if listed else latent)(storage, dtype, dk, dv),
        shapes,
        lambda sampler, shape: latent_inputs(sampler, storage, dtype, dk, dv, shape, listed),
    )


def paged_latent_check(dtype: str, dv: int, rotated: int) -> Check:
    """As servers keep latents: in two paged caches, with a product for each."""
    widths = {"cache": dv, "rope": rotated}
    queries = [argument(f"q_{name}", f"?x?x?x{n}x{dtype}") for name, n in widths.items()]
    pools = [argument(name, f"?x1x?x{n}x{dtype}") for name, n in widths.items()]
    table = argument("table", "?x?xi32")
    keys = [ops.paged(pool, table) for pool in pools]
    first, second = (ops.dots(q, k) for q, k in zip(queries, keys, strict=True))
    result = ops.matmul(ops.softmax(ops.scale(first + second, scale_for(dv + rotated))), keys[0])
    graph = Graph.of(f"latent-pages-{dtype}-v{dv}", [*queries, *pools, table], [result])

    def draw(sampler: Sampler, shape: Shape) -> Arrays:
        page = sampler.integer(5, 17)
        slots = (shape.batch, shape.keys // page)
        inputs = {"table": sampler.rng.integers(0, 9, slots, np.int32)}
        for name, n in widths.items():
            inputs[name] = sampler.normal((9, 1, page, n), dtype)
            inputs[f"q_{name}"] = sampler.normal(
                (shape.batch, shape.heads, shape.queries, n), dtype
            )
        return inputs

    return _check(graph, [Shape(2, 16, 1, 300), Shape(1, 3, 40, 70)], draw)


def _random_index(rng: np.random.Generator, column: Value, key: Value, depth: int) -> Value:
    """Arithmetic that may leave the table on either side, where reads clamp."""
    if depth == 0:
        return column
    x = _random_index(rng, column, key, depth - 1)
    n, bits = int(rng.choice([2, 3, 4, 8, 16, 24, 32])), int(rng.integers(1, 6))
    steps: list[Callable[[], Value]] = [
        lambda: x + n,
        lambda: x - n,
        lambda: n * 4 - x,
        lambda: x * bits,
        lambda: x / n,
        lambda: x // n,
        lambda: call("remsi", x, n),
        lambda: x & (2**bits - 1),
        lambda: call("shrsi", x, bits),
        lambda: call("shli", x, 1),
        lambda: call("minsi", x, n),
        lambda: call("maxsi", x, n),
        lambda: x + call("remsi", key, n),
        lambda: x + _random_index(rng, column, key, 1),
        lambda: x.to("i32").to("index"),
    ]
    return steps[int(rng.integers(len(steps)))]()


def _random_matrix(rng: np.random.Generator, table: Value, codes: Value, width: Value) -> Value:
    def element(b: Value, h: Value, key: Value, column: Value) -> Value:
        def index() -> Value:
            return _random_index(rng, column, key, int(rng.integers(1, 4)))

        def byte() -> Value:
            return read(table, b, h, key, index(), attributes=CLAMP)

        def field() -> Value:
            shift = (call("remsi", column / int(rng.choice([1, 16])), 2) * 4).to("i32")
            return call("shrsi", byte().to("i32"), shift) & 15

        terms: list[Callable[[], Value]] = [
            lambda: byte().to("f32"),
            lambda: where(index() < int(rng.choice([8, 16, 32, 33])), byte(), byte()).to("f32"),
            lambda: (field() - 8).to("f32") * byte().to("f32") * 0.125,
            lambda: read(codes, field(), attributes=CLAMP).to("f32"),
            lambda: call("shrsi", byte(), 4).to("f32") * 16,
        ]
        chosen: list[Value] = [
            terms[i]() for i in rng.integers(len(terms), size=rng.integers(1, 5))
        ]
        return sum(chosen[1:], chosen[0]) * (1 / 128)

    return generate([*sizes_of(table)[:-1], width], element)


def random_check(seed: int) -> Check:
    """K and V are random functions of bytes at random functions of the column."""
    rng = np.random.default_rng(seed)
    dtype, width = rng.choice(["f32", "f32", "bf16"]), int(rng.choice([32, 48, 64, 128, 21]))
    book = ["i8", "f32", "bf16"][seed % 3]
    q, codes = argument("q", f"?x?x?x{width}x{dtype}"), argument("codes", f"16x{book}")
    stored = int(rng.choice([width, width // 2, 2 * width + 3]))
    tables = [argument(name, f"?x?x?x{rng.choice([str(stored), '?'])}xi8") for name in "kv"]
    widths = [static(width), sizes_of(tables[1])[-1]]
    k, v = (_random_matrix(rng, x, codes, n).to(dtype) for x, n in zip(tables, widths, strict=True))
    suffix = "" if isinstance(v.shape[-1], int) else "-dynamic"
    graph = Graph.of(
        f"random-{seed}-{dtype}-d{width}{suffix}", [q, *tables, codes], [attend(q, k, v)]
    )

    def draw(sampler: Sampler, shape: Shape) -> Arrays:
        rows = (shape.batch, 1, shape.keys, stored)
        sizes = {"k": rows, "v": rows, "codes": (16,)}
        inputs = {name: sampler.rng.integers(-128, 128, n, np.int8) for name, n in sizes.items()}
        inputs["q"] = sampler.normal((shape.batch, shape.heads, shape.queries, width), dtype)
        if book != "i8":
            inputs["codes"] = store(inputs["codes"], book)
        return inputs

    return _check(graph, [Shape(2, 5, 1, 150), Shape(1, 2, 37, 41)], draw)


def checks() -> Iterator[Check]:
    for storage in ("one", "two", "bytes"):
        for dtype in ("f32", "bf16"):
            yield latent_check(storage, dtype, 576, 512)
            yield latent_check(storage, dtype, 80, 64, listed=67)
        yield latent_check(storage, "f32", 43, 20)
    yield paged_latent_check("f32", 64, 32)
    yield paged_latent_check("bf16", 512, 64)
    yield from map(random_check, range(12))
