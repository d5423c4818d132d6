"""Bounds, alignment, races, asynchronous copies and the counts of wasteful accesses."""

# RUN: %pytest %s

import csv
import ctypes

import numpy as np
import pytest
from simulated import Device, DriverError, kernel, without


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %r0, [%data+4096];", "4 bytes at offset 4096 of an allocation of 4096"),
        ("st.global.b32 [%data+-4], 0;", "4 bytes at offset -4 of an allocation"),
        ("ld.global.b32 %r0, [0];", "no live device allocation"),
        ("ld.global.v2.b32 {%r0, %r1}, [%data+4];", "misaligned"),
        ("st.shared.b32 [%smem+16384], 0;", "offset 16384 of 16384 bytes of shared memory"),
        ("st.shared.b32 [%smem+2], 0;", "misaligned"),
        ("ld.shared.b32 %r0, [%slot];", "unwritten"),
        ("st.shared.b16 [%slot], 0; ld.shared.b32 %r0, [%slot];", "unwritten"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%smem+8];", "misaligned"),
        ("ld.param.b64 %d0, [map+128];", "out of bounds.*parameters"),
        ("st.b32 [%map], 0;", "read-only"),
        ("cp.async.ca.shared.global [%slot], [%mine+4096], 4;", "out of bounds"),
        ("cp.async.ca.shared.global [%slot], [%mine+2], 4;", "misaligned"),
        ("cp.async.ca.shared.global [%slot], [%mine], 4, 8;", "source size of 8"),
    ],
)
def test_bad_access(device, body, message):
    with pytest.raises(DriverError, match=f"LAUNCH_FAILED.*PTX line 2 .*{message}"):
        device.run(body)


def test_freed_memory_is_out_of_bounds(device):
    address = device.allocate(4)
    device.call("cuMemFree_v2", address)
    device.allocate(4)
    with pytest.raises(DriverError, match="no live device allocation"):
        device.download(address, np.zeros(1, np.float32))


def test_fresh_memory_is_nan(device):
    assert np.isnan(device.download(device.allocate(64), np.zeros(16, np.float32))).all()


def test_a_huge_allocation_is_mapped_lazily(device):
    address = device.allocate(2**35)
    function = device.load(kernel(f"st.global.b32 [%data+{2**34}], 7;"))
    device.launch(function, [address, ctypes.create_string_buffer(128)])
    far = ctypes.c_uint64(address.value + 2**34)
    assert device.download(far, np.zeros(1, np.uint32)) == 7


EXCHANGE = """
    st.shared.b32 [%slot], %t;
    bar.sync 0; // written
    xor.b32 %r1, %slot, 128;
    ld.shared.b32 %r0, [%r1];
    bar.sync 0; // read
    st.shared.b32 [%slot], 0;
    st.global.b32 [%mine], %r0;
"""


@pytest.mark.parametrize("seed", range(4))
def test_races_are_found_in_any_order(seed):
    device = Device(SEED=seed)
    assert (device.run(EXCHANGE, threads=64)[:64] == np.arange(64) ^ 32).all()
    with pytest.raises(DriverError, match=r"unwritten|race.*write by warp . on line 2"):
        device.run(without(EXCHANGE, "// written"), threads=64)
    with pytest.raises(DriverError, match=r"race.*by warp . on line [57]"):
        device.run(without(EXCHANGE, "// read"), threads=64)
    with pytest.raises(DriverError, match=r"race.*write by warp . on line 2"):
        device.run("st.shared.b32 [%smem], %t;", threads=64)


@pytest.mark.parametrize(
    "write",
    [
        "st.shared.b32 [%slot], %t;",
        "cp.async.ca.shared.global [%slot], [%mine], 4; cp.async.wait_all;",
    ],
)
def test_lanes_need_a_barrier_to_see_each_others_writes(device, write):
    body = f"""
        {write}
        bar.warp.sync -1;
        xor.b32 %r1, %slot, 4;
        ld.shared.b32 %r0, [%r1];
        st.global.b32 [%mine], %r0;
    """
    assert (device.run(body)[:32] == np.arange(32) ^ 1).all()
    with pytest.raises(DriverError, match=r"race.*warp 0 on line 2"):
        device.run(without(body, "bar.warp"))


