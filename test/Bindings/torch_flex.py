# REQUIRES: torch
# RUN: %pytest %s
import math
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

import attnc
from attnc.torch import _flex, flex_attention
from attnc.torch._shortcuts import shortcuts

pytest_plugins = ["fusion"]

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


@contextmanager
def compiled_graphs():
    graphs = []
    with mock.patch("attnc.compile", wraps=attnc.compile) as compile:
        yield graphs
    graphs += [call.args[0] for call in compile.call_args_list]


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    _flex._compile.cache_clear()
    monkeypatch.setattr(_flex, "_shortcut", shortcuts(_flex._plan))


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


def test_auxiliary_outputs():
    score_mod, mask_mod = SCORE_MODS["softcap"], MASK_MODS["lengths"]
    blocks = flex.create_block_mask(mask_mod, B, H, QUERIES, KEYS, device=DEVICE)
    out, lse = reference(score_mod, mask_mod)
    keep = flex.create_mask(mask_mod, B, H, QUERIES, KEYS, DEVICE)
    most = torch.where(keep, 2 * torch.tanh(Q @ K.mT / 8), -torch.inf).amax(-1)
    for with_lse, with_max in [(True, True), (False, True), (False, False)]:
        options = {
            "return_aux": flex.AuxRequest(with_lse, with_max),
            "kernel_options": {"BLOCK_M": 64},
        }
        expected = flex.AuxOutput(lse if with_lse else None, most if with_max else None)
        check(flex_attention(Q, K, V, score_mod, blocks, **options), (out, expected))
    with pytest.raises(ValueError, match="return_lse or return_aux"):
        flex_attention(Q, K, V, return_lse=True, return_aux=flex.AuxRequest())


def test_shared_and_narrow_keys():
    k, v = K[:1].to(torch.float8_e4m3fn), V[:1].half()
    check(flex_attention(Q, k, v), reference(k=k.float(), v=v.float())[0])


ROWS = torch.randn(KEYS, 6, device=DEVICE)
MIXING = torch.randn(H, 6, 3, device=DEVICE)
BOUNDS = torch.tensor([-90, -7, -7, 0, 1, 4, 30], device=DEVICE)
OFFSETS = torch.tensor([[0, 11, 40, 41, 150], [0, 0, 25, 100, 150]], device=DEVICE)
F = torch.nn.functional

ON_ROWS = {
    "dot": lambda s, b, h, i, j: s + torch.dot(ROWS[i], ROWS[j]) - ROWS[j] @ MIXING[h][..., 1],
    "sum": lambda s, b, h, i, j: s - (ROWS[i] - ROWS[j]).square().sum().sqrt() / ROWS[i].size(0),
    "others": lambda s, b, h, i, j: (
        s * ROWS[j][1:4].mean() + ROWS[j].max() + (ROWS[i] * s).amin(-1) + (j >= OFFSETS[b]).sum()
    ),
    "layers": lambda s, b, h, i, j: s + F.relu(((i - j) / 50 * ROWS[0]) @ MIXING[h]).sum(),
    "picks": lambda s, b, h, i, j: (
        torch.stack([s, -s])[j % 2 - 1] + F.layer_norm(ROWS[j], (6,))[h] + F.embedding(i, ROWS)[0]
    ),
    "search": lambda s, b, h, i, j: (
        F.softplus(s)
        + F.gelu(ROWS[torch.bucketize(i - j, BOUNDS, right=True), 0])
        + torch.searchsorted(OFFSETS[b], j, side="left")
        + torch.searchsorted(ROWS[:, 0], ROWS[j, 1], sorter=ROWS[:, 0].argsort(), out_int32=True)
        / 50
    ),
}


@pytest.mark.parametrize("name", ON_ROWS)
def test_searches_and_small_reductions(name):
    def attend(q):
        return flex_attention(q, K, V, ON_ROWS[name])

    result = attend(Q)
    check(result, flex.flex_attention(Q, K, V, ON_ROWS[name]))
    torch.compiler.reset()
    check(torch.compile(attend, fullgraph=True, backend="aot_eager")(Q), result)


def test_captured_tensors_may_change_size():
    for count, width in [(4, 3), (5, 3), (7, 3), (7, 4), (4, 3)]:
        offsets = torch.randperm(KEYS, device=DEVICE)[:count].sort().values
        rows = torch.randn(count + 1, width, device=DEVICE)
        document = torch.searchsorted(offsets, torch.arange(KEYS, device=DEVICE), right=True)

        def score_mod(s, b, h, i, j, rows=rows, offsets=offsets):
            return s + rows[torch.searchsorted(offsets, j, right=True), 1:].sum()

        bias = rows[document, 1:].sum(-1)
        expected, _ = reference(lambda s, *at, bias=bias: s + bias)
        check(flex_attention(Q, K, V, score_mod), expected)
    assert _flex._compile.cache_info().misses == 2


