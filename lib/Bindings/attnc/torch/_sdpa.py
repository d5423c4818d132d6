"""scaled_dot_product_attention, and the custom op that it shares with the transformers back end."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.bias import CausalBias, CausalVariant

import attnc
from attnc.torch._flex import flex_attention
from attnc.torch._formulas import (
    LOADED_KERNELS,
    Form,
    Operands,
    compile_formula,
    score_dtype,
    scores_of,
    weigh,
)
from attnc.torch._jagged import jagged_dimension, nest_like
from attnc.torch._operands import (
    as_tensor,
    empty_output,
    mapped_first,
    prepare,
    refuse_gradients,
    refuse_mapped_numbers,
    with_rank,
)
from attnc.torch._shortcuts import Plan, shortcuts
from attnc.torch._translator.ops import mask_scores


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
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise ValueError("as in PyTorch, nested tensors take no attn_mask; use flex_attention")
        _refuse_dropout(dropout_p)
        return _attend_jagged(query, key, value, is_causal, scale, enable_gqa)
    if isinstance(attn_mask, CausalBias):
        if is_causal:
            raise ValueError("is_causal cannot be combined with a CausalBias")
        attn_mask, causal = _read_bias(attn_mask, query, key)
    return attend(query, key, value, dropout_p, causal, enable_gqa, scale, attn_mask)


def _attend_jagged(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None, grouped: bool
) -> Tensor:
    axis = jagged_dimension(query, key, value)
    if axis < query.dim() - 2:  # Each item is a batch of attentions.
        q, k, v = [x.values() for x in (query, key, value)]
        out = attend(q, k, v, 0, "top_left" if is_causal else None, grouped, scale, None)
        return nest_like(query, out, axis)
    if query.dim() == 3:
        q, k, v = [x.unsqueeze(2).transpose(1, 2) for x in (query, key, value)]
        return nest_like(query, _attend_jagged(q, k, v, is_causal, scale, False).values()[0], 1)
    mask_mod = (lambda b, h, i, j: j <= i) if is_causal else None
    return flex_attention(query, key, value, scale=scale, enable_gqa=grouped, mask_mod=mask_mod)


def _refuse_dropout(probability: float) -> None:
    if probability:
        raise NotImplementedError(
            f"attnc has no dropout, but the probability is {probability}; "
            "put the model in eval mode"
        )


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
    _refuse_dropout(dropout)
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
    operands: Operands,
    masks: tuple[tuple[torch.dtype, bool, bool], ...],
    causal: str | None,
    has_scale: bool,
    has_softcap: bool,
    has_sinks: bool,
) -> attnc.Kernel:
    def attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
        inputs = iter(rest)
        scores = scores_of(query, key, next(inputs) if has_scale else operands.usual_scale)
        if has_softcap:
            softcap = next(inputs)
            scores = torch.tanh(scores / softcap) * softcap
        scores = apply_masks(scores, [next(inputs) for _ in masks], causal)
        return [weigh(normalize(scores, next(inputs) if has_sinks else None), value)]

    forms = operands.forms()
    forms |= dict.fromkeys(["scale"] * has_scale + ["softcap"] * has_softcap, float)
    for index, (dtype, *shared) in enumerate(masks):
        if dtype != torch.bool and not dtype.is_floating_point:
            raise TypeError(f"a mask must be boolean or floating-point, not {dtype}")
        sizes = [1 if x else name for x, name in zip(shared, ("heads", "queries"), strict=True)]
        forms[f"mask{index}"] = Form(dtype, (*operands.batch, *sizes, "keys"))
    if has_sinks:
        forms["sinks"] = Form(score_dtype(operands.dtype), (*operands.batch, "heads"))
    return compile_formula(attention, causal, forms, operands.device)


def apply_masks(scores: Tensor, masks: Sequence[Tensor], causal: str | None) -> Tensor:
    for mask in masks:
        scores = mask_scores(scores, mask)
    if causal:
        queries, keys = scores.shape[-2:]
        i, j = (torch.arange(n, device=scores.device) for n in (queries, keys))
        scores = mask_scores(
            scores, j <= (i if causal == "top_left" else i + (keys - queries))[:, None]
        )
    return scores


def normalize(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(-1)
    column = sinks[..., None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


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
        sinks = sinks.to(score_dtype(query.dtype)).expand(shape[:-2])
    given = (x is not None for x in (scale, softcap, sinks))
    kernel = _compile(Operands.of(query, value), forms, causal, *given)
    return kernel, [query, key, value, scale, softcap, *masks, sinks]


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


def _run_mapped(
    info: Any, axes: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> tuple[Tensor, int]:
    """The mapped dimension goes before the batch."""
    masks, sinks, *options = rest
    refuse_mapped_numbers(*axes[6:])
    query, key, value = mapped_first(info.batch_size, [query, key, value], axes[:3])

    def spread(tensor: Tensor, rank: int) -> Tensor:
        return tensor[(slice(None), *[None] * (rank - tensor.dim()))]

    masks = [spread(x, query.dim()) for x in mapped_first(info.batch_size, masks, axes[3])]
    if sinks is not None:
        sinks = spread(mapped_first(info.batch_size, [sinks], axes[4:5])[0], query.dim() - 2)
    return _OP(query, key, value, masks, sinks, *options), 0


# torch.library.custom_op would add several times as much to each call.
_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
_LIBRARY.define(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor[] masks, "
    "Tensor? sinks, str? causal, Tensor? scale, Tensor? softcap) -> Tensor"
)
_OP = torch.ops.attnc.scaled_dot_product_attention.default
_LIBRARY.impl(_OP, _run, "CompositeExplicitAutograd")
torch.library.register_fake(_OP, lambda query, key, value, *_: empty_output(query, value))
torch.library.register_vmap(_OP, _run_mapped)
