"""Runs layers and their ops on one target, and compares them with NumPy.

Usage: layer_checks.py TARGET PATTERN...
"""

import faulthandler
import math
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numerical import build, open_target

from harness import abi, ops
from harness.arrays import store
from harness.builder import Value, argument, call, constant, part, transpose
from harness.calls import Call, upload
from harness.graphs import Graph
from harness.layers import LAYERS
from harness.oracle import require_accurate


class Checker:
    def __init__(self, target, folder):
        self.device, self.flags, _ = open_target(target, folder)
        self.target, self.folder, self.is_fast = target, folder, target == "cpu"
        self.rng = np.random.default_rng(0)

    def normal(self, dtype, *shape):
        return store(self.rng.standard_normal(shape), dtype)

    def compile(self, graph):
        library = self.folder / f"{graph.name}.so"
        if not library.exists():
            build(self.target, graph, library, self.flags)
        return str(library)

    def compare(self, graph, inputs, spread=False, names=None):
        with self.device.scope():
            library = self.compile(graph)
            kernel = Call(self.device, library, graph.entry, inputs, graph.results, spread)
            results = kernel.run(1)
            if self.is_fast:
                for alone, shared in zip(results, kernel.run(3), strict=True):
                    assert alone.tobytes() == shared.tobytes(), "the bits depend on the threads"
        given = dict(zip(names or graph.arguments, inputs, strict=True))
        expected = [graph.evaluate(given, exact) for exact in (True, False)]
        try:
            for result, exact, unfused in zip(results, *expected, strict=True):
                require_accurate(result, exact, unfused)
        except AssertionError as error:
            error.add_note(f"{graph.name} on {[(x.shape, x.strides) for x in inputs]}")
            raise

    def expect_error(self, graph, inputs, message):
        with self.device.scope(), pytest.raises(abi.KernelError, match=re.escape(message)):
            Call(self.device, self.compile(graph), graph.entry, inputs, graph.results).run()


def strided(array):
    """The same numbers, with gaps in the rows and the rows backwards."""
    wide = np.stack([array, array], axis=-1)[..., ::-1, :, :].copy()
    return wide[..., ::-1, :, 0]


def product_shapes(c):
    """Batch, rows, depth and width: around each path's edge, empty, and ragged everywhere."""
    shapes = [(1, 1, 37, 21), (2, 2, 64, 64), (1, 23, 33, 70), (2, 9, 48, 17), (1, 3, 0, 5)]
    shapes += [(1, 19, 0, 5), (1, 0, 3, 4), (2, 3, 4, 0), (1, 3, 600, 9), (2, 70, 270, 131)]
    if c.target == "amx":
        shapes += [(1, 17, 2500, 67)]
    if c.is_fast:
        shapes += [
            (1, 1, 1100, 2100),
            (1, 4, 264, 1200),
            (2, 8, 70, 160),
            (3, 200, 65, 130),
            (1, 17, 2500, 67),
        ]
    return shapes


def any_size(dtype, weight_dtype, transposed, c):
    """Two projections of one input, with every size dynamic."""
    x, b = argument("x", f"?x?x?x{dtype}"), argument("b", f"?x{dtype}")
    w, u = (argument(name, f"?x?x{weight_dtype}") for name in "wu")
    results = [ops.linear(x, *operands, transposed=transposed) for operands in ([w, b], [u])]
    graph = Graph.of(f"any-{dtype}-{weight_dtype}-{transposed}", [x, w, b, u], results)

    for batch, rows, depth, width in product_shapes(c):
        w, u = (c.normal(weight_dtype, n, depth) for n in (width, 9))
        w, u = (w.T.copy(), u.T.copy()) if transposed else (w, u)
        x, b = c.normal(dtype, batch, rows, depth), c.normal(dtype, width)
        c.compare(graph, [x, w, b, u])
        if depth < 40:
            c.compare(graph, [strided(x), strided(w), b[::-1], u], spread=True)
    c.expect_error(graph, [c.normal(dtype, 1, 1, 2), w, b, u], "dimension 2 of 'x' is 2, but")


def constant_weights(dtype, c):
    """Packed at compile time: slices of one resource, and a literal the other way round."""
    depth = 2101 if c.target == "amx" else 1031 if c.is_fast else 23
    both, down = c.normal(dtype, 75, depth), c.normal(dtype, 70, 19)
    x = argument("x", f"?x{depth}x{dtype}")
    resource = Value("arith.constant dense_resource<both> : $", both.shape, dtype, lambda: both)
    hidden, z = (ops.linear(x, part(resource, 0, *rows)) for rows in [(5, 70), (0, 5)])
    graph = Graph.of(f"constant-{dtype}", [x], [ops.matmul(hidden, constant(down, dtype)), z])
    data = f'{{-# dialect_resources: {{builtin: {{both: "0x04000000{both.tobytes().hex()}"}}}} #-}}'
    # Each height of a tile, and enough rows to widen 16-bit weights ahead.
    for rows in (1, 2, 4, 11, *[259] * c.is_fast):
        c.compare(replace(graph, text=graph.text + data), [c.normal(dtype, rows, depth)])


