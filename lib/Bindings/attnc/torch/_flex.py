"""flex_attention: the plain formula, with a program in place of the score_mod and the mask_mod."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput

import attnc
from attnc.torch._autograd import differentiate
from attnc.torch._block_mask import MaskMod, to_mask_mod
from attnc.torch._capture import Traced, call, stand_ins
from attnc.torch._custom_ops import define_drop_in, needs_gradients
from attnc.torch._formulas import (
    DROPOUT_FORMS,
    LOADED_KERNELS,
    Formula,
    Operands,
    compile_formula,
    drop,
    score_dtype,
    scores_of,
    weigh,
)
from attnc.torch._jagged import jagged_dimension, nest_like, pack_mods
from attnc.torch._operands import (
    as_tensor,
    dropout_inputs,
    empty_output,
    mapped_first,
    prepare,
    refuse_mapped_numbers,
    refuse_tangents,
    run_for_each,
)
from attnc.torch._program import Program
from attnc.torch._shortcuts import Plan, shortcuts
from attnc.torch._translator.function import SIGNED
from attnc.torch._translator.ops import mask_scores

ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    mask_mod: MaskMod | None = None,
    return_aux: Any = None,
    dropout_p: float = 0.0,
) -> Any:
    """torch.nn.attention.flex_attention.flex_attention, with its arguments.

    `mask_mod` takes the place of `block_mask`, since the compiler finds the tiles to skip.
    `dropout_p` acts on the weights. `kernel_options` are for Triton, and are ignored.
    """
    if not query.dim() == key.dim() == value.dim() == 4:
        raise ValueError("query, key and value must be [batch, heads, tokens, width]")
    if return_lse and return_aux is not None:
        raise ValueError("pass return_lse or return_aux, not both")
    if block_mask is not None:
        if mask_mod is not None:
            raise ValueError("pass mask_mod or block_mask, not both")
        mask_mod = to_mask_mod(block_mask, query, key)
    with_lse = bool(return_lse or (return_aux is not None and return_aux.lse))
    with_max = bool(return_aux is not None and return_aux.max_scores)

    attend = _attend_jagged if query.is_nested or key.is_nested or value.is_nested else _attend
    out, *rows = attend(
        query, key, value, score_mod, mask_mod, scale, enable_gqa, dropout_p, with_lse, with_max
    )
    if return_aux is not None:
        return out, AuxOutput(rows[0] if with_lse else None, rows[-1] if with_max else None)
    return (out, *rows) if return_lse else out


def _attend_jagged(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask_mod: Any, *options: Any
) -> Sequence[Tensor]:
    if jagged_dimension(query, key, value) != 2:
        raise ValueError("nested tensors must be [batch, heads, tokens, width], with jagged tokens")
    q, k, v = [x.values()[None] for x in (query, key, value)]
    outputs = _attend(q, k, v, *pack_mods(query, key, score_mod, mask_mod), *options)
    return [nest_like(query, x[0], 2) for x in outputs]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    mask_mod: Any,
    scale: Any,
    grouped: bool,
    rate: float,
    *statistics: bool,
) -> Sequence[Tensor]:
    # As in PyTorch, keys and values may be stored in fewer bits.
    if key.itemsize < query.itemsize or value.itemsize < query.itemsize:
        key, value = (x.to(query.dtype) if x.is_floating_point() else x for x in (key, value))
    query, key, value = prepare(query, key, value, grouped)
    # Each function has its own stand-ins, since it may change them in place.
    scalars = stand_ins(score_dtype(query.dtype), query.device)
    score, keep = call(score_mod, scalars[:5]), call(mask_mod, scalars[5:])
    dropout = dropout_inputs(rate, query)
    outputs: Sequence[Tensor] = _attend_recorded(
        query, key, value, scalars[0], score, keep, scale, *dropout, *statistics
    )
    return outputs


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _attend_recorded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    stand_in: Any,
    score: Any,
    keep: Any,
    scale: Any,
    rate: Tensor | None,
    seed: Tensor | None,
    *statistics: bool,
) -> Sequence[Tensor]:
    """Takes what the two functions made of their stand-ins."""
    if not isinstance(stand_in, Traced):
        # Dynamo must see which of its fake results need gradients.
        given = [query, key, value, scale, score]
        refuse_tangents(given)
        learned = sum(x.sum().to(query) for x in given if needs_gradients([x]))
        return [x + learned for x in _empty_outputs(query, value, *statistics)]
    record = stand_in.record
    program = record.program(score, keep)
    tensors, integers, floats = record.tensors, record.integers, record.floats
    if seed is None:
        captured = *tensors, *integers, *floats
        outputs = _shortcut(query, key, value, scale, program, statistics, *captured)
        if outputs is not None:
            return list(outputs) if any(statistics) else [outputs]
    refuse_tangents([query, key, value, scale, *tensors])
    inputs = tensors, integers, [as_tensor(x) for x in floats]
    return list(
        _call(query, key, value, as_tensor(scale), program, *inputs, *statistics, rate, seed)
    )


class _Variant(NamedTuple):
    """All that decides the kernel."""

    operands: Operands
    has_scale: bool
    program: str
    with_lse: bool
    with_max: bool
    has_dropout: bool = False

    def formula(self) -> Formula:
        operands, has_scale, program = self.operands, self.has_scale, Program(self.program)
        own = program.forms(operands.batch[:-1])

        def flex_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
            plain = scores_of(query, key, rest[0] if has_scale else operands.usual_scale)
            scores, keep = program.apply(plain, rest[has_scale : has_scale + len(own)])
            scores = scores if keep is None else mask_scores(scores, keep)
            outputs = [weigh(drop(scores.softmax(-1), rest[has_scale + len(own) :]), value)]
            if self.with_lse:
                outputs.append(scores.logsumexp(-1))
            if self.with_max:
                outputs.append(scores.amax(-1))
            return outputs

        forms = operands.forms() | ({"scale": float} if has_scale else {}) | own
        forms |= DROPOUT_FORMS if self.has_dropout else {}
        return Formula(flex_attention, self[2:], forms)


@lru_cache(LOADED_KERNELS)
def _compile(variant: _Variant) -> attnc.Kernel:
    return compile_formula(*variant.formula(), variant.operands.device)


@lru_cache(LOADED_KERNELS)
def _translate_for_gradient(variant: _Variant) -> str:
    return variant.formula().translate(for_gradient=True)


def _empty_outputs(query: Tensor, value: Tensor, *statistics: bool) -> list[Tensor]:
    shape, dtype = query.shape[:-1], score_dtype(query.dtype)
    rows = [query.new_empty(shape, dtype=dtype) for is_wanted in statistics if is_wanted]
    return [empty_output(query, value), *rows]


def _plan(*arguments: Any) -> Plan | None:
    query, _, value, scale, program, statistics, *captured = arguments
    if isinstance(scale, Tensor) or any(getattr(x, "dtype", None) in SIGNED for x in captured):
        return None
    kernel = _compile(_Variant(Operands.of(query, value), scale is not None, program, *statistics))
    inputs = [(i, x) for i, x in enumerate(arguments) if i not in (4, 5) and x is not None]
    return Plan(kernel, inputs, _empty_outputs(query, value, *statistics))


_shortcut = shortcuts(_plan)


def place_captured(tensors: Sequence[Tensor], query: Tensor) -> list[Tensor]:
    # As in PyTorch, a tensor of rank 0 may be on the host whatever the device.
    tensors = [x if x.dim() > query.dim() - 4 else x.to(query.device) for x in tensors]
    return [x.view(SIGNED[x.dtype]) if x.dtype in SIGNED else x for x in tensors]


def _choose_variant(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: Tensor | None,
    program: str,
    tensors: list[Tensor],
    integers: list[int],
    floats: list[Tensor],
    with_lse: bool,
    with_max: bool,
    rate: Tensor | None = None,
    seed: Tensor | None = None,
) -> tuple[_Variant, list[Any], list[Tensor]]:
    """The variant for the op's arguments, its inputs, and room for its outputs."""
    operands, has_scale = Operands.of(query, value), scale is not None
    variant = _Variant(operands, has_scale, program, with_lse, with_max, seed is not None)
    inputs = (
        query,
        key,
        value,
        scale,
        *place_captured(tensors, query),
        *integers,
        *floats,
        rate,
        seed,
    )
    outputs = _empty_outputs(query, value, with_lse, with_max)
    return variant, [x for x in inputs if x is not None], outputs


