"""Decides which sizes of a trace are constants, and which of its nodes go into which kernel."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

from attnc.torch._jit.plan import Part, is_formula, is_kept
from attnc.torch._translator.function import Size
from attnc.torch._translator.graph import descendants, is_tensor, name_of
from attnc.torch._translator.reductions import PRODUCTS, RULES as REDUCTIONS
from attnc.torch._translator.tracing import live_tensors
from attnc.torch._translator.views import VIEWS

#: By a constant these are quick, and the compiler can solve a mask that has them.
_WANT_CONSTANTS = {"floor_divide", "remainder", "fmod", "pow", "lshift", "rshift"}


def _pin(graph: fx.Graph, symbols: Collection[Size]) -> None:
    """Guards that they keep their present values."""
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta["val"]
        for number in value.shape if is_tensor(node) else [value]:
            if isinstance(number, (torch.SymInt, torch.SymFloat)) and number.node.expr in symbols:
                int(number) if isinstance(number, torch.SymInt) else float(number)


def specialize(graph: fx.Graph) -> None:
    """Makes constants of the widths of heads, of divisors and of exponents. Guards against empty
    tensors, which a kernel cannot read from.
    """
    nodes = [
        x for x in graph.nodes if is_tensor(x) and not has_free_unbacked_symbols(x.meta["val"])
    ]
    inputs = [x.meta["val"] for x in nodes if x.op == "placeholder"]
    dimensions = set(free_symbols([x.shape for x in inputs]))
    outer = set(free_symbols([x.shape[:-1] for x in inputs]))
    last = set(free_symbols([x.shape[-1] for x in inputs if x.dim() > 1 and x.is_floating_point()]))

    products = [node for node in nodes if name_of(node) in PRODUCTS]
    later, pinned = descendants(nodes, PRODUCTS), last - outer if products else set()
    for node in products:
        depth = set(free_symbols(node.args[0].meta["val"].shape[-1]))
        if not later.intersection(node.all_input_nodes):
            pinned |= depth & last
    for node in products:
        # The number of heads, in `channels // heads`.
        depth = set(free_symbols(node.args[0].meta["val"].shape[-1]))
        pinned |= set() if depth & dimensions - pinned else depth
    for node in nodes:
        if name_of(node) in _WANT_CONSTANTS or node.kwargs.get("rounding_mode"):
            operand = node.args[1]
            if isinstance(operand, fx.Node) and not is_tensor(operand):
                pinned |= set(free_symbols(operand.meta["val"])) - dimensions
    _pin(graph, pinned)
    for node in nodes:
        for size in node.meta["val"].shape:
            if size < 2:
                int(size)


def partition(graph: fx.Graph, ours: Collection[fx.Node], symbols: Sequence[Size]) -> list[Part]:
    """As few kernels as the other nodes allow, each with all that can wait for it."""
    depths: dict[fx.Node, int] = {}
    deepest = 0
    for node in graph.nodes:
        operands = [] if is_formula(node, symbols) else node.all_input_nodes
        depth = max((depths[x] + (x in ours and node not in ours) for x in operands), default=0)
        # PyTorch's ops keep their order, and so their random numbers.
        if node not in ours and operands or is_kept(node):
            depth = deepest = max(depth, deepest)
        depths[node] = depth

    # A view costs PyTorch nothing, and then has the strides that it has in eager mode.
    wanted = [x for x in graph.nodes if x.op == "output" or is_kept(x)]
    outputs: dict[tuple[int, str], list[fx.Node]] = defaultdict(list)
    seen, inside = set(), set()
    while wanted:
        node = wanted.pop()
        if node in seen or is_formula(node, symbols):
            continue
        seen.add(node)
        if node not in ours or (name_of(node) in VIEWS and not _reshapes_result(node, ours)):
            wanted += node.all_input_nodes
            continue
        outputs[depths[node], str(node.meta["val"].device)].append(node)
        cone = [node]
        while cone:
            if (member := cone.pop()) not in inside:
                inside.add(member)
                cone += [x for x in member.all_input_nodes if x in ours]
                wanted += [x for x in member.all_input_nodes if x not in ours]

    # What an earlier kernel has is passed on, unless it is a formula, as a mask is.
    costly = descendants(list(graph.nodes), REDUCTIONS)
    stops = {node for node in graph.nodes if node not in ours}
    owners: dict[fx.Node, Part] = {}
    parts = []
    for _, results in sorted(outputs.items()):
        results = [x for x in sorted(results) if x not in owners or _export(owners[x], x)]
        if part := results and Part(live_tensors(results, stops), results):
            parts.append(part)
            for node in part.inputs:
                if node in owners:
                    _export(owners[node], node)
            passed = [x for x in part.nodes if x in costly and name_of(x) not in VIEWS]
            owners |= dict.fromkeys(passed, part)
            stops.update(passed)
    return parts


def _reshapes_result(node: fx.Node, ours: Collection[fx.Node]) -> bool:
    """The compiler learns from it how a folded batch unfolds."""
    source = node.args[0]
    return (
        name_of(node) in ("view", "unsafe_view") and source in ours and name_of(source) in PRODUCTS
    )


def _export(part: Part, node: fx.Node) -> None:
    if node not in part.outputs:
        part.outputs.append(node)
