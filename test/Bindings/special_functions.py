# REQUIRES: torch
# RUN: %pytest %s
"""The functions that attnc spells itself, against PyTorch's."""

import pytest
import torch

from attnc.torch import flex_attention
from attnc.torch._translator.special import SPECIAL

EDGES = [0.0, -0.0, 1e-20, 1 - 1e-7, 1.0, -1.0, 2.0, -3.0, 8.0, 10.0, 18.0, 1e6, torch.nan]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("op", SPECIAL, ids=str)
def test_values(op, dtype):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(3, 200, generator=generator) * torch.tensor([[0.4], [3], [20]])
    x = torch.cat([noise.flatten(), torch.tensor(EDGES)]).to(dtype)
    name, _, overload = op.__name__.partition(".")
    operands = [x]
    if name in ("copysign", "hypot", "ldexp", "fmax", "fmin"):
        operands.append(-2.0 if overload == "Scalar" else x.roll(3).clamp(-30, 30))
    tolerance = {torch.float64: 1e-12, torch.float32: 2e-5}[dtype]
    found, expected = SPECIAL[op](*operands), op(*operands)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def test_in_a_kernel():
    def score_mod(s, *_):
        smooth = torch.nn.functional.elu(s) + (s.abs() + 1).lgamma() + (s.tanh() / 2).erfinv()
        return torch.hypot(smooth, torch.special.i0e(s)).copysign(s)

    q, k, v = torch.randn(3, 1, 2, 30, 16, generator=torch.Generator().manual_seed(0))
    expected = score_mod(q @ k.mT / 4).softmax(-1) @ v
    torch.testing.assert_close(flex_attention(q, k, v, score_mod), expected, atol=5e-5, rtol=0)
