"""Attention for models that list each query's keys, as DeepSeek's sparse attention does.

Their `indices` are [batch, queries, list], and any that is out of range is padding.
"""

import torch
from torch import Tensor
from transformers.masking_utils import build_selection_mask

from attnc.torch._operands import with_rank
from attnc.torch._stored import PADDING, Scores
from attnc.transformers._keys import attend_to
from attnc.transformers._latents import find_latents


def _lists_of(indices: Tensor) -> Tensor:
    if indices.dim() not in (3, 4) or indices.dtype not in (torch.int32, torch.int64):
        shown = f"{indices.dtype} {list(indices.shape)}"
        raise ValueError(f"'indices' must be integers of [batch, queries, list], not {shown}")
    return indices.unsqueeze(1) if indices.dim() == 3 else indices


def is_short(indices: Tensor, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Otherwise it is quicker to pass over all the keys."""
    listed, latents = _lists_of(indices).shape[-1], find_latents(key, value)
    return listed < key.shape[2] and (not latents or latents.is_better(query.shape[2], listed))


def as_mask(indices: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return _for_heads(build_selection_mask(_lists_of(indices), key.shape[2]), query)


def attend_to_lists(
    query: Tensor, key: Tensor, value: Tensor, scores: Scores, indices: Tensor
) -> Tensor:
    lists, keys = _lists_of(indices), key.shape[2]
    is_listed = (lists >= 0) & (lists < keys)
    places = torch.where(is_listed, lists, 0).long()
    masks = [_pick(mask.expand(*mask.shape[:-1], keys), places, query) for mask in scores.masks]
    lists = torch.where(is_listed, lists, PADDING)
    out = attend_to(query, key, value, scores._replace(masks=masks), lists)

    # Eager's mask is finite, so a padding token, which lists no key, weighs them all alike.
    is_empty = ~is_listed.any(-1, keepdim=True)
    is_finite = any(mask.is_floating_point() for mask in scores.masks) and scores.sinks is None
    if is_finite and (torch.compiler.is_compiling() or is_empty.any()):
        mean = attend_to(torch.zeros_like(query[:, :, :1]), key, value, Scores())
        out = torch.where(_for_heads(is_empty, query), mean, out)
    return out


def _for_heads(x: Tensor, query: Tensor) -> Tensor:
    return x if x.shape[1] == 1 else x.repeat_interleave(query.shape[1] // x.shape[1], 1)


def _pick(mask: Tensor, places: Tensor, query: Tensor) -> Tensor:
    places = _for_heads(places, query)
    return torch.take_along_dim(with_rank(mask, 4), places, -1)
