"""The graphs that checks and benchmarks compile."""

import math
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from harness import ops
from harness.arrays import Array
from harness.builder import Value, argument, evaluate, write

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


class CompileError(Exception):
    pass


@dataclass(frozen=True)
class Graph:
    """The text of one function. Graphs with the same name are the same."""

    name: str
    text: str
    fuses: bool = True
    twin: Callable[[Mapping[str, Array], bool], list[Array]] | None = field(
        default=None, compare=False
    )
    #: With these, the function also takes d_0, d_1, …, and then gives these arguments' gradients.
    wrt: tuple[str, ...] = ()
    #: Fields of --schedule that it always has on a GPU.
    gpu_schedule: str = ""

    @staticmethod
    def of(
        name: str,
        inputs: Sequence[Value],
        results: Sequence[Value],
        *,
        entry: str = "f",
        fuses: bool = True,
    ) -> "Graph":
        return Graph(name, write(entry, inputs, results), fuses, partial(evaluate, results))

    def evaluate(self, inputs: Mapping[str, Array], exact: bool) -> list[Array]:
        """The results in float64 if `exact`, else as the unfused graph rounds them."""
        assert self.twin, f"{self.name} has no twin"
        return self.twin(inputs, exact)

    def _signature(self) -> re.Match[str]:
        code = re.sub(r"//.*", "", self.text)
        match = re.search(r"func\.func @(\w+)\((.*?)\)\s*->.*\breturn ([^:]*)", code, re.DOTALL)
        assert match, f"{self.name} has no function"
        return match

    @property
    def entry(self) -> str:
        return self._signature()[1]

    @property
    def arguments(self) -> list[str]:
        cotangents = [f"d_{n}" for n in range(self.results - len(self.wrt)) if self.wrt]
        return re.findall(r"%(\w+)", self._signature()[2]) + cotangents

    @property
    def results(self) -> int:
        return self._signature()[3].count("%") + len(self.wrt)

    def compile(self, library: Path, flags: Sequence[str]) -> None:
        if self.gpu_schedule and any(flag.startswith("--target=sm_") for flag in flags):
            given = [flag for flag in flags if flag.startswith("--schedule=")]
            fields = [self.gpu_schedule, *(flag.partition("=")[2] for flag in given)]
            flags = [flag for flag in flags if flag not in given]
            flags.append(f"--schedule={','.join(filter(None, fields))}")
        command = ["attn-compile", "-", "-o", str(library), *flags]
        if self.wrt:
            command += ["--gradient=joint", f"--wrt={','.join(self.wrt)}"]
        if self.fuses:
            command.append("--require-fusion")
        done = subprocess.run(command, input=self.text, capture_output=True, text=True)
        if done.returncode:
            raise CompileError(done.stderr.strip() or f"attn-compile ended with {done.returncode}")


def scale_for(width: int) -> float:
    return round(1 / math.sqrt(width), 8)


def example(name: str, dtype: str, width: int) -> Graph:
    """A file of examples/, with heads of another width and type."""
    text = (EXAMPLES / f"{name}.mlir").read_text()
    text = text.replace("x64xf32>", f"x{width}x{dtype}>")
    text = text.replace("by 0.125", f"by {scale_for(width)}")
    return Graph(f"{name}-{dtype}-d{width}", text)


def padded_window(name: str, dtype: str, width: int) -> Graph:
    """The sliding window of examples/, with a mask for padding keys as well."""
    keep = "tensor<?x1x1x?xi1>"
    text = example("window", dtype, width).text.replace("index) ->", f"index, %real: {keep}) ->")
    text = text.replace(
        "%weights = attn.softmax %masked",
        f"%kept = attn.mask %masked where %real : !scores, {keep}\n%weights = attn.softmax %kept",
    )
    return Graph(f"{name}-{dtype}-d{width}", text)


def sdpa(
    mask: str,
    dtype: str,
    dk: int,
    dv: int | None = None,
    *,
    rank: int = 4,
    mask_shape: str = "?x?x?x?",
    bias_type: str = "f32",
    also: str = "",
) -> Graph:
    """softmax(mask(Q Kᵀ / √dk)) V. It may `also` return the "dots" or the "weights"."""
    widths = {"q": dk, "k": dk, "v": dv or dk}
    q, k, v = inputs = [argument(x, f"{'?x' * (rank - 1)}{n}x{dtype}") for x, n in widths.items()]
    dots = ops.dots(q, k)
    scores = ops.scale(dots, scale_for(dk))
    traits = [mask, dtype, f"d{dk}" + (f"v{dv}" if dv not in (None, dk) else "")]
    if mask in ("boolean", "additive"):
        inputs.append(argument("mask", f"{mask_shape}x{'i1' if mask == 'boolean' else bias_type}"))
        scores = ops.mask(scores, inputs[-1])
        traits += [mask_shape.replace("?", "n"), bias_type * (bias_type != "f32")]
    elif mask != "plain":
        scores = ops.causal(scores, "top_left" if mask == "causal" else mask)
    weights = ops.softmax(scores)
    results = [ops.matmul(weights, v), *{"": [], "dots": [dots], "weights": [weights]}[also]]
    name = "-".join(filter(None, [*traits, f"rank{rank}" * (rank != 4), also]))
    return Graph.of(name, inputs, results, entry="sdpa", fuses=not also)
