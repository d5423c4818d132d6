"""The wheel works in a new environment, with no program on the PATH and no LLVM to load."""

# REQUIRES: dev-build, torch
# RUN: rm -rf %t && %root/tools/dev wheel %t
# RUN: env WHEEL_DIR=%t %pytest %s

import json
import mmap
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

ROOT = Path(__file__).resolve().parents[2]
CAUSAL = ROOT / "examples/causal.mlir"
OUR_PACKAGES = Path(np.__file__).parent.parent
[WHEEL] = Path(os.environ["WHEEL_DIR"]).iterdir()
BUNDLED = re.compile("lib(attn|LLVM|MLIR|lld|protobuf|onnx_proto|fmt|gomp)")

CHECK_CAUSAL = f"""
import attnc, numpy as np
q, k, v = np.random.default_rng(0).standard_normal((3, 1, 4, 300, 64), np.float32)
weights = np.tril(np.exp(q.astype(float) @ k.swapaxes(-1, -2) / 8))
result = attnc.compile({str(CAUSAL)!r})(q, k, v, threads=3)
np.testing.assert_allclose(result, weights @ v / weights.sum(-1, keepdims=True), atol=1e-5)
"""


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new") / "an environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--no-index", "--no-deps", "--no-compile", WHEEL], check=True)
    for name in ("numpy", "numpy.libs", "ml_dtypes"):
        (site_packages(folder) / name).symlink_to(OUR_PACKAGES / name)
    return folder


def site_packages(venv):
    return next(venv.glob("lib/python*/site-packages"))


@pytest.fixture
def run(venv, tmp_path, monkeypatch):
    """Runs a program of the environment, and asks the loader where its libraries came from."""
    monkeypatch.chdir(tmp_path)

    def run(program, *arguments, stdin="", status=0, beside=(), **variables):
        variables.update(PATH="", ATTNC_CACHE_DIR=venv / "cache", OMP_WAIT_POLICY="passive")
        variables.update(LD_DEBUG="files", LD_DEBUG_OUTPUT="trace")
        command = [venv / "bin" / program, *arguments]
        done = subprocess.run(command, input=stdin, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        traces = "".join(path.read_text() for path in tmp_path.glob("trace.*"))
        loaded = map(Path, re.findall("calling init: (.*)", traces))
        folders = [path.parent for path in loaded if BUNDLED.match(path.name)]
        assert folders
        assert [f for f in folders if not any(map(f.is_relative_to, (venv, *beside)))] == []
        return done.stdout + done.stderr

    return run


def write_model():
    graph = "(float[N, 4] x) => (float[N, 4] y) { y = Softmax(x) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {graph}')
    onnx.save(model, "model.onnx")


def test_the_file():
    assert re.fullmatch(r"attnc-[\d.]+-cp3\d+-cp3\d+-manylinux_2_\d+_\w+\.whl", WHEEL.name)
    assert WHEEL.stat().st_size < 100 << 20
    names = zipfile.ZipFile(WHEEL).namelist()
    assert {"attnc/include/attn/Compiler.h", "attnc/include/attn/DSL/Expr.h"} <= set(names)
    licenses = {Path(name).name for name in names if ".dist-info/licenses/" in name}
    assert {"LICENSE", "LLVM", "libgomp", "protobuf", "nanobind"} <= licenses


def test_a_kernel_runs_on_threads(run):
    threads = "import os; print(len(os.listdir('/proc/self/task')))"
    assert run("python", "-c", CHECK_CAUSAL + threads, OPENBLAS_NUM_THREADS="1") == "3\n"


def test_the_cache_tells_builds_apart(run, venv):
    """Packing rearranges the library, whose build ID the cache reads."""
    library = site_packages(venv) / "attnc/lib/libattn.so.0"
    notes = subprocess.check_output(["llvm-readelf", "--notes", library], text=True)
    build_id = bytes.fromhex(re.search(r"Build ID: (\w+)", notes)[1])
    write_model()

    def entries():
        run("python", "-c", "import attnc; attnc.compile('model.onnx')")
        return len(list((venv / "cache").iterdir()))

    before = entries()
    assert entries() == before
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as image:
        image[image.rfind(build_id)] ^= 1
    assert entries() == before + 1


def test_onnx(run):
    write_model()
    assert "func.func" in run("attn-translate", "--import-onnx", "model.onnx")
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    np.save("x.npy", x)
    run("attn-run", "model.onnx", "-i", "x.npy", "-o", "results")
    expected = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    np.testing.assert_allclose(np.load("results/y.npy"), expected, rtol=1e-5)


def test_a_shared_library(run, venv):
    write_model()
    run("attn-compile", "model.onnx", "-o", "model.so")
    load = "import ctypes; ctypes.CDLL('./model.so', mode=2).model_shapes"
    run("python", "-c", load, LD_LIBRARY_PATH=site_packages(venv) / "attnc/lib")
    run("attn-compile", "model.onnx", "--mtriple=aarch64-linux-gnu", "-o", "arm.so")


def test_ptx(run):
    ptx = run("attn-compile", CAUSAL, "--target=sm_80", "--emit=ptx", "-o", "-")
    assert ".target sm_80" in ptx and "mma.sync" in ptx


def test_the_other_tools(run):
    assert "attn.attention" in run("attn-opt", "--attn-to-fused", CAUSAL)
    assert "cannot read 'absent.mlir'" in run("attn-run", "absent.mlir", "--check", status=1)
    requests = [{"id": 0, "method": "initialize", "params": {"capabilities": {}}}]
    requests += [{"id": 1, "method": "shutdown"}, {"method": "exit"}]
    texts = [json.dumps({"jsonrpc": "2.0", **request}) for request in requests]
    messages = "".join(f"Content-Length: {len(text)}\r\n\r\n{text}" for text in texts)
    assert "hoverProvider" in run("attn-lsp-server", stdin=messages)


OTHERS = "import onnx, torch, triton._C.libtriton\n"


@pytest.mark.parametrize("first", [OTHERS, CHECK_CAUSAL], ids=["others", "attnc"])
def test_beside_other_copies_of_openmp_llvm_and_protobuf(run, first):
    write_model()
    code = f"""
import site; site.addsitedir({str(OUR_PACKAGES)!r})
{first}{OTHERS}{CHECK_CAUSAL}
x = torch.randn(512, 4)
torch.testing.assert_close(attnc.compile("model.onnx")(x), x.softmax(-1))
onnx.checker.check_model(onnx.load("model.onnx"))
from triton._C.libtriton import ir
ir.load_dialects(ir.context())
assert len({{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}}) == 1
"""
    run("python", "-c", code, beside=[OUR_PACKAGES])


def test_pytorch_finds_the_back_end(run):
    code = f"""
import site, sys; site.addsitedir({str(OUR_PACKAGES)!r})
import torch
torch.compile(torch.exp, backend="attnc")
assert sys.modules["attnc"].__file__.startswith(sys.prefix)
"""
    run("python", "-c", code, beside=[OUR_PACKAGES])
