"""flex_attention: a score_mod and a mask_mod become ops of the graph."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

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
)
from attnc.torch._scalars import Table, translate
from attnc.torch._tracing import Captures, trace

ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]
MaskMod = Callable[[Any, Any, Any, Any], Any]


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
        mask_mod = _to_mask_mod(block_mask, query, key)

    captures = Captures()
    indices = [torch.int64] * 4
    real = _score_dtype(query)
    score = "" if score_mod is None else trace(score_mod, [real, *indices], query.device, captures)
    mask = "" if mask_mod is None else trace(mask_mod, indices, query.device, captures)
    tensors = (query, key, value, *captures.tensors)
    refuse_gradients(tensors)
    with_lse = return_lse or (return_aux is not None and return_aux.lse)
    run = _OP if needs_dispatch(tensors) else _run
    out, *lse = run(
        query,
        key,
        value,
        score,
        mask,
        captures.tensors,
        captures.integers,
        resolve_scale(scale, query),
        with_lse,
    )
    if return_aux is not None:
        from torch.nn.attention.flex_attention import AuxOutput

        return out, AuxOutput(*lse)
    return (out, *lse) if return_lse else out


def _score_dtype(query: Tensor) -> torch.dtype:
    return torch.float64 if query.dtype == torch.float64 else torch.float32


def _to_mask_mod(block_mask: Any, query: Tensor, key: Tensor) -> MaskMod:
    """A BlockMask can hide blocks that its own mask_mod does not."""
    if block_mask.shape[-2] < query.shape[-2] or block_mask.shape[-1] < key.shape[-2]:
        raise ValueError(
            f"block_mask is for lengths {block_mask.shape[-2]} and {block_mask.shape[-1]}, "
            f"not {query.shape[-2]} and {key.shape[-2]}"
        )
    blocks = block_mask.to_dense().bool().expand(query.shape[0], query.shape[1], -1, -1)
    rows, columns = block_mask.BLOCK_SIZE
    inner = block_mask.mask_mod
    return lambda b, h, i, j: blocks[b, h, i // rows, j // columns] & inner(b, h, i, j)


def _declare(graph: AttentionGraph, index: int, dtype: torch.dtype, rank: int) -> Table:
    unsigned = dtype == torch.uint8
    if dtype not in ELEMENTS and not unsigned:
        raise TypeError(f"a score_mod or mask_mod cannot read a tensor of {dtype}")
    element = "i8" if unsigned else ELEMENTS[dtype]
    spelling = tensor_type("?" * rank, element)
    return Table(graph.parameter(f"tensor{index}", spelling), spelling, rank, element, unsigned)


@lru_cache(LOADED_KERNELS)
def _compile(
    device: torch.device,
    operands: tuple[torch.dtype, int, int, int],
    score: str,
    mask: str,
    tensors: tuple[tuple[torch.dtype, int], ...],
    integers: int,
    scale: float,
    with_lse: bool,
) -> attnc.Kernel:
    graph = AttentionGraph(*operands)
    graph.scale(scale)
    tables = [_declare(graph, index, *tensor) for index, tensor in enumerate(tensors)]
    numbers = [graph.parameter(f"integer{index}", "i64") for index in range(integers)]
    coordinates = ["%b", "%h", "%i", "%j"]
    if score:
        lines = [f"{name} = linalg.index {axis} : index" for axis, name in enumerate(coordinates)]
        lines += translate(score, "%score", coordinates, tables, numbers, graph.real)
        graph.then(
            f"linalg.map ins({graph.scores} : !scores) outs({graph.scores} : !scores) "
            f"(%score: {graph.real}, %unused: {graph.real}) {_block(lines)}"
        )
    if mask:
        axes = [graph.add(f"arith.constant {axis} : index") for axis in range(3)]
        sizes = [graph.add(f"tensor.dim %query, {axis} : {graph.keys}") for axis in axes]
        sizes += [graph.add(f"tensor.dim %key, {axes[2]} : {graph.keys}")]
        lines = [f"^bb0({', '.join(f'{name}: index' for name in coordinates)}):"]
        lines += translate(mask, None, coordinates, tables, numbers, graph.real)
        spelling = tensor_type("????", "i1")
        keep = graph.add(f"tensor.generate {', '.join(sizes)} {_block(lines)} : {spelling}")
        graph.mask("where", keep, spelling)
    return graph.compile(device, log_sum_exp=with_lse)


def _block(lines: list[str]) -> str:
    return "\n    ".join(["{", *lines]) + "\n  }"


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
    scale: float,
    with_lse: bool,
) -> list[Tensor]:
    device = query.device
    operands = (query.dtype, 4, query.shape[-1], value.shape[-1])
    forms = tuple((tensor.dtype, tensor.dim()) for tensor in tensors)
    kernel = _compile(device, operands, score, mask, forms, len(integers), scale, with_lse)
    # As in PyTorch, a tensor of rank 0 may be on the host whatever the device.
    tensors = [t if t.dim() else t.to(device) for t in tensors]
    tensors = [t.view(torch.int8) if t.dtype == torch.uint8 else t for t in tensors]
    outputs = _empty_outputs(query, value, with_lse)
    kernel(query, key, value, *tensors, *integers, out=outputs)
    return outputs


_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
_LIBRARY.define(
    "flex_attention(Tensor query, Tensor key, Tensor value, str score, str mask, "
    "Tensor[] tensors, SymInt[] integers, float scale, bool with_lse) -> Tensor[]"
)
_OP = torch.ops.attnc.flex_attention.default
_LIBRARY.impl(_OP, _run, "CompositeExplicitAutograd")
torch.library.register_fake(
    _OP, lambda query, key, value, *rest: _empty_outputs(query, value, with_lse=rest[-1])
)
