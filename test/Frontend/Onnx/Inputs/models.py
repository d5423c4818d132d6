"""Writes, compiles and runs ONNX models for the importer's tests."""

import os
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator

from harness.arrays import STORAGE
from harness.calls import Call
from harness.devices import Cuda, Host
from harness.graphs import CompileError

#: Where `Compiled` runs a model.
TARGET = os.environ.get("TARGET", "cpu")
#: What the harness holds in place of the floats that NumPy lacks.
STAND_INS = {
    np.dtype(ml_dtypes.bfloat16): STORAGE["bf16"],
    np.dtype(ml_dtypes.float8_e4m3fn): STORAGE["f8E4M3FN"],
    np.dtype(ml_dtypes.float8_e5m2): STORAGE["f8E5M2"],
}
MEANINGS = {stand_in: dtype for dtype, stand_in in STAND_INS.items()}


def parse(text, opset=18, **weights):
    """A model from a graph in ONNX's text format, with arrays as initializers."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]> {text}'
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def save(model, folder):
    if isinstance(model, Path):
        return model
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def tool(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 1:
        raise CompileError(done.stderr)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Compiled:
    """One compile of a model or of its path. A call takes and returns arrays by name."""

    def __init__(self, model, folder, *flags):
        path = save(model, folder)
        self.entry, self.library = path.stem, str(folder / "model.so")
        tool("attn-compile", path, "-o", self.library, f"--target={TARGET}", *flags)
        graph = onnx.load(path, load_external_data=False).graph
        weights = {tensor.name for tensor in graph.initializer}
        self.inputs = [value.name for value in graph.input if value.name not in weights]
        self.inputs += [value.name for value in graph.input if f"--feed={value.name}" in flags]
        self.outputs = [value.name for value in graph.output]
        deciders = {"If": 0, "GroupQueryAttention": 6}
        self.scalars = {x.input[deciders[x.op_type]] for x in graph.node if x.op_type in deciders}
        self.scalars &= set(self.inputs)

    def __call__(self, inputs):
        arrays = [np.asarray(inputs[name]) for name in self.inputs]
        arrays = [x.view(STAND_INS.get(x.dtype, x.dtype)) for x in arrays]
        device = Host() if TARGET == "cpu" else Cuda()
        # The harness keeps either all arrays of rank 0 on the host, or none.
        device.separate_scalars = TARGET != "cpu" and bool(self.scalars)
        if device.separate_scalars:
            pairs = zip(self.inputs, arrays, strict=True)
            arrays = [x.reshape(()) if name in self.scalars else x for name, x in pairs]
        with device.scope():
            results = Call(device, self.library, self.entry, arrays, len(self.outputs)).run()
        results = [x.view(MEANINGS.get(x.dtype, x.dtype)) for x in results]
        return dict(zip(self.outputs, results, strict=True))


def model_of(inputs, nodes, opset=18, **arrays):
    """Each of `nodes` gives an output, which it calls $."""
    outputs = ", ".join(f"float[] y{i}" for i in range(len(nodes)))
    body = " ".join(node.replace("$", f"y{i}") for i, node in enumerate(nodes))
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **arrays)


def ints(*numbers):
    return np.array(numbers, np.int64)


def assert_close(got, expected, tolerance=1e-4):
    """Within `tolerance` of the largest expected magnitude."""
    assert got.shape == expected.shape
    expected = expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got.astype(np.float64), expected, rtol=0, atol=tolerance * scale)


def draw_inputs(model, sizes):
    """Normal floats. Integers and booleans are 0 or 1, and 1 at the start of each row."""
    random = np.random.default_rng(0)
    inputs = {}
    for value in model.graph.input:
        declared = value.type.tensor_type
        shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in declared.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        numbers = random.standard_normal(shape)
        if dtype.kind != "f":
            numbers = (numbers > -0.5) | (np.arange(shape[-1]) == 0)
        inputs[value.name] = numbers.astype(dtype)
    return inputs


def assert_matches_reference(model, compiled, all_sizes):
    for sizes in all_sizes:
        inputs = draw_inputs(model, sizes)
        with np.errstate(all="ignore"):
            expected = ReferenceEvaluator(model).run(None, inputs)
        for got, wanted in zip(compiled(inputs).values(), expected, strict=True):
            assert_close(got, wanted)
