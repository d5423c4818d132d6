"""Attention whose kernel makes K and V as it loads them: it dequantises, joins and gathers.

The formula spells out the copies, and the compiler leaves them out.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnc
from attnc.torch._autograd import differentiate
from attnc.torch._custom_ops import define_drop_in, needs_gradients
from attnc.torch._formulas import LOADED_KERNELS, Form, Formula, compile_formula
from attnc.torch._operands import as_tensor, empty_output, run_for_each, with_rank
from attnc.torch._quantization import dequantize
from attnc.torch._sdpa import Variant, choose_variant
from attnc.torch._translator.ops import look_up

#: An entry of a list of keys that names none.
PADDING = -1
#: In elements of K.
_GATHERED_AT_ONCE = 1 << 22


class Stored(NamedTuple):
    """K and V as they lie in memory. Each part is a list that `dequantize` reads, of tensors
    [batch, key heads, keys, columns].
    """

    key: Sequence[Tensor]
    #: Empty if V is the first `value_width` columns of K.
    value: Sequence[Tensor]
    value_width: int
    #: More columns of K.
    key_tail: Sequence[Tensor] = ()


class Scores(NamedTuple):
    """What happens between the two products, as in `attend`."""

    masks: Sequence[Tensor] = ()
    dropout: tuple[Tensor | None, Tensor | None] = None, None
    causal: str | None = None
    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


def attend_stored(query: Tensor, stored: Stored, scores: Scores, indices: Tensor | None) -> Tensor:
    """Takes and gives [batch, heads, queries, width].

    `indices` are [batch, 1 or key heads, queries, list]. With them, the last dimension of each mask
    is the list's, and there is no `causal`.
    """
    parts = [*stored.key], [*stored.value], stored.value_width, [*stored.key_tail]
    masks, (rate, seed), causal, scale, softcap, sinks = scores
    options = causal, as_tensor(scale), as_tensor(softcap)
    if indices is None:
        return _call(query, *parts, None, [*masks], sinks, *options, rate, seed)
    groups = stored.key[0].shape[1]

    def by_list(x: Tensor) -> Tensor:
        """Each list is an attention of its own, whose rows are the heads that share it."""
        return (x.unsqueeze(1) if x.shape[1] == 1 else x.unflatten(1, (groups, -1))).transpose(2, 3)

    masks = [by_list(with_rank(x, 4)) for x in (*masks, indices != PADDING)]
    if sinks is not None:
        sinks = by_list(with_rank(sinks[..., None, None], 4)).squeeze(-1)
    query, indices = by_list(query), indices.expand(-1, groups, -1, -1)
    if torch.compiler.is_compiling() or not needs_gradients([query, *parts, masks, sinks]):
        out = _call(query, *parts, indices, masks, sinks, *options, rate, seed)
    else:
        step, pieces = _count_queries_of_piece(query, stored, indices), []
        for number, own in enumerate(query.split(step, 2)):
            span = slice(number * step, (number + 1) * step)
            lists, *seen = [x if x.shape[2] == 1 else x[:, :, span] for x in (indices, *masks)]
            own_seed = None if seed is None else seed + number
            pieces.append(_call(own, *parts, lists, seen, sinks, *options, rate, own_seed))
        out = torch.cat(pieces, 2)
    return out.transpose(2, 3).flatten(1, 2)


def _count_queries_of_piece(query: Tensor, stored: Stored, indices: Tensor) -> int:
    """The backward pass does gather. Each piece also gives a gradient for all of K, so it is not
    worth gathering less than that.
    """
    batch, groups, keys, _ = stored.key[0].shape
    rows = max(keys, _GATHERED_AT_ONCE // max(batch * groups * query.shape[-1], 1))
    return int(max(rows // max(indices.shape[-1], 1), 1))


#: The dtype and the columns of each tensor of a part.
_Part = tuple[tuple[torch.dtype, int], ...]


def _form_of(part: Sequence[Tensor]) -> _Part:
    return tuple([(x.dtype, int(x.shape[-1])) for x in part])


class _Loading(NamedTuple):
    """All that decides the kernel."""

    variant: Variant
    #: The dtype of the indices.
    indices: torch.dtype | None
    key: _Part
    value: _Part
    key_tail: _Part

    def formula(self) -> Formula:
        plain, operands = self.variant.formula(), self.variant.operands
        parts = {"key": self.key, "value": self.value, "key_tail": self.key_tail}

        def attention(query: Tensor, *rest: Any) -> list[Tensor]:
            inputs = iter(rest)
            stored = [[next(inputs) for _ in part] for part in parts.values()]
            if self.indices:
                indices = next(inputs)
                batch, groups = (torch.arange(n) for n in indices.shape[:2])
                rows = torch.where(indices == PADDING, 0, indices)
                places = [batch[:, None, None, None], groups[:, None, None], rows]
                stored = [[look_up(x, places) for x in part] for part in stored]
            key, value, tail = [dequantize(x, query.dtype) if x else None for x in stored]
            assert key is not None
            value = key[..., : operands.value_width] if value is None else value
            key = key if tail is None else torch.cat([key, tail], -1)
            return plain.function(query, key, value, *inputs)

        outer = ("rows",) if self.indices else ("key_heads", "keys")
        forms: dict[str, Form | type] = {"query": plain.forms["query"]}
        for name, part in parts.items():
            for suffix, (dtype, width) in zip(("", "_scales", "_offsets"), part, strict=False):
                forms[name + suffix] = Form(dtype, (*operands.batch, *outer, width))
        if self.indices:
            forms["indices"] = Form(self.indices, (*operands.batch, "heads", "keys"))
        forms |= {name: x for name, x in plain.forms.items() if name not in ("key", "value")}
        return Formula(attention, (plain.options, operands.value_width), forms)


@lru_cache(LOADED_KERNELS)
def _compile(loading: _Loading) -> attnc.Kernel:
    return compile_formula(*loading.formula(), loading.variant.operands.device)


@lru_cache(LOADED_KERNELS)
def _translate_for_gradient(loading: _Loading) -> str:
    return loading.formula().translate(for_gradient=True)


def _choose(
    query: Tensor,
    key: list[Tensor],
    value: list[Tensor],
    value_width: int,
    key_tail: list[Tensor],
    indices: Tensor | None,
    *rest: Any,
) -> tuple[_Loading, list[Any], Tensor]:
    """The kernel for the op's arguments, its inputs, and its output."""
    keys = key[0].shape[-2] if indices is None else indices.shape[-1]
    blank = _blank(query, keys, value_width)
    variant, inputs = choose_variant(query, blank, blank, *rest)
    parts = map(_form_of, (key, value, key_tail))
    loading = _Loading(variant, None if indices is None else indices.dtype, *parts)
    given = [x for x in (query, *key, *value, *key_tail, indices, *inputs[3:]) if x is not None]
    return loading, given, empty_output(query, blank)


