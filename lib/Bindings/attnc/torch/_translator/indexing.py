"""Ops whose elements depend on their positions. They stay formulas, which fusion can inline."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import sympy
import torch

from attnc.torch._translator.function import Body, Function, Size, Tensor, broadcast, quote
from attnc.torch._translator.pointwise import Operation
from attnc.torch._translator.scalars import Scalar, Untranslatable
from attnc.torch._translator.views import first_of, reshape

#: A binary search has one of these numbers of steps, so that one kernel serves many tables.
_SEARCH_STEPS = (8, 30)


def _positions(e: Body, out: Tensor) -> list[Scalar]:
    return [e.position(loop, size) for loop, size in enumerate(out.shape)]


def _label(f: Function) -> str:
    """An index of the user's that is out of range fails the call, with this text."""
    return f"attn.label = {quote(f'{f.source}: {f.source.function}' if f.source else 'index')}"


def _arange(f: Function, out: Tensor, *numbers: Any, **_: Any) -> Tensor:
    start, _end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    is_whole = all(sympy.sympify(x).is_integer for x in (start, step))
    if not (is_whole or out.dtype.is_floating_point):
        raise Untranslatable("its integers have a start or a step that is not whole")

    def body(e: Body) -> Scalar:
        o, x = Operation(e, torch.int64 if is_whole else torch.float64), *_positions(e, out)
        x = x if step == 1 else o.mul(x, e.operand(step))
        return x if start == 0 else o.add(x, e.operand(start))

    return f.compute(out, [], body)


def _index(
    f: Function, out: Tensor, table: Tensor, indices: Sequence[Tensor | None], wraps: bool = True
) -> Tensor:
    given = {axis: x for axis, x in enumerate(indices) if x is not None}
    if any(x.dtype in (torch.bool, torch.uint8) for x in given.values()):
        raise Untranslatable("the size of its result depends on the data")
    # As in NumPy, the dimensions of the indices come first unless they are neighbours.
    first = min(given) if max(given) - min(given) < len(given) else 0
    end = first + out.rank - table.rank + len(given)

    def body(e: Body, *values: Scalar) -> Scalar:
        positions, chosen = _positions(e, out), dict(zip(given, values, strict=True))
        others, point = iter(positions[:first] + positions[end:]), []
        for axis, size in enumerate(table.shape):
            x = e.convert(chosen[axis], torch.int64) if axis in chosen else next(others)
            if wraps and x.low < 0:
                x = e.select(e.compare("lt", x, 0), e.integers.add(x, e.operand(size)), x)
            point.append(x)
        return e.read(table, point, _label(f))

    return f.compute(out, [broadcast(x, out.shape[:end]) for x in given.values()], body)


def _index_select(f: Function, out: Tensor, table: Tensor, dim: int, index: Tensor) -> Tensor:
    table, index = reshape(f, table, table.shape or (1,)), reshape(f, index, index.shape or (1,))
    indices = [*[None] * (dim % table.rank), index]
    result = _index(f, replace(out, shape=out.shape or (1,)), table, indices, wraps=False)
    return reshape(f, result, out.shape)


