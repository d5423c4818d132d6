"""The structures of attn/Runtime.h."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.arrays import STORAGE

MAX_RANK = 8

DTYPE_CODES: dict[np.dtype[Any], int] = {
    np.dtype(name): code
    for code, name in enumerate(["f4", "f2", "u2", "f8", "?", "i1", "i2", "i4", "i8", "u1"], 1)
} | {STORAGE["f8E4M3FN"]: 11, STORAGE["f8E5M2"]: 12}
DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("sizes", ctypes.c_int64 * MAX_RANK),
        ("strides", ctypes.c_int64 * MAX_RANK),
    )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes[: self.rank])


class Context(ctypes.Structure):
    _fields_ = (
        ("threads", ctypes.c_int32),
        ("parallel_for", ctypes.c_void_p),
        ("allocate", ctypes.c_void_p),
        ("release", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
        ("user", ctypes.c_void_p),
    )


class Status(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int32), ("message", ctypes.c_char * 252))

    def check(self) -> None:
        if self.code:
            raise KernelError(self.message.decode())


class KernelError(Exception):
    """A kernel returned a status other than success."""


def describe(
    address: int, dtype: np.dtype[Any], sizes: Sequence[int], strides: Sequence[int]
) -> Tensor:
    return Tensor(address, DTYPE_CODES[dtype], len(sizes), tuple(sizes), tuple(strides))


def function(library: str, symbol: str) -> Any:
    """A kernel's entry point, to be called with a reference to each structure."""
    entry = ctypes.CDLL(library)[symbol]
    entry.restype = Status
    return entry
