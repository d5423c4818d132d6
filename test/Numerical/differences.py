# The rules of upstream's ops agree with finite differences of NumPy, in f64.
# RUN: %pytest %s

import math

import numpy as np
import pytest
from numerical import open_target
from passes import Passes

from harness import ops
from harness.builder import (
    CLAMP,
    MATH,
    argument,
    call,
    fill,
    generate,
    generic,
    map_elements,
    part,
    read,
    reduce_rows,
    reshape,
    sizes_of,
    splat,
    static,
    transpose,
    where,
)
from harness.graphs import Graph

STEP = 1e-6


@pytest.fixture
def compile_passes(tmp_path):
    device, flags, _ = open_target("cpu", tmp_path)
    return lambda graph: Passes("cpu", device, graph, tmp_path / "f.so", flags)


def differences(function, inputs, cotangents):
    def loss():
        return sum((y * g).sum() for y, g in zip(function(*inputs), cotangents, strict=True))

    for x in inputs:
        if x.dtype != np.float64:
            continue
        gradient = np.zeros(x.shape)
        for at, middle in np.ndenumerate(x.copy()):
            x[at] = middle + STEP
            above = loss()
            x[at] = middle - STEP
            gradient[at] = (above - loss()) / (2 * STEP)
            x[at] = middle
        yield gradient


def check(passes, function, *inputs):
    inputs = list(map(np.array, inputs))
    results, saved = passes.forward(inputs)
    for result, expected in zip(results, function(*inputs), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-12)
    cotangents = [normal(*y.shape, seed=i) for i, y in enumerate(results)]
    expected = list(differences(function, inputs, cotangents))
    gradients = passes.backward([*inputs, *saved, *cotangents], len(expected))
    for ours, theirs in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-7)


def normal(*shape, seed=9):
    return np.array(np.random.default_rng([seed, *shape]).standard_normal(shape))


def built(compile_passes, inputs, results):
    graph = Graph.of("f", inputs, results, fuses=False)
    keys = [x.key for x in inputs]
    return compile_passes(graph), lambda *x: graph.evaluate(dict(zip(keys, x, strict=True)), True)


def test_scalar_functions(compile_passes, monkeypatch):
    for name in ["asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2"]:
        monkeypatch.setitem(MATH, name, np.vectorize(getattr(math, name)))
    unary = """negf absf exp exp2 expm1 log log2 log10 log1p sqrt rsqrt cbrt sin cos tan asin acos
               atan sinh cosh tanh asinh atanh erf erfc floor ceil round trunc"""
    binary = "addf subf mulf divf remf maximumf minimumf maxnumf powf atan2 copysign"

    def body(x, y, *_):
        terms = [call(name, x) for name in unary.split()] + [call("acosh", x + 1)]
        terms += [call(name, x, y) for name in binary.split()]
        return sum(term * (1 + i / 8) for i, term in enumerate(terms))

    x, y = argument("x", "?xf64"), argument("y", "?xf64")
    case = built(compile_passes, [x, y], [generic("i,i->i", body, x, y, into=x)])
    check(*case, np.linspace(0.05, 0.93, 12), normal(12))


def test_append_to_pages(compile_passes):
    types = {"rows": "?x2x?x3xf64", "cache": "?x2x?x3xf64", "at": "?xi32", "table": "?x?xi32"}
    inputs = [argument(*pair) for pair in types.items()]
    case = built(compile_passes, inputs, [ops.append(*inputs)])
    at, table = np.int32([1, 2]), np.int32([[4, 0, 9], [9, 1, 3]])
    check(*case, normal(2, 2, 3, 3), normal(5, 2, 2, 3), at, table)


def test_reductions_and_broadcasts(compile_passes):
    x, row, s = argument("x", "?x?xf64"), argument("row", "1x?xf64"), argument("s", "f64")
    scaled = generic("ij,0j->ij", lambda a, b, *_: a * b * call("exp", s), x, row, into=x)
    first = reduce_rows("addf", x)
    results = [
        reduce_rows("maximumf", scaled, -np.inf),
        generic("ij->i", lambda a, *_: a * a, scaled, into=first, combine="minimumf"),
        generic("ij->i", lambda a, *_: a, x, into=first, combine="mulf"),
        generic("ij,kj->ik", lambda a, b, *_: abs(a - b), x, scaled, combine="addf",
                into=fill(0, [sizes_of(x)[0]] * 2, "f64")),
        splat(s, sizes_of(x)),
    ]  # fmt: skip
    case = built(compile_passes, [x, row, s], results)
    zeros = normal(3, 5) * [[1, 1, 1, 1, 1], [1, 0, 1, 1, 1], [1, 1, 1, 1, 1]]
    check(*case, zeros, normal(1, 5), 0.3)
    check(*case, normal(0, 5), normal(1, 5), 0.3)


def test_gathers_and_views(compile_passes):
    x, table, ids = (argument(*x) for x in [("x", "?x6xf64"), ("t", "?x6xf64"), ("ids", "?xi32")])
    rows = map_elements(x, lambda a, i, j: a * read(table, read(ids, i), j))
    shifted = generate(sizes_of(x), lambda i, j: read(x, i + j - 2, j, attributes=CLAMP))
    split = reshape(rows, [[0], [1, 2]], [sizes_of(x)[0], static(2), static(3)])
    parts = part(x, 1, 0, 4) * part(x, 1, 2, 4)
    results = [shifted, transpose(split, [2, 0, 1]), parts, where(x > 0, call("sqrt", x), x)]
    case = built(compile_passes, [x, table, ids], results)
    check(*case, normal(5, 6), normal(3, 6), np.array([2, 0, 2, 2, 1], np.int32))


