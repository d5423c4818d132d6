"""Watches the temporary memory of a CPU kernel."""

import ctypes
import itertools
import math
from collections.abc import Callable
from ctypes import c_size_t, c_void_p

from harness import abi

Call = Callable[[abi.Context], object]


class _Heap:
    """An allocator that serves a number of requests, and refuses the rest."""

    def __init__(self, threads: int, requests: float = math.inf) -> None:
        self.total, self.refused, self._requests = 0, False, requests
        self.live: dict[int, object] = {}
        hooks = [
            ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_size_t)(self._allocate),
            ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(self._release),
        ]
        self._hooks = [ctypes.cast(hook, c_void_p) for hook in hooks]
        self.context = abi.Context(threads, None, *self._hooks)

    def _allocate(self, user: int, size: int, alignment: int) -> int | None:
        if self._requests == 0:
            self.refused = True
            return None
        self._requests -= 1
        self.total += size
        block = ctypes.create_string_buffer(size + alignment)
        address = ctypes.addressof(block) + -ctypes.addressof(block) % alignment
        self.live[address] = block
        return address

    def _release(self, user: int, address: int) -> None:
        del self.live[address]


def scratch_bytes(call: Call, threads: int) -> int:
    """All the memory that `call` asks of the context that it is given."""
    heap = _Heap(threads)
    call(heap.context)
    return heap.total


def refuse_each_allocation(call: Call, threads: int) -> None:
    """Whichever allocation fails, the call must say so and release the earlier ones."""
    for served in itertools.count():
        heap = _Heap(threads, served)
        try:
            call(heap.context)
        except abi.KernelError as error:
            assert "cannot allocate" in str(error), error
            assert heap.refused, "the kernel reported a failure that there was not"
        else:
            assert not heap.refused, f"the kernel ignored the failure of allocation {served}"
            return
        finally:
            assert not heap.live, "the kernel leaked"
