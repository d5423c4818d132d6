"""Runs upstream-ops.mlir, compiled to $LIBRARY, on $DEVICE."""

# Without env, lit's own cat overwrites PYTHONPATH for the lines after it.
# RUN: env cat %S/Inputs/upstream-ops.mlir %S/Inputs/cpu-only-ops.mlir | attn-compile - -o %t.cpu.so
# RUN: env DEVICE=Host LIBRARY=%t.cpu.so %pytest %s

# RUN: attn-compile %S/Inputs/upstream-ops.mlir --target=sm_80 -o %t.gpu.so
# RUN: %simulate DEVICE=Cuda LIBRARY=%t.gpu.so %pytest %s -k "not cpu_only"

import os

import numpy as np
import pytest

from harness import devices
from harness.abi import KernelError
from harness.calls import Call

DEVICE = getattr(devices, os.environ["DEVICE"])()
RANDOM = np.random.default_rng(0)
ROW = np.arange(1, 8, dtype=np.float32)
MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


def run(entry, *inputs, results=1):
    arrays = [np.asarray(value) for value in inputs]
    with DEVICE.scope():
        outputs = Call(DEVICE, os.environ["LIBRARY"], entry, arrays, results, spread=True).run()
    return outputs if results > 1 else outputs[0]


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("m, k, n", [(1, 1, 1), (0, 3, 2), (2, 0, 3), (3, 2, 0), (9, 600, 31)])
def test_matmul(m, k, n):
    a, b, c = (RANDOM.normal(size=shape) for shape in [(m, k), (n, k), (m, n)])
    np.testing.assert_allclose(run("matmul", a[::-1], b.T, c), a[::-1] @ b.T + c, atol=1e-12)


def test_reduction_to_a_scalar():
    assert run("total", MATRIX, results=2) == [66, 132]


def test_softmax():
    x = RANDOM.normal(size=(3, 5)).astype(np.float32)
    expected = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(run("softmax", x), expected, rtol=1e-5)


def test_arguments_and_constants_as_results():
    expected = [MATRIX.T, MATRIX.T, False, 1 << 40, np.int16([1, -2, 3])]
    expected += [[True, False, True], [False, True]]
    actual = run("unchanged", MATRIX.T, False, 1 << 40, results=7)
    for pair in zip(actual, expected, strict=True):
        same(*pair)


def test_sizes_from_scalars():
    same(run("coordinates", 300, 131), np.tri(300, 131, -1, dtype=bool))


def test_views():
    same(run("slice", ROW, 2, 3), ROW[2::2])
    same(run("slice", ROW, 7, 0), ROW[:0])
    same(run("overwrite", ROW, -ROW[:2], 5), np.float32([1, 2, 3, 4, 5, -1, -2]))
    same(run("concat", MATRIX, MATRIX[:1]), np.concatenate([MATRIX, MATRIX[:1]]))
    same(run("pad", ROW, 2, np.float32(9)), np.pad(ROW, (2, 1), constant_values=9))
    same(run("reshape", MATRIX.T, 4), MATRIX.T.reshape(4, 3))
    same(run("reshape", MATRIX, 4), MATRIX.reshape(4, 3))
    same(run("cast", ROW[:4]), ROW[:4])


def test_gather():
    same(run("gather", ROW, np.int32([3, 0, 6])), np.float32([4, 1, 7]))


def test_cpu_only_math():
    x = np.float32([0, 1.5, np.inf])
    expected = [False, False, True], [False, True, False], np.floor(x)
    for pair in zip(run("classify", x, results=3), expected, strict=True):
        same(*pair)


def test_what_exporters_add():
    same(run("exported", ROW[:2]), np.float32([2, 4]))


def test_loop():
    same(run("double_repeatedly", ROW, 3), ROW * 8)


@pytest.mark.parametrize(
    "entry, inputs, message",
    [
        ("coordinates", [-1, 2], "tensor.generate: -1 is not a size"),
        ("slice", [ROW, 3, 3], "tensor.extract_slice: .* is 7"),
        ("slice", [ROW, -1, 1], "tensor.extract_slice: .* is 7"),
        ("slice", [ROW, 0, 1 - (1 << 63)], "tensor.extract_slice: .* is 7"),
        ("overwrite", [ROW, ROW[:2], 6], "tensor.insert_slice: .* is 7, but .* 2 from 6"),
        ("pad", [ROW, -1, ROW[0]], "tensor.pad: -1 is not a size"),
        ("pad", [ROW, 1 << 29, ROW[0]], "tensor.pad: 536870920 is not a size"),
        ("reshape", [MATRIX, -4], "tensor.expand_shape: -4 is not a size"),
        ("concat", [MATRIX, MATRIX.T], "tensor.concat: .* is 4, but .* is 3"),
        ("reshape", [MATRIX, 5], "tensor.expand_shape: .* is 12, but .* 15"),
        ("cast", [ROW], "tensor.cast: .* 4, but is 7"),
        ("gather", [ROW[:0], np.int32([0])], "no element to read"),
        ("gather", [ROW, np.int32([3, 7])], "index 7 from 'indices' is outside"),
    ],
)
def test_sizes_that_do_not_fit(entry, inputs, message):
    with pytest.raises(KernelError, match=message):
        run(entry, *inputs)
