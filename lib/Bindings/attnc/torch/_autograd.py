"""Runs a graph under autograd, with the forward and the backward kernel that the compiler derives.

Both passes are custom ops that carry the graph's text, so torch.compile traces through them.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnc
from attnc.torch._formulas import LOADED_KERNELS, target_of
from attnc.torch._operands import as_tensor, run_for_each

Shape = tuple[int, ...]
#: Computes a graph's results from its arguments in PyTorch.
Formula = Callable[..., Sequence[Tensor]]

_KEPT_SHAPES = 4096


class Derivative(NamedTuple):
    """The gradients of some results of a graph with respect to some arguments, by their places."""

    graph: str
    device: torch.device
    wrt: Sequence[int]
    of: Sequence[int]
    require_fusion: bool = False

    def load(self) -> attnc.Gradient:
        target = target_of(self.device)
        return _load(self.graph, target, tuple(self.wrt), tuple(self.of), self.require_fusion)


@lru_cache(LOADED_KERNELS)
def _load(graph: str, target: str, wrt: Shape, of: Shape, require_fusion: bool) -> attnc.Gradient:
    return attnc.compile(
        graph, target=target, gradient=True, wrt=wrt, of=of, require_fusion=require_fusion
    )


def differentiate(
    graph: str,
    arguments: Sequence[Any],
    results: Sequence[Tensor],
    of: Sequence[int] | None = None,
) -> list[Tensor]:
    """The results of a graph, with gradients for each of its arguments that needs one.

    Args:
        arguments: Tensors, and Python's numbers. A float may be a tensor of rank 0 on the host.
        results: Tensors that have the results' sizes, strides and device. They are not written.
        of: The results that have gradients, by default all.
    """
    wrt = [i for i, x in enumerate(arguments) if isinstance(x, Tensor) and x.requires_grad]
    derivative = Derivative(graph, results[0].device, wrt, of or [*range(len(results))])
    return record(derivative, arguments, results)


def record(
    derivative: Derivative,
    arguments: Sequence[Any],
    results: Sequence[Tensor],
    formula: Formula | None = None,
) -> list[Tensor]:
    """As `differentiate`. With a `formula`, PyTorch gives the derivatives after the first."""
    arguments = [as_tensor(x) if isinstance(x, (float, torch.SymFloat)) else x for x in arguments]
    layouts = [_layout_of(x) for x in results]
    layouts += map(_dense, _foresee_extras(derivative, arguments, results))
    return list(_Forward.apply(_Call(derivative, layouts, formula), *arguments)[: len(results)])


# Sizes. Beside the graph's results, the forward kernel has extra outputs for the backward one.


def _layout_of(tensor: Tensor) -> list[int]:
    return [*tensor.shape, *tensor.stride()]


def _dense(shape: Sequence[int]) -> list[int]:
    return [*shape, *(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))]


def _example(size: Any) -> int:
    """Unlike int(), this does not tie what torch.compile makes to a size."""
    if isinstance(size, int):
        return size
    return 2 if size.node.hint is None else int(size.node.hint)


def _output_shapes(derivative: Derivative, arguments: Sequence[Any]) -> list[Shape]:
    sizes = [
        tuple(map(_example, x.shape)) if torch.is_tensor(x) else _example(x) for x in arguments
    ]
    return _ask_shapes(derivative.load().forward, derivative.device, tuple(sizes))


@lru_cache(_KEPT_SHAPES)
def _ask_shapes(kernel: attnc.Kernel, device: torch.device, sizes: tuple[Any, ...]) -> list[Shape]:
    def stand_in(input: attnc.Parameter, size: Any) -> Any:
        if input.is_scalar:  # No size depends on a float.
            return 0.5 if "float" in input.dtype else size
        return torch.empty((), dtype=getattr(torch, input.dtype), device=device).expand(size)

    # A new thread is free of the caller's modes, under which tensors may be fake.
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(lambda: kernel.output_shapes(*map(stand_in, kernel.inputs, sizes)))
        return asked.result()


def _foresee_extras(
    derivative: Derivative, arguments: Sequence[Any], results: Sequence[Tensor]
) -> list[list[int]]:
    """Under torch.compile, a size is taken to be that symbol which now has its value.

    If a later call proves that wrong, its backward pass runs the forward kernel again.
    """
    tensors = [x for x in (*results, *arguments) if isinstance(x, Tensor)]
    outputs, shapes = derivative.load().forward.outputs, _output_shapes(derivative, arguments)
    extras = []
    for output, shape in list(zip(outputs, shapes, strict=True))[len(results) :]:
        symbols = [size for x in tensors for size in x.shape if isinstance(size, torch.SymInt)]
        extras.append(list(shape))
        for axis, size in enumerate(shape):
            alike = [i for i, symbol in enumerate(symbols) if _example(symbol) == size]
            if alike and output.shape[axis] is None:
                extras[-1][axis] = symbols.pop(alike[0])
    return extras


def _holds(tensor: Tensor, shape: Shape) -> bool:
    return bool(tensor.numel() == math.prod(shape))


# The ops.


def _allocate(
    outputs: Sequence[attnc.Parameter], layouts: Iterable[int], device: torch.device
) -> list[Tensor]:
    numbers, tensors = iter(layouts), []
    for output in outputs:
        sizes, strides = (list(itertools.islice(numbers, len(output.shape))) for _ in range(2))
        dtype = getattr(torch, output.dtype)
        tensors.append(torch.empty_strided(sizes, strides, dtype=dtype, device=device))
    return tensors


def _invoke(op: Any, derivative: Derivative, layouts: list[list[int]], *inputs: Any) -> Any:
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    integers = [x for x in inputs if not isinstance(x, Tensor)]
    return tuple(op(*derivative, tensors, integers, [x for layout in layouts for x in layout]))


def _interleave(kernel: attnc.Kernel, tensors: list[Tensor], integers: list[int]) -> list[Any]:
    ahead = {False: iter(tensors), True: iter(integers)}
    return [next(ahead[x.is_scalar and "float" not in x.dtype]) for x in kernel.inputs]


def _run_forward(*operands: Any) -> list[Tensor]:
    derivative, (tensors, integers, layouts) = Derivative(*operands[:-3]), operands[-3:]
    kernel = derivative.load().forward
    arguments = _interleave(kernel, tensors, integers)
    outputs = _allocate(kernel.outputs, layouts, derivative.device)
    pairs = zip(outputs, _output_shapes(derivative, arguments), strict=True)
    kernel(*arguments, out=[x.view(n) if _holds(x, n) else x.new_empty(n) for x, n in pairs])
    return outputs


def _run_backward(*operands: Any) -> list[Tensor]:
    derivative, (tensors, integers, layouts) = Derivative(*operands[:-3]), operands[-3:]
    gradient = derivative.load()
    inputs, count = _interleave(gradient.backward, tensors, integers), len(gradient.forward.inputs)
    arguments, cotangents = inputs[:count], inputs[count + len(gradient.saved) :]
    shapes = _output_shapes(derivative, arguments)
    pairs = [(x, shapes[i]) for x, i in zip(inputs[count:], gradient.saved, strict=False)]
    if all(itertools.starmap(_holds, pairs)):
        saved = [x.reshape(shape) for x, shape in pairs]
    else:
        layout = [x for shape in shapes for x in _dense(shape)]
        again = _allocate(gradient.forward.outputs, layout, derivative.device)
        gradient.forward(*arguments, out=again)
        saved = [again[i] for i in gradient.saved]
    outputs = _allocate(gradient.backward.outputs, layouts, derivative.device)
    gradient.backward(*arguments, *saved, *cotangents, out=outputs)
    return outputs


def _run_fake(name: str, *operands: Any) -> list[Tensor]:
    derivative = Derivative(*operands[:-3])
    return _allocate(getattr(derivative.load(), name).outputs, operands[-1], derivative.device)


_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
for _name, _run in ("forward", _run_forward), ("backward", _run_backward):
    _LIBRARY.define(
        f"{_name}(str graph, Device device, int[] wrt, int[] of, bool require_fusion,"
        " Tensor[] tensors, SymInt[] integers, SymInt[] layouts) -> Tensor[]",
        tags=[torch.Tag.flexible_layout],
    )
    _op = getattr(torch.ops.attnc, _name).default
    _LIBRARY.impl(_op, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, partial(_run_fake, _name), lib=_LIBRARY)
    torch.library.register_vmap(_op, partial(run_for_each, _op), lib=_LIBRARY)


# Autograd.


@dataclass
class _Call:
    derivative: Derivative
    #: The sizes and then the strides of each output.
    layouts: list[list[int]]
    formula: Formula | None


class _Forward(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *arguments: Any) -> Any:
        return _invoke(torch.ops.attnc.forward.default, call.derivative, call.layouts, *arguments)

    @staticmethod
    def setup_context(context: Any, inputs: Any, outputs: Any) -> None:
        context.call, *arguments = inputs
        derivative = context.call.derivative
        context.integers = {i: x for i, x in enumerate(arguments) if not isinstance(x, Tensor)}
        context.models = [(outputs[i].shape, outputs[i].dtype) for i in derivative.of]
        tensors = [x if isinstance(x, Tensor) else None for x in arguments]
        context.save_for_backward(*tensors, *(outputs[i] for i in derivative.load().saved))
        constants = [x for i, x in enumerate(outputs) if i not in derivative.of]
        context.mark_non_differentiable(*constants)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> Any:
        derivative, formula = context.call.derivative, context.call.formula
        count = len(derivative.load().forward.inputs)
        cotangents = [given[i] for i in derivative.of]
        if all(x is None for x in cotangents):
            return (None,) * (1 + count)
        for i, (shape, dtype) in enumerate(context.models):
            if cotangents[i] is None:
                cotangents[i] = torch.zeros((), dtype=dtype, device=derivative.device).expand(shape)
        inputs = [context.integers.get(i, x) for i, x in enumerate(context.saved_tensors)]

        if formula and torch.is_grad_enabled():
            found = _by_formula(derivative, formula, inputs[:count], cotangents)
        else:
            layouts = [_layout_of(torch.empty_like(inputs[i])) for i in derivative.wrt]
            run = partial(_invoke, torch.ops.attnc.backward.default, derivative, layouts)
            found = first_order(run, [*inputs, *cotangents])
        gradients: list[Tensor | None] = [None] * count
        for i, x in zip(derivative.wrt, found, strict=True):
            gradients[i] = x if x is None else x.to(inputs[i].device)
        return None, *gradients


def first_order(run: Callable[..., Sequence[Tensor]], inputs: Sequence[Any]) -> Sequence[Tensor]:
    """Runs a backward pass, whose results raise an error if they are differentiated in turn.

    `once_differentiable` would take them for constants whenever the cotangents are.
    """
    return _Backward.apply(run, *inputs) if torch.is_grad_enabled() else run(*inputs)


class _Backward(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(run: Callable[..., Sequence[Tensor]], *inputs: Any) -> Any:
        return tuple(run(*inputs))

    @staticmethod
    def setup_context(context: Any, inputs: Any, outputs: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        raise NotImplementedError(
            "attnc's kernels have no second derivative; under attnc.jit, the plain formula has one"
        )


def _by_formula(
    derivative: Derivative, formula: Formula, arguments: list[Any], cotangents: list[Any]
) -> Sequence[Tensor | None]:
    # Views tell apart two arguments that are one tensor.
    wanted = {i: arguments[i].view_as(arguments[i]) for i in derivative.wrt}
    results = formula(*[wanted.get(i, x) for i, x in enumerate(arguments)])
    pairs = zip([results[i] for i in derivative.of], cotangents, strict=True)
    total = sum((x * cotangent).sum() for x, cotangent in pairs)
    sources = {i: x for i, x in wanted.items() if x.requires_grad}
    found = torch.autograd.grad(total, sources, create_graph=True, allow_unused=True)
    return [found.get(i) for i in derivative.wrt]
