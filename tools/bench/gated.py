"""Times gated linear attention beside ONNX Runtime, OpenVINO and transformers' PyTorch.

Every contender's result is checked first, against the recurrence in float64. Prints Markdown.
"""

import argparse
import importlib
import inspect
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator
from ctypes import byref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from onnx import helper

from bench import ort
from bench.cases import names_among, regex
from bench.gated_layers import find_layers, measure_layers
from bench.machine import MCPU
from bench.tables import markdown
from bench.timing import take_turn
from bench.workload import Contender, describe
from harness import abi
from harness.graphs import Graph

#: ONNX Runtime has two fused ops: LinearAttention, and GatedDeltaNet, which is "ort-gdn".
PEERS = ["ort", "ort-gdn", "openvino", "transformers"]
CHECKED_TOKENS = 96
TEN_CALLS = "ten calls"

#: The nodes, inputs and outputs of an ONNX model, and its result.
Model = tuple[list[Any], dict[str, Any], dict[str, Any], Any]


@dataclass(frozen=True)
class Case:
    name: str
    gate: Literal["", "token", "channel"]
    delta: bool
    tokens: int = 2048
    heads: int = 16
    width: int = 128
    #: Whether the graph is (Q Kᵀ ⊙ D) V, and not attn.recurrence.
    quadratic: bool = False
    has_peers: bool = True

    @property
    def rule(self) -> str:
        return "_".join(["gated"] * bool(self.gate) + ["delta"] * self.delta) or "linear"


FOUR_RULES = [
    Case("linear", "", False),
    Case("gated", "token", False),
    Case("delta", "", True),
    Case("gated-delta", "token", True),
]
PREFILL = [*FOUR_RULES, Case("gla", "channel", False), Case("kda", "channel", True)]
QUADRATIC = Case("quadratic", "token", False, quadratic=True, has_peers=False)
CASES = [
    *PREFILL,
    *(replace(case, name=f"{case.name}-decode", tokens=1, heads=32) for case in PREFILL),
    replace(FOUR_RULES[3], name="gated-delta-10x", tokens=20_480, has_peers=False),
    QUADRATIC,
    replace(QUADRATIC, name="quadratic-10x", tokens=20_480),
]

_RECURRENCE = """
!tokens = tensor<?x?x?x{width}xf32>
!state = tensor<?x?x{width}x{width}xf32>
!gate = tensor<?x?x?x{gates}xf32>
!beta = tensor<?x?x?xf32>
func.func @gated({parameters}) -> (!tokens, !state) {{
  %out, %next = attn.recurrence {operands} from %state {{scale = {scale}}}
      : ({types}) -> (!tokens, !state)
  return %out, %next : !tokens, !state
}}"""

_QUADRATIC = """
!tokens = tensor<?x?x?x{width}xf32>
!gate = tensor<?x?x?xf32>
!scores = tensor<?x?x?x?xf32>
func.func @gated(%q: !tokens, %k: !tokens, %v: !tokens, %gate: !gate) -> !tokens {{
  %dots = attn.matmul %q, %k transpose_rhs : (!tokens, !tokens) -> !scores
  %scores = attn.scale %dots by {scale} : !scores
  %sums = attn.cumsum %gate along 2 : !gate
  %ages = linalg.generic {{
      indexing_maps = [affine_map<(b, h, i, j) -> (b, h, i)>, affine_map<(b, h, i, j) -> (b, h, j)>,
                       affine_map<(b, h, i, j) -> (b, h, i, j)>],
      iterator_types = ["parallel", "parallel", "parallel", "parallel"]}}
      ins(%sums, %sums : !gate, !gate) outs(%dots : !scores) {{
  ^bb0(%query: f32, %key: f32, %unused: f32):
    %age = arith.subf %query, %key : f32
    linalg.yield %age : f32
  }} -> !scores
  %causal = attn.mask %ages causal top_left : !scores
  %decay = math.exp %causal : !scores
  %weights = arith.mulf %scores, %decay : !scores
  %out = attn.matmul %weights, %v : (!scores, !tokens) -> !tokens
  return %out : !tokens
}}"""


def _run_in_pieces(rule: Any, operands: tuple[Any, ...], state: Any) -> Any:
    """transformers' KDA holds a decay for each pair of tokens in a chunk and each channel.

    With its own chunks of 64 that is gigabytes. Short chunks and pieces are several times faster.
    """
    rows = []
    for piece in zip(*(x.split(256, 1) for x in operands), strict=True):
        out, state = rule(*piece, chunk_size=8, initial_state=state, output_final_state=True)
        rows.append(out)
    return torch.cat(rows, 1)


