# With --weights, a library maps its weights from a file that holds each of them once.
# RUN: %pytest %s
# RUN: %simulate TARGET=sm_80 %pytest %s -k 'stored_once and float16 and copy'

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors
from models import Compiled, assert_close, parse, tool

from harness import abi
from harness.calls import Call
from harness.devices import Host
from harness.graphs import CompileError

WORDS, WIDTH = 203, 35
IDS = {"ids": np.array([0, 202, 17, 64, 100, 31, 8])}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")


def tied(head="copy", dtype=np.float32, seed=0, width=WIDTH):
    """An embedding and a head with the same weights, and what they give for IDS."""
    random = np.random.default_rng(seed)
    table = random.standard_normal((WORDS, width)).astype(dtype)
    other = table.copy()
    if head == "other":
        other[-1, -1] += 1
    weights = {"table": table} | ({} if head == "node" else {"head": other.T.copy()})
    name = {np.float32: "float", np.float16: "float16", ml_dtypes.bfloat16: "bfloat16"}[dtype]
    model = parse(
        f"""g (int64[n] ids) => ({name}[n, {width}] x, {name}[n, {WORDS}] y) {{
            {"head = Transpose(table)" if head == "node" else ""}
            x = Gather(table, ids)
            y = MatMul(x, head)
        }}""",
        **weights,
    )
    x = table[IDS["ids"]]
    return model, {"x": x, "y": x.astype(float) @ other.astype(float).T}


def compile_apart(model, folder, *flags):
    folder.mkdir(exist_ok=True)
    return Compiled(model, folder, f"--weights={folder}/model.safetensors", *flags)


def assert_right(got, expected):
    assert got["x"].tobytes() == expected["x"].tobytes()
    assert_close(got["y"], expected["y"], 1e-5 if got["y"].itemsize == 4 else 1e-2)


def count_weights(folder):
    tensors = safetensors.deserialize((folder / "model.safetensors").read_bytes())
    return sum(name.startswith("weight.") for name, _ in tensors)


def load(compiled, path):
    abi.function(compiled.library, "model_load_weights")(path and bytes(path)).check()


@pytest.mark.parametrize(
    ("head", "dtype"),
    [
        ("copy", np.float32),
        ("other", np.float32),
        ("copy", np.float16),
        ("node", ml_dtypes.bfloat16),
    ],
)
def test_tied_embeddings_are_stored_once(head, dtype, tmp_path):
    model, expected = tied(head, dtype)
    assert_right(compile_apart(model, tmp_path)(IDS), expected)
    assert count_weights(tmp_path) == (2 if head == "other" else 1)
    assert expected["x"][0].tobytes() not in (tmp_path / "model.so").read_bytes()


@on_x86
@pytest.mark.skipif(not shutil.which("clang-22"), reason="needs clang")
def test_all_instruction_sets_read_one_copy(tmp_path):
    model, expected = tied(width=801)  # The sum has two blocks.
    onnx.save(model, tmp_path / "model.onnx")
    flags = ["--mcpu=x86-64-v4,x86-64-v3,x86-64-v2", f"--weights={tmp_path}/model.safetensors"]
    tool("attn-compile", tmp_path / "model.onnx", "-o", tmp_path / "model.ll", *flags)
    assert count_weights(tmp_path) == 1

    # LLVM splits the vectors of every level for this CPU, and each level is called by its name.
    text = re.sub(r"(?m)^  .*@attn_rt_check_cpu.*", "", (tmp_path / "model.ll").read_text())
    text = re.sub(r'"target-(cpu|features)"="[^"]*"', "", text).replace("= {  }", "= { nounwind }")
    text = re.sub(r"internal (void @model\w*)\.level(\d)", r"\1.level\2", text)
    text = re.sub(r"@model(\w*)\.level(\d)", r"@level\2\1", text)
    (tmp_path / "model.ll").write_text(text)
    library = str(tmp_path / "model.so")
    flags = ["-march=native", "-shared", "-fPIC", "-w", "-l:libgomp.so.1", "-lm"]
    tool("clang-22", tmp_path / "model.ll", "-o", library, *flags)
    device = Host()
    for entry in ["level0", "level1", "level2", "model"]:
        for count in [1, 7]:
            with device.scope():
                x, y = Call(device, library, entry, [IDS["ids"][:count]], 2).run()
            assert_right({"x": x, "y": y}, {k: v[:count] for k, v in expected.items()})


