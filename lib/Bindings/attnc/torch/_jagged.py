"""Jagged nested tensors as one long sequence, in which each query sees its own stretch of keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Mod = Callable[..., Any]


def _find_jagged(tensor: Tensor) -> int:
    """The values have every other size but the batch."""
    sizes = tensor.values().shape
    return next(axis for axis in range(1, tensor.dim()) if tensor.shape[axis] != sizes[axis - 1])


def jagged_dimension(query: Tensor, key: Tensor, value: Tensor) -> int:
    tensors = query, key, value
    if any(x.layout != torch.jagged for x in tensors):
        raise TypeError("if query, key or value is nested, all must be, with layout=torch.jagged")
    axes = [_find_jagged(x) for x in tensors]
    if any(axis != axes[0] for axis in axes) or any(x.dim() != query.dim() for x in tensors):
        raise ValueError("query, key and value must have one rank, and one jagged dimension")
    if query.shape[0] != key.shape[0]:
        raise ValueError(f"query and key have {query.shape[0]} and {key.shape[0]} sequences")
    # The jagged sizes of tensors that were nested apart are never equal.
    for other in (key,) if axes[0] == query.dim() - 2 else (query, key):
        is_shared = other.shape[axes[0]] == value.shape[axes[0]]
        if not (is_shared or all(map(torch.equal, _stretches(other), _stretches(value)))):
            raise ValueError("the sequences of value must have the offsets and lengths of key's")
    return axes[0]


def nest_like(like: Tensor, values: Tensor, axis: int) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(values, like.offsets(), like.lengths(), axis)


def _stretches(tensor: Tensor) -> tuple[Tensor, Tensor]:
    offsets, lengths = tensor.offsets(), tensor.lengths()
    return offsets[:-1], offsets.diff() if lengths is None else lengths


def pack_mods(
    query: Tensor, key: Tensor, score_mod: Mod | None, mask_mod: Mod | None
) -> tuple[Mod | None, Mod]:
    """The functions for the tensors' values. Those given see places within each sequence."""
    (starts, lengths), (key_starts, key_lengths) = _stretches(query), _stretches(key)
    rows = torch.arange(query.values().shape[-2], device=starts.device)
    ends, order = torch.where(lengths > 0, starts + lengths, 0).long().sort()
    sequence = order[torch.searchsorted(ends, rows, right=True).clamp(max=len(order) - 1)]
    place = rows - starts[sequence]
    # A row between two sequences sees no key.
    count = key_lengths[sequence] * ((place >= 0) & (place < lengths[sequence]))
    first = key_starts[sequence]
    table = torch.stack([sequence, place, first, first + count]).int()

    def within(h: Any, i: Any, j: Any) -> tuple[Any, ...]:
        return table[0, i].long(), h, table[1, i].long(), j - table[2, i]

    def packed_score_mod(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score_mod and score_mod(score, *within(h, i, j))

    def packed_mask_mod(b: Any, h: Any, i: Any, j: Any) -> Any:
        keep = (j >= table[2, i]) & (j < table[3, i])
        return keep if mask_mod is None else keep & mask_mod(*within(h, i, j))

    return None if score_mod is None else packed_score_mod, packed_mask_mod
