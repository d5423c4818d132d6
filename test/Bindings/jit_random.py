# REQUIRES: torch
# RUN: %pytest %s
"""Seeded random programs against eager PyTorch in float64. For more: jit_random.py FIRST COUNT."""

import math  # noqa: F401
import random
import sys

import pytest
import torch
from torch.nn import functional as F  # noqa: F401

import attnc

PRODUCTS = [
    "q @ k.transpose(-1, -2)",
    "torch.einsum('bhid,bhjd->bhij', q, k)",
    "torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])",
    "(k @ q.mT).mT",
    "-torch.cdist(q, k).square() / 4",
    "F.normalize(q, dim=-1) @ k.roll(1, -1).mT",
]
SCORES = [
    "s = s * scale",
    "s = torch.tanh(s / 5) * 5",
    "s -= (i - j).abs() * scale",
    "s = s + k[..., 0].sigmoid().cumsum(-1)[..., None, :] / j.shape[0]",
    "s = s + v[0, 0, 0][(i - j).clamp(-3, 4)]",
    "s = s / math.log(k.shape[-2] + 2)",
    "s[..., 0] += 1",
    "s = s - s.mean(-1, keepdim=True)",
    "s = s.sort(-1).values",
]
MASKS = [
    "j <= i",
    "(i - j).abs() < window",
    "torch.ones(i.shape[0], j.shape[0], dtype=torch.bool).tril(window)",
    "i // 4 == j // 4",
    "k[..., 1][..., None, :] > -1",
]
WEIGHTS = [
    "w = s.masked_fill(~m, -math.inf).softmax(-1)",
    "w = (s + torch.where(m, 0, -1e9)).log_softmax(-1).exp()",
    "s[~m.expand_as(s)] = -math.inf; w = (s - s.amax(-1, True)).exp(); w = w / w.sum(-1, True)",
    "w = s.sigmoid() * m",
    "w = F.normalize(torch.where(m, F.softplus(s), 0), p=1, dim=-1)",
]
RESULTS = [
    "w @ v",
    "torch.einsum('bhij,bhjd->bihd', w, v).flatten(2)",
    "F.layer_norm(w @ v, v.shape[-1:]) * q.sigmoid()",
    "(w * w) @ v, s.logsumexp(-1)",
    "w @ v, w.mean(1)",
]


def write(seed):
    pick = random.Random(seed)
    lines = [
        "def program(q, k, v, scale, window):",
        "i, j = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])",
        f"s = ({pick.choice(PRODUCTS)}) / 4",
        *pick.sample(SCORES, pick.randint(0, 3)),
        f"m = (j == 0) | {' & '.join(f'({x})' for x in pick.sample(MASKS, pick.randint(1, 2)))}",
        pick.choice(WEIGHTS),
        f"return {pick.choice(RESULTS)}",
    ]
    return "\n    ".join(lines)


@pytest.mark.parametrize("seed", range(4))
def test_program(seed):
    scope, text, pick = dict(globals()), write(seed), random.Random(seed)
    exec(text, scope)
    compiled = attnc.jit(scope["program"])
    torch.manual_seed(seed)
    for _ in range(3):
        batch, queries, keys = pick.randint(1, 3), pick.randint(2, 70), pick.randint(2, 130)
        tensors = [torch.randn(batch, 2, n, 16) for n in (queries, keys, keys)]
        numbers = pick.random(), pick.randint(1, 20)
        expected = scope["program"](*[x.double() for x in tensors], *numbers)
        torch.testing.assert_close(
            compiled(*tensors, *numbers),
            expected,
            rtol=1e-3,
            atol=1e-3,
            check_dtype=False,
            msg=lambda error: f"{text}\n{error}",
        )


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        test_program(seed)
