"""Named barriers, mbarriers, setmaxnreg and deadlock."""

# RUN: %pytest %s

import numpy as np
import pytest
from simulated import DriverError, without

HANDOVER = """
    @%warp0 st.shared.b32 [%slot], %t;
    @%warp0 bar.arrive 1, 64;
    @%warp0 ret;
    bar.sync 1, 64;
    ld.shared.b32 %r0, [%slot+-128];
    st.global.b32 [%mine], %r0;
"""


def test_named_barrier(device):
    assert (device.run(HANDOVER, threads=64)[32:64] == np.arange(32)).all()
    with pytest.raises(DriverError, match=r"deadlock:\n  warp 1.* waits at PTX line 5 \(bar.sync"):
        device.run(without(HANDOVER, "bar.arrive"), threads=64)
    with pytest.raises(DriverError, match=r"race|unwritten"):
        device.run(without(HANDOVER, "bar.sync"), threads=64)


def test_an_arrival_does_not_order_what_follows_it(device):
    body = """
        @%warp0 bar.arrive 1, 64;
        @!%warp0 bar.sync 1, 64;
        st.shared.b32 [%smem], %t;
    """
    with pytest.raises(DriverError, match="race"):
        device.run(body, threads=64)


def test_exited_warps_do_not_hold_up_the_block(device):
    body = "@%warp0 ret; bar.sync 0; st.global.b32 [%mine], 0;"
    assert not device.run(body, threads=128)[32:128].any()


def wait(offset, parity):
    return (
        f"{{ again: mbarrier.try_wait.parity.shared.b64 %p0, [%smem+{offset}], {parity};"
        "@!%p0 bra again; }"
    )


# Warp 0 passes 0, 1, 2 and 3 to warp 1 through one buffer.
RING = f"""
    @%leader mbarrier.init.shared.b64 [%smem+1024], 32;
    @%leader mbarrier.init.shared.b64 [%smem+1032], 32;
    bar.sync 0;
    mov.b32 %r0, 0; mov.b32 %r3, 0;
    step: and.b32 %r1, %r0, 1; xor.b32 %r2, %r1, 1;
    @!%warp0 bra consume;
    {wait(1032, "%r2")} // wait until empty
    st.shared.b32 [%slot], %r0;
    mbarrier.arrive.shared.b64 _, [%smem+1024]; // now full
    bra next;
    consume:
    {wait(1024, "%r1")} // wait until full
    ld.shared.b32 %r2, [%slot+-128];
    mbarrier.arrive.shared.b64 _, [%smem+1032]; // now empty
    mad.lo.u32 %r3, %r3, 10, %r2;
    next: add.u32 %r0, %r0, 1; setp.lt.u32 %p1, %r0, 4; @%p1 bra step;
    st.global.b32 [%mine], %r3;
"""


def test_mbarrier_ring(device):
    assert (device.run(RING, threads=64)[32:64] == 123).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bar.sync", "race|no mbarrier is initialised"),
        ("wait until empty", "race|deadlock"),
        ("wait until full", "race|unwritten"),
        ("now full", "deadlock"),
        ("now empty", "deadlock"),
    ],
)
def test_mbarrier_ring_without(device, line, message):
    with pytest.raises(DriverError, match=message):
        device.run(without(RING, line), threads=64)


def test_one_lane_can_arrive_for_a_synchronised_warp(device):
    body = f"""
        @%leader mbarrier.init.shared.b64 [%smem+1024], 1;
        bar.sync 0;
        @%warp0 st.shared.b32 [%slot], %t;
        bar.warp.sync -1;
        @%leader mbarrier.arrive.shared.b64 _, [%smem+1024];
        @%warp0 ret;
        {wait(1024, 0)}
        ld.shared.b32 %r0, [%slot+-128];
        st.global.b32 [%mine], %r0;
    """
    assert (device.run(body, threads=64)[32:64] == np.arange(32)).all()
    with pytest.raises(DriverError, match="race"):
        device.run(without(body, "bar.warp"), threads=64)


def test_try_wait_can_give_up(device):
    body = """
        mbarrier.init.shared.b64 [%smem], 1;
        mbarrier.try_wait.parity.shared.b64 %p0, [%smem], 0;
        selp.b32 %r0, 1, 2, %p0;
        st.global.b32 [%data], %r0;
    """
    assert device.run(body, threads=1)[0] == 2


def trade_registers(device, producer, consumers):
    body = f"""
        setp.lt.u32 %p0, %t, 128;
        @%p0 setmaxnreg.dec.sync.aligned.u32 {producer};
        @!%p0 setmaxnreg.inc.sync.aligned.u32 {consumers};
        st.global.b32 [%mine], 0;
    """
    return device.run(body, threads=384)


def test_setmaxnreg(device):
    assert not trade_registers(device, 24, 240)[:384].any()
    with pytest.raises(DriverError, match=r"(?s)deadlock.*setmaxnreg.inc"):
        trade_registers(device, 32, 240)
    with pytest.raises(DriverError, match="from 168 registers to 160"):
        trade_registers(device, 24, 160)
    with pytest.raises(DriverError, match="multiple of 8"):
        trade_registers(device, 25, 240)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("bar.sync 16;", "no barrier 16"),
        ("bar.sync 1, 48;", "cannot count 48 threads"),
        ("bar.arrive 1, 64; bar.arrive 1, 64;", "twice"),
        ("selp.b32 %r0, 64, 96, %warp0; bar.sync 1, %r0;", "disagree on the thread count"),
        ("bar.sync %t;", "must be uniform"),
        ("@%leader bar.sync 0;", "execute a collective"),
        ("@%leader bra other; bar.sync 0; ret; other: bar.sync 0;", "deadlock"),
        ("@%leader ret; shfl.sync.idx.b32 %r0, %t, 0, 31, -1;", "takes no part"),
        (
            "setp.eq.u32 %p0, %laneid, 0; @%p0 ret;"
            "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%smem];",
            "only lanes",
        ),
        ("mbarrier.arrive.shared.b64 _, [%smem];", "no mbarrier is initialised"),
        ("@%leader mbarrier.init.shared.b64 [%smem], 0;", "cannot count 0"),
        (
            "@!%leader ret; mbarrier.init.shared.b64 [%smem], 1;"
            "mbarrier.arrive.shared.b64 _, [%smem], 2;",
            "more arrivals",
        ),
        ("trap;", "trapped"),
    ],
)
def test_misuse(device, body, message):
    with pytest.raises(DriverError, match=message):
        device.run(body, threads=64)
