"""The graphs that checks and benchmarks compile."""

import math
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


class CompileError(Exception):
    pass


@dataclass(frozen=True)
class Graph:
    """The text of one function. Graphs with the same name are the same."""

    name: str
    text: str
    fuses: bool = True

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
        return re.findall(r"%(\w+)", self._signature()[2])

    @property
    def results(self) -> int:
        return self._signature()[3].count("%")

    def compile(self, library: Path, flags: Sequence[str]) -> None:
        command = ["attn-compile", "-", "-o", str(library), *flags]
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


MASKS = {
    "plain": ("", ""),
    "causal": ("", "causal top_left : !scores"),
    "bottom_right": ("", "causal bottom_right : !scores"),
    "boolean": (", %mask: tensor<{0}xi1>", "where %mask : !scores, tensor<{0}xi1>"),
    "additive": (", %mask: tensor<{0}x{1}>", "add %mask : !scores, tensor<{0}x{1}>"),
}


def sdpa(
    mask: str,
    dtype: str,
    dk: int,
    dv: int | None = None,
    *,
    rank: int = 4,
    mask_shape: str = "?x?x?x?",
    bias_type: str = "f32",
    returns: str = "out",
) -> Graph:
    """softmax(mask(Q Kᵀ / √dk)) V. `returns` lists values, such as "out, weights"."""
    argument, operands = (part.format(mask_shape, bias_type) for part in MASKS[mask])
    masking = f"%masked = attn.mask %scaled {operands}" if operands else ""
    names = returns.split(", ")
    types = ", ".join("!values" if name == "out" else "!scores" for name in names)
    leading = "?x" * (rank - 1)
    text = f"""
    !keys = tensor<{leading}{dk}x{dtype}>
    !values = tensor<{leading}{dv or dk}x{dtype}>
    !scores = tensor<{leading}?xf32>
    func.func @sdpa(%q: !keys, %k: !keys, %v: !values{argument}) -> ({types}) {{
      %dots = attn.matmul %q, %k transpose_rhs : (!keys, !keys) -> !scores
      %scaled = attn.scale %dots by {scale_for(dk)} : !scores
      {masking}
      %weights = attn.softmax {"%masked" if operands else "%scaled"} : !scores
      %out = attn.matmul %weights, %v : (!scores, !values) -> !values
      return {", ".join("%" + name for name in names)} : {types}
    }}"""
    traits = [
        mask,
        dtype,
        f"d{dk}" + (f"v{dv}" if dv not in (None, dk) else ""),
        mask_shape.replace("?", "n") if argument else "",
        bias_type if bias_type != "f32" else "",
        f"rank{rank}" if rank != 4 else "",
        *names[1:],
    ]
    return Graph("-".join(filter(None, traits)), text, fuses=len(names) == 1)
