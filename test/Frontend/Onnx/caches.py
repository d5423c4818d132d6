# Past and present share one buffer, and the past's rows are not written.
# RUN: %pytest %s

import ctypes
import mmap

import numpy as np
import pytest
from models import Compiled, ints
from runtime import ROTARY, assert_matches, branch, model_of, normal, run

from harness import abi

#: The rows of so many tokens fill whole pages.
PAST = mmap.PAGESIZE // 16
INPUTS = "float[1,n,32] x, float[1,2,p,16] pk, float[1,2,p,16] pv"
HEADS = """r = Reshape(x, split) q = Transpose<perm=[0,2,1,3]>(r) k = Neg(q) v = Abs(q)"""
ATTEND = "t = Transpose<perm=[0,1,3,2]>($1) s = MatMul(q, t) w = Softmax(s) $0 = MatMul(w, $2)"
STEP = f"$1 = Concat<axis=2>(pk, k) $2 = Concat<axis=2>(pv, v) {ATTEND}"
RESULTS = "y, keys, values"
GROUPED = f"""k = MatMul(x, w) {RESULTS} = ms.GroupQueryAttention<num_heads=2, kv_num_heads=2"""


def named(body):
    return body.replace("$0", "y").replace("$1", "keys").replace("$2", "values")


def in_one_buffer(past, capacity):
    """A cache that begins with `past`, whose rows cannot be written. The rest is poisoned."""
    _, heads, _, width = past.shape
    memory = mmap.mmap(-1, capacity * heads * width * past.itemsize)
    memory.write(b"\xff" * len(memory))
    cache = np.frombuffer(memory, past.dtype).reshape(1, capacity, heads, width).swapaxes(1, 2)
    cache[:, :, :PAST] = past[:, :, :PAST]
    address, size = ctypes.c_void_p(cache.ctypes.data), ctypes.c_size_t(cache[:, :, :PAST].nbytes)
    assert ctypes.CDLL(None).mprotect(address, size, mmap.PROT_READ) == 0
    return cache


