# A whole published model, on padded batches.
# REQUIRES: large
# RUN: %pytest %s

from pathlib import Path

import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from models import Compiled, assert_close, tool
from runtime import assert_matches, run

from bench.minilm import Batch, download


def test_matches_onnx_runtime(tmp_path):
    model = Compiled(Path(download()), tmp_path, "--require-fusion")
    session = onnxruntime.InferenceSession(download())
    # A text of no tokens has every key masked.
    for lengths in ([1], [70, 3, 33, 0], [512, 100]):
        inputs = Batch("", lengths).inputs()
        assert_close(model(inputs)["last_hidden_state"], session.run(None, inputs)[0])


def test_the_quantised_model_matches_from_one_rounding_to_the_next(tmp_path):
    """A last bit can tip an activation into the next of its 256 steps, and that tips more. So
    each part starts from ONNX Runtime's own floats."""
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    nodes = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    names = [node.input[0] for node in nodes]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    inputs = Batch("", [70, 3, 33, 0]).inputs()
    expected = run(model, inputs)
    for node, name in zip(nodes, names, strict=True):
        node.input[0] = given = f"{name}.given"
        inputs[given] = expected[name]
        shape = ["batch_size", "sequence_length", inputs[given].shape[-1]]
        model.graph.input.append(onnx.helper.make_tensor_value_info(given, 1, shape))
    assert_matches(Compiled(model, tmp_path, "--require-fusion")(inputs), expected)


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
