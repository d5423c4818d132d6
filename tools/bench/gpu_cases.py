"""All that the GPU bundle times: cases.py's attentions, and graphs that have a NumPy twin."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bench.cases import GPU_ATTENTIONS, Case, LayerCase
from harness import computed, quantized, recurrence, tensor_cores
from harness.arrays import store
from harness.builder import Dims, evaluate
from harness.graphs import Graph
from harness.quantized import SCHEMES, Scheme
from harness.sampling import Sampler, Shape
from harness.variants import Inputs

HEADS: Dims = ["?", "?", "?", 128]


@dataclass(frozen=True)
class GraphCase:
    """A problem that is small enough for the twin, repeated along the batch and the heads."""

    name: str
    graph: Graph
    draw: Callable[[Sampler, Shape], Inputs]
    #: That of one copy.
    shape: Shape
    copies: tuple[int, int]
    #: Useful work in one copy; 0 if the case is bound by memory.
    flops: int = 0
    peers: tuple[str, ...] = ()
    #: What the peers take, if not the graph's inputs.
    for_peers: Callable[[Inputs], Inputs] = dict

    @property
    def memory_bound(self) -> bool:
        return not self.flops

    def rehearsal(self) -> "GraphCase":
        shape = replace(self.shape, queries=min(self.shape.queries, 70), keys=70)
        return replace(self, shape=shape, copies=(min(self.copies[0], 2), 1))


def _draw_tokens(form: recurrence.Recurrence, sampler: Sampler, shape: Shape) -> Inputs:
    """With the gates of a trained model, since peers need not survive those of the checks."""
    inputs = form.draw(sampler, recurrence.Shape(1, 1, (shape.queries,)))
    return inputs | {"gate": store(-0.1 * sampler.rng.random(inputs["gate"].shape), "f32")}


def _recurrence(name: str, rule: str, gate: str, batch: int, tokens: int) -> GraphCase:
    """32 heads of 128. A token reads the state and adds to it; the delta rule reads it twice."""
    form = recurrence.Recurrence(
        rule, gate, "bf16", 128, 128, "beta " * (rule == "delta") + "state"
    )
    flops = 2 * 128 * 128 * (3 if rule == "delta" else 2) * tokens
    return GraphCase(
        f"{name}-bf16-d128-{batch}x{tokens}",
        form.graph,
        partial(_draw_tokens, form),
        Shape(1, 1, tokens, tokens),
        (batch, 32),
        flops * (tokens > 1),
        ("fla",),
    )


def _dequantize(schemes: dict[str, Scheme], shape: Dims, inputs: Inputs) -> Inputs:
    """Peers read the same numbers, as bf16."""
    values = [
        scheme.dequantize(scheme.arguments(x, shape), "bf16") for x, scheme in schemes.items()
    ]
    floats = evaluate(values, inputs, exact=False)
    plain = {name: x for name, x in inputs.items() if name.partition("_")[0] not in schemes}
    return plain | {name: store(x, "bf16") for name, x in zip(schemes, floats, strict=True)}


def _causal_flops(heads: int, tokens: int) -> int:
    return 4 * 128 * heads * tokens * (tokens + 1) // 2


def _quantized(name: str, batch: int, queries: int, thousands: int) -> GraphCase:
    """32 heads over a cache of 8."""
    scheme = SCHEMES[name]
    return GraphCase(
        f"{'decode' if queries == 1 else 'prefill'}-{name}-d128-{batch}x{thousands}k",
        quantized.attention(scheme, "bf16", 128),
        lambda s, shape: quantized.attention_inputs(s.rng, scheme, "bf16", 128, shape, group=4),
        Shape(1, 1, queries, 1024 * thousands),
        (batch, 8),
        _causal_flops(4, queries) * (queries > 1),
        ("cudnn", "flash"),
        partial(_dequantize, dict.fromkeys("kv", scheme), HEADS),
    )


def _fp8_attention(scales: str, schedule: str) -> GraphCase:
    """Q is in fp8 too. Without a schedule, the products are of bf16."""
    scheme = Scheme("f8E4M3FN", {"head": quantized.HEAD, "token": quantized.TOKEN}[scales])
    name = f"{'fp8' if schedule else 'widened'}-{scales}-d128-4k"

    def draw(sampler: Sampler, shape: Shape) -> Inputs:
        parts = [scheme.store(x, sampler.normal((1, 1, shape.keys, 128))) for x in "qkv"]
        return parts[0] | parts[1] | parts[2] | {"past": np.array(0)}

    return GraphCase(
        name,
        tensor_cores.attention(name, [scheme] * 3, 128, 128, schedule).graph,
        draw,
        Shape(1, 1, 4096, 4096),
        (1, 64),
        _causal_flops(1, 4096),
        ("cudnn", "flash"),
        partial(_dequantize, dict.fromkeys("qkv", scheme), HEADS),
    )


def _latent(heads: int, batch: int) -> GraphCase:
    """DeepSeek's widths, over 8k keys. With many heads, arithmetic sets the pace."""
    return GraphCase(
        f"latent-bf16-h{heads}-{batch}x8k",
        computed.latent("one", "bf16", 576, 512),
        lambda s, shape: computed.latent_inputs(s, "one", "bf16", 576, 512, shape),
        Shape(1, heads, 1, 8192),
        (batch, 1),
        2 * (576 + 512) * heads * 8192 * (heads > 32),
        ("eager",),
        lambda x: {"q": x["q"], "k": x["cache"], "v": x["cache"][..., :512].copy()},
    )


