"""Every function that a kernel may hold compiles without libdevice, and is right."""

# RUN: %simulate %pytest %s

import numpy as np
import pytest

from harness.builder import argument, call
from harness.calls import Call
from harness.devices import Cuda
from harness.graphs import CompileError, Graph

# "+" takes the magnitude of x.
EXACT = ["absf x", "ceil x", "floor x", "trunc x", "roundeven x", "round x", "copysign + x"]
EXACT += ["sqrt +", "rsqrt +", "exp x", "exp2 x"]
APPROXIMATE = ["sin x", "cos x", "tanh x", "cosh x", "cbrt x", "expm1 x", "log +", "log10 +"]
APPROXIMATE += ["atan x", "erf x", "powf + x"]


def compile_all(calls, dtype, library):
    x = argument("x", f"?x{dtype}")
    operands = {"x": x, "+": abs(x)}
    results = [call(op, *map(operands.get, names)) for op, *names in map(str.split, calls)]
    graph = Graph.of("all", [x], results)
    graph.compile(library, ["--target=sm_80"])
    return graph


@pytest.mark.parametrize(
    "dtype, storage, functions, tolerance",
    [
        ("f16", np.float16, EXACT + APPROXIMATE, 4e-3),
        ("f32", np.float32, EXACT + APPROXIMATE, 4e-6),
        ("f64", np.float64, EXACT, 1e-14),
    ],
)
def test_functions(dtype, storage, functions, tolerance, tmp_path):
    graph = compile_all(functions, dtype, tmp_path / "all.so")
    x = np.array([-3.75, -2.5, -0.5, -0.01, 0.25, 0.5, 1, 1.5, 4.125], storage)
    device = Cuda()
    with device.scope():
        results = Call(device, str(tmp_path / "all.so"), "f", [x], len(functions)).run()
    for name, *pair in zip(functions, results, graph.evaluate({"x": x}, True), strict=True):
        np.testing.assert_allclose(*pair, tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize("storage", [np.float16, np.float32, np.float64])
def test_remainder_is_exact(storage, tmp_path):
    limits = np.finfo(storage)
    inputs = [argument(name, f"?xf{limits.bits}") for name in "xy"]
    Graph.of("rest", inputs, [call("remf", *inputs)]).compile(
        tmp_path / "rest.so", ["--target=sm_80"]
    )
    values = [
        0,
        0.2,
        -1,
        3,
        -7.5,
        1000.1,
        np.inf,
        np.nan,
        limits.max,
        3 * limits.smallest_subnormal,
    ]
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.array(values, storage)] * 2))
    device = Cuda()
    with device.scope(), np.errstate(invalid="ignore"):
        [result] = Call(device, str(tmp_path / "rest.so"), "f", [x, y], 1).run()
        np.testing.assert_array_equal(result, np.fmod(x, y))


def test_refusal(tmp_path):
    with pytest.raises(CompileError, match=r"math\.sin on 'f64' is not supported on a GPU"):
        compile_all(["sin x"], "f64", tmp_path / "all.so")
