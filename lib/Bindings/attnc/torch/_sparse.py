"""Attention over a list of keys for each query."""

import torch
from torch import Tensor

from attnc.torch._operands import dropout_inputs, prepare, refuse_tangents
from attnc.torch._stored import PADDING, Scores, Stored, attend_stored


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Tensor,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Each query attends to the keys on its list, and the others are not read.

    Args:
        query: [batch, heads, queries, width].
        key: [batch, key heads, keys, width]. Neighbouring heads of the query share one.
        value: [batch, key heads, keys, value width].
        indices: int32 or int64: [batch, queries, list], or [batch, key heads, queries, list].
            -1 is padding, and a list of nothing else gives zeros. A key counts as often as it
            is listed.

    Raises:
        ValueError: An index is out of range, or the shapes do not fit.
    """
    if not query.dim() == key.dim() == value.dim() == 4:
        ranks = f"{query.dim()}, {key.dim()} and {value.dim()}"
        raise ValueError(f"query, key and value must have 4 dimensions, not {ranks}")
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be int32 or int64, not {indices.dtype}")
    refuse_tangents([query, key, value, scale])
    query, key, value = prepare(query, key, value, grouped=True)
    (batch, heads, queries, width), groups = query.shape, key.shape[1]
    if key.shape[:3] != value.shape[:3] or key.shape[3] != width or not groups or heads % groups:
        shapes = f"{list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        raise ValueError(f"a query, a key and a value of {shapes} do not fit")
    lists = indices.unsqueeze(1) if indices.dim() == 3 else indices
    if lists.shape[:-1] not in ((batch, 1, queries), (batch, groups, queries)):
        raise ValueError(
            f"indices must be [{batch}, {queries}, list] or [{batch}, {groups}, {queries}, list], "
            f"not {list(indices.shape)}"
        )
    if not key.shape[2]:  # A kernel needs a row to point padding at.
        if (lists != PADDING).any():
            raise ValueError("an index is out of range, since there are no keys")
        key, value = [torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (key, value)]
    scores = Scores(dropout=dropout_inputs(dropout_p, query), scale=scale)
    return attend_stored(query, Stored([key], [value], value.shape[-1]), scores, lists)
