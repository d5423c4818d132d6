"""Where kernels run: this CPU, an emulated one, or a CUDA device."""

import ctypes
import mmap
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from harness import abi

MAP_NORESERVE = 0x4000


class Device(ABC):
    """Memory named by addresses, and a way to call a kernel on it."""

    #: Whether kernels read scalar arguments from this process and not from `allocate`.
    separate_scalars = False

    def __init__(self) -> None:
        self._cleanup = ExitStack()

    def scope(self) -> AbstractContextManager[object]:
        """Frees, at its end, all that was allocated."""
        return self._cleanup

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def call(self, library: str, symbol: str, arguments: Sequence[ctypes.Structure]) -> None:
        abi.function(library, symbol)(*map(byref, arguments)).check()


class Host(Device):
    """Each block lies between unreadable pages, so that overruns crash.

    A block can touch only one of them. Scopes take turns at which.
    """

    def __init__(self) -> None:
        super().__init__()
        self._libc = ctypes.CDLL(None)
        self._scopes = 0

    def scope(self) -> AbstractContextManager[object]:
        self._scopes += 1
        return super().scope()

    def allocate(self, size: int) -> int:
        usable = size + -size % mmap.PAGESIZE
        pages = mmap.mmap(-1, usable + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE | MAP_NORESERVE)
        self._cleanup.callback(pages.close)
        begin = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
        for guard in (begin - mmap.PAGESIZE, begin + usable):
            if self._libc.mprotect(c_void_p(guard), c_size_t(mmap.PAGESIZE), 0):
                raise OSError("cannot protect a guard page")
        return begin if self._scopes % 3 == 0 else begin + usable - size


class Emulated(Device):
    """Another process, which maps the same sparse file and makes calls on request."""

    ARENA_BYTES = 1 << 30

    def __init__(self, command: Sequence[str]) -> None:
        super().__init__()
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(self.ARENA_BYTES)
            self._arena = mmap.mmap(file.fileno(), self.ARENA_BYTES)
            self._process = subprocess.Popen(
                [*command, file.name], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            self._base = self._next = c_uint64.from_buffer_copy(self._ask(b"", 8)).value

    def _ask(self, request: bytes, reply_size: int) -> bytes:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(request)
        self._process.stdin.flush()
        reply = self._process.stdout.read(reply_size)
        if len(reply) < reply_size:
            raise OSError(f"the emulator ended with status {self._process.wait()}")
        return reply

    def allocate(self, size: int) -> int:
        address = self._next
        self._next += size + -size % 64
        self._cleanup.callback(setattr, self, "_next", address)
        return address

    def write(self, address: int, data: bytes) -> None:
        self._arena[address - self._base : address - self._base + len(data)] = data

    def read(self, address: int, size: int) -> bytes:
        return self._arena[address - self._base : address - self._base + size]

    def call(self, library: str, symbol: str, arguments: Sequence[ctypes.Structure]) -> None:
        addresses = [self.allocate(ctypes.sizeof(argument)) for argument in arguments]
        for address, argument in zip(addresses, arguments, strict=True):
            self.write(address, bytes(argument))
        request = f"{library}\n{symbol}\n{' '.join(map(str, addresses))}\n"
        status = self._ask(request.encode(), ctypes.sizeof(abi.Status))
        abi.Status.from_buffer_copy(status).check()
        for address, argument in zip(addresses, arguments, strict=True):
            size = ctypes.sizeof(argument)
            ctypes.memmove(byref(argument), self.read(address, size), size)


class Cuda(Device):
    """The first device of libcuda.so.1, which may be the simulator."""

    separate_scalars = True

    def __init__(self) -> None:
        super().__init__()
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._device, context = c_int(), c_void_p()
        self._do("cuInit", 0)
        self._do("cuDeviceGet", byref(self._device), 0)
        self._do("cuDevicePrimaryCtxRetain", byref(context), self._device)
        self._do("cuCtxSetCurrent", context)

    def _do(self, name: str, *arguments: Any) -> None:
        if code := self._driver[name](*arguments):
            text = ctypes.c_char_p()
            self._driver.cuGetErrorString(code, byref(text))
            raise OSError(f"{name}: {(text.value or b'error').decode()} ({code})")

    def synchronize(self) -> None:
        self._do("cuCtxSynchronize")

    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        self._do("cuDeviceGetName", text, len(text), self._device)
        return text.value.decode()

    def capability(self) -> int:
        """Such as 90."""
        major, minor = c_int(), c_int()
        self._do("cuDeviceGetAttribute", byref(major), 75, self._device)
        self._do("cuDeviceGetAttribute", byref(minor), 76, self._device)
        return 10 * major.value + minor.value

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._do("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        self._cleanup.callback(self._driver.cuMemFree_v2, address)
        return address.value

    def write(self, address: int, data: bytes) -> None:
        self._do("cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))

    def read(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self._do("cuMemcpyDtoH_v2", data, c_uint64(address), c_size_t(size))
        return data.raw

    def call(self, library: str, symbol: str, arguments: Sequence[ctypes.Structure]) -> None:
        super().call(library, symbol, arguments)
        self.synchronize()

    def can_capture(self) -> bool:
        return hasattr(self._driver, "cuStreamBeginCapture_v2")

    def capture(
        self, library: str, symbol: str, tensors: Sequence[abi.Tensor]
    ) -> Callable[[], None]:
        """Records one call in a CUDA graph, and returns what replays it."""
        stream, graph, executable = c_void_p(), c_void_p(), c_void_p()
        self._do("cuStreamCreate", byref(stream), 0)
        self._cleanup.callback(self._driver.cuStreamDestroy_v2, stream)
        self._do("cuStreamBeginCapture_v2", stream, 0)
        try:
            super().call(library, symbol, [abi.Context(stream=stream.value), *tensors])
        finally:
            self._do("cuStreamEndCapture", stream, byref(graph))
        self._cleanup.callback(self._driver.cuGraphDestroy, graph)
        self._do("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        self._cleanup.callback(self._driver.cuGraphExecDestroy, executable)

        def replay() -> None:
            self._do("cuGraphLaunch", executable, stream)
            self.call(library, f"{symbol}_status", [abi.Context(stream=stream.value)])

        return replay
