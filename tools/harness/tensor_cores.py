"""What only a GPU's kernels tell apart: their kinds of projections, and products of fp8 numbers."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from harness import ops
from harness.arrays import Array, load, store
from harness.builder import Value, argument, evaluate
from harness.catalog import VARIANTS
from harness.graphs import Graph, scale_for
from harness.problems import Check, Problem
from harness.quantized import CHANNEL, HEAD, SCHEMES, TENSOR, TOKEN, Arrays, Scheme, draw
from harness.sampling import Sampler, Shape, lay_out

E4M3, E5M2 = "f8E4M3FN", "f8E5M2"
#: None stands for plain floats.
Factor = Scheme | None


def _operand(scheme: Factor, name: str, dims: list[int | str], dtype: str) -> list[Value]:
    """The floats, and then the arguments that they come from."""
    if scheme is None:
        return [argument(name, "x".join([*map(str, dims), dtype]))] * 2
    parts = scheme.arguments(name, dims)
    return [scheme.dequantize(parts, dtype), *parts]


def _store(scheme: Factor, name: str, floats: Array, dtype: str) -> Arrays:
    return scheme.store(name, floats) if scheme else {name: store(floats, dtype)}


def _uneven(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Floats whose scales differ along both the rows and the columns."""
    ramps = [1 + np.arange(size, dtype=np.float32) / max(size, 1) for size in shape[-2:]]
    return np.asarray(draw(rng, shape) * ramps[0][:, None] * ramps[1] / 2)


