"""Faults that attention kernels are known for, each with its right answer written out.

Unless a problem says otherwise, Q = K = 0 and V[j] = j, so that a query's result is the mean
position of the keys that it sees.
"""

import mmap
import re
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from harness.arrays import STORAGE, Array, store
from harness.devices import MAP_NORESERVE
from harness.graphs import example, sdpa
from harness.problems import Check, Problem
from harness.sampling import Sampler, lay_out
from harness.variants import Inputs

WIDTH = 64
# Few queries and many take different kernels, so small problems also run with their rows repeated.
COPIES = (1, 40)


def _rows(values: Sequence[float] | Array, dtype: str) -> Array:
    return store(np.outer(values, np.ones(WIDTH))[None, None], dtype)


def _inputs(dtype: str, queries: int, keys: int) -> Inputs:
    return {
        "q": _rows(np.zeros(queries), dtype),
        "k": _rows(np.zeros(keys), dtype),
        "v": _rows(np.arange(keys), dtype),
    }


def _just(output: Array, exact: bool) -> list[Array]:
    return [output]


def _problem(label: str, inputs: Inputs, results: Sequence[float]) -> Problem:
    return Problem(label, inputs, partial(_just, _rows(results, "f64")))


def _far_apart(rows: Array) -> Array:
    """The same rows at a stride of 2³⁰ elements, in pages that are mostly never touched."""
    stride = rows.itemsize << 30
    pages = mmap.mmap(-1, stride * rows.shape[2], mmap.MAP_PRIVATE | MAP_NORESERVE)
    spread: Array = np.ndarray(rows.shape, rows.dtype, pages, 0, (0, 0, stride, rows.itemsize))
    spread[...] = rows
    return spread


def _offsets(dtype: str, sampler: Sampler) -> Iterator[Problem]:
    for queries in COPIES:
        inputs = _inputs(dtype, queries, 3)
        far = {"k": _far_apart(inputs["k"]), "v": _far_apart(inputs["v"])}
        yield _problem("offsets past 32 bits", inputs | far, [1] * queries)


def _plain(dtype: str, sampler: Sampler) -> Iterator[Problem]:
    for length in (1, 7, 129):
        inputs = _inputs(dtype, length, length)
        yield _problem(f"length {length}", inputs, [(length - 1) / 2] * length)
    for n in COPIES:
        yield _problem("no keys", _inputs(dtype, 2 * n, 0), [0, 0] * n)
        hundreds = _inputs(dtype, n, 1024) | {"v": _rows([100] * 1024, dtype)}
        yield _problem("a sum past f16's range", hundreds, [100] * n)
        for size in (-6e4, 1234, 6e4):
            # Scores of up to 3e10. The highest are at keys 7 and 301.
            keys = np.where(np.isin(np.arange(400), (7, 301)), 1, 0.99 if size > 0 else 1.01)
            huge = {"q": _rows([size] * n, dtype), "k": _rows(5e4 * keys, dtype)}
            yield _problem(f"queries of {size:g}", _inputs(dtype, n, 400) | huge, [154] * n)
    yield _problem("no queries", _inputs(dtype, 0, 3), [])
    empty = {name: array[:0] for name, array in _inputs(dtype, 2, 3).items()}
    yield Problem("no batch", empty, lambda exact: [np.zeros((0, 1, 2, WIDTH))])

    inputs = _inputs(dtype, 1, 3)
    transposed = {name: lay_out(array, "transposed") for name, array in inputs.items()}
    yield _problem("transposed views", transposed, [1])

    six_values = _inputs(dtype, 2, 5) | {"v": _rows(range(6), dtype)}
    yield Problem("5 keys, 6 values", six_values, re.compile(r"\b5\b.*\b6\b|\b6\b.*\b5\b"))
    other_type = inputs | {"k": inputs["k"].astype(STORAGE["f64"])}
    yield Problem("K of another type", other_type, re.compile(r"\bk\b"))


