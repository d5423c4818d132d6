"""A whole function as one kernel, for callers that check its arguments themselves."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor

from attnc.torch._translator.graph import find_active, find_obstacle, maker_of, name_of, translate
from attnc.torch._translator.scalars import Untranslatable
from attnc.torch._translator.tracing import Tracer, live_tensors


def translate_formula(
    formula: Callable[..., Sequence[Tensor]],
    examples: Mapping[str, Tensor | float],
    dynamic: Sequence[Collection[int]],
    for_gradient: bool = False,
) -> str:
    """The MLIR of a function of tensors and numbers, which takes them by the same names.

    `dynamic` has the axes of each argument whose sizes may change, and are 2 or more in the
    example. What the formula assumes of them is left to the kernel's own checks. Arithmetic on
    16-bit floats rounds as in PyTorch. With `for_gradient`, its derivatives are PyTorch's too.

    Raises:
        Untranslatable: It names the op.
    """

    def run() -> str:
        tracer = Tracer()
        stand_ins = [
            tracer.tensor(x, x.shape, axes) if isinstance(x, Tensor) else tracer.number(x)
            for x, axes in zip(examples.values(), dynamic, strict=True)
        ]
        graph = tracer.trace(formula, stand_ins).graph
        inputs: list[Any] = graph.find_nodes(op="placeholder")
        for node, name in zip(inputs, examples, strict=True):
            node.meta["name"], value = name, node.meta["val"]
            if not isinstance(value, Tensor) and not value.node.expr.is_Symbol:
                raise Untranslatable(f"the number '{name}' is used where only a constant can be")
        outputs = graph.output_node().args[0]
        nodes = live_tensors(outputs, inputs)
        for node in nodes:
            node.meta.pop("source", None)  # No line here is the user's.
            if obstacle := find_obstacle(node, tracer.sizes):
                raise Untranslatable(
                    f"attnc cannot compile '{name_of(maker_of(node))}': {obstacle}"
                )
        name = formula.__name__.strip("_")
        active = find_active(nodes, inputs) if for_gradient else ()
        text, scalars = translate(name, tracer.sizes, inputs, nodes, outputs, True, active=active)
        if scalars:
            raise Untranslatable(f"a kernel cannot compute the number {scalars[0]}")
        return text

    # A new thread is free of the caller's modes, such as autocast or torch.compile's own tracing.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