def call_on(compiled, inputs, outputs):
    tensors = [
        abi.describe(x.ctypes.data, x.dtype, x.shape, [step // x.itemsize for step in x.strides])
        for x in (*(inputs[name] for name in compiled.inputs), *outputs.values())
    ]
    abi.function(compiled.library, compiled.entry)(None, *map(ctypes.byref, tensors)).check()


def check_in_place(model, compiled, call):
    expected = run(model, call)
    outputs = {"y": np.empty_like(expected["y"])}
    for past, present in [("pk", "keys"), ("pv", "values")]:
        cache = in_one_buffer(call[past], 2 * PAST)
        call = call | {past: cache[:, :, : call[past].shape[2]]}
        outputs[present] = cache[:, :, : expected[present].shape[2]]
    call_on(compiled, call, outputs)
    end = PAST + call["x"].shape[1]
    for results in (outputs, expected):
        results |= {name: results[name][:, :, :end] for name in ("keys", "values")}
    assert_matches(outputs, expected)


def call_with(tokens, room=PAST):
    return {"x": normal(1, tokens, 32), "pk": normal(1, 2, room, 16), "pv": normal(1, 2, room, 16)}


@pytest.mark.parametrize(
    "body",
    [
        f"{HEADS} {named(STEP)}",
        f'{HEADS} {RESULTS} = Attention<is_causal=1>(q, k, v, "", pk, pv)',
        f'{RESULTS} = ms.MultiHeadAttention<num_heads=2>(x, x, x, "", "", "", pk, pv)',
    ],
    ids=["plain", "Attention", "MultiHeadAttention"],
)
def test_a_cache_that_is_joined(body, tmp_path):
    model = model_of(INPUTS, "y keys values", body, split=ints(0, 0, 2, 16))
    compiled = Compiled(model, tmp_path, "--require-fusion")
    for tokens in (1, 5):
        check_in_place(model, compiled, call_with(tokens))


def test_a_merged_decoder(tmp_path):
    first = f"$1 = Identity(k) $2 = Identity(v) {ATTEND}"
    body = f"{HEADS} {branch('uses', RESULTS, STEP, first)}"
    model = model_of(f"{INPUTS}, bool[1] uses", "y keys values", body, split=ints(0, 0, 2, 16))
    compiled = Compiled(model, tmp_path, "--require-fusion")
    check_in_place(model, compiled, call_with(2) | {"uses": np.array([True])})
    call = call_with(3, 1) | {"uses": np.array([False])}
    assert_matches(compiled(call), run(model, call))


@pytest.mark.parametrize("bits", [32, 4])
def test_group_query_attention(bits, tmp_path):
    """With room in the past itself, or with a present that is longer."""
    inputs = f"{INPUTS}, int32[1] last, int32[1] total"
    body = f"{GROUPED}, do_rotary=1>(x, k, x, pk, pv, last, total, cos, sin)"
    if bits == 4:
        inputs = inputs.replace("float[1,2,p,16]", "uint8[1,2,p,8]")
        kinds = 'k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR", kv_cache_bit_width=4'
        body = f"""{GROUPED}, {kinds}>(x, k, x, pk, pv, last, total{', ""' * 5}, s, s)"""
    tables = {name: np.resize(table, (2 * PAST, 8)) for name, table in ROTARY.items()}
    weights = np.float32(np.eye(32)[::-1])
    model = model_of(inputs, "y keys values", body, w=weights, s=np.float32([0.25]), **tables)
    compiled = Compiled(model, tmp_path, "--require-fusion")
    for tokens, room in [(1, 2 * PAST), (3, PAST)]:
        call = call_with(tokens, room)
        if bits == 4:
            call |= {x: call[x].view(np.uint8)[..., ::8].copy() for x in ("pk", "pv")}
        total = np.int32([PAST + tokens])
        check_in_place(model, compiled, call | {"last": total - 1, "total": total})


def test_tensor_scatter(tmp_path):
    body = f"""{HEADS} keys = TensorScatter(pk, k, at) values = TensorScatter(pv, v, at)
        y = Attention(q, keys, values, "", "", "", end)"""
    inputs = f"{INPUTS}, int64[1] at, int64[1] end"
    model = model_of(inputs, "y keys values", body, 24, split=ints(0, 0, 2, 16))
    call = call_with(2, 2 * PAST) | {"at": ints(PAST), "end": ints(PAST + 2)}
    check_in_place(model, Compiled(model, tmp_path, "--require-fusion"), call)


def test_what_may_not_be_shared(tmp_path):
    """The model overwrites the end of `pv`, and reads it too. `pk` only grows."""
    body = """keys = Concat<axis=0>(pk, x) head = Slice(pv, zero, two)
        values = Concat<axis=0>(head, x) y = Add(pk, pv)"""
    inputs = "float[n] x, float[p] pk, float[p] pv"
    model = model_of(inputs, "y keys values", body, zero=ints(0), two=ints(2))
    compiled = Compiled(model, tmp_path)
    keys, values = normal(2, 12)
    call = {"x": normal(3), "pk": keys[:4], "pv": values[:4]}
    expected = run(model, call)
    outputs = {"y": normal(4), "keys": keys[:7], "values": normal(5)}
    call_on(compiled, call, outputs)
    assert_matches(outputs, expected)
    for wrong, message in [
        ({"values": values[:5]}, "'pv' cannot be updated in place"),
        ({"keys": keys[1:8]}, "'keys' .* overlaps input 'pk'"),
        ({"keys": np.lib.stride_tricks.as_strided(keys, (7,), (8,))}, "overlaps input 'p[kv]'"),
    ]:
        with pytest.raises(abi.KernelError, match=message):
            call_on(compiled, call, outputs | wrong)
