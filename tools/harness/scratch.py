"""Measures the temporary memory of a CPU kernel."""

import ctypes
from collections.abc import Callable
from ctypes import c_size_t, c_void_p

from harness import abi


def scratch_bytes(call: Callable[[abi.Context], object], threads: int) -> int:
    """All the memory that `call` asks of the context that it is given."""
    blocks = []
    total = 0

    def allocate(user: int, size: int, alignment: int) -> int:
        nonlocal total
        total += size
        blocks.append(ctypes.create_string_buffer(size + alignment))
        address = ctypes.addressof(blocks[-1])
        return address + -address % alignment

    hooks = [
        ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_size_t)(allocate),
        ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(lambda user, block: None),
    ]
    call(abi.Context(threads, None, *(ctypes.cast(hook, c_void_p) for hook in hooks)))
    return total