def _top_left(dtype: str, sampler: Sampler) -> Iterator[Problem]:
    yield _problem("2 queries, 5 keys", _inputs(dtype, 2, 5), [0, 0.5])
    inputs = _inputs(dtype, 2, 5)
    inputs["k"][:, :, 2:] = store(np.nan, dtype)
    yield _problem("NaN in future keys", inputs, [0, 0.5])
    for tokens in (9, 150):
        inputs = _inputs(dtype, tokens, tokens)
        inputs["v"][:, :, -1, 5] = store(np.nan, dtype)
        means = _rows(np.arange(tokens) / 2, "f64")
        means[:, :, -1, 5] = np.nan
        yield Problem(f"NaN in the last of {tokens} values", inputs, partial(_just, means))


def _bottom_right(dtype: str, sampler: Sampler) -> Iterator[Problem]:
    yield _problem("2 queries, 5 keys", _inputs(dtype, 2, 5), [1.5, 2])
    yield _problem("4 queries, 2 keys", _inputs(dtype, 4, 2), [0, 0, 0, 0.5])


def _boolean(dtype: str, sampler: Sampler) -> Iterator[Problem]:
    def masked(rows: Sequence[Sequence[bool]]) -> Inputs:
        return _inputs(dtype, len(rows), len(rows[0])) | {"mask": np.array([[rows]])}

    for n in COPIES:
        yield _problem("a wholly masked row", masked([[True] * 3, [False] * 3] * n), [1, 0] * n)
        yield _problem("masked first tiles", masked([[False] * 255 + [True] * 2] * n), [255.5] * n)
        inputs = masked([[True, True, False]] * n)
        inputs["k"][:, :, 2] = store(np.nan, dtype)
        yield _problem("NaN behind the mask", inputs, [0.5] * n)
        for bad in (np.nan, np.inf):
            inputs = masked([[True, False, False, True]] * n)
            inputs["k"][:, :, 1] = inputs["v"][:, :, 2] = store(bad, dtype)
            yield _problem(f"{bad} between visible keys", inputs, [1.5] * n)


def _additive(dtype: str, sampler: Sampler) -> Iterator[Problem]:
    for value, result in [(-1e9, 1), (np.finfo(np.float32).min, 1), (-np.inf, 0)]:
        for n in COPIES:
            mask = np.array([[[[0] * 3, [value] * 3] * n]], np.float32)
            inputs = _inputs(dtype, 2 * n, 3) | {"mask": mask}
            yield _problem(f"a row of {value:g}", inputs, [1, result] * n)
    for name in "kv":
        for n in COPIES:
            mask = np.array([[[[0, -np.inf, -np.inf, 0]] * n]], np.float32)
            inputs = _inputs(dtype, n, 4) | {"mask": mask}
            inputs[name][:, :, 1:3] = np.nan
            yield _problem(f"NaN in {name} between visible keys", inputs, [1.5] * n)


def _window(sampler: Sampler) -> Iterator[Problem]:
    inputs = _inputs("f32", 4, 4) | {"window": np.array(2)}
    yield _problem("4 tokens, window 2", inputs, [0, 0.5, 1.5, 2.5])


def checks() -> Iterator[Check]:
    masks = {
        "plain": _plain,
        "causal": _top_left,
        "bottom_right": _bottom_right,
        "boolean": _boolean,
        "additive": _additive,
    }
    for dtype in ("f32", "f16"):
        for mask, problems in masks.items():
            graph = sdpa(mask, dtype, WIDTH)
            yield Check(f"pitfalls/{graph.name}", graph, partial(problems, dtype))
        graph = sdpa("plain", dtype, WIDTH)
        yield Check(f"offsets/{graph.name}", graph, partial(_offsets, dtype))
    # These hide NaN from the products that only bf16 takes. Its integers are exact up to 256.
    for mask in ("causal", "boolean"):
        graph = sdpa(mask, "bf16", WIDTH)
        yield Check(f"pitfalls/{graph.name}", graph, partial(masks[mask], "bf16"))
    graph = example("window", "f32", WIDTH)
    yield Check(f"pitfalls/{graph.name}", graph, _window)
