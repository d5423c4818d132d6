"""scaled_dot_product_attention, and the custom op that it shares with the transformers back end."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

import attnc
from attnc.torch._graph import ELEMENTS, AttentionGraph, tensor_type
from attnc.torch._operands import (
    LOADED_KERNELS,
    as_number,
    empty_output,
    needs_dispatch,
    prepare,
    refuse_gradients,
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
    if isinstance(attn_mask, CausalBias):
        if is_causal:
            raise ValueError("is_causal cannot be combined with a CausalBias")
        attn_mask, causal = _read_bias(attn_mask, query, key)
    masks = [] if attn_mask is None else [attn_mask]
    return attend(query, key, value, masks, dropout_p, causal, scale, enable_gqa)


def _read_bias(bias: CausalBias, query: Tensor, key: Tensor) -> tuple[Tensor | None, str | None]:
    """A mask or an alignment. As in PyTorch, the lengths matter only if they move the diagonal."""
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    if bias.variant == CausalVariant.UPPER_LEFT or queries == keys:
        return None, "top_left"
    if queries == query.shape[-2] and keys == key.shape[-2]:
        return None, "bottom_right"
    if queries not in (1, query.shape[-2]) or keys not in (1, key.shape[-2]):
        raise ValueError(
            f"attn_mask is a CausalBias for lengths {queries} and {keys}, "
            f"not {query.shape[-2]} and {key.shape[-2]}"
        )
    return query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries), None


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
    for_op = needs_dispatch(tensors)
    numbers = as_number(scale, for_op), as_number(softcap, for_op)
    out = (_OP if for_op else _run)(query, key, value, masks, sinks, causal, *numbers)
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
    has_scale: bool,
    has_softcap: bool,
) -> attnc.Kernel:
    graph = AttentionGraph(*operands)
    graph.scale(has_scale)
    if has_softcap:
        cap = graph.number("softcap")
        one = graph.add(f"arith.constant 1.0 : {graph.real}")
        inverse = graph.add(f"arith.divf {one}, {cap} : {graph.real}")
        graph.then(f"attn.scale {graph.scores} by {inverse} : !scores")
        graph.then(f"math.tanh {graph.scores} : !scores")
        graph.then(f"attn.scale {graph.scores} by {cap} : !scores")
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
    scale: Tensor | float | None,
    softcap: Tensor | float | None,
) -> Tensor:
    shape = query.shape
    extras, forms = [number for number in (scale, softcap) if number is not None], []
    for mask in masks:
        fitted = _fit(mask, (*shape[:-1], key.shape[-2]))
        extras.append(fitted)
        forms.append((fitted.dtype, fitted.shape[-3] == 1, fitted.shape[-2] == 1))
    if sinks is not None:
        extras.append(sinks.to(torch.promote_types(query.dtype, torch.float32)))
    operands = (query.dtype, len(shape), shape[-1], value.shape[-1])
    options = (sinks is not None, causal, scale is not None, softcap is not None)
    kernel = _compile(query.device, operands, tuple(forms), *options)
    return kernel(query, key, value, *extras, out=empty_output(query, value))


# torch.library.custom_op would add several times as much to each call.
_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
_LIBRARY.define(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor[] masks, "
    "Tensor? sinks, str? causal, Tensor? scale, Tensor? softcap) -> Tensor"
)
_OP = torch.ops.attnc.scaled_dot_product_attention.default
_LIBRARY.impl(_OP, _run, "CompositeExplicitAutograd")
torch.library.register_fake(_OP, lambda query, key, value, *_: empty_output(query, value))
