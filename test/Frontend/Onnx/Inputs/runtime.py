"""Models with ONNX Runtime's operators, and ONNX Runtime as their oracle."""

import numpy as np
import onnxruntime
from models import Compiled, assert_close, parse, save, tool
from onnx import helper

RANDOM = np.random.default_rng(0)
ANGLES = np.outer(np.arange(128), 0.5 ** np.arange(8)).astype(np.float32)
ROTARY = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def branch(condition, outputs, then, otherwise):
    """Each branch calls its results $0, $1, ..."""
    graphs = []
    for name, body in (("then", then), ("else", otherwise)):
        results = ", ".join(f"float[] {name}{i}" for i in range(len(outputs.split(","))))
        graphs.append(f"{name}_branch = {name} () => ({results}) {{ {body.replace('$', name)} }}")
    return f"{outputs} = If({condition}) <{', '.join(graphs)}>"


def _drop_result_types(graph):
    for output in graph.output:
        output.ClearField("type")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _drop_result_types(attribute.g)


def model_of(inputs, outputs, body, opset=23, **arrays):
    """In `body`, ms. is ONNX Runtime's domain."""
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    body = body.replace("ms.", "com.microsoft.")
    model = parse(f"g ({inputs}) => ({results}) {{ {body} }}", opset, **arrays)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    _drop_result_types(model.graph)
    return model


def run(model, inputs):
    """The results by name, from the nodes as they stand."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    # Otherwise its products of unsigned and signed bytes saturate on AVX2.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    inputs = {x.name: inputs[x.name] for x in session.get_inputs()}
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_matches(got, expected, tolerance=1e-5):
    for name, wanted in expected.items():
        try:
            assert got[name].dtype == wanted.dtype
            assert_close(got[name], wanted, tolerance if wanted.dtype.kind == "f" else 0)
        except AssertionError as error:
            error.add_note(f"in the output {name}")
            raise


def check(model, folder, calls, tolerance=1e-5):
    """Compiles once, with all attention fused, and compares each of `calls`."""
    compiled = Compiled(model, folder, "--require-fusion")
    for inputs in calls:
        assert_matches(compiled(inputs), run(model, inputs), tolerance)
    return compiled


def check_attention(model, folder, calls, tolerance=1e-5):
    count = sum(node.op_type.endswith("Attention") for node in model.graph.node)
    fused = tool("attn-compile", save(model, folder), "--emit=fused", "-o", "-")
    assert fused.count("attn.attention ") == count
    return check(model, folder, calls, tolerance)