def _run(*arguments: Any) -> list[Tensor]:
    variant, inputs, outputs = _choose_variant(*arguments)
    _compile(variant)(*inputs, out=outputs)
    return outputs


def _train(*arguments: Any) -> list[Tensor]:
    """As in PyTorch, the highest scores have no gradient."""
    variant, inputs, outputs = _choose_variant(*arguments)
    of = [0, 1] if variant.with_lse else [0]
    return differentiate(_translate_for_gradient(variant), inputs, outputs, of)


def _run_mapped(
    info: Any, axes: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> tuple[Any, Any]:
    """The mapped dimension goes before the batch, where the program does not see it."""
    op, (scale, program, tensors, *options) = torch.ops.attnc.flex_attention.default, rest
    refuse_mapped_numbers(axes[3])
    if options[5:] and options[5] is not None:  # Items may share a seed, or have their own.
        return run_for_each(op, info, axes, query, key, value, *rest)
    operands = mapped_first(info.batch_size, [query, key, value], axes[:3])
    tensors = mapped_first(info.batch_size, tensors, axes[5])
    outputs = op(*operands, scale, program, tensors, *options)
    return outputs, [0] * len(outputs)


_call = define_drop_in(
    "flex_attention(Tensor query, Tensor key, Tensor value, Tensor? scale, str program, "
    "Tensor[] tensors, SymInt[] integers, Tensor[] floats, bool with_lse, bool with_max, "
    "Tensor? dropout_p=None, Tensor? seed=None) -> Tensor[]",
    _run,
    _train,
    lambda query, key, value, *rest: _empty_outputs(query, value, *rest[5:7]),
    _run_mapped,
)
