"""Runs the node cases of the installed onnx package."""

import importlib
import warnings

import ml_dtypes
import numpy as np
import onnx
from models import Compiled
from onnx.backend.test.case import node

#: The inputs that decide an operator's shape. A model must not compute them from data, so they
#: become initializers.
SHAPE_INPUTS = {
    "ConstantOfShape": [0],
    "CumProd": [1],
    "CumSum": [1],
    "Dropout": [2],
    "Expand": [1],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Reshape": [1],
    "Slice": [1, 2, 3, 4],
    "Split": [1],
    "Squeeze": [1],
    "Tile": [1],
    "Unsqueeze": [1],
}


def collect(*modules):
    """The cases by name. Importing a module registers them."""
    with warnings.catch_warnings(action="ignore"):
        for module in modules:
            importlib.import_module(f"{node.__name__}.{module}")
    return {case.name.removeprefix("test_"): case for case in node._NodeTestCases}


def to_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def run(case, folder, *flags):
    """Pairs of a result and what the case expects of it."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    [(inputs, expected)] = case.data_sets
    arrays = {v.name: to_array(x) for v, x in zip(model.graph.input, inputs, strict=True)}
    for op in model.graph.node:
        positions = [1] if op.op_type.startswith("Reduce") else SHAPE_INPUTS.get(op.op_type, [])
        for name in {name for i, name in enumerate(op.input) if i in positions} & arrays.keys():
            model.graph.initializer.append(onnx.numpy_helper.from_array(arrays.pop(name), name))
    results = Compiled(model, folder, *flags)(arrays).values()
    return list(zip(results, map(to_array, expected), strict=True))


def compare(case, got, expected, roundings=0):
    """With the tolerances of the package's own runner, and so many roundings of the number 1."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    relative = max(case.rtol, 2**-6) if got.dtype == ml_dtypes.bfloat16 else case.rtol
    absolute = case.atol + (roundings * np.finfo(got.dtype).eps if got.dtype.kind == "f" else 0)
    np.testing.assert_allclose(got.astype(float), expected.astype(float), relative, absolute)
