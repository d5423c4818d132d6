"""Chooses the kernel by the form in which a model hands us its keys and values."""

from torch import Tensor

from attnc.torch._operands import autocast
from attnc.torch._sdpa import attend
from attnc.torch._stored import Scores, Stored, attend_stored
from attnc.transformers._deferred import open_tensor
from attnc.transformers._latents import find_latents
from attnc.transformers._quantized import is_closed


def _part(tensor: Tensor) -> list[Tensor]:
    if not tensor.shape[-1]:
        return []
    return tensor.stored() if is_closed(tensor) else [open_tensor(tensor)]


def attend_to(
    query: Tensor, key: Tensor, value: Tensor, scores: Scores, indices: Tensor | None = None
) -> Tensor:
    if latents := find_latents(key, value):
        compressed = latents.compressed
        if indices is not None or latents.is_better(query.shape[2]):
            stored = Stored(_part(compressed), [], compressed.shape[-1], _part(latents.rotated))
            scores = scores._replace(scale=_scale_of(scores, query))
            return latents.project(attend_stored(latents.absorb(query), stored, scores, indices))
    if indices is not None or is_closed(key) or is_closed(value):
        stored = Stored(_part(key), _part(value), value.shape[-1])
        return attend_stored(autocast(query)[0], stored, scores, indices)
    masks, dropout, causal, scale, softcap, sinks = scores
    bias, mask = [None, None, *masks][-2:]
    key, value = open_tensor(key), open_tensor(value)
    return attend(query, key, value, dropout, causal, True, scale, mask, bias, softcap, sinks)


def _scale_of(scores: Scores, query: Tensor) -> float:
    return float(query.shape[-1] ** -0.5) if scores.scale is None else scores.scale
