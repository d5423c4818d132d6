"""The attention function. It computes what eager attention does, or names what it cannot."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from attnc.torch._operands import dropout_inputs
from attnc.torch._stored import Scores
from attnc.torch._translator import ops
from attnc.transformers._keys import attend_to
from attnc.transformers._lists import as_mask, attend_to_lists, is_short
from attnc.transformers._masks import read_mask
from attnc.transformers._weights import are_weights_requested, compute_weights

#: A model hands its keyword arguments down to every layer. These have had their effect elsewhere.
_for_other_layers = {"use_cache", "past_key_values", "cache_position", "position_ids", "seq_idx"}
_for_other_layers |= {"output_hidden_states", "output_router_logits", "return_dict"}
_for_other_layers |= {"logits_to_keep", "labels", "shift_labels", "num_items_in_batch"}
_for_other_layers |= {"token_type_ids", "deterministic"}

#: Some back end or model changes attention by these, whoever else takes them too.
_FOR_ATTENTION = {"sliding_window", "indices", "block_indices", "sinks", "head_mask", "cache"}
_FOR_ATTENTION |= {"cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens"}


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
    indices: Tensor | None = None,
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
    # A kernel has the usual scale built in.
    scale = None if isinstance(scaling, float) and scaling == query.shape[-1] ** -0.5 else scaling
    dropping = _, seed = dropout_inputs(dropout, query)
    masks = [x for x in (position_bias, mask) if x is not None]
    shows_weights = output_attentions or are_weights_requested()
    if indices is not None and (
        shows_weights or causal or not is_short(indices, query, key, value)
    ):
        # A mask that comes with lists includes them.
        masks += [as_mask(indices, query, key)] if mask is None else []
        indices = None
    scores = Scores(masks, dropping, causal, scale, softcap, s_aux)
    if indices is None:
        out = attend_to(query, key, value, scores)
    else:
        out = attend_to_lists(query, key, value, scores, indices)
    weights = None
    if shows_weights:
        weights = compute_weights(query, key, masks, causal, scale, softcap, s_aux)
        weights = weights if seed is None else ops.dropout(weights, dropout, seed)
    return out.transpose(1, 2).contiguous(), weights


def expect_inputs(names: Iterable[str]) -> None:
    """The parameters of a model's `forward`, such as `image_sizes`, may reach us as well."""
    _for_other_layers.update(set(names) - _FOR_ATTENTION)


def _refuse_others(others: dict[str, Any], has_mask: bool, length: int) -> None:
    for name, value in others.items():
        if value is None or name in _for_other_layers:
            continue
        # FlashAttention takes a window in place of a mask. Any mask that comes with it includes it.
        if name != "sliding_window" or not (has_mask or value >= length):
            shown = f"a tensor of {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise NotImplementedError(f"attnc cannot take '{name}' into account; it is {shown}")
