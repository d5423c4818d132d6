"""A trace, compiled: its kernels, and what is left to PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import attnc
from attnc.torch._jit.call import Call, numbers_of, with_autocast
from attnc.torch._jit.capture import Run
from attnc.torch._jit.launch import Launch
from attnc.torch._jit.obstacles import Obstacle
from attnc.torch._jit.partition import partition
from attnc.torch._jit.plan import Planner, find_needed
from attnc.torch._jit.trees import rebuild
from attnc.torch._translator.graph import find_active, is_tensor, name_of, shape_of
from attnc.torch._translator.ops import FORMULAS, dropout
from attnc.torch._translator.tracing import is_write


class Program:
    """`learned` has the places of the leaves that need gradients.

    Raises:
        CompileError: The compiler refuses a kernel, or `require_fusion` is not met.
    """

    def __init__(self, run: Run, name: str, learned: Sequence[int], require_fusion: bool) -> None:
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

        inputs = graph.find_nodes(op="placeholder")
        active = find_active(graph.nodes, [inputs[place] for place in learned])
        self.launches = [Launch(name, part, sizes, require_fusion, active) for part in parts]
        self._plan = Planner(run.symbols, self.launches).rewrite(run.module, numbers_of).forward
        self._written = [inputs.index(x.args[0]) for x in graph.nodes if is_write(x)]
        constants = [getattr(run.module, x.target) for x in graph.find_nodes(op="get_attr")]
        self._constants = [x for x in constants if isinstance(x, Tensor)]

    def find_obstacle(self, call: Call) -> Obstacle | None:
        """Why this call cannot use the program."""
        if call.modes.gradients:
            if any(x.requires_grad for x in self._constants):
                return Obstacle("it needs gradients of a tensor that is hidden in a tuple")
            if self._written and call.learned():
                return Obstacle("it needs gradients, and changes its arguments")
        if self._written:
            tensors = [x for x in (*call.leaves, *self._constants) if isinstance(x, Tensor)]
            places = [x.untyped_storage().data_ptr() for x in tensors]
            for written in self._written:
                if places.count(call.leaves[written].untyped_storage().data_ptr()) > 1:
                    return Obstacle("it changes a tensor that shares memory with another")
        return None

    def kernels(self) -> list[attnc.Kernel]:
        return [kernel for launch in self.launches for kernel in launch.kernels()]

    def __call__(self, call: Call) -> Any:
        # The trace has the conversions.
        results = with_autocast(call.modes.autocast, False, lambda: self._plan(*call.leaves))
        return rebuild(self.run.results, results)


def _is_work(node: torch.fx.Node) -> bool:
    """Python's numbers, empty tensors, seeds and our own drop-ins are not worth a mention."""
    if name_of(node) == "randint" and all(user.target is dropout for user in node.users):
        return False
    if getattr(node.target, "namespace", "") == "attnc" and node.target not in FORMULAS:
        return False
    if is_tensor(node):
        return name_of(node) != "getitem" and 0 not in shape_of(node)
    return isinstance(node.meta.get("val"), (tuple, list))
