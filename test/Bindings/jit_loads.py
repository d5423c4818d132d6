# REQUIRES: torch
# RUN: %pytest %s %if !large %{-k "q4_0 or book-weights or latent_sliced or views or rounding"%}
"""Dequantising, gathering and joining, in plain PyTorch, happen inside the kernel's loads."""

import functools
import re

import pytest
import torch
from loaded_formulas import CASES, loads_in

import attnc
from attnc.torch import compile_backend


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def check(result, expected):
    tolerance = 1e-4 if result.dtype == torch.float32 else 0.05
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance)


def compile_and_run(function, *arguments):
    """The result, the kernels, and the ops that were left to Inductor."""
    kernels, left, compile = [], [], attnc.torch._jit.launch._compile

    def inner(module, inputs):
        left.extend(
            str(x.target) for x in module.graph.nodes if hasattr(x.target, "overloadpacket")
        )
        return module

    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "attnc.torch._jit.launch._compile",
            lambda *x: kernels.append(compile(*x)) or kernels[-1],
        )
        backend = functools.partial(compile_backend, inner=inner)
        return torch.compile(function, backend=backend, dynamic=True)(*arguments), kernels, left


def check_loads(fused, name, loads):
    assert loads_in(fused) == loads
    assert ("value_in_key" in fused) == ("latent" in name)
    # Only the queries may be joined.
    assert len(re.findall(r"= (?:linalg\.\w+|tensor.concat) ", fused)) == ("summed" in name)


@pytest.mark.parametrize("name", CASES, ids=lambda name: name.replace(" ", "-"))
def test_formula(name):
    function, arguments, loads = CASES[name]()
    compiled, expected = attnc.jit(function, require_fusion=True), function(*arguments)
    check(compiled(*arguments), expected)
    check_loads(compiled.ir("fused"), name, loads)
    assert "%arg0: tensor<?x?x" in compiled.ir("graph")

    result, [kernel], left = compile_and_run(function, *arguments)
    check(result, expected)
    check_loads(kernel.ir("fused"), name, loads)
    assert left == ["aten.add.Tensor"] * ("weights" in name)


def test_quantising_stays_outside():
    def step(x, weight, cache, table, positions):
        q, k = x @ weight * table[positions], x @ weight.T
        cache = torch.cat([cache, (k * 16).round().clamp(-127, 127).to(torch.int8)], -2)
        return (q @ (cache / 16).mT / 4).softmax(-1) @ (cache / 16), cache

    cache = torch.randint(-50, 50, (2, 30, 16), dtype=torch.int8)
    inputs = torch.randn(2, 3, 16), torch.eye(16), cache, torch.randn(40, 16), torch.arange(30, 33)
    results, [kernel], _ = compile_and_run(step, *inputs)
    torch.testing.assert_close(results, step(*inputs))
    assert [x.dtype for x in kernel.inputs if x.shape] == ["float32", "int8"]
    assert loads_in(kernel.ir("fused")) == ["key", "value"]


def test_views_as_other_dtypes():
    def views(x):
        words, halves = x.view(torch.int32), x.bfloat16().view(torch.int16)
        wide, narrow = x.view(torch.int64), x.view(torch.uint8)
        return words >> 23, halves + 1, wide + 1, narrow // 2, (words + 1).view(x.dtype) * 1

    x = torch.randn(3, 8)
    torch.testing.assert_close(attnc.jit(views, require_fusion=True)(x), views(x), atol=0, rtol=0)


def test_rounding_to_fp8_is_left_to_pytorch():
    def rounded(x):
        return (x * 300).to(torch.float8_e4m3fn).float() + 1

    x, compiled = torch.randn(3, 8), attnc.jit(rounded)
    torch.testing.assert_close(compiled(x), rounded(x), atol=0, rtol=0, equal_nan=True)
    assert "kernels do not round to torch.float8_e4m3fn" in str(compiled.explain(x))