def transposed_input(dtype, c):
    """A weight's gradient sums over the tokens, for each sequence or for all of them."""
    x, dy, w = argument("x", f"?x?x?x{dtype}"), *(argument(n, f"?x?x{dtype}") for n in ("dy", "w"))
    turned = transpose(x, [0, 2, 1])
    results = [ops.matmul(turned, dy), ops.dots(turned, w)]
    graph = Graph.of(f"transposed-{dtype}", [x, dy, w], results)
    for batch, tokens, width in [(1, 803, 37), (3, 21, 19), (2, 5, 3), (1, 0, 17), (1, 1, 32)]:
        inputs = [c.normal(dtype, *s) for s in [(batch, tokens, width), (tokens, 9), (7, tokens)]]
        c.compare(graph, inputs)
        c.compare(graph, [strided(inputs[0]), *inputs[1:]])


def batches(c):
    """Grouped heads, and a left side that broadcasts."""
    a, b = argument("a", "1x?x?x?xf32"), argument("b", "?x?x?x?xf32")
    graph = Graph.of("batches", [a, b], [ops.matmul(a, b, grouped=True)])
    for rows in (1, 9, 67):
        c.compare(graph, [c.normal("f32", 1, 6, rows, 19), c.normal("f32", 2, 3, 19, 33)])


def feed_forward(c):
    """Epilogues: GELU reads its input twice, a gate reads another product, and a residual."""
    x, w, u = argument("x", "?x?x24xf32"), *(argument(name, "40x24xf32") for name in "wu")
    a, gate = ops.linear(x, w), ops.linear(x, u)
    hidden = (call("erf", ops.scale(a, 0.5**0.5)) * a + a) * gate
    graph = Graph.of("feed-forward", [x, w, u], [x + ops.linear(hidden, w, transposed=True)])
    c.compare(graph, [c.normal("f32", 2, 7, 24), *(c.normal("f32", 40, 24) / 4 for _ in "wu")])


def in_a_loop(c):
    """The sum that the loop carries is updated in place, so it cannot be an epilogue."""
    x, w, n = argument("x", "8x8xf32"), argument("w", "8x8xf32"), argument("n", "index")
    zero, one = constant(0, "index"), constant(1, "index")
    text = f"""scf.for %i = {zero} to {n} step {one} iter_args(%h = {x}) -> $ {{
      %y = attn.linear %h, {w} : ($, $) -> $
      %sum = linalg.add ins(%y, %h : $, $) outs(%h : $) -> $
      scf.yield %sum : $ }}"""

    def twin(x, w, n, *_):
        return x @ np.linalg.matrix_power(w.T + np.eye(8, dtype=w.dtype), int(n))

    graph = Graph.of("loop", [x, w, n], [x.then(text, twin, w, n, zero, one)])
    c.compare(graph, [c.normal("f32", 8, 8), c.normal("f32", 8, 8), np.array(2)])


