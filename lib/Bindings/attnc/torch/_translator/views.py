"""Ops that show a tensor's elements in another arrangement.

Each rule takes the function, a model of its result, and the arguments of the ATen op.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from attnc.torch._translator.function import (
    Body,
    Function,
    Shape,
    Size,
    Tensor,
    broadcast,
    element_of,
    is_static,
    list_of,
)
from attnc.torch._translator.scalars import Scalar, Untranslatable

Groups = list[range]


def permute(f: Function, x: Tensor, order: Sequence[int]) -> Tensor:
    order = [axis % x.rank for axis in order]
    if order == sorted(order):
        return x
    empty = f.empty(replace(x, shape=tuple(x.shape[axis] for axis in order)))
    op = f"linalg.transpose ins({list_of([x])}) outs({list_of([empty])}) permutation = {order}"
    return replace(empty, name=f.op(op))


def swap(f: Function, x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(f, x, order)


def _pair_up(f: Function, source: Shape, target: Shape) -> tuple[Groups, Groups]:
    """Cuts both shapes into as many runs as possible that have the same numbers of elements."""
    cuts = [(0, 0)]
    for i in range(1, len(source)):
        for j in range(cuts[-1][1] + 1, len(target)):
            before = math.prod(source[cuts[-1][0] : i]), math.prod(target[cuts[-1][1] : j])
            if math.prod(source[i:]) == math.prod(target[j:]) or f.assumes_equal(*before):
                cuts.append((i, j))
                break
    runs = list(zip(cuts, [*cuts[1:], (len(source), len(target))], strict=True))
    return [range(a[0], b[0]) for a, b in runs], [range(a[1], b[1]) for a, b in runs]


def _cast(f: Function, x: Tensor, shape: Shape) -> Tensor:
    result = replace(x, shape=shape)
    return result if result.type == x.type else f.define(result, f"tensor.cast {list_of([x])} to")


def reshape(f: Function, x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    joined, cut = _pair_up(f, x.shape, shape) if x.shape and shape else ([], [])

    def sizes(fine: Shape, groups: Groups) -> Shape:
        # The size of a run is dynamic if one of its parts is, even where they cancel.
        runs = [fine[group.start : group.stop] for group in groups]
        return tuple(math.prod(run) if all(map(is_static, run)) else sympy.Dummy() for run in runs)

    if len(joined) < x.rank:
        op = f"tensor.collapse_shape {x.name} {[list(group) for group in joined]} : {x.type} into"
        x = f.define(replace(x, shape=sizes(x.shape, joined)), op)
    if len(cut) == len(shape):
        return _cast(f, x, shape)
    x = _cast(f, x, sizes(shape, cut))
    op = f"tensor.expand_shape {x.name} {[list(group) for group in cut]}"
    return f.define(replace(x, shape=shape), f"{op} output_shape {f.mixed(shape)} : {x.type} into")


def expand(f: Function, out: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    if math.prod(x.shape) == math.prod(out.shape):
        return reshape(f, x, out.shape)
    return f.compute(replace(x, shape=out.shape), [broadcast(x, out.shape)], lambda _, y: y)


def first_of(f: Function, index: Size | None, size: Size) -> Size:
    """Where a slice that starts at `index` does, as in Python."""
    holds = f.sizes.evaluate_expr
    index = sympy.sympify(index or 0)
    index = index + size if holds(index < 0) else index
    return 0 if holds(index < 0) else index if holds(index <= size) else size


def _narrow(f: Function, x: Tensor, axis: int, first: Size, count: Size, step: Size = 1) -> Tensor:
    if count == x.shape[axis]:
        return x

    def along(size: Size, others: Sequence[Size]) -> Shape:
        return (*others[:axis], size, *others[axis + 1 :])

    shape = along(count, x.shape)
    lists = [along(first, [0] * x.rank), shape, along(step, [1] * x.rank)]
    op = f"tensor.extract_slice {x.name}{' '.join(map(f.mixed, lists))} : {x.type} to"
    return f.define(replace(x, shape=shape), op)


def _slice(
    f: Function,
    out: Tensor,
    x: Tensor,
    dim: int = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Tensor:
    return _narrow(f, x, dim % x.rank, first_of(f, start, x.shape[dim]), out.shape[dim], step)


def _select(f: Function, out: Tensor, x: Tensor, dim: int, index: Size) -> Tensor:
    return reshape(f, _narrow(f, x, dim % x.rank, first_of(f, index, x.shape[dim]), 1), out.shape)


def _bits_of(e: Body, x: Scalar) -> Scalar:
    element, whole = element_of(x.dtype), f"i{8 * x.dtype.itemsize}"
    name = e.store(x, element)
    name = e.line(f"arith.bitcast {name} : {element} to {whole}") if x.is_float else name
    if whole == "i64":
        return Scalar(name, torch.int64)
    bits = e.emit(f"arith.extui {name} : {whole} to i64", torch.int64)
    return e.bounded(bits, [0, 256**x.dtype.itemsize - 1])


def _from_bits(e: Body, bits: Scalar, dtype: torch.dtype) -> Scalar:
    element, whole = element_of(dtype), f"i{8 * dtype.itemsize}"
    name = e.store(bits, whole)
    name = name if element == whole else e.line(f"arith.bitcast {name} : {whole} to {element}")
    return e.widen(name, element, dtype)


def _reinterpret(f: Function, out: Tensor, x: Tensor, *_: Any) -> Tensor:
    """The same bytes in another dtype, the least significant first."""
    if torch.bool in (x.dtype, out.dtype):
        raise Untranslatable("it reads the bytes of booleans")
    x, out = f.rounded(x), replace(out, element=element_of(out.dtype))
    before, after = 8 * x.dtype.itemsize, 8 * out.dtype.itemsize

    def cut(e: Body, whole: Scalar) -> Scalar:
        shift = e.integers.mul(e.position(x.rank, before // after), after)
        return _from_bits(e, e.integers.shift(_bits_of(e, whole), shift, "shrui"), out.dtype)

    def join(e: Body, first: Scalar, *others: Scalar) -> Scalar:
        bits = _bits_of(e, first)
        for place, part in enumerate(others, start=1):
            moved = e.integers.shift(_bits_of(e, part), place * before, "shli")
            bits = e.apply("arith.ori", bits, moved)
        return _from_bits(e, bits, out.dtype)

    if after < before:
        model = replace(out, shape=(*x.shape, before // after))
        return reshape(f, f.compute(model, [(x, range(x.rank))], cut), out.shape)
    count, parts = after // before, [x]
    if count > 1:
        parts = [_narrow(f, x, x.rank - 1, i, out.shape[-1], count) for i in range(count)]
    return f.compute(out, [broadcast(part, out.shape) for part in parts], join)


def _concatenate(f: Function, out: Tensor, parts: list[Tensor], dim: int = 0) -> Tensor:
    def converted(x: Tensor) -> Tensor:
        if x.dtype == out.dtype:
            return f.stored_as(x, out.element)
        return f.compute(replace(out, shape=x.shape), [broadcast(x, x.shape)], lambda _, y: y)

    if all(x.element == element_of(out.dtype) for x in parts):
        out = replace(out, element=element_of(out.dtype))
    parts = [converted(x) for x in parts]
    if bounds := [bound for x in parts for bound in x.bounds or ()]:
        is_known = len(bounds) == 2 * len(parts)
        out = replace(out, bounds=(min(bounds), max(bounds)) if is_known else None)
    names, types = ", ".join(x.name for x in parts), ", ".join(x.type for x in parts)
    return f.define(out, f"tensor.concat dim({dim % out.rank}) {names} : ({types}) ->")


#: These need no work in PyTorch either.
VIEWS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(
        ["view", "unsafe_view", "squeeze", "unsqueeze", "alias", "detach"],
        lambda f, out, x, *_: reshape(f, x, out.shape),
    ),
    "permute": lambda f, out, x, dims: permute(f, x, dims),
    "transpose": lambda f, out, x, dim0, dim1: swap(f, x, dim0, dim1),
    "t": lambda f, out, x: swap(f, x, 0, -1),
    "expand": expand,
    "slice": _slice,
    "select": _select,
    "view_dtype": _reinterpret,
}

RULES: dict[str, Callable[..., Tensor]] = VIEWS | {
    "clone": lambda f, out, x, **_: x,
    "cat": _concatenate,
}