def projections(
    name: str,
    dtype: str,
    depth: int,
    weights: list[tuple[Factor, int]],
    *,
    rows: Factor = None,
    head: int = 0,
    transposed: bool = False,
    schedule: str = "",
    tokens: int = 160,
) -> Check:
    """One input times several weights of so many outputs. The first is rotated if it has heads."""
    x, *inputs = _operand(rows, "x", ["?", "?", depth], dtype)
    bias, past = argument("bias", f"{weights[0][1]}x{dtype}"), argument("past", "index")
    shapes = [(depth, width) if transposed else (width, depth) for _, width in weights]
    results = []
    for number, ((scheme, _), shape) in enumerate(zip(weights, shapes, strict=True)):
        w, *parts = _operand(scheme, f"w{number}", [*shape], dtype)
        results.append(ops.linear(x, w, *[bias] * (number == 0), transposed=transposed))
        inputs += parts
    if head:
        heads = ops.split_heads(results[0], weights[0][1] // head)
        results[0] = ops.rope(heads, "half_split", past, width=head - 8)
    graph = Graph.of(f"projections-{name}", [*inputs, bias, past], results)

    def problems(sampler: Sampler) -> Iterator[Problem]:
        rng = sampler.rng
        for batch, length in [(1, 1), (2, 21), (3, tokens), (2, 35)]:
            arrays = _store(rows, "x", _uneven(rng, (batch, length, depth)), dtype)
            for number, ((scheme, _), shape) in enumerate(zip(weights, shapes, strict=True)):
                arrays |= _store(scheme, f"w{number}", _uneven(rng, shape) * depth**-0.5, dtype)
            arrays["bias"] = store(rng.standard_normal(weights[0][1], np.float32), dtype)
            arrays["past"] = np.array(5, np.int64)
            given = arrays
            if batch == 2:
                # The sequences lie apart, so their rows are not evenly spaced.
                spaced = np.concatenate([arrays["x"]] * 2, 1)[:, :length]
                given = _scatter(sampler, arrays) | {"x": spaced}
            label = f"{batch} sequences of {length} tokens"
            yield Problem(label, given, partial(graph.evaluate, arrays), strided_results=batch == 2)

    return Check(f"tensor_cores/{graph.name}", replace(graph, gpu_schedule=schedule), problems)


def _scatter(sampler: Sampler, arrays: Arrays) -> Arrays:
    return {key: lay_out(a, sampler.layout()) if a.ndim > 1 else a for key, a in arrays.items()}


def batches() -> Check:
    """Heads share their matrices in groups, and the left side broadcasts."""
    a, b = argument("a", "1x?x?x72xf16"), argument("b", "?x?x72x136xf16")
    graph = Graph.of("batches", [a, b], [ops.matmul(a, b, grouped=True)])

    def problems(sampler: Sampler) -> Iterator[Problem]:
        arrays = {
            "a": sampler.normal((1, 4, 130, 72), "f16"),
            "b": sampler.normal((2, 2, 72, 136), "f16"),
        }
        yield Problem("130 rows", arrays, partial(graph.evaluate, arrays))

    return Check("tensor_cores/batches", graph, problems)


def pages() -> Check:
    """Pages that TMA can copy: smaller than a tile, no divisor of it, and larger."""
    variant = VARIANTS["paged"]

    def problems(sampler: Sampler) -> Iterator[Problem]:
        for size in (16, 24, 256):
            dense = {
                key: sampler.normal((1, 2, n, 128), "bf16")
                for key, n in [("q", 70), ("k", 420), ("v", 420)]
            }
            dense |= {"lengths": np.array([400], np.int32), "page_size": np.array(size)}
            assert variant.arrange
            expected = partial(lambda x, exact: [variant.evaluate(x, exact).output], dense)
            yield Problem(
                f"pages of {size}", variant.arrange(sampler, dense), expected, largest_score=4
            )

    return Check("tensor_cores/pages", variant.graph("bf16", 128), problems)


def _round_to_e4m3(weights: Array) -> Array:
    unit = weights.max(-1, keepdims=True, initial=1e-30) / 448
    return np.asarray(load(store(weights / unit, E4M3)) * unit)


def attention(
    name: str, schemes: list[Scheme], dk: int, dv: int, schedule: str = "", cap: float = 0
) -> Check:
    """Causal attention in bf16 with grouped heads, whose Q is stored like K and V.

    Under `fp8=true`, the error is held against that of a graph that rounds its weights to e4m3.
    """
    widths = {"q": dk, "k": dk, "v": dv}
    operands = [
        _operand(scheme, key, ["?", "?", "?", width], "bf16")
        for scheme, (key, width) in zip(schemes, widths.items(), strict=True)
    ]
    (q, k, v), past = (own[0] for own in operands), argument("past", "index")
    scores = ops.scale(ops.dots(q, k, grouped=True), scale_for(dk))
    weights = ops.softmax(ops.causal(ops.softcap(scores, cap) if cap else scores, past))
    output = ops.matmul(weights, v, grouped=True)
    inputs = [part for own in operands for part in own[1:]]
    graph = Graph.of(f"attention-{name}", [*inputs, past], [output])
    rounded = ops.matmul(weights.then("", _round_to_e4m3), v, grouped=True) if schedule else output

    def expected(arrays: Mapping[str, Array], exact: bool) -> list[Array]:
        return evaluate([output if exact else rounded], arrays, exact)

    def problems(sampler: Sampler) -> Iterator[Problem]:
        for number, shape in enumerate(
            [Shape(1, 2, 150, 330), Shape(1, 1, 20, 700), Shape(2, 1, 70, 70), Shape(1, 1, 1, 9)]
        ):
            arrays = {"past": np.array(shape.keys - shape.queries, np.int64)}
            for scheme, (key, width) in zip(schemes, widths.items(), strict=True):
                # Blocks of tokens are whole, so there are keys that no query sees.
                rows = shape.queries if key == "q" else shape.keys + -shape.keys % 64
                heads = shape.heads * (2 if key == "q" else 1)
                arrays |= scheme.store(key, _uneven(sampler.rng, (shape.batch, heads, rows, width)))
            if number == 1:
                # Scales need not be positive.
                arrays["q_scale"].flat[::7] *= -1
                arrays["q_scale"].flat[3::50] = 0
            given = arrays | {key: arrays[key].copy() for key in "kv"}
            for key in "kv":
                given[key].view(np.int8)[:, :, shape.keys :] = -1
                if given[f"{key}_scale"].shape[:3] == given[key].shape[:3]:
                    given[f"{key}_scale"] = arrays[f"{key}_scale"].copy()
                    given[f"{key}_scale"][:, :, shape.keys :] = np.nan
            given = _scatter(sampler, given) if number == 2 else given
            yield Problem(str(shape), given, partial(expected, arrays), largest_score=4)

    return Check(f"tensor_cores/{graph.name}", replace(graph, gpu_schedule=schedule), problems)


def checks() -> Iterator[Check]:
    q4, q8, int4, int8 = (SCHEMES[x] for x in ("q4_0", "q8_0", "uint4-block", "int8-token"))
    yield projections("plain", "bf16", 200, [(None, 288), (None, 40)], head=96)
    yield projections("tall", "bf16", 72, [(None, 512)], tokens=2800)
    yield batches()
    yield pages()
    yield projections("rotated", "bf16", 352, [(q4, 144), (int4, 19)], head=48)
    yield projections("deep", "f16", 2304, [(int8, 24)])
    yield projections("f32", "f32", 288, [(q8, 40)])
    yield projections("partly-stored", "f16", 72, [(int8, 24), (None, 24)])
    yield projections("transposed", "bf16", 100, [(Scheme("int4", (0, 1)), 150)], transposed=True)

    by_128, by_row, fp8 = Scheme(E4M3, (128,)), Scheme(E4M3, TOKEN), "fp8=true"
    deepseek: list[tuple[Factor, int]] = [(Scheme(E4M3, (128, 128)), 256)]
    yield projections("fp8-blocks-widened", "bf16", 384, deepseek, rows=by_128)
    yield projections("fp8-blocks", "bf16", 384, deepseek, rows=by_128, head=64, schedule=fp8)
    mixed: list[tuple[Factor, int]] = [(Scheme(E5M2, TOKEN), 50), (by_128, 30)]
    yield projections("fp8-rows", "bf16", 256, mixed, rows=by_row, schedule=fp8)

    by_64_tokens = Scheme(E4M3, (1, 1, 64, 0))
    yield attention("fp8-tokens-widened", [by_row] * 3, 128, 128)
    yield attention("fp8-tokens", [by_row, by_64_tokens, by_row], 128, 128, fp8)
    whole = [Scheme(E4M3, TENSOR), Scheme(E5M2, HEAD), Scheme(E4M3, CHANNEL)]
    yield attention("fp8-heads", whole, 64, 48, fp8)
    yield attention("fp8-capped", [by_row, by_row, whole[0]], 192, 128, fp8, cap=3)
    yield attention("fp8-wide", [by_row, by_row, Scheme(E5M2, HEAD)], 256, 256, fp8)