def test_graph_ops(compile_passes):
    shapes = {"q": "?x4x?x4xf64", "k": "1x2x?x4xf64", "sink": "4xf64", "f": "2xf64", "w": "4xf64"}
    q, k, sink, f, w = inputs = [argument(*x) for x in shapes.items()]
    gamma, past = argument("gamma", "f64"), argument("past", "index")
    turned = ops.rope(ops.norm(q, w, groups=2), "half_split", past, f)
    scores = ops.softcap(ops.matmul(turned, k, transposed=True, grouped=True), 2)
    weights = ops.softmax(ops.causal(scores, "bottom_right"), sink) + ops.decay(scores, gamma)
    case = built(compile_passes, [*inputs, gamma, past], [ops.matmul(weights, k, grouped=True)])
    check(*case, normal(2, 4, 3, 4), normal(1, 2, 2, 4), normal(4), normal(2), normal(4), 0.8, 3)


def written(text):
    return Graph("f", text, fuses=False)


def test_pieces(compile_passes):
    graph = written("""
!x = tensor<?xf64>
#running = [affine_map<(i, k) -> (k)>, affine_map<(i, k) -> (i)>]
#window = [affine_map<(i, k) -> (i + k)>, affine_map<(i, k) -> (k)>, affine_map<(i, k) -> (i)>]
func.func @f(%x: !x, %y: tensor<2xf64>, %s: f64) -> (!x, !x, !x, !x, !x) {
  %c0 = arith.constant 0 : index
  %padded = tensor.pad %x low[1] high[0] {
  ^bb0(%i: index):
    tensor.yield %s : f64
  } : !x to !x
  %first = tensor.extract %x[%c0] : !x
  %pair = tensor.from_elements %first, %s : tensor<2xf64>
  %joined = tensor.concat dim(0) %x, %pair, %y : (!x, tensor<2xf64>, tensor<2xf64>) -> !x
  %patched = tensor.insert_slice %y into %x[0] [2] [2] : tensor<2xf64> into !x
  %sums = linalg.generic {indexing_maps = #running, iterator_types = ["parallel", "reduction"]}
      ins(%x : !x) outs(%patched : !x) {
  ^bb0(%term: f64, %sum: f64):
    %i = linalg.index 0 : index
    %k = linalg.index 1 : index
    %counts = arith.cmpi sle, %k, %i : index
    %more = arith.addf %sum, %term : f64
    %next = arith.select %counts, %more, %sum : f64
    linalg.yield %next : f64
  } -> !x
  %filtered = linalg.conv_1d ins(%padded, %y : !x, tensor<2xf64>) outs(%x : !x) -> !x
  %weights = linalg.softmax dimension(0) ins(%x : !x) outs(%x : !x) -> !x
  return %joined, %patched, %sums, %filtered, %weights : !x, !x, !x, !x, !x
}""")

    def twin(x, y, s):
        patched = x.copy()
        patched[0:3:2] = y
        filtered = x + np.correlate(np.append(s, x), y)
        weights = np.exp(x) / np.exp(x).sum()
        return np.concatenate([x, [x[0], s], y]), patched, patched + x.cumsum(), filtered, weights

    check(compile_passes(graph), twin, normal(5), normal(2), 0.4)


def test_merge(compile_passes):
    graph = written("""
!out = tensor<?x3xf64>
!lse = tensor<?xf64>
func.func @f(%a: !out, %p: !lse, %b: !out, %q: !lse) -> (!out, !lse) {
  %out, %lse = attn.merge %a, %p, %b, %q : !out, !lse
  return %out, %lse : !out, !lse
}""")

    def twin(a, p, b, q):
        lse = np.logaddexp(p, q)
        return a * np.exp(p - lse)[:, None] + b * np.exp(q - lse)[:, None], lse

    check(
        compile_passes(graph), twin, normal(3, 3), [0.5, -np.inf, 2], normal(3, 3) ** 2, normal(3)
    )


def test_branches_and_loops(compile_passes):
    graph = written("""
!x = tensor<?x3xf64>
!w = tensor<3x3xf64>
!layers = tensor<?x3x3xf64>
func.func @f(%x: !x, %layers: !layers, %w: !w, %s: f64, %squares: i1) -> (!x, !w) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %count = tensor.dim %layers, %c0 : !layers
  %y, %last = scf.for %i = %c0 to %count step %c2 iter_args(%h = %x, %t = %s) -> (!x, f64) {
    %layer = tensor.extract_slice %layers[%i, 0, 0] [1, 3, 3] [1, 1, 1] : !layers to !w
    %product = attn.linear %h, %layer : (!x, !w) -> !x
    %scaled = attn.scale %product by %t : !x
    %next = math.tanh %scaled : !x
    %smaller = arith.mulf %t, %s : f64
    scf.yield %next, %smaller : !x, f64
  }
  %twice = arith.addf %w, %w : !w
  %chosen = scf.if %squares -> !w {
    %square = linalg.map {arith.mulf} ins(%w, %twice : !w, !w) outs(%twice : !w)
    scf.yield %square : !w
  } else {
    scf.yield %twice : !w
  }
  return %y, %chosen : !x, !w
}""")

    def twin(x, layers, w, s, squares):
        for i, layer in enumerate(layers[::2]):
            x = np.tanh(x @ layer.T * s ** (i + 1))
        return x, 2 * w * (w if squares else 1)

    passes = compile_passes(graph)
    for count, squares in [(5, True), (0, False)]:
        check(passes, twin, normal(2, 3), normal(count, 3, 3), normal(3, 3), 0.7, squares)
