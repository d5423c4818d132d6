"""Translates a traced graph of ATen ops to the compiler's graph level, one op at a time.

Nothing here looks for attention. Raising and fusing are the compiler's business.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import (
    ShapeEnv,
    has_free_unbacked_symbols,
    statically_known_true,
)

from attnc.torch._translator import indexing, recurrences, reductions, views
from attnc.torch._translator.function import Body, Function, Size, Tensor, broadcast, element_of
from attnc.torch._translator.pointwise import FOR_GRADIENTS, OPERATIONS, Operation
from attnc.torch._translator.scalars import Untranslatable, held_as

RULES: dict[str, Callable[..., Tensor]] = views.RULES | indexing.RULES | reductions.RULES
RULES |= recurrences.RULES

_MAX_RANK = 8
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
#: Besides conversions and comparisons, these turn a small error into a large one.
_SENSITIVE = {"floor", "ceil", "trunc", "round", "sign", "floor_divide", "fmod", "remainder"}
_SENSITIVE |= {"sin", "cos", "tan"}
#: Where a result lives does not change its value, and its node has its dtype.
_IGNORED = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}


class Translation(NamedTuple):
    text: str
    #: The numbers that the function takes after its inputs.
    scalars: list[Size]


def name_of(op: Any) -> str:
    """The name of an op, or of a node's, whatever its overload."""
    if isinstance(op, fx.Node):
        return name_of(op.target) if op.op == "call_function" else op.op
    if op is torch.ops.aten.view.dtype:  # It has nothing but its name in common with a reshape.
        return "view_dtype"
    name: str = op.__name__.partition(".")[0].strip("_")
    return name


def maker_of(node: fx.Node) -> fx.Node:
    """The op that computes a tensor, which may be one of several results."""
    return node.args[0] if name_of(node) == "getitem" else node


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def expression_of(number: Any) -> Size:
    """One of Python's numbers if it is constant, and otherwise SymPy's expression."""
    if not isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return number
    expression = number.node.expr
    if isinstance(number, torch.SymInt) and expression.is_Function:
        # A view leaves 4 as `n // (n // 4)`, with a guard that says so.
        example = number.node.hint
        if example is not None and statically_known_true(number == example):
            return example
    if expression.free_symbols:
        return expression
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(number)](number)


def shape_of(node: fx.Node) -> tuple[Size, ...]:
    return tuple(map(expression_of, node.meta["val"].shape))


def descendants(nodes: Sequence[fx.Node], names: Collection[str]) -> set[fx.Node]:
    """The tensors that ops of these names give, and all that is computed from their elements."""
    found: set[fx.Node] = set()
    for node in filter(is_tensor, nodes):
        if name_of(node) in names or found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def find_active(nodes: Sequence[fx.Node], sources: Collection[fx.Node]) -> set[fx.Node]:
    """The sources, and the nodes through which a gradient can reach them."""
    active = set(sources)
    for node in nodes:
        value = node.meta.get("val")
        is_real = isinstance(value, torch.Tensor) and (
            value.is_floating_point() or value.is_complex()
        )
        carries = (is_real or isinstance(value, (tuple, list))) and name_of(node) != "detach"
        if carries and not active.isdisjoint(node.all_input_nodes):
            active.add(node)
    return active


def _find_exact(nodes: Sequence[fx.Node], rounds_all: bool) -> set[fx.Node]:
    """The nodes whose last bit can show in the result, and is not already a matter of chance."""
    summed = set() if rounds_all else descendants(nodes, reductions.PRODUCTS)
    exact: set[fx.Node] = set()
    for node in reversed(nodes):
        dtype = node.meta["val"].dtype
        if rounds_all and held_as(dtype) != dtype and name_of(node) not in RULES:
            exact.add(node)
        is_sensitive = name_of(node) in _SENSITIVE or node.kwargs.get("rounding_mode")
        if node in exact or is_sensitive or not dtype.is_floating_point:
            exact.update(x for x in (node, *node.all_input_nodes) if x not in summed)
    return exact


def _feeds_arithmetic(node: fx.Node, nodes: Collection[fx.Node]) -> bool:
    """If so, a 16-bit float is kept in f32, which is faster and more accurate."""
    for user in filter(nodes.__contains__, node.users):
        if name_of(user) in views.RULES:
            if _feeds_arithmetic(user, nodes):
                return True
        elif name_of(user) not in reductions.PRODUCTS:
            return True
    return False


def _common_dtype(node: fx.Node) -> torch.dtype:
    """The type that the operands are converted to."""
    if name_of(node) not in _COMPARISONS:
        dtype: torch.dtype = node.meta["val"].dtype
        return dtype

    def stand_in(operand: fx.Node) -> Any:
        x = operand.meta["val"]
        if isinstance(x, torch.Tensor):
            return torch.empty([1] * min(x.dim(), 1), dtype=x.dtype, device="meta")
        return {torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(x), x)

    return torch.result_type(*fx.map_arg(node.args[:2], stand_in))


