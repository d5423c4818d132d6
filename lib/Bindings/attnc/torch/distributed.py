"""Context parallelism: attention over a sequence that is sharded among torch.distributed ranks.

The sequence is cut into two chunks for each rank, and rank r holds the r-th from either end. Under
a causal mask every rank then has equal work. Keys and values travel round a ring.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from attnc.torch._autograd import first_order
from attnc.torch._block_mask import MaskMod
from attnc.torch._blocks import Blocks
from attnc.torch._flex import ScoreMod
from attnc.torch._operands import prepare

__all__ = ["context_parallel_attention", "shard", "unshard"]


class _Chunk(NamedTuple):
    #: Its number, and the position of its first token, in the whole sequence.
    number: int
    first: int
    #: Its place in its rank's shard.
    rows: slice

    @property
    def end(self) -> int:
        return int(self.first + self.rows.stop - self.rows.start)


def _chunks(length: int, rank: int, ranks: int) -> list[_Chunk]:
    chunks, held = [], 0
    for number in rank, 2 * ranks - 1 - rank:
        first, end = (length * n // (2 * ranks) for n in (number, number + 1))
        chunks.append(_Chunk(number, first, slice(held, held + end - first)))
        held += end - first
    return chunks


def _held(length: int, rank: int, ranks: int) -> int:
    return int(_chunks(length, rank, ranks)[-1].rows.stop)


def _whole_lengths(tensors: Sequence[Tensor], dim: int, group: Any) -> list[int]:
    """Every rank raises if the tensors are not shards of the same ones."""
    ranks = dist.get_world_size(group)
    facts = [[x.shape[dim], x.itemsize, *x.movedim(dim, 0).shape[1:]] for x in tensors]
    own = torch.tensor(facts, device=tensors[0].device)
    everyone = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(everyone, own, group)
    lengths = []
    for rows in torch.stack(everyone, 1).tolist():
        held = [row[0] for row in rows]
        if any(row[1:] != rows[0][1:] for row in rows):
            raise ValueError("the ranks' shards differ in dtype, or in a size besides their length")
        if held != (expected := [_held(sum(held), rank, ranks) for rank in range(ranks)]):
            raise ValueError(f"the ranks hold {held} tokens, but shard() would give {expected}")
        lengths.append(sum(held))
    return lengths


def shard(tensor: Tensor, dim: int = -2, group: Any = None) -> Tensor:
    """This rank's part of a whole sequence, which lies along `dim` and may have any length."""
    chunks = _chunks(tensor.shape[dim], dist.get_rank(group), dist.get_world_size(group))
    return torch.cat([tensor.narrow(dim, x.first, x.end - x.first) for x in chunks], dim)


def unshard(tensor: Tensor, dim: int = -2, group: Any = None) -> Tensor:
    """The whole sequence, on every rank. A gradient flows back to this rank's own tokens."""
    own, ranks = dist.get_rank(group), dist.get_world_size(group)
    (length,), rows = _whole_lengths([tensor], dim, group), tensor.movedim(dim, 0)
    padded = rows.new_zeros(max(_held(length, r, ranks) for r in range(ranks)), *rows.shape[1:])
    padded[: len(rows)] = rows.detach()
    shards = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(shards, padded, group)
    shards[own] = rows
    parts = {x.number: shards[r][x.rows] for r in range(ranks) for x in _chunks(length, r, ranks)}
    return torch.cat([parts[number].movedim(0, dim) for number in sorted(parts)], dim)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def context_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
    group: Any = None,
) -> Tensor:
    """This rank's shard of the attention over all ranks' tokens. Every rank must call it.

    Args:
        query: A `shard` of [batch, heads, tokens, width], as are `key` and `value`.
        score_mod: As for flex_attention, like `mask_mod`. Both see positions in the whole sequence.
            A tensor that they capture gets the gradient of this rank's queries.
        group: A process group, by default that of all ranks.
    """
    if not query.dim() == key.dim() == value.dim() == 4:
        raise ValueError("query, key and value must be [batch, heads, tokens, width]")
    query, key, value = prepare(query, key, value, enable_gqa)
    queries, keys, values = _whole_lengths([query, key, value], -2, group)
    if keys != values:
        raise ValueError(f"there are {keys} keys, but {values} values")
    blocks, inputs = Blocks.of(query, value, is_causal, score_mod, mask_mod, dropout_p, scale)
    ring = _Ring(group, dist.get_rank(group), dist.get_world_size(group), queries, keys, is_causal)
    return _Attention.apply(ring, blocks, query, key, value, *inputs)


