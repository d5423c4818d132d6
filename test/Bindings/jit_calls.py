# REQUIRES: torch
# RUN: %pytest %s
"""What attnc.jit does around its kernels: guards, state, gradients and what it leaves to PyTorch.

Most tests share `attend`, whose kernel is then compiled once.
"""

import collections
import copy
import dataclasses
import functools
import gc
import inspect
import math
import random
import subprocess
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import attnc

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
FLIPS = False


def attend(q, k, v, scale=0.25):
    return (q @ k.mT * scale).softmax(-1) @ v


def heads(batch=2, queries=9, keys=None, count=3, **options):
    return [torch.randn(batch, count, n, 16, **options) for n in (queries, *[keys or queries] * 2)]


def check(compiled, function, *args, **kwargs):
    assert_close(compiled(*args, **kwargs), function(*args, **kwargs))


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return f"jit_calls.py:{first + next(i for i, x in enumerate(lines) if words in x)}"


def test_import_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; import attnc; attnc.jit"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_one_program_serves_all_sizes_and_scales(traces):
    compiled = attnc.jit(attend, require_fusion=True)
    for shape in (1, 16, 16, 1), (3, 3, 40, 3), (2, 1, 7, 2), (1, 1, 1, 1), (5, 33, 2, 4):
        check(compiled, attend, *heads(*shape), scale=random.Random(shape[1]).random())
    assert len(traces) == 1
    assert "attn.attention" in compiled.ir("fused")
    assert "attn.matmul" in compiled.ir("graph")


def test_a_batch_of_one_in_a_layer(traces):
    def layer(x, weight, count):
        q, k, v = (x @ weight).view(*x.shape[:2], 3, count, -1).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    compiled = attnc.jit(layer, require_fusion=True)
    for shape in (1, 32, 32), (3, 20, 32):
        check(compiled, layer, torch.randn(shape), torch.randn(32, 96) / 6, 2)
    assert len({program.launches[0].kernel for program in traces}) == 1


def test_sizes_that_broadcast_or_are_wrong():
    compiled, (q, k, v) = attnc.jit(attend), heads()
    check(compiled, attend, q, k, v, 0.5)
    check(compiled, attend, q, k[:1], v[:1], 0.5)
    check(compiled, attend, q[:, :, :0], k, v, 0.5)
    check(compiled, attend, q.mT.contiguous().mT, k, v, 0.5)
    with pytest.raises(RuntimeError, match="size"):
        compiled(q, k, v[:, :, 1:], 0.5)
    with pytest.raises(RuntimeError, match="size"):
        attnc.jit(attend, require_fusion=True)(q, k[..., 1:], v, 0.5)
    check(compiled, attend, q, k, v, 0.5)


def test_branches_on_sizes_and_on_types():
    def function(x, window):
        y = x.squeeze() if x.shape[1] > 1 else -x
        return y * (2 if isinstance(window, int) else 3) + (x.shape[0] == x.shape[1])

    compiled = attnc.jit(function)
    for shape in (4, 4), (4, 5), (1, 5), (4, 1):
        check(compiled, function, torch.randn(shape), 7)


def test_trees():
    Pair = collections.namedtuple("Pair", "keys values")

    @dataclasses.dataclass
    class Result:
        out: torch.Tensor
        extras: dict

    def function(query, *, cache, options):
        out = attend(query[0], *cache, options["scale"])
        return Result(out, {"length": out.shape[-2] + 1, "name": options["name"], "same": cache})

    compiled = attnc.jit(function)
    for length in 5, 8:
        q, k, v = heads(queries=length)
        result = compiled([q], cache=Pair(k, v), options={"scale": 0.3, "name": None})
        assert_close(result.out, attend(q, k, v, 0.3))
        assert (result.extras["length"], result.extras["name"]) == (length + 1, None)
        assert result.extras["same"].keys is k


def test_arguments_change_in_place():
    def function(cache, new, place):
        cache[:, place] = new
        return cache.mul_(2), new + cache[:, 0]

    compiled = attnc.jit(function, require_fusion=True)
    ours, theirs, new = torch.ones(3, 5), torch.ones(3, 5), torch.randn(3)
    for place in 1, 3:
        results = compiled(ours, new, place)
        assert_close(results, function(theirs, new, place))
        assert results[0] is ours
    assert_close(attnc.jit(function)(ours, ours[:, 4], 0), function(theirs, theirs[:, 4], 0))


def test_closures_and_globals_are_read_at_each_call(traces, monkeypatch):
    settings, values = types.SimpleNamespace(scales=[0.1]), heads()[2]

    def function(q, k):
        return attend(*(k, q) if FLIPS else (q, k), values, settings.scales[0])

    compiled, (q, k, _) = attnc.jit(function), heads()
    for step in range(5):
        check(compiled, function, q, k)
        settings.scales[0], values = step / 7, values + 1
    assert len(traces) == 2
    monkeypatch.setitem(globals(), "FLIPS", True)
    check(compiled, function, q, k)


def test_functions_as_arguments(traces):
    compiled, (q, k, v) = attnc.jit(lambda q, k, then: then(q, k)), heads()
    for scale in 0.1, 0.2:
        assert_close(compiled(q, k, lambda q, k: attend(q, k, v, scale)), attend(q, k, v, scale))  # noqa: B023
    assert len(traces) == 1


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.drop = nn.Linear(32, 96), nn.Dropout(0.5)
        self.register_buffer("gain", torch.rand(32))

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return (self.drop((q @ k.mT).softmax(-1)) @ v).transpose(1, 2).flatten(2) * self.gain


