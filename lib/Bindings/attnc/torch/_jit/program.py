"""A trace, compiled: its kernels, what is left to PyTorch, and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.torch._jit.call import Call, numbers_of, with_autocast
from attnc.torch._jit.capture import Run
from attnc.torch._jit.obstacles import Obstacle
from attnc.torch._jit.partition import partition
from attnc.torch._jit.plan import Launch, Planner, find_needed, is_kept
from attnc.torch._jit.trees import rebuild
from attnc.torch._translator.graph import is_tensor, name_of, shape_of
from attnc.torch._translator.ops import FORMULAS
from attnc.torch._translator.tracing import is_write


class Program:
    """Raises CompileError if the compiler refuses a kernel, or `require_fusion` is not met."""

    def __init__(self, run: Run, name: str, require_fusion: bool) -> None:
        self.run, graph, sizes = run, run.module.graph, run.tracer.sizes
        reasons = run.reasons
        parts = partition(graph, {x for x, reason in reasons.items() if not reason}, run.symbols)

        needed = find_needed(graph, parts, run.symbols)
        left = [x for x, reason in reasons.items() if reason and x in needed and _is_work(x)]
        found = {x.meta.get("source"): reasons[x] for x in reversed(left)}
        #: Why each of the user's calls that runs in PyTorch does.
        self.obstacles = [
            Obstacle(f"'{source.function if source else name}' runs in PyTorch: {reason}", source)
            for source, reason in reversed(found.items())
        ]
        if require_fusion and self.obstacles:
            raise self.obstacles[0].as_error()

        self.launches = [Launch(name, part, sizes, require_fusion) for part in parts]
        self._plan = Planner(run.symbols, self.launches).rewrite(run.module, numbers_of).forward
        inputs = graph.find_nodes(op="placeholder")
        self._written = [inputs.index(x.args[0]) for x in graph.nodes if is_write(x)]
        self._has_effects = any(map(is_kept, graph.nodes))
        constants = [getattr(run.module, x.target) for x in graph.find_nodes(op="get_attr")]
        self._constants = [x for x in constants if isinstance(x, Tensor)]

    def find_obstacle(self, call: Call) -> Obstacle | None:
        """Why this call cannot use the program."""
        if call.modes.gradients:
            if any(x.requires_grad for x in self._constants):
                return Obstacle("it needs gradients of a tensor that is hidden in a tuple")
            if self._has_effects and call.needs_gradients():
                return Obstacle("it needs gradients, and is random or changes its arguments")
        if self._written:
            tensors = [x for x in (*call.leaves, *self._constants) if isinstance(x, Tensor)]
            places = [x.untyped_storage().data_ptr() for x in tensors]
            for written in self._written:
                if places.count(call.leaves[written].untyped_storage().data_ptr()) > 1:
                    return Obstacle("it changes a tensor that shares memory with another")
        return None

    def __call__(self, call: Call) -> Any:
        if call.needs_gradients():
            results = _Recomputed.apply(self, call, *call.leaves)
        else:
            results = self.forward(call)
        return rebuild(self.run.results, results)

    def forward(self, call: Call) -> Any:
        if not call.modes.autocast:
            return self._plan(*call.leaves)
        # The trace has the conversions.
        return with_autocast(call.modes.autocast, False, lambda: self._plan(*call.leaves))


def _is_work(node: torch.fx.Node) -> bool:
    """Python's numbers, tensors without elements and our own drop-ins are not worth a mention."""
    if getattr(node.target, "namespace", "") == "attnc" and node.target not in FORMULAS:
        return False
    if is_tensor(node):
        return name_of(node) != "getitem" and 0 not in shape_of(node)
    return isinstance(node.meta.get("val"), (tuple, list))


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    """Kernels run the forward pass. PyTorch runs it again for the backward pass."""

    @staticmethod
    def forward(context: Any, program: Program, call: Call, *leaves: Any) -> tuple[Any, ...]:
        context.call = call._replace(leaves=[None if isinstance(x, Tensor) else x for x in leaves])
        context.save_for_backward(*(x if isinstance(x, Tensor) else None for x in leaves))
        context.set_materialize_grads(False)
        # Autograd forbids changing a view that a Function has returned.
        return tuple(x.detach() if isinstance(x, Tensor) else x for x in program.forward(call))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        call, needs = context.call, context.needs_input_grad[2:]
        is_twice = torch.is_grad_enabled()
        with torch.enable_grad():
            pairs = zip(context.saved_tensors, call.leaves, strict=True)
            leaves = [number if x is None else x.view_as(x) for x, number in pairs]
            _, results = with_autocast(
                call.modes.autocast, True, lambda: call.repeat(leaves, False)
            )
        pairs = zip(results, gradients, strict=True)
        used = [(x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad]
        found: Sequence[Any] = [None] * len(leaves)
        if used:
            wanted = [x for x, is_needed in zip(leaves, needs, strict=True) if is_needed]
            outputs, weights = zip(*used, strict=True)
            found = torch.autograd.grad(
                outputs, wanted, weights, create_graph=is_twice, allow_unused=True
            )
        ahead = iter(found)
        return None, None, *(next(ahead) if is_needed else None for is_needed in needs)
