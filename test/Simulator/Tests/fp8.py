"""fp8: conversions against ml_dtypes, and wgmma's layouts against Triton's idea of them."""

# RUN: %pytest %s

import ctypes
import re

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from simulated import DriverError, kernel
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


@pytest.mark.parametrize("name", TYPES)
def test_widening(device, name):
    numbers = np.arange(256, dtype=np.uint8).view(TYPES[name])
    body = (
        f"ld.global.b16 %h0, [%mine]; cvt.rn.f16x2.{name}x2 %r0, %h0; st.global.b32 [%mine], %r0;"
    )
    result = device.run(body, numbers.view(np.uint16).astype(np.uint32), 128)
    np.testing.assert_array_equal(result.view(np.float16), numbers.astype(np.float16))


@pytest.mark.parametrize("name", TYPES)
def test_rounding_saturates(device, name):
    numbers = np.arange(256, dtype=np.uint8).view(TYPES[name]).astype(np.float32)
    ties = (numbers + np.roll(numbers, 1)) / 2
    values = np.concatenate([numbers, ties, ties * 1.001, numbers * 4], dtype=np.float32)
    body = f"""ld.global.b32 %r1, [%mine]; cvt.rn.satfinite.{name}x2.f32 %h0, 0f00000000, %r1;
        cvt.u32.u16 %r0, %h0; st.global.b32 [%mine], %r0;"""
    result = device.run(body, values, 1024).view(np.uint32)
    largest = float(ml_dtypes.finfo(TYPES[name]).max)
    expected = values.clip(-largest, largest).astype(TYPES[name]).astype(np.float32)
    assert (result < 256).all()
    np.testing.assert_array_equal(
        result.astype(np.uint8).view(TYPES[name]).astype(np.float32), expected
    )


def test_conversions_need_sm_89(device):
    with pytest.raises(DriverError, match="sm_89 or later"):
        device.load(kernel("cvt.rn.f16x2.e4m3x2 %r0, %h0;", "sm_80"))


@triton.jit
def chain(A, B, C, First, Second):
    """The second product takes its left side from registers."""
    rows = tl.arange(0, 64)[:, None]
    wide, square = rows * 128 + tl.arange(0, 128), rows * 64 + tl.arange(0, 64)
    first = tl.dot(tl.load(A + wide), tl.load(B + wide).T)
    tl.store(First + square, first)
    tl.store(Second + square, tl.dot(first.to(tl.float8e4nv), tl.load(C + square).T))


def run_chain(device, a, b, c):
    types = ["*fp8e4nv", "*fp8e5", "*fp8e5", "*fp32", "*fp32"]
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(5)}
    source = ASTSource(chain, dict(zip(chain.arg_names, types, strict=True)), {}, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 4})
    ptx = compiled.asm["ptx"]
    assert re.search(r"wgmma.mma_async\S*k32.f32.e4m3.e5m2 {[^}]*}, {", ptx)
    result = np.zeros((64, 64), np.float32)
    inputs = [a.astype(TYPES["e4m3"]), b.astype(TYPES["e5m2"]), c.astype(TYPES["e5m2"])]
    addresses = [device.upload(x) for x in [*inputs, result, result]]
    scratch = [ctypes.c_uint64(), ctypes.c_uint64()]
    function = device.load(ptx, "chain")
    device.launch(function, addresses + scratch, (1, 1, 1), 128, compiled.metadata.shared)
    return [device.download(address, result) for address in addresses[3:]]


def test_products(device):
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-2, 3, (64, n)).astype(np.float32) for n in (128, 128, 64))
    first, second = run_chain(device, a, b, c)
    assert (first == a @ b.T).all()
    assert (second == first.astype(TYPES["e4m3"]).astype(np.float32) @ c.T).all()


def test_sums_keep_14_bits(device):
    a, b = np.zeros((2, 64, 128), np.float32)
    a[:2, 0], b[0, :2] = 128, (128, 1)
    a[:2, 1] = 2, 1
    first, _ = run_chain(device, a, b, b[:, :64])
    assert first[:2, 0].tolist() == [2**14 + 2, 2**14]