def rope(pairing, head, width, c):
    """Fused with a projection by given frequencies, and alone at positions for each head."""
    types = ["?x?x8xf32", f"{3 * head}x8xf32", f"{3 * head}xf32", "?xf32", "?x?xi32"]
    types += [f"?x3x?x{head}xf32", "1x3x?xi64"]
    x, w, b, f, p, h, q = arguments = list(map(argument, "xwbfphq", types))
    fused = ops.rope(ops.split_heads(ops.linear(x, w, b), 3), pairing, p, f, width=width)
    results = [ops.concat_heads(fused), ops.rope(h, pairing, q, width=width)]
    graph = Graph.of(f"rope-{pairing}-{head}", arguments, results)

    for tokens in (1, 35, 7):
        inputs = [c.normal("f32", *shape) for shape in [(2, tokens, 8), (3 * head, 8), [3 * head]]]
        inputs.append(c.rng.random(width // 2, np.float32))
        inputs.append(c.rng.integers(-9, 2_000_000, (2, tokens), np.int32))
        inputs.append(c.normal("f32", 2, 3, tokens, head))
        inputs.append(c.rng.integers(0, 2_000_000, (1, 3, tokens)))
        c.compare(graph, inputs)
    inputs[4] = inputs[4][:, 1:]
    c.expect_error(graph, inputs, "attn.rope: dimension 1 of 'p' is 6, but dimension 1 of 'x' is 7")


def compare_also_upstream(c, graph, inputs):
    """In someone else's module, an append becomes upstream ops alone."""
    c.compare(graph, inputs)
    if c.is_fast and inputs[0].size:
        command = ["attn-opt", "--attn-lower-graph"]
        lowered = subprocess.check_output(command, input=graph.text, text=True)
        assert "attn." not in lowered
        upstream = replace(graph, name=f"{graph.name}-upstream", text=lowered)
        c.compare(upstream, inputs, names=graph.arguments)


def append_per_sequence(c):
    arguments = list(map(argument, ["new", "cache", "at"], ["?x2x?x5xf16"] * 2 + ["?xi32"]))
    graph = Graph.of("append", arguments, [ops.append(*arguments)])
    at = np.array([0, 3, 4, 1, 2], np.int32)
    inputs = [c.normal("f16", 5, 2, 3, 5), c.normal("f16", 5, 2, 7, 5), at]
    compare_also_upstream(c, graph, inputs)


def append_to_pages(positions, c):
    types = ["?x2x?x5xf16", "?x2x?x5xf16", positions, "?x?xi32"]
    arguments = list(map(argument, ["new", "cache", "at", "table"], types))
    graph = Graph.of(f"append-pages-{positions[-3:]}", arguments, [ops.append(*arguments)])
    for tokens, page in [(0, 4), (1, 16), (3, 1), (9, 4)]:
        table = c.rng.permutation(13)[:12].reshape(3, 4).astype(np.int32)
        at = c.rng.integers(0, 4 * page - tokens + 1, () if positions == "index" else 3)
        inputs = [c.normal("f16", 3, 2, tokens, 5), c.normal("f16", 13, 2, page, 5), np.array(at)]
        compare_also_upstream(c, graph, [*inputs, table])
    c.expect_error(graph, [*inputs, table[:, :2]], "pages hold 8 tokens, which has no room for 9")


def append_projections(head, c):
    """K and V go straight to their caches, at a position for each sequence."""
    types = ["?x?x8xf32", f"{3 * head}x8xf32", f"{3 * head}xf32", "?xi32"]
    arguments = list(map(argument, "xwbpkv", types + [f"?x3x?x{head}xf32"] * 2))
    x, w, b, p, k, v = arguments
    keys = ops.rope(
        ops.split_heads(ops.linear(x, w), 3), "half_split", constant(7, "index"), width=4
    )
    results = [ops.append(keys, k, p), ops.append(ops.split_heads(ops.linear(x, w, b), 3), v, p)]
    graph = Graph.of(f"append-projections-{head}", arguments, results)

    for tokens in (1, 19, 0):
        inputs = [c.normal("f32", *shape) for shape in [(2, tokens, 8), (3 * head, 8), [3 * head]]]
        inputs += [np.array([4, 0], np.int32), *(c.normal("f32", 2, 3, 23, head) for _ in "kv")]
        c.compare(graph, inputs)
        c.compare(graph, inputs, spread=True)
    inputs[3][1] = 24
    c.expect_error(graph, inputs, "is 23, which has no room for 0 rows at position 24")


def decode_in_place(c):
    """A prompt and then single tokens, in one cache, give what the whole text gives at once."""
    layer, prompt, tokens = LAYERS["llama"], 3, 5
    graph, arguments = layer.graph("f32"), layer.sample(c.rng, "f32", 1, tokens)
    blank = np.zeros((1, 2, 9, 64), np.float32)
    arguments |= {"k_cache": blank, "v_cache": blank, "past": np.array(0)}
    exact, unfused = (layer.evaluate(arguments, exact) for exact in (True, False))
    arguments |= {"k_cache": blank + np.nan, "v_cache": blank + np.nan}

    def fetch(tensor):
        data = c.device.read(tensor.data, 4 * math.prod(tensor.shape))
        return np.frombuffer(data, np.float32).reshape(tensor.shape)

    with c.device.scope():
        _, *weights, keys, values, _ = (upload(c.device, x) for x in arguments.values())
        outputs = []
        for begin, end in [(0, prompt), *((i, i + 1) for i in range(prompt, tokens))]:
            arrays = [arguments["x"][:, begin:end].copy()] * 2 + [np.array(begin)]
            x, out, past = (upload(c.device, array) for array in arrays)
            tensors = [x, *weights, keys, values, past, out, keys, values]
            c.device.call(c.compile(graph), graph.entry, [abi.Context(), *tensors])
            outputs.append(fetch(out))
        require_accurate(np.concatenate(outputs, 1), exact[0], unfused[0])
        filled = np.s_[:, :, :tokens]
        require_accurate(fetch(keys)[filled], exact[1][filled], unfused[1][filled])
        assert np.isnan(fetch(values)[:, :, tokens:]).all()
    arguments["past"] = np.array(5)
    message = "dimension 2 of 'k_cache' is 9, which has no room for 5 rows from 5 on"
    c.expect_error(graph, list(arguments.values()), message)


def cache_read_twice(c):
    """A graph that also reads the old cache is right apart, and refuses to work in place."""
    arguments = list(map(argument, ["new", "cache", "at"], ["?x4xf32", "?x4xf32", "index"]))
    after = ops.append(*arguments)
    graph = Graph.of("twice", arguments, [after, after - arguments[1]])
    inputs = [c.normal("f32", 1, 4), c.normal("f32", 3, 4), np.array(2)]
    c.compare(graph, inputs)
    with c.device.scope():
        new, cache, at, z = (upload(c.device, x) for x in [*inputs, inputs[1]])
        with pytest.raises(abi.KernelError, match="'cache' cannot be updated in place"):
            c.device.call(c.compile(graph), "f", [abi.Context(), new, cache, at, cache, z])


def pytorch(name, c):
    """torch.nn.MultiheadAttention, in float64, on its own weights."""
    import torch

    torch.manual_seed(0)
    module = torch.nn.MultiheadAttention(512, 8, batch_first=True).requires_grad_(False).eval()
    module.in_proj_bias.normal_()
    module.out_proj.bias.normal_()
    pairs = zip(module.in_proj_weight.chunk(3), module.in_proj_bias.chunk(3), strict=True)
    weights = [*(x for pair in pairs for x in pair), module.out_proj.weight, module.out_proj.bias]
    sources = [torch.randn(2, n, 512) for n in ([5] if name == "multi_head" else [5, 3])]
    inputs = [x.numpy().copy() for x in [*sources, *weights]]

    def twin(_, exact):
        real = torch.float64 if exact else torch.float32
        x, memory = sources[0].to(real), sources[-1].to(real)
        return [module.to(real)(x, memory, memory, need_weights=False)[0].numpy()]

    c.compare(replace(LAYERS[name].graph("f32"), twin=twin), inputs)


def heads_of_any_width(c):
    x = argument("x", "?x?xf32")
    graph = Graph.of("heads", [x], [ops.split_heads(x, 3)])
    c.compare(graph, [strided(c.normal("f32", 4, 15))])
    message = "dimension 1 of 'x' is 16, which 3 heads do not divide"
    c.expect_error(graph, [c.normal("f32", 4, 16)], message)


CHECKS = {
    "decode-in-place": decode_in_place,
    "product-f32": partial(any_size, "f32", "f32", False),
    "product-f32-transposed": partial(any_size, "f32", "f16", True),
    "product-bf16": partial(any_size, "bf16", "bf16", False),
    "product-bf16-transposed": partial(any_size, "bf16", "bf16", True),
    "product-f16": partial(any_size, "f16", "f16", False),
    **{f"constant-{dtype}": partial(constant_weights, dtype) for dtype in ("f32", "bf16", "f16")},
    **{f"transposed-{dtype}": partial(transposed_input, dtype) for dtype in ("f32", "bf16")},
    "batches": batches,
    "feed-forward": feed_forward,
    "loop": in_a_loop,
    "rope-half": partial(rope, "half_split", 80, 20),
    "rope-interleaved": partial(rope, "interleaved", 48, 48),
    "rope-wide": partial(rope, "half_split", 200, 200),
    "rope-odd": partial(rope, "interleaved", 5, 4),
    "append": append_per_sequence,
    **{f"append-heads-{head}": partial(append_projections, head) for head in (5, 32)},
    "append-pages": partial(append_to_pages, "?xi64"),
    "append-pages-alike": partial(append_to_pages, "index"),
    "append-read-twice": cache_read_twice,
    **{f"torch-{name}": partial(pytorch, name) for name in ("multi_head", "cross_attention")},
    "heads": heads_of_any_width,
}


def run_checks(checks):
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as scratch:
        checker = Checker(sys.argv[1], Path(scratch))
        for pattern in sys.argv[2:]:
            names = [name for name in checks if re.search(pattern, name)]
            for name in names or sys.exit(f"no check matches {pattern}"):
                print(name, end=": ", flush=True)
                begin = time.monotonic()
                checks[name](checker)
                print(f"{time.monotonic() - begin:.1f} s")


if __name__ == "__main__":
    run_checks(CHECKS)
