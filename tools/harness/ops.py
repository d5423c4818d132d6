"""The `attn` dialect's graph ops for builder.py, each with its NumPy twin."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from harness import oracle
from harness.arrays import Array, load, store
from harness.builder import Dims, Value, literal, names, types


def _swap(x: Array) -> Array:
    return x.swapaxes(-1, -2)


def _beside(x: Array, other: Value) -> Array:
    """Unless it is exact, a product has both factors in the type of the right one."""
    return x if x.dtype == np.float64 else load(store(x, other.dtype)).astype(x.dtype)


def _ages(scores: Array, alignment: str = "top_left") -> Array:
    queries, keys = scores.shape[-2:]
    offset = keys - queries if alignment == "bottom_right" else 0
    return np.subtract.outer(np.arange(queries) + offset, np.arange(keys))


# Attention


def matmul(
    x: Value, y: Value, dtype: str = "", *, transposed: bool = False, grouped: bool = False
) -> Value:
    def twin(a: Array, b: Array) -> Array:
        b = b.repeat(a.shape[-3] // b.shape[-3], -3) if grouped else b
        return np.asarray(_beside(a, y) @ (_swap(b) if transposed else b))

    others = [1] * (len(x.shape) - len(y.shape)) + list(y.shape[:-2])
    batch = [other if own == 1 else own for own, other in zip(x.shape, others, strict=False)]
    flags = "transpose_rhs " * transposed + "grouped" * grouped
    text = f"attn.matmul {x}, {y} {flags} : ({types([x, y])}) -> $"
    return Value(
        text, [*batch, x.shape[-2], y.shape[-1 - transposed]], dtype or y.dtype, twin, x, y
    )


def dots(q: Value, k: Value, *, grouped: bool = False) -> Value:
    return matmul(q, k, "f32", transposed=True, grouped=grouped)


def scale(x: Value, factor: Value | float) -> Value:
    if isinstance(factor, Value):
        return x.then(f"attn.scale {x} by {factor} : $", np.multiply, factor)
    return x.then(f"attn.scale {x} by {literal(factor)} : $", lambda a: a * factor)


def softcap(x: Value, cap: float) -> Value:
    return x.then(f"attn.softcap {x} at {literal(cap)} : $", lambda a: cap * np.tanh(a / cap))


def causal(x: Value, rule: Value | str = "top_left") -> Value:
    """`rule` is an alignment or an offset."""
    if isinstance(rule, Value):
        text = f"attn.mask {x} causal offset {rule} : $"
        return x.then(text, lambda s, offset: np.where(_ages(s) >= -offset, s, -np.inf), rule)
    text = f"attn.mask {x} causal {rule} : $"
    return x.then(text, lambda s: np.where(_ages(s, rule) >= 0, s, -np.inf))


def mask(x: Value, rule: Value) -> Value:
    text = f"attn.mask {x} {'add' if rule.is_float else 'where'} {rule} : $, {rule.type}"
    return x.then(text, np.add if rule.is_float else lambda s, m: np.where(m, s, -np.inf), rule)


def softmax(x: Value, *sink: Value) -> Value:
    def twin(scores: Array, *logits: Array) -> Array:
        return oracle.softmax(scores, *(logit[..., None, None] for logit in logits))[0]

    rest = f"sink {names(sink)} : $, {types(sink)}" if sink else ": $"
    return x.then(f"attn.softmax {x} {rest}", twin, *sink)


def dropout(x: Value, rate: Value | float, seed: Value) -> Value:
    def twin(a: Array, number: Array, share: Array | float) -> Array:
        keeps = oracle.dropout_keeps(a.shape, float(share), int(number))
        return np.where(keeps, a / (1 - share), 0)

    if isinstance(rate, Value):
        return x.then(
            f"attn.dropout {x} rate {rate} seed {seed} : $, {rate.type}", twin, seed, rate
        )
    text = f"attn.dropout {x} rate {literal(rate)} seed {seed} : $"
    return x.then(text, lambda a, number: twin(a, number, rate), seed)


def logsumexp(x: Value) -> Value:
    text = f"attn.logsumexp {x} : {x.type} -> $"
    return Value(text, x.shape[:-1], "f32", lambda scores: oracle.softmax(scores)[1], x)


# Layers


def linear(x: Value, weight: Value, *bias: Value, transposed: bool = False) -> Value:
    def twin(a: Array, w: Array, b: Array | int = 0) -> Array:
        return np.asarray(a @ (w if transposed else w.T) + b)

    operands = (x, weight, *bias)
    text = f"attn.linear {names(operands)} {'transposed' * transposed} : ({types(operands)}) -> $"
    return Value(text, [*x.shape[:-1], weight.shape[transposed]], x.dtype, twin, *operands)


def split_heads(x: Value, heads: int) -> Value:
    def twin(a: Array) -> Array:
        return a.reshape(*a.shape[:-1], heads, a.shape[-1] // heads).swapaxes(-2, -3)

    *batch, tokens, width = x.shape
    dims = [*batch, heads, tokens, width // heads if isinstance(width, int) else "?"]
    return Value(f"attn.split_heads {x} into {heads} : {x.type} -> $", dims, x.dtype, twin, x)


def concat_heads(x: Value) -> Value:
    *batch, heads, tokens, width = x.shape
    total = int(heads) * int(width)

    def twin(a: Array) -> Array:
        return a.swapaxes(-2, -3).reshape(*a.shape[:-3], a.shape[-2], total)

    text = f"attn.concat_heads {x} : {x.type} -> $"
    return Value(text, [*batch, tokens, total], x.dtype, twin, x)


def rope(
    x: Value, pairing: str, at: Value, *frequencies: Value, width: int = 0, base: float = 1e4
) -> Value:
    """Each pair of channels is a complex number."""
    width = width or int(x.shape[-1])
    half = np.arange(width // 2)
    real, imaginary = (
        (2 * half, 2 * half + 1) if pairing == "interleaved" else (half, half + len(half))
    )

    def twin(a: Array, positions: Array, *given: Array) -> Array:
        if positions.ndim == 0:
            positions = positions + np.arange(a.shape[-2])
        positions = np.expand_dims(positions, tuple(range(positions.ndim - 1, a.ndim - 2)))
        rates = given[0].astype(np.float64) if given else base ** (-2 * half / width)
        turned = (a[..., real] + 1j * a[..., imaginary]) * np.exp(1j * positions[..., None] * rates)
        result = a.copy()
        result[..., real], result[..., imaginary] = turned.real, turned.imag
        return result

    text = f"attn.rope {x} {pairing} at({at} : {at.type})"
    text += "".join(f" frequencies({f} : {f.type})" for f in frequencies)
    text += f" {{width = {width}{f', base = {literal(base)}' * (base != 1e4)}}} : $"
    return x.then(text, twin, at, *frequencies)


def append(rows: Value, cache: Value, at: Value, table: Value | None = None) -> Value:
    def twin(old: Array, new: Array, first: Array) -> Array:
        result = old.copy()
        for sequence, start in np.ndenumerate(first):
            result[sequence][..., start : start + new.shape[-2], :] = new[sequence]
        return result

    def paged_twin(old: Array, new: Array, first: Array, numbers: Array) -> Array:
        result, size = old.copy(), old.shape[2]
        for sequence, start in enumerate(np.broadcast_to(first, new.shape[0])):
            for row, token in enumerate(range(start, start + new.shape[2])):
                result[numbers[sequence, token // size], :, token % size] = new[sequence, :, row]
        return result

    pages = f"pages({table} : {table.type}) " if table else ""
    text = f"attn.append {rows} to {cache} {pages}at({at} : {at.type}) : {rows.type}, $"
    return (
        cache.then(text, paged_twin, rows, at, table) if table else cache.then(text, twin, rows, at)
    )


def paged(cache: Value, table: Value) -> Value:
    def twin(pages: Array, numbers: Array) -> Array:
        found = pages[numbers].swapaxes(1, 2)
        batch, heads, slots, size, width = found.shape
        return np.asarray(found.reshape(batch, heads, slots * size, width))

    text = f"attn.paged {cache}, {table} : ({types([cache, table])}) -> $"
    dims = [table.shape[0], cache.shape[1], "paged", cache.shape[3]]
    return Value(text, dims, cache.dtype, twin, cache, table)


def norm(
    x: Value,
    *weight: Value,
    axes: int = 1,
    groups: int = 1,
    rms: bool = False,
    epsilon: float = 1e-5,
) -> Value:
    """Over the last `axes` dimensions."""

    def twin(a: Array, factor: Array | int = 1) -> Array:
        count = int(np.prod(a.shape[-axes:])) // groups
        parts = a.reshape(*a.shape[:-axes], groups, count)
        parts = parts if rms else parts - parts.sum(-1, keepdims=True) / count
        parts = parts / np.sqrt((parts * parts).sum(-1, keepdims=True) / count + epsilon)
        return np.asarray(parts.reshape(a.shape) * factor)

    text = (
        f"attn.group_norm {'rms' * rms} {x} axes {[*range(len(x.shape))][-axes:]} groups {groups}"
    )
    text += "".join(f" weight({w} : {w.type})" for w in weight)
    return x.then(f"{text} {{epsilon = {literal(epsilon)}}} : $", twin, *weight)


# Retention


def decay(x: Value, gamma: Value, alignment: str = "top_left") -> Value:
    def twin(scores: Array, rate: Array) -> Array:
        ages = _ages(scores, alignment)
        return np.where(ages >= 0, scores * rate[..., None, None] ** ages.clip(0), 0)

    return x.then(f"attn.decay {x} by {gamma} causal {alignment} : $, {gamma.type}", twin, gamma)


def accumulate(op: str, x: Value, axis: int) -> Value:
    """`op` is "cumsum" or "cumprod"."""
    axis %= len(x.shape)
    return x.then(f"attn.{op} {x} along {axis} : $", lambda a: getattr(np, op)(a, axis))


def read_state(q: Value, state: Value, gamma: Value) -> Value:
    def twin(a: Array, s: Array, rate: Array) -> Array:
        return np.asarray(a @ s * rate[..., None, None] ** np.arange(1, a.shape[-2] + 1)[:, None])

    text = f"attn.read_state {q}, {state} by {gamma} : ({types([q, state, gamma])}) -> $"
    return Value(text, [*q.shape[:-1], state.shape[-1]], q.dtype, twin, q, state, gamma)


def update_state(k: Value, v: Value, gamma: Value, state: Value) -> Value:
    def twin(s: Array, a: Array, b: Array, rate: Array) -> Array:
        rate, count = rate[..., None, None], a.shape[-2]
        aged = (a * rate ** np.arange(count)[::-1, None]).astype(a.dtype)
        return np.asarray(s * rate**count + _swap(_beside(aged, v)) @ b)

    text = f"attn.update_state {k}, {v} by {gamma} from {state} : ({types([k, v, gamma])}, $) -> $"
    return state.then(text, twin, k, v, gamma)


# Gated linear attention. The optional operands are given by name.

#: What stands before each in an op's text, in their order.
KEYWORDS = {"bias": ",", "gate": "gate", "beta": "beta", "state": "from", "sequences": "sequences"}


def _with_state(
    head: str,
    tail: str,
    operands: Sequence[Value],
    optional: Mapping[str, Value],
    results: Sequence[tuple[Dims, str]],
    twin: Callable[..., tuple[Array, Array]],
) -> tuple[Value, Value]:
    """An op that gives a result and a state."""
    given = {name: optional[name] for name in KEYWORDS if name in optional}
    everything = [*operands, *given.values()]

    def run(*arrays: Array) -> tuple[Array, Array]:
        extras = dict(zip(given, arrays[len(operands) :], strict=True))
        return twin(*arrays[: len(operands)], **extras)

    out = Value("", *results[0], lambda *arrays: run(*arrays)[0], *everything)
    state = Value("", *results[1], lambda _, *arrays: run(*arrays)[1], out, *everything)
    extras = " ".join(f"{KEYWORDS[name]} {x}" for name, x in given.items())
    signature = f"({types(everything)}) -> ({types([out, state])})"
    out.text = f"{out}, {state} = {head} {extras} {tail} : {signature}"
    return out, state


def recurrence(
    q: Value,
    k: Value,
    v: Value,
    optional: Mapping[str, Value],
    *,
    factor: float = 1,
    delta: bool = False,
    grouped: bool = False,
) -> tuple[Value, Value]:
    batch = list(v.shape[:-2])
    if "sequences" in optional:
        batch[0] = "sequences"
    out = [*(q if grouped else v).shape[:-1], v.shape[-1]]
    return _with_state(
        f"attn.recurrence {'delta' * delta} {names([q, k, v])} {'grouped' * grouped}",
        f"{{scale = {literal(factor)}}}",
        [q, k, v],
        optional,
        [(out, v.dtype), ([*batch, k.shape[-1], v.shape[-1]], "f32")],
        partial(oracle.recur, scale=factor, delta=delta),
    )


def causal_conv(
    x: Value,
    weight: Value,
    optional: Mapping[str, Value],
    *,
    dilation: int = 1,
    channels_last: bool = False,
) -> tuple[Value, Value]:
    def twin(a: Array, w: Array, **extras: Array) -> tuple[Array, Array]:
        y, state = oracle.convolve(_swap(a) if channels_last else a, w, dilation, **extras)
        return _swap(y) if channels_last else y, state

    batch = list(x.shape[:-2])
    if "sequences" in optional:
        batch[0] = "sequences"
    history = (int(weight.shape[1]) - 1) * dilation
    return _with_state(
        f"attn.causal_conv {'channels_last' * channels_last} {x}, {weight}",
        f"{{dilation = {dilation}}}",
        [x, weight],
        optional,
        [(x.shape, x.dtype), ([*batch, weight.shape[0], history], x.dtype)],
        twin,
    )
