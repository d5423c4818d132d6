# Quantised tensors and their products, against ONNX Runtime.
# RUN: %pytest %s

import ml_dtypes
import numpy as np
import pytest
from models import Compiled, save, tool
from onnx.reference import ReferenceEvaluator
from runtime import RANDOM, check, model_of, normal

from harness.graphs import CompileError

INTEGERS = [np.int8, np.uint8, np.uint16, ml_dtypes.int4, ml_dtypes.uint4]
FLOATS = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def draw(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.1, shape).astype(np.float32)


def test_each_integer_type_by_tensor_axis_and_block(tmp_path):
    # Rows of 37 begin in the middle of a byte, and end in a short block.
    layouts = [("", ()), ("<axis=0>", (6,)), ("<axis=1, block_size=16>", (6, 3))]
    body, arrays, outputs = "", {}, ""
    for i, dtype in enumerate(INTEGERS):
        for j, (how, shape) in enumerate(layouts):
            n = f"{i}{j}"
            arrays |= {f"s{n}": scales(*shape), f"z{n}": draw(dtype, *shape)}
            arrays[f"w{n}"] = draw(dtype, 6, 37)
            body += f"""q{n} = QuantizeLinear{how}(x, s{n}, z{n})
                back{n} = DequantizeLinear{how}(q{n}, s{n}, z{n})
                weight{n} = DequantizeLinear{how}(w{n}, s{n}, z{n}) """
            outputs += f"back{n} weight{n} "
    model = model_of("float[6,37] x", outputs + "q01 q12", body, **arrays)
    check(model, tmp_path, [{"x": normal(6, 37) * 3}], tolerance=0)


