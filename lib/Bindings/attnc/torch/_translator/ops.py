"""Ops of our own, for what ATen would take apart: each stands for one op of the attn dialect.

A trace has them in place of PyTorch's functions, and they work in eager PyTorch too.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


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

_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
_DEFINITIONS: list[tuple[str, Callable[..., Tensor], Callable[..., Tensor]]] = [
    (
        "product(Tensor lhs, Tensor rhs, bool grouped=False, ScalarType? dtype=None) -> Tensor",
        _product,
        _fake_product,
    ),
    ("mask_scores(Tensor scores, Tensor mask) -> Tensor", _mask_scores, _fake_mask_scores),
    (
        "normalize(Tensor x, Tensor? weight, Tensor? bias, int[] axes, int groups, float epsilon,"
        " bool rms) -> Tensor",
        normalize_plainly,
        lambda x, *_: x.new_empty(x.shape),
    ),
]
for _schema, _run, _fake in _DEFINITIONS:
    _op = getattr(torch.ops.attnc, _LIBRARY.define(_schema)).default
    _LIBRARY.impl(_op, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _fake, lib=_LIBRARY)
    torch.library.register_vmap(_op, partial(_batched, _op), lib=_LIBRARY)
    FORMULAS[_op] = _run

#: attn.matmul, of operands that have two dimensions or more. `dtype` is the result's.
product = torch.ops.attnc.product.default
#: attn.mask, which selects by booleans and adds floats.
mask_scores = torch.ops.attnc.mask_scores.default
#: attn.group_norm.
normalize = torch.ops.attnc.normalize.default
