"""Graphs that take the less common ways through fusion and tiling."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from harness.arrays import Array
from harness.graphs import Graph
from harness.oracle import attend
from harness.problems import Check, Problem
from harness.sampling import Sampler, Shape
from harness.variants import Inputs

WIDTH = 16
SHAPES = [Shape(3, 2, 150, 200), Shape(3, 2, 2, 2100), Shape(2, 1, 20, 0)]


@dataclass(frozen=True)
class Chain:
    """Ops from `%dots` to `%scores`, and the same in NumPy."""

    name: str
    arguments: str
    ops: str
    scores: Callable[[Inputs, Array], Array]
    #: Draws the arguments, given which keys of each sequence are not padding.
    extras: Callable[[Array], Inputs]
    #: Whether a sequence that is all padding gives zeros, and so never reads K or V.
    selects: bool = True

    def graph(self) -> Graph:
        text = f"""
        !heads = tensor<?x?x?x{WIDTH}xf32>
        !scores = tensor<?x?x?x?xf32>
        !rows = tensor<?x?x?xf32>
        #all = affine_map<(b, h, i, j) -> (b, h, i, j)>
        #keys = affine_map<(b, h, i, j) -> (b, j)>
        #map = {{indexing_maps = [#keys, #all],
                 iterator_types = ["parallel", "parallel", "parallel", "parallel"]}}
        func.func @chain(%q: !heads, %k: !heads, %v: !heads, {self.arguments}) -> (!heads, !rows) {{
          %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
          {self.ops}
          %lse = attn.logsumexp %scores : !scores -> !rows
          %weights = attn.softmax %scores : !scores
          %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
          return %out, %lse : !heads, !rows
        }}"""
        return Graph(self.name, text)

    def _expected(self, inputs: Inputs, exact: bool) -> list[Array]:
        q, k, v = (inputs[name] for name in "qkv")
        attention = attend(q, k, v, exact=exact, modify=partial(self.scores, inputs))
        return [attention.output, attention.logsumexp]

    def problems(self, sampler: Sampler) -> Iterator[Problem]:
        """One sequence is padded on the right, one is all padding, one is padded on the left."""
        for shape in SHAPES:
            key = np.arange(shape.keys)
            cut = sampler.integer(shape.keys // 3, shape.keys // 2)
            real = np.array([key < cut, key < 0, key >= cut])[: shape.batch]
            inputs = self.extras(real) | {
                name: sampler.normal((shape.batch, shape.heads, length, WIDTH))
                for name, length in zip("qkv", (shape.queries, shape.keys, shape.keys), strict=True)
            }
            # Padding is never read, but for the rows that a finite mask covers wholly.
            unread = ~real if self.selects else ~real & real[:, :1]
            poisoned = {n: np.where(unread[:, None, :, None], np.nan, inputs[n]) for n in "kv"}
            yield Problem(str(shape), inputs | poisoned, partial(self._expected, inputs))


def _per_key(array: Array) -> Array:
    return array[:, None, None, :]


def _causal(scores: Array) -> Array:
    queries, keys = scores.shape[2:]
    return np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)


def _by_key(element: str, body: str) -> str:
    return f"""
    %scores = linalg.generic #map ins(%mask : tensor<?x?x{element}>) outs(%dots : !scores) {{
    ^bb0(%m: {element}, %s: f32):
      {body}
      linalg.yield %score : f32
    }} -> !scores"""


LOWEST = float(np.finfo(np.float32).min)
CHAINS = [
    Chain(
        "boolean",
        "%mask: tensor<?x1x1x?xi1>, %factor: f32",
        """%scaled = attn.scale %dots by %factor : !scores
           %scores = attn.mask %scaled where %mask : !scores, tensor<?x1x1x?xi1>""",
        lambda x, s: np.where(x["mask"], s * x["factor"], -np.inf),
        lambda real: {"mask": _per_key(real), "factor": np.array(-0.3, np.float32)},
    ),
    Chain(
        "minus-infinity",
        "%mask: tensor<?x1x1x?xf32>, %offset: index",
        """%past = attn.mask %dots causal offset %offset : !scores
           %scores = attn.mask %past add %mask : !scores, tensor<?x1x1x?xf32>""",
        lambda x, s: np.where(np.tri(s.shape[2], s.shape[3], 90, bool), s + x["mask"], -np.inf),
        lambda real: {
            "mask": _per_key(np.where(real, 0.5, -np.inf).astype(np.float32)),
            "offset": np.array(90),
        },
    ),
    Chain(
        "finite-select",
        "%mask: tensor<?x?xi1>",
        _by_key(
            "i1",
            """%low = arith.constant -1.0e9 : f32
               %score = arith.select %m, %s, %low : f32""",
        ),
        lambda x, s: np.where(_per_key(x["mask"]), s, -1e9),
        lambda real: {"mask": real},
        selects=False,
    ),
    Chain(
        "finite-tensor",
        "%mask: tensor<?x1x1x?xf32>",
        """%past = attn.mask %dots causal bottom_right : !scores
           %scores = attn.mask %past add %mask : !scores, tensor<?x1x1x?xf32>""",
        lambda x, s: _causal(s) + x["mask"],
        lambda real: {"mask": _per_key(np.where(real, 0, LOWEST).astype(np.float32))},
        selects=False,
    ),
    Chain(
        "finite-product",
        "%mask: tensor<?x?xi64>",
        _by_key(
            "i64",
            """%one = arith.constant 1.0 : f32
               %low = arith.constant -1.0e4 : f32
               %real = arith.sitofp %m : i64 to f32
               %padding = arith.subf %one, %real : f32
               %bias = arith.mulf %padding, %low : f32
               %score = arith.addf %s, %bias : f32""",
        ),
        lambda x, s: s + _per_key(1 - x["mask"]).astype(np.float32) * -1e4,
        lambda real: {"mask": real.astype(np.int64)},
        selects=False,
    ),
    Chain(
        "lengths",
        "%lengths: tensor<?x2xi32>",
        """%scores = linalg.map ins(%dots : !scores) outs(%dots : !scores) (%s: f32, %unused: f32) {
             %b = linalg.index 0 : index
             %j = linalg.index 3 : index
             %c0 = arith.constant 0 : index
             %c1 = arith.constant 1 : index
             %low = arith.constant 0xFF800000 : f32
             %begin = tensor.extract %lengths[%b, %c0] : tensor<?x2xi32>
             %end = tensor.extract %lengths[%b, %c1] : tensor<?x2xi32>
             %key = arith.index_cast %j : index to i32
             %before = arith.cmpi slt, %key, %begin : i32
             %after = arith.cmpi sge, %key, %end : i32
             %padding = arith.ori %before, %after : i1
             %score = arith.select %padding, %low, %s : f32
             linalg.yield %score : f32
           }""",
        lambda x, s: np.where(_per_key(x["real"]), s, -np.inf),
        # Bounds far outside the keys mean what they say.
        lambda real: {
            "real": real,
            "lengths": np.array(
                [[-(2**31), real[0].sum()], [5, -7], [real[0].sum(), 2**31 - 1]], np.int32
            )[: len(real)],
        },
    ),
]


def checks() -> Iterator[Check]:
    for chain in CHAINS:
        yield Check(f"chains/{chain.name}", chain.graph(), chain.problems)
