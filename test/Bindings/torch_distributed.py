# REQUIRES: torch
# RUN: %pytest %s
"""Context parallelism and DDP, on gloo processes that the test forks."""

import datetime
import functools
import math
import os

import pytest
import torch
import torch.distributed as dist

import attnc
from attnc.torch import distributed
from attnc.torch.distributed import context_parallel_attention, shard, unshard

pytest_plugins = ["fusion"]
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def start(rank, ranks, store, checks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{store}", patience, ranks, rank)
    for check in checks:
        torch.manual_seed(0)
        check()
    dist.destroy_process_group()


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def compare(queries, keys, is_causal):
    """Grouped heads, a learned bias, and a window that hides every key from some queries."""
    q, k, v = learned(2, 4, queries, 16), learned(2, 2, keys, 16), learned(2, 2, keys, 8)
    slopes, cotangent = learned(4), torch.randn(2, 4, queries, 8)
    out = context_parallel_attention(
        *map(shard, (q, k, v)),
        is_causal=is_causal,
        score_mod=lambda s, b, h, i, j: s + slopes[h] * (j - i) / 64,
        mask_mod=lambda b, h, i, j: i - j < 40,
        enable_gqa=True,
    )
    out = unshard(out)
    ours = torch.autograd.grad(out, [q, k, v, slopes], cotangent)
    for gradient in ours:
        dist.all_reduce(gradient)

    age = torch.arange(queries)[:, None] - torch.arange(keys)
    hidden = (age >= 40) | (is_causal & (age < 0))
    bias = (-slopes[:, None, None] * age / 64).masked_fill(hidden, -math.inf)
    wide = [x.double() for x in (q, k, v, bias)]
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, enable_gqa=True).float()
    assert_close(
        [out, *ours], [expected, *torch.autograd.grad(expected, [q, k, v, slopes], cotangent)]
    )


def lengths():
    for queries, keys in (131, 131), (100, 23), (2, 2):
        compare(queries, keys, is_causal=True)
    compare(50, 77, is_causal=False)


def dropout():
    """With V = I the result is the dropped weights, so they tell what dV must be."""
    q, v = torch.randn(1, 2, 16, 16), torch.eye(16).repeat(1, 2, 1, 1).requires_grad_()
    weights = unshard(context_parallel_attention(*map(shard, (q, q, v)), dropout_p=0.25))
    assert 0.15 < (weights == 0).float().mean() < 0.35
    assert_close(weights, (q @ q.mT / 4).softmax(-1) * (weights != 0) / 0.75)
    (gradient,) = torch.autograd.grad(weights, v, q)
    dist.all_reduce(gradient)
    assert_close(gradient, weights.mT @ q)


def wrong_shards():
    x = torch.randn(1, 1, 4 + 3 * dist.get_rank(), 16)
    with pytest.raises(ValueError, match=r"the ranks hold \[4, 7, 10\] tokens"):
        context_parallel_attention(x, x, x)
    with pytest.raises(ValueError, match="in a size besides their length"):
        unshard(x, -1)


class Layer(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return (y @ y.mT).softmax(-1) @ y


def data_parallel():
    layer, x = Layer(16, 16), torch.randn(dist.get_world_size(), 2, 9, 16)
    expected = torch.autograd.grad(layer(x).square().mean(), [*layer.parameters()])
    model = torch.nn.parallel.DistributedDataParallel(attnc.jit(layer, require_fusion=True))
    model(x[dist.get_rank()]).square().mean().backward()
    assert_close([p.grad for p in layer.parameters()], [*expected])


def test_on_ranks(tmp_path):
    """One rank goes first, so that the others find their kernels in the cache."""
    checks = [lengths, dropout, data_parallel]
    for ranks, more in (1, []), (3, [wrong_shards]):
        arguments = ranks, tmp_path / f"store{ranks}", checks + more
        torch.multiprocessing.start_processes(start, arguments, ranks, start_method="fork")


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_every_turn_is_balanced(ranks):
    def work(rank, turn):
        ring = distributed._Ring(None, rank, ranks, 48 * 64, 48 * 64, is_causal=True)
        pairs = ring.pairs((rank - turn) % ranks)
        return sum((i.end - i.first) * (j.end - j.first) for i, j, _ in pairs)

    assert all(len({work(rank, turn) for rank in range(ranks)}) == 1 for turn in range(ranks))
