# Whole models of public families, through both of PyTorch's exporters. Each must fuse, and must
# match ONNX Runtime on two shapes from one compile. PyTorch itself differs from its export in rows
# that see nothing.
# REQUIRES: torch
# RUN: %pytest %s

import onnxruntime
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
    peer = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch, tokens in [(2, 11), (3, 23)]:
        inputs = {key: tensor.numpy() for key, tensor in model.inputs(batch, tokens).items()}
        assert_close(compiled(inputs)["y"], peer.run(None, inputs)[0])
