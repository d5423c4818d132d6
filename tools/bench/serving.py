"""Times attention over quantised caches beside llama.cpp and ONNX Runtime, and latent and top-k
attention beside PyTorch.

Every contender's result is checked first, against float64 on the same stored numbers. Prints
Markdown.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Mapping
from ctypes import byref
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench import ggml, ort
from bench.cases import regex
from bench.contest import LIMIT, Contest
from bench.gated import measure
from bench.machine import MCPU
from bench.tables import markdown
from bench.workload import Contender
from harness import abi, computed, quantized
from harness.arrays import Array
from harness.builder import argument, evaluate
from harness.graphs import Graph, scale_for
from harness.quantized import SCHEMES, TENSOR, Scheme
from harness.sampling import Effort, Sampler, Shape

WIDTH, KEYS = 128, 32768
LATENT_WIDTHS = 576, 512
#: Of the largest element. llama.cpp rounds Q to 8 bits too.
TOLERANCE, PEER_TOLERANCE = 1e-4, 0.05

F32 = "attnc f32"
OUR_SCHEMES = ["int8-token", "int8-block", "q8_0", "e4m3-token", "int4-block", "q4_0"]
ORT_SCHEMES = {name: SCHEMES[name] for name in ("int8-tensor", "int8-channel")}
ORT_SCHEMES["int4-tensor"] = Scheme("int4", TENSOR)


@dataclass(frozen=True)
class CacheCase:
    name: str
    heads: int
    kv_heads: int
    queries: int = 1
    keys: int = KEYS


@dataclass(frozen=True)
class LatentCase:
    name: str
    heads: int
    queries: int = 1
    #: How many keys each query lists, if it does not see them all.
    listed: int = 0


CACHE_CASES = [
    CacheCase("decode-16/16", 16, 16),
    CacheCase("decode-32/8", 32, 8),
    CacheCase("decode-64/8", 64, 8),
    CacheCase("prefill-8/2", 8, 2, queries=512, keys=4096),
]
LATENT_CASES = [
    LatentCase("latent-16", 16),
    LatentCase("latent-128", 128),
    LatentCase("top-512", 128, queries=16, listed=512),
    LatentCase("top-2048", 128, queries=16, listed=2048),
]
STORAGES = {"one": "one cache", "two": "two caches", "bytes": "int8 cache"}


def _verified(name: str, contender: Contender, expected: Array) -> tuple[str, Contender]:
    """`expected` holds the last rows of the last heads."""
    result = np.asarray(contender())[:, -expected.shape[1] :, -expected.shape[2] :]
    error = np.abs(result - expected).max() / np.abs(expected).max()
    if not error <= (TOLERANCE if name.startswith("attnc") else PEER_TOLERANCE):
        raise SystemExit(f"error: {name} is off by {error:.2g} of the largest element")
    return name, contender


def _aligned(array: Array) -> Array:
    """PyTorch's memory starts at a cache line."""
    memory = torch.empty(array.nbytes, dtype=torch.uint8).numpy()
    copy: Array = memory.view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@cache
def _floats(keys: int) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    return {name: quantized.draw(rng, (1, 1, keys, WIDTH)) for name in "kv"}


@cache
def _one_head(scheme: Scheme | None, keys: int) -> tuple[dict[str, Array], list[Array]]:
    """What is stored of K and V, and the floats that it means."""
    floats = _floats(keys)
    if not scheme:
        return floats, [x.astype(np.float64) for x in floats.values()]
    stored = scheme.store("k", floats["k"]) | scheme.store("v", floats["v"])
    parts = [scheme.arguments(name, x.shape) for name, x in floats.items()]
    return stored, evaluate([scheme.dequantize(x, "f32") for x in parts], stored, exact=True)


def _plain_graph() -> Graph:
    q, k, v = inputs = [argument(name, f"?x?x?x{WIDTH}xf32") for name in "qkv"]
    return Graph.of("plain", inputs, [computed.attend(q, k, v)])