def _blank(query: Tensor, rows: int, columns: int) -> Tensor:
    return query.new_empty(()).expand(rows, columns)


def _is_start_of(value: Tensor, key: Tensor) -> bool:
    is_alike = value.stride() == key.stride() and value.shape[:-1] == key.shape[:-1]
    return bool(
        is_alike and value.data_ptr() == key.data_ptr() and value.shape[-1] <= key.shape[-1]
    )


def _run(query: Tensor, key: list[Tensor], value: list[Tensor], *rest: Any) -> Tensor:
    if len(key) == len(value) == 1 and _is_start_of(value[0], key[0]):
        value = []
    loading, inputs, out = _choose(query, key, value, *rest)
    return _compile(loading)(*inputs, out=out)


def _train(*arguments: Any) -> Tensor:
    loading, inputs, out = _choose(*arguments)
    return differentiate(_translate_for_gradient(loading), inputs, [out])[0]


def _run_mapped(*arguments: Any) -> Any:
    return run_for_each(torch.ops.attnc.stored_attention.default, *arguments)


_call = define_drop_in(
    "stored_attention(Tensor query, Tensor[] key, Tensor[] value, int value_width, "
    "Tensor[] key_tail, Tensor? indices, Tensor[] masks, Tensor? sinks, str? causal, "
    "Tensor? scale, Tensor? softcap, Tensor? dropout_p, Tensor? seed) -> Tensor",
    _run,
    _train,
    lambda query, key, value, width, *_: empty_output(query, _blank(query, 1, width)),
    _run_mapped,
)
