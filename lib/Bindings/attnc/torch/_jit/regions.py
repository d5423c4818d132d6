"""Cuts out of a whole model's graph what lies between two products, as scores do.

Whether such a region is attention is for the compiler to say, by fusing it. A product with
quantised weights is a region too.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from torch import fx

from attnc.torch._jit.launch import Part
from attnc.torch._jit.loads import LAYOUTS, Loads, find_joins, operands_of
from attnc.torch._translator.graph import descendants, is_tensor, name_of, shape_of
from attnc.torch._translator.reductions import PRODUCTS

#: One of these tells the attention of a single head from two linear layers.
_SOFTMAXES = {"softmax", "safe_softmax", "exp"}

Nodes = set[fx.Node]
Test = Callable[[fx.Node], bool]


def _users(node: fx.Node) -> list[fx.Node]:
    return list(filter(is_tensor, node.users))


def _walk(
    nodes: Iterable[fx.Node], step: Callable[[fx.Node], list[fx.Node]], enters: Test
) -> Nodes:
    """The nodes, and all that steps lead to from them by way of nodes that pass the test."""
    found, stack = set(), list(nodes)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += filter(enters, step(node))
    return found


def _is_product(node: fx.Node) -> bool:
    return name_of(node) in PRODUCTS


def _is_between(node: fx.Node) -> bool:
    return node.op == "call_function" and not _is_product(node)


def _pairs_rows(node: fx.Node) -> bool:
    """Whether it sums over pairs of rows, or is about to, as in `q[:, None] - k`."""
    if _is_product(node):
        return bool(shape_of(node.args[0])[-1] != 1)
    shapes = [(1, *shape_of(x))[-3:] for x in operands_of(node)]
    if name_of(node) not in ("sub", "mul", "add") or [len(x) for x in shapes] != [3, 3]:
        return False
    units = {(rows == 1, columns == 1, width == 1) for rows, columns, width in shapes}
    return units == {(True, False, False), (False, True, False)}


@dataclass
class Core:
    #: They make scores, and consume them.
    starts: Nodes
    ends: Nodes

    def nodes(self) -> Nodes:
        """Those, and the ops on scores and on their rows. A row may scale an end's result."""
        limit = max(self.ends).next
        while limit.op != "output" and not _is_product(limit):
            limit = limit.next

        def is_near(node: fx.Node) -> bool:
            return _is_between(node) and bool(node < limit)

        after = _walk(self.ends, _users, is_near)
        scores = _walk(self.starts, _users, lambda x: is_near(x) and x not in after)
        joins = [x for x in after if not scores.isdisjoint(x.all_input_nodes)]
        return scores | _walk(joins, operands_of, after.__contains__)


def _find_starts(operand: fx.Node, candidates: Collection[fx.Node]) -> Nodes:
    """Where the scores are made, if the operand of a product is a function of some."""
    behind = _walk([operand], lambda x: operands_of(x) * _is_between(x), lambda _: True)
    found = behind.intersection(candidates)
    starts = {x for x in found if not _is_product(x) or len(shape_of(x.args[1])) > 2}
    is_batched = bool(starts)
    starts = starts or {x for x in found if shape_of(x) == shape_of(operand)}
    names = {name_of(x) for x in _walk(starts, _users, behind.__contains__) - starts}
    return starts if (names - LAYOUTS if is_batched else names & _SOFTMAXES) else set()


def find_cores(nodes: list[fx.Node], parameters: Collection[fx.Node]) -> list[Core]:
    weights = set(parameters)
    candidates: Nodes = set()
    cores: list[Core] = []
    for node in nodes:
        operands = operands_of(node)
        if operands and weights.issuperset(operands):
            weights.add(node)
        if not (weights.isdisjoint(operands) and _pairs_rows(node)):
            continue
        found = (_find_starts(x, candidates) for x in operands if _is_product(node))
        if not (starts := next(filter(None, found), None)):
            candidates.add(node)
            continue
        core = Core(starts, {node})
        for other in [x for x in cores if x.starts & starts]:
            core = Core(core.starts | other.starts, core.ends | other.ends)
            cores.remove(other)
        cores.append(core)
    return cores


def _grow(core: Nodes, activations: Nodes, loads: Loads, is_ours: Test) -> Part | None:
    """Adds views of Q, K, V and the result, and all that makes a mask or a bias or loads K or V."""
    own, tail = set(core), max(core)
    while len(_users(tail)) == 1 and name_of(tail := _users(tail)[0]) in LAYOUTS - {"expand"}:
        own.add(tail)
    if not all(map(is_ours, own)):
        return None

    sides = [
        x for node in core if not _is_product(node) for x in operands_of(node) if x not in core
    ]
    biases, matrix = (
        _walk(filter(_is_between, sides), operands_of, _is_between),
        shape_of(min(core)),
    )
    matrices = [x for node in filter(_is_product, core) for x in node.args[:2] if x not in core]
    joins = find_joins(matrices)
    matrices += [part for parts in joins.values() for part in parts]
    loading = set(joins).union(*[loads.behind(x, activations) for x in matrices])

    def is_cheap(node: fx.Node) -> bool:
        is_formula = node not in activations or shape_of(node)[-2:] == matrix[-2:]
        is_free = name_of(node) in LAYOUTS or node in loading
        return (is_free or (node in biases and is_formula)) and is_ours(node)

    needed = [x for x in own if any(y not in own and name_of(y) != "sym_size" for y in x.users)]
    part = Part(sorted(_walk(own, operands_of, is_cheap)), sorted(needed))
    is_cycle = not own.isdisjoint(_walk(part.inputs, operands_of, lambda x: x >= min(core)))
    return None if is_cycle or not needed else part


def find_regions(graph: fx.Graph, parameters: Collection[fx.Node], is_ours: Test) -> Iterator[Part]:
    """In the order in which they can run."""
    nodes = list(filter(is_tensor, graph.nodes))
    activations, loads = descendants(nodes, PRODUCTS), Loads(nodes)
    cores = [core.nodes() for core in find_cores(nodes, parameters)]
    others = set(filter(_is_product, nodes)).difference(*cores)
    cores += [
        {x} for x in others if x.args[1] in loads.dequantized and len(shape_of(x.args[1])) == 2
    ]
    # An earlier region must not wait for a later one.
    awaited: Nodes = set()
    for core in sorted(cores, key=lambda core: max(filter(_is_product, core))):
        part = _grow(core, activations, loads, is_ours)
        if part and awaited.isdisjoint(part.outputs):
            awaited |= _walk(part.outputs, operands_of, lambda _: True)
            yield part
