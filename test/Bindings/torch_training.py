# REQUIRES: torch
# RUN: %pytest %s
"""Gradients of the drop-ins and of attnc.jit, and how they get on with the rest of autograd."""

import functools
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from samples import ROOT
from torch.nn import functional as F
from torch.nn.attention.flex_attention import AuxRequest
from torch.utils.checkpoint import checkpoint

import attnc
from attnc.torch import _autograd, flex_attention, scaled_dot_product_attention
from harness.oracle import dropout_keeps

pytest_plugins = ["fusion"]
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def heads(queries=37, keys=37):
    return learned(2, 2, queries, 16), learned(2, 2, keys, 16), learned(2, 2, keys, 16)


def differentiate(function, *arguments):
    """The results, and then the gradients of a fixed sum of them."""
    torch.manual_seed(1)
    results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in results)
    wanted = [x for x in arguments if getattr(x, "requires_grad", False)]
    return [x.double() for x in (*results, *torch.autograd.grad(loss, wanted))]


def compare(ours, theirs, *arguments, **tolerances):
    wide = [x.double() if getattr(x, "dtype", None) == torch.float32 else x for x in arguments]
    assert_close(differentiate(ours, *arguments), differentiate(theirs, *wide), **tolerances)


def oracle_dropout(weights, rate):
    keeps = dropout_keeps(weights.shape, rate, int(torch.randint(2**62, ())))
    return weights * torch.from_numpy(keeps) / (1 - rate)


def plain(q, k, v, rate=0.3, drop=F.dropout):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return drop((q @ k.mT / 4).masked_fill(future, -math.inf).softmax(-1), rate) @ v


def drop_in(q, k, v):
    return scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True)


oracle = functools.partial(plain, drop=oracle_dropout)
jitted = attnc.jit(plain, require_fusion=True)
both = pytest.mark.parametrize("ours", [drop_in, jitted], ids=["drop_in", "jit"])


@both
def test_dropout(ours):
    for lengths in (37, 37), (70, 130), (1, 5):
        compare(ours, oracle, *heads(*lengths))
    q, k, v = heads()
    compare(ours, oracle, q.detach(), k.detach(), v)
    assert not torch.equal(ours(q, k, v), ours(q, k, v))
    with torch.no_grad():
        assert_close(*[(torch.manual_seed(2), run(q, k, v))[1] for run in (ours, oracle)])


@both
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoints(ours, is_reentrant):
    arguments, found = heads(), []
    for run in ours, functools.partial(checkpoint, ours, use_reentrant=is_reentrant):
        leaves = [x.detach().requires_grad_() for x in arguments]
        torch.manual_seed(1)
        run(*leaves).square().sum().backward()
        found.append([x.grad for x in leaves])
    assert all(map(torch.equal, *found))


