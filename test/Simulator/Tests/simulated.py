"""Runs PTX on the simulator, through the driver API."""

import ctypes
import os
import shutil
import tempfile
from unittest import mock

import numpy as np


class DriverError(Exception):
    """The name of the error code, then what the simulator printed."""


class Device:
    """A fresh copy of the library, with settings such as SEED=1 for ATTN_SIM_SEED."""

    def __init__(self, **settings):
        with tempfile.NamedTemporaryFile(suffix=".so") as copy:
            shutil.copyfile(os.environ["SIMULATOR"], copy.name)
            self.library = ctypes.CDLL(copy.name)
        environment = {f"ATTN_SIM_{name}": str(value) for name, value in settings.items()}
        with mock.patch.dict(os.environ, environment):
            self.call("cuInit", 0)
        context = ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name, *arguments):
        stderr = os.dup(2)
        with tempfile.TemporaryFile("w+") as log:
            os.dup2(log.fileno(), 2)
            result = getattr(self.library, name)(*arguments)
            os.dup2(stderr, 2)
            os.close(stderr)
            if result != 0:
                error = ctypes.c_char_p()
                self.library.cuGetErrorName(result, ctypes.byref(error))
                log.seek(0)
                raise DriverError(f"{error.value.decode()} {log.read()}")

    def allocate(self, size):
        address = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        return address

    def upload(self, array):
        address = self.allocate(array.nbytes)
        self.call("cuMemcpyHtoD_v2", address, array.tobytes(), ctypes.c_size_t(array.nbytes))
        return address

    def download(self, address, like):
        array = np.empty(like.shape, like.dtype)
        host = ctypes.c_void_p(array.ctypes.data)
        self.call("cuMemcpyDtoH_v2", host, address, ctypes.c_size_t(array.nbytes))
        return array

    def tensor_map(self, address, sizes, strides, box, swizzle=0, offset=0):
        """Of 16-bit elements, innermost dimension first, placed `offset` past alignment."""
        storage = ctypes.create_string_buffer(256)
        start = -ctypes.addressof(storage) % 64 + offset
        encoded = (ctypes.c_char * 128).from_buffer(storage, start)
        rank = len(sizes)
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        shape = wide(*sizes), wide(*strides), narrow(*box), narrow(*[1] * rank)
        self.call("cuTensorMapEncodeTiled", encoded, 1, rank, address, *shape, 0, swizzle, 0, 0)
        return encoded

    def load(self, ptx, name="test"):
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), ptx.encode())
        self.call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        return function

    def allow_shared(self, function, size):
        self.call("cuFuncSetAttribute", function, 8, size)

    def launch(self, function, arguments, grid=(1, 1, 1), threads=32, shared=0, stream=None):
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self.call("cuLaunchKernel", function, *grid, threads, 1, 1, shared, stream, pointers, None)

    def run(self, body, data=None, threads=32, blocks=1, tensor_map=None):
        """Runs `kernel(body)` and returns what it makes of `data`."""
        data = np.arange(1024, dtype=np.uint32) if data is None else data
        address = self.upload(data)
        arguments = [address, tensor_map or ctypes.create_string_buffer(128)]
        self.launch(self.load(kernel(body)), arguments, (blocks, 1, 1), threads, shared=16384)
        return self.download(address, data)


def kernel(body, target="sm_90a", bounds=""):
    """Wraps `body`, whose first line is line 2.

    %data and %smem are the starts of global and shared memory, and %mine and %slot are this
    thread's words in them. %t is the thread's index; %leader and %warp0 are predicates.
    """
    prologue = f"""
        .version 8.0 .target {target} .address_size 64
        .extern .shared .align 1024 .b8 smem[];
        .entry test(.param .u64 data, .param .align 64 .b8 map[128]) {bounds} {{
        .reg .pred %p<4>, %leader, %warp0;
        .reg .b16 %h<4>;
        .reg .b32 %r<16>, %t, %smem, %slot;
        .reg .b64 %d<4>, %data, %mine, %map;
        mov.u32 %t, %tid.x;
        setp.eq.u32 %leader, %t, 0;
        setp.lt.u32 %warp0, %t, 32;
        ld.param.u64 %data, [data];
        cvta.param.u64 %map, map;
        mov.u32 %smem, smem;
        mad.wide.u32 %mine, %t, 4, %data;
        mad.lo.u32 %slot, %t, 4, %smem;
    """
    return f"{' '.join(prologue.split())}\n{body.strip()}\nret; }}"


def without(body, text):
    """`body` with the one line that contains `text` blanked."""
    lines = body.split("\n")
    assert sum(text in line for line in lines) == 1
    return "\n".join("" if text in line else line for line in lines)
