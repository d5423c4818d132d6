"""Products, softmaxes, norms and other ops that combine the elements along a dimension."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from attnc.torch._translator.function import (
    Body,
    Function,
    Size,
    Tensor,
    broadcast,
    element_of,
    extreme_of,
    list_of,
)
from attnc.torch._translator.pointwise import Operation
from attnc.torch._translator.scalars import (
    FLOAT8,
    MAX_SIZE,
    Emitter,
    Scalar,
    Untranslatable,
    held_as,
)
from attnc.torch._translator.views import permute, reshape, swap

Axes = int | Sequence[int] | None

#: The value that each fold starts from, given its dtype, and its step.
_FOLDS: dict[str, tuple[Callable[[torch.dtype], float], Callable[..., Scalar]]] = {
    "sum": (lambda _: 0, Operation.add),
    "prod": (lambda _: 1, Operation.mul),
    "amax": (partial(extreme_of, sign=-1), partial(Operation.extreme, pick=max)),
    "amin": (partial(extreme_of, sign=1), partial(Operation.extreme, pick=min)),
}
_FOLDS |= {"any": _FOLDS["amax"], "all": _FOLDS["amin"]}


def _axes(x: Tensor, dim: Axes) -> list[int]:
    axes = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(axis % x.rank for axis in axes) if x.rank else []


def _converted(f: Function, x: Tensor, out: Tensor) -> Tensor:
    if x.element == out.element and (x.dtype == out.dtype or x.dtype.is_floating_point):
        return replace(x, dtype=out.dtype)
    return f.compute(replace(out, shape=x.shape), [broadcast(x, x.shape)], lambda _, y: y)


def _fold(
    f: Function, out: Tensor, x: Tensor, dim: Axes = None, *_: Any, name: str, **__: Any
) -> Tensor:
    if name in ("any", "all") and (out.dtype != torch.bool or dim == []):
        raise Untranslatable("it gives no booleans, or reduces no dimension")
    axes, (start, step), dtype = _axes(x, dim), _FOLDS[name], held_as(out.dtype)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    if all(x.shape[axis] == 1 for axis in axes):
        return reshape(f, _converted(f, x, out), out.shape)
    model = Tensor("", tuple(x.shape[axis] for axis in kept), dtype, element_of(dtype))

    def body(e: Body, term: Scalar, total: Scalar) -> Scalar:
        return step(Operation(e, dtype), total, e.convert(term, out.dtype))

    total = f.reduce(model, [broadcast(x, x.shape)], kept, start(dtype), body)
    return reshape(f, _converted(f, total, out), out.shape)


def _accumulate(f: Function, out: Tensor, x: Tensor, dim: int, op: str, **_: Any) -> Tensor:
    if not x.rank or x.shape[dim] == 1:
        return _converted(f, x, out)
    dtype = held_as(out.dtype)
    model = Tensor("", x.shape, dtype, element_of(dtype))
    terms = _converted(f, _converted(f, x, out), model)
    totals = f.define(model, f"attn.{op} {terms.name} along {dim % x.rank} :")
    if x.dtype == torch.bool and not dtype.is_floating_point:
        totals = replace(totals, bounds=(0, MAX_SIZE))
    return _converted(f, totals, out)


def _softmax(f: Function, out: Tensor, x: Tensor, dim: int, *_: Any) -> Tensor:
    """A row of -inf gives zeros."""
    rows = swap(f, reshape(f, _converted(f, x, out), x.shape or (1,)), dim, -1)
    weights = f.define(rows, f"attn.softmax {rows.name} :")
    return reshape(f, swap(f, weights, dim, -1), out.shape)


def softmax_with_nan(f: Function, out: Tensor, x: Tensor, dim: int, *_: Any) -> Tensor:
    """A row of -inf gives NaN, for a function that looks for it."""
    x = reshape(f, _converted(f, x, out), x.shape or (1,))
    operands = f"ins({list_of([x])}) outs({list_of([f.empty(x)])})"
    return reshape(
        f, f.define(x, f"linalg.softmax dimension({dim % x.rank}) {operands} ->"), out.shape
    )


def _log_sum_exp(f: Function, out: Tensor, x: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    axes = _axes(x, dim)
    if not x.dtype.is_floating_point:
        x = _converted(f, x, out)
    x = permute(f, x, [axis for axis in range(x.rank) if axis not in axes] + axes)
    for _ in axes:
        x = f.define(replace(out, shape=x.shape[:-1]), f"attn.logsumexp {list_of([x])} ->")
    return reshape(f, x, out.shape)


def _multiply(
    f: Function, out: Tensor, lhs: Tensor, rhs: Tensor, grouped: bool = False, *_: Any
) -> Tensor:
    if not lhs.dtype.is_floating_point:
        raise Untranslatable("it multiplies matrices of integers")
    if lhs.dtype in FLOAT8:
        raise Untranslatable(f"it multiplies matrices of {lhs.dtype}")
    lhs, rhs = f.rounded(lhs), f.rounded(rhs)
    op = f"attn.matmul {lhs.name}, {rhs.name}{' grouped' * grouped}"
    return f.define(out, f"{op} : ({lhs.type}, {rhs.type}) ->")


def _mask(f: Function, out: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
    how = "where" if mask.dtype == torch.bool else "add"
    op = f"attn.mask {scores.name} {how} {mask.name} : {scores.type}, {mask.type}"
    return replace(scores, name=f.op(op))


def _dropout(f: Function, out: Tensor, x: Tensor, rate: Size, seed: Tensor) -> Tensor:
    number = f.op(f"tensor.extract {seed.name}[] : {seed.type}")
    if isinstance(rate, (int, float)):
        share = f.op(f"arith.constant {Emitter.literal(rate, 'f64')}")
    else:
        share = f.scalar(rate)
    op = f"attn.dropout {x.name} rate {share} seed {number} : {x.type}, f64"
    return replace(x, name=f.op(op))


def _normalize(
    f: Function,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    axes: list[int],
    groups: int,
    epsilon: float,
    rms: bool,
) -> Tensor:
    if not (isinstance(epsilon, float) and epsilon >= 0):
        raise Untranslatable("its epsilon is not a constant of 0 or more")
    parts = [f"attn.group_norm{' rms' * rms} {x.name} axes {axes} groups {groups}"]
    parts += [f"{name}({list_of([y])})" for name, y in (("weight", weight), ("bias", bias)) if y]
    return f.define(x, f"{' '.join(parts)} {{epsilon = {Emitter.literal(epsilon, 'f64')}}} :")


#: The names of matrix products.
PRODUCTS = {"mm", "bmm", "product"}

RULES: dict[str, Callable[..., Tensor]] = {
    **{name: partial(_fold, name=name) for name in _FOLDS},
    **dict.fromkeys(PRODUCTS, _multiply),
    **{op: partial(_accumulate, op=op) for op in ("cumsum", "cumprod")},
    "softmax": _softmax,
    "safe_softmax": _softmax,
    "logsumexp": _log_sum_exp,
    "mask_scores": _mask,
    "dropout": _dropout,
    "normalize": _normalize,
}
