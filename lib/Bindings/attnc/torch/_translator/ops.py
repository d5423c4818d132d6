"""Ops of our own, for what ATen would take apart: each stands for one op of the attn dialect.

A trace has them in place of PyTorch's functions, and they work in eager PyTorch too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.torch._custom_ops import Rule, define_op


def _product(
    lhs: Tensor, rhs: Tensor, grouped: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    if grouped:
        rhs = rhs.repeat_interleave(lhs.shape[-3] // rhs.shape[-3], -3)
    return lhs.to(dtype or lhs.dtype) @ rhs.to(dtype or rhs.dtype)


def _fake_product(
    lhs: Tensor, rhs: Tensor, grouped: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    if lhs.shape[-1] != rhs.shape[-2] or (dtype is None and lhs.dtype != rhs.dtype):
        raise RuntimeError(
            f"cannot multiply {lhs.dtype} {list(lhs.shape)} by {rhs.dtype} {list(rhs.shape)}"
        )
    if grouped and lhs.shape[-3] % rhs.shape[-3] != 0:
        raise RuntimeError(f"{lhs.shape[-3]} heads cannot share {rhs.shape[-3]}")
    others = (*rhs.shape[:-3], 1) if grouped else rhs.shape[:-2]
    batch = torch.broadcast_shapes(lhs.shape[:-2], others)
    return lhs.new_empty((*batch, lhs.shape[-2], rhs.shape[-1]), dtype=dtype)


def _mask_scores(scores: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return scores.masked_fill(~mask, -math.inf)
    return (scores + mask.to(scores.dtype)).masked_fill(mask == -math.inf, -math.inf)


def _fake_mask_scores(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.new_empty(mask.expand(scores.shape).shape)


def _look_up(table: Tensor, indices: list[Tensor]) -> Tensor:
    return table[tuple(indices)]


def _fake_like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def normalize_plainly(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    axes: list[int],
    groups: int,
    epsilon: float,
    rms: bool,
) -> Tensor:
    within = [axis + 1 for axis in axes]
    y = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(axes[0], (groups, -1))
    y = y if rms else y - y.mean(within, keepdim=True)
    y = (y * (y.square().mean(within, keepdim=True) + epsilon).rsqrt()).reshape(x.shape)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)


def draw_seed(device: torch.device) -> Tensor:
    """From PyTorch's generator, which `manual_seed` sets and a checkpoint winds back."""
    return torch.randint(2**62, (), device=device)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Right, as if it were unsigned."""
    return (x >> bits) & ((1 << (8 * x.itemsize - bits)) - 1)


def _times(x: Tensor, factor: int) -> Tensor:
    top = 1 << (8 * x.itemsize - 1)
    return x * ((factor ^ top) - top)


def _split_mix(state: Tensor, position: Tensor) -> Tensor:
    x = state + _times(position + 1, 0x9E3779B97F4A7C15)
    x = _times(x ^ _shifted(x, 30), 0xBF58476D1CE4E5B9)
    x = _times(x ^ _shifted(x, 27), 0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


def _dropout(x: Tensor, rate: float, seed: Tensor) -> Tensor:
    *outer, count = x.shape or (1,)
    rows = torch.arange(math.prod(outer), device=x.device)[:, None]
    keys = _split_mix(_split_mix(seed, torch.zeros_like(seed)), rows)
    bits = keys.int() + _times(torch.arange(count, dtype=torch.int32, device=x.device), 0x9E3779B9)
    bits = _times(bits ^ _shifted(bits, 16), 0x21F0AAAD) ^ (keys >> 32).int()
    drawn = _shifted(_times(bits ^ _shifted(bits, 15), 0x735A2D97), 8).view(x.shape)
    least = (torch.as_tensor(rate, dtype=torch.float32) * 2**24).int()
    return torch.where(drawn >= least, x / max(1 - rate, 2**-24), 0)


def _batched(op: Any, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
    """Under vmap, each op broadcasts over one more dimension."""
    pairs = list(zip(arguments, axes, strict=True))
    rank = max(x.dim() - (axis is not None) for x, axis in pairs if isinstance(x, Tensor))

    def lift(x: Any, axis: Any) -> Any:
        if not isinstance(x, Tensor):
            return [place + 1 for place in x] if isinstance(x, list) else x
        x = x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        return x[(slice(None), *[None] * (rank + 1 - x.dim()))]

    return op(*[lift(*pair) for pair in pairs]), 0


#: What each op computes, in PyTorch's own terms.
FORMULAS: dict[Any, Callable[..., Tensor]] = {}


def define_traced_op(schema: str, formula: Rule, fake: Rule, mapped: Rule | None = None) -> Any:
    op = define_op(schema, formula, formula, fake, mapped or (lambda *xs: _batched(op, *xs)))
    FORMULAS[op] = formula
    return op


#: attn.matmul, of operands that have two dimensions or more. `dtype` is the result's.
product = define_traced_op(
    "product(Tensor lhs, Tensor rhs, bool grouped=False, ScalarType? dtype=None) -> Tensor",
    _product,
    _fake_product,
)
#: attn.mask, which selects by booleans and adds floats.
mask_scores = define_traced_op(
    "mask_scores(Tensor scores, Tensor mask) -> Tensor", _mask_scores, _fake_mask_scores
)
#: Indexing by tensors. In a kernel, a negative index is out of range.
look_up = define_traced_op("look_up(Tensor table, Tensor[] indices) -> Tensor", _look_up, _look_up)
#: attn.group_norm.
normalize = define_traced_op(
    "normalize(Tensor x, Tensor? weight, Tensor? bias, int[] axes, int groups, float epsilon,"
    " bool rms) -> Tensor",
    normalize_plainly,
    _fake_like,
)
#: attn.dropout, whose seed is a tensor of rank 0.
dropout = define_traced_op(
    "dropout(Tensor x, Scalar rate, Tensor seed) -> Tensor",
    _dropout,
    _fake_like,
    lambda info, axes, *arguments: (torch.vmap(_dropout, axes)(*arguments), 0),
)
