# Attention stays fused and right where sizes broadcast only in a call, and where a guard fires.
# RUN: %pytest %s
# RUN: %simulate TARGET=sm_80 %pytest %s -k 'spelled or (guard and weights and Softmax)'

import itertools

import numpy as np
import onnxruntime
import pytest
from models import TARGET, Compiled, assert_close, ints, parse

RANDOM = np.random.default_rng(0)
# All lengths have one name, as an encoder's and a decoder's often do.
HEADS = "float[b,2,n,16] q, float[b,2,n,16] k, float[b,2,n,16] v, float[b,1,n,n] mask"
SCORES = "kt = Transpose<perm=[0,1,3,2]>(k) dots = MatMul(q, kt) s = Add(dots, mask)"
SOFTMAXES = {
    "Softmax": "p = Softmax(s)",
    "Div": """top = ReduceMax(s, last) low = Sub(s, top) e = Exp(low) total = ReduceSum(e, last)
        p = Div(e, total)""",
}


def model_of(body, opset=18, **arrays):
    return parse(f"g ({HEADS}) => (float[] y) {{ {body} }}", opset, last=ints(-1), **arrays)


def draw(batches, queries, keys, mask):
    shapes = [(n, 2, length, 16) for n, length in zip(batches, [queries, keys, keys], strict=False)]
    shapes.append((batches[3], 1, *mask))
    arrays = [RANDOM.standard_normal(shape, np.float32) / 2 for shape in shapes]
    return dict(zip(["q", "k", "v", "mask"], arrays, strict=True))


def assert_matches(model, compiled, inputs):
    model.graph.output[0].ClearField("type")
    for value in model.graph.input:
        for size in value.type.tensor_type.shape.dim:
            size.ClearField("dim_param")
    [expected] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert_close(compiled(inputs)["y"], expected, 1e-4 if TARGET == "cpu" else 5e-3)


@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_any_size_of_spelled_attention_may_be_one(softmax, tmp_path):
    model = model_of(f"{SCORES} {SOFTMAXES[softmax]} y = MatMul(p, v)")
    compiled = Compiled(model, tmp_path, "--require-fusion")
    for batches in itertools.product([1, 2], repeat=4):
        assert_matches(model, compiled, draw(batches, 3, 5, (3, 5)))
    for queries, mask in [(3, (1, 70)), (3, (3, 1)), (1, (4, 70))]:
        assert_matches(model, compiled, draw([2] * 4, queries, 70, mask))


def test_the_mask_of_the_operator_may_have_a_batch_of_one(tmp_path):
    model = model_of("y = Attention(q, k, v, mask)", 23)
    compiled = Compiled(model, tmp_path, "--require-fusion")
    assert_matches(model, compiled, draw([2, 2, 2, 1], 3, 5, (3, 5)))


GUARDS = {
    "weights": "bad = IsNaN(p) w = Where(bad, c, p) y = MatMul(w, v)",
    "result": "o = MatMul(p, v) bad = IsNaN(o) y = Where(bad, c, o)",
    "returned": "same = Equal(p, p) y = Where(same, p, c)",
}


@pytest.mark.parametrize(
    ("softmax", "guard", "number"),
    [
        ("Softmax", "weights", 0),
        ("Softmax", "weights", 0.5),
        ("Softmax", "result", 0.5),
        ("Softmax", "returned", 0.5),
        ("Div", "weights", 0.5),
    ],
)
def test_a_guard_fires_in_each_row_without_a_softmax(softmax, guard, number, tmp_path):
    model = model_of(f"{SCORES} {SOFTMAXES[softmax]} {GUARDS[guard]}", c=np.float32(number))
    inputs = draw([2] * 4, 7, 70, (7, 70))
    rows = inputs["mask"][1, 0]
    rows[0], rows[1, 3], rows[2, 69], rows[3, 1:] = -np.inf, np.inf, np.nan, -np.inf
    rows[4], rows[5] = np.nan, np.finfo(np.float32).min
    flags = [] if guard == "returned" else ["--require-fusion"]
    compiled = Compiled(model, tmp_path, *flags)
    assert_matches(model, compiled, inputs)
    for row in range(3):
        assert_matches(
            model, compiled, inputs | {name: inputs[name][:, :, [row]] for name in ("q", "mask")}
        )
