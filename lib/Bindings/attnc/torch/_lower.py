"""Lowers the record of a score_mod and a mask_mod to a program of ATen ops, with make_fx.

PyTorch thereby decides what each call means and which type it has.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from attnc.torch._lookups import Table, as_table, count_before, read
from attnc.torch._program import write
from attnc.torch._translator.decompositions import decompositions
from attnc.torch._translator.ops import normalize, normalize_plainly, product
from attnc.torch._translator.tracing import TRACING

aten = torch.ops.aten

_KEPT_PROGRAMS = 4096
_Result = TypeVar("_Result")


class Input(NamedTuple):
    #: "argument" or "tensor"; or, for one of Python's numbers, "float", "integer", or "natural" or
    #: "negative" for an integer that is no larger than a size.
    kind: str
    dtype: torch.dtype
    rank: int = 0


#: A function, its arguments, and its keyword arguments.
Step = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]
Steps = tuple[Input | Step, ...]
Shapes = tuple[tuple[int, ...], ...]

#: For each record, its programs and the (tensor, dimension, size) that each holds for.
_programs: dict[object, list[tuple[str, list[tuple[int, int, int]]]]] = {}


def program_of(steps: Steps, results: Any, tensors: Sequence[Tensor]) -> str:
    key = (steps, results, torch.get_default_dtype())
    known = _programs.get(key, [])
    for program, sizes in known:
        if all(tensors[index].shape[axis] == size for index, axis, size in sizes):
            return program
    program, whole = _on_own_thread(_lower, steps, results, _likely_shapes(tensors))
    sizes = [
        (i, axis, int(tensors[i].shape[axis])) for i, axes in enumerate(whole) for axis in axes
    ]
    if len(_programs) >= _KEPT_PROGRAMS:
        _programs.clear()
    _programs[key] = [*known, (program, sizes)]
    return program


def describe(steps: Steps, tensors: Sequence[Tensor], exact: bool) -> tuple[Any, torch.Size]:
    """The dtype and the shape of the last step."""
    shapes = tuple(tuple(map(int, x.shape)) for x in tensors) if exact else _likely_shapes(tensors)
    return _describe(steps, shapes, torch.get_default_dtype())


def _on_own_thread(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """A new thread is free of the caller's modes, such as autocast or torch.compile's tracing."""
    with TRACING, ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def _likely_shapes(tensors: Sequence[Tensor]) -> Shapes:
    """Unlike int(), this does not tie what torch.compile makes to a size."""
    return tuple(
        tuple(n if isinstance(n, int) else n.node.hint or 2 for n in tensor.shape)
        for tensor in tensors
    )


@functools.lru_cache(_KEPT_PROGRAMS)
def _describe(steps: Steps, shapes: Shapes, default: torch.dtype) -> tuple[Any, torch.Size]:
    found = []

    def look(*examples: Tensor) -> None:
        value = read(_Replay(steps, examples).values[-1])
        is_tensor = isinstance(value, Tensor)
        found.append((value.dtype, value.shape) if is_tensor else (None, (len(value),)))

    _on_own_thread(_trace, look, steps, shapes)
    return found[0]


class _Replay:
    """Takes the steps on examples of their inputs."""

    def __init__(self, steps: Steps, examples: Sequence[Tensor]) -> None:
        self.values: list[Any] = []
        #: For each tensor, the dimensions that are not only indexed.
        self.whole: list[set[int]] = []
        inputs = iter(examples)
        for step in steps:
            is_input = isinstance(step, Input)
            self.values.append(self._input(step, next(inputs)) if is_input else self._call(*step))

    def _input(self, input: Any, example: Tensor) -> Any:
        if input.kind == "tensor":
            self.whole.append(set())
            return Table(example, {}, self.whole[-1]) if input.rank else example.clone()
        # item() gives a symbol, which PyTorch promotes as it does Python's numbers.
        return example.clone() if input.kind == "argument" else example.item()

    def _call(self, target: Any, operands: Any, named: Any) -> Any:
        if target is count_before:
            return count_before(*[self._keeping_table(x) for x in operands])
        if target is operator.getitem or target is Tensor.__getitem__:
            return as_table(self._keeping_table(operands[0]))[self.value_of(operands[1])]
        return target(*map(self.value_of, operands), **{k: self.value_of(x) for k, x in named})

    def _keeping_table(self, operand: Any) -> Any:
        return self.values[operand] if isinstance(operand, int) else self.value_of(operand)

    def value_of(self, operand: Any) -> Any:
        if isinstance(operand, int):
            # The step keeps what was read, since that may be changed in place.
            value = self.values[operand]
            if isinstance(value, Table):
                self.values[operand] = value.read().clone()
            return self.values[operand]
        kind, content = operand
        if kind in (tuple, list):
            return kind(map(self.value_of, content))
        if kind is slice:
            return slice(*map(self.value_of, content))
        if isinstance(content, torch.device):
            return torch.device("cpu")  # That is where the examples are.
        return float.fromhex(content) if kind is float else content


def _multiply(lhs: Tensor, rhs: Tensor) -> Tensor:
    """A product for each score is small. As a sum, it stays inside the attention."""
    wide = torch.promote_types(lhs.dtype, torch.float32) if lhs.is_floating_point() else lhs.dtype
    return (lhs.to(wide).unsqueeze(-1) * rhs.to(wide).unsqueeze(-3)).sum(-2).to(lhs.dtype)


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return aten.index(x, [*[None] * (dim % x.dim()), index.view(-1)])


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    places = list(torch.meshgrid(*map(torch.arange, index.shape), indexing="ij"))
    places[dim] = index
    return aten.index(x, places)


def _concatenate(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts, start = [x for x in parts if x.numel()], 0
    places = torch.arange(sum(x.shape[dim] for x in parts))
    along = places.view(-1, *[1] * (parts[0].dim() - 1 - dim % parts[0].dim()))
    whole = parts[0]
    for part in parts:
        count = part.shape[dim]
        if count > 1:
            part = _index_select(part, dim, (places - start).clamp(0, count - 1))
        whole, start = torch.where(along >= start, part, whole) if start else part, start + count
    return whole.clone()


#: Ops that have no good form for all the scores at once, in terms of those that do.
_SIMPLER = {
    **dict.fromkeys([aten.mm.default, aten.bmm.default, product], _multiply),
    aten.index_select.default: _index_select,
    aten.cat.default: _concatenate,
    aten.gather.default: _gather,
    aten.embedding.default: lambda table, index, *_: aten.index(table, [index]),
    normalize: normalize_plainly,
}


def _trace(function: Any, steps: Steps, shapes: Shapes) -> torch.fx.GraphModule:
    sizes = iter(shapes)
    examples = [
        # Only its shape is used, so one element will do.
        torch.empty((), dtype=x.dtype).expand(next(sizes) if x.kind == "tensor" else ())
        for x in steps
        if isinstance(x, Input)
    ]
    # A program then has no op that writes in place.
    pure = torch.func.functionalize(function, remove="mutations")
    return make_fx(pure, decompositions() | _SIMPLER, tracing_mode="fake")(*examples)


def _lower(steps: Steps, results: Any, shapes: Shapes) -> tuple[str, list[set[int]]]:
    whole: list[set[int]] = []

    def evaluate(*examples: Tensor) -> list[Any]:
        replay = _Replay(steps, examples)
        score, keep = map(_as_scalar, replay.value_of(results))
        if keep is not None and keep.dtype != torch.bool:
            raise TypeError(f"a mask_mod must return a boolean, not {keep.dtype}")
        whole.extend(replay.whole)
        return [score, keep]

    module = _trace(evaluate, steps, shapes)
    forms = [
        [size if axis in axes else None for axis, size in enumerate(shape)]
        for shape, axes in zip(shapes, whole, strict=True)
    ]
    return write(module, [x.kind for x in steps if isinstance(x, Input)], forms), whole


def _as_scalar(result: Any) -> Tensor | None:
    if not isinstance(result, Tensor):
        return None if result is None else torch.full((), result)
    if result.numel() != 1:
        raise TypeError(f"a score_mod or mask_mod returns a tensor of rank {result.dim()}")
    return result.reshape(()) if result.dim() else result