@both
def test_what_is_saved(ours):
    (q, k, v), sizes = heads(), []

    def pack(x):
        sizes.append(x.numel())
        return x.detach().clone()

    expected = differentiate(ours, q, k, v)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        assert all(map(torch.equal, differentiate(ours, q, k, v), expected))
    assert max(sizes) == q.numel()

    out = ours(q, changed := k * 1, v)
    first, second = (torch.autograd.grad(out.sum(), q, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@both
def test_autocast(ours):
    def cast(*arguments):
        with torch.autocast("cpu", torch.bfloat16):
            out = ours(*arguments)
        assert out.dtype == torch.bfloat16
        return out

    compare(cast, oracle, *heads(), atol=0.05, rtol=0.05)


def test_second_derivatives():
    def penalty(run):
        return lambda q, *kv: torch.autograd.grad(run(q, *kv).sum(), q, create_graph=True)[0]

    compare(penalty(jitted), penalty(oracle), *heads())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        differentiate(penalty(drop_in), *heads())


@pytest.mark.parametrize("shape", [(1, 2, 21, 37), (37,)])
def test_a_learned_mask_and_scale_with_grouped_heads(shape):
    def theirs(q, k, v, mask, scale):
        return F.scaled_dot_product_attention(q * scale, k, v, mask[None], scale=1, enable_gqa=True)

    def ours(q, k, v, mask, scale):
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)

    operands = learned(3, 21, 2, 16).transpose(1, 2), learned(3, 1, 37, 16), learned(1, 1, 37, 8)
    mask = learned(*shape)
    compare(
        ours,
        lambda *x: theirs(*x[:3], x[3].expand(1, 2, 21, 37)[0], x[4]),
        *operands,
        mask,
        learned(),
    )


def test_rows_that_see_nothing_and_empty_sequences():
    keep = torch.rand(37, 37) < torch.arange(37)[:, None] % 2
    compare(scaled_dot_product_attention, F.scaled_dot_product_attention, *heads(), keep)
    for lengths in (0, 5), (5, 0):
        found = differentiate(drop_in, *heads(*lengths))
        assert not any(x.any() for x in found)


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("spread", [1e3, 1e6])
def test_huge_scores(spread, queries):
    """Each row's best key has all its weight, in the backward pass too."""
    q, k, v = heads(queries, 130)
    q, k = q.detach() * spread, k.detach() * spread
    compare(drop_in, oracle, q, k, v)


def test_decays_of_any_sign():
    def retain(q, k, v, gamma):
        age = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
        return (q @ k.mT / 16 * (gamma[:, None, None] ** age.clamp(min=0)).tril()) @ v

    ours = attnc.jit(retain, require_fusion=True)
    for gamma in [0.0, 0.9], [-0.9, -0.01]:
        arguments = *heads(131, 70), torch.tensor(gamma, requires_grad=True)
        compare(ours, retain, *arguments)
    assert "fused linear_attention" in ours.explain(*arguments)


def flex(q, k, v, table, gates):
    def score_mod(s, b, h, i, j):
        return s * gates[b, i].detach() + table[h, (i - j).clamp(0, 7)] + gates[b, j]

    return flex_attention(q, k, v, score_mod, mask_mod=lambda b, h, i, j: j <= i, return_lse=True)


def plain_flex(q, k, v, table, gates):
    age = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    s = q @ k.mT / 4 * gates.detach()[:, None, :, None] + table[:, age.clamp(0, 7)]
    s = (s + gates[:, None, None]).masked_fill(age < 0, -math.inf)
    return s.softmax(-1) @ v, s.logsumexp(-1)


def test_flex_attention():
    arguments = *heads(), learned(2, 8), learned(2, 37)
    compare(flex, plain_flex, *arguments)
    compare(lambda *x: flex(*x)[0], lambda *x: plain_flex(*x)[0], *arguments)
    compare(torch.compile(flex, fullgraph=True, backend="aot_eager"), plain_flex, *arguments)
    _, rows = flex_attention(*heads(), return_aux=AuxRequest(lse=True, max_scores=True))
    assert rows.lse.requires_grad and not rows.max_scores.requires_grad


def test_transforms():
    compiled = torch.compile(drop_in, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in (37, 37), (5, 9):
        compare(compiled, oracle, *heads(*lengths))
    compare(attnc.jit(drop_in), oracle, *heads())

    class Model(torch.nn.Module):
        forward = staticmethod(drop_in)

    compare(
        torch.export.export(Model(), tuple(x.detach() for x in heads())).module(), oracle, *heads()
    )

    def for_each_item(attend):
        return torch.vmap(torch.func.grad(lambda *x: attend(*x).square().sum(), (0, 1, 2)))

    q, k, v = torch.randn(3, 2, 1, 2, 9, 16)
    runs = scaled_dot_product_attention, lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v
    assert_close(*[for_each_item(run)(q, k, v) for run in runs])
    compare(*map(torch.vmap, runs), *heads())


def test_saved_tensors_of_unforeseen_sizes_are_computed_again(monkeypatch):
    def too_small(*arguments, foresee=_autograd._foresee_extras):
        return [[1] * len(shape) for shape in foresee(*arguments)]

    monkeypatch.setattr(_autograd, "_foresee_extras", too_small)
    compare(drop_in, oracle, *heads())


def test_jagged():
    def each(q, k, v):
        parts = zip(*(x.split([5, 0, 20], 1) for x in (q, k, v)), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*x, is_causal=True) for x in parts], 1)

    def nested(*values):
        offsets = torch.tensor([0, 5, 5, 25])
        jagged = (torch.nested.nested_tensor_from_jagged(x, offsets, jagged_dim=2) for x in values)
        return scaled_dot_product_attention(*jagged, is_causal=True).values()

    compare(nested, each, *[learned(2, 25, 16) for _ in range(3)])


def test_what_stops_a_gradient():
    def function(x, y):
        with torch.no_grad():
            frozen = x.cos()
        return x * frozen + y * y.data * x.detach().exp()

    def behind_the_back(x, y):
        x = x * y
        with torch.no_grad():
            x.mul_(3)
        return x

    compare(attnc.jit(function, require_fusion=True), function, learned(5), learned(5))
    compare(attnc.jit(behind_the_back), behind_the_back, learned(5), learned(5))
    assert "'mul_' changes a tensor" in attnc.jit(behind_the_back).explain(learned(5), learned(5))
    assert not attnc.jit(lambda x: x.detach() * 2)(learned(5)).requires_grad


def test_kinks_and_extremes():
    def activations(x):
        smooth = F.softplus, F.elu, F.silu, F.gelu, F.logsigmoid, F.mish, torch.sigmoid, torch.tanh
        kinked = F.relu, F.leaky_relu, F.hardtanh, torch.abs, lambda y: y.clamp(0, 1)
        return torch.stack([f(x) for f in (*smooth, *kinked, lambda y: y[:, None].norm(dim=1))], 1)

    x = torch.tensor([-200, -30, -1, 0, 0.5, 1, 30, 200], requires_grad=True)
    jacobians = [
        torch.stack([torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in run(x).T])
        for run in (attnc.jit(activations), activations)
    ]
    assert_close(*jacobians)


def peak_mebibytes():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def test_32k_tokens_need_linear_memory():
    """At one bit for each score, dropout's mask alone would take 128 MiB."""
    drop_in(*heads()).sum().backward()
    operands = [learned(1, 1, 2**15, 16) for _ in range(3)]
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = peak_mebibytes()
    drop_in(*operands).sum().backward()
    assert peak_mebibytes() - before < 64


def test_the_example():
    flags = ["--steps=12", "--tokens=48", "--plot="]
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/train.py", *flags], text=True
    )
    ours, eager = (
        [float(x.strip(",")) for x in line.split()[2:5:2]] for line in output.splitlines()
    )
    assert ours == pytest.approx(eager, abs=2e-3) and ours[1] < 0.75 * ours[0]
