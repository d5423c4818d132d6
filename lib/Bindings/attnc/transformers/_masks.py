"""Gives a model the masks of eager attention, which say everything and which any model can read.

For `sdpa`, transformers leaves a causal mask out, and the back end must guess that there was one.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from attnc.transformers._deferred import Deferred

#: These read every mask as booleans, so that eager's comes out inverted.
_NEED_BOOLEANS = {"nemotron_asr_streaming_encoder"}


class CausalMask(Deferred):
    alignment: str
    #: The arguments of `make_mask`.
    options: dict[str, Any]

    def compute(self) -> Tensor:
        return _additive(**self.options)


def _find_alignment(
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **others: Any,
) -> str | None:
    """Where the diagonal is, if the mask is causal and nothing more."""
    fits_in_window = allow_is_causal_skip and kv_offset + kv_length < (local_size or 0)
    if mask_function is not causal_mask_function and not fits_in_window:
        return None
    offset = int(q_offset - kv_offset)
    if attention_mask is not None:
        seen = attention_mask[:, kv_offset : kv_offset + offset + q_length]
        if seen.shape[-1] != offset + q_length or not seen.all():
            return None
    if offset == 0:
        return "top_left"
    return "bottom_right" if offset == kv_length - q_length and offset > 0 else None


def _additive(dtype: torch.dtype = torch.float32, **options: Any) -> Tensor | None:
    """`eager_mask`, without a copy for each sequence or query that shares it."""
    keep = sdpa_mask(**options | {"allow_is_causal_skip": False})
    if keep is None or getattr(options.get("config"), "model_type", "") in _NEED_BOOLEANS:
        return keep
    own = keep[tuple(slice(None if step else 1) for step in keep.stride())]
    zero = torch.zeros((), dtype=dtype, device=keep.device)
    return torch.where(own, zero, torch.finfo(dtype).min).expand(keep.shape)


def make_mask(**options: Any) -> Tensor | None:
    # One row is small, and a tracer could not follow a CausalMask.
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    alignment = None if is_traced or options["q_length"] == 1 else _find_alignment(**options)
    if alignment is None:
        return _additive(**options)
    # A static cache moves its offset in place.
    options["q_offset"] = int(options.get("q_offset", 0))
    shape = options["batch_size"], 1, options["q_length"], options["kv_length"]
    mask = CausalMask.blank(shape, options.get("dtype"), options.get("device"))
    mask.alignment, mask.options = alignment, options
    return mask


def read_mask(mask: Tensor | None, query: Tensor, key: Tensor) -> tuple[Tensor | None, str | None]:
    """A tensor, or the alignment that stands for it."""
    if not isinstance(mask, CausalMask):
        return mask, None
    lengths = mask.options["q_length"], mask.options["kv_length"]
    if mask.opened is None and lengths == (query.shape[-2], key.shape[-2]):
        return None, mask.alignment
    return mask.open(), None