def projection(name: str, tokens: int, outputs: int, depth: int) -> GraphCase:
    scheme = SCHEMES[name]
    return GraphCase(
        f"linear-{name}-{tokens}x{outputs}x{depth}",
        quantized.projection(scheme, "bf16", outputs, depth),
        lambda s, n: quantized.projection_inputs(s.rng, scheme, "bf16", outputs, depth, n.queries),
        Shape(1, 1, tokens, 0),
        (1, 1),
        2 * tokens * outputs * depth * (tokens > 16),
        ("eager",),
        partial(_dequantize, {"w": scheme}, [outputs, depth]),
    )


def fp8_projection(size: int) -> GraphCase:
    """With DeepSeek's blocks of scales, for both factors."""
    rows, weights = Scheme("f8E4M3FN", (128,)), Scheme("f8E4M3FN", (128, 128))
    name = f"linear-fp8-{size}x{size}x{size}"
    check = tensor_cores.projections(
        name, "bf16", size, [(weights, size)], rows=rows, schedule="fp8=true"
    )

    def draw(sampler: Sampler, shape: Shape) -> Inputs:
        x = rows.store("x", sampler.normal((1, shape.queries, size)))
        w = weights.store("w0", sampler.normal((size, size), deviation=size**-0.5))
        return x | w | {"bias": sampler.normal((size,), "bf16"), "past": np.array(0)}

    def for_peers(inputs: Inputs) -> Inputs:
        inputs = _dequantize({"x": rows}, ["?", "?", size], inputs)
        inputs = _dequantize({"w0": weights}, [size, size], inputs)
        return {"w": inputs.pop("w0")} | inputs

    shape = Shape(1, 1, size, 0)
    return GraphCase(name, check.graph, draw, shape, (1, 1), 2 * size**3, ("eager",), for_peers)


AnyCase = Case | LayerCase | GraphCase

GPU_CASES: list[AnyCase] = [
    *GPU_ATTENTIONS,
    *(
        _quantized(name, batch, 1, thousands)
        for name in ("int8-token", "e4m3-token", "int4-block", "q4_0")
        for batch, thousands in [(1, 64), (16, 8)]
    ),
    *(_quantized(name, 4, 2048, 2) for name in ("int8-token", "e4m3-token")),
    *(_fp8_attention(scales, own) for scales in ("head", "token") for own in ("", "fp8=true")),
    _latent(16, 64),
    _latent(128, 64),
    _latent(128, 1),
    *(
        projection(name, tokens, outputs, 4096)
        for name in ("int8-token", "q4_0")
        for tokens, outputs in [(1, 14_336), (16, 14_336), (4096, 4096)]
    ),
    fp8_projection(4096),
    *(
        _recurrence(name, rule, gate, batch, tokens)
        for name, rule, gate in [
            ("simple_gla", "add", "token"),
            ("gla", "add", "channel"),
            ("gated_delta_rule", "delta", "token"),
            ("kda", "delta", "channel"),
        ]
        for batch, tokens in [(8, 2048), (1, 8192), (128, 1)]
    ),
]
