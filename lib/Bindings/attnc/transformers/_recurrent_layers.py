"""Points the recurrent layers of one model at our kernels.

A layer calls functions of its model's file. It gets a copy of its `forward` that finds ours under
their names, so its logic for caches and padding stays its own, and no other model changes.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import nn

from attnc.torch._gated import has_activation
from attnc.transformers._recurrences import FUNCTIONS, gated_norm

Model = TypeVar("Model", bound=nn.Module)

#: A layer is recurrent if it calls one of these.
_RECURRENCES = {"torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention", "mamba2_scan_forward"}
#: These lie between a layer and the functions that we replace.
_BETWEEN = ("causal_conv1d_forward", "mamba2_scan_forward")


def _with_globals(function: Any, names: dict[str, Any]) -> Any:
    """A copy of a function, within copies of its decorators."""
    closure, inner = function.__closure__, getattr(function, "__wrapped__", None)
    if inner is not None:
        copy, names = _with_globals(inner, names), function.__globals__
        closure = tuple(CellType(copy) if x == CellType(inner) else x for x in closure)
    result = FunctionType(function.__code__, names, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result if inner is None else functools.update_wrapper(result, copy)


def _bare(function: Any) -> Any:
    """If the package `kernels` is installed, it has put a module in the function's place."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


@functools.cache
def _our_forward(kind: Any) -> Callable[..., Any] | None:
    own = inspect.unwrap(kind.forward)
    if not isinstance(own, FunctionType) or _RECURRENCES.isdisjoint(own.__code__.co_names):
        return None
    names = own.__globals__ | FUNCTIONS
    # Dynamo would look a global up in the module of that name.
    del names["__name__"]
    names |= {x: _with_globals(_bare(names[x]), names) for x in _BETWEEN if x in names}
    forward: Callable[..., Any] = _with_globals(kind.forward, names)
    return forward


def _is_gated_norm(layer: nn.Module) -> bool:
    kind = type(layer)
    is_known = kind.__module__.startswith("transformers.") and kind.__name__.endswith(
        "RMSNormGated"
    )
    return is_known and has_activation(getattr(layer, "activation", None))


def _replace_forward(layer: nn.Module, forward: Callable[..., Any]) -> None:
    # A hook, such as accelerate's, keeps the method that it wraps under another name.
    methods = [MethodType(x, layer) for x in (type(layer).forward, forward)]
    names = [name for name, x in vars(layer).items() if isinstance(x, MethodType) and x in methods]
    for name in names or ["forward"]:
        setattr(layer, name, methods[1])


def _norm_forward(*arguments: Any, **named: Any) -> Any:
    return gated_norm(*arguments, **named)


# A bound method is pickled by its name, so a model that is loaded again has its own.
_norm_forward.__name__ = "forward"


def use_recurrent_kernels(model: Model) -> Model:
    """Runs a model's Gated DeltaNet, KDA and Mamba-2 layers on attnc's kernels, and returns it.

    That covers the recurrence, the short convolution and the gated norm, forward and backward.

    Raises:
        ValueError: The model has no such layer.
    """
    layers = [(x, forward) for x in model.modules() if (forward := _our_forward(x.__class__))]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no Gated DeltaNet, KDA or Mamba-2 layer")
    for layer, forward in layers:
        _replace_forward(layer, forward)
        for norm in filter(_is_gated_norm, layer.children()):
            _replace_forward(norm, _norm_forward)
    return model
