"""flex_attention: a score_mod and a mask_mod become ops of the graph."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention.flex_attention import AuxOutput

import attnc
from attnc.torch._aten import Table
from attnc.torch._block_mask import MaskMod, to_mask_mod
from attnc.torch._capture import Capture, call, stand_ins
from attnc.torch._graph import ELEMENTS, AttentionGraph, tensor_type
from attnc.torch._operands import (
    LOADED_KERNELS,
    as_number,
    empty_output,
    needs_dispatch,
    prepare,
    refuse_gradients,
)
from attnc.torch._program import read
from attnc.torch._translator.scalars import MAX_SIZE, Emitter, Scalar
from attnc.torch._translate import Inputs, translate

ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]

#: A kernel takes unsigned integers by their bits.
_SIGNED = {torch.uint8: torch.int8, torch.uint16: torch.int16, torch.uint32: torch.int32}
_COORDINATES = ["%b", "%h", "%i", "%j"]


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
    if return_aux is not None and (return_lse or return_aux.max_scores):
        raise NotImplementedError("return_aux can ask only for lse, and not with return_lse")
    query, key, value = prepare(query, key, value, enable_gqa)
    if block_mask is not None:
        if mask_mod is not None:
            raise ValueError("pass mask_mod or block_mask, not both")
        mask_mod = to_mask_mod(block_mask, query, key)

    # One set of stand-ins for each function, since a function may change its arguments in place.
    scalars = stand_ins([_score_dtype(query), *[torch.int64] * 8], query.device)
    score = None if score_mod is None else call(score_mod, scalars[:5])
    mask = None if mask_mod is None else call(mask_mod, scalars[5:])
    if (score is None) != (score_mod is None) or (mask is None) != (mask_mod is None):
        raise TypeError("a score_mod or mask_mod must return a value, not None")
    with_lse = return_lse or (return_aux is not None and return_aux.lse)
    out, *lse = _attend(query, key, value, scalars[0], score, mask, scale, with_lse)
    if return_aux is not None:
        return out, AuxOutput(*lse)
    return (out, *lse) if return_lse else out


def _score_dtype(query: Tensor) -> torch.dtype:
    return torch.float64 if query.dtype == torch.float64 else torch.float32


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    stand_in: Any,
    score: Any,
    mask: Any,
    scale: Any,
    with_lse: bool,
) -> list[Tensor]:
    """Takes what the two functions made of their stand-ins."""
    refuse_gradients([query, key, value])
    if not isinstance(stand_in, fx.Proxy):
        refuse_gradients([x for x in (score, mask) if isinstance(x, Tensor)])
        return _empty_outputs(query, value, with_lse)
    capture: Capture = stand_in.tracer
    score, mask = capture.programs([score, mask])
    refuse_gradients(capture.tensors)
    for_op = needs_dispatch((query, key, value, *capture.tensors))
    floats = [as_number(x, for_op) for x in capture.floats]
    inputs = capture.tensors, capture.integers, floats, as_number(scale, for_op)
    outputs: list[Tensor] = (_OP if for_op else _run)(
        query, key, value, score, mask, *inputs, with_lse
    )
    return outputs


def _declare(graph: AttentionGraph, index: int, dtype: torch.dtype, rank: int) -> Table:
    element = ELEMENTS.get(_SIGNED.get(dtype, dtype))
    if element is None:
        raise TypeError(f"a score_mod or mask_mod cannot read a tensor of {dtype}")
    spelling = tensor_type("?" * rank, element)
    return Table(graph.parameter(f"tensor{index}", spelling), spelling, element, dtype, rank)


def _coordinates(e: Emitter) -> list[Scalar]:
    values = [e.emit(f"arith.index_cast {x} : index to i64", torch.int64) for x in _COORDINATES]
    return [e.bounded(value, [0, MAX_SIZE]) for value in values]


def _add_score_mod(graph: AttentionGraph, program: str, inputs: Inputs) -> None:
    e, dtype = Emitter(), torch.float64 if graph.real == "f64" else torch.float32
    e.lines += [f"{name} = linalg.index {axis} : index" for axis, name in enumerate(_COORDINATES)]
    arguments = dict(enumerate([Scalar("%score", dtype), *_coordinates(e)]))
    result = e.convert(translate(e, read(program), arguments, inputs), dtype)
    graph.then(
        f"linalg.map ins({graph.scores} : !scores) outs({graph.scores} : !scores) "
        f"(%score: {graph.real}, %unused: {graph.real}) {_block(e, 'linalg', result)}"
    )


def _add_mask_mod(graph: AttentionGraph, program: str, inputs: Inputs) -> None:
    e = Emitter()
    e.lines += [f"^bb0({', '.join(f'{name}: index' for name in _COORDINATES)}):"]
    result = translate(e, read(program), dict(enumerate(_coordinates(e), start=5)), inputs)
    if result.dtype != torch.bool:
        raise TypeError(f"a mask_mod must return a boolean, not {result.dtype}")
    axes = [graph.add(f"arith.constant {axis} : index") for axis in range(3)]
    sizes = [graph.add(f"tensor.dim %query, {axis} : {graph.keys}") for axis in axes]
    sizes += [graph.add(f"tensor.dim %key, {axes[2]} : {graph.keys}")]
    spelling, body = tensor_type("????", "i1"), _block(e, "tensor", result)
    graph.mask(
        "where", graph.add(f"tensor.generate {', '.join(sizes)} {body} : {spelling}"), spelling
    )


def _block(e: Emitter, dialect: str, result: Scalar) -> str:
    lines = ["{", *e.lines, f"{dialect}.yield {result.name} : {result.type}"]
    return "\n    ".join(lines) + "\n  }"


@lru_cache(LOADED_KERNELS)
def _compile(
    device: torch.device,
    operands: tuple[torch.dtype, int, int, int],
    score: str,
    mask: str,
    tensors: tuple[tuple[torch.dtype, int], ...],
    integers: int,
    floats: int,
    has_scale: bool,
    with_lse: bool,
) -> attnc.Kernel:
    graph = AttentionGraph(*operands)
    inputs = Inputs(
        [_declare(graph, index, *tensor) for index, tensor in enumerate(tensors)],
        [graph.parameter(f"integer{index}", "i64") for index in range(integers)],
        [graph.parameter(f"float{index}", "f64") for index in range(floats)],
    )
    graph.scale(has_scale)
    if score:
        _add_score_mod(graph, score, inputs)
    if mask:
        _add_mask_mod(graph, mask, inputs)
    return graph.compile(device, log_sum_exp=with_lse)


def _empty_outputs(query: Tensor, value: Tensor, with_lse: bool) -> list[Tensor]:
    outputs = [empty_output(query, value)]
    if with_lse:
        outputs.append(query.new_empty(query.shape[:-1], dtype=_score_dtype(query)))
    return outputs


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score: str,
    mask: str,
    tensors: list[Tensor],
    integers: list[int],
    floats: list[Any],
    scale: Tensor | float | None,
    with_lse: bool,
) -> list[Tensor]:
    device = query.device
    operands = (query.dtype, 4, query.shape[-1], value.shape[-1])
    forms = tuple((tensor.dtype, tensor.dim()) for tensor in tensors)
    counts = len(integers), len(floats)
    kernel = _compile(device, operands, score, mask, forms, *counts, scale is not None, with_lse)
    # As in PyTorch, a tensor of rank 0 may be on the host whatever the device.
    tensors = [t if t.dim() else t.to(device) for t in tensors]
    tensors = [t.view(_SIGNED[t.dtype]) if t.dtype in _SIGNED else t for t in tensors]
    outputs = _empty_outputs(query, value, with_lse)
    kernel(
        query,
        key,
        value,
        *tensors,
        *integers,
        *floats,
        *[] if scale is None else [scale],
        out=outputs,
    )
    return outputs


_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
_LIBRARY.define(
    "flex_attention(Tensor query, Tensor key, Tensor value, str score, str mask, "
    "Tensor[] tensors, SymInt[] integers, Tensor[] floats, Tensor? scale, bool with_lse)"
    " -> Tensor[]"
)
_OP = torch.ops.attnc.flex_attention.default
_LIBRARY.impl(_OP, _run, "CompositeExplicitAutograd")
torch.library.register_fake(
    _OP, lambda query, key, value, *rest: _empty_outputs(query, value, with_lse=rest[-1])
)
