"""What both drop-ins do to Q, K and V. Dynamo traces all of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function

from attnc._arrays import NO_GRADIENTS

#: How many kernels each drop-in keeps loaded.
LOADED_KERNELS = 256


def refuse_gradients(values: Sequence[Any]) -> None:
    for tensor in values:
        if not isinstance(tensor, Tensor):
            continue
        if tensor.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(NO_GRADIENTS)
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("attnc has no derivative, but an input has a tangent")


def needs_dispatch(tensors: Sequence[Tensor]) -> bool:
    """Whether anything traces, profiles or stands in for the tensors, and so must see our op.

    Otherwise it is quicker to call the kernel than to have the dispatcher call back into Python.
    """
    if torch.compiler.is_compiling() or has_torch_function(tensors) or torch.jit.is_tracing():
        return True
    return type(tensors[0]) is not Tensor or tensors[0].is_meta or profiler._is_profiler_enabled


def prepare(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[Tensor, ...]:
    """Gives all three one dtype and one batch, with at least four dimensions."""
    device = "cuda" if query.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if not (query.dtype == key.dtype == value.dtype and query.dtype.is_floating_point):
        raise TypeError(
            "query, key and value must have one floating-point dtype, "
            f"not {query.dtype}, {key.dtype} and {value.dtype}"
        )
    q, k, v = query.shape, key.shape, value.shape
    is_plain = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0]
    if is_plain and (grouped or q[1] == k[1] == v[1]):
        return query, key, value
    return _broadcast((query, key, value), grouped)


def _broadcast(tensors: tuple[Tensor, ...], grouped: bool) -> tuple[Tensor, ...]:
    if min(tensor.dim() for tensor in tensors) < 2:
        raise ValueError("query, key and value must have at least two dimensions")
    rank = max(4, *[tensor.dim() for tensor in tensors])
    query, key, value = [with_rank(tensor, rank) for tensor in tensors]
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    counts = [tensor.shape[-3] for tensor in (query, key, value)]
    heads = counts[0] if grouped or counts[0] != 1 else max(counts)
    if not grouped and any(count != 1 and count != heads for count in counts):
        raise ValueError(
            f"query, key and value have {counts[0]}, {counts[1]} and {counts[2]} heads; "
            "pass enable_gqa=True to share keys and values among heads"
        )
    return (
        query.expand(*batch, heads, -1, -1),
        key.expand(*batch, -1, -1, -1),
        value.expand(*batch, -1, -1, -1),
    )


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())] if tensor.dim() < rank else tensor


def as_tensor(value: Any) -> Any:
    return as_number(value, True)


def as_number(value: Any, for_op: bool) -> Any:
    """A float that may change with each call. Our ops take it as a tensor, which torch.compile
    does not specialise on.
    """
    if isinstance(value, Tensor):
        refuse_gradients([value])
        return value.reshape(()).to("cpu", torch.float64)
    if value is None:
        return None
    return torch.ones((), dtype=torch.float64, device="cpu") * value if for_op else float(value)


def empty_output(query: Tensor, value: Tensor) -> Tensor:
    """Heads lie within tokens if the query's do, so that joining them needs no copy."""
    *batch, heads, tokens, _ = query.shape
    if tokens != 1 and query.stride(-3) < query.stride(-2):
        return query.new_empty(*batch, tokens, heads, value.shape[-1]).transpose(-3, -2)
    return query.new_empty(*batch, heads, tokens, value.shape[-1])