def test_module(traces):
    layer, x = Layer().eval(), torch.randn(2, 7, 32)
    compiled = attnc.jit(layer)
    with torch.no_grad():
        check(compiled, layer, x)
        layer.project.weight.mul_(0.5)
        layer.project.bias, layer.gain = nn.Parameter(torch.randn(96)), torch.rand(32)
        check(compiled, layer, torch.randn(3, 5, 32))
    assert len(traces) == 1
    assert "fused attention" in compiled.explain(x)
    assert_close(copy.deepcopy(compiled)(x), layer(x))

    compiled.train()
    assert "runs in PyTorch" not in compiled.explain(x)
    with torch.no_grad():
        first, again, other = [(torch.manual_seed(n), compiled(x))[1] for n in (1, 1, 2)]
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert_close((torch.manual_seed(1), compiled(x))[1], first)


def test_method():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.values = nn.Buffer(heads()[2])

        @attnc.jit(require_fusion=True)
        def forward(self, q, k, scale):
            return attend(q, k, self.values, scale)

    q, k, _ = heads()
    for _ in range(2):
        head = Head()
        assert_close(head(q, k, 0.3), attend(q, k, head.values, 0.3))
    assert "fused attention" in head.forward.explain(q, k, 0.3)
    values = weakref.ref(head.values)
    del head
    gc.collect()
    assert values() is None


def test_gradients():
    class Halved(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: gradient / 2)

    def plain(q, k):
        return attend(q, k.detach(), values, scale)

    def custom(q, k):
        return attend(Halved.apply(q), k, values, scale)

    for function in plain, custom:
        q, _, values = heads(requires_grad=True)
        found = []
        for run in attnc.jit(function), function:
            scale = 0.3
            out = run(q, q * 2)
            scale = 5.0
            first = torch.autograd.grad(out.mul_(2).square().sum(), [q, values], create_graph=True)
            found.append([*first, *torch.autograd.grad(first[0].sum(), [q, values])])
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert "plain_backward" in attnc.jit(plain, require_fusion=True).explain(q, q * 2)


def test_autocast():
    compiled, arguments = attnc.jit(attend, require_fusion=True), (*heads(), 0.25)
    assert compiled(*arguments).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(*arguments), attend(*arguments), rtol=0.03, atol=0.03)


def test_other_modes():
    compiled, (q, k, v) = attnc.jit(attend), heads()
    with torch.inference_mode():
        check(compiled, attend, q.clone(), k, v, 0.3)
    assert_close(torch.vmap(compiled)(q, k, v), attend(q, k, v))
    outer = torch.compile(lambda q: compiled(q, k, v, 0.3) + 1, backend="eager")
    assert_close(outer(q), attend(q, k, v, 0.3) + 1)
    assert_close(attnc.jit(lambda *xs: compiled(*xs))(q, k, v, 0.3), attend(q, k, v, 0.3))
    with ThreadPoolExecutor(3) as threads:
        fresh = attnc.jit(attend)
        list(threads.map(lambda n: check(fresh, attend, *heads(queries=n), 0.3), range(2, 8)))


def test_what_is_not_translated_runs_in_pytorch():
    def function(q, k, v, scale):
        k = k.sort(-2).values
        return attend(q, k, v, scale).median(-1).values

    compiled, arguments = attnc.jit(function), (*heads(), 0.3)
    check(compiled, function, *arguments)
    text = compiled.explain(*arguments)
    assert f"{line_of(function, 'sort')}: 'sort' runs in PyTorch" in text
    assert (
        f"fused attention at {__file__.removesuffix('jit_calls.py')}{line_of(attend, '@')}" in text
    )
    assert "| k = k.sort(-2).values" in text
    assert "<pre>" in text._repr_html_()
    assert text.kernels[0].ir("dot").startswith("digraph")
    with pytest.raises(attnc.CompileError, match=line_of(function, "sort")):
        attnc.jit(function, require_fusion=True)(*arguments)


def test_stored_scores_are_an_error_at_their_line():
    def function(q, k, v):
        weights = (q @ k.mT).cumsum(-2).softmax(-1)
        return weights @ v

    compiled = attnc.jit(function, require_fusion=True)
    with pytest.raises(attnc.CompileError, match=line_of(function, "cumsum") + ".*stored"):
        compiled(*heads())
    assert "not fused" in compiled.explain(*heads())


def test_branches_on_data():
    def function(q, k, v, scale):
        if q.sum() > 0:
            return attend(q, k, v, scale)
        return attend(k, q, v, scale)

    compiled, (q, k, v) = attnc.jit(function), heads()
    for sign in 1, -1:
        check(compiled, function, q * sign, k, v, 0.3)
    text = compiled.explain(q, k, v, 0.3)
    assert "fused attention" in text
    assert line_of(function, "if q") in text
    with pytest.raises(attnc.CompileError, match=line_of(function, "if q")):
        attnc.jit(function, require_fusion=True)(q, k, v, 0.3)


def test_numbers_and_sizes_from_data():
    def function(x):
        return x * x.max().item() + x[x > 0].sum() / math.sqrt(x.shape[0])

    compiled = attnc.jit(function)
    for length in 20, 30:
        check(compiled, function, torch.randn(length))


def test_side_effects_happen_at_each_call():
    seen, x = [], torch.randn(4)
    noting = attnc.jit(lambda x: seen.append(x + 1))
    for _ in range(3):
        noting(x)
    assert_close(seen, [x + 1] * 3)
    jittered = attnc.jit(lambda x: x + random.random())
    assert not jittered(x).equal(jittered(x))


def test_an_index_out_of_range_names_its_line():
    def function(table, places):
        return F.embedding(places, table)

    with pytest.raises(ValueError, match=line_of(function, "embedding")):
        attnc.jit(function)(torch.randn(4, 8), torch.tensor([1, 4]))
