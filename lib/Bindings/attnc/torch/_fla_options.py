"""The rarer keywords of flash-linear-attention's functions, as steps around one kernel."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from attnc.torch._formulas import score_dtype
from attnc.torch._gated import linear_attention, require_bounds

Results = tuple[Tensor, Tensor | None]


def _swap(x: Tensor | None, axis: int) -> Tensor | None:
    """A tensor of too few dimensions is left for the kernel's checks."""
    return x if x is None or x.dim() < axis + 2 else x.transpose(axis, axis + 1)


def _flip(x: Tensor | None, axis: int) -> Tensor | None:
    return x if x is None else x.flip(axis)


@dataclass
class Options:
    """The keywords that every function takes beside its own."""

    #: Heads come before tokens, in the output too.
    head_first: bool = False
    #: Each sequence runs from its last token to its first.
    reverse: bool = False
    #: Either makes states [sequences, heads, dv, dk].
    state_v_first: bool = False
    transpose_state_layout: bool = False

    #: A log decay for each channel of the keys, which is added to `g`.
    gk: Tensor | None = None
    #: One for the values is refused.
    gv: None = None
    #: The log decay is -exp(A_log) * softplus(g + dt_bias), or with a bound,
    #: lower_bound * sigmoid(exp(A_log) * (g + dt_bias)).
    use_gate_in_kernel: bool = False
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    lower_bound: float | None = None
    #: Beta goes through a sigmoid, which `allow_neg_eigval` doubles.
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False

    # These only tune other kernels.
    chunk_size: object = None
    chunk_indices: object = None
    cu_seqlens_cpu: object = None
    disable_recompute: object = None
    safe_gate: object = None

    def _gate(self, g: Tensor | None) -> Tensor | None:
        if self.gv is not None:
            raise ValueError("gv, a decay of the values' channels, is not supported")
        if self.use_gate_in_kernel:
            if g is None or self.A_log is None:
                raise ValueError("use_gate_in_kernel needs g and A_log")
            g = g.to(score_dtype(g.dtype))
            rate = self.A_log.to(g.dtype).exp().reshape(-1, *[1] * (g.dim() - 3))
            g = g if self.dt_bias is None else g + self.dt_bias.reshape(g.shape[2:])
            bound = self.lower_bound
            g = -rate * functional.softplus(g) if bound is None else bound * (rate * g).sigmoid()
        gk = _swap(self.gk, 1) if self.head_first else self.gk
        if g is None or gk is None:
            return gk if g is None else g
        return gk + (g[..., None] if g.dim() == 3 else g)

    def _beta(self, beta: Tensor | None) -> Tensor | None:
        if self.allow_neg_eigval and not self.use_beta_sigmoid_in_kernel:
            raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
        if beta is None or not self.use_beta_sigmoid_in_kernel:
            return beta
        return beta.to(score_dtype(beta.dtype)).sigmoid() * (2 if self.allow_neg_eigval else 1)

    def run(
        self,
        tensors: tuple[Tensor | None, ...],
        scale: float | None,
        rule: str,
        has_state: bool,
        normalizes: bool = False,
    ) -> Results:
        """`tensors` are those of the layer `linear_attention`."""
        if scale is not None and not -math.inf < (scale := float(scale)) < math.inf:
            raise ValueError(f"scale must be finite, not {scale}")
        q, k, v, g, g_gamma, beta, state, bounds = tensors
        if q is None or k is None or v is None:
            raise TypeError("q, k and v must be tensors, not None")
        require_bounds(bounds)
        tokens = v.shape[1 + self.head_first] if v.dim() == 4 else 0
        if self.head_first:
            q, k, v, g, beta = (_swap(x, 1) for x in (q, k, v, g, beta))
        g, beta = self._gate(g), self._beta(beta)
        if self.reverse:
            q, k, v, g, beta = (_flip(x, 1) for x in (q, k, v, g, beta))
            if bounds is not None:
                state, bounds = _flip(state, 0), tokens - bounds.flip(0)
        is_swapped = self.state_v_first or self.transpose_state_layout
        out, *final = linear_attention(
            (q, k, v, g, g_gamma, beta, _swap(state, 2) if is_swapped else state, bounds),
            (scale, rule, bool(normalizes), bool(has_state)),
        )
        state = final[0] if has_state else None
        if self.reverse:
            out, state = out.flip(1), state if bounds is None else _flip(state, 0)
        out = out.transpose(1, 2) if self.head_first else out
        return out, _swap(state, 2) if is_swapped else state
