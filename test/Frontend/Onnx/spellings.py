# The ways in which exporters spell attention. Each must fuse, and must match the onnx package's
# reference on two shapes from one compile.
# RUN: %pytest %s

import re

import numpy as np
import pytest
from models import Compiled, assert_matches_reference, ints, parse, save, tool

HEADS = "float[b,4,n,8] q, float[b,4,m,8] k, float[b,4,m,8] v"
DOTS = "kt = Transpose<perm=[0,1,3,2]>(k) dots = MatMul(q, kt)"
FINISH = "p = Softmax(s) y = MatMul(p, v)"
SIZES = "nb = Shape<end=1>(q) nq = Shape<start=2,end=3>(q) nk = Shape<start=2,end=3>(k)"
POSITIONS = f"""{SIZES}
    queries = Squeeze(nq) keys = Squeeze(nk) rows = Range(i0, queries, i1) j = Range(i0, keys, i1)
    i = Unsqueeze(rows, v1)"""


CONSTANTS = {
    **{f"i{n}": np.int64(n) for n in range(9)},
    **{f"v{n}": ints(n) for n in (0, 1, 2, 3, 4, 8, 32)},
    "last": ints(-1),
    "zero": np.float32(0),
    "one": np.float32(1),
    "two": np.float32(2),
    "ninf": np.float32(-np.inf),
    "lowest": np.finfo(np.float32).min,
}
RANDOM = np.random.default_rng(0)


def weights(*shape):
    return RANDOM.standard_normal(shape, np.float32) / 4


def spelling(inputs, body, opset=18, **arrays):
    return parse(f"g ({inputs}) => (float[] y) {{ {body} }}", opset, **CONSTANTS, **arrays)


SPELLINGS = {
    "root of a computed scale, Trilu, guard against NaN": spelling(
        HEADS,
        f"""{SIZES} d = Shape<start=3>(q) df = Cast<to=1>(d) r = Sqrt(df) c = Div(one, r)
        root = Sqrt(c) kt = Transpose<perm=[0,1,3,2]>(k) qs = Mul(q, root) ks = Mul(kt, root)
        shape = Concat<axis=0>(nq, nk) ones = Expand(one, shape) lower = Trilu<upper=0>(ones)
        hidden = Equal(lower, zero) bias = Where(hidden, ninf, zero)
        dots = MatMul(qs, ks) s = Add(dots, bias)
        p = Softmax(s) nan = IsNaN(p) safe = Where(nan, zero, p) y = MatMul(safe, v)""",
    ),
    "softcap, then Ranges offset by the past": spelling(
        HEADS,
        f"""{DOTS} {POSITIONS} past = Sub(keys, queries) at = Add(i, past) future = Greater(j, at)
        scaled = Div(dots, two) t = Tanh(scaled) capped = Mul(t, two)
        s = Where(future, lowest, capped) {FINISH}""",
    ),
    "padding through a flat Gather": spelling(
        f"{HEADS}, int64[b,m] mask",
        f"""{DOTS} {POSITIONS} batch = Squeeze(nb) r = Range(i0, batch, i1) e = Unsqueeze(r, axes)
        first = Mul(e, keys) at = Add(first, j) bits = Cast<to=9>(mask) flat = Reshape(bits, last)
        keep = Gather(flat, at) bias = Where(keep, zero, lowest) s = Add(dots, bias) {FINISH}""",
        axes=ints(1, 2, 3),
    ),
    "padding through GatherND": spelling(
        f"{HEADS}, int64[b,m] mask",
        f"""{DOTS} {POSITIONS} batch = Squeeze(nb) r = Range(i0, batch, i1) e = Unsqueeze(r, axes)
        both = Max(e, j) shape = Shape(both) be = Expand(e, shape) je = Expand(j, shape)
        bu = Unsqueeze(be, last) ju = Unsqueeze(je, last) at = Concat<axis=-1>(bu, ju)
        bits = Cast<to=9>(mask) real = GatherND(bits, at) near = LessOrEqual(j, i)
        keep = And(real, near) s = Where(keep, dots, lowest) {FINISH}""",
        axes=ints(1, 2, 3),
    ),
    "opset 11, with arithmetic on the mask": spelling(
        f"{HEADS}, int64[b,m] mask",
        f"""{DOTS} wide = Unsqueeze<axes=[1,2]>(mask) f = Cast<to=1>(wide) pad = Sub(one, f)
        bias = Mul(pad, lowest) scaled = Div(dots, two) s = Add(scaled, bias)
        p = Softmax<axis=3>(s) y = MatMul(p, v)""",
        opset=11,
    ),
    "a slice of a stored byte mask": spelling(
        HEADS,
        f"""{DOTS} {SIZES} rows = Slice(table, v0, nq, v0) part = Slice(rows, v0, nk, v1)
        keep = Cast<to=9>(part) s = Where(keep, dots, lowest) {FINISH}""",
        table=np.tri(80, dtype=np.uint8),
    ),
    "repeated KV heads": spelling(
        "float[b,4,n,8] q, float[b,2,m,8] k, float[b,2,m,8] v",
        f"""{SIZES} five = Concat<axis=0>(nb, v2, v2, nk, v8) four = Concat<axis=0>(nb, v4, nk, v8)
        ku = Unsqueeze(k, v2) ke = Expand(ku, five) kr = Reshape(ke, four)
        vu = Unsqueeze(v, v2) ve = Tile(vu, twice) vr = Reshape(ve, four)
        kt = Transpose<perm=[0,1,3,2]>(kr) s = MatMul(q, kt) p = Softmax(s) y = MatMul(p, vr)""",
        twice=ints(1, 1, 2, 1, 1),
    ),
    "packed projection, batch and heads in one axis": spelling(
        "float[b,n,32] x, float[b,1,1,n] bias",
        """nb = Shape<end=1>(x) nt = Shape<start=1,end=2>(x) packed = MatMul(x, w)
        split = Concat<axis=0>(nb, nt, v3, v4, v8) five = Reshape(packed, split)
        t = Transpose<perm=[2,0,3,1,4]>(five) folded = Concat<axis=0>(v3, last, nt, v8)
        all = Reshape(t, folded) q = Gather(all, i0) k = Gather(all, i1) v = Gather(all, i2)
        kt = Transpose<perm=[0,2,1]>(k) dots = MatMul(q, kt)
        open = Concat<axis=0>(nb, v4, nt, nt) apart = Reshape(dots, open) biased = Add(apart, bias)
        shut = Shape(dots) s = Reshape(biased, shut) p = Softmax(s) y = MatMul(p, v)""",
        w=weights(32, 96),
    ),
    "Gemm, Split and Einsum": spelling(
        "float[n,32] x",
        """packed = Gemm<transB=1>(x, w, c) heads = Reshape(packed, shape)
        q, k, v = Split<axis=2, num_outputs=3>(heads)
        s = Einsum<equation="ihd,jhd->hij">(q, k) p = Softmax(s)
        y = Einsum<equation="hij,jhd->ihd">(p, v)""",
        w=weights(96, 32),
        c=weights(96),
        shape=ints(0, 4, -1),
    ),
    "softmax as max, exp, sum and divide": spelling(
        HEADS,
        f"""{DOTS} top = ReduceMax(dots, last) low = Sub(dots, top) e = Exp(low)
        total = ReduceSum(e, last) p = Div(e, total) y = MatMul(p, v)""",
    ),
    "a bias by bucketed distance": spelling(
        HEADS,
        f"""{DOTS} {POSITIONS} gap = Sub(j, i) far = Abs(gap) near = Less(far, i2)
        f = Cast<to=1>(far) ln = Log(f) whole = Cast<to=7>(ln) above = Add(whole, i2)
        coarse = Min(above, i5) bucket = Where(near, far, coarse) rows2 = Gather(table, bucket)
        bias = Transpose<perm=[2,0,1]>(rows2) s = Add(dots, bias) {FINISH}""",
        table=weights(6, 4),
    ),
    "slopes times CumSum": spelling(
        f"{HEADS}, int64[b,m] mask",
        f"""{DOTS} counts = CumSum(mask, i1) f = Cast<to=1>(counts) wide = Unsqueeze(f, axes)
        bias = Mul(wide, slopes) s = Add(dots, bias) {FINISH}""",
        axes=ints(1, 2),
        slopes=weights(4, 1, 1),
    ),
    "Attention with a past and a short mask": spelling(
        "float[b,n,32] q, float[b,n,16] k, float[b,2,m,8] past, bool[n,m] mask",
        """y = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, k, mask, past, past)""",
        opset=24,
    ),
}