def test_a_wrong_file_fails_the_call(tmp_path):
    model, expected = tied()
    compiled = compile_apart(model, tmp_path)
    compile_apart(tied(seed=1)[0], tmp_path / "other")
    file, moved = tmp_path / "model.safetensors", tmp_path / "moved"
    whole = file.rename(moved).read_bytes()
    with pytest.raises(abi.KernelError, match=r"No such file.*/model\.safetensors"):
        compiled(IDS)
    for contents, message in [
        (b"", "truncated, with 0 bytes"),
        (whole[:-1], f"truncated, with {len(whole) - 1} bytes in place of {len(whole)}"),
        (whole + b" ", "damaged"),
        ((tmp_path / "other" / file.name).read_bytes(), "not the weights that were compiled"),
    ]:
        file.write_bytes(contents)
        with pytest.raises(abi.KernelError, match=message):
            compiled(IDS)
    with pytest.raises(abi.KernelError, match="Is a directory"):
        load(compiled, tmp_path)

    load(compiled, moved)
    with pytest.raises(abi.KernelError, match="not the weights"):
        load(compiled, None)
    assert_right(compiled(IDS), expected)


def test_a_library_finds_its_file_from_another_folder(tmp_path, monkeypatch):
    model, expected = tied()
    compiled = compile_apart(model, tmp_path)
    monkeypatch.chdir(tmp_path)
    ctypes.CDLL("./model.so")
    monkeypatch.chdir("/")
    assert_right(compiled(IDS), expected)


def test_a_program_with_an_mlir_constant(tmp_path):
    numbers = np.arange(1025, dtype=np.int32) * 3
    (tmp_path / "f.mlir").write_text(f"""
        func.func @f() -> tensor<1025xi32> {{
          %numbers = arith.constant dense<{numbers.tolist()}> : tensor<1025xi32>
          return %numbers : tensor<1025xi32>
        }}""")
    (tmp_path / "main.c").write_text("""
        #include "f.h"
        int main(void) {
          int32_t numbers[1025];
          attn_tensor out = {numbers, ATTN_I32, 1, {1025}, {1}};
          return f(0, &out).code || numbers[1024] != 3072 || !f_load_weights("none").code;
        }""")
    flags = ["--prefix=own_", f"--weights={tmp_path}/f.safetensors"]
    tool("attn-compile", tmp_path / "f.mlir", "-o", tmp_path / "f.o", *flags)
    tool("gcc", tmp_path / "main.c", tmp_path / "f.o", "-lgomp", "-ldl", "-o", tmp_path / "main")
    subprocess.run([tmp_path / "main"], check=True)
    stored = dict(safetensors.deserialize((tmp_path / "f.safetensors").read_bytes()))
    assert stored["weight.0"] == {"dtype": "I32", "shape": [1025], "data": numbers.tobytes()}


def test_refusals_write_nothing(tmp_path):
    onnx.save(tied()[0], tmp_path / "model.onnx")
    theirs = tmp_path / "model.safetensors"
    theirs.write_bytes(b"\2\0\0\0\0\0\0\0{}")
    for output, weights, message in [
        ("model.so", theirs, "did not write the file that is there"),
        ("model.so", f"{tmp_path}/./model.so", "two outputs have that name"),
        ("model.so", tmp_path / "no" / "folder", "No such file"),
        ("model.so", "-", "must name a file"),
        ("model.dot", tmp_path / "new", "--weights goes with"),
    ]:
        with pytest.raises(CompileError, match=message):
            model = tmp_path / "model.onnx"
            tool("attn-compile", model, "-o", tmp_path / output, f"--weights={weights}")
    assert sorted(tmp_path.iterdir()) == [tmp_path / "model.onnx", theirs]
    assert theirs.stat().st_size == 10


def peak_of_compile(folder, columns, is_external):
    """In bytes. A child's peak starts from its parent's size, so a small parent asks."""
    folder.mkdir()
    table = np.random.default_rng(0).random((2048, columns), np.float32)
    model = parse(
        f"g (float[1, 2048] x) => (float[1, {columns}] y) {{ y = MatMul(x, w) }}", w=table
    )
    onnx.save(model, folder / "model.onnx", save_as_external_data=is_external, location="data")
    ask = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
    flags = ["-o", folder / "model.so", f"--weights={folder}/model.safetensors"]
    peak = tool(sys.executable, "-c", ask, "attn-compile", folder / "model.onnx", *flags)
    x, device = table[:, :1].T, Host()
    with device.scope():
        (y,) = Call(device, str(folder / "model.so"), "model", [x], 1).run()
    assert_close(y, x @ table)
    shutil.rmtree(folder)
    return int(peak) << 10


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="sanitizers keep freed memory")
def test_a_weight_is_never_whole_in_memory(tmp_path):
    small = peak_of_compile(tmp_path / "small", 16, is_external=False)
    for is_external in [False, True]:
        large = peak_of_compile(tmp_path / "large", 16385, is_external)
        assert large - small < 2048 * 16385 * 4 * 0.75, is_external
