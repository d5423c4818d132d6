# RUN: %pytest %s
import ctypes
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from samples import CAUSAL, SCALE, causal, heads

import attnc


@pytest.fixture(scope="module")
def kernel():
    return attnc.compile(CAUSAL)


@pytest.fixture(scope="module")
def scale():
    return attnc.compile(SCALE)


def check(result, q, k, v):
    np.testing.assert_allclose(result, causal(q, k, v), atol=1e-5)


def test_signature_and_stages(kernel):
    assert (kernel.name, kernel.target) == ("causal", "cpu")
    assert kernel.inputs[1] == attnc.Parameter("k", "float32", (None, None, None, 64), False)
    assert [output.name for output in kernel.outputs] == ["out0"]
    assert "attn.softmax" in kernel.ir("graph")
    assert "attn.attention" in kernel.ir("fused")
    assert "attn.partial" in kernel.ir("tiled")
    with pytest.raises(ValueError, match="unknown stage 'tiles'"):
        kernel.ir("tiles")


def test_explanation_and_picture(kernel):
    assert "q=2x3x37x64, k=2x3x900x64, v=2x3x900x64" in kernel.explain(
        heads(0)[0], v=(2, 3, 900, 64)
    )
    assert "fused attention at" in kernel.explain()
    assert kernel.ir("dot").startswith("digraph")
    with pytest.raises(ValueError, match="'2x64' is not a shape of 'q'"):
        kernel.explain((2, 64))
    with pytest.raises(TypeError, match="takes q, k, v; got 0 by position, x"):
        kernel.explain(x=1)


def test_arguments_by_position_and_name(kernel):
    q, k, v = heads(0)
    check(kernel(q, k, v), q, k, v)
    check(kernel(q, v=v, k=k, threads=2), q, k, v)
    assert kernel(q[:0], k[:0], v[:0]).shape == (0, 3, 37, 64)


def test_strided_arrays_are_not_copied(kernel):
    q, k, v = heads(1, tokens=200)
    q, k = np.asfortranarray(q), k[:, :, ::-1]
    v = np.broadcast_to(v[:1], v.shape)
    out = np.empty((2, 200, 3, 64), np.float32).swapaxes(1, 2)
    tracemalloc.start()
    assert kernel(q, k, v, out=out) is out
    assert tracemalloc.get_traced_memory()[1] < q.nbytes / 10
    tracemalloc.stop()
    check(out, q, k, v)


def test_any_dlpack_array(kernel):
    class Foreign:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    arrays = heads(2)
    check(kernel(*map(Foreign, arrays)), *arrays)


def test_dlpacks_flags_and_version(scale):
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    class Foreign:
        def __init__(self, array, copy=False, major=1):
            self.array, self.copy, self.major = array, copy, major

        def __dlpack__(self, max_version=None):
            capsule = self.array.__dlpack__(max_version=max_version, copy=self.copy)
            ctypes.c_uint32.from_address(pointer(capsule, b"dltensor_versioned")).value = self.major
            return capsule

    x, out = np.ones((2, 2, 3), np.float32)
    scale(Foreign(x, copy=True), 2, out=Foreign(out))
    assert (out == 2).all()
    with pytest.raises(ValueError, match="output 'out0' was exported as a copy"):
        scale(x, 3, out=Foreign(out, copy=True))
    with pytest.raises(ValueError, match="input 'x' has DLPack version 2"):
        scale(Foreign(x, major=2), 3)
    with pytest.raises(ValueError, match="output 'out0' has DLPack version 2"):
        scale(x, 3, out=Foreign(out, major=2))
    with pytest.raises(TypeError, match="must be a writable array"):
        scale(x, 3, out=Foreign(np.broadcast_to(out, out.shape)))


