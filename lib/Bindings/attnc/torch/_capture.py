"""Captures a function of scalars with torch.fx, and lifts what it reads from outside to inputs.

The function runs on every call, so no change to its closure goes unseen. Only a graph that is new
goes on to make_fx, which is slow.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.proxy import GraphAppendingTracer
from torch.overrides import TorchFunctionMode

from attnc.torch._program import Input, lookup, name_of, programs_of, read
from attnc.torch._translator.scalars import MAX_SIZE

#: Integers here are offsets and bounds, which may change with each call. Elsewhere they are
#: constants, which the mask analysis can solve for and which are quick to divide by.
_TAKE_INTEGERS = {"add", "sub", "rsub", "truediv", "lt", "le", "gt", "ge", "eq", "ne"}
_TAKE_INTEGERS |= {"iadd", "isub", "itruediv", "clamp", "clamp_min", "clamp_max", "clip"}
_TAKE_FLOATS = _TAKE_INTEGERS | {"mul", "imul", "div", "floordiv", "mod", "remainder", "fmod"}

#: A float this low is a mask, under which the compiler skips tiles if it sees the constant.
_FINITE_MASK = -10000


def _is_moderate(value: float) -> bool:
    """Whether f32 holds it and its reciprocal."""
    return value == 0 or 2.0**-126 < abs(value) < 2.0**126


class _StandIn(fx.Proxy):  # type: ignore[misc]
    """Knows the attributes that a function may need as plain values."""

    # NumPy's numbers then leave the arithmetic to us.
    __array_ufunc__ = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # A library asks whether this is an array.
            raise AttributeError(name)
        return super().__getattr__(name)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.tracer.device
        return device

    @property
    def dtype(self) -> torch.dtype:
        return self.tracer.dtype_of(self.node)


class _Argument(_StandIn):
    """Has a node only once it is used, since making one is most of a small call's time."""

    def __init__(self, capture: "Capture", input: Input) -> None:
        self.tracer, self._input = capture, input

    @cached_property
    def node(self) -> fx.Node:
        return self.tracer.add_input(self._input)


def _in_place(target: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: x.tracer.create_proxy("call_function", target, (x, y), {})


# Unlike `x = x + y`, these keep the type of x.
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(_StandIn, f"__i{_name}__", _in_place(getattr(operator, f"i{_name}")))


class Capture(GraphAppendingTracer):  # type: ignore[misc]
    """The graph of one call, and the tensors and numbers that it read."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(fx.Graph())
        self.device = device
        self.inputs: dict[fx.Node, Input] = {}
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self._operation = ""

    def add_input(self, input: Input) -> fx.Node:
        name = f"input{len(self.inputs)}"
        node = self.graph.create_node("placeholder", name, name=name)
        self.inputs[node] = input
        return node

    def programs(self, results: list[Any]) -> list[str]:
        self._operation = ""
        return programs_of(self.graph, self.inputs, self.create_arg(results))

    def dtype_of(self, node: fx.Node) -> torch.dtype:
        if node in self.inputs:
            return self.inputs[node].dtype
        return read(*programs_of(self.graph, self.inputs, [node]))[-1].dtype

    def proxy(self, node: fx.Node) -> _StandIn:
        return _StandIn(node, self)

    def create_proxy(self, kind: str, target: Any, *arguments: Any, **named: Any) -> Any:
        self._operation = name_of(target)
        return super().create_proxy(kind, target, *arguments, **named)

    def create_arg(self, value: Any) -> Any:
        if isinstance(value, (np.generic, np.ndarray)) and not value.shape:
            value = value.item()
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
            return self._integer(value) if self._operation in _TAKE_INTEGERS else int(value)
        if isinstance(value, (float, torch.SymFloat)):
            return self._float(value) if self._operation in _TAKE_FLOATS else float(value)
        return super().create_arg(value)

    def to_bool(self, proxy: fx.Proxy) -> bool:
        raise TypeError(
            "a score_mod or mask_mod cannot branch on its arguments; "
            "use torch.where, &, | and ~ in place of if, or, and and not"
        )

    def _tensor(self, tensor: Tensor) -> fx.Node:
        for node, input in self.inputs.items():
            if input.kind == "tensor" and self.tensors[input.index] is tensor:
                return node
        self.tensors.append(tensor)
        return self.add_input(Input("tensor", len(self.tensors) - 1, tensor.dtype, tensor.dim()))

    def _integer(self, value: int) -> fx.Node:
        kind = "integer"
        if -MAX_SIZE <= value <= MAX_SIZE:
            kind = "natural" if value >= 0 else "negative"
        self.integers.append(value)
        return self.add_input(Input(kind, len(self.integers) - 1, torch.int64))

    def _float(self, value: float) -> fx.Node | float:
        if isinstance(value, float) and not (value > _FINITE_MASK and _is_moderate(value)):
            return value
        self.floats.append(value)
        return self.add_input(Input("float", len(self.floats) - 1, torch.float64))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def stand_ins(dtypes: Sequence[torch.dtype], device: torch.device) -> list[Any]:
    """Scalars that record what is done to them. Their `tracer` is a Capture.

    Under torch.compile, Dynamo gets fake tensors instead, and traces and guards the function like
    any other code. The function is captured when Dynamo's graph is run or traced in turn.
    """
    is_fake = type(torch.empty(())) is not Tensor
    if is_fake and get_proxy_mode() is None:
        return [torch.zeros((), dtype=dtype, device=device) for dtype in dtypes]
    capture = Capture(device)
    return [_Argument(capture, Input("argument", *place)) for place in enumerate(dtypes)]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _getitem(table: Any, indices: tuple[Any, ...]) -> Any:
    if any(isinstance(x, fx.Proxy) for x in (table, *indices)):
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


def call(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Calls `function` on the result of `stand_ins`."""
    if not torch.compiler.is_dynamo_compiling():
        return function(*arguments)
    with _Lookups():
        return function(*arguments)
