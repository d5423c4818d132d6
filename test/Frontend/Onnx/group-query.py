# GroupQueryAttention, against ONNX Runtime.
# RUN: %pytest %s

import ml_dtypes
import numpy as np
import pytest
from models import Compiled, ints
from runtime import RANDOM, ROTARY, assert_matches, check_attention, model_of, normal, run

from harness.abi import KernelError
from harness.graphs import CompileError

PLAIN = "q, k, v, pk, pv, last, total"


def grouped_model(attributes, arguments, more="", cache="float[m,2,p,16]", **arrays):
    body = f"""y, keys, values = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>(
        {arguments})"""
    inputs = f"""float[m,n,64] q, float[m,n,32] k, float[m,n,32] v, float[m,n,128] qkv,
        {cache} pk, {cache} pv, int32[m] last, int32[1] total{more}"""
    return model_of(inputs, "y keys values", body, sinks=normal(4), **ROTARY, **arrays)


def grouped_call(tokens, room, lengths):
    m, total = len(lengths), max(lengths)
    call = {x: normal(m, tokens, d) for x, d in {"q": 64, "k": 32, "v": 32, "qkv": 128}.items()}
    call |= {x: normal(m, 2, room, 16) for x in ("pk", "pv")}
    call |= {"last": np.int32(lengths) - 1, "total": np.int32([total])}
    return call | {"ids": RANDOM.integers(50, size=(m, tokens)), "b": normal(m, 1, tokens, total)}


def assert_valid_rows_match(got, expected, tokens, rows):
    """For each sequence, so many tokens and so many rows of the caches."""
    for results in (got, expected):
        for i, (own, length) in enumerate(zip(tokens, rows, strict=True)):
            results["y"][i, own:] = 0
            results["keys"][i, :, length:] = results["values"][i, :, length:] = 0
    assert_matches(got, expected)


@pytest.mark.parametrize(
    ("attributes", "arguments"),
    [
        (", do_rotary=1, local_window_size=5", 'qkv, "", "", pk, pv, last, total, cos, sin'),
        (", softcap=2.0, scale=0.4, smooth_softmax=1, causal=0", "q, k, v, pk, pv, last, total"),
        (
            ", do_rotary=1, rotary_interleaved=1",
            "q, k, v, pk, pv, last, total, cos, sin, ids, b, sinks",
        ),
    ],
)
def test_group_query_attention(attributes, arguments, tmp_path):
    model = grouped_model(attributes, arguments, ", int64[m,n] ids, float[m,1,n,t] b")
    compiled = check_attention(model, tmp_path, [])
    # A padded prompt, steps with a cache that grows and one that has room, and a later prompt.
    for tokens, room, lengths in [
        (70, 0, [70, 31]),
        (1, 70, [71, 32]),
        (1, 99, [8, 60]),
        (6, 9, [15]),
    ]:
        call = grouped_call(tokens, room, lengths)
        assert_valid_rows_match(compiled(call), run(model, call), lengths, lengths)
    with pytest.raises(KernelError, match="seqlens_k says 12 past keys, but there are 9"):
        compiled(grouped_call(1, 9, [13]))
    with pytest.raises(
        KernelError, match="seqlens_k says 11 keys, with 1 new ones and a total of 10"
    ):
        compiled(grouped_call(1, 9, [10]) | {"last": np.int32([10])})


@pytest.mark.parametrize(
    ("bits", "kind", "shape"), [(8, "PER_CHANNEL", (1, 2, 1, 16)), (4, "PER_TENSOR", (1,))]
)
def test_quantised_caches(bits, kind, shape, tmp_path):
    """Some rows saturate. Scales are powers of two, so that both round the same numbers."""
    attributes = f', kv_cache_bit_width={bits}, k_quant_type="{kind}", v_quant_type="{kind}"'
    dtype = np.dtype(np.int8 if bits == 8 else np.uint8)
    scales = {x: np.float32(2.0 ** (RANDOM.integers(2, 4, shape) - bits)) for x in ("ks", "vs")}
    arguments, cache = PLAIN + ', ""' * 5 + ", ks, vs", f"{dtype}[m,2,p,{2 * bits}]"
    model = grouped_model(attributes + ", local_window_size=40", arguments, "", cache, **scales)
    compiled = check_attention(model, tmp_path, [])
    for tokens, room, lengths in [(70, 0, [70, 31]), (1, 99, [8, 60]), (6, 9, [15])]:
        call = grouped_call(tokens, room, lengths)
        for name in ("pk", "pv"):
            call[name] = RANDOM.integers(256, size=(len(lengths), 2, room, 2 * bits)).astype(dtype)
        assert_valid_rows_match(compiled(call), run(model, call), lengths, lengths)


