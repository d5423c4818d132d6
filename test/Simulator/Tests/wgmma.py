"""What a wgmma must wait for, and what must wait for it. Triton checks the swizzled layouts."""

# RUN: %pytest %s

import numpy as np
import pytest
from simulated import DriverError, without

PRODUCT = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r4, %r5, %r6, %r7}"


def descriptor(offset):
    """Unswizzled tiles of 128 bytes: the two along k are neighbours."""
    return (1024 + offset) >> 4 | (128 >> 4) << 16 | (256 >> 4) << 32


def multiply(a_transposed=0, b_transposed=0):
    """A and B are the first 2048 and the next 256 bytes of the data."""
    return f"""
        mad.wide.u32 %d0, %t, 16, %data; mad.lo.u32 %r0, %t, 16, %smem;
        cp.async.cg.shared.global [%r0], [%d0], 16;
        cp.async.cg.shared.global [%r0+2048], [%d0+2048], 16;
        cp.async.wait_all;
        fence.proxy.async.shared::cta;
        bar.sync 0;
        wgmma.fence.sync.aligned;
        {PRODUCT}, {descriptor(0)}, {descriptor(2048)}, 0, 1, 1, {a_transposed}, {b_transposed};
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        st.global.v4.b32 [%d0], {{%r4, %r5, %r6, %r7}};
    """


def as_tiles(matrix, transposed):
    tiles = matrix.reshape(-1, 8, 2, 8).transpose(0, 2, 1, 3)
    return (tiles.swapaxes(2, 3) if transposed else tiles).ravel()


@pytest.mark.parametrize("a_transposed", [0, 1])
@pytest.mark.parametrize("b_transposed", [0, 1])
def test_product(device, a_transposed, b_transposed):
    random = np.random.default_rng(0)
    a, b = random.integers(-9, 9, (2, 64, 16)).astype(np.float16)
    data = np.concatenate([as_tiles(a, a_transposed), as_tiles(b, b_transposed)])
    result = device.run(multiply(a_transposed, b_transposed), data, 128).view(np.float32)
    by_thread = result[:512].reshape(4, 8, 4, 2, 2)  # warp, row, column pair, half, column
    assert (by_thread.transpose(0, 3, 1, 2, 4).reshape(64, 8) == a @ b[:8].T).all()


def before(line, code, body=None):
    return (body or multiply()).replace(line, f"{code} {line}")


FROM_REGISTERS = multiply().replace(
    f"{descriptor(0)}, {descriptor(2048)}, 0, 1, 1, 0",
    f"{{%r8, %r9, %r10, %r11}}, {descriptor(2048)}, 0, 1, 1",
)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (without(multiply(), "wait_all"), "race.*cp.async"),
        (without(multiply(), "fence.proxy"), "missing fence.proxy.async"),
        (without(multiply(), "bar.sync"), "race|unwritten"),
        (without(multiply(), "wgmma.fence"), "missing wgmma.fence"),
        (without(multiply(), "wgmma.commit"), "missing wgmma.wait_group"),
        (without(multiply(), "wgmma.wait"), "missing wgmma.wait_group"),
        (multiply().replace("aligned 0", "aligned 1"), "missing wgmma.wait_group"),
        (before(PRODUCT, "add.f32 %r4, %r4, %r4;"), "missing wgmma.fence"),
        (before(PRODUCT, "add.u32 %r8, %t, 1;", FROM_REGISTERS), "missing wgmma.fence"),
        (before("wgmma.wait", "mov.b32 %r8, 0;", FROM_REGISTERS), "missing wgmma.wait_group"),
        (before("wgmma.wait", "mov.b32 %r1, %r4; neg.f32 %r1, %r1;"), "missing wgmma.wait_group"),
        (before("wgmma.wait", "bar.sync 0; st.shared.b32 [%slot], 0;"), "race.*read by a wgmma"),
    ],
)
def test_misuse(device, body, message):
    with pytest.raises(DriverError, match=message):
        device.run(body, threads=128)


def test_copies_of_registers_in_flight_are_not_uses(device):
    data = np.ones(2048, np.float16)
    body = before("wgmma.wait", "mov.b32 %r1, %r4; mov.b32 %r4, %r1;")
    assert (device.run(body, data, 128).view(np.float32)[:512] == 16).all()
