"""Lets a GPU's kernel be called on tensors that PyTorch keeps on the host."""

import ctypes
import math
from ctypes import byref
from typing import Any

from harness import abi
from harness.devices import Cuda


class Mirror:
    """An entry point that works on its own copies of the dense tensors of its first call.

    It copies them back after that call alone, so that later ones can be timed.
    """

    def __init__(self, device: Cuda, library: str, symbol: str) -> None:
        self._device, self._entry = device, abi.function(library, symbol)
        self._arguments: list[Any] = []

    def __call__(self, context: Any, *references: Any) -> Any:
        if self._arguments:
            return self._entry(context, *self._arguments)
        blocks = []
        for reference in references:
            tensor = abi.Tensor.from_buffer_copy(reference._obj)
            if tensor.rank:
                size = math.prod(tensor.shape) * abi.DTYPES[tensor.dtype].itemsize
                host, tensor.data = tensor.data, self._device.allocate(size)
                self._device.write(tensor.data, ctypes.string_at(host, size))
                blocks.append((host, tensor.data, size))
            self._arguments.append(byref(tensor))
        status = self._entry(context, *self._arguments)
        self._device.synchronize()
        for host, address, size in blocks:
            ctypes.memmove(host, self._device.read(address, size), size)
        return status
