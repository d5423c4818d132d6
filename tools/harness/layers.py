"""The twins of the layers in examples/, with random arguments for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from harness import builder, ops
from harness.arrays import Array, store
from harness.builder import Value
from harness.graphs import EXAMPLES, Graph
from harness.problems import Check, Problem
from harness.sampling import Sampler

Arguments = dict[str, Array]
Values = dict[str, Value]


def _heads(a: Values, name: str, source: str = "x") -> Value:
    weight, bias = a[f"w{name}"], [a[f"b{name}"]] if f"b{name}" in a else []
    return ops.split_heads(ops.linear(a[source], weight, *bias), int(weight.shape[0]) // 64)


def _attend(q: Value, k: Value, v: Value, causal: Value | str | None = None) -> Value:
    scores = ops.scale(ops.dots(q, k, grouped=True), 0.125)
    weights = ops.softmax(ops.causal(scores, causal) if causal else scores)
    return ops.concat_heads(ops.matmul(weights, v, grouped=True))


def single_head(a: Values) -> list[Value]:
    q, k, v = (ops.linear(a["x"], a[name]) for name in ("wq", "wk", "wv"))
    weights = ops.softmax(ops.scale(ops.dots(q, k), 0.125))
    return [ops.matmul(weights, v), weights]


def multi_head(a: Values) -> list[Value]:
    """Also cross-attention, and at any width with heads of 64."""
    k, v = (_heads(a, name, "memory" if "memory" in a else "x") for name in "kv")
    return [ops.linear(_attend(_heads(a, "q"), k, v), a["wo"], a["bo"])]


def llama(a: Values) -> list[Value]:
    q, k = (ops.rope(_heads(a, name), "half_split", a["past"], base=5e5) for name in "qk")
    keys = ops.append(k, a["k_cache"], a["past"])
    values = ops.append(_heads(a, "v"), a["v_cache"], a["past"])
    return [ops.linear(_attend(q, keys, values, a["past"]), a["wo"]), keys, values]


def qk_norm(a: Values) -> list[Value]:
    normed = (ops.norm(_heads(a, name), a[f"g{name}"], rms=True) for name in "qk")
    q, k = (ops.rope(x, "interleaved", a["positions"], width=32) for x in normed)
    return [ops.linear(_attend(q, k, _heads(a, "v"), "top_left"), a["wo"])]


@dataclass(frozen=True)
class Layer:
    name: str
    twin: Callable[[Values], list[Value]]
    width: int = 512
    #: The rows of Q's weight, and of K's and V's.
    projected: tuple[int, int] = (512, 512)

    def graph(self, dtype: str) -> Graph:
        lines = (EXAMPLES / f"{self.name}.mlir").read_text().splitlines()
        typed = [x if x.startswith("!scores") else x.replace("xf32>", f"x{dtype}>") for x in lines]
        return Graph(f"{self.name}-{dtype}", "\n".join(typed))

    def sample(self, rng: np.random.Generator, dtype: str, batch: int, tokens: int) -> Arguments:
        """In the order that the graph takes them."""

        def normal(*shape: int, scale: float = 1) -> Array:
            return store(rng.standard_normal(shape, np.float32) * scale, dtype)

        width, (q_rows, kv_rows) = self.width, self.projected
        past = int(rng.integers(0, 40))
        makers: dict[str, Callable[[str], Any]] = {
            "x": lambda _: normal(batch, tokens, width),
            "memory": lambda _: normal(batch, tokens + 3, width),
            "w": lambda n: normal(kv_rows if n[1] in "kv" else q_rows, width, scale=width**-0.5),
            "b": lambda _: normal(width),
            "g": lambda _: normal(64),
            "k": lambda _: normal(batch, kv_rows // 64, past + tokens + 5, 64),
            "v": lambda _: normal(batch, kv_rows // 64, past + tokens + 5, 64),
            "past": lambda _: np.array(past, np.int64),
            "positions": lambda _: rng.integers(0, 1_000_000, (batch, tokens)),
        }
        names = self.graph(dtype).arguments
        return {name: (makers.get(name) or makers[name[0]])(name) for name in names}

    def evaluate(self, arguments: Arguments, exact: bool) -> list[Array]:
        return builder.evaluate(self.twin(builder.arguments_like(arguments)), arguments, exact)


LAYERS = {
    layer.name: layer
    for layer in [
        Layer("single_head", single_head, projected=(64, 64)),
        Layer("multi_head", multi_head),
        Layer("cross_attention", multi_head),
        Layer("llama", llama, projected=(512, 128)),
        Layer("qk_norm", qk_norm, 256, (256, 256)),
    ]
}


def _problems(layer: Layer, dtype: str, sampler: Sampler) -> Iterator[Problem]:
    for batch, tokens in [(2, 1), (2, 67), (0, 3)]:
        arguments = layer.sample(sampler.rng, dtype, batch, tokens)
        label = f"{batch} sequences of {tokens} tokens"
        yield Problem(label, arguments, partial(layer.evaluate, arguments))


def checks() -> Iterator[Check]:
    for name, dtype in [*((name, "f32") for name in LAYERS), ("llama", "bf16"), ("qk_norm", "f16")]:
        graph = LAYERS[name].graph(dtype)
        yield Check(f"layers/{graph.name}", graph, partial(_problems, LAYERS[name], dtype))
