"""What both drop-ins do to Q, K and V. Dynamo traces all of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnc.torch._translator.ops import draw_seed


def refuse_tangents(values: Sequence[Any]) -> None:
    for tensor in values:
        if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("attnc has no forward mode, but an input has a tangent")


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    device = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x for x in tensors]


def prepare(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[Tensor, ...]:
    """Gives all three one dtype and one batch, with at least four dimensions."""
    query, key, value = autocast(query, key, value)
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


def as_tensor(number: Any) -> Tensor | None:
    """Our ops take a float as a tensor, whose value torch.compile does not specialise on."""
    if isinstance(number, Tensor):
        return number.reshape(()).to("cpu", torch.float64)
    return None if number is None else torch.ones((), dtype=torch.float64, device="cpu") * number


def dropout_inputs(rate: float, query: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The rate and a new seed, unless nothing is dropped."""
    if not 0 <= rate <= 1:
        raise ValueError(f"the probability of dropout must be from 0 to 1, not {rate}")
    return (as_tensor(rate), draw_seed(query.device)) if rate > 0 else (None, None)


def mapped_first(size: int, tensors: Sequence[Tensor], axes: Sequence[int | None]) -> list[Tensor]:
    """For a rule of torch.vmap: gives each tensor the mapped dimension as its first, uncopied."""
    refuse_tangents(tensors)
    pairs = zip(tensors, axes, strict=True)
    return [x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0) for x, axis in pairs]


def run_for_each(op: Callable[..., Any], info: Any, axes: Any, *arguments: Any) -> tuple[Any, Any]:
    """A rule of torch.vmap that calls the op once for each item."""

    def pick(x: Any, axis: Any, item: int) -> Any:
        if isinstance(axis, (list, tuple)):
            return [pick(*pair, item) for pair in zip(x, axis, strict=True)]
        return x if axis is None else x.select(axis, item)

    results = [op(*pick(arguments, axes, item)) for item in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return [torch.stack(x) for x in zip(*results, strict=True)], [0] * len(results[0])


def refuse_mapped_numbers(*axes: int | None) -> None:
    if any(axis is not None for axis in axes):
        raise NotImplementedError("torch.vmap cannot map attnc's scale; multiply the query by it")


def empty_output(query: Tensor, value: Tensor) -> Tensor:
    """Heads lie within tokens if the query's do, so that joining them needs no copy."""
    *batch, heads, tokens, _ = query.shape
    if tokens != 1 and query.stride(-3) < query.stride(-2):
        return query.new_empty(*batch, tokens, heads, value.shape[-1]).transpose(-3, -2)
    return query.new_empty(*batch, heads, tokens, value.shape[-1])
