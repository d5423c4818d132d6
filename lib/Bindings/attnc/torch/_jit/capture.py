"""Finds the most general trace of a call that is still right, and the sizes that it holds for.

A symbol is not quite a number: `isinstance` tells them apart, and PyTorch takes a symbolic size
to be 2 or more. So each trace is compared with a rehearsal, which has the numbers themselves.
"""

import logging
import math
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from attnc.torch._jit.call import Call, numbers_of
from attnc.torch._jit.obstacles import Failure, NeedsData, Obstacle
from attnc.torch._jit.partition import specialize
from attnc.torch._jit.plan import evaluator, is_formula
from attnc.torch._jit.trees import Form
from attnc.torch._translator.detaching import HiddenWrite
from attnc.torch._translator.function import Size, Source
from attnc.torch._translator.graph import expression_of, find_obstacle, name_of
from attnc.torch._translator.scalars import MAX_SIZE
from attnc.torch._translator.tracing import Tracer, is_in_place, is_plumbing, is_write

#: A leaf's place, and one of its axes.
Axis = tuple[int, int]
#: Tests `numbers_of` the leaves of a call.
Guard = Callable[[Sequence[Any]], bool]


class _Log(list[Any]):
    """The functions that were called, with their arguments and the shapes of their results."""

    def __init__(self) -> None:
        self.has_empty_tensor = False
        self._tensors: dict[int, tuple[int, Tensor]] = {}

    def note(self, function: Any, arguments: Any, result: Any) -> None:
        results = result if isinstance(result, (tuple, list)) else [result]
        if result is None or any(isinstance(x, Tensor) for x in results):
            self.add([function, arguments])
            self._tensors |= {id(x): (len(self), x) for x in results if isinstance(x, Tensor)}
            self.add(result)

    def add(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.append(self._tensors.setdefault(id(value), (len(self), value))[0])
            self.add([value.dtype, *value.shape])
            self.has_empty_tensor |= any(type(size) is int and not size for size in value.shape)
        elif isinstance(value, (tuple, list, dict, slice)):
            parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
            self.append(len(parts))
            for part in parts.items() if isinstance(parts, dict) else parts:
                self.add(part)
        else:
            self.append(expression_of(value))


def check_functional(graph: fx.Graph) -> None:
    """Raises an Obstacle unless each op's result follows from the values of its operands."""
    for node in graph.nodes:
        if is_in_place(node) or name_of(node).startswith(("as_strided", "sym_stride")):
            reason = f"'{name_of(node)}' depends on how a tensor is stored"
            raise Obstacle(reason, node.meta.get("source"))


class Symbols(IntEnum):
    """What a run has symbols for. Each level adds to the one before."""

    NONE = 0
    SIZES = 1
    NUMBERS = 2
    MATH = 3


class Run:
    """The function, run on stand-ins for a call's leaves. Of the sizes that are 1, only `ones`
    can be symbols.
    """

    def __init__(self, call: Call, level: Symbols, ones: Collection[Axis] = ()) -> None:
        self.tracer, self.log = Tracer(trains=bool(call.learned())), _Log()
        self.tracer.watch = self.log.note
        self.level = level
        self._call: Any = call
        self._inputs = []
        for place, leaf in enumerate(call.leaves):
            if not isinstance(leaf, Tensor):
                self._inputs.append(self.tracer.number(leaf) if level >= Symbols.NUMBERS else leaf)
                continue
            shape = [2 if (place, i) in ones else size for i, size in enumerate(leaf.shape)]
            is_dynamic = level >= Symbols.SIZES and not isinstance(leaf, torch.nn.Parameter)
            dynamic = [i for i, size in enumerate(shape) if size > 1 and is_dynamic]
            order = () if leaf.is_contiguous() else leaf.dim_order()
            self._inputs.append(self.tracer.tensor(leaf, shape, dynamic, order))
        #: One for each of `numbers_of` the leaves. Some are constants.
        self.symbols: list[Size] = [expression_of(x) for x in numbers_of(self._inputs)]
        sizes_alone = numbers_of([x for x in self._inputs if isinstance(x, Tensor)])
        self._dimensions = [x.node.expr for x in sizes_alone if isinstance(x, torch.SymInt)]
        for number in (x for x in self._inputs if isinstance(x, torch.SymInt)):
            # Leaves are within these bounds. The sign makes arithmetic on positions cheaper.
            bool(number <= MAX_SIZE if number >= 0 else number >= -MAX_SIZE)

    def _repeat(self, *leaves: Any) -> list[Any]:
        self.log.add(leaves)
        self.results: Form
        self.results, outputs = self._call.repeat(leaves, self.level >= Symbols.MATH)
        self.log.add([self.results, outputs])
        return list(outputs)

    def rehearse(self) -> "Run":
        self.tracer.rehearse(self._repeat, self._inputs)
        return self

    def trace(self) -> "Run":
        self.module: fx.GraphModule = self.tracer.trace(self._repeat, self._inputs)
        inputs = self.module.graph.find_nodes(op="placeholder")
        for place, name in self._call.names().items():
            inputs[place].meta["name"] = name
        self._call = None
        check_functional(self.module.graph)
        specialize(self.module.graph)
        # A translation may assume things of sizes too, so this comes before any guard.
        calls = [x for x in self.module.graph.nodes if x.op == "call_function" and not is_write(x)]
        calls = [x for x in calls if not is_formula(x, self.symbols)]
        #: Why each op has no translation, or None.
        self.reasons = {x: find_obstacle(x, self.tracer.sizes) for x in calls}
        return self

    def guard(self, allows_ones: bool = False) -> Guard:
        """Tests the numbers of a call for all that the run has assumed so far.

        PyTorch compares strides, which coincide where a size is 1. If it `allows_ones`, an
        inequality may hold with 2 in their place instead.
        """
        sizes, known = self.tracer.sizes, set(self.symbols)
        conditions = [guard.expr for guard in sizes.guards]
        conditions += [sympy.Eq(x, sizes.replace(x)) for x in self._dimensions]
        conditions += [x >= 2 for x in self._dimensions if not allows_ones]
        conditions = [x for x in conditions if x.free_symbols <= known and x is not sympy.true]
        evaluate = evaluator(self.symbols, conditions)
        constants = [(i, x) for i, x in enumerate(self.symbols) if not isinstance(x, sympy.Basic)]
        is_loose = [allows_ones and x.is_Relational and not x.is_Equality for x in conditions]
        is_size = [x in self._dimensions for x in self.symbols]

        def holds(numbers: Sequence[Any]) -> bool:
            if any(numbers[i] != x for i, x in constants):
                return False
            try:
                if all(truths := evaluate(*numbers)) or not allows_ones:
                    return all(truths)
                twos = [x + (x == 1 and y) for x, y in zip(numbers, is_size, strict=True)]
                rows = zip(truths, is_loose, evaluate(*twos), strict=True)
                return all(truth or (may and other) for truth, may, other in rows)
            except (ArithmeticError, ValueError):
                return False

        return holds

    def generalizes(self, other: "Run") -> bool:
        """Whether it does what the other does, given the other's sizes and numbers."""
        pairs = zip(self.symbols, other.symbols, strict=True)
        values = {x: sympy.sympify(y) for x, y in pairs if isinstance(x, sympy.Basic)}

        def is_same(x: Any, y: Any) -> bool:
            if not isinstance(x, sympy.Basic):
                return x is y or bool(x == y) or (x != x and y != y)
            if not isinstance(y, (int, float, sympy.Basic)):
                return False
            x, y = map(other.tracer.sizes.replace, (x.xreplace(values), sympy.sympify(y)))
            if x.is_number and y.is_number:
                return math.isclose(x, y, rel_tol=1e-12)
            return bool(x == y)

        return len(self.log) == len(other.log) and all(map(is_same, self.log, other.log))


def _ones_to_widen(call: Call) -> Iterator[list[Axis]]:
    """A size of 1 may be a batch of one, or be there to broadcast. The first tensor tells which."""
    tensors = {i: x for i, x in enumerate(call.leaves[: call.given]) if isinstance(x, Tensor)}
    tensors = {i: x for i, x in tensors.items() if not isinstance(x, torch.nn.Parameter)}
    ones = [
        (place, axis)
        for place, x in tensors.items()
        for axis, size in enumerate(x.shape)
        if size == 1 and not (axis == x.dim() - 1 and x.is_floating_point())
    ]
    axes = {axis for place, axis in ones if place == min(tensors)}
    for chosen in dict.fromkeys([frozenset(axes), frozenset(axes & {0})]):
        if chosen:
            yield [one for one in ones if one[1] in chosen]


def _as_obstacle(error: Exception, kind: type[Obstacle] = Obstacle) -> Obstacle:
    if isinstance(error, Obstacle):
        return error
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not is_plumbing(x.filename)]
    source = Source(frames[-1].filename, frames[-1].lineno or 0, "") if frames else None
    what = str(error).strip().partition("\n")[0]
    if isinstance(error, HiddenWrite):
        return Obstacle(what, source)
    if "DataDependent" in type(error).__name__:
        kind, what = NeedsData, "what it does depends on the values in a tensor"
    return kind(f"it cannot be traced: {what}", source)


