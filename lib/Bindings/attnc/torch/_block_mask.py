"""A BlockMask as a mask_mod that means what PyTorch's kernels make of it."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnc.torch._operands import with_rank

MaskMod = Callable[[Any, Any, Any, Any], Any]

_PARTIAL, _FULL = 1, 2
#: PyTorch takes blocks of this size for no blocks at all, whatever the lengths.
_UNBOUNDED = 1 << 30

#: The lists and shapes of the latest tables. A model passes one BlockMask to all its layers.
_recent: deque[tuple[list[Tensor], list[int], Tensor]] = deque(maxlen=4)


def to_mask_mod(block_mask: Any, query: Tensor, key: Tensor) -> MaskMod:
    """A block that is not listed is hidden, and mask_mod has no say in one that is full."""
    size = block_mask.BLOCK_SIZE
    height, width = (size, size) if isinstance(size, int) else size
    if height == width == _UNBOUNDED:
        return block_mask.mask_mod  # type: ignore[no-any-return]
    (batch, heads), (queries, keys) = query.shape[:2], block_mask.seq_lengths
    batch = key.shape[0] if batch == 1 else batch
    # For nested tensors, the lengths are those of the longest sequences.
    if not query.is_nested and (queries != query.shape[2] or keys != key.shape[2]):
        raise ValueError(
            f"block_mask is for lengths {queries} and {keys}, "
            f"not {query.shape[2]} and {key.shape[2]}"
        )
    shape = [batch, heads, (queries + height - 1) // height, (keys + width - 1) // width]
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    has_full_blocks = block_mask.full_kv_num_blocks is not None
    if has_full_blocks:
        lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    table = _OP(lists, shape)
    # A mask that does not read the head is tested once for all heads.
    has_heads = table.shape[1] != 1
    table, inner = table.expand(batch, -1, -1, -1), block_mask.mask_mod

    def mask_mod(b: Any, h: Any, i: Any, j: Any) -> Any:
        kind = table[b, h if has_heads else 0, i // height, j // width]
        keep = inner(b, h, i, j)
        return (kind != 0) & ((kind == _FULL) | keep if has_full_blocks else keep)

    return mask_mod


def _empty_table(lists: list[Tensor], shape: list[int]) -> Tensor:
    sizes = with_rank(lists[0], 3).shape
    leading = [1 if sizes[axis] == 1 else shape[axis] for axis in (0, 1)]
    return lists[0].new_zeros(*leading, *shape[2:], dtype=torch.int8)


def _count(name: str, counts: Tensor, indices: Tensor, shape: torch.Size) -> Tensor:
    """How often each block is listed."""
    *leading, columns = shape
    counts, indices = with_rank(counts, 3), with_rank(indices, 4)
    if counts.shape != indices.shape[:-1] or any(
        size < wanted for size, wanted in zip(counts.shape, leading, strict=True)
    ):
        raise ValueError(
            f"block_mask has {name}_num_blocks of {list(counts.shape)} and {name}_indices of "
            f"{list(indices.shape)}, but the call has {leading} batches, heads and rows of blocks"
        )
    used = tuple(slice(size) for size in leading)
    counts, indices = counts[used], indices[used]
    _check_range(f"{name}_num_blocks", counts, indices.shape[-1] + 1)
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    _check_range(f"{name}_indices", indices[is_listed], columns)
    places = torch.where(is_listed, indices, columns).long()
    total = places.new_zeros(*leading, columns + 1)
    return total.scatter_add_(-1, places, torch.ones_like(places))[..., :columns]


def _check_range(name: str, values: Tensor, end: int) -> None:
    wrong = values[(values < 0) | (values >= end)]
    if len(wrong):
        raise ValueError(f"block_mask's {name} has {wrong[0]}, which is outside 0 to {end - 1}")


def _tabulate(lists: list[Tensor], shape: list[int]) -> Tensor:
    """0, _PARTIAL or _FULL for each block."""
    table = _empty_table(lists, shape)
    partial = _count("kv", lists[0], lists[1], table.shape)
    full = _count("full_kv", lists[2], lists[3], table.shape) if lists[2:] else 0
    if len(repeated := (partial + full > 1).nonzero()):
        raise ValueError(f"block_mask lists the block at {repeated[0].tolist()} more than once")
    return table.copy_(_PARTIAL * partial + _FULL * full)


def _recall(lists: list[Tensor], shape: list[int]) -> Tensor:
    for known, known_shape, table in list(_recent):
        is_alike = (known_shape, len(known), table.device) == (shape, len(lists), lists[0].device)
        if is_alike and all(map(torch.equal, known, lists)):
            return table.clone()
    table = _tabulate(lists, shape)
    _recent.appendleft(([x.clone() for x in lists], shape, table))
    return table.clone()


_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
_LIBRARY.define("block_table(Tensor[] lists, SymInt[] shape) -> Tensor")
_OP = torch.ops.attnc.block_table.default
_LIBRARY.impl(_OP, _recall, "CompositeExplicitAutograd")
torch.library.register_fake(_OP, _empty_table)
