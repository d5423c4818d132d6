"""What differs between array libraries: exporting, allocating, threads and streams."""

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np

from attnc._core import FloatBits

#: The floats that NumPy cannot export, each with the integers that stand for it, and its name.
_BOXED = {
    np.dtype(getattr(ml_dtypes, name)): (bits, name)
    for name, bits in [("bfloat16", "u2"), ("float8_e4m3fn", "u1"), ("float8_e5m2", "u1")]
}
_DLPACK_CUDA_DEVICES = (2, 13)
_DLPACK_DEFAULT_STREAM = 1
_DLPACK_VERSION = (1, 0)

_NO_GRADIENTS = (
    "a Kernel records nothing for autograd, but an input needs gradients; call it under "
    "torch.no_grad(), or train with attnc.jit or with attnc.compile(gradient=True)"
)


class Library:
    """Any library that speaks DLPack."""

    allocates_on_gpu = False

    def export(self, array: Any, stream: int | None) -> object:
        """What `_core.Call` takes for `array`. `stream` is None on the CPU."""
        if not hasattr(array, "__dlpack__"):
            return array
        options = {}
        device = getattr(array, "__dlpack_device__", None)
        if stream is not None and device and device()[0] in _DLPACK_CUDA_DEVICES:
            # The library makes our stream wait for its own work on the array.
            options["stream"] = stream or _DLPACK_DEFAULT_STREAM
        # Only a capsule with a version says whether it is read-only or a copy.
        try:
            return array.__dlpack__(max_version=_DLPACK_VERSION, **options)
        except TypeError:  # This is how DLPack says to serve older libraries.
            return array.__dlpack__(**options)

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        return np.empty(shape, dtype)

    def threads(self) -> int:
        """0 is OpenMP's count."""
        return 0

    @contextmanager
    def on_device_of(self, array: Any) -> Iterator[int]:
        """Makes the array's GPU current, and gives the stream to work on."""
        yield 0


class NumPy(Library):
    def export(self, array: Any, stream: int | None) -> object:
        if type(array).__dlpack__ is not np.ndarray.__dlpack__:
            return super().export(array, stream)
        boxed = _BOXED.get(array.dtype)
        return FloatBits(array.view(boxed[0]), boxed[1]) if boxed else array


class PyTorch(Library):
    allocates_on_gpu = True

    def __init__(self) -> None:
        import torch

        self._torch = torch
        # Several times as fast as `__dlpack__`, and we run on PyTorch's own stream.
        self._to_dlpack = torch.utils.dlpack.to_dlpack

    def export(self, array: Any, stream: int | None) -> object:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise NotImplementedError(_NO_GRADIENTS)
        if array.is_neg():
            raise ValueError("a lazily negated tensor cannot be shared; call resolve_neg() on it")
        return self._to_dlpack(array)

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        # PyTorch parses sizes faster one by one than as a tuple.
        return like.new_empty(*shape or [()], dtype=getattr(self._torch, dtype))

    def threads(self) -> int:
        # One OpenMP runtime serves both, so a team of the same size reuses PyTorch's threads.
        count: int = self._torch.get_num_threads()
        return count

    @contextmanager
    def on_device_of(self, array: Any) -> Iterator[int]:
        if not array.is_cuda:
            yield 0  # `_core.Call` refuses it by name.
            return
        with self._torch.cuda.device(array.device):
            yield self._torch.cuda.current_stream().cuda_stream


class _Libraries(dict[type, Library]):
    def __missing__(self, kind: type) -> Library:
        torch = sys.modules.get("torch")
        if torch and issubclass(kind, torch.Tensor):
            return self.setdefault(kind, PyTorch())
        return self.setdefault(kind, NumPy() if issubclass(kind, np.ndarray) else Library())


#: The library of each type of array.
LIBRARIES = _Libraries()


def to_array(value: Any, dtype: str, name: str) -> Any:
    """A number as an array of rank 0. Anything else is left to be exported as an array."""
    if not isinstance(value, (int, float, np.generic)):
        return value
    if "float" in dtype:
        return np.array(value, dtype)
    if dtype == "bool" and isinstance(value, (bool, np.bool_)):
        return np.array(value)
    if dtype != "bool" and isinstance(value, (int, np.integer)):
        return np.array(operator.index(value), dtype)
    raise TypeError(f"input '{name}' must be {dtype}, not {type(value).__name__}")
