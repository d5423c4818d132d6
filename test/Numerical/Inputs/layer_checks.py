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
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numerical import open_target

from harness import abi
from harness.arrays import store
from harness.calls import Call, upload
from harness.graphs import Graph
from harness.layers import LAYERS, Ops, frequencies
from harness.oracle import require_accurate


class Checker:
    def __init__(self, target, folder):
        self.device, self.flags, _ = open_target(target, folder)
        self.folder, self.is_fast = folder, target == "cpu"
        self.rng = np.random.default_rng(0)

    def normal(self, dtype, *shape):
        return store(self.rng.standard_normal(shape), dtype)

    def compile(self, graph):
        library = self.folder / f"{graph.name}.so"
        if not library.exists():
            graph.compile(library, self.flags)
        return str(library)

    def compare(self, graph, inputs, twin, dtype, spread=False):
        """`twin` takes an Ops and the inputs."""
        with self.device.scope():
            call = Call(
                self.device, self.compile(graph), graph.entry, inputs, graph.results, spread
            )
            results = call.run(1)
            if self.is_fast:
                for alone, shared in zip(results, call.run(3), strict=True):
                    assert alone.tobytes() == shared.tobytes(), "the bits depend on the threads"
        expected = [twin(ops, *map(ops.take, inputs)) for ops in (Ops("f64"), Ops(dtype))]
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
    x, w, b = f"tensor<?x?x?x{dtype}>", f"tensor<?x?x{weight_dtype}>", f"tensor<?x{dtype}>"
    flag = "transposed" if transposed else ""
    text = f"""func.func @f(%x: {x}, %w: {w}, %b: {b}, %u: {w}) -> ({x}, {x}) {{
      %y = attn.linear %x, %w, %b {flag} : ({x}, {w}, {b}) -> {x}
      %z = attn.linear %x, %u {flag} : ({x}, {w}) -> {x}
      return %y, %z : {x}, {x}
    }}"""
    graph = Graph(f"any-{dtype}-{weight_dtype}-{flag}", text)

    def twin(ops, x, w, b, u):
        w, u = (w.T, u.T) if transposed else (w, u)
        return [ops.linear(x, w, b), ops.linear(x, u)]

    for batch, rows, depth, width in product_shapes(c):
        w, u = (c.normal(weight_dtype, n, depth) for n in (width, 9))
        w, u = (w.T.copy(), u.T.copy()) if transposed else (w, u)
        x, b = c.normal(dtype, batch, rows, depth), c.normal(dtype, width)
        c.compare(graph, [x, w, b, u], twin, dtype)
        if depth < 40:
            c.compare(graph, [strided(x), strided(w), b[::-1], u], twin, dtype, spread=True)
    c.expect_error(graph, [c.normal(dtype, 1, 1, 2), w, b, u], "dimension 2 of 'x' is 2, but")


def constant_weights(dtype, c):
    """Packed at compile time: slices of one resource, and a literal the other way round."""
    depth = 1031 if c.is_fast else 23
    both, down = c.normal(dtype, 75, depth), c.normal(dtype, 70, 19)
    x, h, z, o = (f"tensor<?x{n}x{dtype}>" for n in (depth, 70, 5, 19))
    whole, w, u = (f"tensor<{n}x{depth}x{dtype}>" for n in (75, 70, 5))
    d = f"tensor<70x19x{dtype}>"
    text = f"""func.func @f(%x: {x}) -> ({o}, {z}) {{
      %both = arith.constant dense_resource<both> : {whole}
      %down = arith.constant dense<"0x{down.tobytes().hex()}"> : {d}
      %w = tensor.extract_slice %both[5, 0] [70, {depth}] [1, 1] : {whole} to {w}
      %u = tensor.extract_slice %both[0, 0] [5, {depth}] [1, 1] : {whole} to {u}
      %h = attn.linear %x, %w : ({x}, {w}) -> {h}
      %z = attn.linear %x, %u : ({x}, {u}) -> {z}
      %o = attn.matmul %h, %down : ({h}, {d}) -> {o}
      return %o, %z : {o}, {z}
    }}
    {{-# dialect_resources: {{builtin: {{both: "0x04000000{both.tobytes().hex()}"}}}} #-}}"""

    def twin(ops, x):
        hidden = ops.linear(x, ops.take(both)[5:])
        return [ops.linear(hidden, ops.take(down).T), ops.linear(x, ops.take(both)[:5])]

    for rows in (1, 4, 11):
        c.compare(Graph(f"constant-{dtype}", text), [c.normal(dtype, rows, depth)], twin, dtype)


