"""What a trace calls in place of some of PyTorch's functions.

PyTorch would fold their batch dimensions into one, or pick a kernel by their sizes. Each gives
NotImplemented for a call that it leaves to PyTorch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnc.torch._translator.ops import draw_seed, dropout, mask_scores, normalize, product

_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def _autocast(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    device = x.device.type
    if x.is_floating_point() and x.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return x.to(dtype or torch.get_autocast_dtype(device))
    return x


def _matmul(input: Tensor, other: Tensor, *, out: Any = None) -> Any:
    if out is not None or not input.is_floating_point() or not (input.dim() and other.dim()):
        return NotImplemented
    lhs, rhs = _autocast(input), _autocast(other)
    result = product(lhs[None] if lhs.dim() == 1 else lhs, rhs[:, None] if rhs.dim() == 1 else rhs)
    result = result.squeeze(-2) if lhs.dim() == 1 else result
    return result.squeeze(-1) if rhs.dim() == 1 else result


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    result = _matmul(input, weight.t())
    return result if bias is None or result is NotImplemented else result + _autocast(bias)


def _arrange(x: Tensor, labels: str, groups: Sequence[str]) -> Tensor:
    """Has one dimension for each group of labels. A label that `x` lacks has size 1."""
    x = x.permute([labels.index(label) for label in "".join(groups) if label in labels])
    for axis, group in enumerate(groups):
        count = sum(label in labels for label in group)
        x = x.flatten(axis, axis + count - 1) if count else x.unsqueeze(axis)
    return x


def _contract(lhs: Tensor, left: str, rhs: Tensor, right: str, wanted: str) -> tuple[Tensor, str]:
    """The labels of both are either in both or wanted. The result has them in its own order."""
    own = [label for label in wanted if (label in left) != (label in right)]
    if own and own[-1] in left and any(label in right for label in own):
        lhs, left, rhs, right = rhs, right, lhs, left
    summed = "".join(label for label in left if label not in wanted)
    if not summed:
        return _arrange(lhs, left, wanted) * _arrange(rhs, right, wanted), wanted
    columns = "".join(label for label in own if label in right)
    # Any of the left's own labels can be the rows. Scores have their queries last but one, and
    # the columns of values, unlike those of keys, are the last dimension of their operand.
    order = left if columns and right.endswith(columns[-1]) else wanted
    row = "".join([label for label in order if label in own and label in left][-1:])
    batch = [label for label in wanted if label not in columns + row and label in left + right]
    result = product(
        _arrange(lhs, left, [*batch, row, summed]), _arrange(rhs, right, [*batch, summed, columns])
    )
    result = result if row else result.squeeze(-2)
    if len(columns) != 1:
        result = result.reshape(*result.shape[:-1], *[rhs.shape[right.index(x)] for x in columns])
    return result, "".join(batch) + row + columns


def _einsum(equation: Any, *operands: Any) -> Any:
    tensors = list(operands[0] if isinstance(operands[0], (list, tuple)) else operands)
    if not isinstance(equation, str) or not all(x.is_floating_point() for x in tensors):
        return NotImplemented
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    spare = "".join(label for label in ascii_letters if label not in equation)
    extra = [
        x.dim() - len(term.replace("...", "")) for x, term in zip(tensors, terms, strict=False)
    ]
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    dots = spare[: max(extra)]
    result = result.replace("...", dots)
    terms = [
        term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, extra, strict=False)
    ]
    is_plain = [len(term) for term in terms] == [x.dim() for x in tensors] and len(tensors) > 1
    if not is_plain or any(len(set(term)) < len(term) for term in [*terms, result]):
        return NotImplemented

    def trim(x: Tensor, labels: str, needed: str) -> tuple[Tensor, str]:
        """Drops what broadcasts, and sums what nothing else needs."""
        for axis, label in reversed(list(enumerate(labels))):
            if label not in needed or (label not in result and x.shape[axis] == 1):
                x, labels = x.sum(axis), labels.replace(label, "")
        return x, labels

    value, labels = _autocast(tensors[0]), terms[0]
    for place in range(1, len(tensors)):
        later = "".join(dict.fromkeys(result + "".join(terms[place + 1 :])))
        other, term = trim(_autocast(tensors[place]), terms[place], labels + later)
        value, labels = trim(value, labels, term + later)
        other, term = trim(other, term, labels + later)
        wanted = "".join(label for label in later if label in labels + term)
        value, labels = _contract(value, labels, other, term, wanted)
    return value.permute([labels.index(label) for label in result])


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not (training and input.is_floating_point() and 0 < p <= 1):
        return NotImplemented
    result = dropout(input, p + 0.0, draw_seed(input.device))
    return input.copy_(result) if inplace else result


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not 0 <= dropout_p <= 1:
        return NotImplemented
    query, key, value = _autocast(query), _autocast(key), _autocast(value)
    real = torch.promote_types(query.dtype, torch.float32)
    scores = product(query, key.mT, enable_gqa, real)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = mask_scores(scores, _autocast(attn_mask))
    if is_causal:
        scores = mask_scores(scores, scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril())
    weights = torch.ops.aten._safe_softmax(scores, -1)
    weights = _dropout(weights, dropout_p) if dropout_p > 0 else weights
    return product(weights.to(value.dtype), value, enable_gqa)


def _distances(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Any:
    x1, x2 = _autocast(x1, torch.float32), _autocast(x2, torch.float32)
    if p != 2 or compute_mode.startswith("donot"):
        return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), float(p), dim=-1)
    # As PyTorch does, unless both have few rows.
    squares = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2)
    return (squares - 2 * product(x1, x2.mT)).relu().sqrt()


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    axes = list(range(input.dim() - len(normalized_shape), input.dim()))
    is_plain = weight is None or weight.dtype == input.dtype
    if eps is None or not is_plain or input.shape[axes[0] :] != tuple(normalized_shape):
        return NotImplemented
    return normalize(input, weight, None, axes, 1, eps, True)


def _tensor(data: Any, *, dtype: Any = None, device: Any = None) -> Any:
    if not isinstance(data, _SYMBOLIC):
        return NotImplemented
    dtype = dtype or (torch.int64 if isinstance(data, torch.SymInt) else torch.get_default_dtype())
    return torch.full((), data, dtype=dtype, device=device)


def _fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Any:
    if wrap or x.dim() != 2:
        return NotImplemented
    return x.masked_fill_(torch.eye(*x.shape, dtype=torch.bool, device=x.device), fill_value)


def _take_along(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None or input.dim() != indices.dim():
        return NotImplemented
    x, indices = input.movedim(dim, -1), indices.movedim(dim, -1)
    rows = torch.broadcast_shapes(x.shape[:-1], indices.shape[:-1])
    indices = torch.where(indices < 0, indices + x.shape[-1], indices)
    return x.expand(*rows, -1).gather(-1, indices.expand(*rows, -1)).movedim(-1, dim)


def _get_item(table: Tensor, key: Any) -> Any:
    """PyTorch would ask an index of rank 0 for its value, as it does under vmap."""
    indices = key if isinstance(key, tuple) else (key,)
    is_scalar = [isinstance(x, Tensor) and not x.dim() and x.dtype != torch.bool for x in indices]
    if not any(is_scalar) or not all(isinstance(x, (Tensor, int, torch.SymInt)) for x in indices):
        return NotImplemented
    whole = partial(torch.full, (), dtype=torch.int64, device=table.device)
    return torch.ops.aten.index(table, [x if isinstance(x, Tensor) else whole(x) for x in indices])


SPELLINGS: dict[Callable[..., Any], Callable[..., Any]] = {
    **dict.fromkeys([torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    **dict.fromkeys([torch.rms_norm, functional.rms_norm], _rms_norm),
    **dict.fromkeys([torch.tensor, torch.as_tensor], _tensor),
    **dict.fromkeys([torch.take_along_dim, Tensor.take_along_dim], _take_along),
    **dict.fromkeys([torch.dropout, functional.dropout], _dropout),
    functional.linear: _linear,
    functional.scaled_dot_product_attention: _attention,
    torch.einsum: _einsum,
    torch.cdist: _distances,
    Tensor.data.__get__: lambda x: x.detach(),
    Tensor.fill_diagonal_: _fill_diagonal,
    Tensor.__getitem__: _get_item,
    # PyTorch cannot functionalise these under their own names.
    Tensor.__iand__: lambda x, y: x.bitwise_and_(y),
    Tensor.__ior__: lambda x, y: x.bitwise_or_(y),
    Tensor.__ixor__: lambda x, y: x.bitwise_xor_(y),
}
