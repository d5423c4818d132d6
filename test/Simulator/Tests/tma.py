"""Tensor maps, and TMA loads and stores."""

# RUN: %pytest %s

import ctypes

import numpy as np
import pytest
from simulated import Device, DriverError, without


def load(coordinates, size):
    """Loads a box of `size` bytes and copies it out, as it lies in shared memory."""
    at = ", ".join(map(str, coordinates))
    copy = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global"
    return f"""
        @%leader mbarrier.init.shared.b64 [%smem+8192], 1;
        bar.sync 0;
        @%leader mbarrier.arrive.expect_tx.shared.b64 _, [%smem+8192], {size};
        @%leader {copy}.mbarrier::complete_tx::bytes [%smem], [%map, {{{at}}}], [%smem+8192];
        again: mbarrier.try_wait.parity.shared.b64 %p0, [%smem+8192], 0; @!%p0 bra again;
        ld.shared.b32 %r0, [%slot];
        st.global.b32 [%mine], %r0;
    """


def make_tensor(device, shape, box, swizzle=0):
    """`shape` and `box` are in NumPy's order."""
    tensor = np.arange(1, np.prod(shape) + 1, dtype=np.uint16).reshape(shape)
    address = device.upload(tensor)
    strides = tensor.strides[-2::-1]
    return tensor, address, device.tensor_map(address, shape[::-1], strides, box[::-1], swizzle)


def run_load(device, encoded, origin, box):
    count = int(np.prod(box))
    body = load(origin[::-1], 2 * count)
    return device.run(body, np.zeros(box, np.uint16), count // 2, tensor_map=encoded)


def test_a_box_of_rank_5_is_zero_outside_the_tensor(device):
    box, origin = (2, 1, 3, 4, 16), (1, 2, -1, 3, 16)
    tensor, _, encoded = make_tensor(device, (2, 3, 4, 5, 24), box)
    window = tuple(slice(at + 16, at + 16 + size) for at, size in zip(origin, box, strict=True))
    expected = np.pad(tensor, 16)[window]
    assert expected.any()
    assert (run_load(device, encoded, origin, box) == expected).all()


@pytest.mark.parametrize("swizzle", [1, 2, 3])
def test_swizzle(device, swizzle):
    chunks = 2**swizzle
    box = (16, 8 * chunks)
    tensor, _, encoded = make_tensor(device, box, box, swizzle)
    tile = run_load(device, encoded, (0, 0), box).reshape(16, chunks, 8)
    for row, chunk in np.ndindex(16, chunks):
        moved = chunk ^ (row * chunks // 8 % chunks)
        assert (tile[row, moved] == tensor[row, 8 * chunk : 8 * chunk + 8]).all()


LOAD = load((0, 0), 128)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (without(LOAD, "try_wait"), "race.*TMA load on line 5"),
        (without(LOAD, "expect_tx"), "deadlock"),
        (load((0, 0), 256), "deadlock"),
        (load((0, 0), 0), "race.*TMA load"),
        (LOAD.replace("again:", "ret; again:"), "exits before a wait for the TMA load"),
        (load((4, 0), 128), "misaligned"),
        (LOAD.replace("[%smem],", "[%smem+64],"), "misaligned"),
        (load((0, 0, 0), 128), "3 coordinates for a tensor map of rank 2"),
        (LOAD.replace("[%map,", "[%data,"), "not made by cuTensorMapEncodeTiled"),
        ("st.shared.b32 [%slot], 0;" + LOAD, "missing fence.proxy.async"),
    ],
)
def test_bad_load(device, body, message):
    _, _, encoded = make_tensor(device, (8, 8), (8, 8))
    with pytest.raises(DriverError, match=message):
        device.run(body, tensor_map=encoded)


STORE = """
    st.shared.b32 [%slot], 0;
    fence.proxy.async.shared::cta;
    bar.sync 0; // written
    @%leader cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {8, 2}], [%smem];
    @%leader cp.async.bulk.commit_group;
    @%leader cp.async.bulk.wait_group.read 0;
    bar.sync 0; // stored
"""


def test_a_store_stays_inside_the_tensor(device):
    tensor, address, encoded = make_tensor(device, (6, 16), (8, 16))
    device.run(STORE + "st.shared.b32 [%slot], 1;", threads=64, tensor_map=encoded)
    tensor[2:, 8:] = 0
    assert (device.download(address, tensor) == tensor).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (without(STORE, "fence"), "missing fence.proxy.async"),
        ("fence.proxy.async;" + without(STORE, "fence"), "missing fence.proxy.async"),
        (without(STORE, "// written"), "race|unwritten"),
        (without(STORE, "commit"), "exits before a wait for its TMA store"),
        (without(STORE, "wait") + "st.shared.b32 [%slot], 1;", "race.*read by a TMA store"),
        (STORE.replace("{8, 2}", "{8, -2}"), "negative coordinate"),
    ],
)
def test_bad_store(device, body, message):
    _, _, encoded = make_tensor(device, (6, 16), (8, 16))
    with pytest.raises(DriverError, match=message):
        device.run(body, threads=64, tensor_map=encoded)


GOOD_MAP = {"address": ctypes.c_uint64(4096), "sizes": [64, 8], "strides": [128], "box": [64, 8]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": 32}, "not aligned to 64 bytes"),
        ({"address": ctypes.c_uint64(4104)}, "not aligned to 16 bytes"),
        ({"sizes": [8] * 6}, "rank 6"),
        ({"sizes": [64, 0]}, "size 0"),
        ({"sizes": [64, 2**32 + 1]}, "size 4294967297"),
        ({"strides": [136]}, "stride 136"),
        ({"strides": [2**40]}, "stride 1099511627776"),
        ({"box": [64, 257]}, "box size 257"),
        ({"box": [12, 8]}, "24 bytes, not a multiple of 16"),
        ({"swizzle": 2}, "more than the swizzle's 64"),
    ],
)
def test_bad_tensor_map(device, change, message):
    device.tensor_map(**GOOD_MAP)
    with pytest.raises(DriverError, match=f"INVALID_VALUE.*{message}"):
        device.tensor_map(**GOOD_MAP | change)


def test_ampere_has_no_tma():
    with pytest.raises(DriverError, match="sm_80 has no TMA"):
        Device(CHIP="sm_80").tensor_map(**GOOD_MAP)
