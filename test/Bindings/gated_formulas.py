# The quadratic formula runs in linear time however it is spelled, and its near misses stay right.
# REQUIRES: torch
# RUN: %pytest %s
import math

import pytest
import torch
from torch.nn.functional import logsigmoid, softplus

import attnc


def causal(x):
    return torch.ones(x.shape[2], x.shape[2], dtype=torch.bool).tril()


def ages(g):
    sums = g.cumsum(-1)
    return sums[..., :, None] - sums[..., None, :]


def masked_before(q, k, v, g):
    return (q @ k.mT / 4 * ages(logsigmoid(g)).masked_fill(~causal(q), -math.inf).exp()) @ v


def masked_after(q, k, v, g):
    return ((q * 0.25) @ k.mT * ages(-g.abs()).exp2()).tril() @ v


def segment_sums(q, k, v, g):
    """Mamba-2, with a step for each key and one head of B and C."""
    steps = g.sigmoid()
    terms = (-steps)[..., None].expand(*g.shape, g.shape[-1]).masked_fill(~causal(q).tril(-1), 0)
    decay = terms.cumsum(-2).masked_fill(~causal(q), -math.inf).exp()
    return torch.einsum("bin,bjn,bhij,bhj,bhjp->bhip", q[:, 0], k[:, 0], decay, steps, v)


def rate_for_each_head(q, k, v, g):
    sums = g.sigmoid().transpose(1, 2).cumsum(1).transpose(1, 2)
    rates = -torch.arange(1, q.shape[1] + 1)[:, None, None] / 2
    decay = torch.where(causal(q), (sums[..., None] - sums[..., None, :]) * rates, 0).exp()
    return (q @ k.mT * decay * causal(q)) @ v


def ratio_of_products(q, k, v, g):
    products = (g.sign() * (1 - g.sigmoid() / 8)).cumprod(-1)
    return torch.where(causal(q), q @ k.mT * products[..., None] / products[..., None, :], 0) @ v


def channels_by_einsum(q, k, v, g):
    sums = logsigmoid(k + g[..., None]).cumsum(2)
    decay = (sums[:, :, :, None] - sums[:, :, None]).masked_fill(~causal(q)[..., None], -math.inf)
    return torch.einsum("bhic,bhjc,bhijc->bhij", q, k, decay.exp()) @ v


def channels_by_sum(q, k, v, g):
    sums = logsigmoid(k + g[..., None]).cumsum(2) / 16
    terms = q[:, :, :, None] * k[:, :, None] * (sums[:, :, :, None] - sums[:, :, None]).exp()
    return terms.sum(-1).tril() @ v


def channels_factored(q, k, v, g):
    sums = (logsigmoid(k + g[..., None]) / 16).cumsum(2)
    return ((q * sums.exp()) @ (k * (-sums).exp()).mT).tril() @ v


def padded_and_normalized(q, k, v, g):
    weights = q.sigmoid() @ k.sigmoid().mT * (ages(logsigmoid(g)) + g[..., None, :]).exp()
    weights = weights.masked_fill(~(causal(q) & (g > -1)[..., None, :]), 0)
    return weights / weights.sum(-1, keepdim=True).clamp(min=1) @ v


def shared_heads(q, k, v, g):
    k, v = (x[:, :2].repeat_interleave(2, 1) for x in (k, v))
    return masked_before(q, k, v, g)


def clamped(q, k, v, g):
    """The clamp does nothing, since no gate is above 0."""
    return (q @ k.mT * (-ages(softplus(g))).clamp(max=0).exp()).tril() @ v


def power_of_exclusive_sums(q, k, v, g):
    sums = (steps := g.sigmoid()).cumsum(-1) - steps
    return (q @ k.mT * 0.9 ** (sums[..., None, :] - sums[..., None]).abs()).tril() @ v


