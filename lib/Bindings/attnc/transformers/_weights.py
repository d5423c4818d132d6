"""`output_attentions=True`: whether a model was asked for its weights, and the weights."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from attnc.torch._formulas import scores_of
from attnc.torch._sdpa import apply_masks, normalize


class _Requests(threading.local):
    #: How many of the models that this thread is in were asked.
    count = 0


_requests = _Requests()
_watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _is_asked(model: Any, kwargs: dict[str, Any]) -> bool:
    given = kwargs.get("output_attentions")
    return bool(model.config.output_attentions if given is None else given)


def _enter(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if _is_asked(model, kwargs):
        _requests.count += 1


def _leave(model: nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    if _is_asked(model, kwargs):
        _requests.count -= 1


def watch_for_requests(model: nn.Module) -> None:
    """Not every model hands `output_attentions` down to its attention."""
    if model not in _watched:
        _watched.add(model)
        model.register_forward_pre_hook(_enter, with_kwargs=True)
        model.register_forward_hook(_leave, with_kwargs=True, always_call=True)


def are_weights_requested() -> bool:
    return _requests.count > 0


def compute_weights(
    query: Tensor,
    key: Tensor,
    masks: list[Tensor],
    causal: str | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """The matrix that the kernel never stores."""
    scores = scores_of(query, key, query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = apply_masks(scores, masks, causal)
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return normalize(scores, sinks).masked_fill(is_blind, 0).to(query.dtype)
