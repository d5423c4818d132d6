# The operators of com.microsoft that are not about quantised numbers, against ONNX Runtime.
# RUN: %pytest %s

import numpy as np
import pytest
from models import Compiled
from runtime import RANDOM, ROTARY, assert_matches, check, check_attention, model_of, normal, run

from harness.abi import KernelError


def padding(batch, *shape):
    """The first key is visible."""
    return ((RANDOM.random((batch, *shape)) < 0.7) | (np.arange(shape[-1]) == 0)).astype(np.int32)


def test_norms_activations_and_products(tmp_path):
    body = """a, "", "", sum = ms.SkipLayerNormalization(x, skip, gain, shift, bias)
        b = ms.SkipSimplifiedLayerNormalization<epsilon=0.5>(x, x, gain, bias)
        c = SimplifiedLayerNormalization<epsilon=0.1>(x, gain)
        d = ms.Gelu(x) e = ms.BiasGelu(x, bias) f = ms.FastGelu(x, bias) h = ms.QuickGelu(x)
        i = ms.FusedMatMul<alpha=0.5, transB=1>(x, x)
        j = ms.FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, x)"""
    arrays = {name: normal(24) for name in ("gain", "shift", "bias")}
    inputs = "float[m,n,24] x, float[1,n,24] skip"
    model = model_of(inputs, "a sum b c d e f h i j", body, **arrays)
    check(model, tmp_path, [{"x": normal(2, 5, 24), "skip": normal(1, 5, 24)}])


def test_embeddings(tmp_path):
    body = """a, count, sum = ms.EmbedLayerNormalization(ids, kinds, words, places, segments, gain,
            shift, mask)
        b, none = ms.EmbedLayerNormalization(ids, "", words, places, "", gain, shift, "", ids)"""
    arrays = {"words": normal(9, 24), "places": normal(9, 24), "segments": normal(2, 24)}
    inputs = ", ".join(f"int32[m,n] {name}" for name in ("ids", "kinds", "mask"))
    model = model_of(
        inputs, "a count sum b none", body, gain=normal(24), shift=normal(24), **arrays
    )
    call = {"ids": RANDOM.integers(9, size=(2, 7), dtype=np.int32), "kinds": padding(2, 7)}
    call["mask"] = np.int32(np.arange(7) < [[7], [3]])
    compiled = check(model, tmp_path, [call])
    with pytest.raises(KernelError, match=r"EmbedLayerNormalization.*-1"):
        compiled(call | {"kinds": call["kinds"] - 1})


def test_rotary_embedding(tmp_path):
    body = """a = ms.RotaryEmbedding(x, ids, cos, sin)
        b = ms.RotaryEmbedding<interleaved=1>(heads, first, cos, sin)
        c = ms.RotaryEmbedding<num_heads=2, rotary_embedding_dim=16>(x, ids, cos, sin)"""
    inputs = "float[m,n,48] x, float[m,2,n,16] heads, int64[m,n] ids, int64[1] first"
    call = {"x": normal(2, 5, 48), "heads": normal(2, 2, 5, 16), "first": np.array([9])}
    call["ids"] = RANDOM.integers(128, size=(2, 5))
    check(model_of(inputs, "a b c", body, **ROTARY), tmp_path, [call])


def test_attention(tmp_path):
    body = """a = ms.Attention<num_heads=2, qkv_hidden_sizes=[16,16,40], mask_filter_value=-3.0>(
            x, w, bias, spans, "", added)
        b, present = ms.Attention<num_heads=3, unidirectional=1, scale=0.2>(
            x, w, bias, mask, past)"""
    inputs = """float[2,n,20] x, int32[4] spans, float[1,2,n,n] added, int32[2,t] mask,
        float[2,2,3,p,8] past"""
    model = model_of(inputs, "a b present", body, w=normal(20, 72) / 4, bias=normal(72))
    calls = [
        {"x": normal(2, n, 20), "spans": np.int32([n, n - n // 3, n // 2, 0])}
        | {"added": normal(1, 2, n, n), "mask": padding(2, p + n), "past": normal(2, 2, 3, p, 8)}
        for n, p in [(70, 0), (1, 9), (5, 3)]
    ]
    check_attention(model, tmp_path, calls)


def test_multi_head_attention(tmp_path):
    body = """a, keys, values = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(
            q, q, q, bias, mask, "", past, past)
        b = ms.MultiHeadAttention<num_heads=2>(q, past, past, bias, lengths, added)"""
    inputs = """float[m,n,16] q, int32[m,n,t] mask, float[m,2,p,8] past, int32[m] lengths,
        float[m,1,n,p] added"""
    # The second sequence has only padding, which leaves its scores as they are.
    calls = [
        {"q": normal(2, n, 16), "mask": padding(2, n, p + n), "past": normal(2, 2, p, 8)}
        | {"lengths": np.int32([p - 2, 0]), "added": normal(2, 1, n, p)}
        for n, p in [(70, 5), (1, 90)]
    ]
    model = model_of(inputs, "a keys values b", body, bias=normal(48))
    # That is, but for rounding them beside 10,000.
    check_attention(model, tmp_path, calls, tolerance=1e-3)


def test_packed_heads_equal_separate_ones(tmp_path):
    """ONNX Runtime's CPU kernel takes only the latter."""
    node = "y = ms.MultiHeadAttention<num_heads=2>"
    packed = normal(2, 9, 2, 3, 8)
    apart = {name: packed[:, :, :, i].reshape(2, 9, 16) for i, name in enumerate("qkv")}
    inputs = ", ".join(f"float[m,n,16] {name}" for name in apart)
    expected = run(model_of(inputs, "y", f"{node}(q, k, v)"), apart)["y"]
    inputs = "float[m,n,2,3,8] qkv, float[m,n,16] q, float[m,n,2,2,8] kv"
    model = model_of(inputs, "y z", f"{node}(qkv) {node.replace('y', 'z')}(q, kv)")
    got = Compiled(model, tmp_path)({"qkv": packed, "q": apart["q"], "kv": packed[:, :, :, 1:]})
    assert_matches(got, {"y": expected, "z": expected})
