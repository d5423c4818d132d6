"""The attention function. It computes what eager attention does, or names what it cannot."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import output_capturing

from attnc.torch._sdpa import attend
from attnc.transformers._masks import read_mask

#: A model hands its keyword arguments down to every layer. These have had their effect elsewhere.
_for_other_layers = {"use_cache", "past_key_values", "cache_position", "position_ids", "seq_idx"}
_for_other_layers |= {"output_hidden_states", "output_router_logits", "return_dict"}
_for_other_layers |= {"logits_to_keep", "labels", "shift_labels", "num_items_in_batch"}
_for_other_layers |= {"token_type_ids", "deterministic"}

#: Some back end or model changes attention by these, whoever else takes them too.
_FOR_ATTENTION = {"sliding_window", "indices", "block_indices", "sinks", "head_mask", "cache"}
_FOR_ATTENTION |= {"cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens"}

#: FlashAttention takes these in place of a mask. Any mask that comes with them includes them.
_IN_THE_MASK = {"sliding_window", "indices"}


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, tokens, width], and returns [batch, tokens, heads, width]."""
    _refuse_others(others, attention_mask is not None, max(query.shape[2], key.shape[2]))
    mask, causal = read_mask(attention_mask, query, key)
    if is_causal and attention_mask is None:
        if query.shape[2] != key.shape[2]:
            raise ValueError(
                f"is_causal=True without a mask does not say which of the {key.shape[2]} keys "
                f"the {query.shape[2]} queries line up with"
            )
        causal = "top_left"
    masks = [x for x in (position_bias, mask) if x is not None]
    # A kernel has the usual scale built in.
    scale = None if isinstance(scaling, float) and scaling == query.shape[-1] ** -0.5 else scaling
    out = attend(query, key, value, masks, dropout, causal, scale, True, softcap, s_aux)
    weights = None
    if output_attentions or _wants_weights():
        weights = _weights(query, key, masks, causal, scale, softcap, s_aux)
    return out.transpose(1, 2).contiguous(), weights


def expect_inputs(names: Iterable[str]) -> None:
    """The parameters of a model's `forward`, such as `image_sizes`, may reach us as well."""
    _for_other_layers.update(set(names) - _FOR_ATTENTION)


def _refuse_others(others: dict[str, Any], has_mask: bool, length: int) -> None:
    for name, value in others.items():
        if value is None or name in _for_other_layers or (has_mask and name in _IN_THE_MASK):
            continue
        if name != "sliding_window" or value < length:
            shown = f"a tensor of {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise NotImplementedError(f"attnc cannot take '{name}' into account; it is {shown}")


def _wants_weights() -> bool:
    """Not every model hands `output_attentions` down, and transformers has no public way to ask."""
    recorded = output_capturing._active_collector.get() or ()
    if any(name.endswith("attentions") for name in recorded):
        return True
    if torch.compiler.is_compiling():
        return False
    # In older models, such as Falcon, it gets as far as the layer that calls us.
    return bool(sys._getframe(2).f_locals.get("output_attentions"))


def _weights(
    query: Tensor,
    key: Tensor,
    masks: list[Tensor],
    causal: str | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """The matrix that the kernel never stores."""
    real = torch.promote_types(query.dtype, torch.float32)
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = (
        query.to(real) @ key.to(real).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    )
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    queries, keys = scores.shape[-2:]
    if causal:
        keep = scores.new_ones(queries, keys, dtype=torch.bool)
        masks = [*masks, keep.tril(0 if causal == "top_left" else keys - queries)]
    for mask in masks:
        scores = (
            scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        )
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(is_blind, 0)[..., :keys].to(query.dtype)
