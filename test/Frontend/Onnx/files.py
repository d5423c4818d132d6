# Models as users save them, damaged ones, and those past a limit.
# RUN: %pytest %s

import subprocess

import numpy as np
import onnx
import pytest
from models import Compiled, parse, save, tool
from onnx import helper

from harness.abi import KernelError
from harness.graphs import CompileError

W = np.arange(2048, dtype=np.float32).reshape(2, 1024)
ADD = "g (float[n,1,1024] x) => (float[] y) { y = Add(x, w) }"


def translate(path):
    return tool("attn-translate", "--import-onnx", path)


def assert_refused(model, folder, message):
    out = folder / "out.mlir"
    with pytest.raises(CompileError, match=message):
        tool("attn-translate", "--import-onnx", save(model, folder), "-o", out)
    assert not out.exists()


@pytest.fixture
def external(tmp_path):
    """A model whose weights lie beside it, after those of an unused tensor."""
    path = tmp_path / "inner" / "model.onnx"
    path.parent.mkdir()
    onnx.save(parse(ADD, unused=-W, w=W), path, save_as_external_data=True, location="weights")
    return path


def relocate(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[1].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_attn_run_keeps_names_and_reads_external_weights(external, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, 1, 1024), np.float32))
    tool("attn-run", external, "-i", f"x={tmp_path}/x.npy", "-o", tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), [W + 1] * 3)


def test_download_cache_of_links(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (tmp_path / "snapshot" / name).symlink_to(external.parent / name)
    assert translate(tmp_path / "snapshot" / "model.onnx") == translate(external)


@pytest.mark.parametrize("shared", [["weights"], ["model.onnx"], ["model.onnx", "weights"]])
def test_download_cache_with_a_shared_store(shared, external, tmp_path):
    """Files link into the model's `blobs`, and large ones from there into those of all models."""
    expected = translate(external)
    snapshot = tmp_path / "model" / "snapshots" / "0" / "onnx"
    for folder in (snapshot, tmp_path / "model" / "blobs"):
        folder.mkdir(parents=True)
    for i, name in enumerate(["model.onnx", "weights"]):
        blob = tmp_path / "model" / "blobs" / str(i)
        (snapshot / name).symlink_to(f"../../../blobs/{i}")
        if name in shared:
            (tmp_path / "blobs" / str(i)).mkdir(parents=True)
            blob.symlink_to(f"../../blobs/{i}/data")
        (external.parent / name).rename(blob.resolve())
    assert translate(snapshot / "model.onnx") == expected

    (snapshot / "weights").unlink()
    (snapshot / "weights").symlink_to(tmp_path / "other")
    (tmp_path / "other").write_bytes(2 * W.tobytes())
    assert_refused(snapshot / "model.onnx", tmp_path, "link that leaves")
    assert_refused(
        relocate(snapshot / "model.onnx", location="../../../blobs/1"), tmp_path, "outside the"
    )


def test_inputs_with_default_values(tmp_path):
    model = parse(ADD.replace("(float", "(float[k,1024] w, float", 1), w=W)
    x, w = np.ones((1, 1, 1024), np.float32), -W[:1]
    for name, array in {"x": x, "w": w}.items():
        np.save(tmp_path / f"{name}.npy", array)
    for more, expected in [([], x + W), ([f"w={tmp_path}/w.npy", "--check"], x + w)]:
        tool("attn-run", save(model, tmp_path), "-o", tmp_path, "-i", tmp_path / "x.npy", *more)
        np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected, strict=True)
    fed = Compiled(model, tmp_path, "--feed=w")({"x": x, "w": w})
    np.testing.assert_array_equal(fed["y"], x + w, strict=True)
    with pytest.raises(CompileError, match="no input is named 'v'"):
        Compiled(model, tmp_path, "--feed=v")


