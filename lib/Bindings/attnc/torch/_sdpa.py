"""scaled_dot_product_attention, and the custom op that it shares with the transformers back end."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.bias import CausalBias, CausalVariant

import attnc
from attnc.torch._graph import ELEMENTS, AttentionGraph, tensor_type
from attnc.torch._operands import (
    LOADED_KERNELS,
    as_tensor,
    empty_output,
    prepare,
    refuse_gradients,
    with_rank,
)
from attnc.torch._shortcuts import Plan, shortcuts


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
    if not (dropout_p or is_dynamo_compiling()):
        out = _shortcut(query, key, value, causal, enable_gqa, scale, attn_mask)
        if out is not None:
            return out
    if isinstance(attn_mask, CausalBias):
        if is_causal:
            raise ValueError("is_causal cannot be combined with a CausalBias")
        attn_mask, causal = _read_bias(attn_mask, query, key)
    return attend(query, key, value, dropout_p, causal, enable_gqa, scale, attn_mask)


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
    dropout: float,
    causal: str | None,
    grouped: bool,
    scale: float | None,
    mask: Tensor | None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """A boolean mask or bias selects and a float one adds, both after the softcap."""
    if dropout:
        raise NotImplementedError(
            f"attnc has no dropout, but the probability is {dropout}; put the model in eval mode"
        )
    if not is_dynamo_compiling():
        out = _shortcut(query, key, value, causal, grouped, scale, mask, bias, softcap, sinks)
        if out is not None:
            return out
    masks = [x for x in (bias, mask) if x is not None]
    refuse_gradients([query, key, value, scale, softcap, sinks, *masks])
    *operands, rank = _prepare(query, key, value, masks, grouped)
    out = _OP(*operands, masks, sinks, causal, as_tensor(scale), as_tensor(softcap))
    return _without_padding(out, rank)


def _prepare(
    query: Tensor, key: Tensor, value: Tensor, masks: Sequence[Tensor], grouped: bool
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The operands of the op, and the rank of the result."""
    rank = max(query.dim(), key.dim(), value.dim())
    for mask in masks:
        if mask.dim() > rank:
            raise ValueError(f"the mask has {mask.dim()} dimensions, but the scores have {rank}")
    return *prepare(query, key, value, grouped), rank


def _without_padding(out: Tensor, rank: int) -> Tensor:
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


def _choose_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Sequence[Tensor],
    sinks: Tensor | None,
    causal: str | None,
    scale: Any,
    softcap: Any,
) -> tuple[attnc.Kernel, list[Any]]:
    """The kernel for the op's arguments, and its inputs."""
    shape = query.shape
    masks = [_fit(mask, (*shape[:-1], key.shape[-2])) for mask in masks]
    forms = tuple((mask.dtype, mask.shape[-3] == 1, mask.shape[-2] == 1) for mask in masks)
    if sinks is not None:
        sinks = sinks.to(torch.promote_types(query.dtype, torch.float32))
    operands = (query.dtype, len(shape), shape[-1], value.shape[-1])
    options = (sinks is not None, causal, scale is not None, softcap is not None)
    inputs = [query, key, value, scale, softcap, *masks, sinks]
    return _compile(query.device, operands, forms, *options), inputs


def _plan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: str | None,
    grouped: bool,
    scale: Any,
    mask: Tensor | None,
    bias: Tensor | None = None,
    softcap: Any = None,
    sinks: Tensor | None = None,
) -> Plan:
    scale, softcap = (as_tensor(x) if isinstance(x, Tensor) else x for x in (scale, softcap))
    masks = {place: x for place, x in ((7, bias), (6, mask)) if x is not None}
    query, key, value, rank = _prepare(query, key, value, [*masks.values()], grouped)
    kernel, inputs = _choose_kernel(
        query, key, value, [*masks.values()], sinks, causal, scale, softcap
    )
    places = [0, 1, 2, 5, 8, *masks, 9]
    given = [(place, x) for place, x in zip(places, inputs, strict=True) if x is not None]
    return Plan(kernel, given, [_without_padding(empty_output(query, value), rank)])


_shortcut = shortcuts(_plan)


def _run(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    kernel, inputs = _choose_kernel(query, key, value, *rest)
    return kernel(*[x for x in inputs if x is not None], out=empty_output(query, value))


# torch.library.custom_op would add several times as much to each call.
_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
_LIBRARY.define(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor[] masks, "
    "Tensor? sinks, str? causal, Tensor? scale, Tensor? softcap) -> Tensor"
)
_OP = torch.ops.attnc.scaled_dot_product_attention.default
_LIBRARY.impl(_OP, _run, "CompositeExplicitAutograd")
torch.library.register_fake(_OP, lambda query, key, value, *_: empty_output(query, value))
