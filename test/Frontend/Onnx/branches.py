# An If that the call decides, against ONNX Runtime.
# RUN: %pytest %s

import numpy as np
import pytest
from models import Compiled, ints
from runtime import assert_matches, check, model_of, normal, run

from harness.abi import KernelError
from harness.graphs import CompileError


def branch(condition, outputs, then, otherwise):
    """Each branch calls its results $0, $1, ..."""
    graphs = []
    for name, body in (("then", then), ("else", otherwise)):
        results = ", ".join(f"float[] {name}{i}" for i in range(len(outputs.split(","))))
        graphs.append(f"{name}_branch = {name} () => ({results}) {{ {body.replace('$', name)} }}")
    return f"{outputs} = If({condition}) <{', '.join(graphs)}>"


def untyped(model):
    for attribute in model.graph.node[-1].attribute:
        for output in attribute.g.output:
            output.ClearField("type")
    return model


def test_a_merged_decoder(tmp_path):
    """Only the first call's branch fits the mask, and only the other insists on one token."""
    step = """one = Reshape(x, single) $1 = Concat<axis=2>(past, one)
        kt = Transpose<perm=[0,1,3,2]>($1) s = MatMul(one, kt) w = Softmax(s) $0 = MatMul(w, $1)"""
    first = """$1 = Identity(x) kt = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, kt)
        t = Add(s, mask) w = Softmax(t) $0 = MatMul(w, x)"""
    body = branch("use_cache", "y, present", step, first)
    inputs = "float[b,2,n,16] x, float[b,2,p,16] past, float[b,1,1,k] mask, bool[1] use_cache"
    model = untyped(model_of(inputs, "y present", body, single=ints(0, 2, 1, 16)))
    compiled = Compiled(model, tmp_path, "--require-fusion")
    for n, p, uses in [(7, 1, False), (7, 0, False), (1, 7, True), (1, 0, True)]:
        call = {"x": normal(2, 2, n, 16), "past": normal(2, 2, p, 16)}
        call["mask"] = normal(2, 1, 1, n + p * uses)
        expected = run(model, call | {"use_cache": np.array([uses])})
        assert_matches(compiled(call | {"use_cache": np.array(uses)}), expected)
    with pytest.raises(KernelError, match="Reshape"):
        compiled(call | {"x": normal(2, 2, 3, 16), "use_cache": np.array(True)})


def test_sizes_decide(tmp_path):
    """The index lies outside whenever its branch is not taken."""
    body = "size = Size(x) long = Greater(size, four) "
    body += branch("long", "y", "$0 = Gather(x, ids)", "$0 = Concat<axis=0>(x, x)")
    model = untyped(model_of("float[n] x, int64[m] ids", "y", body, four=np.int64(4)))
    check(model, tmp_path, [{"x": normal(n), "ids": ints(4, 0)} for n in (0, 3, 5)])


def test_data_decides(tmp_path):
    body = "sum = ReduceSum<keepdims=0>(x) c = Greater(sum, zero) "
    body += branch("c", "y", "$0 = Exp(x)", "$0 = Neg(x)")
    model = untyped(model_of("float[n] x", "y", body, zero=np.float32(0)))
    check(model, tmp_path, [{"x": np.float32([1, 2, last])} for last in (3, -4)])


def test_ranks_must_agree(tmp_path):
    body = branch("c", "y", "$0 = Neg(x)", "$0 = ReduceSum<keepdims=0>(x)")
    with pytest.raises(CompileError, match=r"If 'y'.*its branches give \[x\[0\]\] and \[\]"):
        Compiled(model_of("float[n] x, bool c", "y", body), tmp_path)
