# Tiny whole models, after ONNX Runtime's optimisers and quantisers have rewritten them.
# RUN: %pytest %s

import numpy as np
import onnx
import onnxruntime
import pytest
from models import Compiled, ints, save
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.onnx_model_bert import BertOnnxModel
from runtime import RANDOM, assert_matches, check, model_of, normal, run

WIDTH, WORDS = 64, 50


def operators(model):
    return {node.op_type for node in model.graph.node}


def named(model):
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def optimize(model, folder):
    """What a session does to a model before it runs it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def bert():
    """One layer, as PyTorch's tracing exporter spells it."""
    arrays = {"words": normal(WORDS, WIDTH), "places": normal(80, WIDTH), "kinds": normal(2, WIDTH)}
    arrays |= {"split": ints(0, 0, 4, 16), "join": ints(0, 0, WIDTH), "range": np.arange(80)[None]}
    arrays |= {"i0": ints(0), "i1": ints(1), "i2": ints(2), "second": np.int64(1)}
    numbers = {"one": 1, "half": 0.5, "root2": 2**0.5, "four": 4, "low": -10000}
    arrays |= {name: np.float32(number) for name, number in numbers.items()}

    def linear(y, x):
        arrays.update({f"{y}_w": normal(WIDTH, WIDTH) / 8, f"{y}_b": normal(WIDTH)})
        return f"{y}_p = MatMul({x}, {y}_w) {y} = Add({y}_b, {y}_p)"

    def norm(y, first, second):
        arrays.update({f"{y}_g": normal(WIDTH), f"{y}_b": normal(WIDTH)})
        return f"{y}_s = Add({first}, {second}) {y} = LayerNormalization({y}_s, {y}_g, {y}_b)"

    def heads(y, order):
        return (
            f"{linear(y, 'x')} {y}_r = Reshape({y}, split) {y}_t = Transpose<perm={order}>({y}_r)"
        )

    body = f"""shape = Shape(input_ids) length = Gather(shape, second) end = Unsqueeze(length, i0)
        positions = Slice(range, i0, end, i1, i1) e0 = Gather(words, input_ids)
        e1 = Gather(kinds, token_type_ids) e2 = Gather(places, positions) e = Add(e0, e1)
        {norm("x", "e", "e2")}
        m0 = Unsqueeze(attention_mask, i1) m1 = Unsqueeze(m0, i2) m2 = Cast<to=1>(m1)
        m3 = Sub(one, m2) mask = Mul(m3, low)
        {heads("q", [0, 2, 1, 3])} {heads("k", [0, 2, 3, 1])} {heads("v", [0, 2, 1, 3])}
        s0 = MatMul(q_t, k_t) s1 = Div(s0, four) s2 = Add(s1, mask) w = Softmax<axis=3>(s2)
        a0 = MatMul(w, v_t) a1 = Transpose<perm=[0,2,1,3]>(a0) a = Reshape(a1, join)
        {linear("o", "a")} {norm("h", "o", "x")} {linear("up", "h")}
        g0 = Div(up, root2) g1 = Erf(g0) g2 = Add(g1, one) g3 = Mul(up, g2) g4 = Mul(g3, half)
        {linear("down", "g4")} {norm("y", "down", "h")}"""
    names = ("input_ids", "token_type_ids", "attention_mask")
    model = model_of(", ".join(f"int64[m,n] {x}" for x in names), "y", body, 17, **arrays)
    return onnx.shape_inference.infer_shapes(named(model))