def batches(c):
    """Grouped heads, and a left side that broadcasts."""
    a, b = "tensor<1x?x?x?xf32>", "tensor<?x?x?x?xf32>"
    text = f"""func.func @f(%a: {a}, %b: {b}) -> {b} {{
      %y = attn.matmul %a, %b grouped : ({a}, {b}) -> {b}
      return %y : {b}
    }}"""
    for rows in (1, 9, 67):
        inputs = [c.normal("f32", 1, 6, rows, 19), c.normal("f32", 2, 3, 19, 33)]
        c.compare(Graph("batches", text), inputs, lambda _, a, b: [a @ b.repeat(2, 1)], "f32")


def feed_forward(c):
    """Epilogues: GELU reads its input twice, a gate reads another product, and a residual."""
    x, h, w = "tensor<?x?x24xf32>", "tensor<?x?x40xf32>", "tensor<40x24xf32>"
    text = f"""func.func @f(%x: {x}, %w: {w}, %u: {w}) -> {x} {{
      %a = attn.linear %x, %w : ({x}, {w}) -> {h}
      %b = attn.linear %x, %u : ({x}, {w}) -> {h}
      %scaled = attn.scale %a by 0.70710678118654752 : {h}
      %erf = math.erf %scaled : {h}
      %odd = arith.mulf %erf, %a : {h}
      %twice = arith.addf %odd, %a : {h}
      %gated = arith.mulf %twice, %b : {h}
      %down = attn.linear %gated, %w transposed : ({h}, {w}) -> {x}
      %y = arith.addf %x, %down : {x}
      return %y : {x}
    }}"""

    def twin(_, x, w, u):
        a = x @ w.T
        erf = np.vectorize(math.erf)(a / math.sqrt(2)).astype(a.dtype)
        return [x + (a * (1 + erf) * (x @ u.T)) @ w]

    inputs = [c.normal("f32", 2, 7, 24), *(c.normal("f32", 40, 24) / 4 for _ in "wu")]
    c.compare(Graph("feed-forward", text), inputs, twin, "f32")


def in_a_loop(c):
    """The sum that the loop carries is updated in place, so it cannot be an epilogue."""
    t = "tensor<8x8xf32>"
    text = f"""func.func @f(%x: {t}, %w: {t}, %n: index) -> {t} {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %last = scf.for %i = %c0 to %n step %c1 iter_args(%h = %x) -> {t} {{
        %y = attn.linear %h, %w : ({t}, {t}) -> {t}
        %sum = linalg.add ins(%y, %h : {t}, {t}) outs(%h : {t}) -> {t}
        scf.yield %sum : {t}
      }}
      return %last : {t}
    }}"""

    def twin(_, x, w, n):
        return [x @ np.linalg.matrix_power(w.T + np.eye(8, dtype=w.dtype), int(n))]

    c.compare(
        Graph("loop", text), [c.normal("f32", 8, 8) for _ in "xw"] + [np.array(2)], twin, "f32"
    )


