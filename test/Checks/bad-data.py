"""Bad data fails a call, and data that is never used does not."""

# RUN: %pytest %s
# RUN: env FLAGS=--reference %pytest %s -k '(scores or pages or gamma) and not append'
# RUN: %simulate FLAGS=--target=sm_80 %pytest %s

import functools
import os
import re
import subprocess
import tempfile
from dataclasses import replace

import graphs
import numpy as np
import pytest

from harness import abi, quantized
from harness.builder import constant
from harness.calls import Call
from harness.devices import Cuda, Host
from harness.oracle import softmax

FLAGS = os.environ.get("FLAGS", "").split()
ON_GPU = any(flag.startswith("--target=sm") for flag in FLAGS)
device = Cuda() if ON_GPU else Host()
folder = tempfile.TemporaryDirectory()
rng = np.random.default_rng(0)


@functools.cache
def library(graph):
    path = f"{folder.name}/{graph.name}.so"
    replace(graph, fuses="--reference" not in FLAGS).compile(path, FLAGS)
    return path


def prepare(graph, inputs):
    return Call(device, library(graph), graph.entry, [*map(np.asarray, inputs)], graph.results)


def run(graph, *inputs):
    with device.scope():
        return prepare(graph, inputs).run()


def fails(message):
    return pytest.raises(abi.KernelError, match=re.escape(message))


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def changed(array, where, value):
    array = array.copy()
    array[where] = value
    return array


def test_tables_in_scores():
    tokens = 40 if ON_GPU else 300
    q, v, table = np.zeros((2, tokens, 16), np.float32), normal(2, tokens, 16), normal(2, 5)
    buckets = np.append(rng.integers(0, 5, tokens), -7).astype(np.int32)
    i, j = np.indices((tokens, tokens))
    expected = softmax(np.where(j <= i, table[:, buckets[abs(i - j)]], -np.inf))[0] @ v
    np.testing.assert_allclose(*run(graphs.DISTANCES, q, v, table, buckets), expected, atol=1e-5)

    for distance, bucket in [(0, -1), (17, 2**31 - 1), (tokens - 1, 5)]:
        with fails(f"index {bucket} from 'buckets' is outside dimension 1 of 'table', which is 5"):
            run(graphs.DISTANCES, q, v, table, changed(buckets, distance, bucket))
    with fails(f"index {tokens - 1} is outside dimension 0 of 'buckets', which is {tokens - 1}"):
        run(graphs.DISTANCES, q, v, table, buckets[:-2])
    with fails("index 1 is outside dimension 0 of 'table', which is 1"):
        run(graphs.DISTANCES, q, v, table[:1], buckets)


def test_divisors_in_scores():
    q, v = np.zeros((1, 20, 16), np.float32), normal(1, 20, 16)
    divisors = np.int32([3, -4, 9, 0])
    scores = np.zeros((20, 20))
    scores[:, :3] = np.trunc(np.arange(20)[:, None] / divisors[:3])
    np.testing.assert_allclose(
        *run(graphs.QUOTIENTS, q, v, divisors, 3), softmax(scores)[0] @ v, atol=1e-5
    )
    with fails("arith.divsi: the divisor from 'divisors' is 0"):
        run(graphs.QUOTIENTS, q, v, divisors, 4)


@pytest.mark.parametrize("queries", [1, 19])
def test_pages(queries):
    q, cache = np.zeros((2, 2, queries, 16), np.float32), normal(6, 1, 8, 16)
    pages, lengths = np.int32([[4, 2, 0, -1], [1, 3, 5, 2**31 - 1]]), np.int32([24, 19])
    [out] = run(graphs.PAGED, q, cache, cache, pages, lengths)
    np.testing.assert_allclose(out[0, 0, -1], cache[[4, 2, 0]].mean((0, 1, 2)), atol=1e-5)

    with fails("page -1 from 'pages' is outside dimension 0 of '"):
        run(graphs.PAGED, q, cache, cache, pages, np.int32([25, 19]))
    for name, caches in [("k_cache", (cache[:5], cache)), ("v_cache", (cache, cache[:5]))]:
        with fails(f"page 5 from 'pages' is outside dimension 0 of '{name}', which is 5"):
            run(graphs.PAGED, q, *caches, pages, lengths)


def test_pages_of_a_quantised_cache():
    scheme = quantized.SCHEMES["int8-token"]
    graph = quantized.attention(scheme, "f32", 16, page=8)
    q, cache = normal(1, 2, 1, 16), scheme.store("k", normal(3, 1, 8, 16)).values()
    [out] = run(graph, q, *cache, *cache, np.int32([[2, 0, -1]]), 15)
    np.testing.assert_array_equal(out, *run(graph, q, *cache, *cache, np.int32([[2, 0]]), 15))
    with fails("page -1 from 'table' is outside dimension 0 of "):
        run(graph, q, *cache, *cache, np.int32([[2, 0, -1]]), 16)


def test_fused_op():
    q, cache, pages = (
        np.zeros((1, 1, 6, 16), np.float32),
        normal(2, 1, 4, 16),
        np.int32([[1, 0, 9]]),
    )
    [out] = run(graphs.FUSED, q, cache, pages, np.zeros(6, np.float32))
    np.testing.assert_allclose(out[0, 0, 3], cache[1, 0].mean(0), atol=1e-5)
    with fails("attn.read: index 5 is outside dimension 0 of 'terms', which is 5"):
        run(graphs.FUSED, q, cache, pages, normal(5))
    with fails("page 2 from 'pages' is outside dimension 0 of 'cache', which is 2"):
        run(graphs.FUSED, q, cache, changed(pages, (0, 1), 2), normal(6))


