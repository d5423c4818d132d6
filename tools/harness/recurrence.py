"""The checks of gated linear attention and of the short convolution.

Their twins in ops.py go one token at a time, and so share no equation with the chunkwise kernels.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from harness import builder, ops
from harness.arrays import Array, load, store
from harness.builder import Value, argument, call, part, transpose
from harness.graphs import EXAMPLES, Graph
from harness.problems import Check, Problem
from harness.sampling import Sampler, lay_out
from harness.variants import Inputs

EXAMPLE_NAMES = ("gated_delta",)

#: The sizes of a gate after [batch, heads], or after [heads] for the first.
GATES = {"head": "1x1", "token": "?x1", "channel": "?x{dk}"}


@dataclass(frozen=True)
class Shape:
    """`lengths` has one entry, unless sequences are packed."""

    batch: int
    heads: int
    lengths: tuple[int, ...]
    #: The heads that share one of another operand.
    sharers: int = 1


@dataclass(frozen=True)
class Recurrence:
    """`traits` are words from this table.

    | beta | the updates have a rate |
    | grouped, shared | several heads of Q to a state, or several states to a head of Q and K |
    | state, packed | a state comes in and one goes out; several sequences |
    | layer | operands are [batch, tokens, heads, d], with L2 norms before and a gated norm after |
    | dynamic | the widths are not in the types |
    """

    rule: str
    gate: str
    dtype: str
    dk: int
    dv: int
    traits: str = ""

    def has(self, trait: str) -> bool:
        return trait in self.traits.split()

    def _arguments(self) -> dict[str, Value]:
        dk, dv = ("?", "?") if self.has("dynamic") else (self.dk, self.dv)
        types = {name: f"?x?x?x{dk if name != 'v' else dv}x{self.dtype}" for name in "qkv"}
        if self.gate:
            batch = "?x" if self.gate == "head" else "?x?x"
            types["gate"] = f"{batch}{GATES[self.gate].format(dk=dk)}xf32"
        wanted = {
            "beta": ("beta", f"?x?x?x{self.dtype}"),
            "state": ("state", f"?x?x{dk}x{dv}xf32"),
            "sequences": ("packed", "?xi32"),
            "weight": ("layer", f"{dv}xf32"),
            "z": ("layer", types["v"]),
        }
        types |= {name: of_type for name, (trait, of_type) in wanted.items() if self.has(trait)}
        return {name: argument(name, of_type) for name, of_type in types.items()}

    @cached_property
    def graph(self) -> Graph:
        given = self._arguments()
        x = dict(given)
        if self.has("layer"):
            for name in {"q", "k", "v", "gate", "beta"} & set(x):
                x[name] = transpose(x[name], [0, 2, 1, 3][: len(x[name].shape)])
            for name in "qk":
                unit = ops.norm(x[name], rms=True, epsilon=1e-6 / self.dk)
                x[name] = ops.scale(unit, self.dk**-0.5)
        out, state = ops.recurrence(
            x["q"],
            x["k"],
            x["v"],
            {name: x[name] for name in ("gate", "beta", "state", "sequences") if name in x},
            factor=self.dk**-0.5,
            delta=self.rule == "delta",
            grouped=self.has("grouped"),
        )
        if self.has("layer"):
            out = ops.norm(transpose(out, [0, 2, 1, 3]), x["weight"], rms=True, epsilon=0.25)
            out = out * call("tanh", x["z"])
        parts = [self.rule, self.gate, self.dtype, f"d{self.dk}v{self.dv}", *self.traits.split()]
        results = [out, state] if self.has("state") or self.has("packed") else [out]
        return Graph.of("-".join(filter(None, parts)), list(given.values()), results)

    def draw(self, sampler: Sampler, shape: Shape) -> Inputs:
        tokens, heads = sum(shape.lengths), shape.heads * shape.sharers
        batch = 1 if self.has("packed") else shape.batch
        states = len(shape.lengths) if self.has("packed") else batch
        own = shape.heads if self.has("grouped") or self.has("shared") else heads
        q_heads, v_heads = (heads, own) if self.has("grouped") else (own, heads)
        keys = sampler.normal((batch, own, tokens, self.dk))
        gates = {"head": (v_heads, 1, 1), "token": (batch, v_heads, tokens, 1)}
        inputs = {
            "q": sampler.normal((batch, q_heads, tokens, self.dk), self.dtype),
            # The delta rule is stable only for keys that are no longer than 1.
            "k": store(keys / np.linalg.norm(keys, axis=-1, keepdims=True), self.dtype),
            "v": sampler.normal((batch, v_heads, tokens, self.dv), self.dtype),
            "gate": _draw_gate(sampler, gates.get(self.gate, (batch, v_heads, tokens, self.dk))),
            "beta": store(sampler.rng.random((batch, v_heads, tokens)).round(1), self.dtype),
            "z": sampler.normal((batch, heads, tokens, self.dv), self.dtype),
        }
        if self.has("layer"):
            inputs = {name: np.ascontiguousarray(x.swapaxes(1, 2)) for name, x in inputs.items()}
        return inputs | {
            "state": sampler.normal((states, v_heads, self.dk, self.dv)),
            "sequences": np.cumsum([0, *shape.lengths], dtype=np.int32),
            "weight": sampler.normal((self.dv,)),
        }


def _draw_gate(sampler: Sampler, shape: tuple[int, ...]) -> Array:
    """Long memories or short ones, with steps that forget nothing and steps that forget all."""
    usual = -sampler.rng.random(shape) * sampler.rng.choice([0.01, 0.3, 12])
    extreme = sampler.rng.choice([0, -60, -200, -np.inf], shape)
    return store(np.where(sampler.rng.random(shape) < 0.03, extreme, usual), "f32")


def _shapes(packed: bool, sampler: Sampler) -> Iterator[Shape]:
    """One token, ragged chunks, and nothing at all."""
    if packed:
        yield from [Shape(1, 2, (37, 0, 1, 70), 2), Shape(1, 1, (1,)), Shape(1, 1, ())]
    else:
        yield from [Shape(2, 2, (1,), 2), Shape(1, 2, (sampler.integer(70, 100),), 3)]
        yield from [Shape(2, 1, (2,)), Shape(1, 1, (0,)), Shape(0, 2, (5,))]
    for _ in range(sampler.effort.shapes // 2):
        lengths = tuple(sampler.integer(0, 70) for _ in range(3 if packed else 1))
        yield Shape(sampler.integer(1, 2), sampler.integer(1, 2), lengths, sampler.integer(1, 2))


def _problem(graph: Graph, shape: Shape, inputs: Inputs, sampler: Sampler) -> Problem:
    layouts = {name: sampler.layout() for name in graph.arguments if inputs[name].ndim > 1}
    notes = [f"{name} {layout}" for name, layout in layouts.items() if layout != "dense"]
    return Problem(
        ", ".join([str(shape), *notes]),
        inputs | {name: lay_out(inputs[name], layout) for name, layout in layouts.items()},
        partial(graph.evaluate, inputs),
        strided_results=sampler.integer(0, 5) == 0,
    )


def _random(form: Recurrence, shapes: Iterable[Shape], sampler: Sampler) -> Iterator[Problem]:
    for shape in shapes or _shapes(form.has("packed"), sampler):
        yield _problem(form.graph, shape, form.draw(sampler, shape), sampler)


def _later_nan(form: Recurrence, sampler: Sampler) -> Iterator[Problem]:
    """The twin's earlier outputs are finite, and a kernel's must be the same."""
    for name in {"k", "v", "gate", "beta"} & set(form.graph.arguments):
        inputs = form.draw(sampler, Shape(1, 1, (20,)))
        spoiled = load(inputs[name]).copy()
        spoiled[:, :, 15] = np.nan
        inputs[name] = store(spoiled, "f32" if name == "gate" else form.dtype)
        yield Problem(f"NaN in {name}", inputs, partial(form.graph.evaluate, inputs))


def _bad_boundaries(graph: Graph, inputs: Inputs) -> Iterator[Problem]:
    """`inputs` has 9 tokens in 2 sequences."""
    for boundaries, message in [
        ([1, 4, 9], "boundary 0 .* is 1, "),
        ([0, 10, 9], "boundary 1 .* is 10, "),
        ([0, -1, 9], "boundary 1 .* is -1, "),
        ([0, 4, 8], "boundary 2 .* is 8, .* 9 tokens"),
        ([0], "is 2, but should be 0|no sequence for 9 tokens"),
    ]:
        bad = inputs | {"sequences": np.array(boundaries, inputs["sequences"].dtype)}
        yield Problem(f"boundaries {boundaries}", bad, re.compile(message))


def _refusals(form: Recurrence, sampler: Sampler) -> Iterator[Problem]:
    return _bad_boundaries(form.graph, form.draw(sampler, Shape(1, 1, (4, 5))))


@dataclass(frozen=True)
class Convolution:
    """`traits` are words: last (of the channels), bias, silu, state, packed."""

    dtype: str
    taps: int
    dilation: int
    traits: str

    @cached_property
    def graph(self) -> Graph:
        traits = self.traits.split()
        history = (self.taps - 1) * self.dilation
        types = {"x": f"?x?x?x{self.dtype}", "weight": f"?x{self.taps}x{self.dtype}"}
        types |= {"bias": "?xf32"} if "bias" in traits else {}
        types |= {"state": f"?x?x{history}x{self.dtype}"} if "state" in traits else {}
        types |= {"sequences": "?xi64"} if "packed" in traits else {}
        x, weight, *others = (argument(name, of_type) for name, of_type in types.items())
        y, state = ops.causal_conv(
            x,
            weight,
            {other.key: other for other in others},
            dilation=self.dilation,
            channels_last="last" in traits,
        )
        if "silu" in traits:
            y = y / (1 + call("exp", -y))
        name = "-".join(["conv", self.dtype, f"{self.taps}x{self.dilation}", *traits])
        return Graph.of(name, [x, weight, *others], [y, state])

    def draw(self, sampler: Sampler, shape: Shape) -> Inputs:
        channels, packed = [5, 16, 530][shape.sharers - 1], "packed" in self.traits
        x = sampler.normal((1 if packed else shape.batch, channels, sum(shape.lengths)), self.dtype)
        states = len(shape.lengths) if packed else shape.batch
        history = (self.taps - 1) * self.dilation
        return {
            "x": x.swapaxes(1, 2).copy() if "last" in self.traits else x,
            "weight": sampler.normal((channels, self.taps), self.dtype),
            "bias": sampler.normal((channels,)),
            "state": sampler.normal((states, channels, history), self.dtype),
            "sequences": np.cumsum([0, *shape.lengths]),
        }

    def problems(self, sampler: Sampler) -> Iterator[Problem]:
        packed = "packed" in self.traits
        for shape in [*_shapes(packed, sampler), Shape(1, 1, (600,))]:
            yield _problem(self.graph, shape, self.draw(sampler, shape), sampler)
        if packed:
            yield from _bad_boundaries(self.graph, self.draw(sampler, Shape(1, 1, (4, 5))))


def _layer(inputs: Inputs, exact: bool) -> list[Array]:
    """The twin of examples/gated_delta.mlir."""
    x = builder.arguments_like(inputs)
    sums, history = ops.causal_conv(x["x"], x["taps"], {"state": x["history"]}, channels_last=True)
    mixed = sums / (1 + call("exp", -sums))
    q, k, v = (
        ops.split_heads(part(mixed, 2, at, 64 * n), n) for at, n in [(0, 2), (128, 2), (256, 4)]
    )
    q, k = (ops.scale(ops.norm(y, rms=True, epsilon=1e-8), 0.125) for y in (q, k))
    optional = {name: x[name] for name in ("gate", "beta", "state")}
    heads, state = ops.recurrence(q, k, v, optional, factor=0.125, delta=True)
    out = ops.concat_heads(ops.norm(heads, rms=True, epsilon=1e-6)) * x["z"]
    return builder.evaluate([out, history, state], inputs, exact)


def _layer_problems(sampler: Sampler) -> Iterator[Problem]:
    for batch, tokens in [(1, 41), (2, 1)]:
        inputs = {
            "x": sampler.normal((batch, tokens, 512)),
            "taps": sampler.normal((512, 4)),
            "gate": _draw_gate(sampler, (batch, 4, tokens, 1)),
            "beta": store(sampler.rng.random((batch, 4, tokens)), "f32"),
            "z": sampler.normal((batch, tokens, 256)),
            "history": sampler.normal((batch, 512, 3)),
            "state": sampler.normal((batch, 4, 64, 64)),
        }
        yield Problem(f"{tokens} tokens", inputs, partial(_layer, inputs))


PACKED = Recurrence("delta", "token", "f32", 16, 24, "beta packed state shared")
FORMS = [
    Recurrence("add", "", "f32", 16, 16, "state"),
    Recurrence("add", "head", "f16", 40, 72, "grouped"),
    Recurrence("add", "token", "f32", 32, 16, "beta shared state"),
    Recurrence("add", "channel", "bf16", 64, 64, "grouped state"),
    Recurrence("delta", "", "f16", 32, 32, "state"),
    Recurrence("delta", "token", "bf16", 128, 128, "beta shared state layer"),
    Recurrence("delta", "token", "f32", 7, 5, "beta grouped state"),
    Recurrence("delta", "channel", "f32", 20, 34, "beta state layer"),
    Recurrence("delta", "channel", "f32", 12, 9, "beta state dynamic"),
    Recurrence("add", "channel", "bf16", 16, 32, "packed grouped layer"),
    PACKED,
]
CONVOLUTIONS = [
    Convolution("f32", 4, 1, "last bias silu state"),
    Convolution("bf16", 4, 1, "last state packed"),
    Convolution("f32", 3, 2, "bias silu state"),
    Convolution("f16", 2, 1, "packed"),
    Convolution("f32", 1, 1, "state"),
]


def checks() -> Iterator[Check]:
    for form in FORMS:
        yield Check(f"recurrence/{form.graph.name}", form.graph, partial(_random, form, []))
    yield Check("recurrence/boundaries", PACKED.graph, partial(_refusals, PACKED))
    for form in (replace(FORMS[2], traits="beta"), replace(FORMS[7], traits="beta")):
        yield Check(f"recurrence/nan-{form.rule}", form.graph, partial(_later_nan, form))
    for convolution in CONVOLUTIONS:
        yield Check(f"recurrence/{convolution.graph.name}", convolution.graph, convolution.problems)
    layer = Graph("gated_delta", (EXAMPLES / "gated_delta.mlir").read_text())
    yield Check("recurrence/example-layer", layer, _layer_problems)