def _gather(f: Function, out: Tensor, table: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    if table.rank != index.rank or not table.rank:
        raise Untranslatable("it has an operand without dimensions")

    def body(e: Body, x: Scalar) -> Scalar:
        point = _positions(e, out)
        point[dim] = e.convert(x, torch.int64)
        return e.read(table, point, _label(f))

    return f.compute(out, [broadcast(index, out.shape)], body)


def _flip(f: Function, out: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    def body(e: Body) -> Scalar:
        point = _positions(e, out)
        for axis in dims if point else ():
            point[axis] = e.integers.sub(e.operand(x.shape[axis] - 1), point[axis])
        return e.read(x, point)

    return f.compute(out, [], body)


def _inset(
    e: Body, out: Tensor, part: Tensor, firsts: dict[int, Size], step: Size, otherwise: Any
) -> Scalar:
    """An element of `out`, in which `part` lies from `firsts` on."""
    o, point, tests = e.integers, _positions(e, out), []
    for axis, first in firsts.items():
        x = point[axis]
        if first != 0:
            x = o.sub(x, e.operand(first))
            tests.append(o.compare(x, 0, "ge"))
        if step != 1:
            tests.append(o.compare(o.fmod(x, e.operand(step)), 0, "eq"))
            x = o.div(x, e.operand(step), "trunc")
        if first + part.shape[axis] != out.shape[axis] or step != 1:
            tests.append(o.compare(x, e.operand(part.shape[axis]), "lt"))
        point[axis] = x
    inside = e.read(part, point, "attn.clamp, attn.guarded")
    if not tests:
        return inside
    test = reduce(partial(e.apply, "arith.andi"), tests)
    return Operation(e, out.dtype).where(test, inside, otherwise)


def _slice_scatter(
    f: Function,
    out: Tensor,
    x: Tensor,
    part: Tensor,
    dim: int = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Tensor:
    if part.shape == x.shape and part.dtype == x.dtype:
        return part
    firsts = {dim: first_of(f, start, x.shape[dim])}
    return f.compute(
        out, [broadcast(x, out.shape)], lambda e, old: _inset(e, out, part, firsts, step, old)
    )


def _select_scatter(
    f: Function, out: Tensor, x: Tensor, part: Tensor, dim: int, index: Size
) -> Tensor:
    first = first_of(f, index, x.shape[dim])
    loops = [loop for loop in range(x.rank) if loop != dim % x.rank]

    def body(e: Body, old: Scalar, new: Scalar) -> Scalar:
        is_there = e.integers.compare(_positions(e, out)[dim], e.operand(first), "eq")
        return Operation(e, out.dtype).where(is_there, new, old)

    return f.compute(out, [broadcast(x, out.shape), (part, loops)], body)


def _pad(f: Function, out: Tensor, x: Tensor, pad: Sequence[Size], value: Any = 0) -> Tensor:
    firsts = {-1 - place: first for place, first in enumerate(pad[::2])}
    return f.compute(out, [], lambda e: _inset(e, out, x, firsts, 1, e.operand(value)))


def _search_sorted(
    f: Function,
    out: Tensor,
    table: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if sorter or not isinstance(values, Tensor):
        raise Untranslatable("it has a sorter, or its values are no tensor")
    size, is_right = sympy.sympify(table.shape[-1]), right or side == "right"
    steps = next(x for x in _SEARCH_STEPS if f.sizes.evaluate_expr(size < 2**x))

    def body(e: Body, x: Scalar) -> Scalar:
        o, rows = e.integers, _positions(e, out)[: table.rank - 1]
        common, count = Operation(e, torch.promote_types(table.dtype, x.dtype)), o.operand(0)
        for bit in reversed(range(int(size).bit_length() if size.is_number else steps)):
            ahead = o.add(count, 1 << bit)
            entry = e.read(table, [*rows, o.sub(ahead, 1)])
            is_past = common.compare(entry, x, "gt" if is_right else "ge")
            stays = e.apply("arith.ori", is_past, o.compare(ahead, e.operand(size), "gt"))
            count = e.select(stays, count, ahead)
        return count

    return f.compute(out, [broadcast(values, out.shape)], body)


RULES: dict[str, Callable[..., Tensor]] = {
    "arange": _arange,
    "full": lambda f, out, size, value, **_: f.compute(out, [], lambda e: e.operand(value)),
    "index": _index,
    "unsafe_index": _index,
    "look_up": partial(_index, wraps=False),
    "index_select": _index_select,
    "embedding": lambda f, out, table, x, *_, **__: _index(f, out, table, [x], wraps=False),
    "gather": _gather,
    "flip": _flip,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "constant_pad_nd": _pad,
    "searchsorted": _search_sorted,
    "bucketize": lambda f, out, x, table, **options: _search_sorted(f, out, table, x, **options),
}
