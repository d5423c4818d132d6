"""The kernels of a gated layer: its recurrence, its short convolution and its norm."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnc.torch._formulas import score_dtype
from attnc.torch._layer import Layer, is_inlined
from attnc.torch._translator.ops import normalize
from attnc.torch._translator.recurrences import causal_conv, recurrence

TOKENS, STATES, BOUNDS = ("batch", "tokens"), ("states",), ("bounds",)
#: Keeps the sum that linear attention divides by from being 0.
_SUM_EPSILON = 1e-10

_ACTIVATIONS = {
    None: lambda x: x,
    "silu": functional.silu,
    "swish": functional.silu,
    "sigmoid": torch.sigmoid,
}


def activate(x: Tensor, activation: str | None) -> Tensor:
    result: Tensor = _ACTIVATIONS[activation](x)
    return result


def has_activation(activation: str | None) -> bool:
    return activation in _ACTIVATIONS


def _require_activation(activation: str | None) -> None:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be 'silu', 'swish', 'sigmoid' or None, not {activation}")


def _require_shape(name: str, x: Tensor | None, shape: tuple[int, ...]) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(x.shape)}")


def require_bounds(x: Any) -> None:
    if x is None:
        return
    if not isinstance(x, Tensor) or x.dim() != 1 or x.dtype not in (torch.int32, torch.int64):
        raise ValueError("cu_seqlens must be a tensor of one dimension, of int32 or int64")
    if x.shape[0] == 0:
        raise ValueError("cu_seqlens must begin with 0, but is empty")


def count_states(x: Tensor, cu_seqlens: Tensor | None) -> Any:
    if cu_seqlens is None:
        return x.shape[0]
    if x.shape[0] != 1:
        raise ValueError(f"with cu_seqlens the batch must be 1, not {x.shape[0]}")
    return cu_seqlens.shape[0] - 1


def empty_state(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    shape = (count_states(v, cu_seqlens), v.shape[2], k.shape[3], v.shape[3])
    return v.new_empty(shape, dtype=score_dtype(v.dtype))


def recur_by_tokens(
    tensors: tuple[Tensor | None, ...],
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    options: tuple[float, bool, bool],
    has_state: bool,
) -> list[Tensor]:
    """attn.recurrence for a Q, K, V, gate and beta whose tokens come before their heads."""
    # Under attnc.jit, asking for the widths makes them constants.
    for x in tensors[:3]:
        int(x.shape[3])  # type: ignore[union-attr]
    heads = [x if x is None else x.transpose(1, 2) for x in tensors]
    out = recurrence(*heads, state, cu_seqlens, *options, False).transpose(1, 2)
    return [out, recurrence(*heads, state, cu_seqlens, *options, True)] if has_state else [out]


def _linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    g_gamma: Tensor | None,
    beta: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    rule: str,
    normalizes: bool,
    has_state: bool,
) -> list[Tensor]:
    _check_recurrence(q, k, v, g, g_gamma, beta, initial_state, cu_seqlens)
    if rule == "retention":
        heads = torch.arange(v.shape[2], dtype=score_dtype(v.dtype), device=v.device)
        g_gamma = torch.log1p(-torch.exp2(-5 - heads))
    if g_gamma is not None:
        g = g_gamma[None, None, :, None]
    elif g is not None and g.dim() == 3:
        g = g[..., None]
    options = (
        float(int(k.shape[3]) ** -0.5 if scale is None else scale),
        rule == "delta",
        normalizes,
    )
    out, *state = recur_by_tokens((q, k, v, g, beta), initial_state, cu_seqlens, options, has_state)
    if rule == "normalized":
        ones = v.new_ones(*v.shape[:3], 1)
        (sums,) = recur_by_tokens((q, k, ones, None, None), None, cu_seqlens, options, False)
        out = out / (sums + _SUM_EPSILON)
    return [out.to(v.dtype), *state]


def _check_recurrence(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    """Only what decides the kernel. That checks the other sizes itself."""
    g, g_gamma, beta, state, _ = rest
    for name, x, ranks in [
        *[(name, x, (4,)) for name, x in (("q", q), ("k", k), ("v", v), ("initial_state", state))],
        *[("g", g, (3, 4)), ("g_gamma", g_gamma, (1,)), ("beta", beta, (3,))],
    ]:
        if x is not None and x.dim() not in ranks:
            raise ValueError(f"{name} must have {ranks[-1]} dimensions, not {x.dim()}")
        if x is not None and not x.is_floating_point():
            raise TypeError(f"{name} must hold floats, not {x.dtype}")
    heads, width = v.shape[2], k.shape[3]
    if any(0 in x.shape[2:] for x in (q, k, v)):
        raise ValueError("q, k and v must have at least one head and one channel")
    if q.shape[3] != width or heads % q.shape[2] or heads % k.shape[2]:
        raise ValueError(
            f"q and k must have one width, and heads that divide v's {heads}, "
            f"but have {list(q.shape[2:])} and {list(k.shape[2:])}"
        )
    for name, x, first, wanted in [
        ("g", g, 2, (heads, width)),
        ("g_gamma", g_gamma, 0, (heads,)),
        ("beta", beta, 2, (heads,)),
        ("initial_state", state, 1, (heads, width, v.shape[3])),
    ]:
        if x is not None and x.shape[first:] != (sizes := wanted[: x.dim() - first]):
            raise ValueError(f"{name} must end in {list(sizes)}, not {list(x.shape[first:])}")


def _results_of_recurrence(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    _check_recurrence(q, k, v, *rest[:5])
    state = empty_state(k, v, rest[4])
    return [v.new_empty(v.shape), state] if rest[-1] else [v.new_empty(v.shape)]


linear_attention = Layer(
    _linear_attention, _results_of_recurrence, [*[TOKENS] * 4, (), TOKENS, STATES, BOUNDS]
)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str | None,
    dilation: int,
    has_state: bool,
) -> list[Tensor]:
    history = (int(weight.shape[1]) - 1) * dilation
    state = None if initial_state is None else initial_state[..., -history:]
    operands = x, weight, bias, state, cu_seqlens, dilation
    out = activate(causal_conv(*operands, False), activation)
    out = (out if residual is None else out + residual).to(x.dtype)
    return [out, causal_conv(*operands, True)] if has_state else [out]


def _results_of_convolution(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    *_, cu_seqlens, _, dilation, has_state = rest
    state = x.new_empty(count_states(x, cu_seqlens), x.shape[2], (weight.shape[1] - 1) * dilation)
    return [x.new_empty(x.shape), state] if has_state else [x.new_empty(x.shape)]


_CONVOLUTION = Layer(
    _convolution, _results_of_convolution, [TOKENS, (), (), TOKENS, STATES, BOUNDS]
)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    dilation: int = 1,
) -> tuple[Tensor, Tensor | None]:
    """Convolves each channel of [batch, tokens, channels] with its row of [channels, taps].

    A state is [sequences, channels, (taps - 1) * dilation]. Of a longer one, the end is used.
    """
    if x.dim() != 3 or weight.dim() != 2 or weight.shape[0] != x.shape[2] or not weight.shape[1]:
        raise ValueError(
            "x must be [batch, tokens, channels] and weight [channels, taps], "
            f"not {list(x.shape)} and {list(weight.shape)}"
        )
    _require_shape("bias", bias, weight.shape[:1])
    _require_shape("residual", residual, x.shape)
    _require_activation(activation)
    require_bounds(cu_seqlens)
    if dilation < 1:
        raise ValueError(f"dilation must be at least 1, not {dilation}")
    history, state = (weight.shape[1] - 1) * dilation, initial_state
    if state is not None and (
        state.dim() != 3 or state.shape[1] != x.shape[2] or state.shape[2] < history
    ):
        raise ValueError(
            f"initial_state must be [sequences, {x.shape[2]}, {history}], not {list(state.shape)}"
        )
    tensors = x, weight, bias, residual, state if history else None, cu_seqlens
    out, *final = _CONVOLUTION(
        tensors, (activation, dilation, bool(output_final_state and history))
    )
    if output_final_state and not history:
        final = [x.new_empty(count_states(x, cu_seqlens), x.shape[2], 0)]
    return out, final[0] if final else None


def _gated_norm(
    x: Tensor,
    g: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    eps: float,
    groups: int,
    norm_before_gate: bool,
) -> list[Tensor]:
    wide = score_dtype(x.dtype)
    gate = 1 if g is None else activate(g.to(wide), activation)
    y = x.to(wide) if norm_before_gate else x.to(wide) * gate
    y = normalize(y, weight, bias, [x.dim() - 1], groups, eps, True)
    return [(y * gate if norm_before_gate else y).to(x.dtype)]


_GATED_NORM = Layer(_gated_norm, lambda x, *_: [x.new_empty(x.shape)], [["rows"], ["rows"], (), ()])


def rms_norm_gated(
    x: Tensor,
    g: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = "swish",
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """The RMS norm of the last dimension, or of its groups, times `activation` of `g`.

    Without `norm_before_gate` the product is normalised, as in Mamba-2.
    """
    width = x.shape[-1]
    _require_shape("g", g, x.shape)
    _require_shape("weight", weight, (width,))
    _require_shape("bias", bias, (width,))
    _require_activation(activation)
    if group_size is not None and (group_size < 1 or width % group_size):
        raise ValueError(f"groups of {group_size} do not divide {width} channels")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {eps}")
    options = activation, float(eps), int(width // (group_size or width)), bool(norm_before_gate)
    # Under attnc.jit, a norm joins the recurrence's kernel only if it keeps the heads apart.
    if x.dim() == 2 or is_inlined():
        return _GATED_NORM((x, g, weight, bias), options)[0]
    rows = x.reshape(-1, width), g if g is None else g.reshape(-1, width)
    return _GATED_NORM((*rows, weight, bias), options)[0].view(x.shape)
