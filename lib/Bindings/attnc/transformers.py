"""Importing this module adds `attn_implementation="attnc"` to Hugging Face transformers."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from attnc.torch._sdpa import attend

__all__: list[str] = []

#: Some models pass these, and count on the back end to change the result by them.
_UNSUPPORTED = ("indices", "block_indices", "sinks")


def _attention(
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
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, width], and returns [batch, tokens, heads, width]."""
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise NotImplementedError(f"attnc cannot take this model's '{name}' into account")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # The mask is left out only where the queries start at the first key, or one query sees all.
    causal = "top_left" if attention_mask is None and is_causal and query.shape[2] > 1 else None
    masks = [mask for mask in (position_bias, attention_mask) if mask is not None]
    out = attend(query, key, value, masks, dropout, causal, scaling, True, softcap, s_aux)
    return out.transpose(1, 2).contiguous(), None


@cache
def _check_model(config_module: str) -> None:
    """A model with attention code of its own would take our masks for additive ones."""
    module = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    members = vars(module) if module else {}
    models = [m for m in members.values() if isinstance(m, type) and issubclass(m, PreTrainedModel)]
    is_pluggable = "ALL_ATTENTION_FUNCTIONS" in members and any(
        getattr(model, flag, False)
        for model in models
        for flag in ("_supports_sdpa", "_supports_flash_attn")
    )
    if models and not is_pluggable:
        raise NotImplementedError(
            f"the models of {members['__name__']} do not let a back end replace their attention"
        )


def _mask(*arguments: Any, config: Any = None, **named: Any) -> Tensor | None:
    if config is not None and not torch.compiler.is_compiling():
        _check_model(type(config).__module__)
    return sdpa_mask(*arguments, **named)


AttentionInterface.register("attnc", _attention)
AttentionMaskInterface.register("attnc", _mask)
