"""The shapes that are timed."""

import argparse
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from harness.graphs import Graph
from harness.sampling import Shape
from harness.variants import VARIANTS, Inputs, Variant, bottom_right, causal

CPU_PEERS = ["sdpa", "ort", "flex"]
GPU_PEERS = ["cudnn", "flash", "flex"]


@dataclass(frozen=True)
class Case:
    name: str
    variant: Variant
    shape: Shape
    width: int
    dtype: str = "bf16"
    #: Query heads for each head of K and V.
    group: int = 1
    extras: Inputs = field(default_factory=dict)

    @property
    def graph(self) -> Graph:
        return self.variant.graph(self.dtype, self.width)

    @property
    def memory_bound(self) -> bool:
        return self.shape.queries == 1

    @property
    def window(self) -> int:
        return int(self.extras.get("window", 0))

    @property
    def causal(self) -> bool:
        """Whether the mask is the lower triangle of a square, and nothing else."""
        square = self.shape.queries == self.shape.keys
        return square and self.variant.visible in (causal, bottom_right)

    @property
    def masked(self) -> bool:
        """Whether any other mask hides keys. In decoding, the one query sees them all."""
        return bool(self.variant.visible) and not self.causal and not self.memory_bound


def _square(batch: int, heads: int, tokens: int) -> Shape:
    return Shape(batch, heads, tokens, tokens)


def cpu_cases(dtype: str) -> list[Case]:
    plain, triangle = VARIANTS["plain"], VARIANTS["causal"]
    return [
        Case("bert", plain, _square(4, 12, 512), 64, dtype),
        Case("vit", plain, _square(8, 12, 197), 64, dtype),
        Case("gpt2", triangle, _square(1, 12, 1024), 64, dtype),
        Case("llama", triangle, _square(1, 8, 2048), 128, dtype),
        Case("small", plain, _square(1, 8, 32), 64, dtype),
    ]


def _gpu_cases() -> Iterator[Case]:
    """As in FlashAttention's charts: 16k tokens in a batch, and heads 2048 wide in all."""

    def case(name: str, width: int, thousands: int) -> Case:
        shape = _square(16 // thousands, 2048 // width, 1024 * thousands)
        return Case(f"{name}-bf16-d{width}-{thousands}k", VARIANTS[name], shape, width)

    for width in (64, 128, 256):
        for name in ("plain", "causal"):
            yield from (case(name, width, thousands) for thousands in (1, 2, 4, 8, 16))


GPU_CASES = list(_gpu_cases())


def regex(text: str) -> re.Pattern[str]:
    """The type of an option that filters by name."""
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def names_among(choices: list[str]) -> Callable[[str], list[str]]:
    """The type of an option that lists names, or "none"."""

    def parse(text: str) -> list[str]:
        names = [] if text in ("", "none") else text.split(",")
        if unknown := set(names) - set(choices):
            raise argparse.ArgumentTypeError(f"{unknown.pop()} is not among {', '.join(choices)}")
        return names

    return parse
