"""Indexing and searching with integers whose values are not known."""

from typing import Any

import torch
from torch import Tensor


class Table:
    """A tensor, and the indices of rank 0 that it has been given so far.

    Looking up `x[i][j]` in one step never makes the row `x[i]`, whose length may then change.
    """

    def __init__(self, tensor: Tensor, indices: dict[int, Tensor], whole: set[int]) -> None:
        self._tensor, self._indices = tensor, indices
        #: Gets the dimensions that were read whole.
        self._whole = whole
        self._open = [axis for axis in range(tensor.dim()) if axis not in indices]

    def read(self) -> Tensor:
        self._whole.update(self._open)
        if not self._indices:
            return self._tensor
        indices = [self._indices.get(axis) for axis in range(max(self._indices) + 1)]
        return torch.ops.aten.index(self._tensor, indices)

    def __getitem__(self, key: Any) -> "Table | Tensor":
        indices = list(key) if isinstance(key, tuple) else [key]
        spare = len(self._open) - sum(x is not None and x is not ... for x in indices)
        if spare < 0:
            raise IndexError(f"too many indices for a tensor of rank {len(self._open)}")
        given, rest, axes = dict(self._indices), [], iter(self._open)
        for index in indices:
            for part in [slice(None)] * spare if index is ... else [index]:
                axis = -1 if part is None else next(axes)
                if _is_scalar(part):
                    given[axis] = part if isinstance(part, Tensor) else torch.full((), part)
                else:
                    rest.append(part)
        table = Table(self._tensor, given, self._whole)
        if all(isinstance(x, slice) and x == slice(None) for x in rest):
            return table
        return table.read()[tuple(rest)]


def _is_scalar(index: Any) -> bool:
    if isinstance(index, Tensor):
        found, is_integer = str(index.dtype), index.dtype in (torch.int32, torch.int64)
    else:
        found, is_integer = type(index).__name__, type(index) in (int, torch.SymInt)
    if not (is_integer or index is None or isinstance(index, (slice, list))):
        raise TypeError(f"an index in a score_mod or mask_mod must be an integer, not {found}")
    return is_integer and not (isinstance(index, Tensor) and index.dim())


def read(value: Any) -> Any:
    return value.read() if isinstance(value, Table) else value


def as_table(value: Any) -> Any:
    return Table(value, {}, set()) if isinstance(value, Tensor) else value


def lookup(table: Any, key: Any) -> Any:
    """`table[key]`, without asking an index of rank 0 for its value."""
    return read(as_table(table)[key])


def count_before(
    sequence: Any, sorter: Any, length: int, rounds: int, value: Any, right: bool
) -> Tensor:
    """torch.searchsorted, as a binary search that finds one bit of the answer in each round."""
    value, count = read(value), torch.zeros((), dtype=torch.int64)
    for bit in reversed(range(rounds)):
        more = count + (1 << bit)
        last = more.clamp(max=length) - 1
        element = lookup(sequence, last if sorter is None else lookup(sorter, last))
        is_after = element > value if right else element >= value
        count = torch.where((more <= length) & ~is_after, more, count)
    return count
