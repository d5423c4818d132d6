"""Importing this module adds `attn_implementation="attnc"` to Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from attnc.transformers._attention import attention
from attnc.transformers._cache import QuantizedCache
from attnc.transformers._masks import make_mask
from attnc.transformers._models import NAME, check_models_as_they_load
from attnc.transformers._recurrent_layers import use_recurrent_kernels

__all__ = ["QuantizedCache", "use_recurrent_kernels"]

AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
check_models_as_they_load()