class Workload:
    """Tensors are [batch, tokens, heads, d], as a model's projections leave them."""

    def __init__(self, case: Case) -> None:
        self.case, self.scale = case, case.width**-0.5
        torch.manual_seed(0)
        rows = (1, case.tokens, case.heads)
        q, k, v = (torch.randn(*rows, case.width) for _ in range(3))
        self.inputs = {"q": q, "k": torch.nn.functional.normalize(k, dim=-1), "v": v}
        if case.gate:
            channels = [case.width] * (case.gate == "channel")
            self.inputs["gate"] = torch.nn.functional.logsigmoid(torch.randn(*rows, *channels) + 2)
        if case.delta:
            self.inputs["beta"] = torch.rand(rows)
        self.state = torch.randn(1, case.heads, case.width, case.width) * (not case.quadratic)
        self._expected = self._evaluate()

    def _evaluate(self) -> Any:
        state, rows = self.state[0].double(), []
        for token in range(min(self.case.tokens, CHECKED_TOKENS)):
            x = {name: tensor[0, token].double() for name, tensor in self.inputs.items()}
            update = x["v"]
            if "gate" in x:
                state = state * x["gate"].exp().view(self.case.heads, -1, 1)
            if "beta" in x:
                update = x["beta"][:, None] * (update - (x["k"][:, None] @ state)[:, 0])
            state = state + x["k"][:, :, None] * update[:, None]
            rows.append((x["q"][:, None] @ state)[:, 0] * self.scale)
        return torch.stack(rows)

    def verify(self, name: str, contender: Contender) -> None:
        out = contender().reshape(self.inputs["v"].shape)
        error = (out[0, :CHECKED_TOKENS] - self._expected).abs().max() / self._expected.abs().max()
        if not (error < 1e-4 and out.isfinite().all()):
            raise SystemExit(f"error: {name} is wrong on {self.case.name}, by {error:.2g}")

    def _graph(self) -> str:
        case, extras = self.case, list(self.inputs)[3:]
        types = dict.fromkeys("qkv", "!tokens") | {x: f"!{x}" for x in [*extras, "state"]}
        return (_QUADRATIC if case.quadratic else _RECURRENCE).format(
            width=case.width,
            scale=self.scale,
            gates=case.width if case.gate == "channel" else 1,
            parameters=", ".join(f"%{name}: {kind}" for name, kind in types.items()),
            operands="delta " * case.delta + "%q, %k, %v" + "".join(f" {x} %{x}" for x in extras),
            types=", ".join(types.values()),
        )

    def ours(self, folder: Path, threads: int) -> Contender:
        case = self.case
        library = folder / f"{case.rule}-{case.gate}-{case.quadratic}.so"
        if not library.exists():
            Graph(case.name, self._graph()).compile(library, [f"--mcpu={MCPU}"])
        out = torch.empty_like(self.inputs["v"])
        tensors = {name: x.transpose(1, 2) for name, x in self.inputs.items()}
        if case.gate == "token" and not case.quadratic:
            tensors["gate"] = tensors["gate"][..., None]
        results = [out.transpose(1, 2)]
        if not case.quadratic:
            results = [self.state, *results, torch.empty_like(self.state)]
        described = map(describe, [*tensors.values(), *results])
        arguments = [byref(abi.Context(threads)), *map(byref, described)]
        entry = abi.function(str(library), "gated")
        borrowed = (out, tensors, results)  # the descriptors hold only addresses

        def call() -> Any:
            entry(*arguments).check()
            return borrowed[0]

        return call

    def _node(self, op: str, inputs: dict[str, Any], order: str, **attributes: int) -> Model:
        names = [name if name in inputs else "" for name in order.split()]
        node = helper.make_node(
            op,
            names,
            ["out", "next"],
            domain=ort.MICROSOFT,
            update_rule=self.case.rule,
            **attributes,
        )
        out = torch.empty_like(inputs["v"])
        return [node], inputs, {"out": out, "next": torch.empty_like(self.state)}, out

    def _linear_attention(self) -> Model:
        inputs = {name: x.flatten(2) for name, x in self.inputs.items()} | {"state": self.state}
        heads = dict.fromkeys(["q_num_heads", "kv_num_heads"], self.case.heads)
        return self._node("LinearAttention", inputs, "q k v state gate beta", **heads)

    def _gated_delta_net(self) -> Model:
        inputs = self.inputs | {"state": self.state.mT.contiguous()}
        return self._node("GatedDeltaNet", inputs, "q k v cu_seqlens gate beta state")

    def _transformers(self) -> Iterator[Contender]:
        """It has the functions of Gated DeltaNet, KDA and Mamba-2."""

        def find(model: str, name: str) -> Any:
            module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
            return inspect.unwrap(getattr(module, name))

        case, (q, k, v, *_) = self.case, self.inputs.values()
        gate = self.inputs.get("gate", torch.zeros(v.shape[:3]))
        if case.delta:
            form = "recurrent" if case.tokens == 1 else "chunk"
            if case.gate == "channel":
                rule = find("kimi_linear", f"{form}_kimi_delta_attention")
            else:
                rule = find("qwen3_next", f"torch_{form}_gated_delta_rule")
            operands = q, k, v, gate, self.inputs["beta"]
            if case.gate == "channel" and case.tokens > 1:
                yield lambda: _run_in_pieces(rule, operands, self.state)
            else:
                yield lambda: rule(*operands, initial_state=self.state, output_final_state=True)[0]
        elif case.gate == "token" and case.tokens > 1:
            # Its steps scale both the gate and the values.
            scan, steps, rates = find("mamba2", "mamba2_chunk_scan"), -gate, -torch.ones(case.heads)
            scanned = (v / steps[..., None], steps, rates, k, q * self.scale, 64)
            state = self.state.mT.contiguous()
            yield lambda: scan(*scanned, initial_states=state, return_final_states=True)[0]

    def peers(self, names: list[str], threads: int) -> Iterator[tuple[str, Contender]]:
        if "ort" in names:
            yield "ort", ort.bind(*self._linear_attention(), threads)
        if "ort-gdn" in names:
            yield "ort-gdn", ort.bind(*self._gated_delta_net(), threads)
        if "openvino" in names and self.case.delta and self.case.gate != "channel":
            q, k, v, *_, beta = self.inputs.values()
            inputs = [q, k, v, self.state, self.inputs.get("gate", torch.zeros_like(beta)), beta]
            bind = importlib.import_module("bench.openvino").bind_gated_delta_net
            yield "openvino", bind(inputs, [*map(torch.empty_like, inputs[2:4])], threads)
        if "transformers" in names:
            yield from (("transformers", call) for call in self._transformers())


