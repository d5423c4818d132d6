# REQUIRES: torch
# RUN: %pytest -p fusion %s %if !large %{-k "not (latent or gradients or compilers)"%}
"""attnc.torch.sparse_attention, against dense attention that counts each key's listings."""

import pytest
import torch
from loaded_formulas import loads_in

import attnc
from attnc.torch import _stored, sparse_attention

BATCH, HEADS, GROUPS, QUERIES, KEYS, LIST = 2, 6, 2, 7, 50, 19


def operands(groups=GROUPS, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = (HEADS, QUERIES, 32), (groups, KEYS, 32), (groups, KEYS, 16)
    return [torch.randn(BATCH, *shape).to(dtype) for shape in shapes]


def lists(*groups):
    """With padding anywhere, keys that come twice, and an empty list. None has the ends."""
    indices = torch.randint(1, KEYS - 1, (BATCH, *groups, QUERIES, LIST))
    indices[torch.rand(indices.shape) < 0.3] = -1
    indices[0, ..., 2, :] = -1
    return indices


def dense(q, k, v, indices, scale=32**-0.5):
    indices = indices[:, None] if indices.dim() == 3 else indices
    counts = (indices[..., None] == torch.arange(k.shape[2])).sum(-2)
    k, v, counts = [x.double().repeat_interleave(HEADS // x.shape[1], 1) for x in (k, v, counts)]
    weights = (q.double() @ k.mT * scale).exp() * counts
    return (weights / weights.sum(-1, keepdim=True).clamp(min=1e-300) @ v).to(q.dtype)


@pytest.fixture
def kernels(monkeypatch):
    used, compile = [], _stored._compile
    monkeypatch.setattr(_stored, "_compile", lambda x: used.append(compile(x)) or used[-1])
    return used


@pytest.mark.parametrize("groups", [(), (1,), (GROUPS,)])
def test_only_listed_rows_are_read(groups, kernels):
    (q, k, v), indices = operands(), lists(*groups)
    expected = dense(q, k, v, indices)
    k[:, :, [0, -1]] = v[:, :, [0, -1]] = torch.nan
    torch.testing.assert_close(sparse_attention(q, k, v, indices), expected)
    assert loads_in(kernels[0].ir("fused")) == ["key", "value"]


def test_the_cost_does_not_depend_on_the_keys():
    q, k, v = operands()
    k, v = [x[:, :, :1].expand(-1, -1, 2**28, -1) for x in (k, v)]
    out = sparse_attention(q, k, v, torch.randint(2**28, (BATCH, QUERIES, LIST)))
    torch.testing.assert_close(out, v[:, :, :QUERIES].repeat_interleave(HEADS // GROUPS, 1))


def test_a_latent_cache_is_read_once(kernels):
    (q, k, _), indices = operands(1, torch.bfloat16), lists().int()
    out = sparse_attention(q, k, k[..., :16], indices, scale=0.1)
    torch.testing.assert_close(out, dense(q, k, k[..., :16], indices, 0.1), atol=0.02, rtol=0.02)
    assert "value_in_key" in kernels[0].ir("fused")


@pytest.mark.parametrize("at_once", [1, 2**22])
def test_gradients(at_once, monkeypatch):
    monkeypatch.setattr(_stored, "_GATHERED_AT_ONCE", at_once)
    inputs, indices = [x.requires_grad_() for x in operands()], lists(GROUPS)
    cotangent = torch.randn(BATCH, HEADS, QUERIES, 16)
    found = [
        torch.autograd.grad(f(*inputs, indices), inputs, cotangent)
        for f in (sparse_attention, dense)
    ]
    torch.testing.assert_close(*found)


def test_nothing_to_attend_to():
    q, k, v = operands()
    assert not sparse_attention(q, k, v, lists()[..., :0]).any()
    assert not sparse_attention(q, k[:, :, :0], v[:, :, :0], lists().clamp(max=-1)).any()
    assert sparse_attention(q[:, :, :0], k, v, lists()[:, :0]).shape == (BATCH, HEADS, 0, 16)


def test_within_other_compilers():
    inputs = *operands(), lists()
    compiled = torch.compile(sparse_attention, fullgraph=True, backend="aot_eager", dynamic=True)
    for function in compiled, attnc.jit(sparse_attention):
        torch.testing.assert_close(function(*inputs), dense(*inputs))
    mapped = torch.vmap(sparse_attention, (None, None, None, 0))(*inputs[:3], inputs[3][None])
    torch.testing.assert_close(mapped[0], dense(*inputs))


@pytest.mark.parametrize("index", [-2, KEYS, 2**32 + 1])
def test_an_index_out_of_range(index):
    indices = lists()
    indices[1, 3, 4] = index
    with pytest.raises(ValueError, match=f"{index}"):
        sparse_attention(*operands(), indices)


def test_wrong_arguments():
    q, k, v = operands()
    with pytest.raises(ValueError, match=r"indices must be \[2, 7, list\] or \[2, 2, 7, list\]"):
        sparse_attention(q, k, v, lists(HEADS))
    with pytest.raises(TypeError, match="indices must be int32 or int64"):
        sparse_attention(q, k, v, lists().float())
    with pytest.raises(ValueError, match="do not fit"):
        sparse_attention(q, k, v[:, :, 1:], lists())
    with pytest.raises(ValueError, match="must have 4 dimensions"):
        sparse_attention(q[0], k[0], v[0], lists())
