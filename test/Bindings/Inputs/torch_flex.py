import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

from attnc.torch import _flex, flex_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
B, H, QUERIES, KEYS = 2, 4, 45, 150

torch.manual_seed(0)
Q = torch.randn(B, H, QUERIES, 16, device=DEVICE)
K, V = torch.randn(2, B, H, KEYS, 16, device=DEVICE)
SLOPES = torch.rand(H, device=DEVICE)
BIAS = torch.randn(B, H, QUERIES, KEYS, device=DEVICE).bfloat16()
RELATIVE = torch.randn(H, 2 * KEYS, device=DEVICE).double()
DOCUMENT = (torch.arange(KEYS, device=DEVICE) // 20 + 125).to(torch.uint8)
LENGTHS = torch.tensor([100, 0], dtype=torch.int32, device=DEVICE)
HALF = torch.tensor(0.5)


def reference(score_mod=None, mask_mod=None, k=K, v=V):
    """PyTorch evaluates the functions, on whole tensors of coordinates."""
    scores = Q @ k.mT / 4
    at = torch.meshgrid(*[torch.arange(n, device=DEVICE) for n in scores.shape], indexing="ij")
    if score_mod:
        scores = score_mod(scores, *at).float()
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*at), -torch.inf)
    return scores.softmax(-1).nan_to_num() @ v, scores.logsumexp(-1)


def integers(s, b, h, i, j):
    gap = i - j
    rounded = gap // 7 + gap // -3 + torch.div(gap, 5, rounding_mode="trunc")
    rests = gap % 5 + gap % -4 + torch.fmod(gap, 3) + 9 % (h + 1) + j % 4
    bits = (gap >> 2) + (1 << h) + (~gap & 5) + (gap ^ j | 3) + 2**h + (h - 2) ** 2
    return s + (rounded + rests + bits + gap.sign() + (-gap).clamp(max=3) + abs(gap)) % 7 / 3


def floats(s, b, h, i, j):
    smooth = s.sigmoid() + torch.log1p(s.square()) + 1.5**s + (1 / (1 + s.exp())).sqrt()
    steps = ((i - j) / 4).round() % 1.5 + ((j - i) / 8).floor().sin() + ((i - j) * 0.7).long() % 3
    lower = torch.minimum(HALF - s, s - HALF).where(i > j, np.float32(2) * torch.relu(s))
    return smooth + steps + lower + (j / 16).to(torch.bfloat16).float() % 1 + (i < j).to(s.dtype)


SCORE_MODS = {
    "softcap": lambda s, b, h, i, j: 2 * torch.tanh(s / 2),
    "alibi": lambda s, b, h, i, j: s + torch.exp2(-(h + 1) * 8.0 / H) * (j - i) * SLOPES[h],
    "tables": lambda s, b, h, i, j: s + BIAS[b, h, i, j] + RELATIVE[h, i - j] + SLOPES[-1],
    "where": lambda s, b, h, i, j: torch.where(i + 3 >= j, s, -float("inf")),
    "integers": integers,
    "floats": floats,
}
MASK_MODS = {
    "window": lambda b, h, i, j: (i + 100 >= j) & (i + 100 - j < 30),
    "documents": lambda b, h, i, j: (DOCUMENT[i] == DOCUMENT[j]) | (DOCUMENT[j] > 130),
    "lengths": flex.and_masks(lambda b, h, i, j: j < LENGTHS[b], lambda b, h, i, j: j % 4 != h),
}


def check(result, expected):
    torch.testing.assert_close(result, expected, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("name", [*SCORE_MODS, *MASK_MODS])
def test_eager_and_compiled(name):
    score_mod, mask_mod = SCORE_MODS.get(name), MASK_MODS.get(name)

    def attend(q):
        return flex_attention(q, K, V, score_mod, mask_mod=mask_mod, return_lse=True)

    expected = reference(score_mod, mask_mod)
    check(attend(Q), expected)
    torch.compiler.reset()
    check(torch.compile(attend, fullgraph=True, backend="aot_eager")(Q), expected)


def test_as_pytorchs_own():
    k, v = K[:, :2], V[:, :2]
    blocks = flex.create_block_mask(MASK_MODS["window"], None, None, QUERIES, KEYS, device=DEVICE)
    options = {"scale": 0.3, "enable_gqa": True, "return_aux": flex.AuxRequest(lse=True)}
    arguments = Q, k, v, lambda s, b, h, i, j: s + BIAS[b][h][i][j].float(), blocks
    out, aux = flex_attention(*arguments, **options)
    expected_out, expected_aux = flex.flex_attention(*arguments, **options)
    check((out, aux.lse), (expected_out, expected_aux.lse))
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    check(compiled(*arguments, **options)[0], expected_out)


def test_a_block_mask_of_blocks_alone():
    count = torch.ones(1, 1, 1, dtype=torch.int32, device=DEVICE)
    order = torch.tensor([[[[1, 0]]]], dtype=torch.int32, device=DEVICE)
    blocks = flex.BlockMask.from_kv_blocks(count, order, seq_lengths=(QUERIES, KEYS))
    expected, _ = reference(mask_mod=lambda b, h, i, j: j >= 128)
    check(flex_attention(Q, K, V, block_mask=blocks), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_changing_closure_needs_no_new_kernel(compiled):
    def attend(k, v, bias):
        past = k.shape[2] - QUERIES
        score_mod, mask_mod = lambda s, b, h, i, j: s + bias[j], lambda b, h, i, j: i + past >= j
        return flex_attention(Q, k, v, score_mod, mask_mod=mask_mod)

    function = torch.compile(attend, fullgraph=True) if compiled else attend
    _flex._compile.cache_clear()
    # More lengths than Dynamo would compile separately.
    for keys in range(50, 150, 10):
        k, v, bias = K[:, :, :keys], V[:, :, :keys], torch.randn(keys, device=DEVICE)
        expected, _ = reference(
            lambda s, b, h, i, j, bias=bias: s + bias[j],
            lambda b, h, i, j, keys=keys: i + keys - QUERIES >= j,
            k,
            v,
        )
        check(function(k, v, bias), expected)
    assert _flex._compile.cache_info().misses == 1


def test_a_float_that_changes_under_torch_compile():
    def attend(cap):
        return flex_attention(Q, K, V, lambda s, b, h, i, j: cap * torch.tanh(s / cap))

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for cap in (1.0, 2.0, 3.0):
        check(compiled(cap), attend(cap))


def test_refusals():
    learned = SLOPES.clone().requires_grad_()
    for error, message, score_mod in [
        (NotImplementedError, "no backward pass", lambda s, b, h, i, j: s * learned[h]),
        (NotImplementedError, "cannot compile 'lgamma'", lambda s, b, h, i, j: s.lgamma()),
        (NotImplementedError, "cannot compile 'add_'", lambda s, b, h, i, j: s.add_(1)),
        (TypeError, "cannot branch", lambda s, b, h, i, j: s if i > j else -s),
        (TypeError, "rank 4 has 1 indices", lambda s, b, h, i, j: s + BIAS[b]),
        (TypeError, "cannot compute with slice", lambda s, b, h, i, j: s + BIAS[b, :]),
        (TypeError, "'add' in a score_mod.*alpha", lambda s, b, h, i, j: s.add(i, alpha=2)),
    ]:
        with pytest.raises(error, match=message):
            flex_attention(Q, K, V, score_mod)
    with pytest.raises(TypeError, match="must return a boolean"):
        flex_attention(Q, K, V, mask_mod=lambda b, h, i, j: i - j)