def test_every_8_bit_float(tmp_path):
    body, arrays, edges = "", {"one": np.float32(1)}, [np.inf, -np.inf, np.nan, 1e9, 464, 465]
    for i, dtype in enumerate(FLOATS):
        arrays |= {
            f"w{i}": np.arange(256, dtype=np.uint8).view(dtype),
            f"z{i}": np.zeros((), dtype),
        }
        body += f"""all{i} = DequantizeLinear(w{i}, one)
            q{i} = QuantizeLinear(x, one, z{i}) back{i} = DequantizeLinear(q{i}, one)
            r{i} = QuantizeLinear<saturate=0>(x, one, z{i})
            wide{i} = DequantizeLinear(r{i}, one) """
        numbers = arrays[f"w{i}"].astype(np.float32)
        ordered = np.unique(numbers[np.isfinite(numbers)])
        edges += [*ordered, *(ordered[1:] + ordered[:-1]) / 2, *ordered * 1.1]
    model = model_of("float[n] x", "all0 back0 wide0 all1 back1 wide1", body, **arrays)
    inputs = {"x": np.float32(edges)}
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, inputs)
    for got, wanted in zip(Compiled(model, tmp_path)(inputs).values(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_dynamic_quantisation(tmp_path):
    body = """q, s, z = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w, z, wz)
        scaled = ms.MatMulIntegerToFloat(q, w, s, ws, z, wz, bias)
        whole = ms.DynamicQuantizeMatMul(x, w, ws, wz, bias)"""
    arrays = {"w": draw(np.uint8, 40, 70), "wz": draw(np.uint8, 70), "ws": scales(70)}
    model = model_of("float[b,n,40] x", "q s z sums scaled whole", body, bias=normal(70), **arrays)
    samples = [normal(2, 9, 40), abs(normal(1, 1, 40)), 0 * normal(1, 2, 40)]
    check(model, tmp_path, [{"x": x} for x in samples])


def test_sums_of_bytes_are_exact_past_24_bits(tmp_path):
    a, w = draw(np.uint8, 3, 1100) | 0xF0, draw(np.int8, 1100, 5) | 0x70
    model = model_of(
        "uint8[n,1100] a",
        "y",
        "y = MatMulInteger(a, w, az, wz)",
        w=w,
        az=np.uint8(0),
        wz=np.int8(-128),
    )
    expected = a.astype(int) @ (w.astype(int) + 128)
    assert expected.min() > 2**25
    np.testing.assert_array_equal(Compiled(model, tmp_path)({"a": a})["y"], expected)


def test_a_product_of_bytes_with_no_columns(tmp_path):
    model = model_of("int8[2,5,3] a, int8[3,0] w", "y", "y = MatMulInteger(a, w)")
    feeds = {"a": draw(np.int8, 2, 5, 3), "w": draw(np.int8, 3, 0)}
    assert Compiled(model, tmp_path)(feeds)["y"].shape == (2, 5, 0)


def packed_product(name, bits, depth, zeros):
    """A MatMulNBits with blocks of 16, and its weights."""
    blocks = -(-depth // 16)
    arrays = {f"w{name}": draw(np.uint8, 70, blocks, 2 * bits), f"s{name}": scales(70 * blocks)}
    if zeros == "packed":
        arrays[f"z{name}"] = draw(np.uint8, 70, -(-blocks * bits // 8))
    elif zeros == "float":
        arrays[f"z{name}"] = abs(normal(70, blocks))
    rest = f', z{name}, "", bias' if zeros else ""
    node = f"ms.MatMulNBits<K={depth}, N=70, bits={bits}, block_size=16>"
    return f"{name} = {node}(x, w{name}, s{name}{rest}) ", arrays


def test_products_with_packed_weights(tmp_path):
    kinds = {"a": (4, ""), "b": (4, "packed"), "c": (4, "float"), "d": (8, "packed"), "e": (2, "")}
    parts = [packed_product(name, bits, 40, zeros) for name, (bits, zeros) in kinds.items()]
    arrays = {name: array for _, some in parts for name, array in some.items()}
    body = "".join(text for text, _ in parts)
    model = model_of("float[batch,n,40] x", " ".join(kinds), body, bias=normal(70), **arrays)
    check(model, tmp_path, [{"x": normal(2, 9, 40)}, {"x": normal(1, 1, 40)}])


def test_weights_stay_packed_and_one_op_dequantises_them(tmp_path):
    body, arrays = packed_product("y", 4, 64, "")
    path = save(model_of("float[n,64] x", "y", body, **arrays), tmp_path)
    assert tool("attn-translate", "--import-onnx", path).count("linalg.generic") == 1
    fused = tool("attn-compile", path, "--emit=fused", "-o", "-").splitlines()
    large = [line for line in fused if "dense_resource" in line]
    assert len(large) == 1 and large[0].endswith("tensor<70x4x8xi8>")


def test_gathers(tmp_path):
    body = """a = ms.GatherBlockQuantized<block_size=16>(nibbles, ids, s, z)
        b = ms.GatherBlockQuantized<block_size=16>(bytes, ids, s)
        c = ms.GatherBlockQuantized<block_size=16>(bytes, ids, s, pairs)
        d = ms.GatherBlockQuantized<block_size=16, bits=8>(wide, ids, s)
        e = ms.GatherBlockQuantized<block_size=16, gather_axis=1>(nibbles, ids, s)
        f = Gather(wide, inside)"""
    arrays = {"nibbles": draw(ml_dtypes.int4, 30, 48), "z": draw(ml_dtypes.int4, 30, 3)}
    arrays |= {"bytes": draw(np.uint8, 30, 24), "pairs": draw(np.uint8, 30, 2)}
    arrays |= {"wide": draw(np.uint8, 30, 48), "s": scales(30, 3)}
    model = model_of("int64[m,n] ids, int64[k] inside", "a b c d e f", body, **arrays)
    ids = np.array([[0, 29, -30, 7], [-1, 3, 48, -49]])
    check(model, tmp_path, [{"ids": ids, "inside": ids[0]}])


def as_stored(numbers):
    if "int4" not in numbers.dtype.name:
        return numbers
    fields = numbers.astype(np.uint8) & 15
    return fields[..., ::2] | (fields[..., 1::2] << 4)


def test_inputs_and_outputs_of_few_bits(tmp_path):
    """Rows of 4 bits come and go as bytes."""
    kinds = {"int4": ml_dtypes.int4, "uint4": ml_dtypes.uint4}
    kinds |= {"float8e4m3fn": FLOATS[0], "float8e5m2": FLOATS[1]}
    inputs = ", ".join(f"{name}[n,{'w' if name == 'uint4' else 6}] x{name}" for name in kinds)
    body = " ".join(
        f"""f{name} = DequantizeLinear(x{name}, s) q{name} = QuantizeLinear(f{name}, t, z{name})
        j{name} = Concat<axis=0>(x{name}, q{name})"""
        for name in kinds
    )
    zeros = {f"z{name}": np.zeros((), dtype) for name, dtype in kinds.items()}
    outputs = " ".join(f"f{name} j{name}" for name in kinds)
    model = model_of(inputs, outputs, body, s=np.float32(0.5), t=np.float32(0.25), **zeros)
    call = {
        f"x{name}": draw(ml_dtypes.int4, 20, 6).astype(int).astype(dtype)
        for name, dtype in kinds.items()
    }
    got = Compiled(model, tmp_path)({name: as_stored(x) for name, x in call.items()})
    for name, expected in zip(got, ReferenceEvaluator(model).run(None, call), strict=True):
        np.testing.assert_array_equal(got[name], as_stored(expected), name, strict=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = QuantizeLinear(s, s, z)", "a single number of 4 bits cannot be stored"),
        ("y = Add(w, w)", "INT4 is not supported here"),
        ("y = DequantizeLinear(x, s)", "f32 is no type of quantised numbers"),
        ("y = DequantizeLinear<axis=0>(w, x)", r"must have the shape \[2\]"),
        ("y = DequantizeLinear<block_size=4>(w, x)", "are 16 and 4"),
        ("y = ms.MatMulNBits<K=16, N=2, block_size=16, bits=3>(x, w8, s)", "2, 4 or 8"),
        ('y = ms.MatMulNBits<K=16, N=2, block_size=16>(x, w8, s, "", w8)', "'g_idx' is not"),
    ],
)
def test_errors(body, message, tmp_path):
    arrays = {"w": draw(ml_dtypes.int4, 2, 16), "z": draw(ml_dtypes.int4), "s": scales()}
    model = model_of("float[2,16] x", "y", body, w8=draw(np.uint8, 2, 1, 8), **arrays)
    with pytest.raises(CompileError, match=message):
        Compiled(model, tmp_path)