def blocks_of(partial, full=None, **options):
    """Each list has the blocks of 32 queries by 64 keys in one row."""
    lists = []
    for rows in filter(None, (partial, full)):
        most = max(map(len, rows))
        lists.append(torch.tensor([[list(map(len, rows))]], dtype=torch.int32, device=DEVICE))
        padded = [row + [99] * (most - len(row)) for row in rows]
        lists.append(torch.tensor([[padded]], dtype=torch.int32, device=DEVICE))
    options = {"seq_lengths": (QUERIES, KEYS), "compute_q_blocks": False} | options
    return flex.BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=(32, 64), **options)


def test_a_block_mask_is_read_whole():
    expected, _ = reference(mask_mod=lambda b, h, i, j: j // 64 == 2 - i // 32)
    check(flex_attention(Q, K, V, block_mask=blocks_of([[2], [1]])), expected)

    blocks = blocks_of([[2], []], [[0], [2, 1]], mask_mod=lambda b, h, i, j: j % 2 == 0)
    expected, _ = reference(
        mask_mod=lambda b, h, i, j: torch.where(i < 32, (j < 64) | (j > 127) & (j % 2 == 0), j > 63)
    )
    check(flex_attention(Q, K, V, block_mask=blocks), expected)


def test_every_way_to_make_a_block_mask():
    window = MASK_MODS["window"]
    expected, _ = reference(mask_mod=window)
    whole = flex.create_block_mask(window, B, H, QUERIES, KEYS, DEVICE, BLOCK_SIZE=(16, 32))
    unbounded = blocks_of([[0]], mask_mod=window, seq_lengths=(1, 1))
    unbounded.BLOCK_SIZE = 1 << 30, 1 << 30
    lists = whole.to_dense().sum(-1).int(), whole.to_dense().argsort(descending=True).int()
    shared = [x[0, 0] for x in lists]
    for blocks in [
        whole.to(DEVICE),
        unbounded,
        flex.BlockMask((QUERIES, KEYS), *lists, *[None] * 6, (16, 32), window),
        flex.BlockMask.from_kv_blocks(*shared, None, None, (16, 32), window, (QUERIES, KEYS)),
    ]:
        check(flex_attention(Q, K, V, block_mask=blocks), expected)

    part = whole[:, :, 1]
    with pytest.raises(RuntimeError, match="sliced"):
        flex_attention(Q[:, :, 16:32], K, V, block_mask=part)
    part.mask_mod = lambda b, h, i, j: window(b, h, i + 16, j)
    check(flex_attention(Q[:, :, 16:32], K, V, block_mask=part), expected[:, :, 16:32])


def test_a_block_mask_may_change_in_place():
    blocks = blocks_of([[2], [1]])
    for column in (2, 0):
        blocks.kv_indices[:] = column
        expected, _ = reference(mask_mod=lambda b, h, i, j, column=column: j // 64 == column)
        check(flex_attention(Q, K, V, block_mask=blocks), expected)


def test_a_wrong_block_mask():
    for message, blocks in [
        ("lengths 45 and 192, not 45 and 150", blocks_of([[0], [0]], seq_lengths=(45, 192))),
        ("lengths 44 and 150, not 45 and 150", blocks_of([[0], [0]], seq_lengths=(44, 150))),
        ("kv_indices has 3, which is outside 0 to 2", blocks_of([[3], [0]])),
        ("full_kv_indices has -1", blocks_of([[0], [0]], [[1], [-1]])),
        (r"block at \[0, 0, 1, 2\] more than once", blocks_of([[0], [2]], [[1], [2]])),
        (r"kv_num_blocks of \[1, 1, 1\]", blocks_of([[0]])),
    ]:
        with pytest.raises(ValueError, match=message):
            flex_attention(Q, K, V, block_mask=blocks)


def test_pytorchs_types_and_operations():
    times = 1.7e9 + 7 * torch.arange(KEYS, dtype=torch.float64, device=DEVICE)
    large = torch.arange(KEYS, dtype=torch.int32, device=DEVICE) * 40503
    tenths = torch.arange(KEYS, device=DEVICE) / 10

    def in_place(b, h, i, j):
        narrow = DOCUMENT[j].clone()
        narrow += i * 9
        return narrow < 100

    mask_mods = [
        lambda b, h, i, j: times[i] - times[j] < 60,
        lambda b, h, i, j: large[i] * large[j] >= 0,
        lambda b, h, i, j: (j * 7 + 300).bfloat16() == j * 7 + 300,
        lambda b, h, i, j: (j * 1e-7).half() > j * 1e-7,
        lambda b, h, i, j: abs(i - j) <= 5.0**h,
        lambda b, h, i, j: tenths[i] // 0.2 == tenths[j] // 0.2,
        lambda b, h, i, j: tenths[j].where(i > j, 2) < 1,
        lambda b, h, i, j: HALF.where(i > j, 2) < 1,
        lambda b, h, i, j: (torch.log((abs(i - j) + 1) / 8) / math.log(16) * 8).long() % 2 == 0,
        lambda b, h, i, j: DOCUMENT[j].clamp(-3, 300) > 127,
        in_place,
    ]
    for mask_mod in mask_mods:
        check(flex_attention(Q, K, V, mask_mod=mask_mod), reference(mask_mod=mask_mod)[0])


def test_masks_are_still_solved():
    def remarks(score_mod=None, mask_mod=None):
        with compiled_graphs() as graphs:
            flex_attention(Q, K, V, score_mod, mask_mod=mask_mod)
        return attnc.compile(*graphs, remarks=True).diagnostics

    assert "outside the mask's intervals" in remarks(mask_mod=MASK_MODS["window"])
    assert "outside the mask's intervals" in remarks(SCORE_MODS["where"])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_changing_closure_needs_no_new_kernel(compiled):
    def attend(k, v, bias):
        past = k.shape[2] - QUERIES
        score_mod, mask_mod = lambda s, b, h, i, j: s + bias[j], lambda b, h, i, j: i + past >= j
        return flex_attention(Q, k, v, score_mod, mask_mod=mask_mod)

    function = torch.compile(attend, fullgraph=True) if compiled else attend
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


@pytest.mark.parametrize("compiled", [False, True])
def test_changing_floats_need_no_new_kernel(compiled):
    def capped(cap, by=1):
        return lambda s, b, h, i, j: cap * torch.tanh(s * by / cap)

    def attend(cap, scale):
        return flex_attention(Q, K, V, capped(cap), scale=scale)

    torch.compiler.reset()
    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    for step in range(1, 13):
        cap, scale = step + 0.5, 1 / step
        expected, _ = reference(capped(cap, by=4 * scale))
        check(function(cap, scale), expected)
    assert _flex._compile.cache_info().misses == 1


def test_other_ways_to_capture():
    class Layer(torch.nn.Module):
        def forward(self, q):
            return flex_attention(q, K, V, SCORE_MODS["alibi"])

    expected, _ = reference(SCORE_MODS["alibi"])
    torch.compiler.reset()
    check(torch.compile(Layer(), fullgraph=True, backend="eager")(Q), expected)
    for strict in (False, True):
        check(torch.export.export(Layer(), (Q,), strict=strict).module()(Q), expected)
    with torch.inference_mode():
        check(flex_attention(Q, K, V, lambda *x: SCORE_MODS["alibi"](*x) + 0), expected)


def test_a_function_that_ignores_its_arguments():
    for score_mod in (lambda s, *_: s, lambda *_: HALF, lambda *_: 0.5):
        expected, _ = reference(lambda s, *at, f=score_mod: f(s, *at) + 0 * s)
        check(flex_attention(Q, K, V, score_mod, mask_mod=flex.noop_mask), expected)


def test_refusals():
    for error, message, score_mod in [
        (NotImplementedError, "cannot compile 'igamma'", lambda s, b, h, i, j: s.igamma(s)),
        (TypeError, "cannot branch", lambda s, b, h, i, j: s if i > j else -s),
        (TypeError, "returns a tensor of rank 3", lambda s, b, h, i, j: s + BIAS[b, :]),
        (IndexError, "too many indices", lambda s, b, h, i, j: SLOPES[h, i]),
        (TypeError, "must be an integer, not torch.bool", lambda s, b, h, i, j: SLOPES[i > j]),
        (TypeError, "returns a tensor of rank 1", lambda s, b, h, i, j: RELATIVE[h]),
        (TypeError, "must return a value", lambda s, b, h, i, j: None),
    ]:
        with pytest.raises(error, match=message):
            flex_attention(Q, K, V, score_mod)
    with pytest.raises(TypeError, match="must return a boolean"):
        flex_attention(Q, K, V, mask_mod=lambda b, h, i, j: i - j)
