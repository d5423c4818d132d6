# Arithmetic on dynamic shapes, compared with the onnx package's reference.
# RUN: %pytest %s

import numpy as np
import pytest
from models import (
    Compiled,
    assert_matches_reference,
    draw_inputs,
    ints,
    model_of,
    parse,
    save,
    tool,
)

from harness.abi import KernelError

END = 2**63 - 1


def test_chains_leave_only_views(tmp_path):
    chain = """shape = Shape(x) b = Gather(shape, first) n = Gather(shape, second)
        bn = Mul(b, n) rows = Concat<axis=0>(bn, rest) flat = Reshape(x, rows)
        inferred = Equal(rows, rest) ones = Where(inferred, second, rows) same = Expand(flat, ones)
        heads = Concat<axis=0>(b, n, rest, eight) $ = Reshape(same, heads)"""
    arrays = {"first": ints(0), "second": ints(1), "rest": ints(-1), "eight": ints(8)}
    path = save(
        model_of("float[b,n,32] x, float[2,2] w", [chain, "$ = MatMul(w, w)"], **arrays), tmp_path
    )
    text = tool("attn-translate", "--import-onnx", path)
    assert "-> (tensor<?x?x4x8xf32>" in text
    ops = {word for word in text.split() if word.startswith(("tensor.", "linalg.", "attn."))}
    assert ops - {"attn.require", "attn.matmul"} == {
        "tensor.dim",
        "tensor.collapse_shape",
        "tensor.expand_shape",
    }


def test_slices(tmp_path):
    bounds = [(1, END, 1), (0, -1, 1), (-3, END, 2), (2, 6, 3), (-1, -END, -1), (5, 1, -2)]
    arrays = {"axis": ints(1), "zero": ints(0)}
    for i, numbers in enumerate(bounds):
        arrays |= {f"{name}{i}": ints(n) for name, n in zip("abc", numbers, strict=True)}
    nodes = [f"$ = Slice(x, a{i}, b{i}, axis, c{i})" for i in range(len(bounds))]
    nodes.append("m = Shape<end=1>(x) back = Neg(m) $ = Slice(x, back, b0, axis)")
    model = model_of("float[m,n] x", nodes, **arrays)
    sizes = [{"m": m, "n": n} for m in (1, 3) for n in (0, 1, 2, 4, 9)]
    assert_matches_reference(model, Compiled(model, tmp_path), sizes)


def test_reshapes(tmp_path):
    shapes = [["m", "n", "rest"], ["n", "m", "rest"], ["rest"], ["one", "rest", "four", "one"]]
    shapes += [["four", "rest", "n"], ["m", "two", "three", "n", "two"], ["rest", "eight"]]
    nodes = [
        f"s{i} = Concat<axis=0>({', '.join(s)}) $ = Reshape(x, s{i})" for i, s in enumerate(shapes)
    ]
    nodes[0] = "m = Shape<end=1>(x) n = Shape<start=2,end=3>(x) " + nodes[0]
    numbers = {"one": 1, "two": 2, "three": 3, "four": 4, "eight": 8, "rest": -1}
    model = model_of("float[m,6,n,1,2] x", nodes, **{k: ints(n) for k, n in numbers.items()})
    compiled = Compiled(model, tmp_path)
    assert_matches_reference(model, compiled, [{"m": 2, "n": 3}, {"m": 1, "n": 4}])
    with pytest.raises(KernelError, match=r"Reshape 'y6': .* 36 does not divide into 8"):
        compiled(draw_inputs(model, {"m": 1, "n": 3}))


def test_ranges_splits_and_pads(tmp_path):
    nodes = [
        "shape = Shape(x) n = Squeeze(shape) $ = Range(two, n, three)",
        "down = Neg(three) $ = Range(n, two, down)",
        "f = Cast<to=1>(n) $ = Range(half, f, half)",
        "head, $ = Split<num_outputs=2>(x)",
        "amounts = Concat<axis=0>(shape, less) $ = Pad(x, amounts, half)",
        "root = Sqrt(f) $ = Div(x, root)",
    ]
    arrays = {"two": np.int64(2), "three": np.int64(3), "half": np.float32(0.5), "less": ints(1)}
    model = model_of("float[n] x", nodes, **arrays)
    assert_matches_reference(model, Compiled(model, tmp_path), [{"n": n} for n in (2, 5, 12)])