class _Transfer:
    """Sends tensors to the next rank, and receives `length` tokens like them from the last."""

    def __init__(self, ring: "_Ring", tensors: Sequence[Tensor], length: int) -> None:
        self._sent = [x.contiguous() for x in tensors]
        self._received = [x.new_empty(*x.shape[:2], length, x.shape[3]) for x in tensors]
        ways = (dist.isend, self._sent, 1), (dist.irecv, self._received, -1)
        operations = [
            dist.P2POp(way, x, group=ring.group, group_peer=(ring.rank + step) % ring.ranks)
            for way, buffers, step in ways
            for x in buffers
            if x.numel()
        ]
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        return self._received


@dataclass
class _Ring:
    group: Any
    rank: int
    ranks: int
    #: The lengths of the whole sequences.
    queries: int
    keys: int
    is_causal: bool

    def pass_on(self, tensors: Sequence[Tensor], owner: int) -> _Transfer:
        """What comes in exchange belongs to the rank before `owner`."""
        return _Transfer(self, tensors, _held(self.keys, (owner - 1) % self.ranks, self.ranks))

    def circulate(self, key: Tensor, value: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each rank's keys and values. The next are on their way while the caller works."""
        for turn in range(self.ranks):
            owner = (self.rank - turn) % self.ranks
            transfer = self.pass_on([key, value], owner) if turn + 1 < self.ranks else None
            yield owner, key, value
            if transfer:
                key, value = transfer.wait()

    def pairs(self, owner: int) -> Iterator[tuple[_Chunk, _Chunk, tuple[int, int, int]]]:
        """Our queries and the owner's keys, and their place as `Blocks` takes it."""
        for i in _chunks(self.queries, self.rank, self.ranks):
            for j in _chunks(self.keys, owner, self.ranks):
                if i.first < i.end and j.first < (min(j.end, i.end) if self.is_causal else j.end):
                    yield i, j, (i.first, j.first, 2 * self.ranks * i.number + j.number)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """It keeps only this rank's tokens, so the backward pass goes round the ring again."""

    @staticmethod
    def forward(context: Any, ring: _Ring, blocks: Blocks, *inputs: Any) -> Tensor:
        query, key, value, *rest = inputs
        out = blocks.zeros(*query.shape[:-1], value.shape[-1])
        lse = blocks.zeros(*query.shape[:-1]).fill_(-torch.inf)
        for owner, k, v in ring.circulate(key, value):
            for i, j, place in ring.pairs(owner):
                operands = query[:, :, i.rows], k[:, :, j.rows], v[:, :, j.rows]
                blocks.merge_into(out[:, :, i.rows], lse[:, :, i.rows], operands, rest, place)
        out = out.to(query.dtype)
        context.ring, context.blocks = ring, blocks
        context.integers = {n: x for n, x in enumerate(inputs) if not isinstance(x, Tensor)}
        context.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs), out, lse)
        return out

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Any, ...]:
        *inputs, out, lse = (context.integers.get(*x) for x in enumerate(context.saved_tensors))
        # All ranks pass on the same tensors, whichever gradients each of them needs.
        needs = context.needs_input_grad[2:]
        wrt = [n for n, is_needed in enumerate(needs) if is_needed or n < 3]

        def run(*_: Any) -> list[Tensor]:
            return _backward(context.ring, context.blocks, inputs, wrt, out, lse, cotangent)

        found = dict(zip(wrt, first_order(run, [*inputs, cotangent]), strict=True))
        return None, None, *map(found.get, range(len(inputs)))


def _backward(
    ring: _Ring,
    blocks: Blocks,
    inputs: list[Any],
    wrt: list[int],
    out: Tensor,
    lse: Tensor,
    cotangent: Tensor,
) -> list[Tensor]:
    """The gradients of keys and values follow them, one turn behind, until they are home."""
    query, key, value, *rest = inputs
    rows = blocks.describe_rows(out, lse, cotangent)
    d_query, *d_rest = (blocks.zeros(*inputs[n].shape) for n in (0, *wrt[3:]))
    transfer = None
    for owner, k, v in ring.circulate(key, value):
        d_key, d_value = blocks.zeros(*k.shape), blocks.zeros(*v.shape)
        for i, j, place in ring.pairs(owner):
            operands = query[:, :, i.rows], k[:, :, j.rows], v[:, :, j.rows]
            terms = blocks.gradients(operands, rest, place, [x[:, :, i.rows] for x in rows], wrt)
            totals = d_query[:, :, i.rows], d_key[:, :, j.rows], d_value[:, :, j.rows], *d_rest
            for total, term in zip(totals, terms, strict=True):
                total += term
        if transfer:
            for total, earlier in zip((d_key, d_value), transfer.wait(), strict=True):
                total += earlier
        transfer = ring.pass_on([d_key, d_value], owner) if ring.ranks > 1 else None
    totals = d_query, *(transfer.wait() if transfer else (d_key, d_value)), *d_rest
    return [total.to(inputs[n]) for n, total in zip(wrt, totals, strict=True)]