def _pointwise(f: Function, out: Tensor, node: fx.Node, step: Any, arguments: Any) -> Tensor:
    args, kwargs = arguments
    kwargs = {key: x for key, x in kwargs.items() if key not in _IGNORED}
    tensors = list(dict.fromkeys(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)))

    def body(e: Body, *elements: Any) -> Any:
        def element(x: Any) -> Any:
            return elements[tensors.index(x)] if isinstance(x, Tensor) else e.operand(x)

        operation = Operation(e, _common_dtype(node), f.rounds)
        named = {key: element(x) for key, x in kwargs.items()}
        return step(operation, *map(element, args), **named)

    return f.compute(out, [broadcast(x, out.shape) for x in tensors], body)


def _check(node: fx.Node) -> None:
    if (name_of(node) not in RULES and name_of(node) not in OPERATIONS) or not is_tensor(node):
        raise Untranslatable(f"ATen's '{name_of(maker_of(node))}' has no translation")
    if name_of(node) == "to_copy" and any(map(is_tensor, node.all_input_nodes)):
        source = node.args[0].meta["val"].device
        if source.type != "cpu" and source != node.meta["val"].device:
            raise Untranslatable("it leaves its device")
    for tensor in filter(is_tensor, (node, *node.all_input_nodes)):
        value = tensor.meta["val"]
        if has_free_unbacked_symbols(value.shape):
            raise Untranslatable("a size depends on the data")
        if value.dim() > _MAX_RANK or value.layout != torch.strided or 0 in shape_of(tensor):
            raise Untranslatable(f"a tensor is empty, sparse or has over {_MAX_RANK} dimensions")


def _value_of(node: fx.Node, tensors: dict[fx.Node, Tensor]) -> Any:
    if node in tensors:
        return tensors[node]
    number = expression_of(node.meta["val"])
    if isinstance(number, sympy.Basic) and not isinstance(number, sympy.Expr):
        raise Untranslatable("it takes a condition on sizes")
    return number


def translate(
    name: str,
    sizes: ShapeEnv,
    inputs: Sequence[fx.Node],
    nodes: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    exact: bool = False,
    is_guarded: bool = False,
    active: Collection[fx.Node] = (),
) -> Translation:
    """A function from `inputs` to `outputs`, by way of `nodes`, which are tensors and in order.

    With `exact`, all pointwise arithmetic on 16-bit floats rounds as PyTorch's does. If it
    `is_guarded`, the caller has checked that sizes with one symbol are equal. The `active`
    nodes are written so that the compiler finds PyTorch's gradients for them.

    Raises:
        Untranslatable: One of the nodes has no translation.
    """
    given = outputs[0].graph.find_nodes(op="placeholder")
    numbers = {
        expression_of(x.meta["val"]): x for x in given if "name" in x.meta and not is_tensor(x)
    }
    f, tensors = Function(sizes, {size: x.meta["name"] for size, x in numbers.items()}), {}
    for node in inputs:
        value = node.meta["val"]
        if is_tensor(node):
            tensors[node] = f.parameter(shape_of(node), value.dtype, node.meta.get("name"))
        else:
            f.scalar(value.node.expr)
    declared = len(f.scalars)
    if is_guarded:
        f.state_equal_sizes(list(tensors.values()))

    for node in nodes:
        _check(node)
    exact_nodes, own = _find_exact(nodes, exact), set(nodes)
    nan_tests = [
        x for x in nodes if name_of(x) == "isnan" or (name_of(x) == "ne" and len({*x.args}) == 1)
    ]
    rules = RULES | ({"softmax": reductions.softmax_with_nan} if nan_tests else {})
    for node in nodes:
        # A result, or the operand of a product, is rounded when it is stored.
        is_stored = name_of(node) == "to_copy" and not _feeds_arithmetic(node, own)
        f.source, f.rounds = node.meta.get("source"), node in exact_nodes and not is_stored
        f.is_active = node in active
        dtype = node.meta["val"].dtype
        out = Tensor("", shape_of(node), dtype, element_of(dtype))
        if dtype.is_floating_point and name_of(node) != "to_copy" and _feeds_arithmetic(node, own):
            out = replace(out, element=element_of(held_as(dtype)))
        arguments = fx.map_arg((node.args, node.kwargs), lambda x: _value_of(x, tensors))
        if name_of(node) == "detach" and node.args[0] in active:
            tensors[node] = f.define(
                arguments[0][0], f"attn.stop_gradient {arguments[0][0].name} :"
            )
        elif rule := rules.get(name_of(node)):
            tensors[node] = rule(f, out, *arguments[0], **arguments[1])
        else:
            step = (FOR_GRADIENTS if node in active else OPERATIONS)[name_of(node)]
            tensors[node] = _pointwise(f, out, node, step, arguments)
    return Translation(f.text(name, [tensors[x] for x in outputs]), list(f.scalars)[declared:])


def find_obstacle(node: fx.Node, sizes: ShapeEnv) -> str | None:
    """Why a node has no translation."""
    try:
        _check(node)
        translate("", sizes, list(filter(is_tensor, node.all_input_nodes)), [node], [node])
    except Untranslatable as error:
        return str(error)
    return None
