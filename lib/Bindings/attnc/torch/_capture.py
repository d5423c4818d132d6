"""Records what a score_mod and a mask_mod do, and lifts what they read from outside to inputs.

They run on every call, so no change to a closure goes unseen. That is why the record is a list of
plain tuples: torch.fx takes ten times as long. Only a new record is lowered, which is slow.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from attnc.torch._lookups import count_before, lookup
from attnc.torch._lower import Input, Step, describe, program_of
from attnc.torch._translator.scalars import MAX_SIZE

#: Integers here are offsets and bounds, which may change with each call. Elsewhere they are
#: constants, which the mask analysis can solve for and which are quick to divide by.
_TAKE_INTEGERS = {"add", "sub", "rsub", "truediv", "lt", "le", "gt", "ge", "eq", "ne"}
_TAKE_INTEGERS |= {"iadd", "isub", "itruediv", "clamp", "clamp_min", "clamp_max", "clip"}
_TAKE_FLOATS = _TAKE_INTEGERS | {"mul", "imul", "div", "floordiv", "mod", "remainder", "fmod"}

#: A float this low is a mask, under which the compiler skips tiles if it sees the constant.
_FINITE_MASK = -10000

_COORDINATES = [Input("argument", torch.int64)] * 8
_NATURAL, _NEGATIVE, _INTEGER = (Input(x, torch.int64) for x in ("natural", "negative", "integer"))
_FLOAT = Input("float", torch.float64)


def _is_moderate(value: float) -> bool:
    """Whether f32 holds it and its reciprocal."""
    return value == 0 or 2.0**-126 < abs(value) < 2.0**126


class Record:
    """The steps of one call, and the tensors and numbers that they read."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.device = device
        self.steps: list[Input | Step] = [Input("argument", dtype), *_COORDINATES]
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self._places: dict[int, int] = {}
        self._has_gradients = torch.is_grad_enabled()

    def add(self, name: str, target: Any, args: Sequence[Any], kwargs: Any = None) -> "Traced":
        operands = tuple([x.place if type(x) is Traced else self._spell(x, name) for x in args])
        named = tuple((key, self._spell(x, name)) for key, x in kwargs.items()) if kwargs else ()
        place = self._append((target, operands, named))
        if self._has_gradients and not torch.is_grad_enabled():
            place = self._append((Tensor.detach, (place,), ()))
        return Traced(self, place)

    def program(self, score: Any, keep: Any) -> str:
        results = self._spell((score, keep), "")
        return program_of(tuple(self.steps), results, self.tensors)

    def _append(self, step: Input | Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def _spell(self, value: Any, operation: str) -> Any:
        """The place of a step, or a type and what makes the value of it."""
        if isinstance(value, Traced):
            return value.place
        if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
            return self._integer(value) if operation in _TAKE_INTEGERS else (int, int(value))
        if isinstance(value, (np.generic, np.ndarray)) and not value.shape:
            return self._spell(value.item(), operation)
        if isinstance(value, (float, torch.SymFloat)):
            return self._float(value, operation)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, (tuple, list)):
            kind = list if isinstance(value, list) else tuple
            return kind, tuple([self._spell(x, operation) for x in value])
        if isinstance(value, slice):
            return slice, tuple(self._spell(x, "") for x in (value.start, value.stop, value.step))
        return object, value

    def _tensor(self, tensor: Tensor) -> int:
        if id(tensor) not in self._places:
            self.tensors.append(tensor)
            self._places[id(tensor)] = self._append(Input("tensor", tensor.dtype, tensor.dim()))
        return self._places[id(tensor)]

    def _integer(self, value: int) -> int:
        self.integers.append(value)
        if -MAX_SIZE <= value <= MAX_SIZE:
            return self._append(_NATURAL if value >= 0 else _NEGATIVE)
        return self._append(_INTEGER)

    def _float(self, value: float, operation: str) -> Any:
        is_usual = not isinstance(value, float) or (value > _FINITE_MASK and _is_moderate(value))
        if is_usual and operation in _TAKE_FLOATS:
            self.floats.append(value)
            return self._append(_FLOAT)
        return float, float(value).hex()  # Text tells 0.0 from -0.0, and equals itself for NaN.

    def search(
        self,
        sorted_sequence: Any,
        input: Any,
        *,
        out_int32: bool = False,
        right: bool = False,
        side: str | None = None,
        sorter: Any = None,
    ) -> "Traced":
        """torch.searchsorted, with one kernel for all lengths between two powers of two."""
        if sorted_sequence.dim() != 1:
            raise TypeError("a score_mod or mask_mod can search only a tensor of rank 1")
        length, rounds = sorted_sequence.shape[0], 0
        while 1 << rounds <= length:
            rounds += 1
        bound = Traced(self, self._integer(length))
        arguments = sorted_sequence, sorter, bound, rounds, input, right or side == "right"
        count = self.add("", count_before, arguments)
        return count.int() if out_int32 else count


