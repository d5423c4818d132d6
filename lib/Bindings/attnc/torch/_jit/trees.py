"""Takes arguments and results apart into leaves, which may change with each call, and a form."""

import dataclasses
import enum
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnc.torch._translator.scalars import MAX_SIZE

#: A leaf's place, or (type, context, children), or (None, type, constant). It can be hashed.
Form = Any

#: Nothing about one of these can change.
CONSTANTS = (
    *(bool, int, float, complex, str, bytes, range, type(None), type(...), enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)

#: A float this low is a mask, under which the compiler skips tiles if it sees the constant.
_FINITE_MASK = -10000
_SYMBOLIC = (torch.SymInt, torch.SymFloat)
#: A deeper tree is likely to be a cycle.
_MAX_DEPTH = 16
#: The attributes of each, and how to make one of those.
_RECORDS: dict[type, tuple[list[str], Callable[..., Any]]] = {
    slice: (["start", "stop", "step"], slice),
    MethodType: (["__func__", "__self__"], MethodType),
    partial: (["func", "args", "keywords"], lambda f, args, named: partial(f, *args, **named)),
}


def is_variable(x: Any) -> bool:
    """Whether it is a number that a kernel can take as an argument."""
    if type(x) is float:
        return _FINITE_MASK < x < math.inf
    return type(x) is int and -MAX_SIZE <= x <= MAX_SIZE


class Held:
    """An object that is not taken apart, and equals only itself. It is not kept alive."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self.get = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and self._id == other._id and self.get() is other.get()


class Leaves(list[Any]):
    """Tensors and numbers. A tensor that is met twice is one leaf."""

    def __init__(self) -> None:
        self._places: dict[int, int] = {}

    def add(self, value: Any, depth: int = 0) -> Form:
        kind = type(value)
        if isinstance(value, Tensor):
            place = self._places.setdefault(id(value), len(self))
            if place == len(self):
                self.append(value)
            return place
        if is_variable(value) or kind in _SYMBOLIC:
            self.append(value)
            return len(self) - 1
        if parts := depth < _MAX_DEPTH and _take_apart(value):
            return kind, parts[0], tuple([self.add(child, depth + 1) for child in parts[1]])
        if isinstance(value, CONSTANTS):
            return None, kind, math.nan if value != value else value
        return None, Held, Held(value)


def _take_apart(value: Any) -> tuple[Any, Any] | None:
    """A container's context and children."""
    kind = type(value)
    if kind in (tuple, list, torch.Size) or (isinstance(value, tuple) and _has_fields(kind)):
        return None, value
    if kind in (dict, OrderedDict) or (isinstance(value, dict) and dataclasses.is_dataclass(kind)):
        return tuple(value), value.values()
    if kind in _RECORDS:
        return None, [getattr(value, name) for name in _RECORDS[kind][0]]
    if kind is FunctionType and "<locals>" in value.__qualname__ and not value.__dict__:
        # Such a function is often made anew for each call.
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # A variable has no value yet.
            return None
        context = Held(value.__code__), Held(value.__globals__)
        return context, (value.__defaults__, value.__kwdefaults__, *cells)
    if dataclasses.is_dataclass(kind) and not isinstance(value, torch.nn.Module):
        return (tuple(vars(value)), vars(value).values()) if hasattr(value, "__dict__") else None
    return None


def _has_fields(kind: type) -> bool:
    return hasattr(kind, "_make") or hasattr(kind, "n_fields")


def rebuild(form: Form, leaves: Sequence[Any]) -> Any:
    if type(form) is int:
        return leaves[form]
    kind, context, children = form
    if kind is None:
        return children.get() if context is Held else children
    values = [rebuild(child, leaves) for child in children]
    if issubclass(kind, (tuple, list)):
        return getattr(kind, "_make", kind)(values)
    if kind in _RECORDS:
        return _RECORDS[kind][1](*values)
    if kind is FunctionType:
        code, scope = (held.get() for held in context)
        function = FunctionType(code, scope, None, values[0], tuple(map(CellType, values[2:])))
        function.__kwdefaults__ = values[1]
        return function
    fields = dict(zip(context, values, strict=True))
    if kind in (dict, OrderedDict):
        return kind(fields)
    if issubclass(kind, dict):
        return kind(**fields)
    instance = object.__new__(kind)
    vars(instance).update(fields)
    return instance


def objects_in(form: Form) -> Iterator[Any]:
    """All but its leaves that code may reach through a value of this form."""
    if type(form) is int:
        return
    kind, context, children = form
    if kind is None:
        yield from [children.get()] if context is Held else []
        return
    if kind is FunctionType:
        code, scope = (held.get() for held in context)
        yield FunctionType(code, scope, None, None, tuple(CellType(None) for _ in children[2:]))
    else:
        yield kind
    for child in children:
        yield from objects_in(child)
