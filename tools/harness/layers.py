"""The layers of examples/ in NumPy, with random arguments for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from harness.arrays import STORAGE, Array, load, store
from harness.graphs import EXAMPLES, Graph
from harness.problems import Check, Problem
from harness.sampling import Sampler

Arguments = dict[str, Array]


@dataclass(frozen=True)
class Ops:
    """The graph ops. Each rounds its result to `dtype`, so "f64" is the exact answer."""

    dtype: str

    def take(self, array: Array) -> Array:
        if array.dtype not in STORAGE.values():
            return array
        return load(array).astype(np.float64 if self.dtype == "f64" else np.float32)

    def round(self, values: Array) -> Array:
        return self.take(store(values, self.dtype))

    def linear(self, x: Array, weight: Array, bias: Array | float = 0) -> Array:
        return self.round(x @ weight.T + bias)

    def split(self, x: Array, heads: int) -> Array:
        return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)

    def concat(self, x: Array) -> Array:
        *batch, heads, tokens, width = x.shape
        return x.swapaxes(-2, -3).reshape(*batch, tokens, heads * width)

    def rope(self, x: Array, positions: Array, frequencies: Array, interleaved: bool) -> Array:
        """Each pair is a complex number. `positions` broadcasts to the rows of x."""
        pairs = np.arange(len(frequencies))
        real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
        angles = positions[..., None] * frequencies.astype(np.float64)
        turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
        result = x.copy()
        result[..., real], result[..., imaginary] = turned.real, turned.imag
        return self.round(result)

    def rms_norm(self, x: Array, gain: Array) -> Array:
        return self.round(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * gain)

    def weigh(self, q: Array, k: Array, past: int | None = None) -> Array:
        """Causal if `past` is given."""
        scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
        if past is not None:
            queries, keys = scores.shape[-2:]
            scores = np.where(np.tri(queries, keys, past, dtype=bool), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        return np.asarray(weights / weights.sum(-1, keepdims=True))

    def attend(self, q: Array, k: Array, v: Array, past: int | None = None) -> Array:
        return self.round(self.round(self.weigh(q, k, past)) @ v)


def frequencies(width: int, base: float = 1e4) -> Array:
    return np.asarray(base ** (-np.arange(0, width, 2) / width))


def single_head(ops: Ops, a: Arguments) -> list[Array]:
    q, k, v = (ops.linear(a["x"], a[name]) for name in ("wq", "wk", "wv"))
    return [ops.attend(q, k, v), ops.weigh(q, k)]


def multi_head(ops: Ops, a: Arguments) -> list[Array]:
    """Also cross-attention, and at any width with heads of 64."""
    memory = a.get("memory", a["x"])
    q, k, v = (
        ops.split(ops.linear(x, a["w" + name], a["b" + name]), x.shape[-1] // 64)
        for x, name in [(a["x"], "q"), (memory, "k"), (memory, "v")]
    )
    return [ops.linear(ops.concat(ops.attend(q, k, v)), a["wo"], a["bo"])]


def llama(ops: Ops, a: Arguments) -> list[Array]:
    q, k, v = (ops.split(ops.linear(a["x"], a["w" + n]), len(a["w" + n]) // 64) for n in "qkv")
    past = int(a["past"])
    end = past + q.shape[-2]
    q, k = (ops.rope(x, np.arange(past, end), frequencies(64, 5e5), False) for x in (q, k))
    keys, values = a["k_cache"].copy(), a["v_cache"].copy()
    keys[:, :, past:end], values[:, :, past:end] = k, v
    k, v = (x[:, :, :end].repeat(q.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    return [ops.linear(ops.concat(ops.attend(q, k, v, past)), a["wo"]), keys, values]


def qk_norm(ops: Ops, a: Arguments) -> list[Array]:
    q, k, v = (ops.split(ops.linear(a["x"], a["w" + name]), 4) for name in "qkv")
    q, k = (
        ops.rope(ops.rms_norm(x, gain), a["positions"][:, None], frequencies(32), True)
        for x, gain in [(q, a["gq"]), (k, a["gk"])]
    )
    return [ops.linear(ops.concat(ops.attend(q, k, v, 0)), a["wo"])]


@dataclass(frozen=True)
class Layer:
    name: str
    twin: Callable[[Ops, Arguments], list[Array]]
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

    def evaluate(self, arguments: Arguments, dtype: str) -> list[Array]:
        ops = Ops(dtype)
        return self.twin(ops, {name: ops.take(array) for name, array in arguments.items()})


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
    def expected(arguments: Arguments, exact: bool) -> list[Array]:
        return layer.evaluate(arguments, "f64" if exact else dtype)

    for batch, tokens in [(2, 1), (2, 67), (0, 3)]:
        arguments = layer.sample(sampler.rng, dtype, batch, tokens)
        yield Problem(
            f"{batch} sequences of {tokens} tokens", arguments, partial(expected, arguments)
        )


def checks() -> Iterator[Check]:
    for name, dtype in [*((name, "f32") for name in LAYERS), ("llama", "bf16"), ("qk_norm", "f16")]:
        graph = LAYERS[name].graph(dtype)
        yield Check(f"layers/{graph.name}", graph, partial(_problems, LAYERS[name], dtype))