class Traced:
    """Stands for a tensor, and adds what is done with it to a record."""

    __slots__ = ("place", "record")
    # NumPy's numbers then leave the arithmetic to us.
    __array_ufunc__ = None

    def __init__(self, record: Record, place: int) -> None:
        self.record, self.place = record, place

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> "Traced":
        kwargs = kwargs or {}
        record = next(_traced_in([*args, *kwargs.values()])).record
        if function is torch.searchsorted:
            return record.search(*args, **kwargs)
        if function is torch.bucketize:
            named = dict(zip(("input", "boundaries"), args, strict=False)) | kwargs
            return record.search(named.pop("boundaries"), **named)
        return record.add(function.__name__.strip("_"), function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT", "values", "indices"):
            return self.record.add(name, getattr, (self, name))
        # A library may ask whether this is an array.
        if name.startswith("__") or not callable(method := getattr(Tensor, name)):
            raise AttributeError(f"a value in a score_mod or mask_mod has no attribute '{name}'")
        operation = name.strip("_")
        return lambda *args, **kwargs: self.record.add(operation, method, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a score_mod or mask_mod cannot branch on its arguments; "
            "use torch.where, &, | and ~ in place of if, or, and and not"
        )

    def __iter__(self) -> Iterator["Traced"]:
        count = self._describe(exact=True)[1][0]
        return (self.record.add("", operator.getitem, (self, index)) for index in range(count))

    def _describe(self, exact: bool) -> tuple[Any, torch.Size]:
        return describe(tuple(self.record.steps[: self.place + 1]), self.record.tensors, exact)

    @property
    def device(self) -> torch.device:
        return self.record.device

    @property
    def dtype(self) -> torch.dtype:
        step = self.record.steps[self.place]
        return step.dtype if isinstance(step, Input) else self._describe(exact=False)[0]

    @property
    def shape(self) -> torch.Size:
        return self._describe(exact=True)[1]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self._describe(exact=False)[1])

    def numel(self) -> int:
        count: int = self.shape.numel()
        return count

    ndim = property(dim)


def _traced_in(values: Sequence[Any]) -> Iterator[Traced]:
    for value in values:
        if isinstance(value, Traced):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from _traced_in(value)


def _define_operator(name: str, reflects: bool) -> None:
    target = getattr(operator, f"__{name}__")
    setattr(Traced, f"__{name}__", lambda *xs: xs[0].record.add(name, target, xs))
    if reflects:
        setattr(Traced, f"__r{name}__", lambda x, y: x.record.add(name, target, (y, x)))
        # Unlike `x = x + y`, `x += y` keeps the type of x.
        _define_operator(f"i{name}", reflects=False)


for _name in "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    _define_operator(_name, reflects=True)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "getitem"):
    _define_operator(_name, reflects=False)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def stand_ins(dtype: torch.dtype, device: torch.device) -> list[Any]:
    """The five arguments of a score_mod, and the four of a mask_mod.

    Under torch.compile, Dynamo gets fake tensors instead, and traces and guards the functions like
    any other code. They are recorded when Dynamo's graph is run or traced in turn.
    """
    record = Record(dtype, device)
    if type(torch.empty(())) is not Tensor and get_proxy_mode() is None:
        return [torch.zeros((), dtype=x, device=device) for x in (dtype, *[torch.int64] * 8)]
    return [Traced(record, place) for place in range(len(record.steps))]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _getitem(table: Any, indices: tuple[Any, ...]) -> Any:
    if any(isinstance(x, Traced) for x in (table, *indices)):
        return table[indices]
    return lookup(table, indices)


class _Lookups(TorchFunctionMode):  # type: ignore[misc]
    """PyTorch would ask an index of rank 0 for its value, which a fake tensor does not have."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__getitem__ or function is operator.getitem:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(x, Tensor) and x.dim() == 0 for x in indices):
                return _getitem(args[0], indices)
        return function(*args, **(kwargs or {}))


def call(function: Callable[..., Any] | None, arguments: Sequence[Any]) -> Any:
    """Calls `function`, if there is one, on the result of `stand_ins`."""
    if function is None:
        return None
    if torch.compiler.is_dynamo_compiling():
        with _Lookups():
            result = function(*arguments)
    else:
        result = function(*arguments)
    if result is None:
        raise TypeError("a score_mod or mask_mod must return a value, not None")
    return result
