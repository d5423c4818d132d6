"""The shapes that are timed."""

import argparse
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from harness.catalog import TABLES, VARIANTS, alibi_slopes, bottom_right, causal
from harness.graphs import Graph
from harness.layers import Layer, multi_head
from harness.sampling import Effort, Sampler, Shape
from harness.variants import Inputs, Variant

CPU_PEERS = ["sdpa", "ort", "openvino", "ggml", "iree", "flex"]
GPU_PEERS = ["cudnn", "flash", "flex", "fla", "eager"]
HEAD = 64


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
    #: False for a case that is there to be compared with another of ours.
    has_peers: bool = True
    #: Makes the extras that are too large to keep.
    tables: Callable[[Shape], Inputs] = lambda shape: {}
    #: If there are any, the case times the gradients of these inputs, Q, K and V first.
    wrt: tuple[str, ...] = ()

    @property
    def graph(self) -> Graph:
        graph = self.variant.graph(self.dtype, self.width)
        return replace(graph, name=f"train-{graph.name}", wrt=self.wrt) if self.wrt else graph

    @property
    def memory_bound(self) -> bool:
        return self.shape.queries <= 16

    @property
    def memory_bound_on_cpu(self) -> bool:
        """A CPU has less arithmetic for each byte than a GPU."""
        return self.shape.queries * self.group <= 8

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
        return bool(self.variant.visible) and not self.causal and self.shape.queries > 1

    def rehearsal(self) -> "Case":
        """So small that the simulator can run it."""
        queries = min(self.shape.queries, 40)
        shape = Shape(1, self.group, queries, queries if self.causal else 260)
        extras = self.variant.extras(Sampler(np.random.default_rng(0), Effort(0, 0)), shape)
        return replace(self, shape=shape, extras=extras)


def _square(batch: int, heads: int, tokens: int) -> Shape:
    return Shape(batch, heads, tokens, tokens)


def _decode(
    name: str, batch: int, keys: int, dtype: str, page_size: int = 0, queries: int = 1
) -> Case:
    """The last tokens of 32 heads, over a cache of 8."""
    extras = {"page_size": np.array(page_size), "lengths": np.full(batch, keys, np.int32)}
    variant = VARIANTS["paged" if page_size else "grouped"]
    return Case(name, variant, Shape(batch, 32, queries, keys), 128, dtype, 4, extras)


def _window_scaling(dtype: str) -> Iterator[Case]:
    """The window case again, with ten times the tokens, and with the last tenth as padding."""
    for name, variant, tokens in [
        ("window-10x", "window", 40_960),
        ("padded-window", "padded_window", 4096),
        ("padded-window-10x", "padded_window", 40_960),
    ]:
        real = (np.arange(tokens) < 0.9 * tokens).reshape(1, 1, 1, tokens)
        extras = {"window": np.array(512), "real": real}
        yield Case(name, VARIANTS[variant], _square(1, 4, tokens), 64, dtype, 1, extras, False)


def cpu_cases(dtype: str) -> list[Case]:
    plain, long = VARIANTS["plain"], _square(1, 4, 4096)
    return [
        Case("bert", plain, _square(4, 12, 512), 64, dtype),
        Case("vit", plain, _square(8, 12, 197), 64, dtype),
        Case("gpt2", VARIANTS["causal"], _square(1, 12, 1024), 64, dtype),
        Case("llama", VARIANTS["grouped"], _square(1, 8, 2048), 128, dtype, group=4),
        Case("small", plain, _square(1, 8, 32), 64, dtype),
        _decode("decode", 1, 8192, dtype),
        replace(_decode("paged", 1, 8192, dtype, page_size=16), has_peers=False),
        Case("decode-ungrouped", plain, Shape(1, 32, 1, 4096), 128, dtype),
        *(_decode(f"draft-{count}", 1, 4096, dtype, queries=count) for count in (4, 16, 32)),
        Case("draft-16-ungrouped", plain, Shape(1, 32, 16, 4096), 128, dtype),
        Case("softcap", VARIANTS["softcap"], long, 64, dtype),
        Case("window", VARIANTS["window"], long, 64, dtype, extras={"window": np.array(512)}),
        *_window_scaling(dtype),
    ]


@dataclass(frozen=True)
class LayerCase:
    """examples/multi_head.mlir at another width."""

    name: str
    dtype: str
    batch: int
    tokens: int
    width: int

    @property
    def heads(self) -> int:
        return self.width // HEAD

    @property
    def layer(self) -> Layer:
        return Layer("multi_head", multi_head, self.width, (self.width, self.width))

    @property
    def graph(self) -> Graph:
        text = self.layer.graph(self.dtype).text.replace("512", str(self.width))
        text = text.replace("?x8x", f"?x{self.heads}x").replace("into 8", f"into {self.heads}")
        return Graph(f"multi_head-{self.dtype}-w{self.width}", text)

    @property
    def memory_bound(self) -> bool:
        return False

    @property
    def flops(self) -> int:
        return self.batch * self.tokens * self.width * (8 * self.width + 4 * self.tokens)

    def rehearsal(self) -> "LayerCase":
        return replace(self, batch=1, tokens=3)


