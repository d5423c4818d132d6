# REQUIRES: torch
# RUN: %pytest %s
"""Both drop-ins under torch.vmap and autocast, and on jagged nested tensors."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention as theirs

from attnc.torch import flex_attention
from attnc.torch import scaled_dot_product_attention as ours

pytest_plugins = ["fusion"]

HEADS, WIDTH = 4, 16


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def check(result, expected):
    torch.testing.assert_close(result, expected, atol=2e-5, rtol=1e-5)


def biased(q, k, v, slopes):
    def score_mod(s, b, h, i, j):
        return s + slopes[b, h] * (j - i)

    out, aux = flex_attention(
        q,
        k,
        v,
        score_mod,
        enable_gqa=True,
        mask_mod=lambda b, h, i, j: j <= i,
        return_aux=flex.AuxRequest(lse=True),
    )
    return out, aux.lse


def plainly_biased(q, k, v, slopes):
    k, v = (x.repeat_interleave(HEADS // x.shape[-3], -3) for x in (k, v))
    gap = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None]
    scores = (q @ k.mT / 4 + slopes[..., None, None] * gap).masked_fill(gap > 0, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def looped(function, in_dims):
    """torch.vmap, for an oracle."""

    def loop(*arguments):
        pairs = list(zip(arguments, in_dims, strict=True))
        count = next(x.shape[axis] for x, axis in pairs if axis is not None)
        items = [
            [x if axis is None else x.select(axis, n) for x, axis in pairs] for n in range(count)
        ]
        results = [function(*item) for item in items]
        if isinstance(results[0], tuple):
            return tuple(map(torch.stack, zip(*results, strict=True)))
        return torch.stack(results)

    return loop


@pytest.mark.parametrize(
    "levels",
    [
        [(0, 0, 0, 0)],
        [(2, None, None, None)],
        [(None, None, 1, None)],
        [(None, None, None, 2)],
        [(None, 0, 0, None), (0, None, None, 1)],
    ],
)
@pytest.mark.parametrize("name", ["sdpa", "flex"])
def test_vmap(name, levels):
    function, oracle = (ours, theirs) if name == "sdpa" else (biased, plainly_biased)
    shapes = [[2, HEADS, n, WIDTH] for n in (9, 21, 21)]
    shapes.append([9, 21] if name == "sdpa" else [2, HEADS])
    for count, in_dims in enumerate(levels, start=2):
        function, oracle = torch.vmap(function, in_dims), looped(oracle, in_dims)
        for shape, axis in zip(shapes, in_dims, strict=True):
            if axis is not None:
                shape.insert(axis, count)
    arguments = [torch.randn(shape) for shape in shapes]
    check(function(*arguments), oracle(*arguments))
    if levels == [(0, 0, 0, 0)]:
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        check(compiled(*arguments), oracle(*arguments))


def test_vmap_of_matrices_and_what_it_refuses():
    q, k, v = torch.randn(3, 5, 7, WIDTH)
    check(torch.vmap(ours)(q, k, v, is_causal=True), theirs(q, k, v, is_causal=True))
    with pytest.raises(NotImplementedError, match="cannot map attnc's scale"):
        torch.vmap(lambda scale: ours(q, k, v, scale=scale))(torch.ones(2))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_autocast(dtype):
    q, k, v = torch.randn(3, 2, HEADS, 20, WIDTH, dtype=dtype)
    mask, request = torch.randn(20, 20, dtype=dtype), flex.AuxRequest(lse=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = ours(q, k, v, mask), flex_attention(q, k, v, return_aux=request)
        expected = theirs(q, k, v, mask), flex.flex_attention(q, k, v, return_aux=request)
    torch.testing.assert_close(results, expected, atol=4e-2, rtol=0)


def jagged(lengths, heads=HEADS):
    items = [torch.randn(n, heads, WIDTH) for n in lengths]
    return torch.nested.nested_tensor(items, layout=torch.jagged).transpose(1, 2)


def with_holes(starts, lengths):
    """What lies between the sequences must not be read."""
    padded = torch.full((len(lengths), 50, HEADS, WIDTH), torch.nan)
    for row, start, length in zip(padded, starts, lengths, strict=True):
        row[start : start + length].normal_()
    starts, lengths = torch.tensor(starts), torch.tensor(lengths)
    return torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged).transpose(1, 2)


def check_each(result, oracle, q, k, v):
    assert result.shape[:3] == q.shape[:3]
    for index, (found, *item) in enumerate(
        zip(*[x.unbind() for x in (result, q, k, v)], strict=True)
    ):
        check(found, oracle(index, *item))


JAGGED = {
    "self": lambda: [jagged([70, 1, 0, 33, 150]) for _ in range(3)],
    "cross": lambda: [jagged([5, 40, 3, 0]), *[jagged([90, 7, 0, 4], 2) for _ in range(2)]],
    "holes": lambda: [with_holes([3, 0, 9, 20], [10, 50, 0, 1]) for _ in range(3)],
}


@pytest.mark.parametrize("name", JAGGED)
@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged(name, is_causal):
    operands, options = JAGGED[name](), {"is_causal": is_causal, "enable_gqa": True}
    check_each(ours(*operands, **options), lambda b, *item: theirs(*item, **options), *operands)


@pytest.mark.parametrize("name", JAGGED)
def test_jagged_mods_see_places_within_a_sequence(name):
    operands, slopes = JAGGED[name](), torch.rand(5, HEADS)
    for place, result in enumerate(biased(*operands, slopes)):
        check_each(result, lambda b, *xs, n=place: plainly_biased(*xs, slopes[b])[n], *operands)


def test_jagged_in_other_shapes_and_under_torch_compile():
    def each(b, *item):
        return theirs(*item, is_causal=True)

    x = jagged([20, 7, 31])
    compiled = torch.compile(
        lambda x: ours(x, x, x, is_causal=True), fullgraph=True, backend="aot_eager"
    )
    check_each(compiled(x), each, x, x, x)
    for shape in [(WIDTH,), (9, WIDTH), (2, 9, WIDTH)]:
        x = torch.nested.nested_tensor(
            [torch.randn(n, *shape) for n in (3, 8)], layout=torch.jagged
        )
        check_each(ours(x, x, x, is_causal=True), each, x, x, x)


def test_jagged_refusals():
    x = jagged([3, 5])
    for error, message, arguments in [
        (
            TypeError,
            "all must be, with layout=torch.jagged",
            (x, torch.ones(2, HEADS, 5, WIDTH), x),
        ),
        (ValueError, "offsets and lengths of key's", (x, x, jagged([5, 3]))),
        (ValueError, "2 and 3 sequences", (x, *[jagged([1, 2, 5])] * 2)),
        (ValueError, "take no attn_mask", (x, x, x, torch.ones(5, 5))),
    ]:
        with pytest.raises(error, match=message):
            ours(*arguments)
