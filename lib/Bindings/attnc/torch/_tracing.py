"""Records what a score_mod or mask_mod does to its arguments.

The function runs on stand-ins, as under torch.fx. Dynamo cannot trace through torch.fx, but it can
through these, so torch.compile needs no graph break and guards all that the function reads.

A trace is text, which a custom op can take. Steps are separated by ";", and each is a leaf, or
an operation on earlier steps. The last is the result: `$argument 0;$float 30.0;div 0 1;tanh 2`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnc.torch._scalars import MAX_INTEGER, OPERATIONS

_BINARY = "add sub mul truediv div floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_OTHERS = "lt le gt ge eq ne neg pos abs invert getitem".split()  # noqa: SIM905
_REFLECTED = {f"__r{name}__": name for name in _BINARY}

#: Integers here are offsets and bounds, which may change with each call, so they become inputs of
#: the kernel. Elsewhere they are constants, which the mask analysis can solve for.
_TAKE_RUN_TIME_INTEGERS = {"add", "sub", "lt", "le", "gt", "ge", "eq", "ne", "clamp"}


class Captures:
    """What the traces of one call read from outside."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []

    def add_tensor(self, tensor: Tensor) -> int:
        for index, known in enumerate(self.tensors):
            if known is tensor:
                return index
        self.tensors.append(tensor)
        return len(self.tensors) - 1


class _Trace:
    def __init__(self, device: torch.device, captures: Captures) -> None:
        self.device = device
        self.captures = captures
        self.steps: list[str] = []

    def append(self, step: str) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def operand(self, value: Any, at_run_time: bool = False) -> int:
        if isinstance(value, _Traced):
            return value.step
        if isinstance(value, Tensor):
            return self.append(f"$tensor {self.captures.add_tensor(value)}")
        if isinstance(value, (tuple, list)):
            return self.append(" ".join(["$tuple", *[f"{self.operand(item)}" for item in value]]))
        if isinstance(value, bool):
            return self.append("$bool 1" if value else "$bool 0")
        if isinstance(value, (int, torch.SymInt)):
            if not (at_run_time and -MAX_INTEGER <= value <= MAX_INTEGER):
                return self.append(f"$int {int(value)}")
            self.captures.integers.append(value)
            kind = "$natural" if value >= 0 else "$negative"
            return self.append(f"{kind} {len(self.captures.integers) - 1}")
        if isinstance(value, float):
            return self.append(f"$float {value}")
        if isinstance(value, (torch.dtype, torch.device, str)) or value is None:
            return self.append(f"$word {value}")
        if getattr(value, "shape", None) == ():  # One of NumPy's numbers.
            return self.operand(value.item(), at_run_time)
        raise TypeError(f"a score_mod or mask_mod cannot compute with {type(value).__name__}")


class _Traced:
    """Stands for one scalar. Its operators are added below."""

    # NumPy's numbers then leave the arithmetic to us.
    __array_ufunc__ = None

    def __init__(self, trace: _Trace, step: int, dtype: torch.dtype | None = None) -> None:
        self.trace = trace
        self.step = step
        self.known_dtype = dtype
        self.device = trace.device

    @property
    def dtype(self) -> Any:
        return self.known_dtype or _record("dtype", (self,), {})

    def __getattr__(self, name: str) -> Callable[..., "_Traced"]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments, **named: _record(name, (self, *arguments), named)

    def where(self, condition: Any, other: Any) -> "_Traced":
        return _record("where", (condition, self, other), {})

    def __bool__(self) -> bool:
        raise TypeError(
            "a score_mod or mask_mod cannot branch on its arguments; "
            "use torch.where, &, | and ~ in place of if, or, and and not"
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return _record(function.__name__, args, kwargs or {})


def _operator(name: str) -> Callable[..., _Traced]:
    return lambda *operands: _record(name, operands, {})


for _name in [*_REFLECTED, *(f"__{name}__" for name in _BINARY + _OTHERS)]:
    setattr(_Traced, _name, _operator(_name))


def _find_traced(values: Any) -> _Traced | None:
    for value in values:
        found = _find_traced(value) if isinstance(value, (tuple, list)) else value
        if isinstance(found, _Traced):
            return found
    return None


def _record(name: str, operands: tuple[Any, ...], named: dict[str, Any]) -> _Traced:
    if name in _REFLECTED:
        name, operands = _REFLECTED[name], (operands[1], operands[0])
    elif name.startswith("__"):
        name = name[2:-2]
    if name not in OPERATIONS:
        raise NotImplementedError(f"attnc cannot compile '{name}' in a score_mod or mask_mod")
    traced = _find_traced([*operands, *named.values()])
    assert traced is not None
    trace, at_run_time = traced.trace, name in _TAKE_RUN_TIME_INTEGERS
    words = [f"{trace.operand(value, at_run_time)}" for value in operands]
    words += [f"{key}={trace.operand(value, at_run_time)}" for key, value in named.items()]
    return _Traced(trace, trace.append(" ".join([name, *words])))


class _Recording(TorchFunctionMode):  # type: ignore[misc]
    """Without this, Dynamo would not look for stand-ins inside `tensor[b, i]`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _find_traced(args) is None:
            return function(*args, **(kwargs or {}))
        return _record(function.__name__, args, kwargs or {})


def trace(
    function: Callable[..., Any],
    dtypes: list[torch.dtype],
    device: torch.device,
    captures: Captures,
) -> str:
    """Calls `function` with a stand-in for each dtype."""
    record = _Trace(device, captures)
    arguments = [
        _Traced(record, record.append(f"$argument {index}"), dtype)
        for index, dtype in enumerate(dtypes)
    ]
    with _Recording():
        result = function(*arguments)
    record.append(f"pos {record.operand(result)}")
    return ";".join(record.steps)
