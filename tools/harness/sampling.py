"""Seeded random shapes, data and memory layouts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.arrays import Array, store


@dataclass(frozen=True)
class Effort:
    """How much a device can be asked to do."""

    #: Random shapes for each check.
    shapes: int
    #: The most scores in one problem, counted in whole tiles, at width 64.
    scores: int
    #: Thread counts of further runs, which must give the same bits.
    repeats: tuple[int, ...] = ()
    capture: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    queries: int
    keys: int

    def __str__(self) -> str:
        return f"batch {self.batch}, heads {self.heads}, {self.queries} queries, {self.keys} keys"


LAYOUTS = ("dense", "tokens first", "padded", "transposed", "unaligned", "reversed")


def lay_out(array: Array, layout: str) -> Array:
    """The same elements with other strides."""
    if layout == "dense":
        return array
    if layout in ("tokens first", "transposed"):
        axes = (-1, -2) if layout == "transposed" or array.ndim == 2 else (-2, -3)
        return array.swapaxes(*axes).copy().swapaxes(*axes)
    if layout == "reversed":
        return array[..., ::-1, :].copy()[..., ::-1, :]
    before, after = (0, 16) if layout == "padded" else (1, 2)
    wide = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(before, after)])
    return wide[..., before:-after]


@dataclass(frozen=True)
class Sampler:
    rng: np.random.Generator
    effort: Effort

    def integer(self, low: int, high: int) -> int:
        """From `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))

    def normal(self, shape: tuple[int, ...], dtype: str = "f32", deviation: float = 1) -> Array:
        return store(deviation * self.rng.standard_normal(shape, np.float32), dtype)

    def layout(self) -> str:
        """Half of all tensors are dense."""
        return LAYOUTS[max(0, self.integer(2 - len(LAYOUTS), len(LAYOUTS) - 1))]

    def length(self) -> int:
        """Favours the edges of vectors and tiles."""
        edge = int(self.rng.choice([16, 32, 64, 128, 192, 256, 512, 1024])) + self.integer(-1, 1)
        choices = [self.integer(0, 4), self.integer(1, 70), self.integer(1, 400), edge]
        return int(self.rng.choice([*choices, self.integer(400, 1300)]))

    def affordable(self, shape: Shape, width: int) -> bool:
        tiles = -(-shape.queries // 64) * -(-shape.keys // 64) * shape.batch * shape.heads
        return tiles * 64 * max(width, 32) <= self.effort.scores

    def shapes(self, width: int) -> Iterator[Shape]:
        """Several ragged tiles each way, then few queries for many keys, then anything."""
        yield Shape(1, 2, self.integer(130, 160), self.integer(161, 200))
        yield Shape(2, 1, self.integer(1, 3), self.integer(520, 560))
        for _ in range(self.effort.shapes):
            while True:
                queries = self.length()
                keys = queries if self.integer(0, 2) == 0 else self.length()
                shape = Shape(self.integer(1, 3), self.integer(1, 4), queries, keys)
                if self.affordable(shape, width):
                    yield shape
                    break