def test_a_cache_of_8_bit_floats_equals_rounding_first(tmp_path):
    """ONNX Runtime's CPU kernel does not take one."""
    fp8, kinds = ml_dtypes.float8_e4m3fn, ', k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR"'
    arguments = PLAIN + ', ""' * 5 + ", s, s"
    model = grouped_model(kinds, arguments, "", "float8e4m3fn[m,2,p,16]", s=np.float32([0.25]))
    call = grouped_call(1, 99, [8, 60])
    stored = {x: (call[x] * 4).astype(fp8) for x in ("k", "v", "pk", "pv")}
    rounded = {x: numbers.astype(np.float32) / 4 for x, numbers in stored.items()}
    got = check_attention(model, tmp_path, [])(call | {x: stored[x] for x in ("pk", "pv")})
    got |= {x: got[x].astype(np.float32) / 4 for x in ("keys", "values")}
    assert_valid_rows_match(got, run(grouped_model("", PLAIN), call | rounded), [1, 1], [8, 60])


def test_a_sliding_cache_and_padded_chunks(tmp_path):
    body = """y, keys, values = ms.GroupQueryAttention<{0}, local_window_size=5,
            sliding_window_cache=1>({1})
        z, all_keys, all_values = ms.GroupQueryAttention<{0}>({2})"""
    arguments = PLAIN + ", cos, sin" + ', ""' * 7 + ", counts"
    heads = "num_heads=4, kv_num_heads=2, do_rotary=1"
    body = body.format(heads, arguments, arguments.replace("pk, pv", "long, long"))
    inputs = """float[m,n,64] q, float[m,n,32] k, float[m,n,32] v, float[m,2,p,16] pk,
        float[m,2,p,16] pv, float[m,2,t,16] long, int32[m] last, int32[1] total, int32[m] counts"""
    model = model_of(inputs, "y keys values z all_keys all_values", body, **ROTARY)
    compiled = check_attention(model, tmp_path, [])
    # The cache of 7 rows drops 3 at a time.
    for tokens, counts, lengths, resident in [
        (12, [12, 3], [12, 3], [6, 3]),
        (1, [1, 0], [8, 13], [5, 7]),
        (4, [2, 4], [7, 21], [7, 6]),
    ]:
        call = grouped_call(tokens, 7, lengths) | {"counts": np.int32(counts)}
        call["long"] = normal(2, 2, 30, 16)
        both = compiled(call), run(model, call)
        for names, rows in [("y keys values", resident), ("z all_keys all_values", lengths)]:
            pairs = list(zip(("y", "keys", "values"), names.split(), strict=True))
            assert_valid_rows_match(*({a: x[b] for a, b in pairs} for x in both), counts, rows)


def test_norms_of_q_and_k_equal_nodes_in_front(tmp_path):
    """ONNX Runtime's CPU kernel takes only the latter."""
    arguments = PLAIN + ", cos, sin"
    gains = {"qg": normal(16), "kg": normal(16)}
    attributes = ", do_rotary=1, qk_norm_epsilon=0.5, k_norm_epsilon=0.1"
    model = grouped_model(attributes, arguments + ', ""' * 5 + ", qg, kg", **gains)
    call = grouped_call(3, 4, [7])
    normed = {}
    for x, epsilon in [("q", 0.5), ("k", 0.1)]:
        body = f"""h = Reshape(x, split) n = RMSNormalization<epsilon={epsilon}>(h, g)
            y = Reshape(n, join)"""
        arrays = {"g": gains[x + "g"], "split": ints(0, 0, -1, 16), "join": ints(0, 0, -1)}
        normed[x] = run(model_of("float[m,n,w] x", "y", body, **arrays), {"x": call[x]})["y"]
    expected = run(grouped_model(", do_rotary=1", arguments), call | normed)
    assert_matches(Compiled(model, tmp_path)(call), expected)


@pytest.mark.parametrize(
    ("attributes", "arguments", "message"),
    [
        (", qk_output=1", "", "only a 'qk_output' of 0"),
        (', k_quant_type="PER_TOKEN"', "", "'k_quant_type' must be NONE"),
        (', k_quant_type="PER_TENSOR"', ', "", "", "", "", "", one', "a quantised cache holds"),
        (", local_window_size=0", "", "'local_window_size' must be"),
        (", sliding_window_cache=1", "", "'sliding_window_cache' needs a window"),
        ("", ', "", "", "", "", "", one', "a scale needs a 'k_quant_type'"),
    ],
)
def test_errors(attributes, arguments, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        Compiled(grouped_model(attributes, PLAIN + arguments, one=normal(1)), tmp_path)
