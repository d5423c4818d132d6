"""The bundle's training steps, on the CPU: right gradients enter the race, and others do not."""

# REQUIRES: torch
# RUN: %pytest %s

from dataclasses import replace

import pytest

from bench.cases import Case
from bench.gradients import GradientWorkload
from harness import abi
from harness.catalog import VARIANTS, alibi_slopes
from harness.sampling import Shape

SHAPE = Shape(2, 4, 70, 70)
GROUPED = Case("grouped", VARIANTS["grouped"], SHAPE, 16, group=2, wrt=("q", "k", "v"))
ALIBI = Case("alibi", VARIANTS["alibi"], SHAPE, 16, extras=alibi_slopes(4), wrt=(*"qkv", "slopes"))


def test_ours_enters(tmp_path):
    ALIBI.graph.compile(tmp_path / "step.so", [])
    workload = GradientWorkload(ALIBI, "cpu")
    workload.verify(workload.ours(str(tmp_path / "step.so"), abi.Context()))
    assert workload.flops == 14 * 16 * 2 * 4 * (70 * 71 // 2)


def test_a_peer_enters_only_with_the_same_mask():
    workload = GradientWorkload(GROUPED, "cpu")
    workload.verify(workload.sdpa())
    unmasked = GradientWorkload(replace(GROUPED, variant=VARIANTS["plain"]), "cpu")
    with pytest.raises(AssertionError, match="dq is off"):
        workload.verify(unmasked.sdpa())
