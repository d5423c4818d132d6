"""Finds the ops that a kernel does as it loads a matrix: dequantising, gathering and joining.

They belong in the kernel's part of a graph, since anywhere else their result would be stored.
"""

from collections.abc import Collection, Sequence

import torch
from torch import fx

from attnc.torch._translator.graph import is_tensor, name_of, shape_of
from attnc.torch._translator.views import VIEWS

#: These only move elements.
LAYOUTS = {*VIEWS, "clone"}
_GATHERS = {"index", "unsafe_index", "index_select", "gather", "embedding", "look_up"}
_UNPACKING = {"bitwise_and", "rshift", "bitwise_right_shift"}
_ARITHMETIC = {"to_copy", "add", "sub", "mul", "div", "neg", "where", "lt", "le", "gt", "ge"}
_ARITHMETIC |= {"bitwise_or", "bitwise_xor", "lshift", "bitwise_left_shift", *_UNPACKING}
_ARITHMETIC |= {"remainder", "floor_divide", "clamp"}
_CHEAP = {*LAYOUTS, *_GATHERS, *_ARITHMETIC, "cat", "arange", "full", "scalar_tensor"}


def operands_of(node: fx.Node) -> list[fx.Node]:
    return list(filter(is_tensor, node.all_input_nodes))


def _is_wide(node: fx.Node) -> bool:
    dtype = node.meta["val"].dtype
    return bool(dtype.is_floating_point and dtype.itemsize > 1)


def _is_cheap(node: fx.Node) -> bool:
    """Quantising is not, and nor is what the graph returns, such as a longer cache."""
    quantizes = not _is_wide(node) and any(map(_is_wide, operands_of(node)))
    is_returned = name_of(node) not in LAYOUTS and any(x.op == "output" for x in node.users)
    return name_of(node) in _CHEAP and not (quantizes or is_returned)


def _sources_of(node: fx.Node) -> list[fx.Node]:
    """The operands that give each element its own value, as a scale or a row's index does not."""
    if name_of(node) in _GATHERS and len(shape_of(node.args[0])) > 1:
        return [node.args[0]]
    if name_of(node) in _ARITHMETIC:
        return [x for x in operands_of(node) if shape_of(x) == shape_of(node)]
    return operands_of(node)


def _is_narrow(node: fx.Node) -> bool:
    dtype = node.meta["val"].dtype
    return bool(dtype != torch.bool and (dtype.itemsize == 1 or name_of(node) in _UNPACKING))


class Loads:
    def __init__(self, nodes: Sequence[fx.Node]) -> None:
        #: What cheap ops alone make of narrow numbers, and of chosen rows.
        self.dequantized: set[fx.Node] = set()
        self.gathered: set[fx.Node] = set()
        for node in nodes:
            sources = _sources_of(node) if _is_cheap(node) else []
            if _is_narrow(node) or not self.dequantized.isdisjoint(sources):
                self.dequantized.add(node)
            if sources and (name_of(node) in _GATHERS or self.gathered.issuperset(sources)):
                self.gathered.add(node)

    def behind(self, matrix: fx.Node, activations: Collection[fx.Node]) -> set[fx.Node]:
        """The ops that make an operand of a product, if they are worth having in its kernel."""

        def is_loaded(node: fx.Node) -> bool:
            return node in self.dequantized or node in self.gathered

        found, stack = set(), [matrix] if is_loaded(matrix) else []
        while stack:
            node = stack.pop()
            is_free = is_loaded(node) or node not in activations or not _is_wide(node)
            if node not in found and _is_cheap(node) and (is_free or name_of(node) in LAYOUTS):
                found.add(node)
                stack += operands_of(node)
        return found


def _viewed(node: fx.Node) -> fx.Node:
    while name_of(node) in LAYOUTS:
        node = node.args[0]
    return node


def find_joins(matrices: Sequence[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
    """A K that begins with V, as in latent attention, and its parts."""
    bases = set(map(_viewed, matrices))
    joins = [x for x in bases if name_of(x) == "cat" and _viewed(x.args[0][0]) in bases]
    return {x: operands_of(x) for x in joins}
