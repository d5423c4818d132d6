# RUN: %simulate %pytest %s
"""DLPack arrays in the memory of libcuda.so.1, which may be the simulator."""

import ctypes

import numpy as np
import pytest
from samples import CAUSAL, SCALE, causal, heads

import attnc
from harness.devices import Cuda

CUDA = 2
device = Cuda()
driver = ctypes.CDLL("libcuda.so.1")
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Head(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (("data", ctypes.c_void_p), ("kind", ctypes.c_int32), ("index", ctypes.c_int32))


class DeviceArray:
    def __init__(self, array, index=0):
        self.host, self.index, self.streams = array, index, []
        self.address = device.allocate(array.nbytes)
        device.write(self.address, array.tobytes())

    def __dlpack_device__(self):
        return CUDA, self.index

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        capsule = self.host.__dlpack__()
        head = Head.from_address(capsule_pointer(capsule, b"dltensor"))
        head.data, head.kind, head.index = self.address, CUDA, self.index
        return capsule

    def read(self):
        device.synchronize()
        data = device.read(self.address, self.host.nbytes)
        return np.frombuffer(data, self.host.dtype).reshape(self.host.shape)


@pytest.fixture(scope="module")
def scale():
    return attnc.compile(SCALE, target="sm_80")


def test_attention():
    kernel = attnc.compile(CAUSAL, target="sm_80")
    arrays = heads(0, tokens=20)[:, :1, :1].copy()
    q, k, v, out = map(DeviceArray, [*arrays, np.zeros_like(arrays[0])])
    kernel(q, k, v, out=out)
    np.testing.assert_allclose(out.read(), causal(*arrays), atol=1e-5)
    assert q.streams == out.streams == [1]  # DLPack's number for the default stream


def capture(call):
    """Records `call(stream)` on a new stream. Returns that, and what replays it there."""
    stream, graph, executable = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(stream), 0) == 0
    assert driver.cuStreamBeginCapture_v2(stream, 0) == 0
    call(stream.value)
    assert driver.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0
    no_flags = ctypes.c_uint64(0)
    assert driver.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, no_flags) == 0
    return stream.value, lambda: driver.cuGraphLaunch(executable, stream)


def test_work_goes_to_the_given_stream(scale):
    x, out = (DeviceArray(np.ones((2, 2), np.float32)) for _ in range(2))
    scale(x, 2, out=out)
    stream, replay = capture(lambda stream: scale(x, 3, out=out, stream=stream))
    assert x.streams[-1] == stream
    assert (out.read() == 2).all()
    assert replay() == 0
    assert (out.read() == 3).all()


def test_bad_data_in_a_replay_is_reported():
    text = """func.func @halve(%x: tensor<2xi32>, %by: tensor<2xi32>) -> tensor<2xi32> {
      %y = arith.divsi %x, %by : tensor<2xi32>
      return %y : tensor<2xi32>
    }"""
    kernel = attnc.compile(text, target="sm_80")
    x, by, out = (DeviceArray(np.int32([4, 2])) for _ in range(3))
    kernel(x, by, out=out)
    stream, replay = capture(lambda stream: kernel(x, by, out=out, stream=stream))
    assert replay() == 0
    kernel.check(stream)
    device.write(by.address, np.int32([4, 0]).tobytes())
    assert replay() == 0
    with pytest.raises(ValueError, match="the divisor from 'by' is 0"):
        kernel.check(stream)


def test_arrays_in_the_wrong_place(scale):
    host = np.ones((2, 2), np.float32)
    x = DeviceArray(host)
    assert ".entry" in scale.ir("ptx")
    with pytest.raises(ValueError, match="input 'x' is not on a CUDA device"):
        scale(host, 1, out=x)
    with pytest.raises(ValueError, match="input 'factor' is a scalar, and must be in host memory"):
        scale(x, DeviceArray(np.ones((), np.float32)), out=x)
    with pytest.raises(ValueError, match="output 'out0' is on another GPU"):
        scale(x, 1, out=DeviceArray(host, index=1))
    with pytest.raises(TypeError, match="pass out="):
        scale(x, 1)
    with pytest.raises(ValueError, match="input 'x' is not in host memory"):
        attnc.compile(SCALE)(x, 1)
