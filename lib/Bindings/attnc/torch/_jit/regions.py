"""Cuts out of a whole model's graph what lies between two products, as scores do.

Whether such a region is attention is for the compiler to say, by fusing it.
"""

from collections.abc import Callable, Collection, Iterator

from torch import fx

from attnc.torch._jit.plan import Part
from attnc.torch._translator.graph import descendants, is_tensor, name_of, shape_of
from attnc.torch._translator.reductions import PRODUCTS
from attnc.torch._translator.views import VIEWS

#: These only move elements.
_LAYOUTS = {*VIEWS, "clone"}


def _operands(node: fx.Node) -> list[fx.Node]:
    return list(filter(is_tensor, node.all_input_nodes))


def _closure(nodes: Collection[fx.Node], step: Callable[[fx.Node], list[fx.Node]]) -> set[fx.Node]:
    found, stack = set(), list(nodes)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += step(node)
    return found


def _pairs_tokens(node: fx.Node, weights: Collection[fx.Node]) -> bool:
    """Whether it is a product of two activations, or a sum over their broadcast difference."""
    if name_of(node) in PRODUCTS:
        return not any(x in weights for x in _operands(node))
    if name_of(node) not in ("sub", "mul", "add") or len(_operands(node)) != 2:
        return False
    first, second = (shape_of(x)[-3:] for x in _operands(node))
    is_outer = len(first) == len(second) == 3 and first[2] == second[2] != 1
    return is_outer and {(x[0] == 1, x[1] == 1) for x in (first, second)} == {(0, 1), (1, 0)}


def _find_cores(nodes: list[fx.Node], weights: Collection[fx.Node]) -> Iterator[set[fx.Node]]:
    """Each has products that make scores, the ops on those, and the products that end them."""
    scores: dict[fx.Node, set[fx.Node]] = {}
    ends: dict[fx.Node, set[fx.Node]] = {}
    ended: set[fx.Node] = set()
    for node in nodes:
        operands = _operands(node)
        starts = set().union(*(scores.get(x, ()) for x in operands))
        is_product, is_late = name_of(node) in PRODUCTS, not ended.isdisjoint(operands)
        if starts and (is_late or (is_product and _pairs_tokens(node, weights))):
            ends[node] = starts
            ended.add(node)
        elif _pairs_tokens(node, weights):
            scores[node] = {node}
        elif starts and not is_product:
            scores[node] = starts
        elif is_late and not is_product and name_of(node) in _LAYOUTS:
            ended.add(node)

    groups: list[tuple[set[fx.Node], set[fx.Node]]] = []
    for end, starts in ends.items():
        joined = [group for group in groups if group[0] & starts]
        groups = [group for group in groups if group not in joined]
        groups.append((starts.union(*(x for x, _ in joined)), {end}.union(*(x for _, x in joined))))
    for _, last in groups:
        yield _closure(
            last, lambda y: [x for x in _operands(y) if x in scores or _is_between(x, last)]
        )


def _is_between(node: fx.Node, ends: Collection[fx.Node]) -> bool:
    """Whether it is a view of one of `ends`."""
    while name_of(node) in _LAYOUTS:
        node = node.args[0]
    return node in ends


def find_regions(
    graph: fx.Graph, parameters: Collection[fx.Node], is_ours: Callable[[fx.Node], bool]
) -> Iterator[Part]:
    """Their spans in the graph do not overlap."""
    nodes = list(filter(is_tensor, graph.nodes))
    weights = set(parameters)
    for node in nodes:
        if _operands(node) and weights.issuperset(_operands(node)):
            weights.add(node)
    activations, latest = descendants(nodes, PRODUCTS), None
    for core in _find_cores(nodes, weights):
        if not all(map(is_ours, core)) or (latest and min(core) < latest):
            continue
        members = _with_operands(core, activations, is_ours)
        # The kernel writes its result in the layout that is wanted next.
        tail = max(core)
        while len(users := [x for x in tail.users if is_tensor(x)]) == 1:
            if name_of(tail := users[0]) not in _LAYOUTS - {"expand"} or not is_ours(tail):
                break
            members.add(tail)
        own = members & _closure(core, lambda x: [y for y in x.users if y in members])
        part = Part(sorted(members), [x for x in sorted(own) if _is_needed_outside(x, own)])
        # No input may wait for an output.
        if part.outputs and _closure(
            part.inputs, lambda x: _operands(x) * (x > min(core))
        ).isdisjoint(own):
            latest = max(own)
            yield part


def _is_needed_outside(node: fx.Node, own: Collection[fx.Node]) -> bool:
    return any(x not in own and name_of(x) != "sym_size" for x in node.users)


def _with_operands(
    core: set[fx.Node], activations: Collection[fx.Node], is_ours: Callable[[fx.Node], bool]
) -> set[fx.Node]:
    """Adds views of Q, K and V, and all that makes a mask or a bias, which then is not stored."""
    matrix = shape_of(min(core))[-2:]

    def pulled(node: fx.Node) -> list[fx.Node]:
        operands = [x for x in _operands(node) if x.op == "call_function" and x not in core]
        return [x for x in operands if name_of(x) not in PRODUCTS and is_cheap(x) and is_ours(x)]

    def is_cheap(node: fx.Node) -> bool:
        is_pairwise = shape_of(node)[-2:] == matrix
        return name_of(node) in _LAYOUTS or (
            node in biases and (is_pairwise or node not in activations)
        )

    sides = [x for node in core if name_of(node) not in PRODUCTS for x in _operands(node)]
    biases = _closure(
        [x for x in sides if x not in core], lambda x: _operands(x) * (name_of(x) not in PRODUCTS)
    )
    return _closure(core, pulled)
