"""Writes the fuzzers' first inputs into a folder for each format."""

import hashlib
import io
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx.backend.test.case.node import collect_testcases

ROOT = Path(__file__).parents[3]
ARRAYS = [
    np.arange(6).astype(dtype).reshape(shape)
    for dtype in ("f4", "f2", "i8", "?")
    for shape in [(6,), (1, 2, 3)]
]


def npy():
    for array in [*ARRAYS, ARRAYS[1].T, ARRAYS[0].astype(">f4"), np.array(1.0)]:
        for version in [(1, 0), (2, 0), (3, 0)]:
            file = io.BytesIO()
            np.lib.format.write_array(file, array, version)
            yield file.getvalue()


def safetensors_files():
    for array in ARRAYS:
        yield safetensors.numpy.save({"q": array, "k": ARRAYS[0]}, {"format": "np"})


def syntax():
    for path in [*ROOT.glob("examples/*.mlir"), *ROOT.glob("test/Dialect/*.mlir")]:
        for part in path.read_text().split("// -----"):
            lines = (line for line in part.splitlines() if not line.lstrip().startswith("//"))
            yield "\n".join(lines).encode()


def models():
    """The onnx package's node cases, and each again with its integer inputs as constants."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        yield case.model.SerializeToString()
        graph = case.model.graph
        for value, data in zip(graph.input, case.data_sets[0][0], strict=False):
            if isinstance(data, np.ndarray) and data.dtype == np.int64:
                graph.initializer.append(onnx.numpy_helper.from_array(data, value.name))
        yield case.model.SerializeToString()


FORMATS = {"npy": npy, "safetensors": safetensors_files, "syntax": syntax, "onnx": models}

for name, seeds in FORMATS.items():
    folder = Path(sys.argv[1], name)
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds():
        if len(seed) < 8192:
            (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
