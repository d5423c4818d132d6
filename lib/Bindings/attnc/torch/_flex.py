"""flex_attention: the plain formula, with a program in place of the score_mod and the mask_mod."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput

import attnc
from attnc.torch._block_mask import MaskMod, to_mask_mod
from attnc.torch._capture import Traced, call, stand_ins
from attnc.torch._formulas import (
    LOADED_KERNELS,
    Operands,
    compile_formula,
    score_dtype,
    scores_of,
    weigh,
)
from attnc.torch._jagged import jagged_dimension, nest_like, pack_mods
from attnc.torch._operands import (
    as_tensor,
    empty_output,
    mapped_first,
    prepare,
    refuse_gradients,
    refuse_mapped_numbers,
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
) -> Any:
    """torch.nn.attention.flex_attention.flex_attention, without gradients.

    `mask_mod` takes the place of `block_mask`, since the compiler finds the tiles to skip.
    `kernel_options` are for Triton, and are ignored.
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
        query, key, value, score_mod, mask_mod, scale, enable_gqa, with_lse, with_max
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
    *statistics: bool,
) -> Sequence[Tensor]:
    # As in PyTorch, keys and values may be stored in fewer bits.
    if key.itemsize < query.itemsize or value.itemsize < query.itemsize:
        key, value = (x.to(query.dtype) if x.is_floating_point() else x for x in (key, value))
    query, key, value = prepare(query, key, value, grouped)
    # Each function has its own stand-ins, since it may change them in place.
    scalars = stand_ins(score_dtype(query.dtype), query.device)
    score, keep = call(score_mod, scalars[:5]), call(mask_mod, scalars[5:])
    outputs: Sequence[Tensor] = _attend_recorded(
        query, key, value, scalars[0], score, keep, scale, *statistics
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
    *statistics: bool,
) -> Sequence[Tensor]:
    """Takes what the two functions made of their stand-ins."""
    if not isinstance(stand_in, Traced):
        refuse_gradients([query, key, value, scale, score, keep])
        return _empty_outputs(query, value, *statistics)
    record = stand_in.record
    program = record.program(score, keep)
    tensors, integers, floats = record.tensors, record.integers, record.floats
    outputs = _shortcut(query, key, value, scale, program, statistics, *tensors, *integers, *floats)
    if outputs is not None:
        return list(outputs) if any(statistics) else [outputs]
    refuse_gradients([query, key, value, scale, *tensors])
    inputs = tensors, integers, [as_tensor(x) for x in floats]
    return list(_OP(query, key, value, as_tensor(scale), program, *inputs, *statistics))


@lru_cache(LOADED_KERNELS)
def _compile(
    operands: Operands, has_scale: bool, text: str, with_lse: bool, with_max: bool
) -> attnc.Kernel:
    program = Program(text)

    def flex_attention(query: Tensor, key: Tensor, value: Tensor, *inputs: Any) -> list[Tensor]:
        plain = scores_of(query, key, inputs[0] if has_scale else operands.usual_scale)
        scores, keep = program.apply(plain, inputs[has_scale:])
        scores = plain if scores is None else scores.to(plain.dtype).expand_as(plain)
        if keep is not None:
            scores = mask_scores(scores, keep)
        outputs = [weigh(scores.softmax(-1), value)]
        if with_lse:
            outputs.append(scores.logsumexp(-1))
        if with_max:
            outputs.append(scores.amax(-1))
        return outputs

    forms = operands.forms() | ({"scale": float} if has_scale else {})
    forms |= program.forms(operands.batch[:-1])
    return compile_formula(flex_attention, (text, with_lse, with_max), forms, operands.device)


def _empty_outputs(query: Tensor, value: Tensor, *statistics: bool) -> list[Tensor]:
    shape, dtype = query.shape[:-1], score_dtype(query.dtype)
    rows = [query.new_empty(shape, dtype=dtype) for is_wanted in statistics if is_wanted]
    return [empty_output(query, value), *rows]


def _plan(*arguments: Any) -> Plan | None:
    query, _, value, scale, program, statistics, *captured = arguments
    if isinstance(scale, Tensor) or any(getattr(x, "dtype", None) in SIGNED for x in captured):
        return None
    kernel = _compile(Operands.of(query, value), scale is not None, program, *statistics)
    inputs = [(i, x) for i, x in enumerate(arguments) if i not in (4, 5) and x is not None]
    return Plan(kernel, inputs, _empty_outputs(query, value, *statistics))


_shortcut = shortcuts(_plan)


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: Tensor | None,
    program: str,
    tensors: list[Tensor],
    integers: list[int],
    floats: list[Tensor],
    *statistics: bool,
) -> list[Tensor]:
    kernel = _compile(Operands.of(query, value), scale is not None, program, *statistics)
    # As in PyTorch, a tensor of rank 0 may be on the host whatever the device.
    tensors = [x if x.dim() > query.dim() - 4 else x.to(query.device) for x in tensors]
    tensors = [x.view(SIGNED[x.dtype]) if x.dtype in SIGNED else x for x in tensors]
    outputs = _empty_outputs(query, value, *statistics)
    scales = [] if scale is None else [scale]
    kernel(query, key, value, *scales, *tensors, *integers, *floats, out=outputs)
    return outputs


def _run_mapped(
    info: Any, axes: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> tuple[list[Tensor], list[int]]:
    """The mapped dimension goes before the batch, where the program does not see it."""
    scale, program, tensors, *options = rest
    refuse_mapped_numbers(axes[3])
    operands = mapped_first(info.batch_size, [query, key, value], axes[:3])
    tensors = mapped_first(info.batch_size, tensors, axes[5])
    outputs = _OP(*operands, scale, program, tensors, *options)
    return outputs, [0] * len(outputs)


_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
_LIBRARY.define(
    "flex_attention(Tensor query, Tensor key, Tensor value, Tensor? scale, str program, "
    "Tensor[] tensors, SymInt[] integers, Tensor[] floats, bool with_lse, bool with_max)"
    " -> Tensor[]"
)
_OP = torch.ops.attnc.flex_attention.default
_LIBRARY.impl(_OP, _run, "CompositeExplicitAutograd")
torch.library.register_fake(
    _OP, lambda query, key, value, *rest: _empty_outputs(query, value, *rest[-2:])
)
torch.library.register_vmap(_OP, _run_mapped)
