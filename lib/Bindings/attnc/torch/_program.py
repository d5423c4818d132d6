"""A score_mod and a mask_mod as ATen ops on one score, and what they make of all the scores.

A program is JSON, so that a custom op can take it, and torch.compile's caches can key on it.
"""

import itertools
import json
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from attnc.torch._formulas import Form
from attnc.torch._translator.scalars import MAX_SIZE

#: Where a result lives does not change its value.
_IGNORED = {"device", "layout", "memory_format", "non_blocking", "pin_memory"}
_UNTAGGED_POINTWISE = {"aten._to_copy.default", "aten.full_like.default", "aten.alias.default"}
_LISTS = {"natural": "integer", "negative": "integer"}


def write(module: fx.GraphModule, kinds: list[str], tables: list[list[int | None]]) -> str:
    """`kinds` describes the module's inputs, and `tables` has None for each size that may vary."""
    module.graph.eliminate_dead_code()
    *nodes, output = module.graph.nodes
    places = {node: {"step": place} for place, node in enumerate(nodes)}
    steps: list[Any] = []
    counts: Counter[str] = Counter()
    for place, node in enumerate(nodes):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), places.get)
        kwargs = {key: x for key, x in kwargs.items() if key not in _IGNORED}
        if node.op == "placeholder":
            name, group = kinds[place], _LISTS.get(kinds[place], kinds[place])
            args = [counts[group]]
            counts[group] += 1
        elif node.op == "get_attr":
            name, args = "constant", [getattr(module, node.target).tolist()]
        else:
            name = "getitem" if node.target is operator.getitem else str(node.target)
        steps.append([name, getattr(node.meta.get("val"), "dtype", None), args, kwargs])
    results = fx.node.map_arg(output.args[0], places.get)
    fields = {"tables": tables, "steps": steps, "results": results}
    return json.dumps(fields, default=lambda dtype: {"dtype": str(dtype).removeprefix("torch.")})