def test_assumptions_are_checked_at_each_call(tmp_path):
    nodes = ["n = Shape(x) part = Slice(table, zero, n) $ = Add(part, x)", "$ = Add(x, z)"]
    arrays = {"table": np.ones(100, np.float32), "zero": ints(0)}
    compiled = Compiled(model_of("float[n] x, float[m] z", nodes, **arrays), tmp_path)
    for sizes, message in [
        ((101, 101), r"Add 'y0': sizes that are broadcast .* 100 and x\[0\] = 101"),
        ((4, 3), r"Add 'y1': .* x\[0\] = 4 and z\[0\] = 3"),
    ]:
        with pytest.raises(KernelError, match=message):
            compiled({k: np.ones(n, np.float32) for k, n in zip("xz", sizes, strict=True)})


def test_sizes_that_stand_for_others_at_the_call(tmp_path):
    nodes = ["s = Shape(z) less = Sub(s, one) $ = Reshape(x, less)"]
    compiled = Compiled(model_of("float[m,n] x, bool[a,b] z", nodes, one=ints(1)), tmp_path)
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    for target, shape in [
        ((3, 8), (3, 8)),
        ((0, -1), (4, 6)),
        ((-1, 2), (12, 2)),
        ((4, 0), (4, 6)),
    ]:
        y = compiled({"x": x, "z": np.empty(np.add(target, 1), bool)})["y0"]
        np.testing.assert_array_equal(y, x.reshape(shape), strict=True)


def test_a_size_of_zero_in_the_input_copies_too(tmp_path):
    nodes = ["n = Shape<start=1>(x) s = Concat<axis=0>(n, rest) $ = Reshape(x, s)"]
    x = np.empty((3, 0), np.float32)
    model = model_of("float[m,n] x", nodes, rest=ints(-1))
    assert Compiled(model, tmp_path)({"x": x})["y0"].shape == (3, 0)
    (tmp_path / "products").mkdir()
    model = model_of("float[m,n] x", [*nodes, "$ = MatMul(rest, rest)"], rest=ints(-1))
    with pytest.raises(KernelError, match="Reshape 'y0': the input is empty"):
        Compiled(model, tmp_path / "products")({"x": x})


def test_sizes_wrap_in_32_bits(tmp_path):
    nodes = ["s = Shape(x) n = Cast<to=6>(s) square = Mul(n, n) $ = Cast<to=7>(square)"]
    nodes += ["$ = Less(square, zero)", "wide = Cast<to=7>(square) $ = Add(wide, z)"]
    model = model_of("float[0,n] x, int64[2] z", nodes, zero=np.int32(0))
    results = Compiled(model, tmp_path)({"x": np.empty((0, 50000), np.float32), "z": ints(0, 0)})
    wrapped = [0, 50000**2 - 2**32]
    assert [y.tolist() for y in results.values()] == [wrapped, [False, True], wrapped]


def test_a_size_that_turns_out_to_be_one_is_no_dropped_unit(tmp_path):
    nodes = ["part = Gather<axis=2>(x, zero) $ = Neg(part)", "$ = Concat<axis=1>(x, w)"]
    model = model_of("float[m,n,1] x", nodes, zero=np.int64(0), w=np.ones((1, 2, 1), np.float32))
    assert_matches_reference(model, Compiled(model, tmp_path), [{"m": 1, "n": 5}])


@pytest.mark.parametrize("declared", ["1,3,1,5", "1,n,1,m"])
def test_dropping_a_later_unit_of_two(declared, tmp_path):
    text = f"g (float[{declared}] x) => (float[] y) {{ s = Squeeze(x, axes) y = Neg(s) }}"
    x = np.arange(15, dtype=np.float32).reshape(1, 3, 1, 5)
    y = Compiled(parse(text, axes=np.array([2])), tmp_path)({"x": x})["y"]
    np.testing.assert_array_equal(y, -x[:, :, 0], strict=True)
