"""The steps of a score_mod or mask_mod."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from attnc.torch._translator import pointwise
from attnc.torch._translator.scalars import Scalar


@dataclass(frozen=True)
class Use:
    """The result of an earlier step."""

    step: int


class Step(NamedTuple):
    name: str
    #: None for one of Python's numbers.
    dtype: torch.dtype
    #: What its operands are converted to. It is `dtype`, except in a comparison.
    common: torch.dtype
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Table:
    """A tensor, and the indices that it has been given so far."""

    name: str
    type: str
    element: str
    dtype: torch.dtype
    rank: int
    indices: tuple[str, ...] = ()


class Operation(pointwise.Operation):
    def index(self, table: Table, indices: list[Scalar]) -> Table | Scalar:
        e = self.e
        for x in indices:
            if x.low < 0:
                axis = e.line(f"arith.constant {len(table.indices)} : index")
                size = e.line(f"tensor.dim {table.name}, {axis} : {table.type}")
                count = e.emit(f"arith.index_cast {size} : index to i64", torch.int64)
                x = e.select(e.compare("lt", x, 0), e.apply("arith.addi", x, count), x)
            place = e.line(f"arith.index_cast {x.name} : i64 to index")
            table = replace(table, indices=(*table.indices, place))
        if len(table.indices) < table.rank:
            return table
        element = e.line(f"tensor.extract {table.name}[{', '.join(table.indices)}] : {table.type}")
        return e.widen(element, table.element, table.dtype)


OPERATIONS = pointwise.OPERATIONS | {
    **dict.fromkeys(["clone", "alias"], lambda o, x: x),
    **dict.fromkeys(["full", "full_like", "copy"], lambda o, shape, value: value),
    "local_scalar_dense": lambda o, x: replace(x, is_number=True),
    "index": Operation.index,
}