def test_neighbouring_bytes_do_not_race(device):
    body = """
        shr.u32 %r0, %t, 5;
        add.u32 %r1, %smem, %r0;
        st.shared.b8 [%r1], %r0;
        bar.sync 0;
        ld.shared.b32 %r0, [%smem];
        st.global.b32 [%mine], %r0;
    """
    assert device.run(body, threads=128)[0] == 0x03020100


def test_the_seed_orders_warps_and_blocks():
    def order(seed, threads, blocks):
        body = """
            atom.global.add.u32 %r0, [%data+4092], 1;
            mad.wide.u32 %d0, %ctaid.x, 128, %mine;
            st.global.b32 [%d0], %r0;
        """
        return Device(SEED=seed).run(body, threads=threads, blocks=blocks).tolist()

    for shape in [(512, 1), (32, 16)]:
        assert order(1, *shape) == order(1, *shape) != order(2, *shape)


TWO_COPIES = """
    cp.async.ca.shared.global [%slot], [%mine+400], 4;
    cp.async.commit_group; // first
    cp.async.ca.shared.global [%slot+128], [%mine], 4;
    cp.async.commit_group; // second
    cp.async.wait_group 1;
    ld.shared.b32 %r0, [%slot];
    st.global.b32 [%mine], %r0;
"""


def test_a_wait_covers_only_its_groups(device):
    assert (device.run(TWO_COPIES)[:32] == np.arange(100, 132)).all()
    for line in ["wait_group", "// first", "// second"]:
        with pytest.raises(DriverError, match=r"race.*cp.async of warp 0 on line 2"):
            device.run(without(TWO_COPIES, line))
    with pytest.raises(DriverError, match=r"race.*cp.async of warp 0 on line 4"):
        device.run(TWO_COPIES + "ld.shared.b32 %r0, [%slot+128];")


def test_a_copy_reads_its_source_at_the_wait(device):
    body = """
        cp.async.ca.shared.global [%slot], [%mine], 4;
        st.global.b32 [%mine], 77;
        cp.async.wait_all;
        ld.shared.b32 %r0, [%slot];
        st.global.b32 [%mine+128], %r0;
    """
    assert (device.run(body)[32:64] == 77).all()


@pytest.mark.parametrize(
    ("size", "offset", "expected"), [(8, 16, [4, 5, 0, 0]), (0, 8192, [0] * 4)]
)
def test_a_short_copy_fills_with_zeros(device, size, offset, expected):
    body = f"""
        cp.async.cg.shared.global [%smem], [%data+{offset}], 16, {size};
        cp.async.wait_all;
        ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%smem];
        st.global.v4.b32 [%data], {{%r0, %r1, %r2, %r3}};
    """
    assert device.run(body, threads=1)[:4].tolist() == expected


STORE_MATRIX = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r0], {%t, %t, %t, %t};"


@pytest.mark.parametrize(
    ("access", "stride", "excess"),
    [
        ("st.shared.b32 [%r0], 0;", 4, 0),
        ("st.shared.b32 [%r0], 0;", 0, 0),
        ("st.shared.b32 [%r0], 0;", 8, 1),
        ("st.shared.b32 [%r0], 0;", 128, 31),
        ("st.shared.b32 [%r0], 0;", 132, 0),
        ("st.shared.b16 [%r0], 0;", 2, 0),
        ("st.shared.b64 [%r0], 0;", 8, 0),
        ("st.shared.b64 [%r0], 0;", 16, 2),
        (STORE_MATRIX, 128, 28),
        (STORE_MATRIX, 144, 0),
        ("ld.global.b32 %r0, [%d0];", 4, 0),
        ("ld.global.b32 %r0, [%d0+4];", 4, 1),
        ("ld.global.b32 %r0, [%d0];", 32, 28),
    ],
)
def test_report(tmp_path, access, stride, excess):
    report = tmp_path / "report.tsv"
    body = f"mad.lo.u32 %r0, %t, {stride}, %smem; mad.wide.u32 %d0, %t, {stride}, %data;\n{access}"
    Device(REPORT=report).run(body, blocks=2)
    [row] = csv.DictReader(report.read_text().splitlines(), delimiter="\t")
    assert (row["kernel"], row["line"], row["requests"]) == ("test", "3", "2")
    assert row["space"] in access
    assert int(row["excess"]) == 2 * excess
    size = 16 if access == STORE_MATRIX else int(access.split()[0].split(".b")[-1]) // 8
    assert int(row["bytes"]) == 2 * size * (32 if stride else 1)
