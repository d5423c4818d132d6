"""Spells a program of ATen ops as one block of MLIR's scalar arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from attnc.torch._aten import OPERATIONS, Operation, Step, Table, Use
from attnc.torch._translator.scalars import MAX_SIZE, Emitter, Scalar

#: Besides conversions and comparisons, these turn a small error into a large one.
_SENSITIVE = {"floor", "ceil", "trunc", "round", "sign", "floor_divide", "fmod", "remainder"}
_SENSITIVE |= {"sin", "cos", "tan"}


@dataclass(frozen=True)
class Inputs:
    """What the tensors and numbers that a program reads are called in the graph."""

    tables: Sequence[Table]
    integers: Sequence[str]
    floats: Sequence[str]


def _operands(step: Step) -> list[int]:
    values = [*step.args, *step.kwargs.values()]
    values += [x for value in values if isinstance(value, list) for x in value]
    return [value.step for value in values if isinstance(value, Use)]


def _find_exact(steps: list[Step]) -> set[int]:
    """The steps whose last bit can show in the result."""
    exact: set[int] = set()
    for place, step in reversed(list(enumerate(steps))):
        is_coarse = step.dtype not in (torch.float32, torch.float64)
        if place in exact or is_coarse or step.name in _SENSITIVE or "rounding_mode" in step.kwargs:
            exact.update(_operands(step))
    return exact


def _input(e: Emitter, step: Step, inputs: Inputs) -> Scalar | Table:
    index, rank = step.args
    if step.name == "tensor":
        table = inputs.tables[index]
        return table if rank else Operation(e, step.common, False).index(table, [])
    if step.name == "float":
        return Scalar(inputs.floats[index], torch.float64)
    x = Scalar(inputs.integers[index], torch.int64)
    if step.name == "integer":
        return x
    # The bounds always hold. Stating them lets the compiler compute in 32 bits.
    low, high = (0, MAX_SIZE) if step.name == "natural" else (-MAX_SIZE, 0)
    return e.bounded(e.apply("arith.minsi", e.apply("arith.maxsi", x, low), high), [low, high])


def translate(
    e: Emitter, steps: list[Step], arguments: Mapping[int, Scalar], inputs: Inputs
) -> Scalar:
    exact = _find_exact(steps)
    values: list[Any] = []

    def resolve(x: Any) -> Any:
        return values[x.step] if isinstance(x, Use) else x

    for place, step in enumerate(steps):
        if step.name == "argument":
            values.append(arguments[step.args[0]])
            continue
        if step.name not in OPERATIONS:
            values.append(_input(e, step, inputs))
            continue
        args, kwargs = map_aggregate((step.args, step.kwargs), resolve)
        try:
            value = OPERATIONS[step.name](
                Operation(e, step.common, place in exact), *args, **kwargs
            )
        except NotImplementedError as error:
            raise TypeError(f"'{step.name}' in a score_mod or mask_mod: {error}") from None
        is_tensor = step.dtype is not None and not isinstance(value, Table)
        values.append(e.convert(value, step.dtype) if is_tensor else value)
    result: Scalar = values[-1]
    return result
