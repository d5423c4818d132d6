"""Refuses a model that would never call us. transformers checks only for its own back ends."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from attnc.transformers._attention import expect_inputs
from attnc.transformers._latents import defer_expansions, has_latents
from attnc.transformers._weights import watch_for_requests

NAME = "attnc"


def _refuse(layer: type, *arguments: Any, **named: Any) -> NoReturn:
    raise NotImplementedError(
        f"the models of {layer.__module__} do not let a back end replace their attention, which "
        f"{layer.__name__} computes itself; use attn_implementation='eager' for it"
    )


def _file_of(model: PreTrainedModel) -> ModuleType | None:
    """Where the model's layers are, even if the user has derived a class from it."""
    kinds = [kind for kind in type(model).__mro__ if issubclass(kind, PreTrainedModel)]
    return sys.modules.get(kinds[:-1][-1].__module__) if kinds[:-1] else None


def _layers_in(file: ModuleType) -> list[type]:
    kinds = [x for x in vars(file).values() if isinstance(x, type) and issubclass(x, nn.Module)]
    return [kind for kind in kinds if kind.__module__ == file.__name__]


def _check(model: PreTrainedModel) -> None:
    file = _file_of(model)
    if file is None:
        return
    built = {type(layer) for layer in model.modules()}
    for kind in _layers_in(file):
        if "Attention" in kind.__name__ and not hasattr(file, "ALL_ATTENTION_FUNCTIONS"):
            _refuse(kind)
    for name, member in list(vars(file).items()):
        # A layer that is picked from a table by the back end's name would give a bare KeyError.
        if name.endswith("ATTENTION_CLASSES") and "eager" in member:
            member.setdefault(NAME, functools.partial(_refuse, member["eager"]))
            if built.intersection(member.values()):
                _refuse(member["eager"])


def _admit(model: PreTrainedModel) -> None:
    _check(model)
    expect_inputs(inspect.signature(model.forward).parameters)
    watch_for_requests(model)
    if (file := _file_of(model)) and any(map(has_latents, _layers_in(file))):
        defer_expansions(model)


def check_models_as_they_load() -> None:
    """transformers has no hook for this, so we wrap the two methods that take a back end's name."""
    choose, switch = (
        PreTrainedModel.get_correct_attn_implementation,
        PreTrainedModel.set_attn_implementation,
    )

    @functools.wraps(choose)
    def checked_choose(self: PreTrainedModel, *arguments: Any, **named: Any) -> Any:
        name = choose(self, *arguments, **named)
        if name == NAME:
            _admit(self)
        return name

    @functools.wraps(switch)
    def checked_switch(
        self: PreTrainedModel, attn_implementation: Any, *rest: Any, **named: Any
    ) -> Any:
        if attn_implementation == NAME:
            for part in self.modules():
                if isinstance(part, PreTrainedModel):
                    _check(part)
        return switch(self, attn_implementation, *rest, **named)

    PreTrainedModel.get_correct_attn_implementation = checked_choose
    PreTrainedModel.set_attn_implementation = checked_switch
