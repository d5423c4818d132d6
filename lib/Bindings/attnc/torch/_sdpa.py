"""scaled_dot_product_attention, and the custom op that it shares with the transformers back end."""

from functools import lru_cache

import torch
from torch import Tensor

import attnc
from attnc.torch._graph import ELEMENTS, AttentionGraph, tensor_type
from attnc.torch._operands import (
    LOADED_KERNELS,
    empty_output,
    needs_dispatch,
    prepare,
    refuse_gradients,
    resolve_scale,
    with_rank,
)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, without dropout or gradients."""
    causal = "top_left" if is_causal else None
    # The masks of torch.nn.attention.bias hold an alignment and no data.
    if type(attn_mask).__name__ == "CausalBias" and attn_mask is not None:
        if is_causal:
            raise ValueError("is_causal cannot be combined with a CausalBias")
        causal = "bottom_right" if attn_mask.variant.name == "LOWER_RIGHT" else "top_left"
        attn_mask = None
    masks = [] if attn_mask is None else [attn_mask]
    return attend(query, key, value, masks, dropout_p, causal, scale, enable_gqa)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor],
    dropout: float,
    causal: str | None,
    scale: float | None,
    grouped: bool,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Boolean masks select and float masks add, both after the softcap."""
    if dropout:
        raise NotImplementedError(
            f"attnc has no dropout, but the probability is {dropout}; put the model in eval mode"
        )
    tensors = (query, key, value, *masks) if sinks is None else (query, key, value, sinks, *masks)
    refuse_gradients(tensors)
    rank = max(query.dim(), key.dim(), value.dim())
    for mask in masks:
        if mask.dim() > rank:
            raise ValueError(f"the mask has {mask.dim()} dimensions, but the scores have {rank}")
    query, key, value = prepare(query, key, value, grouped)
    run = _OP if needs_dispatch(tensors) else _run
    out = run(query, key, value, masks, sinks, causal, resolve_scale(scale, query), softcap)
    return out if rank >= 4 else out[(0,) * (4 - rank)]


def _fit(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """Stretches the batch and the keys, and has size 1 where heads or queries share the mask.

    The kernel then tests a tile once for all that share it, and few shapes need their own kernel.
    """
    mask = with_rank(mask, len(scores))
    sizes = mask.shape
    for size, wanted in zip(sizes, scores, strict=True):
        if size != wanted and size != 1:
            raise ValueError(f"a mask of {list(sizes)} does not broadcast to {list(scores)}")
    for axis in (-3, -2):
        if sizes[axis] > 1 and mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, 1)
    if sizes[-1] != scores[-1] or sizes[:-3] != scores[:-3]:
        mask = mask.expand(*scores[:-3], -1, -1, scores[-1])
    return mask


@lru_cache(LOADED_KERNELS)
def _compile(
    device: torch.device,
    operands: tuple[torch.dtype, int, int, int],
    masks: tuple[tuple[torch.dtype, bool, bool], ...],
    sinks: bool,
    causal: str | None,
    scale: float,
    softcap: float | None,
) -> attnc.Kernel:
    graph = AttentionGraph(*operands)
    graph.scale(scale / (softcap or 1))
    if softcap:
        graph.then(f"math.tanh {graph.scores} : !scores")
        graph.scale(softcap)
    batch = "?" * (operands[1] - 3)
    for index, (dtype, *shared) in enumerate(masks):
        if dtype != torch.bool and not dtype.is_floating_point:
            raise TypeError(f"a mask must be boolean or floating-point, not {dtype}")
        sizes = batch + "".join("1" if is_shared else "?" for is_shared in shared) + "?"
        spelling = tensor_type(sizes, ELEMENTS[dtype])
        mask = graph.parameter(f"mask{index}", spelling)
        graph.mask("where" if dtype == torch.bool else "add", mask, spelling)
    if causal:
        graph.then(f"attn.mask {graph.scores} causal {causal} : !scores")
    return graph.compile(device, sinks=sinks)


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor],
    sinks: Tensor | None,
    causal: str | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    shape = query.shape
    extras, forms = [], []
    for mask in masks:
        fitted = _fit(mask, (*shape[:-1], key.shape[-2]))
        extras.append(fitted)
        forms.append((fitted.dtype, fitted.shape[-3] == 1, fitted.shape[-2] == 1))
    if sinks is not None:
        extras.append(sinks.to(torch.promote_types(query.dtype, torch.float32)))
    operands = (query.dtype, len(shape), shape[-1], value.shape[-1])
    kernel = _compile(
        query.device, operands, tuple(forms), sinks is not None, causal, scale, softcap
    )
    return kernel(query, key, value, *extras, out=empty_output(query, value))


# torch.library.custom_op would add several times as much to each call.
_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
_LIBRARY.define(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor[] masks, "
    "Tensor? sinks, str? causal, float scale, float? softcap) -> Tensor"
)
_OP = torch.ops.attnc.scaled_dot_product_attention.default
_LIBRARY.impl(_OP, _run, "CompositeExplicitAutograd")
torch.library.register_fake(_OP, lambda query, key, value, *_: empty_output(query, value))
