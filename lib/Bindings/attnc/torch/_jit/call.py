"""One call of a function: its leaves, and how to repeat it on others."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import debug_unwrap

from attnc.torch._jit.obstacles import HiddenState
from attnc.torch._jit.surroundings import Surroundings
from attnc.torch._jit.trees import Form, Leaves, objects_in, rebuild
from attnc.torch._translator.tracing import TRACING

_DEVICES = ("cpu", "cuda")
_PLAIN = (Tensor, torch.nn.Parameter)


class Modes(NamedTuple):
    """The state of PyTorch that decides what an op does."""

    gradients: bool
    dtype: torch.dtype
    device: torch.device
    #: The dtype for each kind of device that has it on.
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def now(cls) -> "Modes":
        probe = torch.empty(())
        casts = [(x, torch.get_autocast_dtype(x)) for x in _DEVICES if torch.is_autocast_enabled(x)]
        return cls(torch.is_grad_enabled(), probe.dtype, probe.device, tuple(casts))


def with_autocast(
    casts: Sequence[tuple[str, torch.dtype]], enabled: bool, run: Callable[[], Any]
) -> Any:
    if not casts:
        return run()
    with torch.autocast(*casts[0], enabled=enabled):
        return with_autocast(casts[1:], enabled, run)


def find_oddity(tensor: Tensor) -> str | None:
    """Why a kernel cannot take a tensor."""
    if type(tensor) not in _PLAIN or tensor.layout != torch.strided or tensor.is_nested:
        return "a tensor is sparse, nested or of a subclass"
    if tensor.is_neg():
        return "a tensor is negated lazily"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"a tensor is on the device '{tensor.device}'"
    if debug_unwrap(tensor) is not tensor or forward_ad.unpack_dual(tensor).tangent is not None:
        return "it is called under vmap, or with tangents"
    return None


def numbers_of(leaves: Sequence[Any]) -> list[Any]:
    """The sizes of the tensors and the other numbers, in order."""
    numbers: list[Any] = []
    for leaf in leaves:
        numbers += leaf.shape if isinstance(leaf, Tensor) else (leaf,)
    return numbers


class Call(NamedTuple):
    function: Callable[..., Any]
    #: The form of (args, kwargs).
    arguments: Form
    #: How many of the leaves are theirs.
    given: int
    surroundings: Surroundings
    #: The form of each input in the surroundings.
    inputs: tuple[Form, ...]
    leaves: list[Any]
    modes: Modes

    def names(self) -> dict[int, str]:
        """Those of the parameters whose arguments are leaves, by the leaves' places."""
        (_, _, args), (_, keys, values) = self.arguments[2]
        try:
            signature = inspect.signature(getattr(self.function, "forward", self.function))
            forms = signature.bind(*args, **dict(zip(keys, values, strict=True))).arguments
        except (TypeError, ValueError):
            return {}
        # The compiler has such names for the others.
        taken = re.compile(r"(arg|number)\d+")
        return {
            x: name for name, x in forms.items() if type(x) is int and not taken.fullmatch(name)
        }

    def learned(self) -> tuple[int, ...]:
        """The places of the leaves that need gradients."""
        leaves = enumerate(self.leaves if self.modes.gradients else ())
        return tuple([i for i, x in leaves if isinstance(x, Tensor) and x.requires_grad])

    def repeat(self, leaves: Sequence[Any], symbolic_math: bool) -> tuple[Form, list[Any]]:
        """The result for other leaves, taken apart.

        Raises:
            HiddenState: The function has changed something besides tensors.
        """
        args, kwargs = arguments = rebuild(self.arguments, leaves)
        inputs = [rebuild(form, leaves) for form in self.inputs]
        before, after, results = Leaves(), Leaves(), Leaves()
        given = before.add(arguments)
        with TRACING, self.surroundings.restored(inputs, symbolic_math):
            form = results.add(self.function(*args, **kwargs))
            now = self.surroundings.read()
        if now is None or not _are_same(now, inputs) or Modes.now() != self.modes:
            raise HiddenState("it changes an object, a closure or a setting")
        if after.add(arguments) != given or not _are_same(after, before):
            raise HiddenState("it changes a container among its arguments")
        for made in objects_in(form):
            if not isinstance(made, type) and id(made) not in self.surroundings.objects:
                raise HiddenState("it returns an object that is no tuple, list, dict or dataclass")
        return form, results


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))
