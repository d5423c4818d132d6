"""Gated linear attention, with the names and arguments of flash-linear-attention.

Q and K are [batch, tokens, heads, dk], and V is [batch, tokens, heads, dv], where V's heads may be
a multiple of theirs. Each head of V has a state S of [dk, dv], and for each token

    S = exp(g) * S;  S += outer(k, u);  out = scale * q @ S

where u is v, or under the delta rule beta * (v - k @ S). `scale` is dk ** -0.5 by default. States
are [sequences, heads, dk, dv]. With `cu_seqlens`, a batch of 1 holds sequences that begin there.

Each function gives the output, and the final state or None. The chunk_ and fused_recurrent_ forms
run one kernel, which chooses by the number of tokens. All take the keywords of `Options` too.
"""

from typing import Any

from torch import Tensor

from attnc.torch._fla_options import Options, Results
from attnc.torch._gated import causal_conv1d, rms_norm_gated

__all__ = [
    "Options",
    "causal_conv1d",
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "chunk_linear_attn",
    "chunk_retention",
    "chunk_simple_gla",
    "fused_chunk_gla",
    "fused_chunk_linear_attn",
    "fused_chunk_retention",
    "fused_chunk_simple_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_linear_attn",
    "fused_recurrent_retention",
    "fused_recurrent_simple_gla",
    "rms_norm_gated",
]


def chunk_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Results:
    """RetNet: head h decays by 1 - 2 ** (-5 - h)."""
    tensors = q, k, v, None, None, None, initial_state, cu_seqlens
    return Options(**options).run(tensors, scale, "retention", output_final_state)


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Results:
    """No decay. `normalize` divides by the sum of a row's scores, over this call's tokens."""
    tensors = q, k, v, None, None, None, initial_state, cu_seqlens
    return Options(**options).run(
        tensors, scale, "normalized" if normalize else "sum", output_final_state
    )


def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Results:
    """The same, but for the default of `normalize`."""
    return chunk_linear_attn(
        q, k, v, scale, initial_state, output_final_state, normalize, cu_seqlens, **options
    )


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Results:
    """A log decay `g` of [batch, tokens, heads], as in Mamba-2, or a fixed `g_gamma` of [heads]."""
    if g is not None and g_gamma is not None:
        raise ValueError("pass g or g_gamma, not both")
    tensors = q, k, v, g, g_gamma, None, initial_state, cu_seqlens
    return Options(**options).run(tensors, scale, "sum", output_final_state)


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Results:
    """GLA: a log decay `g` of [batch, tokens, heads, dk]."""
    tensors = q, k, v, g, None, None, initial_state, cu_seqlens
    return Options(**options).run(tensors, scale, "sum", output_final_state)


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Results:
    """The same, with the decay named `gk`."""
    tensors = q, k, v, gk, None, None, initial_state, cu_seqlens
    return Options(gv=gv, **options).run(tensors, scale, "sum", output_final_state)


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Results:
    """DeltaNet: the delta rule with a `beta` of [batch, tokens, heads], and no decay."""
    tensors = q, k, v, None, None, beta, initial_state, cu_seqlens
    return Options(**options).run(
        tensors, scale, "delta", output_final_state, use_qk_l2norm_in_kernel
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Results:
    """The delta rule, with a log decay `g` for each head (Gated DeltaNet) or channel (KDA)."""
    tensors = q, k, v, g, None, beta, initial_state, cu_seqlens
    return Options(**options).run(
        tensors, scale, "delta", output_final_state, use_qk_l2norm_in_kernel
    )


chunk_kda = fused_recurrent_kda = fused_recurrent_gated_delta_rule = chunk_gated_delta_rule
fused_recurrent_delta_rule = chunk_delta_rule
fused_chunk_gla, fused_chunk_linear_attn = chunk_gla, chunk_linear_attn
fused_chunk_retention = fused_recurrent_retention = chunk_retention
fused_chunk_simple_gla = fused_recurrent_simple_gla = chunk_simple_gla
