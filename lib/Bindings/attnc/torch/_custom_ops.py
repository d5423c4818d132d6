"""Custom ops that have gradients, and stay whole under torch.compile, torch.export and vmap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# torch.library.custom_op would add several times as much to each call.
_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
#: In a set of dispatch keys, a lower bit has a later turn.
_AFTER_AUTOGRAD = torch.DispatchKeySet(torch.DispatchKey.AutogradOther).raw_repr() - 1

Rule = Callable[..., Any]


def needs_gradients(values: Sequence[Any]) -> bool:
    """It looks into lists."""
    return torch.is_grad_enabled() and any(
        x.requires_grad if isinstance(x, Tensor) else isinstance(x, list) and needs_gradients(x)
        for x in values
    )


def _register(schema: str, run: Rule, fake: Rule, mapped: Rule) -> Any:
    name, _, overload = schema.partition("(")[0].partition(".")
    _LIBRARY.define(schema)
    op = getattr(getattr(torch.ops.attnc, name), overload or "default")
    _LIBRARY.impl(op, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    torch.library.register_vmap(op, mapped, lib=_LIBRARY)
    return op


def define_op(schema: str, run: Rule, train: Rule, fake: Rule, mapped: Rule) -> Any:
    """`train` stands in for `run` if gradients are needed."""
    op = _register(schema, run, fake, mapped)

    def under_autograd(keys: Any, *arguments: Any) -> Any:
        if needs_gradients(arguments):
            return train(*arguments)
        return op.redispatch(keys.from_raw_repr(keys.raw_repr() & _AFTER_AUTOGRAD), *arguments)

    _LIBRARY.impl(op, under_autograd, "Autograd", with_keyset=True)
    return op


def define_drop_in(schema: str, run: Rule, train: Rule, fake: Rule, mapped: Rule) -> Rule:
    """As `define_op`, but gives a function that takes the shortest way to `run` or `train`."""
    op = define_op(schema, run, train, fake, mapped)
    # It saves a stop in Python.
    quick = _register(schema.replace("(", ".no_grad(", 1), run, fake, mapped)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*arguments)
        if not torch.is_grad_enabled():
            return quick(*arguments)
        # torch.func cannot follow an autograd.Function from within an op.
        return (train if needs_gradients(arguments) else op)(*arguments)

    return call