def test_attn_run_takes_and_gives_unsigned_bytes(tmp_path):
    model = parse(
        "g (uint8[n] x, uint8 k) => (uint8[] y, bool[] z) { y = Add(x, k) z = Less(x, k) }"
    )
    np.save(tmp_path / "x.npy", np.uint8([0, 50, 128, 255]))
    command = [
        "attn-run",
        save(model, tmp_path),
        "-o",
        tmp_path,
        "--check",
        "-i",
        tmp_path / "x.npy",
    ]
    tool(*command, "k=200")
    y, z = (np.load(tmp_path / f"{name}.npy") for name in "yz")
    np.testing.assert_array_equal(y, np.uint8([200, 250, 72, 199]), strict=True)
    assert z.tolist() == [True, True, True, False]
    with pytest.raises(CompileError, match="'-1' is neither a file nor a value of tensor<ui8>"):
        tool(*command, "k=-1")


def test_weight_paths_stay_in_the_folder(external, tmp_path):
    (external.parent / "weights").rename(tmp_path / "weights")
    assert_refused(external, tmp_path, "cannot read the weight file '.*inner/weights': No such")
    for location in ("../weights", str(tmp_path / "weights"), "sub/../../weights"):
        assert_refused(relocate(external, location=location), tmp_path, "outside the model's")
    (external.parent / "link").symlink_to(tmp_path / "weights")
    assert_refused(relocate(external, location="link"), tmp_path, "link that leaves")
    assert_refused(relocate(external, location="."), tmp_path, "not a regular file")


def test_weight_ranges(external, tmp_path):
    assert_refused(relocate(external, offset="8193"), tmp_path, "'weights' is truncated")
    assert_refused(relocate(external, offset="-1"), tmp_path, "not a number of bytes")
    assert_refused(relocate(external, offset="0", length="4"), tmp_path, "4 bytes .* needs 8192")


def test_damaged_files(tmp_path):
    path = tmp_path / "cut.onnx"
    whole = parse(ADD, w=W).SerializeToString()
    without_opsets = parse(ADD, w=W)
    del without_opsets.opset_import[:]
    for part in (b"", whole[:2], whole[:4000], whole[:-1], without_opsets.SerializeToString()):
        path.write_bytes(part)
        assert_refused(path, tmp_path, "cut.onnx: error: not a whole ONNX model")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(path, tmp_path, "Git LFS pointer")


def test_ways_of_saving_give_one_module(tmp_path):
    text = "g (float[n,1,1024] x) => (float[] y) { t = Add(x, w) y = Neg(t) }"
    clean = translate(save(parse(text, w=W), tmp_path))
    typed, listed, unsorted = (parse(text, w=W) for _ in range(3))
    typed.graph.initializer[0].CopyFrom(helper.make_tensor("w", 1, W.shape, W.ravel()))
    listed.graph.input.append(helper.make_tensor_value_info("w", 1, W.shape))
    unsorted.graph.node.reverse()
    for model in (typed, listed, unsorted):
        assert translate(save(model, tmp_path)) == clean


@pytest.mark.parametrize("size", [3, 50])
@pytest.mark.parametrize("raw", [False, True])
def test_weights_of_each_type(size, raw, tmp_path):
    types = [bool, np.uint8, np.int8, np.int16, np.int32, np.int64, np.float16, np.float32, float]
    numbers = np.arange(size * size).reshape(size, size) % 5
    casts = " ".join(f"y{i} = Cast<to=1>(w{i})" for i in range(len(types)))
    outputs = ", ".join(f"float[] y{i}" for i in range(len(types)))
    model = parse(f"g () => ({outputs}) {{ {casts} }}")
    arrays = [numbers.astype(dtype) for dtype in types]
    for i, w in enumerate(arrays):
        code = helper.np_dtype_to_tensor_dtype(w.dtype)
        data = w.tobytes() if raw else w.ravel()
        model.graph.initializer.append(helper.make_tensor(f"w{i}", code, w.shape, data, raw))
    for got, w in zip(Compiled(model, tmp_path)({}).values(), arrays, strict=True):
        np.testing.assert_array_equal(got, w)


def test_model_on_standard_input():
    done = subprocess.run(
        ["attn-compile", "-", "--emit=graph", "-o", "-"],
        input=parse(ADD, w=W).SerializeToString(),
        capture_output=True,
        check=True,
    )
    assert b"func.func @model(" in done.stdout


