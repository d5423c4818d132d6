"""Attention in NumPy, and the accuracy rule. Nothing here is shared with the compiler."""

from collections.abc import Callable
from dataclasses import dataclass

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
