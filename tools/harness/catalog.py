"""The NumPy twin of each graph in examples/, and of the plain graphs."""

from typing import Any

import numpy as np

from harness.arrays import Array, store, type_of
from harness.graphs import padded_window, sdpa
from harness.sampling import Sampler, Shape
from harness.variants import Inputs, Variant

SOFTCAP = 30.0
BLOCK = 128


def causal(x: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return j <= i


def bottom_right(x: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return j <= i + x["keys"] - x["queries"]


def _window(x: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return (j <= i) & (i - j < x["window"])


def _softcap(x: Any, s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return SOFTCAP * (np.tanh(s / SOFTCAP) if isinstance(s, np.ndarray) else (s / SOFTCAP).tanh())


def _relative_bias(x: Any, s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    bucket = x["buckets"].take(j - i + len(x["buckets"]) // 2, mode="clip")
    return s + x["table"][h, bucket.clip(0, x["table"].shape[1] - 1)]


def _count(sampler: Sampler, shape: Shape) -> Array:
    """Zero now and then, and now and then more than the keys."""
    return np.array(min(sampler.length(), shape.keys + 1), np.int64)


def _draw_padding(sampler: Sampler, shape: Shape) -> Array:
    """On the left and on the right."""
    ends = np.sort(sampler.rng.integers(-50, shape.keys + 50, (2, shape.batch, 1, 1, 1)), axis=0)
    keys = np.arange(shape.keys)
    return np.asarray((ends[0] <= keys) & (keys < ends[1]))


def _draw_documents(sampler: Sampler, shape: Shape) -> Inputs:
    """Numbers recur, so a document need not be in one piece."""
    starts = sampler.rng.random((shape.batch, max(shape.queries, shape.keys))) < 0.01
    return {"document": (starts.cumsum(1) % 4).astype(np.int32)}


def _draw_blocks(sampler: Sampler, shape: Shape) -> Inputs:
    counts = (shape.queries // BLOCK + 1, shape.keys // BLOCK + 1)
    return {"blocks": sampler.rng.random(counts) < 0.6}


def _draw_buckets(sampler: Sampler, shape: Shape) -> Inputs:
    buckets = sampler.rng.integers(0, 32, 2 * sampler.integer(0, 128) + 1, np.int32)
    return {"table": sampler.normal((shape.heads, 32)), "buckets": buckets}


def _draw_lengths(sampler: Sampler, shape: Shape) -> Inputs:
    return {"lengths": sampler.rng.integers(0, shape.keys + 1, shape.batch, np.int32)}


def _draw_pages(sampler: Sampler, shape: Shape) -> Inputs:
    size = sampler.rng.choice([1, 5, 16, 64, 100, 256])
    return _draw_lengths(sampler, shape) | {"page_size": np.array(size)}


def _spoil_past_lengths(sampler: Sampler, inputs: Inputs) -> Inputs:
    past = np.arange(inputs["k"].shape[2])[:, None] >= inputs["lengths"][:, None, None, None]
    nan = store(np.nan, type_of(inputs["k"]))
    return inputs | {name: np.where(past, nan, inputs[name]) for name in "kv"}


def _scatter_pages(sampler: Sampler, inputs: Inputs) -> Inputs:
    """Shuffles the pages. Unused rows are NaN, and unused entries name no page."""
    size = int(inputs["page_size"])
    batch, heads, keys, width = inputs["k"].shape
    count = keys // size + 1
    pages = sampler.rng.permutation(batch * count).astype(np.int32).reshape(batch, count)
    room = [(0, 0), (0, 0), (0, count * size - keys), (0, 0)]
    whole = _spoil_past_lengths(sampler, inputs | {n: np.pad(inputs[n], room) for n in "kv"})
    arranged = dict(inputs)
    for name in "kv":
        cache = np.empty((batch * count, heads, size, width), whole[name].dtype)
        cache[pages] = whole[name].reshape(batch, heads, count, size, width).swapaxes(1, 2)
        arranged[f"{name}_cache"] = cache
    unused = np.arange(count) * size >= inputs["lengths"][:, None]
    stray = sampler.rng.choice(np.array([-1, 2**31 - 1], np.int32), pages.shape)
    return arranged | {"pages": np.where(unused, stray, pages)}


def _split_keys(sampler: Sampler, inputs: Inputs) -> Inputs:
    cut = int(_count(sampler, Shape(1, 1, 1, inputs["k"].shape[2])))
    (k, k2), (v, v2) = (np.split(inputs[name], [cut], axis=2) for name in "kv")
    return inputs | {"k": k, "v": v, "k2": k2, "v2": v2}


def alibi_slopes(heads: int) -> Inputs:
    return {"slopes": np.exp2(-8 * np.arange(1, heads + 1, dtype=np.float32) / heads)}


BASIC = [
    Variant("plain", source=sdpa),
    Variant("causal", causal, source=sdpa),
    Variant("bottom_right", bottom_right, source=sdpa),
]

EXAMPLES = [
    Variant("window", _window, extras=lambda s, shape: {"window": _count(s, shape)}),
    Variant(
        "padded_window",
        lambda x, b, h, i, j: _window(x, b, h, i, j) & x["real"][b, 0, 0, j],
        extras=lambda s, shape: {"window": _count(s, shape), "real": _draw_padding(s, shape)},
        source=padded_window,
    ),
    Variant(
        "window_sinks",
        lambda x, b, h, i, j: (j <= i) & ((i - j < x["window"]) | (j < x["sinks"])),
        extras=lambda s, shape: {"window": _count(s, shape), "sinks": np.array(s.integer(0, 70))},
    ),
    Variant(
        "prefix_lm",
        lambda x, b, h, i, j: (j <= i) | (j < x["prefix"]),
        extras=lambda s, shape: {"prefix": _count(s, shape)},
    ),
    Variant(
        "padding",
        lambda x, b, h, i, j: x["keep"],
        extras=lambda s, shape: {"keep": _draw_padding(s, shape)},
    ),
    Variant(
        "lengths",
        lambda x, b, h, i, j: j < x["lengths"][b],
        extras=_draw_lengths,
        arrange=_spoil_past_lengths,
    ),
    Variant(
        "documents",
        lambda x, b, h, i, j: (j <= i) & (x["document"][b, i] == x["document"][b, j]),
        extras=_draw_documents,
    ),
    Variant(
        "block_sparse",
        lambda x, b, h, i, j: x["blocks"][i // BLOCK, j // BLOCK],
        extras=_draw_blocks,
    ),
    Variant(
        "alibi",
        causal,
        lambda x, s, b, h, i, j: s + x["slopes"][h] * (j - i),
        extras=lambda s, shape: alibi_slopes(shape.heads),
    ),
    Variant("softcap", causal, _softcap),
    Variant("relative_bias", score=_relative_bias, extras=_draw_buckets),
    Variant(
        "dense_bias",
        score=lambda x, s, b, h, i, j: s + x["bias"],
        extras=lambda s, shape: {"bias": s.normal((shape.heads, shape.queries, shape.keys))},
    ),
    Variant(
        "sink_logits",
        causal,
        extras=lambda s, shape: {"sinks": s.normal((shape.heads,), deviation=3)},
        sink="sinks",
    ),
    Variant("grouped", bottom_right, grouped=True),
    Variant(
        "paged",
        lambda x, b, h, i, j: j - i + x["queries"] <= x["lengths"][b],
        extras=_draw_pages,
        grouped=True,
        arrange=_scatter_pages,
    ),
    Variant(
        "token_major",
        causal,
        arrange=lambda s, inputs: {name: a.swapaxes(1, 2).copy() for name, a in inputs.items()},
        results=lambda attention: [attention.output.swapaxes(1, 2)],
    ),
    Variant(
        "merge",
        arrange=_split_keys,
        results=lambda attention: [attention.output, attention.logsumexp],
    ),
]

VARIANTS = {variant.name: variant for variant in BASIC + EXAMPLES}
