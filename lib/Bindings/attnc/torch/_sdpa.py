"""scaled_dot_product_attention, and the custom op that it shares with the transformers back end."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.bias import CausalBias, CausalVariant

import attnc
from attnc.torch._autograd import differentiate
from attnc.torch._custom_ops import define_drop_in, needs_gradients
from attnc.torch._flex import flex_attention
from attnc.torch._formulas import (
    DROPOUT_FORMS,
    LOADED_KERNELS,
    Form,
    Formula,
    Operands,
    compile_formula,
    drop,
    score_dtype,
    scores_of,
    weigh,
)
from attnc.torch._jagged import jagged_dimension, nest_like
from attnc.torch._operands import (
    as_tensor,
    dropout_inputs,
    empty_output,
    mapped_first,
    prepare,
    refuse_mapped_numbers,
    refuse_tangents,
    run_for_each,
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
    """torch.nn.functional.scaled_dot_product_attention, with its arguments."""
    causal = "top_left" if is_causal else None
    if not (dropout_p or is_dynamo_compiling()):
        out = _shortcut(query, key, value, causal, enable_gqa, scale, attn_mask)
        if out is not None:
            return out
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise ValueError("as in PyTorch, nested tensors take no attn_mask; use flex_attention")
        return _attend_jagged(query, key, value, dropout_p, is_causal, scale, enable_gqa)
    if isinstance(attn_mask, CausalBias):
        if is_causal:
            raise ValueError("is_causal cannot be combined with a CausalBias")
        attn_mask, causal = _read_bias(attn_mask, query, key)
    dropout = dropout_inputs(dropout_p, query)
    return attend(query, key, value, dropout, causal, enable_gqa, scale, attn_mask)


def _attend_jagged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rate: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    axis = jagged_dimension(query, key, value)
    if axis < query.dim() - 2:  # Each item is a batch of attentions.
        q, k, v = [x.values() for x in (query, key, value)]
        out = scaled_dot_product_attention(q, k, v, None, rate, is_causal, scale, grouped)
        return nest_like(query, out, axis)
    if query.dim() == 3:
        q, k, v = [x.unsqueeze(2).transpose(1, 2) for x in (query, key, value)]
        out = _attend_jagged(q, k, v, rate, is_causal, scale, False)
        return nest_like(query, out.values()[0], 1)
    mask_mod = (lambda b, h, i, j: j <= i) if is_causal else None
    return flex_attention(
        query, key, value, scale=scale, enable_gqa=grouped, mask_mod=mask_mod, dropout_p=rate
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
    dropout: tuple[Tensor | None, Tensor | None],
    causal: str | None,
    grouped: bool,
    scale: float | None,
    mask: Tensor | None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """A boolean mask or bias selects and a float one adds, both after the softcap.

    `dropout` comes from `dropout_inputs`.
    """
    if dropout[0] is None and not is_dynamo_compiling():
        out = _shortcut(query, key, value, causal, grouped, scale, mask, bias, softcap, sinks)
        if out is not None:
            return out
    masks = [x for x in (bias, mask) if x is not None]
    refuse_tangents([query, key, value, scale, softcap, sinks, *masks])
    *operands, rank = _prepare(query, key, value, masks, grouped)
    out = _call(*operands, masks, sinks, causal, as_tensor(scale), as_tensor(softcap), *dropout)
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


def _fit(mask: Tensor, scores: tuple[int, ...]) -> tuple[Tensor, tuple[bool, ...]]:
    """The mask as a kernel takes it, and along which dimensions it is shared.

    It is stretched along the batch and the keys, so that few shapes need their own kernel, and has
    size 1 where heads or queries share it, so that a tile is tested once for all of them.
    A mask that is learned stays as it is, and so its gradient is no larger than itself.
    """
    mask = with_rank(mask, len(scores))
    sizes = mask.shape
    for size, wanted in zip(sizes, scores, strict=True):
        if size != wanted and size != 1:
            raise ValueError(f"a mask of {list(sizes)} does not broadcast to {list(scores)}")
    if needs_gradients([mask]):
        return mask, tuple([bool(size == 1) for size in sizes])
    for axis in (-3, -2):
        if sizes[axis] > 1 and mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, 1)
    if sizes[-1] != scores[-1] or sizes[:-3] != scores[:-3]:
        mask = mask.expand(*scores[:-3], -1, -1, scores[-1])
    heads, queries = [bool(size == 1) for size in mask.shape[-3:-1]]
    return mask, (*[False] * (len(scores) - 3), heads, queries, False)


class Variant(NamedTuple):
    """All that decides the kernel."""

    operands: Operands
    #: The dtype of each, and the dimensions along which it is shared.
    masks: tuple[tuple[torch.dtype, tuple[bool, ...]], ...]
    causal: str | None
    #: Along how many of the leading dimensions of the scores there are sinks, or 0.
    sink_rank: int
    has_scale: bool
    has_softcap: bool
    has_dropout: bool

    def formula(self) -> Formula:
        operands = self.operands

        def attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
            inputs = iter(rest)
            scores = scores_of(query, key, next(inputs) if self.has_scale else operands.usual_scale)
            if self.has_softcap:
                softcap = next(inputs)
                scores = torch.tanh(scores / softcap) * softcap
            scores = apply_masks(scores, [next(inputs) for _ in self.masks], self.causal)
            weights = normalize(scores, next(inputs) if self.sink_rank else None)
            return [weigh(drop(weights, [*inputs]), value)]

        forms = operands.forms()
        forms |= dict.fromkeys(["scale"] * self.has_scale + ["softcap"] * self.has_softcap, float)
        for index, (dtype, shared) in enumerate(self.masks):
            if dtype != torch.bool and not dtype.is_floating_point:
                raise TypeError(f"a mask must be boolean or floating-point, not {dtype}")
            axes = zip(shared, [*operands.batch, "heads", "queries", "keys"], strict=True)
            forms[f"mask{index}"] = Form(dtype, tuple(1 if x else name for x, name in axes))
        if self.sink_rank:
            sizes = (*operands.batch, "heads", "queries")[: self.sink_rank]
            forms["sinks"] = Form(score_dtype(operands.dtype), sizes)
        return Formula(attention, self.causal, forms | (DROPOUT_FORMS if self.has_dropout else {}))


@lru_cache(LOADED_KERNELS)
def _compile(variant: Variant) -> attnc.Kernel:
    return compile_formula(*variant.formula(), variant.operands.device)


@lru_cache(LOADED_KERNELS)
def _translate_for_gradient(variant: Variant) -> str:
    return variant.formula().translate(for_gradient=True)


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
    """There may be a sink for each matrix of scores, or for each row."""
    if sinks is None:
        return scores.softmax(-1)
    if sinks.dim() == scores.dim() - 1:
        return scores.softmax(-1) * (scores.logsumexp(-1) - sinks).sigmoid().unsqueeze(-1)
    column = sinks[..., None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def choose_variant(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Sequence[Tensor],
    sinks: Tensor | None,
    causal: str | None,
    scale: Any,
    softcap: Any,
    rate: Tensor | None = None,
    seed: Tensor | None = None,
) -> tuple[Variant, list[Any]]:
    """The variant for the op's arguments, and its inputs, with None for those that it lacks."""
    shape = query.shape
    fitted = [_fit(mask, (*shape[:-1], key.shape[-2])) for mask in masks]
    forms = tuple([(mask.dtype, shared) for mask, shared in fitted])
    sink_rank = 0 if sinks is None else max(sinks.dim(), len(shape) - 2)
    if sinks is not None:
        sinks = sinks.to(score_dtype(query.dtype)).expand(shape[:sink_rank])
    given = (x is not None for x in (scale, softcap, seed))
    inputs = [query, key, value, scale, softcap, *(mask for mask, _ in fitted), sinks, rate, seed]
    return Variant(Operands.of(query, value), forms, causal, sink_rank, *given), inputs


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
    variant, inputs = choose_variant(
        query, key, value, [*masks.values()], sinks, causal, scale, softcap
    )
    places = [0, 1, 2, 5, 8, *masks, 9]
    given = [(place, x) for place, x in zip(places, inputs, strict=False) if x is not None]
    return Plan(_compile(variant), given, [_without_padding(empty_output(query, value), rank)])


