# Constant quantised weights are laid out anew, stored once, and multiplied as integers where the
# file asks for that.
# REQUIRES: x86_64
# RUN: %pytest %s

from pathlib import Path

import numpy as np
import pytest
from models import Compiled, assert_close, save, tool
from runtime import RANDOM, assert_matches, model_of, normal, run

FLAGS = Path("/proc/cpuinfo").read_text().split()
CPUS = [
    pytest.param(cpu, marks=pytest.mark.skipif(flag not in FLAGS, reason=f"needs {flag}"))
    for cpu, flag in [
        ("haswell", "avx2"),
        ("x86-64-v4", "avx512vl"),
        ("cascadelake", "avx512_vnni"),
    ]
]


def pack(numbers, bits):
    fields = np.unpackbits(numbers[..., None].astype(np.uint8), -1, bits, "little")
    return np.packbits(fields.reshape(*numbers.shape[:-1], -1), -1, "little")


def n_bits(name, columns, depth, bits, block, has_zeros, level=0):
    """A node, its arrays, and the weights that they stand for."""
    grid = (columns, -(-depth // block))
    codes = RANDOM.integers(0, 1 << bits, (*grid, block))
    codes[0] = (1 << bits) - 1
    zeros = RANDOM.integers(0, 1 << bits, grid) if has_zeros else np.full(grid, 1 << bits - 1)
    scales = RANDOM.uniform(0.01, 0.1, grid).astype(np.float32)
    arrays = {f"w{name}": pack(codes, bits), f"s{name}": scales}
    arrays |= {f"z{name}": pack(zeros, bits)} if has_zeros else {}
    how = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}"
    weights = (codes - zeros[..., None]) * scales[..., None].astype(float)
    node = f"{name} = ms.MatMulNBits<{how}>(x, {', '.join(arrays)}) "
    return node, arrays, weights.reshape(columns, -1)[:, :depth]


def round_blocks(x, block):
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
    greatest = np.maximum(abs(blocks).max(-1, keepdims=True), np.float32(1e-30))
    rounded = np.rint(blocks * (127 / greatest)) * (greatest / 127).astype(float)
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("cpu", CPUS)
def test_the_input_is_rounded_where_the_level_permits(cpu, tmp_path):
    kinds = {"a": (4, 32, False), "b": (8, 64, True), "c": (2, 16, True)}
    parts = {name: n_bits(name, 41, 200, *kind, level=4) for name, kind in kinds.items()}
    arrays = {name: array for _, some, _ in parts.values() for name, array in some.items()}
    body = "".join(node for node, _, _ in parts.values())
    model = model_of("float[n,200] x", " ".join(kinds), body, **arrays)
    compiled = Compiled(model, tmp_path, f"--mcpu={cpu}")
    x = normal(62, 200)
    x[1], x[2, :64], x[3, 70] = -1, 0, 1e4  # The greatest sums, an empty block and an outlier.
    for rows in (1, 62):
        for name, got in compiled({"x": x[:rows]}).items():
            expected = round_blocks(x[:rows], kinds[name][1]) @ parts[name][2].T
            for pair in zip(got, expected, strict=True):
                assert_close(*pair, 1e-5)
    x[5, 199] = np.nan
    for got in compiled({"x": x}).values():
        assert np.isnan(got[5]).all() and np.isnan(got).sum() == 41


@pytest.mark.parametrize("cpu", CPUS)
def test_products_of_bytes_are_exact_and_their_weights_stay_bytes(cpu, tmp_path):
    w, wz = RANDOM.integers(-128, 128, (1100, 41), np.int8), RANDOM.integers(-128, 128, 41, np.int8)
    w[:, 0], wz[0] = 127, -128
    body = "sums = MatMulInteger(a, w, az, wz) y = Cast<to=1>(sums)"
    model = model_of("uint8[n,1100] a, uint8 az", "y", body, w=w, wz=wz)
    compiled = Compiled(model, tmp_path, f"--mcpu={cpu}", f"--weights={tmp_path}/w")
    assert (tmp_path / "w").stat().st_size < 1.4 * w.size
    a = RANDOM.integers(0, 256, (8, 1100), np.uint8)
    a[0], a[1] = 255, 0
    for zero in (0, 77, 255):
        expected = (a.astype(int) - zero) @ (w.astype(int) - wz)
        got = compiled({"a": a, "az": np.array(zero, np.uint8)})["y"]
        np.testing.assert_array_equal(got, expected.astype(np.float32))


@pytest.mark.parametrize(("depth", "is_packed"), [(128, True), (112, False)])
def test_a_tied_embedding_is_stored_once(depth, is_packed, tmp_path):
    """Slabs lack the codes past the depth, so a table whose rows are longer stays as it is."""
    node, arrays, _ = n_bits("y", 2100, depth, 4, 32, True)
    body = f"""table = Reshape(wy, rows)
        wide = ms.GatherBlockQuantized<block_size=32>(table, ids, sy, zy)
        x = Slice(wide, first, end, axis) {node}"""
    numbers = {"rows": [2100, 64], "first": [0], "end": [depth], "axis": [1]}
    model = model_of(
        "int64[n] ids", "wide y", body, **arrays, **{k: np.int64(v) for k, v in numbers.items()}
    )
    inputs = {"ids": np.array([0, 2099, 17, 1024])}
    got = Compiled(model, tmp_path, f"--weights={tmp_path}/w")(inputs)
    assert_matches(got, run(model, inputs))
    assert (tmp_path / "w").stat().st_size < 1.1 * sum(x.nbytes for x in arrays.values())
    tiled = tool("attn-compile", save(model, tmp_path), "--emit=tiled", "-o", "-")
    assert ("codes = {" in tiled) == is_packed
