# REQUIRES: torch
# RUN: %pytest %s
"""Ways of writing attention that fuse. Only fusion runs here; jit_random.py compares numbers."""

import subprocess
from math import inf

import einops
import pytest
import torch
from torch.nn import functional as F

import attnc
from attnc.torch._jit import launch

SPELLINGS = []
spelling = SPELLINGS.append


def offsets(q):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(q.shape[-2])


@spelling
def divided_last(q, k, v):
    s = q @ k.mT
    powers = (s - s.max(-1, keepdim=True)[0]).exp()
    return powers @ v / powers.sum(-1, keepdim=True)


@spelling
def folded_heads(q, k, v):
    s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])
    return torch.bmm(s.sigmoid().tril().flatten(0, 1), v.flatten(0, 1)).view(v.shape)


@spelling
def with_einops(q, k, v):
    q = einops.rearrange(q, "b h n (g d) -> b (h g) n d", g=2)
    k, v = (einops.repeat(x[..., :8], "b h n d -> b (h g) n d", g=2) for x in (k, v))
    weights = einops.einsum(q, k, "b h i d, b h j d -> b h i j").softmax(-1)
    return einops.rearrange(weights @ v, "b h n d -> b n (h d)")


@spelling
def heads_last(q, k, v):
    return torch.einsum("bijh,bhjd->bihd", torch.einsum("bhid,bhjd->bijh", q, k).softmax(2), v)


@spelling
def grid_of_scores(q, k, v):
    q, k = q.unflatten(2, (-1, 8)), k.unflatten(2, (-1, 8))
    is_far = (offsets(q[..., 0, :]).abs() > 2)[:, None, :, None] | (offsets(q).abs() > 2)[:, None]
    s = torch.einsum("bhxyd,bhuvd->bhxyuv", q, k).masked_fill(is_far, -inf)
    return s.flatten(-2).softmax(-1).flatten(2, 3) @ v


@spelling
def coordinates(q, k, v):
    axes = torch.meshgrid(torch.arange(q.shape[2] // 8), torch.arange(8), indexing="ij")
    places = torch.stack(axes, -1).reshape(-1, 2)
    return (q @ k.mT).where(((places[:, None] - places).abs() < 3).all(-1), -inf).softmax(-1) @ v


@spelling
def differences(q, k, v):
    return (-(q[:, :, :, None] - k[:, :, None]).abs().sum(-1)).softmax(-1) @ v


@spelling
def assignments(q, k, v):
    keep, s = offsets(q) < 9, q @ k.mT
    keep[:, :4] = True
    s[..., 1:] += 1
    s[..., ~keep] = -inf
    s.diagonal(dim1=-2, dim2=-1).zero_()
    return s.softmax(-1).nan_to_num() @ v


@spelling
def sink(q, k, v):
    return F.pad(q @ k.mT, (1, 0)).softmax(-1)[..., 1:] @ v


@spelling
def buckets(q, k, v):
    bias = v[0, 0, 0][torch.bucketize(offsets(q).abs(), 2 ** torch.arange(8))]
    return F.log_softmax(q @ k.mT + bias, -1).exp() @ v


@spelling
def standardized(q, k, v):
    s = q @ k.mT
    return F.normalize(((s - s.mean(-1, True)) / s.std(-1, keepdim=True)).relu(), 1, -1) @ v


@spelling
def mapped(q, k, v):
    return torch.vmap(torch.vmap(lambda q, k, v: (q @ k.T).softmax(-1) @ v))(q, k, v)


@pytest.mark.parametrize("function", SPELLINGS, ids=lambda x: x.__name__)
def test_fuses(function, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        launch, "_compile", lambda text, *_: graphs.append(text) or (lambda *_, out: 0)
    )
    attnc.jit(function, require_fusion=True)(*torch.empty(3, 2, 3, 40, 16))
    (graph,) = graphs
    assert "tensor<?x?x?x16xf32>" in graph
    command = ["attn-compile", "-", "--require-fusion", "--emit=fused", "-o", "-"]
    assert "attn.attention" in subprocess.check_output(command, input=graph, text=True)
