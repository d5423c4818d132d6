"""Scalar instructions, at the edges where PTX differs from C."""

# RUN: %pytest %s

import numpy as np
import pytest

NAN, INFINITY, ONE = "0f7FC00000", "0f7F800000", "0f3F800000"


def f32(value):
    return f"0f{bits(value):08X}"


def bits(value):
    return int(np.float32(value).view(np.uint32))


def evaluate(device, code):
    """What `code` leaves in %r0, in each lane."""
    return device.run(f"{code}; st.global.b32 [%mine], %r0;")[:32].tolist()


def holds(comparison):
    return f"{comparison}; selp.b32 %r0, 1, 0, %p0"


def high(code):
    return f"{code}; mov.b64 {{_, %r0}}, %d0"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("add.s32 %r0, 0x7fffffff, 1", -(2**31)),
        ("mul.hi.s32 %r0, -2, 3", -1),
        ("mul.hi.u32 %r0, -2, 3", 2),
        (high("mul.wide.s32 %d0, -1, 5"), -1),
        (high("mul.wide.u32 %d0, -1, 5"), 4),
        ("mul.hi.u64 %d0, -1, 7; cvt.u32.u64 %r0, %d0", 6),
        ("div.s32 %r0, -7, 2", -3),
        ("rem.s32 %r0, -7, 2", -1),
        ("div.u32 %r0, -7, 2", 2**31 - 4),
        (high("div.s64 %d0, 0x8000000000000000, -1"), -(2**31)),
        ("min.s32 %r0, -1, 1", -1),
        ("min.u32 %r0, -1, 1", 1),
        ("max.s32 %r0, -1, 1", 1),
        ("min.relu.s32 %r0, -1, 1", 0),
        ("min.s16x2 %r0, 0x0001ffff, 0x00020001", 0x0001FFFF),
        ("max.u16x2 %r0, 0x0001ffff, 0x00020001", 0x0002FFFF),
        ("add.s16x2 %r0, 0x0001ffff, 0x00020001", 0x00030000),
        ("abs.s32 %r0, -3", 3),
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, -8, 99", -1),
        ("shr.u32 %r0, -8, 28", 15),
        ("shf.l.wrap.b32 %r0, 0x12345678, 0x9abcdef0, 40", 0xBCDEF012),
        ("shf.r.clamp.b32 %r0, 1, 2, 40", 2),
        ("bfe.u32 %r0, 0xabcd, 4, 8", 0xBC),
        ("bfe.s32 %r0, 0xabcd, 4, 8", 0xBC - 256),
        ("bfi.b32 %r0, 0xff, 0x1000, 4, 4", 0x10F0),
        ("prmt.b32 %r0, 0x33221100, 0x77665584, 0xc521", 0xFF552211),
        ("popc.b32 %r0, -2", 31),
        ("clz.b32 %r0, 255", 24),
        ("add.s16 %h0, 0x7fff, 1; cvt.s32.s16 %r0, %h0", -(2**15)),
        ("cvt.s32.s8 %r0, 0x180", -128),
        ("mov.b16 %h0, 1; mov.b16 %h1, 2; mov.b32 %r0, {%h0, %h1}", 0x20001),
        (holds("setp.lt.s32 %p0, -1, 0"), 1),
        (holds("setp.lt.u32 %p0, -1, 0"), 0),
        (holds("mov.pred %p1, -1; not.pred %p0, %p1"), 0),
        (holds(f"setp.ne.f32 %p0, {NAN}, {ONE}"), 0),
        (holds(f"setp.leu.f32 %p0, {NAN}, {ONE}"), 1),
        (f"max.f32 %r0, {NAN}, {ONE}", bits(1)),
        (f"max.NaN.f32 %r0, {ONE}, {NAN}", 0x7FC00000),
        (f"min.f32 %r0, {f32(0.0)}, {f32(-0.0)}", bits(-0.0)),
        (f"fma.rn.f32 %r0, {f32(4097)}, {f32(4097)}, {f32(-(2**24))}", bits(8193)),
        (f"copysign.f32 %r0, {f32(-1)}, {f32(2)}", bits(-2)),
        (f"ex2.approx.f32 %r0, {f32(-130)}", bits(2**-130)),
        (f"ex2.approx.ftz.f32 %r0, {f32(-130)}", 0),
        (f"lg2.approx.f32 %r0, {f32(8)}", bits(3)),
        (f"tanh.approx.f32 %r0, {INFINITY}", bits(1)),
        (high("rcp.rn.f64 %d0, 0d4000000000000000"), 0x3FE00000),
        (holds(f"testp.infinite.f32 %p0, {INFINITY}"), 1),
        (f"add.rn.f32.f16 %r0, 0x4000, {ONE}", bits(3)),
        (high("mul.f32x2 %d0, 0x400000003f800000, 0x404000003f800000"), bits(6)),
        ("add.rn.f16x2 %r0, 0x3c004000, 0x3c004000", 0x40004400),
        (f"cvt.rn.f16x2.f32 %r0, {f32(1e6)}, {ONE}", 0x7C003C00),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000", 0x3F803F82),
        ("cvt.rn.bf16.f64 %h0, 0d3FF0100000000001; cvt.u32.u16 %r0, %h0", 0x3F81),
        ("cvt.rna.tf32.f32 %r0, 0f3F801000", 0x3F802000),
        (f"cvt.rzi.s32.f32 %r0, {f32(-2.7)}", -2),
        (f"cvt.rzi.s32.f32 %r0, {INFINITY}", 2**31 - 1),
        (f"cvt.rzi.u32.f32 %r0, {NAN}", 0),
        (f"cvt.rni.f32.f32 %r0, {f32(2.5)}", bits(2)),
        (f"cvt.rmi.f32.f32 %r0, {f32(-2.5)}", bits(-3)),
        ("cvt.rn.f32.s32 %r0, -3", bits(-3)),
        ("st.shared.b32 [%slot], 0x80; ld.shared.s8 %r0, [%slot]", -128),
    ],
)
def test_value(device, code, expected):
    assert evaluate(device, code) == [expected % 2**32] * 32


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1", lambda t: t ^ 5),
        ("shfl.sync.up.b32 %r0, %t, 3, 0, -1", lambda t: t - 3 if t >= 3 else t),
        ("shfl.sync.down.b32 %r0, %t, 3, 31, -1", lambda t: t + 3 if t < 29 else t),
        ("shfl.sync.idx.b32 %r0, %t, 1, 0x1c1f, -1", lambda t: t // 4 * 4 + 1),
        ("setp.lt.u32 %p0, %t, 4; vote.sync.ballot.b32 %r0, %p0, -1", lambda t: 15),
        (holds("vote.sync.any.pred %p0, %leader, -1"), lambda t: 1),
        (holds("vote.sync.all.pred %p0, %leader, -1"), lambda t: 0),
        (holds("elect.sync _|%p0, -1"), lambda t: t == 0),
        ("atom.global.add.u32 %r0, [%data+512], 2", lambda t: 128 + 2 * t),
        (
            ".local .align 4 .b8 depot[8]; st.local.b32 [depot+4], %t;"
            "cvta.local.u64 %d0, depot; ld.b32 %r0, [%d0+4]",
            lambda t: t,
        ),
    ],
)
def test_lanes(device, code, expected):
    assert evaluate(device, code) == [expected(t) for t in range(32)]


def test_divergent_lanes_join_for_a_shuffle(device):
    code = """
        mov.b32 %r1, 0;
        bra loop;
        done: shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1;
        bra end;
        loop: setp.eq.u32 %p0, %r1, %t;
        @%p0 bra done;
        add.u32 %r1, %r1, 1;
        bra loop;
        end:
    """
    assert evaluate(device, code) == [t ^ 1 for t in range(32)]
