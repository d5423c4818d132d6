"""Causal attention over a sequence that is sharded among torch.distributed ranks.

    torchrun --nproc-per-node=2 examples/distributed/ring.py --tokens=16384

Each rank keeps its own queries. Keys and values travel round a ring, and each shard's result is
merged into the total by its log-sum-exp, so no rank holds more than two shards of them.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import attnc

HEADS, WIDTH = 4, 64


def ring_attention(step: attnc.Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Takes and returns this rank's tokens. Every rank has equally many."""
    rank, ranks, tokens = dist.get_rank(), dist.get_world_size(), q.shape[2]
    out, lse = torch.zeros_like(q), q.new_full(q.shape[:-1], -torch.inf)
    shard, incoming = torch.stack([k, v]), q.new_empty((2, *k.shape))
    for turn in range(ranks):
        transfers = []
        if turn + 1 < ranks:
            send = dist.P2POp(dist.isend, shard, (rank + 1) % ranks)
            receive = dist.P2POp(dist.irecv, incoming, (rank - 1) % ranks)
            transfers = dist.batch_isend_irecv([send, receive])
        # A later rank's shard gives a negative offset, and the kernel skips all its tiles.
        owner = (rank - turn) % ranks
        out, lse = step(q, *shard, (rank - owner) * tokens, out, lse)
        for transfer in transfers:
            transfer.wait()
        shard, incoming = incoming, shard
    return out


def make_shard(rank: int, tokens: int) -> Tensor:
    """Q, K and V of one rank."""
    return torch.randn(3, 1, HEADS, tokens, WIDTH, generator=torch.Generator().manual_seed(rank))


def check(out: Tensor, rank: int, tokens: int) -> float:
    """Compares some rows with PyTorch's attention over the whole sequence, in float64."""
    q, k, v = torch.cat([make_shard(r, tokens) for r in range(rank + 1)], dim=3).double()
    rows = torch.linspace(0, tokens - 1, 64).long()
    places = rank * tokens + rows
    visible = places[:, None] >= torch.arange(k.shape[2])
    expected = torch.nn.functional.scaled_dot_product_attention(q[:, :, places], k, v, visible)
    torch.testing.assert_close(out[:, :, rows].double(), expected, atol=1e-5, rtol=0)
    return float((out[:, :, rows] - expected).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="in the whole sequence")
    parser.add_argument("--init-method", default="env://", help="as for init_process_group")
    options = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 0))
    if ranks < 1:
        parser.error("start it with torchrun, or set RANK and WORLD_SIZE")
    if options.tokens < 1 or options.tokens % ranks:
        parser.error(f"--tokens must be a positive multiple of the {ranks} ranks")
    tokens = options.tokens // ranks

    step = attnc.compile(Path(__file__).with_suffix(".mlir"), require_fusion=True)
    dist.init_process_group("gloo", options.init_method, rank=rank, world_size=ranks)
    out = ring_attention(step, *make_shard(rank, tokens))
    dist.destroy_process_group()
    print(f"rank {rank}: {tokens} tokens match, to {check(out, rank, tokens):.1e}")


if __name__ == "__main__":
    main()
