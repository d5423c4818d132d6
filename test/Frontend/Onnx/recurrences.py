# LinearAttention, CausalConvWithState and FlexAttention, against ONNX Runtime and the reference.
# RUN: %pytest %s
# RUN: %simulate TARGET=sm_80 %pytest %s -k 'linear_attention and gated_delta'

import numpy as np
import onnxruntime
import pytest
from models import Compiled, assert_close, draw_inputs, ints, parse, save, tool
from onnx import helper
from onnx.reference import ReferenceEvaluator

from harness.graphs import CompileError

SIZES = [{"b": 2, "n": 70}, {"b": 1, "n": 1}]


def model_of(inputs, outputs, body, **arrays):
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    opset = 23 if "microsoft" in body else 29
    model = parse(f"g ({inputs}) => ({results}) {{ {body} }}", opset, **arrays)
    model.opset_import.extend(
        helper.make_opsetid(x, 1) for x in ("com.microsoft", "ai.onnx.preview")
    )
    for output in model.graph.output:
        output.ClearField("type")
    return model


def check(model, folder, fused):
    compiled = Compiled(model, folder, "--require-fusion")
    assert fused in tool("attn-compile", save(model, folder), "--emit=fused", "-o", "-")
    is_runtime = model.graph.node[0].domain == "com.microsoft"
    oracle = (
        onnxruntime.InferenceSession(model.SerializeToString())
        if is_runtime
        else ReferenceEvaluator(model)
    )
    for sizes in SIZES:
        inputs = draw_inputs(model, sizes)
        for name, tame in {"k": lambda x: x / 4, "g": lambda x: -abs(x), "beta": np.tanh}.items():
            inputs |= {name: tame(inputs[name])} if name in inputs else {}
        for got, wanted in zip(compiled(inputs).values(), oracle.run(None, inputs), strict=True):
            assert_close(got, wanted)


@pytest.mark.parametrize(
    ("domain", "rule", "heads", "gates", "betas", "more"),
    [
        ("com.microsoft.", "linear", (4, 2, 2), 0, 0, "kv_num_heads=2, scale=0.5"),
        ("com.microsoft.", "gated_delta", (2, 2, 4), 4, 4, "kv_num_heads=4"),
        ("", "gated", (2, 2, 2), 16, 0, "kv_num_heads=2"),
        ("", "delta", (2, 2, 4), 0, 1, "kv_num_heads=2, v_num_heads=4"),
    ],
)
def test_linear_attention(domain, rule, heads, gates, betas, more, tmp_path):
    widths = {"q": 8 * heads[0], "k": 8 * heads[1], "v": 12 * heads[2], "g": gates, "beta": betas}
    inputs = ", ".join(f"float[b,n,{width}] {name}" for name, width in widths.items() if width)
    outputs = "y next states" if rule == "delta" else "y next"
    optional = ", ".join(name if widths[name] else '""' for name in ("g", "beta"))
    body = f"""{outputs.replace(" ", ", ")} = {domain}LinearAttention
        <update_rule="{rule}", q_num_heads={heads[0]}, {more}>(q, k, v, past, {optional})"""
    model = model_of(f"{inputs}, float[b,{heads[2]},8,12] past", outputs, body)
    check(model, tmp_path, "attn.linear_attention")


@pytest.mark.parametrize(
    ("op", "x", "past"),
    [
        ('CausalConvWithState<activation="silu", dilation=2>', "b,6,n", "b,6,6"),
        ("com.microsoft.CausalConvWithState", "b,6,n", "b,6,3"),
        ("com.microsoft.CausalConvWithState<channels_last=1>", "b,n,2,3", "b,3,2,3"),
    ],
)
def test_convolution(op, x, past, tmp_path):
    inputs = f"float[{x}] x, float[6,1,4] w, float[6] bias, float[{past}] past"
    model = model_of(inputs, "y next", f"y, next = {op}(x, w, bias, past)")
    check(model, tmp_path, "attn.convolve")


def test_flex_attention_inlines_its_graphs(tmp_path):
    body = """y = ai.onnx.preview.FlexAttention<
        score_mod = scores (float[] y) => (float[] out) {
            slopes = Constant<value = float[4,1,1] {1, 2, 3, 4}>()
            t = Tanh(y) out = Mul(t, slopes) },
        prob_mod = weights (float[] p) => (float[] out) { out = Add(p, p) }>(q, k, v)"""
    inputs = "float[b,4,n,16] q, float[b,2,n,16] k, float[b,2,n,8] v"
    check(model_of(inputs, "y", body), tmp_path, "attn.attention")


@pytest.mark.parametrize("options", ["", "<exclusive=1>", "<reverse=1>"])
def test_the_quadratic_formula_becomes_linear(options, tmp_path):
    first, second = ("j", "i") if "reverse" in options else ("i", "j")
    body = f"""sums = CumSum{options}(g, two) i = Unsqueeze(sums, three) j = Unsqueeze(sums, two1)
        ages = Sub({first}, {second}) decay = Exp(ages) causal = Trilu<upper=0>(decay)
        kt = Transpose<perm=[0,1,3,2]>(k) dots = MatMul(q, kt) w = Mul(dots, causal)
        y = MatMul(w, v)"""
    inputs = ", ".join(f"float[b,2,n,16] {x}" for x in "qkv") + ", float[b,2,n] g"
    model = model_of(inputs, "y", body, two=np.int64(2), two1=ints(2), three=ints(3))
    check(model, tmp_path, "attn.linear_attention")


def test_a_gate_for_each_channel_becomes_linear(tmp_path):
    body = """sums = CumSum(g, two) i = Unsqueeze(sums, three) j = Unsqueeze(sums, two1)
        ages = Sub(i, j) n = Shape<start=2, end=3>(q) square = Concat<axis=0>(n, n)
        all = ConstantOfShape<value=bool[1] {1}>(square) causal = Trilu<upper=0>(all)
        mask = Unsqueeze(causal, two1) masked = Where(mask, ages, hidden) decay = Exp(masked)
        qi = Unsqueeze(q, three) kj = Unsqueeze(k, two1) dots = Mul(qi, kj)
        terms = Mul(dots, decay) w = ReduceSum<keepdims=0>(terms, four) y = MatMul(w, v)"""
    inputs = ", ".join(f"float[b,2,n,16] {x}" for x in "qkvg")
    axes = {"two": np.int64(2), "two1": ints(2), "three": ints(3), "four": ints(4)}
    model = model_of(inputs, "y", body, **axes, hidden=np.float32(-np.inf))
    check(model, tmp_path, "attn.linear_attention")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ('update_rule="gated", q_num_heads=2', "needs a decay"),
        ('update_rule="linear", q_num_heads=3', "3 heads of queries do not fit 2"),
        ('update_rule="linear", q_num_heads=2, state_window=2', "'state_window' of 0"),
    ],
)
def test_errors(attributes, message, tmp_path):
    body = f"y, next = com.microsoft.LinearAttention<kv_num_heads=2, {attributes}>(x, x, x)"
    with pytest.raises(CompileError, match=message):
        Compiled(model_of("float[b,n,12] x", "y next", body), tmp_path)
