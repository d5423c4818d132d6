"""Our kernels, with the arguments of the functions that transformers' recurrent layers call."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from attnc.torch import fla
from attnc.torch._fla_options import Results
from attnc.torch._formulas import score_dtype
from attnc.torch._gated import (
    BOUNDS,
    STATES,
    TOKENS,
    activate,
    empty_state,
    has_activation,
    recur_by_tokens,
)
from attnc.torch._layer import Layer
from attnc.torch._translator.recurrences import causal_conv


def _find_sequences(named: dict[str, Any]) -> Tensor | None:
    """Where packed sequences begin. Collators say so in either of two ways, or in both."""
    for name in ("cu_seqlens", "cu_seq_lens_q"):
        if named.get(name) is not None:
            return named[name]
    if (numbers := named.get("seq_idx")) is None:
        return None
    return functional.pad(numbers.unique_consecutive(return_counts=True)[1].cumsum(0), (1, 0))


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **named: Any,
) -> Results:
    state = None if initial_state is None else _kept(initial_state)
    options = state, output_final_state, use_qk_l2norm_in_kernel, _find_sequences(named)
    return fla.chunk_gated_delta_rule(query, key, value, g, beta, None, *options)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **named: Any,
) -> Tensor:
    """`x` is [batch, channels, tokens]. The recurrence wants the channels side by side."""
    rows = x.mT if x.stride(1) == 1 else x.mT.contiguous()
    own = activation if has_activation(activation) else None
    options: dict[str, Any] = {"cu_seqlens": _find_sequences(named), "dilation": dilation}
    out = fla.causal_conv1d(rows, weight, bias, activation=own, **options)[0].mT
    return out if own == activation else ACT2FN[activation](out)


def _convolution_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> list[Tensor]:
    """transformers keeps one token more than the taps need."""
    history = state[..., 1 - weight.shape[1] :] if weight.shape[1] > 1 else None
    out = activate(causal_conv(x.mT, weight, bias, history, None, 1, False), activation)
    return [out.to(x.dtype), torch.cat([state, x.to(state.dtype)], 2)[..., -state.shape[2] :]]


_CONVOLUTION_STEP = Layer(
    _convolution_step,
    lambda x, state, *_: [x.new_empty(x.mT.shape), state.new_empty(state.shape)],
    [["batch"], ["batch"], (), ()],
)


def _update_convolution(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    own = activation if has_activation(activation) else None
    out, later = _CONVOLUTION_STEP((x, _kept(state), weight, bias), (own,))
    state.copy_(later)
    return out.mT if own == activation else ACT2FN[activation](out.mT)


def _kept(state: Tensor) -> Tensor:
    """A backward pass reads a state, which its cache overwrites before then."""
    return state.clone() if torch.is_grad_enabled() else state


def _selective_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    dt_bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    softplus: bool,
    lowest: float | None,
    highest: float | None,
    has_state: bool,
) -> list[Tensor]:
    """Mamba-2, whose C is the query and whose B is the key."""
    wide = score_dtype(x.dtype)
    dt = dt.to(wide) if dt_bias is None else dt.to(wide) + dt_bias
    dt = functional.softplus(dt) if softplus else dt
    dt = dt if lowest is None and highest is None else dt.clamp(lowest, highest)
    tensors = c, b, x, (dt * a)[..., None], dt
    out, *final = recur_by_tokens(tensors, state, cu_seqlens, (1.0, False, False), has_state)
    return [out if d is None else out + d.to(wide)[:, None] * x.to(wide), *final]


def _results_of_scan(x: Tensor, _: Tensor, __: Tensor, b: Tensor, *rest: Any) -> list[Tensor]:
    out = x.new_empty(x.shape, dtype=score_dtype(x.dtype))
    return [out, empty_state(b, x, rest[4])] if rest[-1] else [out]


_SELECTIVE_SCAN = Layer(
    _selective_scan, _results_of_scan, [TOKENS, TOKENS, (), TOKENS, TOKENS, (), (), STATES, BOUNDS]
)


def _scan(
    *tensors: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **named: Any,
) -> Any:
    """A state is the transpose of ours. The cache keeps its strides, which suit decoding."""
    state = None if initial_states is None else _kept(initial_states).mT
    limits = [None if math.isinf(x) else float(x) for x in dt_limit]
    out, *final = _SELECTIVE_SCAN(
        (*tensors, D, dt_bias, state, _find_sequences(named)),
        (dt_softplus, *limits, return_final_states),
    )
    return (out, final[0][-len(out) :].mT) if final else out


def _update_scan(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """One token. What belongs to a head comes repeated for each of its channels."""
    tensors = x[:, None], dt[:, None, :, 0], a[:, 0, 0], b[:, None], c[:, None]
    out, later = _SELECTIVE_SCAN(
        (*tensors, d[:, 0], dt_bias[:, 0], _kept(state).mT, None), (dt_softplus, None, None, True)
    )
    state.copy_(later.mT)
    return out[:, 0].to(x.dtype)


def gated_norm(norm: nn.Module, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    """Gated DeltaNet and KDA gate the norm of a head. Mamba-2 normalises groups after its gate."""
    x, weight, eps = hidden_states, norm.weight, norm.variance_epsilon
    if hasattr(norm, "activation"):
        return fla.rms_norm_gated(x, gate, weight, None, norm.activation, eps)
    size = norm.group_size if hasattr(norm, "group_size") else x.shape[-1] // norm.n_groups
    is_first = getattr(norm, "norm_before_gate", False)
    return fla.rms_norm_gated(x, gate, weight, None, "silu", eps, size, is_first)


#: By the names that they have in the files of models.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    "causal_conv1d_update": _update_convolution,
    "chunk_kimi_delta_attention": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _scan,
    "mamba2_selective_state_update": _update_scan,
    # Without a result from this one, a layer calls the others.
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,
}