def layer_cases(dtype: str) -> list[LayerCase]:
    return [
        LayerCase("layer", dtype, 4, 512, 768),
        LayerCase("layer-short", dtype, 1, 64, 768),
        LayerCase("layer-token", dtype, 1, 1, 2048),
    ]


def _dense_bias(shape: Shape) -> Inputs:
    sampler = Sampler(np.random.default_rng(0), Effort(0, 0))
    return {"mask": sampler.normal((1, shape.heads, shape.queries, shape.keys), "bf16")}


def _dense_mask(shape: Shape) -> Inputs:
    """A causal mask, written out for each sequence."""
    return {"mask": np.tile(np.tri(shape.queries, dtype=bool), (shape.batch, 1, 1, 1))}


def _relative_bias(shape: Shape) -> Inputs:
    """32 buckets that widen with the distance, up to 128 keys away."""
    offsets = np.arange(-128, 129)
    buckets = (2 * np.log2(1 + abs(offsets))).astype(np.int32) + np.int32(16) * (offsets > 0)
    table = np.random.default_rng(0).standard_normal((shape.heads, 32), np.float32)
    return {"table": table, "buckets": buckets}


def _gpu_prefill(name: str, width: int, thousands: int, dtype: str = "bf16") -> Case:
    """As in FlashAttention's charts: 16k tokens in a batch, and heads 2048 wide in all."""
    shape = _square(16 // thousands, 2048 // width, 1024 * thousands)
    starts = np.random.default_rng(0).random((shape.batch, shape.keys)) < 1 / 2048
    extras = {
        "window": {"window": np.array(1024)},
        "alibi": alibi_slopes(shape.heads),
        "documents": {"document": starts.cumsum(1, dtype=np.int32)},
    }
    tables = {"bias": _dense_bias, "mask": _dense_mask, "relative_bias": _relative_bias}
    label = f"{name}-{dtype}-d{width}-{thousands}k"
    case = Case(label, (VARIANTS | TABLES)[name], shape, width, dtype, extras=extras.get(name, {}))
    return replace(case, tables=tables.get(name, case.tables))


def _gpu_training(name: str, width: int, thousands: int, *learned: str) -> Case:
    case = _gpu_prefill(name, width, thousands)
    group = 4 if case.variant.grouped else 1
    return replace(case, name=f"train-{case.name}", group=group, wrt=("q", "k", "v", *learned))


GPU_ATTENTIONS: list[Case | LayerCase] = [
    *(
        _gpu_prefill(name, width, thousands)
        for width in (64, 128, 256)
        for name in ("plain", "causal")
        for thousands in (1, 2, 4, 8, 16)
    ),
    *(
        _gpu_prefill(name, width, thousands)
        for name in ("window", "softcap", "alibi", "documents")
        for width, thousands in [(64, 16), (128, 4), (128, 16)]
    ),
    *(
        _gpu_prefill(name, 128, thousands, "f16")
        for name in ("plain", "causal")
        for thousands in (4, 16)
    ),
    *(_gpu_prefill(name, width, 2) for name in ("relative_bias", *TABLES) for width in (64, 128)),
    *(
        _decode(f"short-bf16-d128-{queries}x64k", 1, 65_536, "bf16", queries=queries)
        for queries in (4, 16, 17, 64, 200, 512)
    ),
    replace(_decode("paged-bf16-d128-4k", 2, 4096, "bf16", 16, queries=4096), has_peers=False),
    _decode("decode-bf16-d128-1x64k", 1, 65_536, "bf16"),
    _decode("decode-bf16-d128-16x8k", 16, 8192, "bf16"),
    _decode("decode-bf16-d128-128x1k", 128, 1024, "bf16"),
    replace(_decode("paged-bf16-d128-16x8k", 16, 8192, "bf16", page_size=16), has_peers=False),
    *(
        _gpu_training(name, width, thousands)
        for width, thousands in [(64, 1), (64, 8), (128, 1), (128, 8), (256, 4)]
        for name in ("plain", "causal")
    ),
    *(_gpu_training(name, 128, 4) for name in ("grouped", "window", "softcap", "documents")),
    _gpu_training("alibi", 64, 2, "slopes"),
    _gpu_training("relative_bias", 64, 2, "table"),
    _gpu_training("bias", 64, 1, "mask"),
    LayerCase("layer-bf16-16x512", "bf16", 16, 512, 1024),
    LayerCase("layer-bf16-1x512", "bf16", 1, 512, 1024),
]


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
