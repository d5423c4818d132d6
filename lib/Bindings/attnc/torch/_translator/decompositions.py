"""How a trace spells the ATen ops that have no translation of their own.

Most are PyTorch's decompositions to core ATen. Those here take core ops further, or replace one
that would depend on strides.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.torch._translator.graph import RULES, name_of
from attnc.torch._translator.ops import normalize, product
from attnc.torch._translator.pointwise import OPERATIONS
from attnc.torch._translator.special import SPECIAL

aten = torch.ops.aten
Axes = Sequence[int] | None

_OWN: dict[Any, Callable[..., Any]] = {}


def _spells(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        _OWN.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _range(x: Tensor, count: Any) -> Tensor:
    return torch.arange(count, device=x.device)


def _count(x: Tensor, dim: Axes) -> Any:
    return math.prod(x.shape[axis] for axis in dim or range(x.dim())) if x.dim() else 1


@_spells(aten.full_like.default, aten.fill.Scalar)
def _full_like(x: Tensor, value: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype, device=device or x.device)


@_spells(aten.empty_like.default)
def _empty_like(x: Tensor, **options: Any) -> Any:
    return _full_like(x, 0, **options)


@_spells(aten.empty.memory_format)
def _empty(size: Sequence[int], dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return torch.full(size, 0, dtype=dtype or torch.get_default_dtype(), device=device)


@_spells(aten.copy.default, aten.fill.Tensor)
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(x.device, x.dtype).expand(x.shape).clone(memory_format=torch.contiguous_format)


@_spells(aten.cat.default)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    full = [x for x in tensors if x.numel() != 0]
    if len(full) in (0, len(tensors)):
        return NotImplemented
    return torch.cat(full, dim).to(
        functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    )


@_spells(aten.split_with_sizes.default)
def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    if sum(sizes) != x.shape[dim]:
        return NotImplemented
    return [aten.slice(x, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


@_spells(aten.repeat.default)
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x[(None,) * (len(repeats) - x.dim())]
    for axis, count in enumerate(repeats):
        if count != 1:
            shape = (*x.shape[:axis], count, *x.shape[axis:])
            x = x.unsqueeze(axis).expand(shape).flatten(axis, axis + 1)
    return x.clone()


@_spells(aten.roll.default)
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not dims:
        return x.flatten().roll(shifts, 0).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, (_range(x, x.shape[dim]) - shift) % x.shape[dim])
    return x


@_spells(aten.unfold.default)
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Any:
    if not x.dim() or size > x.shape[dim]:
        return NotImplemented
    dim %= x.dim()
    places = _range(x, (x.shape[dim] - size) // step + 1)[:, None] * step + _range(x, size)
    return aten.index(x, [*[None] * dim, places]).movedim(dim + 1, -1)


def _diagonal_of(x: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    top, left = max(-offset, 0), max(offset, 0)
    places = _range(x, max(min(x.shape[-2] - top, x.shape[-1] - left), 0))
    return places + top, places + left


@_spells(aten.diagonal.default)
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    x = x.movedim((dim1, dim2), (-2, -1))
    return aten.index(x, [*[None] * (x.dim() - 2), *_diagonal_of(x, offset)])


@_spells(aten.diagonal_scatter.default)
def _diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    x = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = _range(x, x.shape[-2]), _range(x, x.shape[-1])
    places = (rows - max(-offset, 0)).clamp(0, source.shape[-1] - 1)
    x = torch.where(
        columns - rows[:, None] == offset, source.index_select(-1, places)[..., None], x
    )
    return x.movedim((-2, -1), (dim1, dim2))


@_spells(aten.index_put.default)
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False
) -> Any:
    """`x[mask] = number` needs no list of places."""
    *before, mask = indices
    is_mask = mask is not None and mask.dtype == torch.bool and all(y is None for y in before)
    if mask is None or not is_mask or value.dim() or accumulate:
        return NotImplemented
    return torch.where(mask[(..., *[None] * (x.dim() - len(before) - mask.dim()))], value, x)


@_spells(aten.addmm.default, aten.baddbmm.default)
def _add_product(x: Tensor, lhs: Tensor, rhs: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    result = product(lhs, rhs) if alpha == 1 else product(lhs, rhs) * alpha
    return result if beta == 0 else result + (x if beta == 1 else x * beta)


@_spells(aten.mean.dim, aten.mean.default)
def _mean(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Any:
    total = x.sum(dim, keepdim, dtype=torch.promote_types(dtype or x.dtype, torch.float32))
    return (total / _count(x, dim)).to(dtype or x.dtype)


@_spells(aten.var.correction)
def _variance(x: Tensor, dim: Axes = None, correction: Any = None, keepdim: bool = False) -> Any:
    if x.is_complex():
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = (wide - wide.mean(dim, keepdim=True)).square().sum(dim, keepdim)
    count = _count(x, dim) - (1 if correction is None else correction)
    return (squares / torch.sym_max(count, 0)).to(x.dtype)


@_spells(aten.var_mean.correction)
def _variance_and_mean(x: Tensor, dim: Axes = None, keepdim: bool = False, **options: Any) -> Any:
    return x.var(dim, keepdim=keepdim, **options), x.mean(dim, keepdim)


@_spells(aten.linalg_vector_norm.default)
def _norm(
    x: Tensor,
    ord: Any = 2,
    dim: Axes = None,
    keepdim: bool = False,
    dtype: Any = None,
    guard: Callable[[Tensor], Tensor] = lambda total: total,
) -> Any:
    if x.is_complex():
        return NotImplemented
    wide, order = x.to(torch.promote_types(dtype or x.dtype, torch.float32)), float(ord)
    if math.isinf(order):
        norm = (torch.amax if order > 0 else torch.amin)(wide.abs(), dim or [], keepdim)
    elif order in (0, 1):
        norm = (wide.abs() if order else wide != 0).sum(dim, keepdim)
    else:
        total = (wide if order == 2 else wide.abs()).pow(order).sum(dim, keepdim)
        norm = guard(total).pow(1 / order)
    return norm.to(dtype or x.dtype)


def _place_of(
    fold: Callable[..., Tensor], x: Tensor, dim: Any = None, keepdim: bool = False
) -> Any:
    """The first place of a maximum or minimum."""
    if dim is None or not x.dim():
        return _place_of(fold, x.flatten(), 0).view([1] * x.dim() * keepdim)
    places = _range(x, x.shape[dim]).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
    is_there = (x == fold(x, dim, True)) | x.isnan()
    return torch.where(is_there, places, x.shape[dim]).amin(dim, keepdim)


def _with_place(fold: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return fold(x, dim, keepdim), _place_of(fold, x, dim, keepdim)


for _fold, _extreme, _place in (
    (torch.amax, aten.max, aten.argmax),
    (torch.amin, aten.min, aten.argmin),
):
    _OWN[_extreme.default] = _fold
    _OWN[_extreme.dim] = functools.partial(_with_place, _fold)
    _OWN[_place.default] = functools.partial(_place_of, _fold)


@_spells(aten._log_softmax.default)
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide - wide.logsumexp(dim, keepdim=True)).to(wide.dtype if half_to_float else x.dtype)


@_spells(aten.native_layer_norm.default)
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    axes = list(range(x.dim() - len(shape), x.dim()))
    if x.shape[axes[0] :] != tuple(shape):
        return NotImplemented
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return normalize(x, weight, bias, axes, 1, eps, False), mean, (variance + eps).rsqrt()


@_spells(aten.native_group_norm.default)
def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    batch, _, _, groups, eps = sizes
    weight, bias = [y if y is None else y.view(-1, *[1] * (x.dim() - 2)) for y in (weight, bias)]
    variance, mean = torch.var_mean(x.reshape(batch, groups, -1), -1, correction=0)
    result = normalize(x, weight, bias, list(range(1, x.dim())), groups, eps, False)
    return result, mean, (variance + eps).rsqrt()


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    def is_kept(op: Any) -> bool:
        # Random numbers then are those of eager PyTorch.
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        return is_random or name_of(op) in RULES or name_of(op) in OPERATIONS

    table = torch.export.default_decompositions()
    return {op: rule for op, rule in table.items() if not is_kept(op)} | SPECIAL | _OWN


@functools.cache
def differentiable_decompositions() -> dict[Any, Callable[..., Any]]:
    """For a trace that the compiler differentiates. At 0, relu stops a root's infinite slope."""
    return decompositions() | {
        aten.linalg_vector_norm.default: functools.partial(_norm, guard=torch.relu),
        aten.std.correction: lambda *args, **kwargs: (
            aten.var.correction(*args, **kwargs).relu().sqrt()
        ),
    }


#: These only fill, move, choose or add elements.
_STRUCTURAL = """and or xor ones ones_like new_ones zeros zeros_like new_zeros full_like new_full
    fill zero eye copy cat stack split split_with_sizes unsafe_split unbind repeat roll masked_fill
    tril triu rsub clamp_min clamp_max isneginf isposinf addmm baddbmm mean alias_copy expand_copy
    squeeze_copy unsqueeze_copy t_copy transpose_copy split_with_sizes_copy"""


@functools.cache
def structural_decompositions() -> dict[Any, Callable[..., Any]]:
    """For a trace that PyTorch differentiates. Its own derivatives are finite where those of a
    decomposition may not be, as that of softplus at 100.
    """
    names = _STRUCTURAL.split()
    return {op: rule for op, rule in decompositions().items() if name_of(op) in names}