def _candidates(call: Call, earlier: Sequence[Run]) -> Iterator[Run]:
    """From the most general to the least."""
    yield from earlier
    for level in (Symbols.MATH, Symbols.NUMBERS, Symbols.SIZES):
        for ones in [*_ones_to_widen(call), []]:
            # The user's code may fail on a symbol in any way.
            with suppress(Exception):
                yield Run(call, level, ones).trace()


def _confirm(run: Run, call: Call, truth: Run) -> Guard | None:
    """If the trace serves the call, a test for all calls that it is known to serve so."""
    numbers, loose, strict = numbers_of(call.leaves), run.guard(allows_ones=True), run.guard()
    if not (loose(numbers) and run.generalizes(truth)):
        return None
    if strict(numbers):
        return strict
    narrow = Run(call, run.level).rehearse()
    if narrow.log.has_empty_tensor or not run.generalizes(narrow):
        return None
    holds = narrow.guard()
    return lambda numbers: holds(numbers) and loose(numbers)


@contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs each failure of a trace, but here most only mean that another is tried."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        yield
    finally:
        logging.disable(before)


@_quietly()
def capture(call: Call, earlier: Sequence[Run]) -> tuple[Run, Guard]:
    """A trace that serves the call, which may be an earlier one, and its guard.

    Raises:
        Obstacle: There is none.
    """
    try:
        truth = Run(call, Symbols.NONE).rehearse()
    except Exception as error:
        raise _as_obstacle(error, Failure) from error
    for run in _candidates(call, earlier):
        with suppress(Exception):
            if guard := _confirm(run, call, truth):
                return run, guard
    try:
        run = Run(call, Symbols.NONE).trace()
    except Exception as error:
        raise _as_obstacle(error) from error
    return run, run.guard()
