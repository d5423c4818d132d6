# attnc.torch.fla against the recurrence, token by token in float64.
# REQUIRES: torch
# RUN: %pytest %s
import itertools

import pytest
import torch
from torch.nn import functional

import attnc
from attnc.torch import fla

HEADS, DK, DV = 4, 16, 24


def draw(batch=2, tokens=70, channels=()):
    torch.manual_seed(0)
    q, k = functional.normalize(torch.randn(2, batch, tokens, HEADS // 2, DK), dim=-1)
    rows = batch, tokens, HEADS
    g = functional.logsigmoid(torch.randn(*rows, *channels) + 2)
    return {"q": q, "k": k, "v": torch.randn(*rows, DV), "g": g, "beta": torch.rand(rows)}


def recur(q, k, v, g=None, beta=None, initial_state=None, use_qk_l2norm_in_kernel=False):
    q, k = (x.double().repeat_interleave(2, 2) for x in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    state = q.new_zeros(len(q), HEADS, DK, v.shape[-1])
    state, out = state + (0 if initial_state is None else initial_state), q.new_zeros(v.shape)
    for t in range(q.shape[1]):
        u = v[:, t].double()
        if g is not None:
            state = state * g[:, t].double().exp().view(len(g), HEADS, -1, 1)
        if beta is not None:
            u = beta[:, t, :, None] * (u - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], u)
        out[:, t] = torch.einsum("bhk,bhkv->bhv", q[:, t], state) / DK**0.5
    return out, state


def check(results, expected, tolerance=2e-5):
    for result, wanted in zip(results, expected, strict=True):
        most = wanted.abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(result.double(), wanted.double(), rtol=0, atol=tolerance * most)


@pytest.mark.parametrize(
    ("name", "names", "channels"),
    [
        ("retention", "q k v", ()),
        ("linear_attn", "q k v", ()),
        ("simple_gla", "q k v g", ()),
        ("gla", "q k v g", (DK,)),
        ("delta_rule", "q k v beta", ()),
        ("gated_delta_rule", "q k v g beta", ()),
        ("kda", "q k v g beta", (DK,)),
    ],
)
def test_pieces_equal_the_whole(name, names, channels):
    inputs = {x: draw(channels=channels)[x] for x in names.split()}
    decay = (1 - 2.0 ** (-5 - torch.arange(HEADS))).log().expand(2, 70, HEADS)
    state, pieces = torch.randn(2, HEADS, DK, DV), []
    expected = recur(**inputs, initial_state=state, **{"g": decay} if name == "retention" else {})
    for begin, end in itertools.pairwise([0, 66, 66, 67, 68, 70]):
        function = getattr(fla, f"{'fused_recurrent' if end == begin + 1 else 'chunk'}_{name}")
        options = {"normalize": False} if name == "linear_attn" else {}
        part = [x[:, begin:end] for x in inputs.values()]
        out, state = function(*part, initial_state=state, output_final_state=True, **options)
        pieces.append(out)
    check([torch.cat(pieces, 1), state], expected)


def test_linear_attention_is_normalized():
    q, k, v = (x.abs() for x in list(draw().values())[:3])
    out, state = fla.chunk_linear_attn(q, k, v)
    assert state is None
    check([out], [recur(q, k, v)[0] / recur(q, k, torch.ones_like(v))[0]])


def test_packed_sequences_in_bfloat16():
    inputs = {name: (x * (1 + (name in "qk"))).bfloat16() for name, x in draw(1).items()}
    bounds, states = [0, 5, 5, 70], torch.randn(3, HEADS, DK, DV)
    options = {"use_qk_l2norm_in_kernel": True}
    parts = [
        recur(*[x[:, a:b] for x in inputs.values()], state[None], **options)
        for (a, b), state in zip(itertools.pairwise(bounds), states, strict=True)
    ]
    options |= {"initial_state": states, "output_final_state": True}
    results = fla.chunk_gated_delta_rule(**inputs, **options, cu_seqlens=torch.tensor(bounds))
    assert [x.dtype for x in results] == [torch.bfloat16, torch.float32]
    check(results, [torch.cat(x, 1 - i) for i, x in enumerate(zip(*parts, strict=True))], 1e-2)
    with pytest.raises(ValueError, match="71"):
        fla.chunk_gated_delta_rule(**inputs, **options, cu_seqlens=torch.tensor([0, 5, 5, 71]))


def test_the_rarer_keywords():
    q, k, v, g, beta = draw(1, channels=(DK,)).values()
    rates, bias, states = torch.randn(HEADS), torch.randn(HEADS * DK), torch.randn(2, HEADS, DK, DV)
    gate = -rates.exp()[:, None] * functional.softplus(g + bias.view(HEADS, DK))
    parts = [
        recur(*[x[:, part].flip(1) for x in (q, k, v, gate, 2 * beta.sigmoid())], state[None])
        for part, state in zip([slice(5), slice(5, 70)], states, strict=True)
    ]
    flags = "output_final_state head_first reverse state_v_first use_gate_in_kernel"
    out, final = fla.chunk_kda(
        *[x.transpose(1, 2) for x in (q, k, v, g, beta)],
        **dict.fromkeys([*flags.split(), "use_beta_sigmoid_in_kernel", "allow_neg_eigval"], True),
        **{"A_log": rates, "dt_bias": bias, "chunk_size": 64},
        **{"initial_state": states.mT, "cu_seqlens": torch.tensor([0, 5, 70])},
    )
    expected = torch.cat([x.flip(1) for x, _ in parts], 1), torch.cat([x for _, x in parts])
    check([out.transpose(1, 2), final.mT], expected)


def ours(x, taps, gain, state, q, k, g, beta):
    v = fla.causal_conv1d(x, taps, activation="silu")[0].unflatten(2, (HEADS, DV))
    out, state = fla.chunk_gated_delta_rule(q, k, v, g, beta, None, state, True, True)
    return fla.rms_norm_gated(out, v, gain), state


def plain(x, taps, gain, state, q, k, g, beta):
    v = functional.conv1d(functional.pad(x.mT, (3, 0)), taps[:, None], groups=len(taps))
    v = functional.silu(v.mT).unflatten(2, (HEADS, DV))
    out, state = recur(q, k, v, g, beta, state, True)
    return functional.rms_norm(out, [DV], gain, 1e-6) * functional.silu(v), state


def layer_inputs():
    q, k, v, g, beta = draw().values()
    others = torch.randn(HEADS * DV, 4), torch.randn(DV), torch.randn(2, HEADS, DK, DV)
    return v.flatten(2), *others, q, k, g, beta


def test_a_layer_under_jit_is_one_function():
    compiled, inputs = attnc.jit(ours, require_fusion=True), layer_inputs()
    check(compiled(*inputs), plain(*[x.double() for x in inputs]))
    assert compiled.ir("fused").count("attn.linear_attention") == 1


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_of_a_layer(backend):
    function = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    found = []
    for run, dtype in (function, torch.float32), (plain, torch.float64):
        inputs = [x.to(dtype).requires_grad_() for x in layer_inputs()]
        results = run(*inputs)
        found.append([*results, *torch.autograd.grad(sum(x.sin().sum() for x in results), inputs)])
    check(*found, 2e-4)


def test_gradients_in_bfloat16():
    found, ours = [], fla.chunk_gated_delta_rule
    for run, dtype in (ours, torch.bfloat16), (recur, torch.float64):
        inputs = [x.bfloat16().to(dtype).requires_grad_() for x in draw().values()]
        found.append(torch.autograd.grad(run(*inputs)[0].square().sum(), inputs))
    check(*found, 2e-2)


def test_rounding_passes_the_gradient():
    """Also at 0, and where a comparison makes the last bit count."""
    x = torch.tensor([0, -1.001, 0.3, 1e-39, 0.5001], requires_grad=True)

    def clipped(x):
        return torch.where((narrow := x.bfloat16() * 3) > 1.5, 0, narrow).float()

    found = [(y, *torch.autograd.grad(y.sum(), x)) for y in (attnc.jit(clipped)(x), clipped(x))]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_dilated_convolution_in_pieces():
    x, taps, bias = torch.randn(2, 9, 10), torch.randn(10, 3), torch.randn(10)
    expected = functional.conv1d(functional.pad(x.mT, (4, 0)), taps[:, None], bias, 1, 0, 2, 10)
    state, pieces = None, []
    for part in x.split([1, 6, 2], 1):
        out, state = fla.causal_conv1d(part, taps, bias, part, state, True, dilation=2)
        pieces.append(out)
    check([torch.cat(pieces, 1), state], [expected.mT + x, x[:, -4:].mT])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beta": torch.ones(2, 70, 3)}, r"beta must end in \[4\]"),
        ({"g": torch.ones(2, 70)}, "g must have 4 dimensions"),
        ({"k": torch.ones(2, 70, 3, DK)}, "heads that divide"),
        ({"k": torch.ones(2, 69, 2, DK)}, "69"),
        ({"cu_seqlens": torch.tensor([0, 70])}, "1 row holds packed"),
        ({"cu_seqlens": [0, 70]}, "cu_seqlens must be a tensor"),
        ({"q": torch.ones(2, 70, 0, DK)}, "at least one head"),
    ],
)
def test_errors(change, message):
    with pytest.raises(ValueError, match=message):
        fla.chunk_gated_delta_rule(**draw() | change)
