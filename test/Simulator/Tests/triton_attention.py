"""The simulator and attnc's emitter could share one misreading of the ISA. Triton does not."""

# RUN: %pytest %s

import ctypes
import re

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from simulated import DriverError
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TILE = 64
TOKENS = 200
DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}


@triton.jit
def load_tile(tensor, first, n, WIDTH: tl.constexpr, TILE: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        tile = tensor.load([first, 0])
    else:
        rows = first + tl.arange(0, TILE)[:, None]
        tile = tl.load(tensor + rows * WIDTH + tl.arange(0, WIDTH), mask=rows < n, other=0.0)
    return tile


@triton.jit
def attention(Q, K, V, Out, n, scale, WIDTH: tl.constexpr, TILE: tl.constexpr, TMA: tl.constexpr):
    first = tl.program_id(0) * TILE
    rows = first + tl.arange(0, TILE)[:, None]
    q = load_tile(Q, first, n, WIDTH, TILE, TMA)
    top = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    sums = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(0, first + TILE, TILE):
        k = load_tile(K, start, n, WIDTH, TILE, TMA)
        v = load_tile(V, start, n, WIDTH, TILE, TMA)
        scores = tl.where(start + tl.arange(0, TILE) <= rows, tl.dot(q, k.T) * scale, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None])
        top = new_top
    out = (sums / total[:, None]).to(q.dtype)
    if TMA:
        Out.store([first, 0], out)
    else:
        tl.store(Out + rows * WIDTH + tl.arange(0, WIDTH), out, mask=rows < n)


def compile_attention(chip, dtype, width, tma):
    tensor = f"tensordesc<{dtype}[{TILE},{width}]>" if tma else f"*{dtype}"
    constants = {"WIDTH": width, "TILE": TILE, "TMA": tma}
    signature = dict.fromkeys(["Q", "K", "V", "Out"], tensor) | {"n": "i32", "scale": "fp32"}
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {} if tma else {(i,): [["tt.divisibility", 16]] for i in range(4)}
    return triton.compile(
        ASTSource(attention, signature, constants, aligned),
        target=GPUTarget("cuda", chip, 32),
        options={"num_warps": 4, "num_stages": 2},
    )


def ptx_of(compiled):
    """Triton 3.6 leaves out the proxy fence that the ISA asks for between cp.async and wgmma."""
    ptx = compiled.asm["ptx"]
    if "wgmma" not in ptx:
        return ptx
    return re.sub(r"cp\.async\.wait_group.*", r"\g<0>\nfence.proxy.async;", ptx)


def describe(device, address, width, layout):
    """Triton passes a tensor map, then the tensor's sizes and strides."""
    box = layout["block_size"][::-1]
    encoded = device.tensor_map(address, [width, TOKENS], [2 * width], box, layout["swizzle"])
    sizes = map(ctypes.c_int32, [TOKENS, width])
    return [encoded, *sizes, *map(ctypes.c_int64, [width, 1])]


def largest_error(device, compiled, ptx, dtype, width):
    random = np.random.default_rng(0)
    tensors = random.standard_normal((4, TOKENS, width)).astype(DTYPES[dtype])
    addresses = [device.upload(tensor) for tensor in tensors]
    arguments = list(addresses)
    if layouts := compiled.metadata.tensordesc_meta:
        pairs = zip(addresses, layouts, strict=True)
        arguments = [part for at, layout in pairs for part in describe(device, at, width, layout)]
    scale = width**-0.5
    arguments += [ctypes.c_int32(TOKENS), ctypes.c_float(scale * np.log2(np.e))]
    arguments += [ctypes.c_uint64(), ctypes.c_uint64()]  # Triton's scratch buffers, unused.

    function = device.load(ptx, "attention")
    shared = compiled.metadata.shared
    device.allow_shared(function, shared)
    device.launch(function, arguments, (triton.cdiv(TOKENS, TILE), 1, 1), 128, shared)

    q, k, v, _ = tensors.astype(np.float64)
    weights = np.tril(np.exp(q @ k.T * scale))
    expected = weights / weights.sum(1, keepdims=True) @ v
    return np.abs(device.download(addresses[3], tensors[3]).astype(np.float64) - expected).max()


# Widths 16, 32 and 64 make Triton choose swizzles of 32, 64 and 128 bytes.
@pytest.mark.parametrize(
    ("chip", "dtype", "width", "tma", "instruction"),
    [
        (80, "fp16", 64, False, "mma.sync.aligned.m16n8k16.row.col.f32.f16"),
        (80, "bf16", 32, False, "mma.sync.aligned.m16n8k16.row.col.f32.bf16"),
        (80, "fp32", 32, False, "mma.sync.aligned.m16n8k8.row.col.f32.tf32"),
        (90, "fp16", 64, False, "wgmma.mma_async"),
        (90, "fp16", 16, True, "cp.async.bulk.tensor"),
        (90, "fp16", 32, True, "cp.async.bulk.tensor"),
        (90, "bf16", 128, True, "cp.async.bulk.tensor"),
    ],
)
def test_matches_float64(device, chip, dtype, width, tma, instruction):
    compiled = compile_attention(chip, dtype, width, tma)
    ptx = ptx_of(compiled)
    assert instruction in ptx
    assert ("wgmma" in ptx) == (chip == 90)
    assert largest_error(device, compiled, ptx, dtype, width) < (0.02 if dtype == "bf16" else 0.004)


@pytest.mark.parametrize(
    ("chip", "tma", "instruction", "message"),
    [
        (80, False, "bar.sync", "race|unwritten"),
        (80, False, "cp.async.wait_group", "race.*cp.async"),
        (90, False, "fence.proxy.async", "missing fence.proxy.async"),
        (90, False, "wgmma.fence", "missing wgmma.fence"),
        (90, False, "wgmma.wait_group", "missing wgmma.wait_group"),
        (90, True, "mbarrier.arrive", "deadlock"),
    ],
)
def test_fails_without(device, chip, tma, instruction, message):
    width = 32 if tma else 64
    compiled = compile_attention(chip, "fp16", width, tma)
    ptx = "\n".join(line for line in ptx_of(compiled).split("\n") if instruction not in line)
    with pytest.raises(DriverError, match=message):
        largest_error(device, compiled, ptx, "fp16", width)