class Program:
    def __init__(self, text: str) -> None:
        fields = json.loads(text, object_hook=_revive)
        self._tables, self._steps, self._results = (
            fields[name] for name in ("tables", "steps", "results")
        )

    def forms(self, outer: Sequence[str]) -> dict[str, Form | type]:
        """Of its tensors, with the `outer` dimensions in front, its integers and its floats."""
        dtypes = [dtype for name, dtype, *_ in self._steps if name == "tensor"]
        forms: dict[str, Form | type] = {}
        for index, (dtype, sizes) in enumerate(zip(dtypes, self._tables, strict=True)):
            own = [f"size{index}.{axis}" if n is None else n for axis, n in enumerate(sizes)]
            forms[f"tensor{index}"] = Form(dtype, (*outer, *own))
        groups = Counter(_LISTS.get(name, name) for name, *_ in self._steps)
        for group, kind in (("integer", int), ("float", float)):
            forms |= {f"{group}{index}": kind for index in range(groups[group])}
        return forms

    def apply(
        self, scores: Tensor, inputs: Sequence[Any], origin: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """The new scores, and the mask if any. `origin` is the first query's and key's position."""
        first_float = len(inputs) - sum(name == "float" for name, *_ in self._steps)
        tensors, integers = inputs[: len(self._tables)], inputs[len(self._tables) : first_float]
        each = _EachScore(scores)
        point = each.coordinates[-4:]
        for axis, first in enumerate(origin, start=2):
            point[axis] = point[axis] + _bounded("natural", first)
        given = {"argument": [scores, *point, *point], "float": inputs[first_float:]}
        given |= {"tensor": [_Table(x) for x in tensors], "integer": integers}
        values: list[Any] = []

        def resolve(x: Any) -> Any:
            return map_aggregate(x, lambda y: values[y.step] if isinstance(y, _Use) else y)

        for name, dtype, args, kwargs in self._steps:
            if (group := _LISTS.get(name, name)) in given:
                values.append(_bounded(name, given[group][args[0]]))
            else:
                values.append(each.compute(name, dtype, resolve(args), resolve(kwargs)))
        score, keep = map(each.read, resolve(self._results))
        return scores if score is None else score.to(scores.dtype).expand_as(scores), keep


class _Use:
    def __init__(self, step: int) -> None:
        self.step = step


class _Table:
    """An input, whose dimensions are the outer ones and then its own."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _revive(fields: dict[str, Any]) -> Any:
    if isinstance(fields.get("dtype"), str):
        return getattr(torch, fields["dtype"])
    return _Use(fields["step"]) if set(fields) == {"step"} else fields


def _refusal(name: str) -> NotImplementedError:
    return NotImplementedError(f"attnc cannot compile '{name}' in a score_mod or mask_mod")


def _bounded(kind: str, value: Any) -> Any:
    """The bounds always hold. Stating them lets the compiler compute in 32 bits."""
    if kind not in _LISTS:
        return value
    low, high = (0, MAX_SIZE) if kind == "natural" else (-MAX_SIZE, 0)
    return torch.sym_min(torch.sym_max(value, low), high)


class _EachScore:
    """Computes an op for every score at once.

    A value has the dimensions of the scores, with size 1 where it does not vary, and then its own.
    """

    def __init__(self, scores: Tensor) -> None:
        self._rank = scores.dim()
        self.coordinates = [_count(n, axis, self._rank) for axis, n in enumerate(scores.shape)]

    def compute(self, name: str, dtype: torch.dtype | None, args: Any, kwargs: Any) -> Any:
        value = self._compute(name, dtype, args, kwargs)
        # PyTorch promotes a value of rank 0 by rules of its own.
        return value.to(dtype) if dtype and isinstance(value, Tensor) else value

    def read(self, value: Any) -> Any:
        return self._index(value, []) if isinstance(value, _Table) else value

    def _compute(self, name: str, dtype: torch.dtype | None, args: Any, kwargs: Any) -> Any:
        if name == "constant":
            return torch.tensor(args[0], dtype=dtype)[(None,) * self._rank]
        if name == "getitem":
            return args[0][args[1]]
        if name == "aten._local_scalar_dense.default":
            return self.read(args[0])
        if name == "aten.index.Tensor":
            return self._index(args[0], [self.read(x) for x in args[1]])
        if name == "aten.select.int" and isinstance(args[2], Tensor):
            value = self.read(args[0])
            return self._index(value, [*[None] * (args[1] % (value.dim() - self._rank)), args[2]])
        if name.count(".") != 2:
            raise _refusal(name)
        op = operator.attrgetter(name)(torch.ops)
        call = map_aggregate((args, kwargs), self.read)
        operands: list[Tensor] = []
        map_aggregate(call, lambda x: operands.append(x) if isinstance(x, Tensor) else None)

        def apply(*tensors: Tensor) -> Any:
            rest = iter(tensors)
            args, kwargs = map_aggregate(call, lambda x: next(rest) if isinstance(x, Tensor) else x)
            return op(*args, **kwargs)

        if not operands:
            return apply()[(None,) * self._rank]
        if torch.Tag.pointwise in op.tags or name in _UNTAGGED_POINTWISE:
            rank = max(x.dim() for x in operands)
            return apply(*[self._with_rank(x, rank) for x in operands])
        sizes = torch.broadcast_shapes(*[x.shape[: self._rank] for x in operands])
        for _ in sizes:
            apply = torch.vmap(apply)
        try:
            return apply(*[x.expand(*sizes, *x.shape[self._rank :]) for x in operands])
        except RuntimeError as error:
            raise _refusal(name) from error

    def _with_rank(self, value: Tensor, rank: int) -> Tensor:
        for _ in range(rank - value.dim()):
            value = value.unsqueeze(self._rank)
        return value

    def _index(self, value: _Table | Tensor, indices: list[Tensor | None]) -> Tensor:
        if isinstance(value, _Table):
            return self._look_up(value.tensor, self.coordinates[:-4], indices)
        varies = [not isinstance(size, int) or size != 1 for size in value.shape[: self._rank]]
        if all(varies[-2:]) and all(x is None or x.dim() == self._rank for x in indices):
            return self._select(value, indices)
        tensor = value[tuple(slice(None) if x else 0 for x in varies)]
        return self._look_up(tensor, list(itertools.compress(self.coordinates, varies)), indices)

    def _select(self, value: Tensor, indices: list[Tensor | None]) -> Tensor:
        """A row for each score would have to be stored to be looked up in, but not to be summed."""
        for axis, index in reversed(list(enumerate(indices, start=self._rank))):
            if index is not None:
                count, rank = value.shape[axis], value.dim()
                place = torch.arange(count)[index]  # This wraps it, and checks it.
                is_there = _count(count, axis, rank) == place[(..., *[None] * (rank - self._rank))]
                value = value.masked_fill(~is_there, 0).sum(axis).to(value.dtype)
        return value

    def _look_up(self, table: Tensor, outer: list[Tensor], indices: list[Tensor | None]) -> Tensor:
        """Gives every dimension an index, so that each element is one read of the table."""
        if not table.dim():
            return table[(None,) * self._rank]
        sizes = table.shape[len(outer) :]
        given = {axis: x for axis, x in enumerate(indices) if x is not None}
        index_rank = max((x.dim() for x in given.values()), default=self._rank)
        rank = index_rank + len(sizes) - len(given)
        # As in NumPy, the dimensions of the indices come first unless they are neighbours.
        before = min(given) if given and max(given) - min(given) < len(given) else 0
        places = iter([*range(self._rank, self._rank + before), *range(index_rank + before, rank)])
        complete = [self._with_rank(x, rank) for x in outer]
        for axis, size in enumerate(sizes):
            if axis in given:
                x = self._with_rank(given[axis], index_rank + before)
                complete.append(x[(..., *[None] * (rank - x.dim()))])
            else:
                complete.append(_count(size, next(places), rank))
        return torch.ops.aten.index(table, complete)


def _count(size: int, axis: int, rank: int) -> Tensor:
    return torch.arange(size)[(None,) * axis + (slice(None),) + (None,) * (rank - 1 - axis)]
