# Whole models of public families, through both of PyTorch's exporters. Each must fuse, and must
# match PyTorch on two shapes from one compile.
# REQUIRES: large
# RUN: %pytest %s

import pytest
import torch
from families import FAMILIES, Family
from models import Compiled, assert_close

EXPORTS = [(17, "eager"), (18, "sdpa"), (23, "sdpa")]


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_family(name, tmp_path):
    opset, attention = EXPORTS[list(FAMILIES).index(name) % len(EXPORTS)]
    try:
        model = Family(name, attention)
    except ValueError:
        model = Family(name, "eager")
    model.export(tmp_path / "model.onnx", opset)
    compiled = Compiled(tmp_path / "model.onnx", tmp_path, "--require-fusion")
    for batch, tokens in [(2, 11), (3, 23)]:
        inputs = model.inputs(batch, tokens)
        got = compiled({key: tensor.numpy() for key, tensor in inputs.items()})["y"]
        expected = model(**inputs).numpy()
        if name == "modernbert":
            # Padding may see nothing in its window, and there PyTorch differs from its export.
            got, expected = (y[inputs["mask"].bool()] for y in (got, expected))
        assert_close(got, expected)
