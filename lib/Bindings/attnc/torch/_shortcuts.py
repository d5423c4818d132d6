"""Repeats a call on CPU tensors in a few microseconds, once a call of its form has been planned."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from attnc import Kernel, _core

_PYTORCH = _core.PyTorch()


class Plan(NamedTuple):
    kernel: Kernel
    #: For each input of the kernel, the index of an argument and what the kernel gets of it.
    #: Only a number or a tensor that has at most been broadcast makes a shortcut.
    inputs: Sequence[tuple[int, Any]]
    #: Tensors that are laid out as the results should be. By default those are contiguous.
    outputs: Sequence[Tensor] = ()


def shortcuts(plan: Callable[..., Plan | None], exact: bool = False) -> Callable[..., Any]:
    """A function that calls the kernel which `plan` chose for the first arguments of their form.

    It gives the result or a tuple of them, or None if the call has to go through PyTorch. Dynamo
    cannot trace it.

    The form has the state of autocast; the types of floats and integers; the dtypes of tensors,
    which of their sizes are 1 or equal, which strides are 0, and which exceed the one before; the
    sizes that the kernel fixes, or with `exact` all of them; and the values of other arguments.
    """
    return partial(_core.take_shortcut, _PYTORCH, {}, partial(_record, plan), exact)


def _record(
    make_plan: Callable[..., Plan | None], arguments: tuple[Any, ...], sizes: list[int]
) -> _core.Replay | None:
    if (plan := make_plan(*arguments)) is None:
        return None
    sources = []
    for parameter, (index, value) in zip(plan.kernel.inputs, plan.inputs, strict=True):
        given = arguments[index]
        if isinstance(given, Tensor):
            if not (_is_broadcast(value, given) and set(value.shape) <= set(sizes)):
                return None
            sources.append((index, [sizes.index(size) for size in value.shape]))
        elif value is given and parameter.dtype in ("float64", "int64"):
            sources.append((index, []))
        else:
            return None
    orders = [list(output.dim_order()) for output in plan.outputs]
    orders = orders or [list(range(len(output.shape))) for output in plan.kernel.outputs]
    return _core.Replay(plan.kernel._code, sources, orders)


def _is_broadcast(view: Any, base: Tensor) -> bool:
    if not isinstance(view, Tensor) or view.dim() < base.dim() or view.dtype != base.dtype:
        return False
    steps = [0] * (view.dim() - base.dim())
    steps += [stride * (size != 1) for size, stride in zip(base.shape, base.stride(), strict=True)]
    axes = zip(view.shape, view.stride(), steps, strict=True)
    return view.data_ptr() == base.data_ptr() and all(n == 1 or a == b for n, a, b in axes)
