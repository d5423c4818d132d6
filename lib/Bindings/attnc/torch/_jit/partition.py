"""Decides which sizes of a trace are constants, and which of its nodes go into which kernel."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

from attnc.torch._jit.launch import Part
from attnc.torch._jit.loads import Loads
from attnc.torch._jit.plan import is_formula, is_kept
from attnc.torch._jit.regions import find_cores
from attnc.torch._translator.function import Size
from attnc.torch._translator.graph import descendants, is_tensor, name_of
from attnc.torch._translator.reductions import PRODUCTS
from attnc.torch._translator.reductions import RULES as REDUCTIONS
from attnc.torch._translator.tracing import live_tensors
from attnc.torch._translator.views import VIEWS

#: By a constant these are quick, and the compiler can solve a mask that has them.
_WANT_CONSTANTS = {"floor_divide", "remainder", "fmod", "pow", "lshift", "rshift"}


def _pin(number: Any) -> None:
    """Guards that it keeps its present value."""
    for symbol in free_symbols(number):
        number.node.shape_env.evaluate_expr(symbol)


def _depth(product: fx.Node) -> Any:
    return product.args[0].meta["val"].shape[-1]


def _forbid_empty(nodes: Iterable[fx.Node]) -> None:
    """Guards against tensors without elements, which a kernel cannot read from."""
    for node in nodes:
        for size in node.meta["val"].shape:
            if size < 2:
                _pin(size)


def pin_quantized(nodes: list[fx.Node]) -> None:
    """The width of a dequantised matrix need not be the last size of any input."""
    dequantized = Loads(nodes).dequantized
    products = [x for x in nodes if name_of(x) in PRODUCTS and x.args[1] in dequantized]
    cores = find_cores(nodes, ()) if products else []
    for node in products:
        *batch, depth, columns = node.args[1].meta["val"].shape
        is_start, is_end = any(node in x.starts for x in cores), any(node in x.ends for x in cores)
        if is_start or not (batch or is_end):
            _pin(depth)
        if is_end or not (batch or is_start):
            _pin(columns)


def specialize(graph: fx.Graph) -> None:
    """Makes constants of the widths of heads, and of divisors and exponents that are no sizes."""
    tensors = filter(is_tensor, graph.nodes)
    nodes = [x for x in tensors if not has_free_unbacked_symbols(x.meta["val"])]
    inputs = [x.meta["val"] for x in nodes if x.op == "placeholder"]
    products, later = [x for x in nodes if name_of(x) in PRODUCTS], descendants(nodes, PRODUCTS)
    firsts = [x for x in products if later.isdisjoint(x.all_input_nodes)]

    # A width is an input's last size, and is summed over first or is never any other size.
    summed = set(free_symbols([_depth(x) for x in firsts if len(products) > 1]))
    outer = set(free_symbols([x.shape[:-1] for x in inputs]))
    for x in inputs if products else ():
        last = set(free_symbols(x.shape[-1:])) if x.dim() > 1 and x.is_floating_point() else set()
        if last and (last <= summed or not last & outer):
            _pin(x.shape[-1])

    pin_quantized(nodes)

    # The number of heads, in `channels // heads`, is such a divisor.
    dimensions = set(free_symbols([x.shape for x in inputs]))
    wanted = [
        x.args[1] for x in nodes if name_of(x) in _WANT_CONSTANTS or x.kwargs.get("rounding_mode")
    ]
    numbers = [x.meta["val"] for x in wanted if isinstance(x, fx.Node) and not is_tensor(x)]
    for number in [*numbers, *map(_depth, products)]:
        if dimensions.isdisjoint(free_symbols(number)) and not has_free_unbacked_symbols(number):
            _pin(number)
    _forbid_empty(nodes)


def pin_widths(part: Part) -> None:
    """For a part that is one attention, or one product."""
    products = [x for x in part.nodes if name_of(x) in PRODUCTS]
    _pin(products[-1].meta["val"].shape[-1])
    later = descendants(part.nodes, PRODUCTS)
    for node in products[:-1]:
        if later.isdisjoint(node.all_input_nodes):
            _pin(_depth(node))
    _forbid_empty([*part.inputs, *part.nodes])


def _find_depths(
    graph: fx.Graph, ours: Collection[fx.Node], symbols: Sequence[Size]
) -> dict[fx.Node, int]:
    """How many kernels must have run, one after another, before each node can."""
    depths: dict[fx.Node, int] = {}
    deepest = 0
    for node in graph.nodes:
        operands = [] if is_formula(node, symbols) else node.all_input_nodes
        depth = max((depths[x] + (x in ours and node not in ours) for x in operands), default=0)
        # PyTorch's ops keep their order, and so their random numbers.
        if (operands and node not in ours) or is_kept(node):
            depth = deepest = max(depth, deepest)
        depths[node] = depth
    return depths


def _find_results(
    graph: fx.Graph, ours: Collection[fx.Node], symbols: Sequence[Size]
) -> list[fx.Node]:
    """What PyTorch needs from kernels. It takes views itself, which keep their strides so."""
    outside = {x for x in graph.nodes if x.op == "output" or is_kept(x)}
    inside: set[fx.Node] = set()
    results = []
    for node in reversed(graph.nodes):
        if is_formula(node, symbols):
            continue
        is_view = name_of(node) in VIEWS and not _reshapes_result(node, ours)
        if node in outside and (node not in ours or is_view):
            outside.update(node.all_input_nodes)
        elif node in outside:
            results.append(node)
            inside.add(node)
        for operand in node.all_input_nodes if node in inside else ():
            (inside if operand in ours else outside).add(operand)
    return results[::-1]


def partition(graph: fx.Graph, ours: Collection[fx.Node], symbols: Sequence[Size]) -> list[Part]:
    """As few kernels as the other nodes allow, each with all that can wait for it."""
    depths = _find_depths(graph, ours, symbols)
    stages: dict[tuple[int, str], list[fx.Node]] = defaultdict(list)
    for node in _find_results(graph, ours, symbols):
        stages[depths[node], str(node.meta["val"].device)].append(node)

    # What an earlier kernel has is passed on, unless it is a formula, as a mask is.
    costly = descendants(list(graph.nodes), REDUCTIONS)
    others = {node for node in graph.nodes if node not in ours}
    owners: dict[fx.Node, Part] = {}
    parts = []
    for _, results in sorted(stages.items()):
        part = Part(live_tensors(results, others | owners.keys()))
        owners |= {x: part for x in part.nodes if x in costly and name_of(x) not in VIEWS}
        for node in (*results, *(x for x in part.inputs if x in ours)):
            if node not in (outputs := owners.get(node, part).outputs):
                outputs.append(node)
        parts += [part] if part.nodes else []
    return parts


def _reshapes_result(node: fx.Node, ours: Collection[fx.Node]) -> bool:
    """The compiler learns from it how a folded batch unfolds."""
    source = node.args[0]
    return (
        name_of(node) in ("view", "unsafe_view") and source in ours and name_of(source) in PRODUCTS
    )
