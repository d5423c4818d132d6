# REQUIRES: torch
# RUN: %pytest %s
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

from attnc.torch import _formulas, _sdpa
from attnc.torch import scaled_dot_product_attention as ours
from attnc.torch._formulas import chip_for

pytest_plugins = ["fusion"]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-12, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def check(q, k, v, mask=None, function=ours, **options):
    result = function(q, k, v, mask, **options)
    exact_mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    expected = theirs(q.double(), k.double(), v.double(), exact_mask, **options)
    assert result.dtype == q.dtype
    torch.testing.assert_close(result.double(), expected, atol=TOLERANCES[q.dtype], rtol=0)
    return result


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_dtypes(dtype):
    check(*random(3, 2, 3, 40, 16, dtype=dtype), is_causal=True)


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        [(5, 16), (7, 16), (7, 16)],
        [(3, 5, 16), (3, 7, 16), (3, 7, 16)],
        [(2, 3, 1, 16), (2, 3, 300, 16), (2, 3, 300, 16)],
        [(2, 3, 5, 16), (1, 1, 7, 16), (3, 7, 16)],
        [(1, 1, 5, 16), (2, 3, 7, 16), (2, 3, 7, 16)],
        [(2, 2, 3, 5, 16), (2, 1, 3, 7, 16), (2, 2, 3, 7, 24)],
        [(0, 3, 5, 16), (0, 3, 7, 16), (0, 3, 7, 16)],
        [(2, 3, 0, 16), (2, 3, 7, 16), (2, 3, 7, 16)],
        [(2, 3, 5, 16), (2, 3, 0, 16), (2, 3, 0, 16)],
        [(2, 3, 5, 0), (2, 3, 7, 0), (2, 3, 7, 16)],
    ],
)
def test_shapes(q, k, v):
    check(random(*q), random(*k), random(*v))


def test_grouped_heads_and_scales():
    q, k, v = random(2, 6, 20, 16), random(2, 2, 33, 16), random(2, 2, 33, 16)
    check(q, k, v, enable_gqa=True, is_causal=True)
    check(q, k, v, enable_gqa=True, scale=-0.5)
    check(q, k, v, enable_gqa=True, scale=0.0)
    with pytest.raises(ValueError, match="6, 2 and 2 heads; pass enable_gqa=True"):
        ours(q, k, v)


@pytest.mark.parametrize("shape", [(20, 33), (2, 1, 20, 33), (2, 1, 1, 33), (3, 20, 1), (1, 33)])
def test_masks(shape):
    q, k, v = random(2, 3, 20, 16), random(2, 3, 33, 16), random(2, 3, 33, 16)
    keep = random(*shape) > 0
    check(q, k, v, keep)
    check(q, k, v, keep.expand(2, 3, 20, 33))
    check(q, k, v, random(*shape).masked_fill(~keep, -torch.inf))


def test_causal_bias():
    q, k, v = random(1, 2, 3, 16), random(1, 2, 9, 16), random(1, 2, 9, 16)
    keep = torch.ones(3, 9, dtype=torch.bool, device=DEVICE).tril(6)
    torch.testing.assert_close(ours(q, k, v, causal_lower_right(3, 9)), theirs(q, k, v, keep))
    for bias in (causal_lower_right(5, 5), causal_lower_right(1, 9), causal_upper_left(2, 4)):
        torch.testing.assert_close(ours(q, k, v, bias), theirs(q, k, v, bias))
    with pytest.raises(ValueError, match="CausalBias for lengths 3 and 8, not 3 and 9"):
        ours(q, k, v, causal_lower_right(3, 8))


def test_a_changing_scale_needs_no_new_kernel():
    q, k, v = random(3, 1, 2, 20, 16)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    tensor = torch.zeros(())
    _sdpa._compile.cache_clear()
    for step in range(1, 13):
        expected = check(q, k, v, scale=1 / step)
        torch.testing.assert_close(ours(q, k, v, scale=tensor.fill_(1 / step)), expected)
        torch.testing.assert_close(compiled(q, k, v, scale=1 / step), expected)
    assert _sdpa._compile.cache_info().misses == 1


def test_the_layout_follows_the_query():
    q, k, v = random(3, 2, 20, 3, 16).transpose(2, 3)
    assert check(q, k, v).transpose(1, 2).is_contiguous()
    assert check(q.contiguous(), k, v).is_contiguous()