_shortcut = shortcuts(_plan)


def _run(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    variant, inputs = choose_variant(query, key, value, *rest)
    return _compile(variant)(*[x for x in inputs if x is not None], out=empty_output(query, value))


def _train(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    variant, inputs = choose_variant(query, key, value, *rest)
    given = [x for x in inputs if x is not None]
    return differentiate(_translate_for_gradient(variant), given, [empty_output(query, value)])[0]


def _run_mapped(
    info: Any, axes: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> tuple[Tensor, int]:
    """The mapped dimension goes before the batch."""
    op, (masks, sinks, *options) = torch.ops.attnc.scaled_dot_product_attention.default, rest
    refuse_mapped_numbers(*axes[6:8])
    if options[4:] and options[4] is not None:  # Items may share a seed, or have their own.
        return run_for_each(op, info, axes, query, key, value, *rest)
    query, key, value = mapped_first(info.batch_size, [query, key, value], axes[:3])

    def spread(tensor: Tensor, rank: int) -> Tensor:
        return tensor[(slice(None), *[None] * (rank - tensor.dim()))]

    masks = [spread(x, query.dim()) for x in mapped_first(info.batch_size, masks, axes[3])]
    if sinks is not None:
        sinks = spread(mapped_first(info.batch_size, [sinks], axes[4:5])[0], query.dim() - 2)
    return op(query, key, value, masks, sinks, *options), 0


_call = define_drop_in(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor[] masks, "
    "Tensor? sinks, str? causal, Tensor? scale, Tensor? softcap, Tensor? dropout_p=None, "
    "Tensor? seed=None) -> Tensor",
    _run,
    _train,
    lambda query, key, value, *_: empty_output(query, value),
    _run_mapped,
)
