"""Runs projections whose weights are computed, on one target, and compares them with NumPy.

Usage: weight_checks.py TARGET PATTERN...
"""

import subprocess
from functools import partial

import numpy as np
from layer_checks import run_checks, strided

from harness import ops
from harness.builder import argument, constant
from harness.graphs import Graph
from harness.quantized import SCHEMES, Scheme, draw


def constant_weights(c, scheme, rows, columns, dtype="f32"):
    arrays = scheme.store("w", draw(c.rng, (rows, columns)) / 16).values()
    types = scheme.arguments("w", [rows, columns])
    parts = [constant(array, x.dtype) for x, array in zip(types, arrays, strict=True)]
    return scheme.dequantize(parts, dtype)


def count_packed(c, graph):
    command = ["attn-compile", "-", "--emit=tiled", "-o", "-", *c.flags]
    return subprocess.check_output(command, input=graph.text, text=True).count("codes = {")


def any_size(transposed, c):
    """Computed weights beside stored ones, with every size dynamic and with any strides."""
    x, w, u = argument("x", "?x?x?xf32"), argument("w", "?x?xi8"), argument("u", "?x?xf32")
    weights = [ops.scale(w.to("f32"), 1 / 64), u]
    results = [ops.linear(x, each, transposed=transposed) for each in weights]
    graph = Graph.of(f"computed-{transposed}", [x, w, u], results)
    shapes = [(1, 1, 37, 21), (2, 1, 48, 64), (1, 23, 33, 70), (1, 1, 0, 5), (1, 5, 0, 5)]
    shapes += [(2, 3, 4, 0), *[(1, 2, 70, 1100), (2, 40, 1600, 131)] * c.is_fast]
    for batch, rows, depth, width in shapes:
        w, u = c.rng.integers(-128, 128, (width, depth), np.int8), c.normal("f32", 9, depth)
        w, u = (w.T.copy(), u.T.copy()) if transposed else (w, u)
        x = c.normal("f32", batch, rows, depth)
        c.compare(graph, [x, w, u])
        if depth < 40:
            c.compare(graph, [strided(x), strided(w), strided(u)], spread=True)


def batches(c):
    """Each group of heads has a matrix of its own."""
    scheme, x = SCHEMES["uint4-block"], argument("x", "?x6x?x?xbf16")
    parts = scheme.arguments("w", ["?", 3, "?", 96])
    product = ops.matmul(x, scheme.dequantize(parts, "bf16"), grouped=True)
    graph = Graph.of("computed-batches", [x, *parts], [product])
    for rows in (1, 9):
        weights = scheme.store("w", draw(c.rng, (2, 3, 19, 96)))
        c.compare(graph, [c.normal("bf16", 2, 6, rows, 19), *weights.values()])


def constants(names, packed, dtype, c):
    """One input by weights of several formats, of which `packed` are laid out anew."""
    depth = 832 if c.is_fast else 96
    x = argument("x", f"?x{depth}x{dtype}")
    weights = [constant_weights(c, SCHEMES[name], 70, depth, dtype) for name in names]
    graph = Graph.of(f"constant-{names[0]}", [x], [ops.linear(x, w) for w in weights])
    assert count_packed(c, graph) == packed
    for rows in (1, 2, 3, 17):
        c.compare(graph, [c.normal(dtype, rows, depth)])
    c.compare(graph, [strided(c.normal(dtype, 1, depth))])


def constants_across(c):
    """`[k, n]`, with two columns to a byte, and a depth that ends within a word."""
    x = argument("x", "?x37xf32")
    w = constant_weights(c, Scheme("uint4", (0, 1), "bf16", "i8"), 37, 22)
    graph = Graph.of("constant-across", [x], [ops.linear(x, w, transposed=True)])
    assert count_packed(c, graph) == 1
    for rows in (1, 7):
        c.compare(graph, [c.normal("f32", rows, 37)])


def pairs(c):
    """Two numbers to a byte beside stored weights, with a depth that ends within a register."""
    scheme, x, u = SCHEMES["int4-token"], argument("x", "?x54xf32"), argument("u", "9x54xf32")
    parts = scheme.arguments("w", [19, 54])
    results = [ops.linear(x, w) for w in (scheme.dequantize(parts, "f32"), u)]
    graph = Graph.of("computed-pairs", [x, u, *parts], results)
    weights = [c.normal("f32", 9, 54), *scheme.store("w", draw(c.rng, (19, 54))).values()]
    for rows in (2, 7):
        c.compare(graph, [c.normal("f32", rows, 54), *weights])
        c.compare(graph, [c.normal("f32", rows, 54), *map(strided, weights)])


def append(c):
    """K and V differ in format, and each is still written straight to its cache."""
    types = ["?x?x64xf32", "72xf32", "?xi32", "?x3x?x24xf32", "?x3x?x24xf32"]
    x, b, p, k, v = arguments = list(map(argument, "xbpkv", types))
    wk, wv = (constant_weights(c, SCHEMES[name], 72, 64) for name in ("q4_0", "e4m3-token"))
    keys = ops.rope(ops.split_heads(ops.linear(x, wk, b), 3), "half_split", constant(7, "index"))
    results = [ops.append(keys, k, p), ops.append(ops.split_heads(ops.linear(x, wv, b), 3), v, p)]
    graph = Graph.of("computed-append", arguments, results)
    for batch, tokens in [(1, 1), (2, 9)]:
        inputs = [c.normal("f32", batch, tokens, 64), c.normal("f32", 72)]
        inputs += [np.int32([4, 0][:batch]), *(c.normal("f32", batch, 3, 23, 24) for _ in "kv")]
        c.compare(graph, inputs)


CHECKS = {
    "any-along": partial(any_size, False),
    "any-across": partial(any_size, True),
    "any-pairs": pairs,
    "batches": batches,
    "constant-4": partial(constants, ["uint4-block", "int4-token", "uint4-block16"], 3, "f32"),
    "constant-8": partial(constants, ["q8_0", "uint8-token"], 2, "f16"),
    "constant-across": constants_across,
    "append": append,
}

if __name__ == "__main__":
    run_checks(CHECKS)
