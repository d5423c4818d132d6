# A whole published model, on padded batches.
# REQUIRES: large
# RUN: %pytest %s

from pathlib import Path

import onnxruntime
from models import Compiled, assert_close, tool

from bench.minilm import Batch, download


def test_matches_onnx_runtime(tmp_path):
    model = Compiled(Path(download()), tmp_path, "--require-fusion")
    session = onnxruntime.InferenceSession(download())
    # A text of no tokens has every key masked.
    for lengths in ([1], [70, 3, 33, 0], [512, 100]):
        inputs = Batch("", lengths).inputs()
        assert_close(model(inputs)["last_hidden_state"], session.run(None, inputs)[0])


def test_layers_fuse_and_share_kernels():
    fused = tool("attn-compile", download(), "--emit=fused", "-o", "-")
    assert fused.count("attn.attention ") == 6
    # The last layer's kernels hold the same ops as the second's.
    ops = [
        x
        for x in tool("attn-compile", download(), "--explain", "--lengths=9").splitlines()
        if " ops " in x
    ]
    assert ops[6:10] == ops[26:30]