def test_gather_finds_any_one_index():
    table, ids = normal(5, 4), rng.integers(-5, 5, (3, 300))
    np.testing.assert_array_equal(*run(graphs.GATHER, table, ids), table[ids])
    assert run(graphs.GATHER, table, ids[:, :0])[0].shape == (3, 0, 4)
    places = [
        (0, 0),
        (1, 255),
        (1, 256),
        (2, 299),
        *zip(rng.integers(3, size=4), rng.integers(300, size=4), strict=True),
    ]
    for place, bad in zip(places, [5, -6, 2**32, -(2**63)] * 2, strict=True):
        with fails(f"100% {{ }}: index {bad} from 'ids' is outside dimension 0 of 'table'"):
            run(graphs.GATHER, table, changed(ids, place, bad))


def test_reads_outside_pointwise_ops():
    table, ids = np.float32([1, 2, 4]), np.int32([2, -1, 1])
    assert run(graphs.BAG, table, ids, np.int32([0])) == [7]
    with fails("index 3 from 'ids' is outside dimension 0 of 'table', which is 3"):
        run(graphs.BAG, table, changed(ids, 1, 3), np.int32([0]))
    with fails("index -2 from 'first' is outside dimension 0 of 'table', which is 3"):
        run(graphs.BAG, table, ids, np.int32([-2]))


def test_divisions_and_shifts_never_trap():
    x, y = np.int32([-(2**31), -7, 7, 1, -9]), np.int32([-1, 2, 32, 31, 40])
    quotient, rest, left, right = run(graphs.INTEGERS, x, y)
    assert quotient.tolist() == [-(2**31), -3, 0, 0, 0]
    assert rest.tolist() == [0, -1, 7, 1, -9]
    assert left.tolist() == [0, -28, 0, -(2**31), 0]
    assert right.tolist() == [-1, -2, 0, 0, -1]
    with fails("the divisor from 'y' is 0"):
        run(graphs.INTEGERS, x, changed(y, 3, 0))


@pytest.mark.parametrize("length", [4, 5, -1, 2**31 - 1])
def test_append_leaves_every_cache_unchanged(length):
    rows, keys, values = normal(2, 2, 4), normal(2, 8, 4), normal(2, 6, 4)
    with device.scope():
        call = prepare(graphs.APPEND, [rows, keys, values, np.int32([1, length])])
        call.tensors[-2:] = call.tensors[1:3]
        if length == 4:
            call.run()
            for cache in (keys, values):
                cache[0, 1:3], cache[1, 4:6] = rows
        else:
            with fails(f"which has no room for 2 rows at position {length} from 'lengths'"):
                call.run()
        for cache, placed in zip((keys, values), call.tensors[1:3], strict=True):
            assert device.read(placed.data, cache.nbytes) == cache.tobytes()


@pytest.mark.parametrize(
    ("length", "page", "message"),
    [
        (2, 3, None),
        (2, 4, "page 4 from 'table' is outside dimension 0 of 'values', which is 4"),
        (2, -1, "page -1 from 'table' is outside dimension 0 of 'keys', which is 5"),
        (5, 3, "pages hold 6 tokens, which has no room for 2 rows at position 5 from 'lengths'"),
        (-1, 3, "no room for 2 rows at position -1"),
    ],
)
def test_append_to_pages_leaves_every_cache_unchanged(length, page, message):
    rows, keys, values = normal(2, 1, 2, 4), normal(5, 1, 3, 4), normal(4, 1, 3, 4)
    inputs = [rows, keys, values, np.int32([1, length]), np.int32([[2, -9], [0, page]])]
    with device.scope():
        call = prepare(graphs.APPEND_TO_PAGES, inputs)
        call.tensors[-2:] = call.tensors[1:3]
        if message:
            with fails(message):
                call.run()
        else:
            call.run()
            for cache in (keys, values):
                cache[2, 0, 1:], (cache[0, 0, 2], cache[3, 0, 0]) = rows[:, 0]
        for cache, placed in zip((keys, values), call.tensors[1:3], strict=True):
            assert device.read(placed.data, cache.nbytes) == cache.tobytes()


def test_gamma():
    q = normal(2, 5, 16)
    assert np.isfinite(run(graphs.DECAY, q, [1, 1e-30])).all()
    for gamma in [1.0000000001, 0, -0.5, np.nan]:
        with fails(f"attn.decay: gamma {gamma} from 'gamma' is not in (0, 1]"):
            run(graphs.DECAY, q, [0.5, gamma])


if ON_GPU:

    def test_a_cuda_graph_reports_each_replay():
        table, ids = normal(5, 4), np.int64([[1, 2]])
        with device.scope():
            call = prepare(graphs.GATHER, [table, ids])
            call.run()
            replay = device.capture(library(graphs.GATHER), "f", call.tensors)
            for bad in (7, 8):
                device.write(call.tensors[1].data, np.int64([1, bad]).tobytes())
                with fails(f"index {bad} from 'ids'"):
                    replay()
                device.write(call.tensors[1].data, ids.tobytes())
                replay()

    def test_nothing_is_launched_to_check_nothing():
        command = ["attn-compile", "-", "--emit=llvm", "-o", "-", *FLAGS]
        graph = graphs.biased("plain", lambda *_: constant(1, "f32"))
        assert "atom." not in subprocess.check_output(command, input=graph.text, text=True)