def prepare(case: Case, options: argparse.Namespace, folder: Path) -> dict[str, Contender]:
    print(case.name, file=sys.stderr, flush=True)
    work = Workload(case)
    contenders = {"attnc": work.ours(folder, options.threads)}
    contenders |= work.peers(options.peers * case.has_peers, options.threads)
    for name, contender in contenders.items():
        work.verify(name, contender)
    if case.name.endswith("-10x"):
        # The least time of a short call dodges disturbances that a long one cannot.
        short = Workload(replace(case, tokens=case.tokens // 10)).ours(folder, options.threads)
        contenders[TEN_CALLS] = lambda: [short() for _ in range(10)]
    return contenders


def measure(contenders: dict[str, Contender], rounds: int) -> dict[str, float]:
    seconds = dict.fromkeys(contenders, math.inf)
    for turn in range(rounds):
        for name, contender in contenders.items():
            # One that takes a second repeats its time well enough.
            if turn == 0 or seconds[name] < 1:
                seconds[name] = min(seconds[name], take_turn(contender))
    return seconds


def show(results: dict[str, dict[str, float]], peers: list[str]) -> None:
    def row(name: str, seconds: dict[str, float]) -> list[str]:
        times = [f"{seconds[x] * 1e3:#.3g}".rstrip(".") if x in seconds else "" for x in columns]
        fastest = min((seconds[peer] for peer in peers if peer in seconds), default=0)
        return [name, *times, f"{fastest / seconds['attnc']:.2f}" if fastest else ""]

    columns = ["attnc", *peers]
    print(markdown(["case", *columns, "peer / attnc"], [row(*x) for x in results.items()]))
    rules = [results.get(case.name, {}) for case in FOUR_RULES]
    for peer in peers if all(rules) else []:
        mean = statistics.geometric_mean(x[peer] / x["attnc"] for x in rules if peer in x)
        print(
            f"\nGeometric mean of {peer} / attnc over those of the four rules it has: {mean:.2f}."
        )
    for name, seconds in results.items():
        if TEN_CALLS in seconds:
            short = seconds[TEN_CALLS] / 10
            ratio = seconds["attnc"] / short
            print(f"\n{name} takes {ratio:.1f} times the {short * 1e3:.3g} of a tenth of it.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench gated", description=__doc__)
    add = parser.add_argument
    add("--filter", type=regex, default="", help="only cases named so")
    add("--peers", type=names_among(PEERS), default=PEERS, help=",".join(PEERS))
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=7, help="turns that each contender takes")
    options = parser.parse_args()
    cases = [case for case in CASES if options.filter.search(case.name)]
    layers = find_layers(options.filter)
    if not (cases or layers) or min(options.rounds, options.threads) < 1:
        raise SystemExit("error: the options leave nothing to do")
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        results = {
            case.name: measure(prepare(case, options, Path(folder)), options.rounds)
            for case in cases
        }
        layer_table = measure_layers(layers, options.rounds)
    print(f"### Gated linear attention, f32, {options.threads} threads: milliseconds\n")
    if cases:
        show(results, options.peers)
    if layers:
        print(f"\n{layer_table}")


if __name__ == "__main__":
    main()
