"""Scores that are moved, reduced or compared give the numbers of eager PyTorch."""

# REQUIRES: torch, python-package
# RUN: %preload PYTHONPATH=%{build}/python %pytest %s

import math

import pytest
import torch

import attnc


def scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def joined(q, k, v):
    prefix = scores(q, 2 * k[..., :5, :])
    return torch.cat([prefix, scores(q, k)], -1).softmax(-1) @ torch.cat([v[..., :5, :], v], -2)


def rolled(q, k, v):
    s = scores(q, k)
    return (s + s.roll(1, -1)).softmax(-1) @ v


def other_head(q, k, v):
    s = scores(q, k)
    return (s + s.flip(1)).softmax(-1) @ v


def over_queries(q, k, v):
    p = scores(q, k).softmax(-2)
    return p / p.sum(-1, keepdim=True) @ v


def renormalized(q, k, v):
    p = scores(q, k).softmax(-1).tril()
    return p / p.sum(-1, keepdim=True) @ v


def rows_under_a_finite_mask(q, k, v):
    is_odd = torch.arange(q.shape[-2])[:, None] % 2 == 1
    return scores(q, k).masked_fill(is_odd, -1e9).softmax(-1).sqrt() @ v


def highest_score(q, k, v):
    s = scores(q, k)
    return s.masked_fill(s < s.amax(-1, keepdim=True), -math.inf).softmax(-1) @ v


def highest_weight(q, k, v):
    p = scores(q, k).softmax(-1)
    return (p * (p >= p.amax(-1, keepdim=True))) @ v


FUSED = [joined, rolled, other_head, over_queries, renormalized, rows_under_a_finite_mask]
TIES = [highest_score, highest_weight]


@pytest.mark.parametrize("function", FUSED + TIES)
def test_numbers(function, monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path))
    torch.manual_seed(0)
    arguments = [torch.randn(2, 3, tokens, 48) for tokens in (70, 90, 90)]
    result = attnc.jit(function, require_fusion=function in FUSED)(*arguments)
    expected = function(*(x.double() for x in arguments))
    torch.testing.assert_close(result.double(), expected, rtol=1e-4, atol=1e-4)
