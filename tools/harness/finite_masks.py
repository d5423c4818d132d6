"""Finite masks are arithmetic: a score or a bias that is high enough outweighs one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from harness.arrays import Array
from harness.graphs import Graph
from harness.oracle import attend
from harness.problems import Check, Problem
from harness.sampling import Sampler
from harness.variants import Inputs

WIDTH, HEADS, KEYS = 16, 4, 400


@dataclass(frozen=True)
class FiniteMask:
    """Ops from the product %s, the bias %t and whether the key is %hidden, to %score."""

    name: str
    ops: str
    score: Callable[[Array, Array, Array], Array]
    dtype: str = "f32"

    def graph(self) -> Graph:
        text = f"""
        !heads = tensor<?x?x?x{WIDTH}x{self.dtype}>
        !scores = tensor<?x?x?x?xf32>
        func.func @attend(%q: !heads, %k: !heads, %v: !heads, %bias: tensor<?xf32>) -> !heads {{
          %dots = attn.matmul %q, %k transpose_rhs grouped : (!heads, !heads) -> !scores
          %scores = linalg.map ins(%dots : !scores) outs(%dots : !scores) (%s: f32, %unused: f32) {{
            %i = linalg.index 2 : index
            %j = linalg.index 3 : index
            %hidden = arith.cmpi sgt, %j, %i : index
            %t = tensor.extract %bias[%j] : tensor<?xf32>
            %zero = arith.constant 0.0 : f32
            %low = arith.constant -1.0e4 : f32
            %mask = arith.select %hidden, %low, %zero : f32
            {self.ops}
            linalg.yield %score : f32
          }}
          %weights = attn.softmax %scores : !scores
          %out = attn.matmul %weights, %v grouped : (!scores, !heads) -> !heads
          return %out : !heads
        }}"""
        return Graph(f"finite-{self.name}-{self.dtype}", text)

    def _expected(self, inputs: Inputs, exact: bool) -> list[Array]:
        q = inputs["q"]
        k, v = (np.repeat(inputs[name], 2, axis=1) for name in "kv")
        hidden = ~np.tri(q.shape[2], KEYS, dtype=bool)
        bias = inputs["bias"]
        return [attend(q, k, v, exact=exact, modify=lambda s: self.score(s, bias, hidden)).output]

    def problems(self, sampler: Sampler) -> Iterator[Problem]:
        """One late key of the last head gets a product, or a bias, of about 20,000."""
        for queries in (2, 40):
            for high in ("nothing", "product", "negative product", "bias"):
                inputs = {
                    "q": sampler.normal((1, HEADS, queries, WIDTH), self.dtype),
                    "k": sampler.normal((1, HEADS // 2, KEYS, WIDTH), self.dtype),
                    "v": sampler.normal((1, HEADS // 2, KEYS, WIDTH), self.dtype),
                    "bias": np.zeros(KEYS, np.float32),
                }
                key = sampler.integer(300, KEYS - 1)
                if high == "bias":
                    inputs["bias"][key] = 2e4
                elif high != "nothing":
                    inputs["q"][0, -1, :, 0] = 4
                    inputs["k"][0, -1, key, 0] = 5e3 if high == "product" else -5e3
                if self.name == "table":
                    inputs["bias"][200:] -= 1e4
                yield Problem(f"{queries} queries, {high}", inputs, partial(self._expected, inputs))


_ADD = "%score = arith.addf %s, %mask : f32"
MASKS = [
    FiniteMask("added", _ADD, lambda s, t, hidden: s - 1e4 * hidden),
    FiniteMask("added", _ADD, lambda s, t, hidden: s - 1e4 * hidden, "f16"),
    FiniteMask("table", "%score = arith.addf %s, %t : f32", lambda s, t, hidden: s + t),
    FiniteMask(
        "subtracted",
        "%score = arith.subf %mask, %s : f32",
        lambda s, t, hidden: -1e4 * hidden - s,
    ),
    FiniteMask(
        "biased",
        """%chosen = arith.select %hidden, %low, %s : f32
           %score = arith.addf %chosen, %t : f32""",
        lambda s, t, hidden: np.where(hidden, -1e4, s) + t,
    ),
]


def checks() -> Iterator[Check]:
    for mask in MASKS:
        yield Check(f"finite/{mask.name}-{mask.dtype}", mask.graph(), mask.problems)
