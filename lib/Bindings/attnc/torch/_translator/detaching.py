"""Makes `no_grad` visible in a trace, which is otherwise the same with and without it."""

from typing import Any

import torch
from torch import Tensor

_ALIASES = {Tensor.detach, torch.detach, Tensor.data.__get__}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}


class HiddenWrite(Exception):
    """A tensor's value changes while its gradient does not, which no trace of values can say."""


def _is_real(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


class Detacher:
    def __init__(self) -> None:
        #: The results of `detach`, and the views of them, by their ids.
        self._aliases: dict[int, Tensor] = {}

    def check(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = getattr(function, "__name__", "")
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if args and (writes or kwargs.get("inplace")) else kwargs.get("out")
        is_hidden = not torch.is_grad_enabled() or id(target) in self._aliases
        if _is_real(target) and (is_hidden or name == "detach_"):
            raise HiddenWrite(f"'{name}' changes a tensor behind autograd's back")

    def finish(self, function: Any, args: Any, result: Any) -> Any:
        is_part = function is Tensor.__getitem__ and id(args[0]) in self._aliases
        if function in _ALIASES or is_part:
            self._aliases[id(result)] = result
        if torch.is_grad_enabled():
            return result
        if isinstance(result, (tuple, list)) and any(map(_is_real, result)):
            return type(result)([x.detach() if _is_real(x) else x for x in result])
        return result.detach() if _is_real(result) else result
