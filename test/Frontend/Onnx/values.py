# Values at the edges of operators: wide integers, negative amounts, empty tensors and bad indices.
# RUN: %pytest %s
# RUN: %simulate TARGET=sm_80 %pytest %s -k 'bad_data or scans'

import numpy as np
import pytest
from models import TARGET, Compiled, ints, model_of, save, tool

from harness.abi import KernelError
from harness.graphs import CompileError


def run(model, folder, **inputs):
    return [y.tolist() for y in Compiled(model, folder)(inputs).values()]


def floats(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def test_integers_keep_their_digits(tmp_path):
    arrays = {"two": np.int64(2), "real": np.float32(2), "odd": np.int64(2**24 + 1)}
    for name, dtype, unit in [("s", np.int16, 10000), ("l", np.int64, 2**61)]:
        arrays |= {f"{name}{i}": dtype(n * unit) for i, n in enumerate([-3, 3, 1])}
    nodes = [
        "$ = Range(s0, s1, s2)",
        "$ = Range(l0, l1, l2)",
        "$ = Pow(x, two)",
        "$ = Pow(x, real)",
    ]
    nodes += ["$ = Pow(b, e)", "$ = Pow(f, odd)", "$ = ReduceMean(m)", "$ = ReduceL2(r)"]
    nodes += ["row = Reshape(x, shape) $ = MatMul(row, x)"]
    inputs = "int64[n] x, int64[k] b, int64[k] e, float[1] f, int32[2] m, int32[2] r"
    assert run(
        model_of(inputs, nodes, shape=ints(1, -1), **arrays),
        tmp_path,
        x=ints(94906267),
        b=ints(3, -3, -1, -1, 1, 2, 0),
        e=ints(39, 39, 2**40 + 1, -3, -3, -3, 0),
        f=np.float32([-1]),
        m=np.int32([2**31 - 1, 2**31 - 3]),
        r=np.int32([300000, 400000]),
    ) == [
        list(range(-30000, 30000, 10000)),
        list(range(-3 * 2**61, 3 * 2**61, 2**61)),
        [9007199515875289],
        [9007199515875289],
        [3**39, -(3**39), -1, -1, 1, 0, 1],
        [-1],
        [2**31 - 2],
        [500000],
        [9007199515875289],
    ]


def test_computed_amounts_crop_before_they_pad(tmp_path):
    nodes = [
        f'$ = Pad<mode="{mode}">(x, amounts)' for mode in ("wrap", "reflect", "edge", "constant")
    ]
    nodes[0] = "n = Shape(z) back = Neg(n) amounts = Concat<axis=0>(back, n) " + nodes[0]
    model = model_of("float[m] x, float[n] z", nodes, 19)
    assert run(model, tmp_path, x=floats(5), z=floats(2)) == [
        [3, 4, 5, 3, 4],
        [3, 4, 5, 4, 3],
        [3, 4, 5, 5, 5],
        [3, 4, 5, 0, 0],
    ]


def test_empty_tensors(tmp_path):
    nodes = ["$ = Pad(none, amounts, seven)", "$ = ScatterND(x, at, none)"]
    nodes += [
        "s = Shape(none) n = Squeeze(s) r = Range(zero, n, one) "
        "grid = Unsqueeze(r, last) $ = ScatterND(x, grid, none)"
    ]
    nodes += ["$ = Slice(none, start, start, last, last)"]
    arrays = {
        "amounts": ints(1, 2),
        "seven": np.float32(7),
        "last": ints(-1),
        "start": ints(-(2**63)),
    }
    arrays |= {"zero": np.int64(0), "one": np.int64(1)}
    model = model_of("float[m] x, float[n] none, int64[n,1] at", nodes, **arrays)
    results = run(model, tmp_path, x=floats(2), none=floats(0), at=np.empty((0, 1), np.int64))
    assert results == [[7, 7, 7], [1, 2], [1, 2], []]


def test_one_group_has_one_weight_before_opset_21(tmp_path):
    nodes = ["$ = GroupNormalization<num_groups=1, epsilon=0.0>(x, w, b)"]
    model = model_of("float[n,2,1] x", nodes, w=np.float32([3]), b=np.float32([1]))
    np.testing.assert_allclose(run(model, tmp_path, x=floats(1, 2, 1)), [[[[-2], [4]]]], rtol=1e-6)


def test_a_negative_position_counts_from_the_end(tmp_path):
    angles = {"cos": floats(3, 1), "sin": np.zeros((3, 1), np.float32)}
    model = model_of(
        "float[1,1,n,2] x, int64[1,n] p", ["$ = RotaryEmbedding(x, cos, sin, p)"], 23, **angles
    )
    assert run(model, tmp_path, x=floats(1, 1, 1, 2), p=ints(-1)[None]) == [[[[[3, 6]]]]]


#: Each takes indices from -3 to 2, but TensorScatter none below 0.
INDEXERS = {
    "Gather": "row = Reshape(i, last) $ = Gather(x, row)",
    "GatherElements": "$ = GatherElements(x, i)",
    "GatherND": "$ = GatherND(x, i)",
    "ScatterElements": "$ = ScatterElements(x, i, u)",
    "ScatterND": "row = Slice(x, zero, one) $ = ScatterND(x, i, row)",
    "RotaryEmbedding": "$ = RotaryEmbedding(head, x, x, i)",
    "TensorScatter": "cache = Unsqueeze(x, zero) rows = Slice(cache, zero, one, one) "
    "at = Reshape(i, last) $ = TensorScatter(cache, rows, at)",
}


@pytest.mark.parametrize("op", INDEXERS)
def test_bad_data_index(op, tmp_path):
    arrays = {
        "zero": ints(0),
        "one": ints(1),
        "last": ints(-1),
        "u": floats(1, 1),
        "head": floats(1, 1, 1, 4),
    }
    compiled = Compiled(
        model_of("float[n,2] x, int64[1,1] i", [INDEXERS[op]], 24, **arrays), tmp_path
    )
    for index in (3, -4, 2**32, -(2**63)):
        with pytest.raises(KernelError, match=f"{op} 'y0': .*(index|from) {index} "):
            compiled({"x": floats(3, 2), "i": ints(index)[None]})
    assert np.isfinite(compiled({"x": floats(3, 2), "i": ints(2)[None]})["y0"]).all()


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_bad_data_divisor(op, tmp_path):
    nodes = [f"$ = {op}(x, d)", f"m = Shape(x) n = Shape(z) $ = {op}(m, n)"]
    compiled = Compiled(model_of("int64[m] x, int64[m] d, int64[n] z", nodes), tmp_path)
    x, d = ints(7, -(2**63)), ints(2, -1)
    assert (
        compiled({"x": x, "d": d, "z": x})["y0"].tolist()
        == {"Div": [3, -(2**63)], "Mod": [1, 0]}[op]
    )
    with pytest.raises(KernelError, match=f"{op} 'y0': the divisor .*is 0"):
        compiled({"x": x, "d": ints(2, 0), "z": x})
    with pytest.raises(KernelError, match=f"{op} 'y1': the divisor is 0"):
        compiled({"x": x, "d": d, "z": ints()})


def test_bad_data_length(tmp_path):
    nodes = ['$ = Attention(x, x, x, "", "", "", n)']
    compiled = Compiled(model_of("float[1,1,t,16] x, int64[1] n", nodes, 24), tmp_path)
    for length in (-1, 4):
        with pytest.raises(KernelError, match=f"holds {length}, but there are 3 keys"):
            compiled({"x": floats(1, 1, 3, 16), "n": ints(length)})


def test_an_index_into_a_shape_is_checked(tmp_path):
    model = model_of("float[m,n] x", ["s = Shape(x) $ = Gather(s, at)"], at=ints(0, 2))
    with pytest.raises(CompileError, match="Gather 'y0': the index 2 is outside a dimension of 2"):
        Compiled(model, tmp_path)


def test_scans_and_scatters_visit_each_term_once(tmp_path):
    """Comparing each element with each term would not end."""
    nodes = [f"$ = CumSum<reverse={r}, exclusive={e}>(x, zero)" for r in (0, 1) for e in (0, 1)]
    nodes += ["i = Unsqueeze(at, last) $ = ScatterND(x, i, x)"]
    nodes += ['$ = ScatterElements<reduction="add">(x, at, x)']
    model = model_of("int64[n] x, int64[n] at", nodes, zero=np.int64(0), last=ints(-1))
    x = np.arange(2**21 if TARGET == "cpu" else 100)
    forward, backward = x.cumsum(), x[::-1].cumsum()[::-1]
    expected = [forward, forward - x, backward, backward - x, x[::-1], x + x[::-1]]
    results = Compiled(model, tmp_path)({"x": x, "at": x[::-1]})
    for got, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_results_that_start_from_the_same_zeros(tmp_path):
    nodes = [
        f"$ = {op}<keepdims=0>(x, last)" for op in ("ReduceSum", "ReduceL1", "ReduceSumSquare")
    ]
    model = model_of("float[m,n] x", nodes, last=ints(-1))
    assert run(model, tmp_path, x=-floats(1, 2)) == [[-3], [3], [5]]


def test_a_scatter_does_not_write_to_a_broadcast(tmp_path):
    nodes = ["t = Neg(x) s = Shape(z) wide = Expand(t, s) $ = ScatterElements(wide, at, u)"]
    model = model_of("float[m] x, float[n] z, int64[1] at", nodes, u=np.float32([9]))
    assert run(model, tmp_path, x=floats(1), z=floats(3), at=ints(1)) == [[-1, 9, -1]]


def test_einsum_multiplies_two_at_a_time(tmp_path):
    nodes = ['$ = Einsum<equation="ij,kl,jk->il">(a, b, c)']
    path = save(model_of("float[n,n] a, float[n,n] b, float[n,n] c", nodes), tmp_path)
    fused = tool("attn-compile", path, "--emit=fused", "-o", "-")
    assert fused.count("attn.product ") == 2
    assert "reduction" not in fused
