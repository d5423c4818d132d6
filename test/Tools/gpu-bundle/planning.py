"""What the bundle holds, the order of its checks, and which rivals enter its table."""

# RUN: %pytest %s

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

from bench.gpu_cases import GPU_CASES
from bundle import build, jobs, tuning
from bundle.candidates import RIVALS
from bundle.manifest import Kernel
from bundle.supervisor import Outcome
from harness.graphs import example

CHECKS = jobs.bundled_checks()
KERNELS = list(build.plan({x.graph.name: x.graph for x in [*CHECKS.values(), *GPU_CASES]}))
DEFAULTS = [kernel for kernel in KERNELS if not kernel.schedule]


def test_every_check_case_and_rival_has_a_kernel():
    assert {check for kernel in DEFAULTS for check in kernel.checks} == set(CHECKS)
    assert {case for kernel in DEFAULTS for case in kernel.cases} == {x.name for x in GPU_CASES}
    assert len({kernel.library for kernel in KERNELS}) == len(KERNELS)
    assert all(any(re.search(rival.cases, x.name) for x in GPU_CASES) for rival in RIVALS)


def test_each_family_is_checked_before_any_is_again():
    order = list(map(jobs.family_of, jobs.order_checks([k for k in DEFAULTS if k.checks])))
    assert order[0] == ("shapes", "sm_90a")
    assert set(order[: len(set(order))]) == set(order)


def test_a_family_that_hung_goes_last():
    kernels = [k for k in DEFAULTS if k.target == "sm_80" and len(k.checks) == 1]
    hung, *others = [k for k in kernels if k.checks[0].startswith("backward/")]
    steps = []
    worker = SimpleNamespace(
        earlier={jobs.step_name(hung.checks[0], "sm_80"): Outcome(error="hung", fatal=True)},
        step=lambda name, *_: steps.append(name),
        device=None,
    )
    jobs.check_kernels(Path(), kernels, None, 1, worker)
    assert steps[-len(others) :] == [jobs.step_name(k.checks[0], "sm_80") for k in others]
    assert len(steps) == len(kernels) - 1


def test_the_best_right_rival_of_each_kernel_reaches_the_compiler(tmp_path):
    graph = example("causal", "bf16", 64)
    facts = build.find_facts(graph, "sm_80")
    seconds = {
        "key_tile=32": (0.95, 0.95),
        "key_tile=48,stages=3": (0.9, 0.9),
        "key_tile=80": (0.5, 1.1),
        "key_tile=96": (0.5, 0.5),
        "decode.stages=3": (0.97, 0.97),
        "shares.stages=3": (0.99, 0.99),
    }
    rivals = [Kernel("sm_80", s, "", "", ["check"], ["a", "b"], facts=facts) for s in seconds]
    outcomes = {jobs.step_name(x, k.label): Outcome() for k in rivals for x in ("check", "a", "b")}
    outcomes["check [sm_80 key_tile=96]"] = Outcome(error="off")
    for i, case in enumerate("ab"):
        race = {"sm_80": 1} | {k.label: seconds[k.schedule][i] for k in rivals}
        outcomes[case] = Outcome({"seconds": race})
    table = tuning.write_table(tuning.list_trials(rivals, outcomes), "a test")
    assert table.splitlines()[1:] == [
        "sm_80 bf16 64x64 mask: key_tile=48 stages=3  # 1.11 times as fast",
        "sm_80 bf16 64x64 mask: decode.stages=3  # 1.03 times as fast",
    ]
    (tmp_path / "table").write_text(table)
    flags = ["--target=sm_80", f"--schedule={tmp_path}/table", "--emit=tiled", "-o", "-"]
    tiled = subprocess.check_output(["attn-compile", "-", *flags], input=graph.text, text=True)
    assert re.search("key_tile = 48, .* stages = 3", tiled)