GAMMAS = np.float32([0.5, 0.9, 0.99, 1]).reshape(4, 1, 1)
GAP = f"{DOTS} {POSITIONS} gap = Sub(i, j) f = Cast<to=1>(gap)"
RETENTIONS = {
    "Where and Pow, then InstanceNormalization": spelling(
        HEADS.replace("m,", "n,"),
        f"""{GAP} past = GreaterOrEqual(f, zero) power = Pow(gamma, f)
        decay = Where(past, power, zero) s = Mul(dots, decay) o = MatMul(s, v)
        t = Transpose<perm=[0,2,1,3]>(o) groups = Reshape(t, shape)
        y = InstanceNormalization(groups, ones, zeros)""",
        gamma=GAMMAS,
        shape=ints(-1, 4, 8),
        ones=np.ones(4, np.float32),
        zeros=np.zeros(4, np.float32),
    ),
    "Trilu and Exp": spelling(
        HEADS.replace("m,", "n,"),
        f"""{GAP} rate = Log(gamma) x = Mul(f, rate) e = Exp(x) decay = Trilu<upper=0>(e)
        s = Mul(dots, decay) y = MatMul(s, v)""",
        gamma=GAMMAS,
    ),
}
SHAPES = [{"b": 2, "n": 5, "m": 9}, {"b": 1, "n": 67, "m": 70}]


@pytest.mark.parametrize("name", SPELLINGS | RETENTIONS)
def test_fuses_and_matches(name, tmp_path):
    model = (SPELLINGS | RETENTIONS)[name]
    assert_matches_reference(model, Compiled(model, tmp_path, "--require-fusion"), SHAPES)


@pytest.mark.parametrize("name", SPELLINGS | RETENTIONS)
def test_stores_nothing_quadratic(name, tmp_path):
    path = save((SPELLINGS | RETENTIONS)[name], tmp_path)
    fused = tool("attn-compile", path, "--emit=fused", "-o", "-")
    assert ("attn.linear_attention" if name in RETENTIONS else "attn.attention") in fused
    assert not re.search(r"tensor\.empty.*x\?x\?x[fi]\d+>", fused)


def test_softmax_over_queries_stays_correct(tmp_path):
    model = spelling(HEADS, f"{DOTS} p = Softmax<axis=2>(dots) y = MatMul(p, v)")
    assert_matches_reference(model, Compiled(model, tmp_path), SHAPES)
