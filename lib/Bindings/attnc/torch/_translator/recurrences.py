"""attn.recurrence and attn.causal_conv as ops of a trace, and their translation.

A node has one tensor, so each op gives its result or, with `final`, its last state. The compiler
merges two that differ only in that.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor as Array
from torch.nn import functional

from attnc.torch._translator.function import Function, Tensor, element_of
from attnc.torch._translator.ops import define_traced_op
from attnc.torch._translator.scalars import Emitter

#: Added to the squared length of a query or a key that is normalised.
L2_EPSILON = 1e-6


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _spans(sequences: Array | None, tokens: int) -> list[tuple[slice, range]]:
    """Which states, and which tokens, belong together."""
    if sequences is None:
        return [(slice(None), range(tokens))]
    pairs = itertools.pairwise(sequences.tolist())
    return [(slice(i, i + 1), range(*pair)) for i, pair in enumerate(pairs)]


def _count_states(x: Any, sequences: Any) -> Any:
    return x.shape[0] if sequences is None else sequences.shape[0] - 1


def _fake_recurrence(_: Array, k: Array, v: Array, *rest: Any) -> Array:
    *_, sequences, _, _, _, final = rest
    state = (_count_states(v, sequences), v.shape[1], k.shape[3], v.shape[3])
    return v.new_empty(state if final else v.shape, dtype=_wide(v.dtype))


def _recur_plainly(q: Array, k: Array, v: Array, *rest: Any) -> Array:
    gate, beta, state, sequences, scale, delta, normalizes, final = rest
    if state is None:
        state = _fake_recurrence(q, k, v, *rest[:-1], True).zero_()
    q, k, v = (
        x.to(_wide(v.dtype)).repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k, v)
    )
    if normalizes:
        q, k = (x * (x.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt() for x in (q, k))
    rows, finals = [v[:, :, :0]], []
    for states, tokens in _spans(sequences, v.shape[2]):
        now = state[states].to(v.dtype)
        for t in tokens:
            if gate is not None:
                now = now * gate.expand(k.shape)[:, :, t, :, None].to(v.dtype).exp()
            update = v[:, :, t, None] - k[:, :, t, None] @ now if delta else v[:, :, t, None]
            if beta is not None:
                update = update * beta[:, :, t, None, None]
            now = now + k[:, :, t, :, None] * update
            rows.append(q[:, :, t, None] @ now * scale)
        finals.append(now)
    return torch.cat(finals) if final else torch.cat(rows, 2)


def _fake_convolution(x: Array, weight: Array, *rest: Any) -> Array:
    _, _, sequences, dilation, final = rest
    if final:
        history = (weight.shape[1] - 1) * dilation
        return x.new_empty(_count_states(x, sequences), x.shape[2], history)
    return x.new_empty(x.shape, dtype=_wide(x.dtype))


def _convolve_plainly(x: Array, weight: Array, *rest: Any) -> Array:
    bias, state, sequences, dilation, final = rest
    if state is None:
        state = _fake_convolution(x, weight, *rest[:-1], True).zero_()
    wide, rows, finals = _wide(x.dtype), [], []
    for states, tokens in _spans(sequences, x.shape[1]):
        joined = torch.cat([state[states].to(x.dtype), x[:, tokens.start : tokens.stop].mT], 2)
        finals.append(joined[..., len(tokens) :])
        # One more column lets an empty sequence through.
        padded, taps = functional.pad(joined, (0, 1)).to(wide), weight[:, None].to(wide)
        rows.append(functional.conv1d(padded, taps, None, 1, 0, dilation, len(taps))[..., :-1].mT)
    return torch.cat(finals) if final else torch.cat(rows, 1) + (0 if bias is None else bias)


#: attn.recurrence on [batch, heads, tokens, d], in f32 or f64. It may normalise Q and K first.
recurrence = define_traced_op(
    "recurrence(Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor? beta, Tensor? state,"
    " Tensor? sequences, float scale, bool delta, bool normalizes, bool final) -> Tensor",
    _recur_plainly,
    _fake_recurrence,
    lambda info, axes, *arguments: (torch.vmap(_recur_plainly, axes)(*arguments), 0),
)
#: attn.causal_conv on [batch, tokens, channels]. Its result is in f32 or f64.
causal_conv = define_traced_op(
    "causal_conv(Tensor x, Tensor weight, Tensor? bias, Tensor? state, Tensor? sequences,"
    " int dilation, bool final) -> Tensor",
    _convolve_plainly,
    _fake_convolution,
    lambda info, axes, *arguments: (torch.vmap(_convolve_plainly, axes)(*arguments), 0),
)


def _define_pair(
    f: Function,
    op: str,
    operands: list[tuple[str, Tensor | None]],
    attributes: str,
    results: list[Tensor],
    final: bool,
) -> Tensor:
    """Each operand comes after the text that introduces it."""
    given = [(text, x) for text, x in operands if x]
    names = "".join(f"{text} {x.name}" for text, x in given)
    types = [", ".join(x.type for x in side) for side in ([x for _, x in given], results)]
    pair = f.op(f"{op}{names} {{{attributes}}} : ({types[0]}) -> ({types[1]})", results=2)
    return replace(results[final], name=f"{pair}#{final:d}")


def _to_unit_length(f: Function, x: Tensor) -> Tensor:
    width = int(x.shape[3])
    epsilon, factor = (Emitter.literal(y, "f64") for y in (L2_EPSILON / width, width**-0.5))
    x = f.define(x, f"attn.group_norm rms {x.name} axes [3] groups 1 {{epsilon = {epsilon}}} :")
    return f.define(x, f"attn.scale {x.name} by {factor.partition(' ')[0]} :")


def _translate_recurrence(
    f: Function, _: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> Tensor:
    gate, beta, state, sequences, scale, delta, normalizes, final = rest
    if normalizes:
        q, k = _to_unit_length(f, q), _to_unit_length(f, k)
    out = Tensor("", v.shape, _wide(v.dtype), element_of(_wide(v.dtype)))
    last = replace(out, shape=(_count_states(v, sequences), v.shape[1], k.shape[3], v.shape[3]))
    operands = [("", q), (",", k), (",", v), (" gate", gate), (" beta", beta)]
    operands += [(" from", state), (" sequences", sequences)]
    op, attribute = "attn.recurrence" + " delta" * delta, f"scale = {Emitter.literal(scale, 'f64')}"
    return _define_pair(f, op, operands, attribute, [out, last], final)


def _translate_convolution(f: Function, _: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, state, sequences, dilation, final = rest
    history = (int(weight.shape[1]) - 1) * dilation
    out = Tensor("", x.shape, _wide(x.dtype), element_of(_wide(x.dtype)))
    last = replace(x, shape=(_count_states(x, sequences), x.shape[2], history))
    operands = [("", x), (",", weight), (",", bias), (" from", state), (" sequences", sequences)]
    op = "attn.causal_conv channels_last"
    return _define_pair(f, op, operands, f"dilation = {dilation}", [out, last], final)


RULES: dict[str, Callable[..., Tensor]] = {
    "recurrence": _translate_recurrence,
    "causal_conv": _translate_convolution,
}