@pytest.mark.parametrize("is_quantized", [False, True])
def test_bert(is_quantized, tmp_path):
    optimizer = BertOnnxModel(bert(), num_heads=4, hidden_size=WIDTH)
    optimizer.optimize(FusionOptions("bert"))
    optimizer.topological_sort()
    model = optimizer.model
    wanted = {"Attention", "EmbedLayerNormalization", "SkipLayerNormalization", "BiasGelu"}
    if is_quantized:
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(model, tmp_path / "quantized.onnx", extra_options=options)
        model = optimize(onnx.load(tmp_path / "quantized.onnx"), tmp_path)
        wanted = {"QAttention", "QEmbedLayerNormalization", "DynamicQuantizeMatMul"}
    assert wanted <= operators(model)
    mask = np.int64(np.arange(13) < [[13], [6]])
    call = {"input_ids": RANDOM.integers(WORDS, size=mask.shape), "attention_mask": mask}
    # A last bit may tip an activation into the next of its 256 steps.
    check(model, tmp_path, [call | {"token_type_ids": 1 - mask}], 1e-2 if is_quantized else 1e-5)


def decoder():
    """One layer of Llama, whose attention is as ONNX Runtime's model builder writes it."""
    angles = np.outer(np.arange(64), 0.5 ** np.arange(8)).astype(np.float32)
    arrays = {"cos": np.cos(angles), "sin": np.sin(angles), "words": normal(WORDS, WIDTH)}
    arrays |= {"i1": ints(1), "last": ints(-1), "second": np.int64(1)}
    arrays |= {"two": np.float32(2), "epsilon": np.float32(1e-5)}

    def linear(y, x, width=WIDTH):
        arrays[f"{y}_w"] = normal(WIDTH, width) / 8
        return f"{y} = MatMul({x}, {y}_w)"

    def norm(y, x):
        arrays[f"{y}_g"] = normal(WIDTH)
        return f"""{y}0 = Pow({x}, two) {y}1 = ReduceMean({y}0, last) {y}2 = Add({y}1, epsilon)
            {y}3 = Sqrt({y}2) {y}4 = Div({x}, {y}3) {y} = Mul({y}_g, {y}4)"""

    body = f"""sums = ReduceSum(mask, i1) ends = Sub(sums, i1) seqlens = Cast<to=6>(ends)
        shape = Shape(mask) length = Gather(shape, second) total = Cast<to=6>(length)
        x = Gather(words, ids) {norm("a", "x")} {linear("qkv", "a", 128)}
        b, keys, values = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
            qkv, "", "", past_keys, past_values, seqlens, total, cos, sin)
        {linear("o", "b")} h = Add(x, o) {norm("c", "h")} {linear("gate", "c")} {linear("up", "c")}
        s = Sigmoid(gate) silu = Mul(gate, s) d = Mul(silu, up) {linear("down", "d")}
        e = Add(h, down) {norm("f", "e")} {linear("logits", "f", WORDS)}"""
    inputs = """int64[m,n] ids, int64[m,t] mask, float[m,2,p,16] past_keys,
        float[m,2,p,16] past_values"""
    return named(model_of(inputs, "logits keys values", body, 21, **arrays))


def test_a_decoder_with_4_bit_weights_generates_the_same_tokens(tmp_path):
    kinds = ("MatMul", "Gather")
    quantizer = MatMulNBitsQuantizer(decoder(), block_size=32, op_types_to_quantize=kinds)
    quantizer.process()
    model = optimize(quantizer.model.model, tmp_path)
    assert {"MatMulNBits", "GatherBlockQuantized", "QuickGelu"} <= operators(model)
    assert any("SimplifiedLayerNormalization" in name for name in operators(model))
    compiled = Compiled(save(model, tmp_path), tmp_path, "--require-fusion")

    def generate(step):
        ids, keys, values = ints(3, 1, 4, 1, 5, 9, 2, 6).reshape(2, 4), *normal(2, 2, 2, 0, 16)
        for total in range(4, 12):
            mask = np.ones((2, total), np.int64)
            results = step({"ids": ids, "mask": mask, "past_keys": keys, "past_values": values})
            ids, keys, values = (
                results["logits"][:, -1:].argmax(-1),
                results["keys"],
                results["values"],
            )
            yield results | {"ids": ids}

    for got, expected in zip(generate(compiled), generate(lambda x: run(model, x)), strict=True):
        assert_matches(got, expected, 1e-4)