def test_bfloat16_scalars_and_several_outputs():
    kernel = attnc.compile("""
        func.func @f(%x: tensor<?xbf16>, %n: i8, %flag: i1) -> (tensor<?xbf16>, i8) {
          %negated = arith.negf %x : tensor<?xbf16>
          %y = arith.select %flag, %negated, %x : tensor<?xbf16>
          return %y, %n : tensor<?xbf16>, i8
        }""")
    x = np.arange(6).astype(ml_dtypes.bfloat16)[::2]
    y, n = kernel(x, np.int64(-7), True)
    assert (y.dtype, y.tolist(), n.dtype, n) == (x.dtype, [0, -2, -4], np.int8, -7)
    with pytest.raises(ValueError, match="input 'x' has an unsupported dtype; expected bfloat16"):
        kernel(x.view(np.uint16), 1, True)
    with pytest.raises(TypeError, match="input 'n' must be int8, not float"):
        kernel(x, 1.5, True)
    with pytest.raises(OverflowError):
        kernel(x, 300, True)


def test_wrong_calls(scale):
    x = np.ones((2, 3), np.float32)
    records = np.zeros((2, 3), "f4,i1")["f0"]
    for error, message, arguments, named in [
        (TypeError, "takes x, factor; got 1 by position", [x], {}),
        (TypeError, "got 2 by position, x", [x, 1], {"x": x}),
        (TypeError, "input 'x' must be an array .* not list", [[1.0], 1], {}),
        (TypeError, "input 'factor' must be an array .* not str", [x, "2"], {}),
        (TypeError, "input 'x' must be an array", [x.astype(">f4"), 1], {}),
        (TypeError, "input 'x' must be an array", [records, 1], {}),
        (ValueError, "input 'x' has dtype f64; expected f32", [x.astype(float), 1], {}),
        (ValueError, "input 'x' has rank 9", [np.ones([1] * 9, np.float32), 1], {}),
        (ValueError, "output 'out0' has shape", [x, 1], {"out": x.T.copy()}),
        (TypeError, "must be a writable array", [x, 1], {"out": np.broadcast_to(x, x.shape)}),
        (TypeError, "has 1 outputs, not 2", [x, 1], {"out": (x, x)}),
        (ValueError, "asks for -1 threads", [x, 1], {"threads": -1}),
    ]:
        with pytest.raises(error, match=message):
            scale(*arguments, **named)


def test_compile_errors(tmp_path):
    two = SCALE + SCALE.replace("@scale", "@other")
    latin = tmp_path / "caf\udce9 {1}.mlir"
    latin.write_bytes(b"func.func @f() { \xe9 }")
    for message, graph, options in [
        (r"<graph>:3:19: error: use of undeclared", SCALE.replace("scale %x", "scale %z"), {}),
        ("cannot read 'missing.mlir'", "missing.mlir", {}),
        (r"\{1\}.mlir:1:18: error", str(latin), {}),
        ("unknown target 'tpu'", SCALE, {"target": "tpu"}),
        ("several functions.*scale, other", two, {}),
    ]:
        with pytest.raises(attnc.CompileError, match=message):
            attnc.compile(graph, **options)
    assert attnc.compile(two.encode(), entry="other").name == "other"


def test_threads_share_a_kernel(kernel):
    problems = [heads(seed, tokens=1 + 9 * seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arrays: kernel(*arrays, threads=2), problems * 4))
    for result, arrays in zip(results, problems * 4, strict=True):
        check(result, *arrays)


def test_threads_compile_at_once():
    def run(factor):
        return attnc.compile(SCALE, cache=False)(np.ones((1, 1), np.float32), factor).item()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [0, 1, 2]


def test_the_gil_is_released(kernel):
    # With so long an interval, the other thread runs only if the call lets it.
    arrays, calling, seen = heads(3, tokens=256), threading.Event(), []
    out = np.empty_like(arrays[0])
    other = threading.Thread(target=lambda: (calling.wait(), seen.append(True)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        calling.set()
        assert any(kernel(*arrays, out=out, threads=1) is out and seen for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_import_needs_no_pytorch():
    assert python("import sys, attnc; print('torch' in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize("imports", ["triton, attnc", "attnc, triton"])
def test_beside_tritons_own_mlir(imports):
    result = python(f"""
import {imports}, numpy
from triton._C.libtriton import ir
ir.load_dialects(context := ir.context())
print(attnc.compile({SCALE!r}, cache=False)(numpy.ones((1, 1), 'f4'), 3))
print(ir.builder(context).create_module())""")
    assert result.stdout.startswith("[[3.]]\nmodule"), result.stderr