def test_unsupported_operators_are_listed_together(tmp_path):
    model = parse("""g (float[4] x) => (float[] y) {
        [first] a = NonZero(x) [second] b = NonZero(x) c = own.Thing(x) y = Relu(x) }""")
    listing = "not supported:\n  NonZero: 'first', 'second'\n  own.Thing: 'c'\n"
    assert_refused(model, tmp_path, listing)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[sum] y = Add(x, z)", "model.onnx: error: Add 'sum': nothing computes 'z'"),
        ("y = Add(x, i)", "must have one type, but have f32 and i64"),
        ("y = Add(x)", "input 1 is missing"),
        ("y = Neg(x, x)", "at most 1 inputs"),
        ("y, z = Neg(x)", "has no output 1"),
        ("y = Neg(z) z = Neg(y)", "depends on its own output"),
        ("y = Neg(x) y = Abs(x)", "two nodes compute 'y'"),
        ("y = Softmax<axis=2>(x)", "no axis 2 among 2 dimensions"),
        ("y = Softmax<axis=1.0>(x)", "'axis' must have the type INT"),
        ("y = Softmax<temperature=2.0>(x)", "'temperature' is not supported"),
        ("y = Transpose<perm=[0,0]>(x)", "axis 0 is given twice"),
        ("y = MatMul(x, x)", "contracted sizes must be equal, but are 3 and 2"),
        ("y = Reshape(x, i)", "not from their data"),
        ("s = Constant<value_ints=[4,-1]>() y = Reshape(x, s)", "of 6 does not divide into 4"),
        ("s = Constant<value_int=2>() y = Gather(x, s)", "index 2 is outside a dimension of 2"),
        ("s = Constant<value_ints=[1073741824]>() y = ConstantOfShape(s)", "not a size from 0"),
        ("y = Cast<to=8>(x)", "data type STRING is not supported"),
        ('y = Einsum<equation="ij->k">(x)', "must be in an input"),
    ],
)
def test_malformed_nodes(body, message, tmp_path):
    model = parse(f"g (float[2,3] x, int64[2] i) => (float[] y) {{ {body} }}")
    assert_refused(model, tmp_path, message)


@pytest.mark.parametrize("opset", [10, 99])
def test_opsets(opset, tmp_path):
    assert_refused(parse(ADD, opset, w=W), tmp_path, f"has opset {opset}, and opsets 11 to")


def calls(depth, width):
    """Each function calls the next `width` times."""
    text = "g (float[n] x) => (float[] y) { y = own.f0(x) }"
    for level in range(depth):
        callee = f"own.f{level + 1}" if level + 1 < depth else "Neg"
        body = " ".join(f"t{i + 1} = {callee}(t{i})" for i in range(width))
        text += f'<domain: "own", opset_import: ["" : 18]> f{level} (t0) => (t{width}) {{ {body} }}'
    return parse(text)


def test_limits(tmp_path):
    assert translate(save(calls(24, 1), tmp_path)).count("arith.negf") == 1
    assert_refused(calls(25, 1), tmp_path, "nest more than 24 deep")
    assert_refused(calls(20, 8), tmp_path, "more than 100000 nodes")


def test_a_branch_that_names_decide(tmp_path):
    model = parse("""g (float[n] x, float[n] z) => (float[] y) {
        a = Shape(x) b = Shape(z) same = Equal(a, b)
        y = If(same) <then_branch = t () => (float[] r) { r = Neg(x) },
                      else_branch = e () => (float[] r) { r = Abs(z) }> }""")
    compiled, x = Compiled(model, tmp_path), np.float32([1, 2])
    assert compiled({"x": x, "z": x})["y"].tolist() == [-1, -2]
    with pytest.raises(KernelError, match="the sizes named 'n' must be equal"):
        compiled({"x": x, "z": x[:1]})


def test_function_attributes_and_constant_branches(tmp_path):
    model = parse("""
        g (float[n,3] x) => (float[] y) { t = own.leak(x) u = own.leak<slope=0.25>(t)
            width = Shape<start=1>(u) three = Constant<value_ints=[3]>() same = Equal(width, three)
            y = If(same) <then_branch = a () => (float[] r) { r = Add(u, u) },
                          else_branch = b () => (float[] r) { r = Neg(u) }> }
        <domain: "own", opset_import: ["" : 18]>
        leak <slope: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }""")
    result = Compiled(model, tmp_path)({"x": np.float32([[-8, 0, 8]])})
    np.testing.assert_array_equal(result["y"], [[-2, 0, 16]])
