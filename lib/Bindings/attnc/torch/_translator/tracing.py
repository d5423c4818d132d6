"""Runs a function on tensors that have symbolic sizes and no data, and records it with make_fx."""

import inspect
import re
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attnc.torch._translator.decompositions import decompositions, differentiable_decompositions
from attnc.torch._translator.detaching import Detacher
from attnc.torch._translator.function import Source
from attnc.torch._translator.graph import is_tensor, name_of
from attnc.torch._translator.spellings import SPELLINGS

#: PyTorch's tracing has global state.
TRACING = threading.RLock()

#: Their frames lie between the user's code and an op.
_PLUMBING = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/", "<eval_with_key>")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


#: The line that the running node of a Replay came from.
_REPLAYED: ContextVar[Source | None] = ContextVar("replayed", default=None)


def is_plumbing(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return is_standard or file.startswith(_PLUMBING) or "/einops/" in file


def find_source(function: str) -> Source:
    """The innermost line of the user's that is running."""
    frame = inspect.currentframe()
    while frame and frame.f_back and is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    assert frame
    if replayed := _REPLAYED.get():
        return replayed._replace(function=replayed.function or function)
    return Source(frame.f_code.co_filename, frame.f_lineno, function)


class _Origin(symbolic_shapes.Source):  # type: ignore[misc]
    """PyTorch wants to know where each symbol comes from, for its messages."""

    name = "argument"


class Replay(fx.Interpreter):  # type: ignore[misc]
    """Runs a graph, Dynamo's or ours, as if from the lines that it was made of."""

    def __call__(self, *inputs: Any) -> Any:
        return Replay(self.module).run(*inputs)

    def run_node(self, node: fx.Node) -> Any:
        frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        sources = [Source(file, int(line), "") for file, line in frames if not is_plumbing(file)]
        token = _REPLAYED.set(sources[-1] if sources else node.meta.get("source"))
        try:
            return super().run_node(node)
        finally:
            _REPLAYED.reset(token)


class Tracer(TorchFunctionMode):  # type: ignore[misc]
    """Makes the stand-ins for one trace, and then sees each call of one of PyTorch's functions."""

    def __init__(self, sizes: ShapeEnv | None = None, trains: bool = False) -> None:
        """If it `trains`, the trace has the function's gradients as well as its values."""
        super().__init__()
        self.table = differentiable_decompositions() if trains else decompositions()
        self._detacher = Detacher() if trains else None
        self.sizes = sizes or ShapeEnv(duck_shape=False)
        self._fakes = proxy_tensor.FakeTensorMode(shape_env=self.sizes, allow_non_fake_inputs=True)
        #: If set, it is shown each function, its arguments and its result.
        self.watch: Callable[[Any, Any, Any], None] | None = None

    def number(self, example: float) -> Any:
        """A symbol for any number of that type."""
        symbol = self.sizes.create_unspecified_symbol(example, _Origin(), DimDynamic.DYNAMIC)
        if isinstance(example, int):
            return self.sizes.create_symintnode(symbol, hint=example)
        return self.sizes.create_symfloatnode(symbol, hint=example)

    def tensor(
        self,
        like: Tensor,
        shape: Sequence[int],
        dynamic: Collection[int],
        order: Sequence[int] = (),
    ) -> Tensor:
        """A dense stand-in, whose axes lie in that order. A dynamic size counts as 2 or more."""
        sizes = list(shape)
        for axis in dynamic:
            symbol = self.sizes.create_symbol(sizes[axis], _Origin(), DimDynamic.DYNAMIC)
            sizes[axis] = self.sizes.create_symintnode(symbol, hint=sizes[axis])
        order = order or range(len(sizes))
        with self._running():
            dense = torch.empty([sizes[i] for i in order], dtype=like.dtype, device=like.device)
            strides = [dense.stride(order.index(axis)) for axis in range(len(sizes))]
            return dense.new_empty_strided(sizes, strides)

    def alike(self, fake: Tensor) -> Tensor:
        """A stand-in for one of Dynamo's."""
        sizes, strides, dtype, device = fake.shape, fake.stride(), fake.dtype, fake.device
        with self._running():
            return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    @contextmanager
    def _running(self) -> Iterator[None]:
        # In inference mode, ops would skip the decompositions that autograd's layer applies.
        has_gradients = torch.is_grad_enabled()
        with (
            TRACING,
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
            self._fakes,
            proxy_tensor.enable_python_dispatcher(),
        ):
            yield

    def rehearse(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        """Only runs the function, which is several times as quick as a trace."""
        with self._running(), self:
            function(*inputs)

    def trace(
        self, function: Callable[..., Sequence[Any]], inputs: Sequence[Any]
    ) -> fx.GraphModule:
        """A graph of ATen ops that writes in place only at its end, to its inputs."""
        module = self._record(function, inputs)
        # An op that is made of others, such as dropout, can hide writes from the first pass.
        if any(map(is_in_place, module.graph.nodes)):
            self.watch, replay = None, Replay(module)
            module = self._record(lambda *values: replay(list(values)), inputs)
        _inline_numbers(module)
        return module

    def _record(self, function: Callable[..., Any], inputs: Sequence[Any]) -> fx.GraphModule:
        def watched(*values: Any) -> Any:
            with self:
                return function(*values)

        pure = torch.func.functionalize(watched)
        with self._running():
            record = proxy_tensor.make_fx(lambda values: pure(*values), self.table)
            return record(list(inputs))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, result = kwargs or {}, NotImplemented
        if self._detacher:
            self._detacher.check(function, args, kwargs)
        spelling = SPELLINGS.get(function)
        if spelling and _accepts(spelling, args, kwargs):
            result = spelling(*args, **kwargs)
        elif function is functional.multi_head_attention_forward:
            # It is written in Python, and calls functions that have spellings.
            with self:
                result = torch.overrides.redispatch_function(function, types, args, kwargs)
        if result is NotImplemented:
            result = function(*args, **kwargs)
        if self._detacher:
            result = self._detacher.finish(function, args, result)
        if self.watch:
            self.watch(function, (args, kwargs), result)
        if mode := proxy_tensor.get_proxy_mode():
            self._locate(mode.tracer.graph, getattr(function, "__name__", "").strip("_"))
        return result

    def _locate(self, graph: fx.Graph, function: str) -> None:
        source = None
        for node in reversed(graph.nodes):
            if "source" in node.meta or node.op == "placeholder":
                return
            source = source or find_source(function)
            node.meta["source"] = source


def is_write(node: fx.Node) -> bool:
    """Whether it stores the new value of an input, which a trace does last."""
    return bool(node.target is torch.ops.aten.copy_.default and node.args[0].op == "placeholder")


def is_in_place(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return name.endswith("_") and not name.endswith("__") and not is_write(node)


def _accepts(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _inline_numbers(module: fx.GraphModule) -> None:
    """A number that the function wrapped in a tensor is a constant, not an input."""
    for node in module.graph.nodes:
        if name_of(node) == "lift_fresh_copy":
            constant = getattr(module, node.args[0].target)
            node.target = torch.ops.aten.clone.default
            if constant.numel() == 1:
                node.target, node.args = (
                    torch.ops.aten.full.default,
                    (constant.shape, constant.item()),
                )
                node.kwargs = {"dtype": constant.dtype, "device": constant.device}


def live_tensors(outputs: Sequence[fx.Node], stops: Collection[fx.Node]) -> list[fx.Node]:
    """The tensors whose elements the outputs need, in order, from `stops` on and without them."""
    found, stack = set(), list(outputs)
    while stack:
        node = stack.pop()
        if is_tensor(node) and node not in found and node not in stops:
            found.add(node)
            stack += node.all_input_nodes
    return sorted(found)
