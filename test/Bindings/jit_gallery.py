# REQUIRES: torch
# RUN: %simulate %pytest %s
"""Each variant of the gallery fuses, is right, and needs memory that is linear in its length."""

import functools
import re
import runpy
from pathlib import Path

import pytest
import torch

import attnc

gallery = runpy.run_path(str(Path(__file__).parents[2] / "examples/gallery.py"))
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def exactly(variant, arguments):
    torch.set_default_dtype(torch.float64)
    try:
        return variant(*[x.double() if torch.is_tensor(x) else x for x in arguments])
    finally:
        torch.set_default_dtype(torch.float32)


def require_accurate(ours, unfused, expected, roundings):
    """FlashAttention's rule: at most twice the error of the unfused formula, and some rounding."""
    allowed = 2 * (unfused - expected).abs().max()
    allowed += roundings * torch.finfo(ours.dtype).eps * expected.abs().max()
    assert (ours - expected).abs().max() <= allowed


def check(compiled, variant, arguments):
    require_accurate(compiled(*arguments), variant(*arguments), exactly(variant, arguments), 4)


def temporary_bytes(kernel, batch, heads, tokens):
    tensors = [x for x in kernel.inputs if x.shape]
    text = kernel.explain(**{x.name: (batch, heads, tokens, 32)[: len(x.shape)] for x in tensors})
    amount, unit = re.search(r"temporary +([\d.]+) (\w+)", text).groups()
    return float(amount) * UNITS[unit]


@pytest.mark.parametrize("variant", gallery["GALLERY"], ids=lambda x: x.__name__)
def test_variant(variant, traces):
    torch.manual_seed(0)
    compiled = attnc.jit(variant, require_fusion=True)
    for shape in (1, 2, 1024, 32), (2, 1, 768, 32):
        check(compiled, variant, gallery["arguments"](variant, *shape))
    assert len(traces) == 1
    # Ten times Q, where the scores would take 4096 times as much.
    (kernel,) = traces[0].kernels()
    assert temporary_bytes(kernel, 1, 2, 2**17) <= 10 * 2 * 2**17 * 32 * 4


def gradients(run, arguments, cotangent):
    arguments = [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in arguments]
    return torch.autograd.grad(run(*arguments), [*filter(torch.is_tensor, arguments)], cotangent)


@pytest.mark.parametrize("variant", gallery["GALLERY"], ids=lambda x: x.__name__)
def test_gradients(variant):
    torch.manual_seed(0)
    arguments = gallery["arguments"](variant, 1, 2, 768, 32)
    cotangent = torch.randn_like(arguments[2])
    exact = exactly(lambda *x: gradients(variant, x[1:], x[0]), [cotangent, *arguments])
    runs = attnc.jit(variant, require_fusion=True), variant
    found = [gradients(run, arguments, cotangent) for run in runs]
    for ours, unfused, expected in zip(*found, exact, strict=True):
        require_accurate(ours, unfused, expected, roundings=16)


@pytest.mark.parametrize(("name", "dtype"), [("softcap", torch.bfloat16), ("sigmoid", torch.half)])
def test_16_bits(name, dtype):
    torch.manual_seed(0)
    arguments = gallery["arguments"](gallery[name], 2, 2, 256, 32, dtype=dtype)
    check(attnc.jit(gallery[name], require_fusion=True), gallery[name], arguments)


def test_on_a_gpu(monkeypatch):
    from through_gpu import compile_for

    from attnc.torch._jit import launch

    compile_for_chip = compile_for("sm_80", functools.partial(attnc.compile, require_fusion=True))
    monkeypatch.setattr(launch, "_compile", lambda text, target, _: compile_for_chip(text, target))
    torch.manual_seed(0)
    arguments = gallery["arguments"](gallery["forgetting"], 1, 2, 70, 32, dtype=torch.half)
    check(attnc.jit(gallery["forgetting"]), gallery["forgetting"], arguments)
