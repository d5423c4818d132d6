"""Floating-point storage types, bf16 among them, on plain NumPy arrays."""

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

# NumPy has no bf16, so an array of uint16 stands for one.
STORAGE: dict[str, np.dtype[Any]] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(np.uint16),
}
EPSILON = {"f64": 2.0**-52, "f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-7}


def type_of(array: Array) -> str:
    return next(name for name, dtype in STORAGE.items() if dtype == array.dtype)


def store(values: npt.ArrayLike, dtype: str) -> Array:
    """Rounds numbers to the nearest of `dtype`."""
    if dtype != "bf16":
        return np.asarray(values, STORAGE[dtype])
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.asarray((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, np.uint16)


def load(array: Array) -> Array:
    """The numbers in a stored array, in a type that NumPy computes with."""
    if array.dtype == STORAGE["bf16"]:
        return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    return array
