"""Lowers a torch.fx graph to a program of ATen ops, with make_fx and PyTorch's decompositions.

PyTorch thereby decides what each call means and which type it has. A program is JSON, so that a
custom op can take it, and torch.compile's caches can key on it.
"""

import functools
import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from attnc.torch._aten import OPERATIONS, Step, Use

_KEPT_PROGRAMS = 4096
_programs: dict[object, list[str]] = {}
_tracing = threading.Lock()

#: Where a result lives does not change its value, and a Step has its dtype.
_IGNORED = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}


class Input(NamedTuple):
    #: "argument" or "tensor"; or, for one of Python's numbers, "float", "integer", or "natural" or
    #: "negative" for an integer that is no larger than a size.
    kind: str
    #: Its place among the arguments, the tensors, the floats or the integers.
    index: int  # type: ignore[assignment]
    dtype: torch.dtype
    rank: int = 0


def name_of(target: Any) -> str:
    name: str = target if isinstance(target, str) else target.__name__
    return name.strip("_")


def lookup(table: Tensor, indices: tuple[Any, ...]) -> Tensor:
    """`table[indices]`, without asking an index of rank 0 for its value."""
    for index in indices:
        if isinstance(index, Tensor) and not index.dim():
            found, is_integer = str(index.dtype), index.dtype in (torch.int32, torch.int64)
        else:
            found, is_integer = type(index).__name__, type(index) in (int, torch.SymInt)
        if not is_integer:
            raise TypeError(f"an index in a score_mod or mask_mod must be an integer, not {found}")
    tensors = [x if isinstance(x, Tensor) else torch.full((), x) for x in indices]
    return torch.ops.aten.index(table, tensors)


class _Replay(fx.Interpreter):  # type: ignore[misc]
    """Runs a graph on examples, whose sizes it must not depend on."""

    def run_node(self, node: fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if name_of(node.target) == "getitem":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return lookup(args[0], indices)
        for operand in node.all_input_nodes:
            value = self.env[operand]
            if isinstance(value, Tensor) and value.dim():
                raise TypeError(
                    f"'{name_of(node.target)}' is applied to a tensor of rank {value.dim()}, but "
                    "a score_mod or mask_mod computes with scalars; give it all its indices"
                )
        # The examples are on the CPU.
        args, kwargs = fx.node.map_aggregate((args, kwargs), _on_cpu)
        return getattr(self, node.op)(node.target, args, kwargs)


def _on_cpu(value: Any) -> Any:
    return torch.device("cpu") if isinstance(value, torch.device) else value


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions()
    return {op: rule for op, rule in table.items() if _name_of_op(op) not in OPERATIONS}


def _name_of_op(op: Any) -> str:
    name: str = op.__name__.partition(".")[0].strip("_")
    return name


def _to_aten(graph: fx.Graph, inputs: dict[fx.Node, Input], result: Any) -> fx.Graph:
    def replay(*examples: Tensor) -> Any:
        values = {}
        for (node, input), x in zip(inputs.items(), examples, strict=True):
            # item() gives a symbol, which PyTorch promotes as it does Python's numbers.
            is_tensor = input.kind in ("argument", "tensor")
            values[node] = x if is_tensor else x.item()
        interpreter = _Replay(torch.nn.Module(), garbage_collect_values=False, graph=graph)
        interpreter.extra_traceback = False
        interpreter.run(initial_env=values)
        value = values[result] if isinstance(result, fx.Node) else torch.full((), result)
        if value.dim():
            raise TypeError(f"a score_mod or mask_mod returns a tensor of rank {value.dim()}")
        return value.clone()

    examples = [torch.empty([2] * input.rank, dtype=input.dtype) for input in inputs.values()]
    # A program then has no op that writes in place.
    pure = torch.func.functionalize(lambda *xs: replay(*[x if x.dim() else x.clone() for x in xs]))
    aten: fx.Graph = make_fx(pure, _decompositions(), tracing_mode="fake")(*examples).graph
    aten.eliminate_dead_code()
    return aten


def _common_dtype(node: fx.Node) -> torch.dtype:
    """The type in which a comparison is made."""
    x, y = fx.node.map_arg(node.args[:2], lambda operand: operand.meta["val"])
    number = {torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(y), y)
    other = torch.empty((), dtype=y.dtype) if isinstance(y, Tensor) else number
    return torch.result_type(torch.empty((), dtype=x.dtype), other)


def _write(aten: fx.Graph, inputs: list[Input]) -> str:
    *nodes, _ = aten.nodes
    used = {node: x for node, x in zip(nodes, inputs, strict=False) if node.users}
    calls = nodes[len(inputs) :]
    places = {node: {"step": place} for place, node in enumerate([*used, *calls])}
    steps: list[Any] = [[x.kind, x.dtype, x.dtype, [x.index, x.rank], {}] for x in used.values()]
    for node in calls:
        name = _name_of_op(node.target) if node.op == "call_function" else node.op
        if name not in OPERATIONS:
            raise NotImplementedError(f"attnc cannot compile '{name}' in a score_mod or mask_mod")
        value = node.meta["val"]
        if name != "index" and name != "clone" and getattr(value, "shape", ()):
            raise TypeError(f"'{name}' in a score_mod or mask_mod does not give a scalar")
        dtype = value.dtype if isinstance(value, Tensor) else None
        common = _common_dtype(node) if name in ("lt", "le", "gt", "ge", "eq", "ne") else dtype
        kwargs = {key: x for key, x in node.kwargs.items() if key not in _IGNORED}
        steps.append([name, dtype, common, *fx.node.map_arg((node.args, kwargs), places.get)])
    return json.dumps(steps, default=lambda x: str(x).removeprefix("torch."))


def programs_of(graph: fx.Graph, inputs: dict[fx.Node, Input], results: list[Any]) -> list[str]:
    """A program for each result, which is a node or a number. None has the empty program."""
    calls = [node for node in graph.nodes if node not in inputs]
    # Text tells 1 from 1.0 and True, and 0.0 from -0.0.
    text = repr([results, [(node, node.args, node.kwargs) for node in calls]])
    key = (text, *[node.target for node in calls], *inputs.values(), torch.get_default_dtype())
    if programs := _programs.get(key):
        return programs

    def lower(result: Any) -> str:
        return "" if result is None else _write(_to_aten(graph, inputs, result), [*inputs.values()])

    # A new thread is free of the caller's modes, such as autocast or torch.compile's own tracing.
    with _tracing, ThreadPoolExecutor(1) as thread:
        programs = _programs[key] = list(thread.map(lower, results))
        if len(_programs) > _KEPT_PROGRAMS:
            del _programs[next(iter(_programs))]
    return programs


def read(program: str) -> list[Step]:
    """The last step is the result."""
    steps = json.loads(program, object_hook=lambda x: Use(x["step"]) if "step" in x else x)
    return [
        Step(name, dtype and getattr(torch, dtype), common and getattr(torch, common), args, kwargs)
        for name, dtype, common, args, kwargs in steps
    ]
