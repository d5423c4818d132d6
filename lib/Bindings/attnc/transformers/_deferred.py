"""Tensors that a model passes along to our attention, which needs none of their elements."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

#: Each gives the tensor itself if that is as it is wanted.
_CONVERSIONS = {"to", "type_as", "float", "half", "bfloat16", "cpu", "cuda"}


class Deferred(Tensor):  # type: ignore[misc]
    """Takes no memory unless a model's own code looks at it."""

    #: Once a model has seen its elements, it may have changed them.
    opened: Tensor | None = None

    @classmethod
    def blank(cls, shape: Any, dtype: Any, device: Any) -> Self:
        nothing = torch.full((), torch.nan, dtype=dtype, device=device)
        result: Self = nothing.expand(shape).as_subclass(cls)
        return result

    def compute(self) -> Tensor:
        raise NotImplementedError

    def open(self) -> Tensor:
        if self.opened is None:
            self.opened = self.compute()
        return self.opened

    def answer(self, name: str, args: Any, kwargs: Any) -> Any:
        """The result of a method, if it is known without the elements."""
        if name in _CONVERSIONS and not any(isinstance(x, Deferred) for x in args):
            empty = torch.empty(0, dtype=self.dtype, device=self.device)
            return self if getattr(empty, name)(*args, **kwargs) is empty else NotImplemented
        return NotImplemented

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _reads_no_element(function):
            return super().__torch_function__(function, (), args, kwargs)
        if args and isinstance(args[0], Deferred) and args[0].opened is None:
            result = args[0].answer(function.__name__, args[1:], kwargs or {})
            if result is not NotImplemented:
                return result
        args, kwargs = map_aggregate((args, kwargs or {}), open_tensor)
        return function(*args, **kwargs)


def _reads_no_element(function: Any) -> bool:
    name = function.__name__
    if name == "__get__":
        return function.__self__.__name__ not in ("T", "mT", "H", "mH", "data", "real")
    is_flag = name.lstrip("_").startswith("is_") and name != "is_nonzero"
    return is_flag or name in (
        "size",
        "dim",
        "numel",
        "stride",
        "storage_offset",
        "untyped_storage",
    )


def open_tensor(value: Any) -> Any:
    return value.open() if isinstance(value, Deferred) else value
