# Real exports, each a folder with model.onnx and data sets of input_NAME.npy and output_NAME.npy.
# All of them take minutes, so they run with the large tests, and every fourth runs always.
# REQUIRES: onnx-cases
# RUN: env STRIDE=%if large %{1%} %else %{4%} %pytest %s

import os
from pathlib import Path

import numpy as np
import pytest
from models import Compiled, assert_close

MODELS = sorted(Path(os.environ["ONNX_CASES"]).glob("*/model.onnx"))[:: int(os.environ["STRIDE"])]


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.parent.name)
def test_export(path, tmp_path):
    model = Compiled(path, tmp_path, "--require-fusion")
    data_sets = [folder for folder in path.parent.iterdir() if folder.is_dir()]
    assert data_sets
    for folder in data_sets:
        results = model({name: np.load(folder / f"input_{name}.npy") for name in model.inputs})
        for name, result in results.items():
            assert_close(result, np.load(folder / f"output_{name}.npy"))
