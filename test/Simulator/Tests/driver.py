"""What the driver refuses before a kernel runs."""

# RUN: %pytest %s

import ctypes

import numpy as np
import pytest
from simulated import Device, DriverError, kernel

ARGUMENTS = [ctypes.c_uint64(), ctypes.create_string_buffer(128)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ret; frobnicate.b32 %r0, %r1;", "unknown instruction 'frobnicate.b32'"),
        ("add.rz.f32 %r0, %r1, %r2;", "unknown instruction 'add.rz.f32'"),
        ("add.sat.s32 %r0, %r1, %r2;", "unknown instruction 'add.sat.s32'"),
        ("add.s32 %r0, %r1;", "unknown instruction 'add.s32' with 2 operands"),
        ("add.s32 %r0, %r1, %r2, %r3;", "unknown instruction 'add.s32' with 4 operands"),
        ("mov.b32 %r0, %r16;", "unknown name '%r16'"),
        ("mov.b32 %r0, 1.5;", "expected a number"),
        ("elect.sync _|%p0, -1;", "needs .target sm_90 or later"),
        ("wgmma.fence.sync.aligned;", "needs .target sm_90a"),
    ],
)
def test_bad_ptx(device, body, message):
    with pytest.raises(DriverError, match=f"INVALID_PTX.*PTX line 2: .*{message}"):
        device.load(kernel(body, "sm_80"))


def test_bad_module(device):
    with pytest.raises(DriverError, match="unknown label 'nowhere'"):
        device.load(kernel("bra nowhere;"))
    with pytest.raises(DriverError, match="ends too early"):
        device.load(kernel("")[:-1])
    with pytest.raises(DriverError, match="calls are not simulated"):
        device.load(kernel("") + ".extern .func (.param .b32 r) __nv_exp2f(.param .b32 x);")
    with pytest.raises(DriverError, match="NOT_FOUND"):
        device.load(kernel(""), "another")


@pytest.mark.parametrize(("chip", "target"), [("sm_80", "sm_86"), ("sm_100", "sm_90a")])
def test_wrong_chip(chip, target):
    device = Device(CHIP=chip)
    device.load(kernel("", "sm_80"))
    with pytest.raises(DriverError, match=f"PTX for {target} does not run on {chip}"):
        device.load(kernel("", target))


@pytest.mark.parametrize(
    ("bounds", "launch", "message"),
    [
        ("", {"grid": (0, 1, 1)}, "grid of"),
        ("", {"grid": (1, 65536, 1)}, "grid of"),
        ("", {"threads": 1025}, "block of"),
        (".maxntid 128, 1, 1", {"threads": 160}, "block of"),
        (".reqntid 128", {"threads": 64}, "block of"),
        ("", {"shared": 49153}, "may have 49152 bytes"),
    ],
)
def test_launch_limits(device, bounds, launch, message):
    with pytest.raises(DriverError, match=f"INVALID_VALUE.*{message}"):
        device.launch(device.load(kernel("", bounds=bounds)), ARGUMENTS, **launch)


@pytest.mark.parametrize(("chip", "kib"), [("sm_80", 163), ("sm_86", 99), ("sm_90", 227)])
def test_shared_memory_limit(chip, kib):
    device = Device(CHIP=chip)
    function = device.load(kernel("", "sm_80"))
    device.allow_shared(function, kib * 1024)
    device.launch(function, ARGUMENTS, shared=kib * 1024)
    with pytest.raises(DriverError, match=f"{chip} has {kib * 1024}"):
        device.allow_shared(function, kib * 1024 + 1)


def test_multiprocessor_count():
    count = ctypes.c_int()
    Device(SMS=5).call("cuDeviceGetAttribute", ctypes.byref(count), 16, 0)
    assert count.value == 5


@pytest.mark.parametrize(("name", "value"), [("CHIP", "sm_50"), ("SEED", "one"), ("SMS", 0)])
def test_bad_setting(name, value):
    with pytest.raises(DriverError, match=f"ATTN_SIM_{name} must be"):
        Device(**{name: value})


def test_a_launch_needs_a_context():
    device = Device()
    function = device.load(kernel(""))
    device.call("cuCtxSetCurrent", None)
    with pytest.raises(DriverError, match="INVALID_CONTEXT"):
        device.launch(function, ARGUMENTS)


def test_a_graph_replays_what_its_stream_captured():
    device = Device()
    counter = np.zeros(1, np.uint32)
    arguments = [device.upload(counter), ARGUMENTS[1]]
    function = device.load(kernel("atom.global.add.u32 %r0, [%data], 1;"))
    stream, graph, executable, scratch = (ctypes.c_void_p() for _ in range(4))
    device.call("cuStreamCreate", ctypes.byref(stream), 0)

    device.call("cuStreamBeginCapture_v2", stream, 0)
    device.call("cuMemAllocAsync", ctypes.byref(scratch), ctypes.c_size_t(4), stream)
    device.launch(function, [scratch, ARGUMENTS[1]], stream=stream)
    device.launch(function, arguments, stream=stream)
    device.call("cuMemFreeAsync", scratch, stream)
    for forbidden in [
        lambda: device.launch(function, arguments),
        lambda: device.allocate(4),
        lambda: device.call("cuStreamSynchronize", stream),
    ]:
        with pytest.raises(DriverError, match="STREAM_CAPTURE_UNSUPPORTED"):
            forbidden()
    device.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    assert device.download(arguments[0], counter) == 0

    device.call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_uint64())
    device.call("cuGraphLaunch", executable, stream)
    device.call("cuGraphLaunch", executable, stream)
    assert device.download(arguments[0], counter) == 64