def test_autocast():
    q, k, v = random(3, 2, 3, 40, 16)
    with torch.autocast(DEVICE, torch.bfloat16):
        result, expected = (f(q, k, v.bfloat16(), is_causal=True) for f in (ours, theirs))
    torch.testing.assert_close(result, expected, atol=3e-2, rtol=0)


def test_refusals():
    q, k, v = random(3, 1, 2, 5, 16)
    for error, message, arguments in [
        (ValueError, "from 0 to 1, not 1.5", (q, k, v, None, 1.5)),
        (TypeError, "one floating-point dtype", (q, k.half(), v)),
        (TypeError, "boolean or floating-point", (q, k, v, random(5, 5).int())),
        (ValueError, r"mask of \[1, 1, 5, 4\] does not broadcast", (q, k, v, random(5, 4))),
        (ValueError, r"\b5\b.*\b4\b|\b4\b.*\b5\b", (q, k, v[:, :, :4])),
    ]:
        with pytest.raises(error, match=message):
            ours(*arguments)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="tangent"):
        ours(forward_ad.make_dual(q, q), k, v)


def test_torch_compile():
    def layer(q, k, v, mask):
        return ours(q + 1, k, v, mask).transpose(1, 2).flatten(2) * 2

    compiled = torch.compile(layer, fullgraph=True)
    for tokens in (20, 33, 50):
        q, k, v = random(3, 2, tokens, 3, 16).transpose(2, 3)
        mask = random(2, 1, 1, tokens) > 0
        torch.testing.assert_close(compiled(q, k, v, mask), layer(q, k, v, mask))
    op = torch.ops.attnc.scaled_dot_product_attention.default
    torch.library.opcheck(op, (q, k, v, [mask], None, "top_left", torch.tensor(0.3).double(), None))


def test_a_repeated_call_is_planned_for_its_own_arguments():
    """Each call differs from an earlier one in one thing that its shortcut depends on."""
    q, k, v = random(3, 2, 2, 6, 16)
    keep = random(2, 1, 6, 6) > -1
    for arguments in [
        (q, q, q),
        (q, k, v),
        (q[:, :, :3], k[:, :, :5], v[:, :, :5]),
        (q[:, :, :5], k[:, :, :3], v[:, :, :3]),
        (q, k[:1], v[:1]),
        (q, k, v, keep[:, :, :1].expand(keep.shape)),
        (q, k, v, keep),
        (q, k, v, keep.float()),
        (q, k, random(2, 2, 6, 24)),
        (q[0], k[0], v[0]),
        (q, k, (v * 1j).conj().imag),
        (q, k, torch.nn.Parameter(v, requires_grad=False)),
    ] * 2:
        check(*arguments)


def test_a_repeated_call_still_heeds_pytorchs_state():
    q, k, v = random(3, 1, 2, 5, 16)
    expected = check(q, k, v)
    with torch.inference_mode():
        assert ours(q, k, v).is_inference()
    assert not ours(q, k, v).is_inference()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert ours(q, k, v).dtype == torch.bfloat16
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="tangent"):
        ours(q, k, forward_ad.make_dual(v, v))
    torch.testing.assert_close(make_fx(lambda v: ours(q, k, v))(v)(2 * v), 2 * expected)
    torch.testing.assert_close(torch.func.functionalize(ours)(q, k, v), expected)
    assert ours(*(x.to("meta") for x in (q, k, v))).is_meta


def test_a_long_call_shows_in_a_profile():
    q, threads = random(1, 1, 1024, 16).expand(1, 4, -1, -1), torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.profiler.profile() as profile:
        ours(q, q, q)
    torch.set_num_threads(threads)
    assert "attnc::scaled_dot_product_attention" in {event.name for event in profile.events()}


def test_a_formula_is_translated_once(tmp_path, monkeypatch):
    def call(**options):
        _sdpa._compile.cache_clear()
        with mock.patch.object(_formulas, "_translate", wraps=_formulas._translate) as translate:
            check(q, q, q, function=torch.vmap(ours, (0, 0, 0, None)), **options)
        return translate.call_count

    q = random(1, 1, 2, 5, 16)
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path))
    assert [call(), call(), call(is_causal=True)] == [1, 0, 1]
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes().replace(b"attn.softmax", b"math.exp"))
    assert [call(), call()] == [1, 0]


def test_chips():
    capabilities = [(7, 5), (8, 6), (8, 7), (9, 0), (10, 3), (12, 1)]
    expected = ["sm_80", "sm_86", "sm_80", "sm_90a", "sm_100", "sm_120"]
    assert list(map(chip_for, capabilities)) == expected
