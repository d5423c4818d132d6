"""Compiles one graph that applies each of the math dialect's functions, and runs it."""

import math

import numpy as np
import pytest

from harness.calls import Call
from harness.devices import Cuda
from harness.graphs import CompileError, Graph

EXACT = {
    "absf %x": np.abs,
    "ceil %x": np.ceil,
    "floor %x": np.floor,
    "trunc %x": np.trunc,
    "roundeven %x": np.rint,
    "round %x": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "copysign %size, %x": lambda x: x,
    "sqrt %size": lambda x: np.sqrt(abs(x)),
    "rsqrt %size": lambda x: abs(x) ** -0.5,
    "exp %x": np.exp,
    "exp2 %x": np.exp2,
}
APPROXIMATE = {
    **{f"{name} %x": getattr(np, name) for name in ["sin", "cos", "tanh", "cosh", "cbrt", "expm1"]},
    "log %size": lambda x: np.log(abs(x)),
    "log10 %size": lambda x: np.log10(abs(x)),
    "atan %x": np.arctan,
    "erf %x": np.vectorize(math.erf),
    "powf %size, %x": lambda x: abs(x) ** x,
}


def compile_all(calls, dtype, library):
    row = f"tensor<?x{dtype}>"
    body = "\n".join(f"%r{i} = math.{call} : {row}" for i, call in enumerate(calls))
    types = ", ".join([row] * len(calls))
    text = f"""func.func @all(%x: {row}) -> ({types}) {{
      %size = math.absf %x : {row}
      {body}
      return {", ".join(f"%r{i}" for i in range(len(calls)))} : {types}
    }}"""
    Graph("all", text).compile(library, ["--target=sm_80"])


@pytest.mark.parametrize(
    "dtype, storage, functions, tolerance",
    [
        ("f16", np.float16, EXACT | APPROXIMATE, 4e-3),
        ("f32", np.float32, EXACT | APPROXIMATE, 4e-6),
        ("f64", np.float64, EXACT, 1e-14),
    ],
)
def test_functions(dtype, storage, functions, tolerance, tmp_path):
    compile_all(functions, dtype, tmp_path / "all.so")
    x = np.array([-3.75, -2.5, -0.5, -0.01, 0.25, 0.5, 1, 1.5, 4.125], storage)
    device = Cuda()
    with device.scope():
        results = Call(device, str(tmp_path / "all.so"), "all", [x], len(functions)).run()
    for (call, function), result in zip(functions.items(), results, strict=True):
        expected = function(x.astype(np.float64))
        np.testing.assert_allclose(result, expected, tolerance, tolerance, err_msg=call)


@pytest.mark.parametrize("storage", [np.float16, np.float32, np.float64])
def test_remainder_is_exact(storage, tmp_path):
    limits = np.finfo(storage)
    row = f"tensor<?xf{limits.bits}>"
    text = f"""func.func @rest(%x: {row}, %y: {row}) -> {row} {{
      %rest = arith.remf %x, %y : {row}
      return %rest : {row}
    }}"""
    Graph("rest", text).compile(tmp_path / "rest.so", ["--target=sm_80"])
    values = [
        0,
        0.2,
        -1,
        3,
        -7.5,
        1000.1,
        limits.max,
        3 * limits.smallest_subnormal,
        np.inf,
        np.nan,
    ]
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.array(values, storage)] * 2))
    device = Cuda()
    with device.scope(), np.errstate(invalid="ignore"):
        [result] = Call(device, str(tmp_path / "rest.so"), "rest", [x, y], 1).run()
        np.testing.assert_array_equal(result, np.fmod(x, y))


def test_refusal(tmp_path):
    with pytest.raises(CompileError, match=r"math\.sin on 'f64' is not supported on a GPU"):
        compile_all(["sin %x"], "f64", tmp_path / "all.so")
