"""Spellings of attention in PyTorch must fuse, and what only looks like them must stay right."""

# REQUIRES: torch, python-package
# RUN: %preload PYTHONPATH=%{build}/python %pytest %s

import math

import pytest
import torch
from torch.nn import functional as F

import attnc

SPELLINGS, LOOKALIKES = [], []


def spelling(function):
    SPELLINGS.append(function)
    return function


def lookalike(function):
    LOOKALIKES.append(function)
    return function


def near(count, reach=1):
    places = torch.arange(count)
    return (places[:, None] - places).abs() <= reach


@spelling
def folded_heads(q, k, v):
    b, h, n, d = q.shape
    s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(b, h, n, n)
    w = (s * torch.arange(1, h + 1)[:, None, None] / 8).sigmoid().flatten(0, 1)
    return (torch.bmm(w, v.flatten(0, 1)) / w.sum(-1, keepdim=True)).view(b, h, n, d)


@spelling
def heads_last(q, k, v):
    s = torch.einsum("bhqd,bhkd->bqkh", q, k) * torch.tensor(0.3) + q[0, :, 0, 0]
    w = s.relu().square() + 0.1
    return torch.einsum("bqkh,bhkd->bqhd", w, v) / w.sum(2)[..., None]


@spelling
def heads_last_normalized_first(q, k, v):
    w = F.softplus(torch.einsum("bhqd,bhkd->bkqh", q, k))
    return torch.einsum("bkqh,bhkd->bhqd", w / w.sum(1, keepdim=True), v)


@spelling
def weights_on_the_right(q, k, v):
    return v.mT @ (k @ q.mT).sigmoid().triu()


@spelling
def broadcast_products(q, k, v):
    s = (q[:, :, :, None] * k[:, :, None] * v[0, 0, 0] / 4).sum(-1)
    return (s.softmax(-1)[..., None] * v[:, :, None]).sum(-2)


@spelling
def grid(q, k, v):
    b, h, n, _ = q.shape
    s = (q @ k.mT).view(b, h, n // 4, 4, n // 4, 4)
    s = s.masked_fill(~(near(n // 4)[:, None, :, None] & near(4)[:, None]), -math.inf)
    return s.view(b, h, n, n).softmax(-1) @ v


@spelling
def volume(q, k, v):
    b, h, n, _ = q.shape
    s = (q @ k.mT).view(b, h, -1, 2, 3, n // 6, 2, 3).permute(0, 1, 2, 5, 3, 6, 4, 7)
    s = s.tril().sigmoid() * near(n // 6)[:, :, None, None, None, None]
    return s.permute(0, 1, 2, 4, 6, 3, 5, 7).reshape(b, h, n, n) @ v


@spelling
def grid_with_axial_biases(q, k, v):
    b, h, n, d = q.shape
    across = torch.einsum("bhxyd,yvd->bhxyv", q.view(b, h, -1, 4, d), v[0, 0, :16].view(4, 4, d))
    s = (q @ k.mT).view(b, h, n // 4, 4, n // 4, 4) + across[..., None, :]
    return s.view(b, h, n, n).softmax(-1) @ v


@spelling
def grid_operands(q, k, v):
    q, k, v = (x.unflatten(2, (-1, 4)) for x in (q, k, v))
    s = torch.einsum("bhxyd,bhuvd->bhxyuv", q, k).masked_fill(~near(4)[:, None], -math.inf)
    return torch.einsum("bhxyuv,bhuvd->bhxyd", s.flatten(-2).softmax(-1).view(s.shape), v)


@spelling
def pairs_of_heads(q, k, v):
    w = (q @ k.mT / 3).tril().softmax(-1).unflatten(1, (-1, 2))
    return (w[:, :, 0] - 0.4 * w[:, :, 1]) @ v[:, ::2]


@spelling
def last_rows_and_keys(q, k, v):
    return (q @ k.mT).triu(-2)[..., 1:].softmax(-1)[..., -5:, :] @ v[:, :, 1:]


@spelling
def changed_in_place(q, k, v):
    s = q @ k.mT
    s[..., 1:, 1:] += near(q.shape[2] - 1) * 2.0
    s[..., :4] *= 0.5
    s[..., 0] = 0
    return s.softmax(-1) @ v


@spelling
def exponential_of_log_softmax(q, k, v):
    return F.log_softmax(q @ k.mT, -1).exp() @ v


@spelling
def floor_under_the_maximum(q, k, v):
    s = q @ k.mT
    e = (s - s.amax(-1, keepdim=True).clamp(min=-1e30)).exp()
    return (e / e.sum(-1, keepdim=True)) @ v


@spelling
def sink_by_hand(q, k, v):
    s, sink = q @ k.mT, v[0, :, :1, :1]
    top = torch.maximum(s.amax(-1, keepdim=True), sink)
    e = (s - top).exp()
    return (e / (e.sum(-1, keepdim=True) + (sink - top).exp())) @ v


@spelling
def sink_by_padding(q, k, v):
    return F.pad(q @ k.mT, (1, 0), value=1.5).softmax(-1)[..., 1:] @ v


@spelling
def empty_rows_by_nan_to_num(q, k, v):
    s = q @ k.mT
    return (
        s.masked_fill(torch.ones_like(s, dtype=torch.bool).triu(-2), -math.inf)
        .softmax(-1)
        .nan_to_num()
        @ v
    )


@lookalike
def grid_turned(q, k, v):
    b, h, n, _ = q.shape
    s = (q @ k.mT).view(b, h, n // 4, 4, n // 4, 4).transpose(3, 5).tril()
    return s.reshape(b, h, n, n).softmax(-1) @ v


@lookalike
def keys_shuffled(q, k, v):
    return (q @ k.mT).sigmoid().unflatten(-1, (-1, 4)).mT.flatten(-2) @ v


@lookalike
def normalized_over_queries(q, k, v):
    w = (k @ q.mT).sigmoid().mT
    return (w / w.sum(-2, keepdim=True)) @ v + (w.mT.softmax(-1).mT @ v)


@lookalike
def slice_put_elsewhere(q, k, v):
    s = q @ k.mT
    s[..., 2:] = s[..., :-2] * 2
    return F.pad(s[..., 1:], (1, 0)).softmax(-1) @ v


@lookalike
def epsilon_is_no_sink(q, k, v):
    s = q @ k.mT
    e = (s - s.amax(-1, keepdim=True)).exp()
    return (e / (e.sum(-1, keepdim=True) + 1)) @ v


@lookalike
def log_sum_exp_of_columns(q, k, v):
    s = q @ k.mT
    return (s - s.logsumexp(-2)[..., None]).exp() @ v


@pytest.mark.parametrize("function", SPELLINGS + LOOKALIKES)
def test_same_results(function):
    compiled = attnc.jit(function, require_fusion=function in SPELLINGS)
    torch.manual_seed(0)
    for tokens in 24, 36:
        inputs = [torch.randn(2, 4, tokens, 8) * 0.7 for _ in range(3)]
        expected = function(*(x.double() for x in inputs))
        torch.testing.assert_close(compiled(*inputs).double(), expected, atol=3e-5, rtol=3e-5)
    if function in SPELLINGS:
        assert "attn.attention" in compiled.ir("fused")
