"""Formulas whose operands a kernel should compute as it loads them, as users spell them."""

import re

import torch
from torch.nn import functional as F

BATCH, HEADS, GROUPS, QUERIES, KEYS, WIDTH, LIST = 2, 6, 3, 5, 80, 64, 12
ROWS = BATCH, GROUPS, KEYS


def loads_in(text):
    """The load regions of fused IR."""
    return [name or "weights" for name in re.findall(r"\bload(?:_(\w+)|s) \{", text)]


def small(*shape):
    return torch.rand(shape) / 50 + 0.01


def integers(*shape, dtype=torch.int8):
    return torch.randint(256, shape).to(dtype)


def octets(*shape):
    return integers(*shape, dtype=torch.uint8)


def nibbles_stacked(x):
    return torch.stack([x & 15, x >> 4], -1).flatten(-2)


def nibbles_joined(x):
    return torch.cat([x & 0xF, x >> 4], -1)


def nibbles_of_words(x):
    return ((x[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15).flatten(-2)


def by_blocks(x, scales):
    return (x.float().view(*x.shape[:-1], -1, 32) * scales[..., None]).view(x.shape)


def ggml_blocks(payload):
    scales = small(*ROWS, 2, 1).half().view(torch.uint8)
    return [torch.cat([scales, octets(*ROWS, 2, payload)], -1)]


def q8_0(x):
    return (x[..., 2:].view(torch.int8) * x[..., :2].view(torch.float16).float()).flatten(-2)


def q4_0(x):
    numbers = nibbles_joined(x[..., 2:]).float() - 8
    return (numbers * x[..., :2].view(torch.float16)).flatten(-2)


def paged(pool, scales, table):
    return (pool[table].float() * scales[table]).transpose(1, 2).flatten(2, 3)


#: How each is read, and its tensors.
CACHES = {
    "per token": (lambda x, s: x.float() * s, lambda: [integers(*ROWS, WIDTH), small(*ROWS, 1)]),
    "per tensor": (lambda x: x * 0.02, lambda: [integers(*ROWS, WIDTH)]),
    "zero points": (
        lambda x, z, s: (x.to(s.dtype) - z) * s,
        lambda: [octets(*ROWS, WIDTH), octets(GROUPS, 1, WIDTH), small(GROUPS, 1, WIDTH)],
    ),
    "blocks": (by_blocks, lambda: [integers(*ROWS, WIDTH), small(*ROWS, 2).half()]),
    "repeated scales": (
        lambda x, s: x * s.repeat_interleave(32, -1),
        lambda: [integers(*ROWS, WIDTH), small(*ROWS, 2)],
    ),
    "stacked nibbles": (
        lambda x, s: (nibbles_stacked(x).float() - 8) * s,
        lambda: [octets(*ROWS, WIDTH // 2), 10 * small(*ROWS, 1)],
    ),
    "joined nibbles": (
        lambda x, s: (nibbles_joined(x).to(torch.int8) - 8) * s,
        lambda: [octets(*ROWS, WIDTH // 2), 10 * small(*ROWS, 1)],
    ),
    "code book": (
        lambda x, book, s: book[nibbles_stacked(x).long()] * s,
        lambda: [octets(*ROWS, WIDTH // 2), torch.randn(16), 50 * small(*ROWS, 1)],
    ),
    "long code book": (
        lambda x, book: book[x.long()],
        lambda: [octets(*ROWS, WIDTH), torch.randn(256)],
    ),
    "e4m3": (
        lambda x, s: x.float() * s,
        lambda: [(50 * torch.randn(*ROWS, WIDTH)).to(torch.float8_e4m3fn), small(*ROWS, 1)],
    ),
    "e5m2": (lambda x: x.float(), lambda: [torch.randn(*ROWS, WIDTH).to(torch.float8_e5m2)]),
    "fp8 in bytes": (
        lambda x: x.view(torch.float8_e4m3fn).float(),
        lambda: [torch.randn(*ROWS, WIDTH).to(torch.float8_e4m3fn).view(torch.uint8)],
    ),
    "q8_0": (q8_0, lambda: ggml_blocks(32)),
    "q4_0": (q4_0, lambda: ggml_blocks(16)),
    "pages": (
        paged,
        lambda: [
            integers(11, GROUPS, 16, WIDTH),
            small(11, GROUPS, 16, 1),
            torch.randperm(10).view(BATCH, 5),
        ],
    ),
}


def quantised(name):
    read, make = CACHES[name]

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, read(*k), read(*v), enable_gqa=True)

    return attend, [torch.randn(BATCH, HEADS, QUERIES, WIDTH), make(), make()], ["key", "value"]


def in_bfloat16():
    def attend(q, k, v, s):
        k, v = [(x.to(q.dtype) * s).repeat_interleave(HEADS // GROUPS, 1) for x in (k, v)]
        return (q @ k.mT / 8).softmax(-1) @ v

    q = torch.randn(BATCH, HEADS, QUERIES, WIDTH)
    inputs = [q.bfloat16(), integers(*ROWS, WIDTH), integers(*ROWS, WIDTH), small(*ROWS, 1)]
    return attend, [*inputs[:3], inputs[3].bfloat16() / 2], ["key", "value"]


def _indexed(x, lists):
    return x[torch.arange(x.shape[0])[:, None, None], lists]


def _gathered(x, lists):
    places = lists.flatten(1)[..., None].expand(-1, -1, x.shape[-1])
    return torch.gather(x, 1, places).view(*lists.shape, -1)


def _gathered_from_copies(x, lists):
    copies = x[:, None].expand(-1, lists.shape[1], -1, -1)
    return copies.gather(2, lists[..., None].expand(-1, -1, -1, x.shape[-1]))


GATHERS = {
    "indexing": _indexed,
    "gather": _gathered,
    "gather from copies": _gathered_from_copies,
    "take_along_dim": lambda x, lists: torch.take_along_dim(x[:, None], lists[..., None], 2),
}


def top_k(name):
    def attend(q, k, v, lists):
        k, v = [GATHERS[name](x, lists.clamp(min=0)) for x in (k, v)]
        scores = torch.einsum("bqhd,bqld->bqhl", q, k) / 8
        return scores.masked_fill(lists[:, :, None] < 0, -torch.inf).softmax(-1) @ v

    lists = torch.randint(KEYS, (BATCH, QUERIES, LIST))
    lists[0, :, 7:] = -1
    q, (k, v) = torch.randn(BATCH, QUERIES, HEADS, WIDTH), torch.randn(2, BATCH, KEYS, WIDTH)
    return attend, [q, k, v, lists], ["key", "value"]


def latent_sliced():
    def attend(q, cache):
        return (q @ cache.mT / 9).softmax(-1) @ cache[..., :WIDTH]

    inputs = [torch.randn(BATCH, HEADS, QUERIES, 80), torch.randn(BATCH, 1, 90, 80)]
    return attend, inputs, []


def latent_joined():
    def attend(q, latents, rotated):
        key = torch.cat([latents, rotated], -1)
        return F.scaled_dot_product_attention(q, key, latents, enable_gqa=True)

    caches = [torch.randn(BATCH, 1, 90, width) for width in (WIDTH, 16)]
    return attend, [torch.randn(BATCH, HEADS, QUERIES, 80), *caches], ["key"]


def latent_summed():
    def attend(q, q_rotated, latents, rotated):
        scores = torch.einsum("bshc,btc->bsht", q, latents)
        scores = (scores + torch.einsum("bshr,btr->bsht", q_rotated, rotated)) / 9
        return torch.einsum("bsht,btc->bshc", scores.softmax(-1), latents)

    queries = [torch.randn(BATCH, QUERIES, HEADS, width) for width in (WIDTH, 16)]
    return attend, [*queries, *[torch.randn(BATCH, 90, width) for width in (WIDTH, 16)]], ["key"]


WEIGHTS = {
    "int8": (lambda w, s: w.float() * s, lambda: [integers(48, 128), small(48, 1)]),
    "int4": (
        lambda w, s: by_blocks(nibbles_stacked(w).float() - 8, s),
        lambda: [octets(48, 64), small(48, 4)],
    ),
    "code book": (
        lambda w, book, s: by_blocks(book[nibbles_stacked(w).long()], s),
        lambda: [octets(48, 64), torch.randn(16).half(), 50 * small(48, 4)],
    ),
    "int4 in words": (
        lambda w, s: (nibbles_of_words(w) - 8) * s.repeat_interleave(32, 1),
        lambda: [octets(48, 64).view(torch.int32), small(48, 4)],
    ),
}


def linear(name):
    read, make = WEIGHTS[name]

    def project(x, weight, bias):
        return F.linear(x, read(*weight), bias)

    return project, [torch.randn(BATCH, QUERIES, 128), make(), torch.randn(48)], ["weights"]


#: Each gives a function, its arguments, and the load regions that it should get.
CASES = {name: lambda name=name: quantised(name) for name in CACHES}
CASES |= {name: lambda name=name: top_k(name) for name in GATHERS}
CASES |= {f"{name} weights": lambda name=name: linear(name) for name in WEIGHTS}
CASES |= {x.__name__: x for x in (in_bfloat16, latent_sliced, latent_joined, latent_summed)}
