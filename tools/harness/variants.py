"""A kind of attention, written a second time as arithmetic on coordinates.

`score` and `visible` take the graph's other inputs by name, with the numbers of "queries" and
"keys", and then batch, head, query and key. They work on NumPy arrays, for the oracle, and
on PyTorch's, for FlexAttention.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.arrays import Array
from harness.graphs import Graph, example, scale_for
from harness.oracle import Attention, attend
from harness.sampling import Sampler, Shape

Inputs = dict[str, Array]
Coordinates = tuple[Array, Array, Array, Array]


@dataclass(frozen=True)
class Variant:
    name: str
    visible: Callable[[Any, Any, Any, Any, Any], Any] | None = None
    score: Callable[[Any, Any, Any, Any, Any, Any], Any] | None = None
    #: Draws the inputs other than Q, K and V.
    extras: Callable[[Sampler, Shape], Inputs] = lambda sampler, shape: {}
    #: Whether K and V may have fewer heads than Q.
    grouped: bool = False
    #: The input that holds a sink logit for each head.
    sink: str = ""
    #: Turns [batch, heads, tokens, d] tensors and the extras into what the graph takes.
    arrange: Callable[[Sampler, Inputs], Inputs] | None = None
    results: Callable[[Attention], list[Array]] = lambda attention: [attention.output]
    source: Callable[[str, str, int], Graph] = example

    def graph(self, dtype: str, width: int) -> Graph:
        return self.source(self.name, dtype, width)

    def evaluate(
        self, inputs: Mapping[str, Any], exact: bool, at: Coordinates | None = None
    ) -> Attention:
        """With `at`, Q, K and V are the part of the whole that has those coordinates."""
        q, k, v = inputs["q"], inputs["k"], inputs["v"]
        if k.shape[1] != q.shape[1]:
            k, v = (np.repeat(array, q.shape[1] // k.shape[1], axis=1) for array in (k, v))
        others = {"queries": q.shape[2], "keys": k.shape[2], **inputs}
        b, h, i, j = at or np.indices((*q.shape[:3], k.shape[2]), sparse=True)

        def modify(products: Array) -> Array:
            scores = products * scale_for(q.shape[3])
            if self.score:
                scores = self.score(others, scores, b, h, i, j)
            if self.visible:
                scores = np.where(self.visible(others, b, h, i, j), scores, -np.inf)
            return scores

        sink = inputs[self.sink][h] if self.sink else None
        return attend(q, k, v, exact=exact, modify=modify, sink=sink)
