"""Floating-point storage types, bf16 and fp8 among them, on plain NumPy arrays."""

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

# NumPy has no bf16, so an array of uint16 stands for one. An fp8 is a record of one byte.
STORAGE: dict[str, np.dtype[Any]] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(np.uint16),
    "f8E4M3FN": np.dtype([("f8E4M3FN", np.uint8)]),
    "f8E5M2": np.dtype([("f8E5M2", np.uint8)]),
}
EPSILON = {"f64": 2.0**-52, "f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-7}


def _count_up(fraction_bits: int, bias: int) -> Array:
    """What the codes from 0 to 127 would mean if none were infinite or NaN."""
    exponent, fraction = np.divmod(np.arange(128), 1 << fraction_bits)
    significand = fraction / (1 << fraction_bits) + (exponent > 0)
    return np.asarray(significand * 2.0 ** (exponent.clip(1) - bias))


#: For each fp8 its steps, and what the last codes mean instead. Overflow gives the first of those.
FLOAT8 = {
    "f8E4M3FN": (_count_up(3, 7), [np.nan]),
    "f8E5M2": (_count_up(2, 15), [np.inf, np.nan, np.nan, np.nan]),
}


def _store_float8(values: Array, dtype: str) -> Array:
    steps, specials = FLOAT8[dtype]
    middles = (steps[1:] + steps[:-1]) / 2
    below, above = (np.searchsorted(middles, np.abs(values), side) for side in ("left", "right"))
    codes = np.where(below % 2 == 0, below, above).clip(0, 128 - len(specials))
    codes = np.where(np.isnan(values), 127, codes) | np.signbit(values) << 7
    return np.asarray(codes, np.uint8).view(STORAGE[dtype])


def _load_float8(array: Array) -> Array:
    steps, specials = FLOAT8[type_of(array)]
    numbers = np.concatenate([steps[: -len(specials)], specials])
    return np.asarray(np.concatenate([numbers, -numbers])[array.view(np.uint8)], np.float32)


def type_of(array: Array) -> str:
    return next(name for name, dtype in STORAGE.items() if dtype == array.dtype)


def store(values: npt.ArrayLike, dtype: str) -> Array:
    """Rounds numbers to the nearest of `dtype`."""
    if dtype in FLOAT8:
        return _store_float8(np.asarray(values, np.float64), dtype)
    if dtype != "bf16":
        return np.asarray(values, STORAGE[dtype])
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.asarray((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, np.uint16)


def load(array: Array) -> Array:
    """The numbers in a stored array, in a type that NumPy computes with."""
    if array.dtype == STORAGE["bf16"]:
        return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    return _load_float8(array) if array.dtype.names else array
