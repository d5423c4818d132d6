# REQUIRES: torch
# RUN: %pytest %s
"""Each spelling that the translator knows, against eager PyTorch, at two shapes with one trace.

A group of them is one function, since most of a compile's time is fixed.
"""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import attnc


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def grid(x):
    return torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])


def updated(x):
    y = x * 2
    y[:, 1:].add_(x[:, :-1]).relu_()
    y.transpose(0, 1)[0].neg_()
    mask = x > 0
    mask &= y < 1
    mask[..., 0] |= True
    return y.masked_fill_(mask, 3).clamp_(max=2.5)


def filled_diagonals(x):
    y, z = x[0] @ x[0].T, x.clone()
    z.diagonal(1, 1, 2).fill_(7)
    return y.fill_diagonal_(0), z


# x is [batch, tokens, 8], and i is [batch, tokens] of integers from 0 to 7.
GROUPS = {
    "views": [
        lambda x, i: x.view(-1, 2, 4).permute(2, 0, 1) + 1,
        lambda x, i: x.transpose(0, 1).reshape(x.shape[1], -1).neg(),
        lambda x, i: x[None, :, None, -1].squeeze(0).expand(-1, 3, -1) * 2,
        lambda x, i: x[:, 1::2, -3:].exp(),
        lambda x, i: x[-1, -2:].sum() + x[0, 0, 0].view(1, 1),
        lambda x, i: torch.cat([x, i[..., None], x.new_zeros(*i.shape, 0)], -1),
        lambda x, i: torch.stack([a + b for a, b in [x.chunk(2, -1), x.split(4, 2)]], 1),
        lambda x, i: sum(x.unflatten(-1, (2, 4)).unbind(2)),
        lambda x, i: x.repeat(2, 1, 3)[..., 1:],
        lambda x, i: x.repeat_interleave(3, 1) + 1,
        lambda x, i: x.clone(),
    ],
    "positions": [
        lambda x, i: torch.arange(2, x.shape[1] * 3, 3) // 2 % 5,
        lambda x, i: torch.arange(x.shape[1] - 1, -1, -1) * 0.5,
        lambda x, i: torch.linspace(-1, 2, 8) + torch.arange(0, 2, 0.25),
        lambda x, i: torch.ones(i.shape[1], 8).tril(1) + torch.eye(i.shape[1], 8) + x.triu(-2),
        lambda x, i: torch.full_like(x, 3) + torch.zeros_like(i)[..., None] + torch.tensor([1.5]),
        lambda x, i: x * torch.tensor([1, 2, 3, 4, 5, 6, 7, 8]) / torch.tensor(x.shape[1]),
        lambda x, i: F.pad(x, (1, -2, 2, 0), value=-1.0),
        lambda x, i: F.pad(x, (2, 1), mode="reflect") + F.pad(x, (2, 1), mode="replicate"),
        lambda x, i: x.roll((1, -3), (1, 2)) + x.flip(0, -1),
        lambda x, i: x.unfold(1, 3, 2) * 1,
        lambda x, i: grid(x).diagonal(-1) + grid(x).abs().clamp(max=3)[1:, 0],
        lambda x, i: x * math.log(x.shape[1]) / np.sqrt(x.shape[0]) + x.shape[1] ** -0.5,
    ],
    "indexing": [
        lambda x, i: x.gather(2, i[..., None].expand(-1, -1, 3)),
        lambda x, i: x[0, 0][i - 8] + x[0][i % 3, i],
        lambda x, i: x[:, :, i[0]] + x[i[:, 0] % 2, :, i[:, 1]][..., None],
        lambda x, i: x.index_select(2, i[0]) + F.embedding(i, x[0].T),
        lambda x, i: F.one_hot(i, 8) + torch.take_along_dim(x, i[..., None], 2),
        lambda x, i: torch.bucketize(x, torch.tensor([-1, 0, 0.5])),
        lambda x, i: torch.searchsorted(i.cumsum(1), i * 3, right=True),
        lambda x, i: assigned(x, (slice(None), slice(1, None, 2)), x[:, :1] * 2),
        lambda x, i: assigned(x, (..., -1), i) + assigned(x, i > 3, 5.0),
        lambda x, i: updated(x),
        lambda x, i: filled_diagonals(x),
    ],
    "reductions": [
        lambda x, i: (x.sum(), x.sum((0, 2), keepdim=True), i.sum(1), (x > 0).sum(-1)),
        lambda x, i: (x.mean(1), x.prod(-1), x.amax((1, 2)), i.min()),
        lambda x, i: (*x.max(1), x.argmin(), i.argmax(1, keepdim=True)),
        lambda x, i: ((x > 2).any(1), (i > 0).all(), x.var(1), x.std(-1, correction=0)),
        lambda x, i: (x.cumsum(1), i.cumsum(0), (i > 3).cumsum(-1)),
    ],
    "norms": [
        lambda x, i: (x.softmax(1), x.log_softmax(-1), x.logsumexp((0, 1))),
        lambda x, i: (x.norm(dim=1), x.norm(1, -1), x.norm(math.inf, 0), F.normalize(x, 3.0, -1)),
        lambda x, i: F.layer_norm(x, (8,), x[0, 0], x[0, 1]) + F.rms_norm(x, (8,), eps=1e-3),
        lambda x, i: F.group_norm(x.mT, 2, x[0, 0], x[0, 1]),
        lambda x, i: F.cosine_similarity(x, x.flip(1), -1),
    ],
    "products": [
        lambda x, i: (x @ x[0, 0], x[0, 0] @ x.mT, F.linear(x, x[0, :3], x[1, 0, :3])),
        lambda x, i: torch.baddbmm(x[..., :1], x, x.mT, beta=0.5, alpha=2),
        lambda x, i: torch.einsum("bnd,bme->de", x, x) / x.shape[1] ** 2,
        lambda x, i: torch.einsum("...d,ed,e", x, x[0], x[0, :, 0]),
        lambda x, i: torch.einsum("bngd,bmgd->bnm", *[x.unflatten(-1, (2, 4))] * 2),
        lambda x, i: torch.einsum("bnd,bnd->nb", x, x) + torch.outer(x[0, :, 0], x[:, 0, 0]),
        lambda x, i: torch.cdist(x, x + 1) + torch.cdist(x, x, p=1),
    ],
    "pointwise": [
        lambda x, i: F.gelu(x) + F.silu(x) + F.softplus(x) + F.elu(x) + F.mish(x) + F.hardswish(x),
        lambda x, i: F.logsigmoid(x) + F.leaky_relu(x) + F.softsign(x) + F.relu6(x) + F.selu(x),
        lambda x, i: torch.lerp(x, x.erf(), 0.3) + torch.addcmul(x, x, x.tanh(), value=2),
        lambda x, i: torch.logaddexp(x, x.sin()) + x.log().nan_to_num() + x.sigmoid().logit(),
        lambda x, i: (1 - x) ** 2 + 2**x + x.abs() ** 1.5 + 1 / (2 + x.cos()),
        lambda x, i: (i / 2, i * 0.5 > 1, i.int() + i.short(), i.to(torch.uint8) - 3, ~(i > 2)),
        lambda x, i: (x.half() + i[..., None], x.bfloat16() * x.half(), x.double() * 0.1),
        lambda x, i: (
            torch.where(i > 3, 1, 0.5),
            (x * 3).long(),
            (i - 4) // 3,
            (i - 4) % 3,
            i << 2,
        ),
    ],
}


def operands(batch, tokens):
    return torch.randn(batch, tokens, 8), torch.randint(8, (batch, tokens))


def flatten(results):
    return [y for x in results for y in (x if isinstance(x, tuple) else [x])]


@pytest.mark.parametrize("group", GROUPS)
def test_group(group, traces):
    torch.manual_seed(0)
    cases = GROUPS[group]
    compiled = attnc.jit(lambda x, i: flatten(case(x, i) for case in cases))
    for shape in (3, 13), (4, 21):
        x, i = operands(*shape)
        expected = flatten(case(x, i) for case in cases)
        for place, pair in enumerate(zip(compiled(x, i), expected, strict=True)):
            tolerance = 2e-3 if pair[1].dtype == torch.half else 2e-5
            torch.testing.assert_close(
                *pair, rtol=tolerance, atol=tolerance, msg=lambda text, n=place: f"{n}: {text}"
            )
    assert [program.obstacles for program in traces] == [[]]
