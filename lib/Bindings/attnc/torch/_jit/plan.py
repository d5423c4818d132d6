"""Rewrites a traced graph as calls of kernels, with PyTorch's ops between them."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, SymExprPrinter

from attnc.torch._jit.launch import Launch, Part, function_of
from attnc.torch._translator.function import Size
from attnc.torch._translator.graph import expression_of, is_tensor, shape_of
from attnc.torch._translator.ops import dropout
from attnc.torch._translator.tracing import is_write


def evaluator(symbols: Sequence[Size], expressions: Sequence[Size]) -> Callable[..., list[Any]]:
    """A function from a value for each of `symbols` to those of the expressions."""
    names = [
        str(x) if isinstance(x, sympy.Symbol) and symbols.index(x) == i else f"_{i}"
        for i, x in enumerate(symbols)
    ]
    values = ", ".join(SymExprPrinter().doprint(x) for x in expressions)
    return eval(f"lambda {', '.join(names)}: [{values}]", dict(SYMPY_INTERP))  # type: ignore[no-any-return]


def is_kept(node: fx.Node) -> bool:
    """Whether it runs even if nothing uses it. A random op moves the generator on."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return node.op == "call_function" and (is_random or node.is_impure())


def is_formula(node: fx.Node, symbols: Collection[Size]) -> bool:
    """Whether it is a number that follows from the symbols, with no need of its operands."""
    value = node.meta.get("val")
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return bool(value.node.expr.free_symbols <= set(symbols))
    return isinstance(value, (int, float))


def find_needed(graph: fx.Graph, parts: Sequence[Part], symbols: Sequence[Size]) -> set[fx.Node]:
    """The nodes whose values are needed outside the kernels."""
    owners = {x: part for part in parts for x in part.outputs}
    needed, stack = set(), [x for x in graph.nodes if x.op == "output" or is_kept(x)]
    while stack:
        if (node := stack.pop()) in needed or is_formula(node, symbols):
            continue
        needed.add(node)
        members = set(owners[node].nodes) if node in owners else {node}
        stack += [x for member in members for x in member.all_input_nodes if x not in members]
    return needed


class Planner:
    """Writes the new graph. It takes the same inputs, and computes only what its outputs need.

    `symbols` has one expression for each size of an input tensor and for each other input.
    `invoke` gives the function that the graph calls for a launch.
    """

    def __init__(
        self,
        symbols: Sequence[Size],
        launches: Sequence[Launch],
        invoke: Callable[[Launch], Callable[..., Any]] = lambda launch: launch,
    ) -> None:
        self._symbols, self._invoke = symbols, invoke
        self._launches = {x: launch for launch in launches for x in launch.part.outputs}
        self._graph = fx.Graph()
        self._values: dict[fx.Node, Any] = {}
        self._expressions: list[Size] = []

    def rewrite(self, traced: fx.GraphModule, numbers_of: Callable[..., Any]) -> fx.GraphModule:
        nodes = list(traced.graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        given = {node: self._graph.placeholder(node.name) for node in inputs}
        self._values |= {node: x for node, x in given.items() if is_tensor(node)}
        self._makers = {x.meta["val"].node.expr: x for x in reversed(nodes) if _is_symbolic(x)}

        def evaluate(*values: Any) -> list[Any]:
            return compute(*numbers_of(values))

        self._numbers = self._graph.call_function(evaluate, tuple(given.values()))
        writes = [node for node in nodes if is_write(node)]
        ends = [*nodes[-1].all_input_nodes, *(node.args[1] for node in writes)]
        parts = [launch.part for launch in self._launches.values()]
        needed = find_needed(traced.graph, parts, self._symbols).difference(self._launches, writes)
        for node in [*(x for x in nodes[:-1] if x in needed), *ends, *writes]:
            self._value(node)
        # An input that was written is returned as itself.
        self._values |= {
            node.args[1]: self._values[node.args[0]] for node in writes if _is_alike(node)
        }
        self._graph.output(fx.map_arg(nodes[-1].args[0], self._value))
        compute = evaluator(self._symbols, self._expressions)
        return fx.GraphModule(traced, self._graph)

    def _number(self, expression: Size) -> Any:
        if not isinstance(expression, sympy.Basic):
            return expression
        if unknown := list(expression.free_symbols - set(self._symbols)):
            # Ops on data give these.
            symbols = [*unknown, *(expression.free_symbols - set(unknown))]
            values = [
                self._value(self._makers[x]) if x in unknown else self._number(x) for x in symbols
            ]
            compute = evaluator(symbols, [expression])
            return self._call(_named("number", lambda *x: compute(*x)[0]), *values)
        self._expressions.append(expression)
        return self._call(operator.getitem, self._numbers, len(self._expressions) - 1)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(function, args, kwargs)

    def _value(self, node: fx.Node) -> Any:
        if node in self._values:
            return self._values[node]
        if launch := self._launches.get(node):
            self._launch(launch)
        elif is_formula(node, self._symbols):
            self._values[node] = self._number(expression_of(node.meta["val"]))
        else:
            copy = self._values[node] = self._graph.node_copy(node, self._value)
            copy.meta = {}
            copy.target = function_of(node)
            # Where no kernel has the same pattern, PyTorch's own is faster.
            launches = self._launches.values()
            if node.target is dropout and all(node not in x.part.nodes for x in launches):
                copy.target = _drop
        return self._values[node]

    def _launch(self, launch: Launch) -> None:
        part = launch.part
        arguments = [*map(self._value, part.inputs), *map(self._number, launch.scalars)]
        shapes = [[self._number(size) for size in shape_of(x)] for x in part.outputs]
        more = {"numbers": [*map(self._value, part.numbers)]} if launch.derivative else {}
        results = self._call(
            _named("kernel", self._invoke(launch)), *arguments, shapes=shapes, **more
        )
        for place, output in enumerate(part.outputs):
            self._values[output] = self._call(operator.getitem, results, place)


def _drop(x: Tensor, rate: float, seed: Tensor) -> Tensor:
    return torch.dropout(x, rate, train=True)


def _is_symbolic(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat))


def _is_alike(write: fx.Node) -> bool:
    target, source = write.args[:2]
    return bool(shape_of(target) == shape_of(source))


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph can only call what has a name."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = name
    return call
