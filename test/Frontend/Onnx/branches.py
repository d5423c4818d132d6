# An If that the call decides, against ONNX Runtime.
# RUN: %pytest %s
# RUN: %simulate TARGET=sm_80 %pytest %s -k left_out

import re

import numpy as np
import pytest
from models import Compiled, ints, save, tool
from runtime import assert_matches, branch, check, model_of, normal, run

from harness.abi import KernelError
from harness.graphs import CompileError


def test_a_merged_decoder(tmp_path):
    """The step's mask covers the past and one token, which no first call's sizes do."""
    step = """one = Reshape(x, single) $1 = Concat<axis=2>(past, one)
        kt = Transpose<perm=[0,1,3,2]>($1) s = MatMul(one, kt) t = Add(s, mask)
        w = Softmax(t) $0 = MatMul(w, $1)"""
    first = """$1 = Identity(x) kt = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, kt)
        t = Add(s, mask) w = Softmax(t) $0 = MatMul(w, x)"""
    body = branch("use_cache", "y, present", step, first)
    inputs = "float[b,2,n,16] x, float[b,2,p,16] past, float[b,1,1,k] mask, bool[1] use_cache"
    model = model_of(inputs, "y present", body, single=ints(0, 2, 1, 16))
    compiled = Compiled(model, tmp_path, "--require-fusion")
    for n, p, uses in [(7, 1, False), (7, 0, False), (1, 7, True), (1, 0, True)]:
        call = {"x": normal(2, 2, n, 16), "past": normal(2, 2, p, 16)}
        call["mask"] = normal(2, 1, 1, n + p * uses)
        call["use_cache"] = np.array([uses])
        assert_matches(compiled(call), run(model, call))
    with pytest.raises(KernelError, match="Reshape"):
        compiled(call | {"x": normal(2, 2, 3, 16), "use_cache": np.array(True)})
    with pytest.raises(KernelError, match=r"'use_cache' has shape \[2\]; expected \[\]"):
        compiled(call | {"use_cache": np.array([True, True])})
    told = tool("attn-compile", save(model, tmp_path), "--explain", "--inputs=use_cache=1")
    assert len(re.findall(r"ops .*matmul.*softmax", told)) == 2, told


def test_a_branch_that_is_left_out_checks_nothing(tmp_path):
    """It takes a last row, divides by a size and by data, and has a bad constant index."""
    risky = """row = Gather(x, last) size = Size(x) part = Div(ten, size) q = Div(part, d)
        far = Gather(table, nine) f = Cast<to=1>(q) g = Add(row, f) $0 = Mul(g, far)"""
    body = branch("c", "z", risky, "$0 = Cast<to=1>(d)") + " y = Add(z, z)"
    numbers = {"last": np.int64(-1), "ten": np.int64(10), "table": normal(70)}
    model = model_of("float[n] x, int64[m] d, int64[1] nine, bool c", "y", body, **numbers)
    taken = {"x": normal(3), "d": ints(1, 2), "nine": ints(9), "c": np.array(True)}
    left = {"x": normal(0), "d": ints(0), "nine": ints(99), "c": np.array(False)}
    compiled = check(model, tmp_path, [taken, left])
    for name in ("x", "d", "nine"):
        with pytest.raises(KernelError, match=r"Gather|Div"):
            compiled(taken | {name: left[name]})


def test_nested_branches_with_results_of_every_kind(tmp_path):
    """Static, constant, passed through, returned and read again, and deciding a shape."""
    inner = branch("d", "$0, $1", "$0 = Neg(x) $1 = Exp(s)", "$0 = Tile(x, two) $1 = Identity(s)")
    then = inner.replace("then", "yes").replace("else", "no").replace("yes_b", "then_b")
    then = then.replace("no_b", "else_b") + " $2 = Shape(x) $3 = Identity(s)"
    otherwise = "$0 = Identity(x) $1 = Identity(w) $2 = Identity(two) $3 = Identity(w)"
    body = branch("c", "a, b, count, e", then, otherwise)
    body += " f = Mul(b, e) h = ConstantOfShape(count)"
    inputs = "float[n] x, float[70] s, bool c, bool d"
    model = model_of(inputs, "a b f h", body, two=ints(2), w=normal(70))
    calls = [
        {"x": normal(3), "s": normal(70), "c": np.array(c), "d": np.array(d)}
        for c, d in [(True, True), (True, False), (False, True)]
    ]
    check(model, tmp_path, calls)


def test_sizes_decide(tmp_path):
    """The index lies outside whenever its branch is not taken."""
    body = "size = Size(x) long = Greater(size, four) "
    body += branch("long", "y", "$0 = Gather(x, ids)", "$0 = Concat<axis=0>(x, x)")
    model = model_of("float[n] x, int64[m] ids", "y", body, four=np.int64(4))
    check(model, tmp_path, [{"x": normal(n), "ids": ints(4, 0)} for n in (0, 3, 5)])


def test_names_that_are_wrong_do_not_matter(tmp_path):
    body = "a = Reshape(x, two) b = Reshape(z, three) "
    body += branch("c", "y", "$0 = Neg(a)", "$0 = Neg(b)")
    model = model_of("float[n] x, float[n] z, bool c", "y", body, two=ints(2), three=ints(3))
    check(model, tmp_path, [{"x": normal(2), "z": normal(3), "c": np.array(False)}])


def test_data_decides(tmp_path):
    body = "sum = ReduceSum<keepdims=0>(x) c = Greater(sum, zero) "
    body += branch("c", "y", "$0 = Exp(x)", "$0 = Neg(x)")
    model = model_of("float[n] x", "y", body, zero=np.float32(0))
    check(model, tmp_path, [{"x": np.float32([1, 2, last])} for last in (3, -4)])


def test_ranks_must_agree(tmp_path):
    body = branch("c", "y", "$0 = Neg(x)", "$0 = ReduceSum<keepdims=0>(x)")
    with pytest.raises(CompileError, match=r"If 'y'.*its branches give \[x\[0\]\] and \[\]"):
        Compiled(model_of("float[n] x, bool c", "y", body), tmp_path)
