"""Elementwise functions that neither MLIR nor core ATen's decompositions spell."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

#: B₂, B₄ and so on. From _SHIFT on, Stirling's series with these is exact in f64.
_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6]
_SHIFT = 10


def _in_floats(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Computes in f32 or f64, and gives the type that PyTorch does."""

    def rule(*operands: Any) -> Tensor:
        dtype = torch.result_type(operands[0], operands[-1])
        dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        wide = torch.promote_types(dtype, torch.float32)
        full = functools.partial(torch.full, (), dtype=wide, device=operands[0].device)
        return function(*[x.to(wide) if isinstance(x, Tensor) else full(x) for x in operands]).to(
            dtype
        )

    return rule


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Any:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def _has_sign(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0)


def _copy_sign(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(_has_sign(y), -x.abs(), x.abs())


def _hypotenuse(x: Tensor, y: Tensor) -> Tensor:
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    length = torch.where(large == 0, 0, large * (1 + (small / large).square()).sqrt())
    return torch.where(x.isinf() | y.isinf(), math.inf, length)


def _ignoring_nan(pick: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    return torch.where(x.isnan(), y, torch.where(y.isnan(), x, pick(x, y)))


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    def wide(y: Tensor) -> Tensor:
        return torch.where(y > 0, y * scale, (y * input_scale).expm1() * (alpha * scale))

    return _in_floats(wide)(x)


def _log_gamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    far = torch.where(z < _SHIFT, z + _SHIFT, z)
    steps = torch.where(z < _SHIFT, math.prod(z + n for n in range(_SHIFT)), 1)
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, start=1)]
    value = (far - 0.5) * far.log() - far + _polynomial(far**-2, terms) / far
    value = value + math.log(2 * math.pi) / 2 - steps.log()
    reflected = (math.pi / (math.pi * (x - x.round())).sin().abs()).log() - value
    return torch.where(x.isinf(), math.inf, torch.where(x < 0, reflected, value))


def _digamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    far, terms = z + _SHIFT, [b / (2 * n) for n, b in enumerate(_BERNOULLI, start=1)]
    value = far.log() - 0.5 / far - _polynomial(far**-2, [0, *terms])
    value = value - sum((z + n if n else z).reciprocal() for n in range(_SHIFT))
    part = x - x.round()
    reflected = torch.where(part == 0, math.nan, value - math.pi / (math.pi * part).tan())
    return torch.where(x < 0, reflected, value)


def _inverse_erf(y: Tensor, rest: Tensor) -> Tensor:
    """`rest` is 1 - |y|, which the caller may know more exactly."""
    # Winitzki's estimate, and then Halley's method.
    log, a = (rest * (2 - rest)).log(), 0.147
    middle = 2 / (math.pi * a) + log / 2
    x = ((middle.square() - log / a).sqrt() - middle).clamp(min=0).sqrt()
    for _ in range(3):
        error = torch.where(rest > 0.5, x.erf() - y.abs(), rest - x.erfc())
        x = x - error / (2 / math.sqrt(math.pi) * (-x.square()).exp() + x * error)
    return torch.where(rest == 0, math.inf, x) * y.sign()


def _scaled_erfc(x: Tensor) -> Tensor:
    terms = [math.prod(0.5 - k for k in range(1, n + 1)) for n in range(14)]
    far = _polynomial(x**-2, terms) / (x * math.sqrt(math.pi))
    return torch.where(x > 8, far, x.square().exp() * x.erfc())


def _bessel(x: Tensor, order: int, is_scaled: bool) -> Tensor:
    """The modified function of the first kind, by its power series or its asymptotic one."""
    size, near = x.abs(), torch.ones_like(x)
    quarter = x.square() / 4
    for k in range(32, 0, -1):
        near = 1 + near * quarter * (1 / (k * (k + order)))
    near = near * (size / 2) ** order * (-size).exp()
    factors = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 20)]
    far = _polynomial(size.reciprocal(), [math.prod(factors[:n]) for n in range(20)])
    scaled = torch.where(size < 18, near, far * (2 * math.pi * size).rsqrt())
    return (scaled if is_scaled else scaled * size.exp()) * x.sign() ** order


_ON_FLOATS: dict[Any, Callable[..., Tensor]] = {
    aten.copysign.Scalar: _copy_sign,
    aten.copysign.Tensor: _copy_sign,
    aten.hypot.default: _hypotenuse,
    aten.ldexp.Tensor: lambda x, y: x * y.exp2(),
    aten.lgamma.default: _log_gamma,
    aten.digamma.default: _digamma,
    aten.erfinv.default: lambda y: _inverse_erf(y, 1 - y.abs()),
    aten.special_ndtri.default: lambda p: (
        _inverse_erf(2 * p - 1, 2 * p.minimum(1 - p)) * math.sqrt(2)
    ),
    aten.special_erfcx.default: _scaled_erfc,
    aten.i0.default: lambda x: _bessel(x, 0, is_scaled=False),
    aten.special_i0e.default: lambda x: _bessel(x, 0, is_scaled=True),
    aten.special_i1.default: lambda x: _bessel(x, 1, is_scaled=False),
    aten.special_i1e.default: lambda x: _bessel(x, 1, is_scaled=True),
}


def _if_real(rule: Callable[..., Tensor]) -> Callable[..., Any]:
    def checked(*operands: Any) -> Any:
        is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in operands)
        return NotImplemented if is_complex else rule(*operands)

    return checked


SPECIAL: dict[Any, Callable[..., Any]] = {
    **{op: _if_real(_in_floats(function)) for op, function in _ON_FLOATS.items()},
    aten.elu.default: _elu,
    aten.fmax.default: functools.partial(_ignoring_nan, torch.maximum),
    aten.fmin.default: functools.partial(_ignoring_nan, torch.minimum),
    aten.signbit.default: _has_sign,
}
