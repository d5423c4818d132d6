# REQUIRES: torch
# RUN: %pytest %s
"""Each variant of the gallery fuses, is right, and needs memory that is linear in its length."""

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


def check(compiled, variant, arguments):
    """FlashAttention's rule: at most twice the error of the unfused formula, and a rounding."""
    expected, ours = exactly(variant, arguments), compiled(*arguments)
    allowed = 2 * (variant(*arguments) - expected).abs().max()
    allowed += 4 * torch.finfo(ours.dtype).eps * expected.abs().max()
    assert (ours - expected).abs().max() <= allowed


def temporary_bytes(compiled, variant, tokens):
    # Only the shapes matter, so all elements can share their memory.
    v = torch.zeros(()).expand(1, 2, tokens, 32)
    text = compiled.explain(v, v.detach(), v.detach(), *gallery["GALLERY"][variant](v))
    return sum(float(x) * UNITS[unit] for x, unit in re.findall(r"temporary +([\d.]+) (\w+)", text))


@pytest.mark.parametrize("variant", gallery["GALLERY"], ids=lambda x: x.__name__)
def test_variant(variant, traces):
    torch.manual_seed(0)
    compiled = attnc.jit(variant, require_fusion=True)
    for shape in (1, 2, 768, 32), (2, 3, 1024, 32):
        check(compiled, variant, gallery["arguments"](variant, *shape))
    assert len(traces) == 1
    short, long = (temporary_bytes(compiled, variant, tokens) for tokens in (2**13, 2**16))
    assert long <= 8.1 * short + 2**20


@pytest.mark.parametrize(("name", "dtype"), [("softcap", torch.bfloat16), ("sigmoid", torch.half)])
def test_16_bits(name, dtype):
    torch.manual_seed(0)
    arguments = gallery["arguments"](gallery[name], 2, 2, 256, 32, dtype=dtype)
    check(attnc.jit(gallery[name], require_fusion=True), gallery[name], arguments)