class Bench:
    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder, threads

    def _ours(self, graph: Graph, inputs: Mapping[str, Array], width: int) -> Contender:
        library = self._folder / f"{graph.name}.so"
        if not library.exists():
            graph.compile(library, [f"--mcpu={MCPU}"])
        arrays = [_aligned(inputs[name]) for name in graph.arguments]
        arrays.append(np.full((*inputs["q"].shape[:-1], width), np.nan, np.float32))
        tensors = [
            abi.describe(x.ctypes.data, x.dtype, x.shape, [n // x.itemsize for n in x.strides])
            for x in arrays
        ]
        arguments = [byref(abi.Context(self._threads)), *map(byref, tensors)]
        entry = abi.function(str(library), graph.entry)

        def call() -> Any:
            entry(*arguments).check()
            return arrays[-1]

        return call

    def _ort(self, scheme: Scheme, inputs: Mapping[str, Array], floats: list[Array]) -> Contender:
        caches = [
            inputs[x] if scheme.format == "int8" else inputs[x].view("u1") ^ 0x88 for x in "kv"
        ]
        scales = [inputs[f"{x}_scale"] for x in "kv"]
        if scheme.block == TENSOR:
            scales = [x[0, 0, 0] for x in scales]
        newest = [x[:, :, -1:].astype(np.float32).repeat(caches[0].shape[1], 1) for x in floats]
        tensors = [[torch.tensor(x) for x in arrays] for arrays in (caches, scales, newest)]
        q = torch.tensor(inputs["q"])
        return ort.quantized_group_query(q, tensors[0], tensors[1], tensors[2], self._threads)

    def over_caches(self, case: CacheCase) -> Iterator[tuple[str, Contender]]:
        """Each head has its own copy of the same K and V."""
        shape = (1, case.heads, case.queries, WIDTH)
        q = np.random.default_rng(1).standard_normal(shape, np.float32)

        def prepare(scheme: Scheme | None) -> tuple[dict[str, Array], list[Array], Array]:
            stored, (k, v) = _one_head(scheme, case.keys)
            inputs = {name: x.repeat(case.kv_heads, 1) for name, x in stored.items()}
            inputs |= {"q": q, "past": np.array(case.keys - case.queries)}
            weights = np.exp(q[0, :, -1] @ k[0, 0].T * scale_for(WIDTH))
            expected = weights @ v[0, 0] / weights.sum(-1, keepdims=True)
            return inputs, [k, v], expected[None, :, None]

        inputs, _, expected = prepare(None)
        yield _verified(F32, self._ours(_plain_graph(), inputs, WIDTH), expected)
        for name in OUR_SCHEMES:
            inputs, _, expected = prepare(SCHEMES[name])
            graph = quantized.attention(SCHEMES[name], "f32", WIDTH)
            yield _verified(f"attnc {name}", self._ours(graph, inputs, WIDTH), expected)
        if case.queries > 1:
            return
        for name in ggml.QUANTIZED_TYPES:
            inputs, _, expected = prepare(SCHEMES[name])
            tensors = [torch.from_numpy(inputs[x]) for x in "qkv"]
            peer = ggml.flash_attention(tensors, scale_for(WIDTH), self._threads, quantized=name)
            yield _verified(f"ggml {name}", peer, expected)
        for name, scheme in ORT_SCHEMES.items():
            inputs, floats, expected = prepare(scheme)
            yield _verified(f"ort {name}", self._ort(scheme, inputs, floats), expected)

    def over_latents(self, case: LatentCase) -> Iterator[tuple[str, Contender]]:
        dk, dv = LATENT_WIDTHS
        shape = Shape(1, case.heads, case.queries, KEYS)
        for storage, label in STORAGES.items():
            sampler = Sampler(np.random.default_rng(0), Effort(0, 0))
            inputs = computed.latent_inputs(sampler, storage, "f32", dk, dv, shape, case.listed)
            graph = (computed.top_k if case.listed else computed.latent)(storage, "f32", dk, dv)
            last = {name: inputs[name][:, -1:] for name in inputs.keys() & {"q", "chosen"}}
            (expected,) = graph.evaluate(inputs | last, exact=True)
            yield _verified(f"attnc {label}", self._ours(graph, inputs, dv), expected)
            if storage == "one":
                tensors = {name: torch.tensor(x) for name, x in inputs.items()}
                yield _verified("torch one cache", partial(_latent_in_torch, **tensors), expected)


def _latent_in_torch(q: Any, cache: Any, chosen: Any = None) -> Any:
    """Heads are the rows of its products, so that it reads the cache once for each."""
    dk, dv = LATENT_WIDTHS
    if chosen is None:
        rows, k = q.flatten(1, 2), cache[0]
    else:
        rows, k = q[0], cache[0, 0].index_select(0, chosen.flatten()).view(*chosen.shape[1:], dk)
    weights = torch.softmax(rows * scale_for(dk) @ k.mT, -1)
    return (weights @ k[..., :dv]).view(*q.shape[:-1], dv)


def show(title: str, results: dict[str, dict[str, float]], notes: dict[str, list[str]]) -> None:
    names = dict.fromkeys(name for seconds in results.values() for name in seconds if name != LIMIT)
    rows = [
        [
            name,
            *(f"{x[name] * 1e3:#.3g}".rstrip(".") if name in x else "" for x in results.values()),
        ]
        for name in names
    ]
    rows += [[name, *cells] for name, cells in notes.items()]
    if results:
        print(f"### {title}: milliseconds\n\n{markdown(['', *results], rows)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench serving", description=__doc__)
    add = parser.add_argument
    add("--filter", type=regex, default="", help="only cases named so")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=5, help="turns that each contender takes")
    options = parser.parse_args()
    caches = [case for case in CACHE_CASES if options.filter.search(case.name)]
    latents = [case for case in LATENT_CASES if options.filter.search(case.name)]
    if not (caches or latents) or min(options.rounds, options.threads) < 1:
        raise SystemExit("error: the options leave nothing to do")
    torch.set_num_threads(options.threads)

    def run(name: str, contenders: Iterator[tuple[str, Contender]], **more: Contender) -> Any:
        print(name, file=sys.stderr, flush=True)
        return measure(dict(contenders) | more, options.rounds)

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        bench = Bench(Path(folder), options.threads)
        multiply = partial(Contest(options, Path(folder)).limits.multiply, options.threads, False)
        of_caches = {case.name: run(case.name, bench.over_caches(case)) for case in caches}
        of_latents = {x.name: run(x.name, bench.over_latents(x), limit=multiply) for x in latents}

    ratios = {
        f"{name} / attnc int8-token": [
            f"{x[name] / x['attnc int8-token']:.2f}" if name in x else ""
            for x in of_caches.values()
        ]
        for name in (F32, "ggml q8_0", "ort int8-tensor")
    }
    show(f"Quantised caches, heads / heads of K, {options.threads} threads", of_caches, ratios)
    shares = []
    for case, seconds in zip(latents, of_latents.values(), strict=True):
        flops = 2 * sum(LATENT_WIDTHS) * case.heads * case.queries * (case.listed or KEYS)
        shares.append(f"{flops / seconds['attnc one cache'] / (multiply() / seconds[LIMIT]):.0%}")
    title = f"Latent and top-k attention, {options.threads} threads"
    show(title, of_latents, {"attnc one cache, share of the FMA limit": shares})


if __name__ == "__main__":
    main()
