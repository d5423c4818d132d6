"""Attention in NumPy, and the accuracy rule. Nothing here is shared with the compiler."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from harness.arrays import EPSILON, Array, load, store, type_of


@dataclass(frozen=True)
class Attention:
    output: Array
    weights: Array
    logsumexp: Array


def softmax(scores: Array, sink: Array | float = -np.inf) -> tuple[Array, Array]:
    """The weights, and the log-sum-exp of each row."""
    extra = np.asarray(sink, scores.dtype)
    peak = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), extra)
    peak[peak == -np.inf] = 0
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True) + np.exp(extra - peak)
    weights /= np.where(total == 0, 1, total)
    with np.errstate(divide="ignore"):
        return weights, (peak + np.log(total))[..., 0]


def _split_mix(state: Array, position: Array) -> Array:
    x = state + (position + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> np.uint64(31))


def dropout_keeps(shape: tuple[int, ...], rate: float, seed: int) -> Array:
    """Which elements attn.dropout keeps, by the recipe in Spec.md."""
    *outer, columns = shape or (1,)
    rows = np.arange(np.prod(outer, dtype=int), dtype=np.uint64)[:, None]
    keys = _split_mix(_split_mix(np.array([seed]).astype(np.uint64), np.zeros(1, np.uint64)), rows)
    low, high = keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)
    x = low + np.arange(columns, dtype=np.uint32) * np.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * np.uint32(0x21F0AAAD) ^ high
    x = (x ^ x >> 15) * np.uint32(0x735A2D97)
    return np.asarray(x >> 8 >= int(np.float32(rate) * 2**24)).reshape(shape)


def attend(
    q: Array,
    k: Array,
    v: Array,
    *,
    exact: bool,
    modify: Callable[[Array], Array],
    sink: Array | None = None,
) -> Attention:
    """Evaluates the graph op by op: in float64 if `exact`, else as its types say.

    `modify` maps the products to scores, which are -inf where a key is hidden.
    `sink` is the logit of one more key, whose value is zero.
    """
    real: type[np.floating] = np.float64 if exact else np.float32
    dtype = "f64" if exact else type_of(v)
    q, k, v = (load(array).astype(real) for array in (q, k, v))
    scores = modify(q @ k.swapaxes(-1, -2)).astype(real)
    weights, logsumexp = softmax(scores, -np.inf if sink is None else sink)
    output = load(store(weights, dtype)).astype(real) @ v
    return Attention(load(store(output, dtype)), weights, logsumexp)


def _spans(sequences: Array | None, tokens: int) -> list[tuple[slice, range]]:
    """For each sequence, its part of the states and its tokens."""
    if sequences is None:
        return [(slice(None), range(tokens))]
    return [(slice(i, i + 1), range(*ends)) for i, ends in enumerate(pairwise(sequences))]


def _repeat(x: Array, batch: tuple[int, ...]) -> Array:
    """Neighbours along the first dimensions share what `x` has fewer of."""
    for axis, size in enumerate(batch):
        x = x.repeat(size // max(x.shape[axis], 1), axis)
    return x


def recur(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float,
    delta: bool,
    gate: Array | float = 0,
    beta: Array | float = 1,
    state: Array | None = None,
    sequences: Array | None = None,
) -> tuple[Array, Array]:
    """attn.recurrence, in the precision of `v`."""
    batch = v.shape[:-2]
    heads = tuple(map(max, batch, q.shape[:-2]))
    q, k = _repeat(q, heads), _repeat(k, batch)
    decay = np.broadcast_to(np.exp(gate), k.shape).astype(v.dtype)
    rate = np.broadcast_to(beta, v.shape[:-1]).astype(v.dtype)
    outer = batch if sequences is None else (len(sequences) - 1, *batch[1:])
    states = np.zeros((*outer, k.shape[-1], v.shape[-1]), v.dtype) + (0 if state is None else state)
    rows, finals = [np.zeros((*heads, 0, v.shape[-1]), v.dtype)], [states[:0]]
    for own, tokens in _spans(sequences, v.shape[-2]):
        s = states[own]
        for t in tokens:
            s = s * decay[..., t, :, None]
            update = v[..., t, None, :] - (k[..., t, None, :] @ s if delta else 0)
            s = s + k[..., t, :, None] * (rate[..., t, None, None] * update)
            rows.append(scale * (q[..., t, None, :] @ _repeat(s, heads)))
        finals.append(s)
    return np.concatenate(rows, -2), np.concatenate(finals, 0)


def convolve(
    x: Array,
    weight: Array,
    dilation: int,
    bias: Array | float = 0,
    state: Array | None = None,
    sequences: Array | None = None,
) -> tuple[Array, Array]:
    """attn.causal_conv, with the channels before the tokens."""
    history = (weight.shape[1] - 1) * dilation
    outer = x.shape[:-1] if sequences is None else (len(sequences) - 1, *x.shape[1:-1])
    states = np.zeros((*outer, history), x.dtype) + (0 if state is None else state)
    outputs, finals = [x[..., :0]], [states[:0]]
    for own, tokens in _spans(sequences, x.shape[-1]):
        line = np.concatenate([states[own], x[..., tokens.start : tokens.stop]], -1)
        sums = np.broadcast_to(bias, weight.shape[:1]).astype(x.dtype)[:, None]
        for tap in range(weight.shape[1]):
            sums = sums + line[..., tap * dilation :][..., : len(tokens)] * weight[:, tap, None]
        outputs.append(sums)
        finals.append(line[..., len(tokens) :])
    return np.concatenate(outputs, -1), np.concatenate(finals, 0)


class MismatchError(AssertionError):
    pass


def _errors(values: Array, exact: Array) -> Array:
    with np.errstate(invalid="ignore"):
        errors = np.where(
            (values == exact) | (np.isnan(values) & np.isnan(exact)), 0, np.abs(values - exact)
        )
    return np.where(np.isnan(errors), np.inf, errors)


def require_accurate(
    result: Array, exact: Array, unfused: Array, largest_score: float = 0
) -> float:
    """Allows twice the unfused graph's error, plus a floor. Returns the share used.

    The floor is one rounding of the result, a few of the f32 accumulator, and one of the largest
    score, which exp turns into a relative error of the weights.
    """
    if result.shape != exact.shape:
        raise MismatchError(f"shape {result.shape}, expected {exact.shape}")
    if result.dtype.kind == "i" or result.dtype.names:  # Quantised numbers have one right value.
        if wrong := np.count_nonzero(_errors(load(result).astype(np.float64), unfused)):
            raise MismatchError(f"{wrong} of {result.size} quantised numbers differ")
        return 0.0
    largest = np.abs(exact).max(where=np.isfinite(exact), initial=0)
    floor = (EPSILON[type_of(result)] + (16 + largest_score) * EPSILON["f32"]) * largest
    allowed = 2 * _errors(unfused, exact).max(initial=0) + floor
    if not np.isfinite(allowed):
        raise MismatchError("the unfused graph overflows, so the case proves nothing")
    errors = _errors(load(result), exact)
    if wrong := np.count_nonzero(errors > allowed):
        worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        raise MismatchError(
            f"{wrong} of {errors.size} are off by more than {allowed:.2g}; "
            f"at {list(worst)}: {load(result)[worst]:.7g}, expected {exact[worst]:.7g}"
        )
    return float(errors.max(initial=0) / allowed) if allowed else 0.0
