"""attn.quantize and attn.dequantize for builder.py, each with its NumPy twin."""

from collections.abc import Sequence

import numpy as np

from harness.arrays import FLOAT8, Array, load, store
from harness.builder import Dims, Value, names, types

#: The lowest and the highest number of each format that takes scales.
RANGES = {
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int4": (-8, 7),
    "uint4": (0, 15),
    "f8E4M3FN": (-448, 448),
    "f8E5M2": (-57344, 57344),
}
#: So many numbers take so many bytes.
UNITS = {"int4": (2, 1), "uint4": (2, 1), "q8_0": (32, 34), "q4_0": (32, 18)}
FORMATS = [*RANGES, "q8_0", "q4_0"]

Block = Sequence[int]


def _cut(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _join(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _spread(table: Array, shape: tuple[int, ...]) -> Array:
    """An element for each of `shape`, from one for each block."""
    table = table.reshape((1,) * (len(shape) - table.ndim) + table.shape)
    for axis, size in enumerate(shape):
        table = table.repeat(size // max(table.shape[axis], 1), axis)
    return table


def _fold_blocks(fold: np.ufunc, x: Array, block: Block) -> Array:
    for axis, size in zip(range(x.ndim - len(block), x.ndim), block, strict=True):
        parts = (x.shape[axis] // size, size) if size else (1, x.shape[axis])
        x = fold.reduce(
            x.reshape(*x.shape[:axis], *parts, *x.shape[axis + 1 :]), axis + 1, initial=0
        )
    return x


def _zero_points(name: str, zero: Array) -> Array:
    return zero.astype(np.uint8) if zero.dtype.kind == "i" and name[0] == "u" else zero


def unpack(name: str, numbers: Array) -> Array:
    """The numbers that a format's bytes mean, with the scales that are among them applied."""
    if numbers.dtype.kind == "f":
        return numbers
    data = np.ascontiguousarray(numbers).view(np.uint8)
    if name in FLOAT8:
        return load(data.view(store(0, name).dtype))
    if name in ("int8", "uint8"):
        return data.view(name).astype(np.float32)
    if name in ("int4", "uint4"):
        fields = _join(np.stack([data % 16, data // 16], -1)).astype(np.float32)
        return fields - 16 * (fields > RANGES[name][1]).astype(np.float32)
    units = _cut(data, UNITS[name][1])
    scales, rest = units[..., :2].copy().view("<f2").astype(np.float32), units[..., 2:]
    if name == "q8_0":
        return _join(scales * rest.view(np.int8))
    return _join(scales * (np.concatenate([rest % 16, rest // 16], -1).astype(np.int8) - 8))


def _pack_units(name: str, x: Array) -> Array:
    units = _cut(x.astype(np.float32), 32)
    extremes = np.take_along_axis(units, np.abs(units).argmax(-1, keepdims=True), -1)
    scales = np.abs(extremes) / np.float32(127) if name == "q8_0" else (extremes + 0) / -8
    steps = np.nan_to_num(units * np.where(scales == 0, 0, 1 / scales))
    if name == "q8_0":
        rest = np.trunc(steps.astype(np.float64) + np.copysign(0.5, steps)).astype(np.int8)
    else:
        fields = np.minimum(steps + np.float32(8.5), 15).astype(np.uint8)
        rest = (fields[..., :16] + 16 * fields[..., 16:]).view(np.int8)
    return _join(np.concatenate([scales.astype("<f2").view(np.int8), rest], -1))


def _divide(x: Array, scales: Array) -> Array:
    return np.asarray(x / np.where(scales == 0, 1, scales).astype(x.dtype))


def pack(name: str, x: Array, scale: Array | None = None, zero: Array | None = None) -> Array:
    """The bytes for `x`, or the fp8 numbers as floats."""
    if name not in RANGES:
        return _pack_units(name, x)
    steps = x if scale is None else _divide(x, _spread(scale, x.shape))
    if name in FLOAT8:
        return load(store(steps.clip(*RANGES[name]), name))
    steps = np.where(np.isnan(steps), 0, steps)
    if zero is not None:
        shift = _spread(_zero_points(name, zero), x.shape).astype(x.dtype)
        steps = (np.rint(steps) if zero.dtype.kind == "i" else steps) + shift
    numbers = np.rint(steps).clip(*RANGES[name]).astype(np.int32)
    if name in UNITS:
        numbers = numbers[..., ::2] % 16 + 16 * numbers[..., 1::2]
    return np.asarray(numbers.astype(np.int8))


def _resize(name: str, dims: Dims, packs: bool) -> list[int | str]:
    if name not in UNITS:
        return list(dims)
    before, after = UNITS[name] if packs else UNITS[name][::-1]
    return [*dims[:-1], int(dims[-1]) // before * after]


def _spell(scale: Value | None, zero: Value | None, block: Block | None) -> str:
    parts = {"scale": scale, "zero": zero, "block": None if block is None else list(block)}
    return " ".join(f"{word} {x}" for word, x in parts.items() if x is not None)


def storage_of(name: str) -> str:
    return name if name in FLOAT8 else "i8"


def dequantize(
    name: str,
    numbers: Value,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    dtype: str = "f32",
    block: Block | None = None,
) -> Value:
    def twin(data: Array, *tables: Array) -> Array:
        x = unpack(name, data)
        if zero:
            x = x - _spread(_zero_points(name, tables[-1]), x.shape)
        return x * _spread(tables[0], x.shape) if scale else x

    operands = [x for x in (numbers, scale, zero) if x]
    text = f"attn.dequantize {name} {numbers} {_spell(scale, zero, block)}"
    dims = _resize(name, numbers.shape, packs=False)
    return Value(f"{text} : ({types(operands)}) -> $", dims, dtype, twin, *operands)


def _as_declared(array: Array, x: Value) -> Array:
    """Quantising starts from what the graph's types hold, in the exact oracle too."""
    return load(store(array, x.dtype)).astype(np.float32) if x.is_float else array


def quantize(
    name: str,
    x: Value,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    block: Block | None = None,
) -> Value:
    """By the given scales, or by those of llama.cpp's formats."""
    operands = [y for y in (x, scale, zero) if y]

    def twin(*arrays: Array) -> Array:
        own = list(map(_as_declared, arrays, operands))
        return pack(name, own[0], own[1] if scale else None, own[-1] if zero else None)

    text = f"attn.quantize {name} {x} {_spell(scale, zero, block)} : ({types(operands)}) -> $"
    return Value(text, _resize(name, x.shape, packs=True), storage_of(name), twin, *operands)


def count_blocks(dims: Dims, block: Block) -> list[int | str]:
    sizes = [1] * (len(dims) - len(block)) + list(block)
    return [
        1 if size == 0 else n // size if isinstance(n, int) else n if size == 1 else f"{n}/{size}"
        for n, size in zip(dims, sizes, strict=True)
    ]


def quantize_blocks(
    name: str, x: Value, block: Block, scale_type: str = "f32", zero_type: str = ""
) -> list[Value]:
    """The numbers, the scales that it finds, and with `zero_type` the zero points."""
    lowest, highest = RANGES[name]

    def run(array: Array) -> list[Array]:
        array = _as_declared(array, x)
        if not zero_type:
            scales = load(store(_fold_blocks(np.maximum, abs(array), block) / highest, scale_type))
            return [pack(name, array, scales), scales]
        low, high = (_fold_blocks(fold, array, block) for fold in (np.minimum, np.maximum))
        scales = load(store((high - low) / (highest - lowest), scale_type))
        zeros = (np.rint(np.nan_to_num(-_divide(low, scales))) + lowest).clip(lowest, highest)
        zeros = zeros.astype(np.int32).astype(np.int8) if zero_type == "i8" else zeros
        return [pack(name, array, scales, zeros), scales, zeros]

    numbers = Value("", _resize(name, x.shape, True), storage_of(name), lambda a: run(a)[0], x)
    dims = count_blocks(x.shape, block)
    results = [numbers, Value("", dims, scale_type, lambda _, a: run(a)[1], numbers, x)]
    if zero_type:
        results.append(Value("", dims, zero_type, lambda _, a: run(a)[2], numbers, x))
    how = f"{'asymmetric' if zero_type else 'symmetric'} block {list(block)}"
    signature = f"({x.type}) -> ({types(results)})"
    numbers.text = f"{names(results)} = attn.quantize {name} {x} {how} : {signature}"
    return results
