"""A score_mod and a mask_mod as ATen ops on one score, and what they make of all the scores.

A program is JSON, so that a custom op can take it, and torch.compile's caches can key on it.
"""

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

    def apply(self, scores: Tensor, inputs: Sequence[Any]) -> tuple[Tensor | None, Tensor | None]:
        """The new scores and the mask, if any, each of which broadcasts to the scores."""
        first_float = len(inputs) - sum(name == "float" for name, *_ in self._steps)
        tensors, integers = inputs[: len(self._tables)], inputs[len(self._tables) : first_float]
        each = _EachScore(scores)
        given = {"argument": [scores, *each.coordinates[-4:] * 2], "float": inputs[first_float:]}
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
        return score, keep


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
        return self._look_up(value, []) if isinstance(value, _Table) else value

    def _compute(self, name: str, dtype: torch.dtype | None, args: Any, kwargs: Any) -> Any:
        if name == "constant":
            return torch.tensor(args[0], dtype=dtype)[(None,) * self._rank]
        if name == "getitem":
            return args[0][args[1]]
        if name == "aten._local_scalar_dense.default":
            return self.read(args[0])
        if name == "aten.index.Tensor" and isinstance(args[0], _Table):
            indices = [self.read(x) for x in args[1]]
            if all(x is None or x.dim() == self._rank for x in indices):
                return self._look_up(args[0], indices)
        if name.count(".") != 2:
            raise NotImplementedError(f"attnc cannot compile {name} in a score_mod or mask_mod")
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
        return apply(*[x.expand(*sizes, *x.shape[self._rank :]) for x in operands])

    def _with_rank(self, value: Tensor, rank: int) -> Tensor:
        for _ in range(rank - value.dim()):
            value = value.unsqueeze(self._rank)
        return value

    def _look_up(self, table: _Table, indices: list[Tensor | None]) -> Tensor:
        """Gives every dimension an index, so that each element is one read of the table."""
        tensor = table.tensor
        if not tensor.dim():
            return tensor[(None,) * self._rank]
        given = [*self.coordinates[:-4], *indices]
        given += [None] * (tensor.dim() - len(given))
        rank = self._rank + sum(x is None for x in given)
        own = iter(range(self._rank, rank))
        complete = [
            _count(size, next(own), rank) if x is None else self._with_rank(x, rank)
            for x, size in zip(given, tensor.shape, strict=True)
        ]
        return torch.ops.aten.index(tensor, complete)


def _count(size: int, axis: int, rank: int) -> Tensor:
    return torch.arange(size)[(None,) * axis + (slice(None),) + (None,) * (rank - 1 - axis)]
