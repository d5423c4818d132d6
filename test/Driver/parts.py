"""Host code is compiled in parts. Weights, a long launcher and equal tasks survive that."""

# RUN: %pytest %s

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

WIDTH, LAYERS = 48, 150


def literal(array):
    return f'dense<"0x{array.tobytes().hex()}">'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A deep stack of products, each with weights of its own, and what it computes."""
    random = np.random.default_rng(0)
    weights = np.linalg.qr(random.standard_normal((LAYERS, WIDTH, WIDTH)))[0].astype(np.float32)
    rows, square = f"tensor<?x{WIDTH}xf32>", f"tensor<{WIDTH}x{WIDTH}xf32>"
    lines = [f"func.func @model(%x0: {rows}) -> {rows} {{"]
    for i, matrix in enumerate(weights):
        lines += [f"%w{i} = arith.constant {literal(matrix)} : {square}"]
        lines += [f"%x{i + 1} = attn.matmul %x{i}, %w{i} : ({rows}, {square}) -> {rows}"]
    path = tmp_path_factory.mktemp("model") / "model.mlir"
    path.write_text("\n".join([*lines, f"return %x{LAYERS} : {rows}", "}"]))
    return path, np.linalg.multi_dot(weights.astype(float))


def test_the_result(model, tmp_path):
    path, product = model
    x = np.random.default_rng(1).standard_normal((5, WIDTH), np.float32)
    np.save(tmp_path / "x.npy", x)
    subprocess.run(["attn-run", path, "-i", tmp_path / "x.npy", "-o", tmp_path], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "out0.npy"), x @ product, atol=1e-4)


def test_only_tasks_are_optimized_and_each_once(model):
    text = subprocess.check_output(["attn-compile", model[0], "--emit=llvm", "-o", "-"], text=True)
    definitions = [line for line in text.splitlines() if line.startswith("define")]
    assert 0 < sum(".thunk(" in line for line in definitions) <= 3
    assert re.search(r"Function Attrs: .*optnone.*\ndefine .*@model.body\(", text)


def test_the_bytes_do_not_depend_on_the_threads():
    graph = Path(__file__).parent / "Inputs/two.mlir"
    command = ["attn-compile", graph, "--emit=so", "-o", "-"]
    one_cpu = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    assert subprocess.check_output(command) == subprocess.check_output([*one_cpu, *command])