def rope(pairing, head, width, c):
    """Fused with a projection by given frequencies, and alone at positions for each head."""
    x, y = "tensor<?x?x8xf32>", f"tensor<?x?x{3 * head}xf32>"
    w, b, f = f"tensor<{3 * head}x8xf32>", f"tensor<{3 * head}xf32>", "tensor<?xf32>"
    h, p, q = f"tensor<?x3x?x{head}xf32>", "tensor<?x?xi32>", "tensor<1x3x?xi64>"
    text = f"""func.func @f(%x: {x}, %w: {w}, %b: {b}, %f: {f}, %p: {p}, %h: {h}, %q: {q})
        -> ({y}, {h}) {{
      %y = attn.linear %x, %w, %b : ({x}, {w}, {b}) -> {y}
      %heads = attn.split_heads %y into 3 : {y} -> {h}
      %r = attn.rope %heads {pairing} at(%p : {p}) frequencies(%f : {f}) {{width = {width}}} : {h}
      %fused = attn.concat_heads %r : {h} -> {y}
      %alone = attn.rope %h {pairing} at(%q : {q}) {{width = {width}}} : {h}
      return %fused, %alone : {y}, {h}
    }}"""
    graph, interleaved = Graph(f"rope-{pairing}-{head}", text), pairing == "interleaved"

    def twin(ops, x, w, b, f, p, h, q):
        fused = ops.rope(ops.split(ops.linear(x, w, b), 3), p[:, None], f, interleaved)
        return [ops.concat(fused), ops.rope(h, q, frequencies(width), interleaved)]

    for tokens in (1, 35, 7):
        inputs = [c.normal("f32", *shape) for shape in [(2, tokens, 8), (3 * head, 8), [3 * head]]]
        inputs.append(c.rng.random(width // 2, np.float32))
        inputs.append(c.rng.integers(-9, 2_000_000, (2, tokens), np.int32))
        inputs.append(c.normal("f32", 2, 3, tokens, head))
        inputs.append(c.rng.integers(0, 2_000_000, (1, 3, tokens)))
        c.compare(graph, inputs, twin, "f32")
    inputs[4] = inputs[4][:, 1:]
    c.expect_error(graph, inputs, "attn.rope: dimension 1 of 'p' is 6, but dimension 1 of 'x' is 7")


def append_per_sequence(c):
    t = "tensor<?x2x?x5xf16>"
    text = f"""func.func @f(%new: {t}, %cache: {t}, %at: tensor<?xi32>) -> {t} {{
      %y = attn.append %new to %cache at(%at : tensor<?xi32>) : {t}, {t}
      return %y : {t}
    }}"""

    def twin(_, new, cache, at):
        for b, row in np.ndindex(len(at), new.shape[2]):
            cache[b, :, at[b] + row] = new[b, :, row]
        return [cache]

    at = np.array([0, 3, 4, 1, 2], np.int32)
    inputs = [c.normal("f16", 5, 2, 3, 5), c.normal("f16", 5, 2, 7, 5), at]
    c.compare(Graph("append", text), inputs, twin, "f16")
    if c.is_fast:
        # In someone else's module it becomes upstream ops alone.
        lowered = subprocess.check_output(["attn-opt", "--attn-lower-graph"], input=text, text=True)
        assert "attn." not in lowered
        c.compare(Graph("append-upstream", lowered), inputs, twin, "f16")


def decode_in_place(c):
    """A prompt and then single tokens, in one cache, give what the whole text gives at once."""
    layer, prompt, tokens = LAYERS["llama"], 3, 5
    graph, arguments = layer.graph("f32"), layer.sample(c.rng, "f32", 1, tokens)
    unused = np.full((1, 2, 9, 64), np.nan, np.float32)
    arguments |= {"k_cache": unused, "v_cache": unused, "past": np.array(0)}
    exact, unfused = (layer.evaluate(arguments, dtype) for dtype in ("f64", "f32"))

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
    t = "tensor<?x4xf32>"
    text = f"""func.func @f(%new: {t}, %cache: {t}, %at: index) -> ({t}, {t}) {{
      %y = attn.append %new to %cache at(%at : index) : {t}, {t}
      %z = arith.subf %y, %cache : {t}
      return %y, %z : {t}, {t}
    }}"""
    graph, inputs = Graph("twice", text), [c.normal("f32", n, 4) for n in (1, 3)] + [np.array(2)]

    def twin(_, new, cache, at):
        after = np.concatenate([cache[:at], new])
        return [after, after - cache]

    c.compare(graph, inputs, twin, "f32")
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

    def twin(ops, *_):
        real = torch.float64 if ops.dtype == "f64" else torch.float32
        x, memory = sources[0].to(real), sources[-1].to(real)
        return [module.to(real)(x, memory, memory, need_weights=False)[0].numpy()]

    c.compare(LAYERS[name].graph("f32"), inputs, twin, "f32")


def heads_of_any_width(c):
    x, h = "tensor<?x?xf32>", "tensor<3x?x?xf32>"
    text = f"""func.func @f(%x: {x}) -> {h} {{
      %h = attn.split_heads %x into 3 : {x} -> {h}
      return %h : {h}
    }}"""
    graph = Graph("heads", text)
    c.compare(graph, [strided(c.normal("f32", 4, 15))], lambda ops, x: [ops.split(x, 3)], "f32")
    message = "dimension 1 of 'x' is 16, which 3 heads do not divide"
    c.expect_error(graph, [c.normal("f32", 4, 16)], message)


CHECKS = {
    "decode-in-place": decode_in_place,
    "product-f32": partial(any_size, "f32", "f32", False),
    "product-f32-transposed": partial(any_size, "f32", "f16", True),
    "product-bf16": partial(any_size, "bf16", "bf16", False),
    "product-bf16-transposed": partial(any_size, "bf16", "bf16", True),
    **{f"constant-{dtype}": partial(constant_weights, dtype) for dtype in ("f32", "bf16", "f16")},
    "batches": batches,
    "feed-forward": feed_forward,
    "loop": in_a_loop,
    "rope-half": partial(rope, "half_split", 80, 20),
    "rope-interleaved": partial(rope, "interleaved", 48, 48),
    "rope-wide": partial(rope, "half_split", 200, 200),
    "append": append_per_sequence,
    "append-read-twice": cache_read_twice,
    **{f"torch-{name}": partial(pytorch, name) for name in ("multi_head", "cross_attention")},
    "heads": heads_of_any_width,
}

if __name__ == "__main__":
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as scratch:
        checker = Checker(sys.argv[1], Path(scratch))
        for pattern in sys.argv[2:]:
            names = [name for name in CHECKS if re.search(pattern, name)]
            for name in names or sys.exit(f"no check matches {pattern}"):
                print(name, end=": ", flush=True)
                begin = time.monotonic()
                CHECKS[name](checker)
                print(f"{time.monotonic() - begin:.1f} s")
