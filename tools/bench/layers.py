"""Whole multi-head attention layers, in attnc, PyTorch, ONNX Runtime and OpenVINO."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.cases import HEAD, LayerCase
from bench.machine import MCPU
from bench.tables import markdown
from bench.timing import take_turn
from bench.workload import TYPES, Contender, Link, describe, from_numpy, to_numpy
from harness import abi
from harness.graphs import Graph
from harness.oracle import require_accurate


class LayerWorkload:
    def __init__(self, case: LayerCase, folder: Path = Path(), device: str = "cpu") -> None:
        self.case, self._folder, self.flops = case, folder, case.flops
        rng = np.random.default_rng(0)
        self._arrays = case.layer.sample(rng, case.dtype, case.batch, case.tokens)
        # Copies, as PyTorch's allocator aligns them.
        self._tensors = {
            name: from_numpy(array).to(device, copy=True) for name, array in self._arrays.items()
        }
        self._output = torch.empty_like(self._tensors["x"])
        self._expected = [case.layer.evaluate(self._arrays, e)[0] for e in (True, False)]

    def verify(self, contender: Contender) -> None:
        self._output.fill_(float("nan"))
        exact, unfused = self._expected
        require_accurate(to_numpy(contender().contiguous()), exact, unfused)

    def _graph(self, constant: bool) -> Graph:
        case = self.case
        text = case.graph.text
        if constant:
            weights = re.findall(r"%(\w+): (!weight|!bias)", text)
            lines = (f"%{n} = arith.constant dense_resource<{n}> : {t}" for n, t in weights)
            text = re.sub(r",\s+%wq: .*?\{", ") -> !tokens {" + "\n".join(lines), text, flags=re.S)
            blobs = (f'{n}: "0x40000000{self._arrays[n].tobytes().hex()}"' for n, _ in weights)
            text += "{-# dialect_resources: {builtin: {" + ", ".join(blobs) + "}} #-}"
        return Graph(f"{case.name}-{case.dtype}-{constant}", text)

    def compile_ours(self, threads: int, constant: bool) -> Contender:
        """With the weights as constants of the graph, or as arguments."""
        library = self._folder / f"{self.case.name}-{self.case.dtype}-{constant}.so"
        if not library.exists():
            self._graph(constant).compile(library, [f"--mcpu={MCPU}"])
        return self.ours(str(library), abi.Context(threads), constant)

    def ours(
        self, library: str, context: abi.Context, constant: bool = False, link: Link = abi.function
    ) -> Contender:
        tensors = [*([self._tensors["x"]] if constant else self._tensors.values()), self._output]
        arguments = [byref(context), *(byref(describe(x)) for x in tensors)]
        entry = link(library, "multi_head")

        def call() -> Any:
            entry(*arguments).check()
            return self._output

        return call

    def _packed(self, kind: str) -> Any:
        return torch.cat([self._tensors[kind + name] for name in "qkv"])

    def torch_spellings(self) -> Iterator[tuple[str, Contender]]:
        case, x = self.case, self._tensors["x"]
        weight, bias = self._packed("w"), self._packed("b")
        out_weight, out_bias = self._tensors["wo"], self._tensors["bo"]
        module = torch.nn.MultiheadAttention(case.width, case.heads, batch_first=True)
        state = {"in_proj_weight": weight, "in_proj_bias": bias}
        module.load_state_dict(state | {"out_proj.weight": out_weight, "out_proj.bias": out_bias})
        module.to(TYPES[case.dtype]).eval()
        yield "MultiheadAttention", lambda: module(x, x, x, need_weights=False)[0]
        yield "linear and SDPA", self.sdpa()

    def sdpa(self) -> Contender:
        case, x = self.case, self._tensors["x"]
        weight, bias = self._packed("w"), self._packed("b")
        out_weight, out_bias = self._tensors["wo"], self._tensors["bo"]

        def by_hand() -> Any:
            functional = torch.nn.functional
            projected = functional.linear(x, weight, bias).unflatten(2, (3, case.heads, HEAD))
            heads = functional.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4))
            return functional.linear(heads.transpose(1, 2).flatten(2), out_weight, out_bias)

        return by_hand

    def ort_spellings(self, threads: int) -> Iterator[tuple[str, Contender]]:
        """The weights are initializers, which ONNX Runtime packs when it loads them."""
        from onnx import helper

        from bench.ort import MICROSOFT, bind

        weights = {name: self._tensors[name].t() for name in self._tensors if name != "x"}
        weights |= {"wqkv": self._packed("w").T, "bqkv": self._packed("b")}
        node, heads = helper.make_node, self.case.heads

        def linear(source: str, name: str, result: str) -> list[Any]:
            product = node("MatMul", [source, "w" + name], [result + "0"])
            return [product, node("Add", [result + "0", "b" + name], [result])]

        unbiased = [node("MatMul", ["x", "w" + name], [name]) for name in "qkv"]
        biased = [step for name in "qkv" for step in linear("x", name, name)]
        contrib = {"domain": MICROSOFT, "num_heads": heads}
        spellings = {
            "com.microsoft.Attention": [node("Attention", ["x", "wqkv", "bqkv"], "h", **contrib)],
            "MultiHeadAttention": [
                *unbiased,
                node("MultiHeadAttention", [*"qkv", "bqkv"], "h", **contrib),
            ],
            "Attention": [
                *biased,
                node("Attention", "qkv", "h", q_num_heads=heads, kv_num_heads=heads),
            ],
        }
        for name, attention in spellings.items():
            nodes = [*attention, *linear("h", "o", "out")]
            used = {n: weights[n] for step in nodes for n in step.input if n in weights}
            inputs, outputs = {"x": self._tensors["x"]}, {"out": self._output}
            yield name, bind(nodes, inputs, outputs, self._output, threads, used)

    def openvino_spellings(self, threads: int) -> Iterator[tuple[str, Contender]]:
        """The weights are constants, which OpenVINO packs."""
        from bench.openvino import bind, constant, ops

        def linear(source: Any, name: str) -> Any:
            weight, bias = (constant(self._tensors[kind + name]) for kind in "wb")
            return ops.add(ops.matmul(source, weight, False, True), bias)

        def layer(x: Any) -> Any:
            order, split = [0, 2, 1, 3], [0, 0, self.case.heads, HEAD]
            heads = (ops.transpose(ops.reshape(linear(x, n), split, True), order) for n in "qkv")
            attended = ops.transpose(ops.scaled_dot_product_attention(*heads), order)
            return linear(ops.reshape(attended, [0, 0, -1], True), "o")

        yield "MatMul and SDPA", bind(layer, [self._tensors["x"]], self._output, threads)


def _fastest(
    work: LayerWorkload, spellings: Iterable[tuple[str, Contender]]
) -> tuple[str, Contender]:
    def trial(spelling: tuple[str, Contender]) -> float:
        work.verify(spelling[1])
        return min(take_turn(spelling[1]) for _ in range(2))

    return min(spellings, key=trial)


def _measure(
    work: LayerWorkload, threads: int, options: argparse.Namespace, multiply: Callable[..., float]
) -> list[str]:
    case, spellings = work.case, []
    torch.set_num_threads(threads)
    contenders = {
        "attnc": work.compile_ours(threads, True),
        "arguments": work.compile_ours(threads, False),
    }
    for contender in contenders.values():
        work.verify(contender)
    peers = {"torch": work.torch_spellings()} if "sdpa" in options.peers else {}
    if "ort" in options.peers and case.dtype == "f32":
        peers["ort"] = work.ort_spellings(threads)
    if "openvino" in options.peers:
        peers["openvino"] = work.openvino_spellings(threads)
    for peer, candidates in peers.items():
        spelling, contenders[peer] = _fastest(work, candidates)
        spellings.append(spelling)

    contenders["limit"] = partial(multiply, threads, case.dtype == "bf16")
    seconds = dict.fromkeys(contenders, math.inf)
    for _ in range(options.rounds):
        for name, contender in contenders.items():
            seconds[name] = min(seconds[name], take_turn(contender))
    limit = contenders["limit"]() / seconds["limit"]
    best = min((seconds[peer] for peer in peers), default=None)
    times = [seconds.get(name) for name in ("attnc", "arguments", "torch", "ort", "openvino")]
    return [
        *(case.name, case.dtype, str(threads)),
        *(f"{time * 1e3:#.3g}".rstrip(".") if time else "" for time in times),
        f"{best / seconds['attnc']:.2f}" if best else "",
        f"{case.flops / seconds['attnc'] / limit:.0%} of {limit / 1e9:.0f} GFLOP/s",
        "; ".join(spellings),
    ]


def measure_layers(
    cases: list[LayerCase],
    options: argparse.Namespace,
    folder: Path,
    multiply: Callable[..., float],
) -> str:
    """Returns a table. `multiply` is the loop of limits.c."""
    rows = []
    for case in cases:
        print(f"{case.name} {case.dtype}", file=sys.stderr, flush=True)
        work = LayerWorkload(case, folder)
        rows += [_measure(work, threads, options, multiply) for threads in options.threads]
    header = ["case", "type", "threads", "attnc", "as arguments", "torch", "ort", "openvino"]
    return markdown([*header, "peer / attnc", "share of the limit", "fastest spellings"], rows)