def outer_product_with_epsilon(q, k, v, g):
    rows, columns = (gates := g.sigmoid())[..., None].cumprod(-2), gates[..., None, :].cumprod(-1)
    return (q @ k.mT * (rows @ (1 / (columns + 1e-6)))).tril() @ v


def summed_twice(q, k, v, g):
    exponent = (gates := logsigmoid(g))[..., None].cumsum(-2) - gates[..., None, :].cumsum(-1)
    return (q @ k.mT * exponent.exp()).tril() @ v


def clamped_for_real(q, k, v, g):
    return (q @ k.mT * ages(g).clamp(max=0).exp()).tril() @ v


def strictly_earlier(q, k, v, g):
    return (q @ k.mT * ages(logsigmoid(g)).exp()).tril(-1) @ v


def windowed(q, k, v, g):
    return (q @ k.mT * ages(logsigmoid(g)).exp()).tril().triu(-5) @ v


def squared(q, k, v, g):
    return ((q @ k.mT).square() * ages(logsigmoid(g)).exp()).tril() @ v


def unbalanced(q, k, v, g):
    sums = logsigmoid(g).cumsum(-1)
    return (q @ k.mT * (2 * sums[..., None] - sums[..., None, :]).exp()).tril() @ v


def stabilized(q, k, v, g):
    exponent = ages(logsigmoid(g)) + (g + 100)[..., None, :] - (g + 100)[..., None]
    return (q @ k.mT * exponent.exp()).tril() @ v


def forgetting(q, k, v, g):
    return (q @ k.mT + ages(logsigmoid(g))).masked_fill(~causal(q), -math.inf).softmax(-1) @ v


LINEAR = [masked_before, masked_after, segment_sums, rate_for_each_head, ratio_of_products]
LINEAR += [channels_by_einsum, channels_by_sum, channels_factored, padded_and_normalized]
LINEAR += [shared_heads, clamped, power_of_exclusive_sums, outer_product_with_epsilon, summed_twice]
QUADRATIC = {
    strictly_earlier: "the diagonal does not follow",
    windowed: "is no decay",
    squared: "not linear in Q",
    unbalanced: "has no opposite",
    clamped_for_real: "terms of both tokens",
    stabilized: "terms of both tokens",
    forgetting: "softmax",
}


def draw(tokens=37):
    torch.manual_seed(0)
    return [torch.randn(2, 4, tokens, *width) for width in ([16], [16], [24], [])]


def check(result, expected):
    tolerance = 2e-5 * expected.abs().max().item()
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("formula", [*LINEAR, *QUADRATIC])
def test_spelling(formula):
    compiled, inputs = attnc.jit(formula, require_fusion=True), draw()
    check(compiled(*inputs), formula(*[x.double() for x in inputs]))
    fused = compiled.ir("fused")
    assert ("attn.linear_attention" in fused) == (formula in LINEAR)
    assert ("attn.attention" in fused) == (formula in QUADRATIC)
    if formula in QUADRATIC:
        assert QUADRATIC[formula] in str(compiled.explain(*inputs))


def test_the_gate_is_not_a_difference_of_long_sums():
    q, k, v, g = draw(300)
    g[..., ::3] = -200
    g[..., 7] = -1e6
    expected = masked_before(*[x.double() for x in (q, k, v, g)])
    check(attnc.jit(masked_before)(q, k, v, g), expected)


def cumulative_product(q, k, v, g):
    return (g.relu() + (g < -2) * g + (g.abs() < 1.5)).cumprod(-1)


@pytest.mark.parametrize("formula", [masked_before, cumulative_product])
def test_gradients(formula):
    gradients = []
    for function, dtype in (attnc.jit(formula), torch.float32), (formula, torch.float64):
        inputs = [x.to(dtype).requires_grad_() for x in draw()]
        total = (function(*inputs) + 1).square().sum()
        gradients.append(torch.autograd.grad(total, inputs, materialize_grads=True))
    for result, expected in zip(*gradients, strict=True):
        check(result, expected)
