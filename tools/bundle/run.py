"""Checks this bundle's kernels against float64, and times them beside PyTorch's."""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from bench.cases import GPU_PEERS, names_among
from bundle import jobs, manifest, report
from bundle.manifest import Kernel
from bundle.supervisor import Job, supervise
from harness.devices import Cuda
from harness.sampling import Effort


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 BUNDLE", description=__doc__)
    manifest.add_filters(parser)
    add = parser.add_argument
    add("--peers", type=names_among(GPU_PEERS), default=GPU_PEERS, help=",".join(GPU_PEERS))
    add("--shapes", type=int, default=10, help="random shapes for each check")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=min(12, os.cpu_count() or 1), help="processes that check")
    add("--timeout", type=float, default=30, help="seconds after which a kernel has hung")
    add("--deadline", type=float, default=540, help="seconds after which the table is printed")
    add("--json", type=Path, help="also write every outcome to this file")
    return parser.parse_args()


def runs_on(target: str, capability: int) -> bool:
    needed = int(target.removeprefix("sm_").removesuffix("a"))
    return capability == needed if target.endswith("a") else capability >= needed


def plan(
    bundle: Path, kernels: list[Kernel], effort: Effort, options: argparse.Namespace
) -> tuple[list[Job], list[Job]]:
    checked = [kernel for kernel in kernels if kernel.checks]
    # Should time run out, the kernels made for this very chip matter most.
    checked.sort(key=lambda kernel: kernel.target, reverse=True)
    checking: list[Job] = [
        partial(jobs.check_kernels, bundle, checked[first :: options.jobs], effort, options.timeout)
        for first in range(min(options.jobs, len(checked)))
    ]
    by_graph: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        if kernel.cases:
            by_graph.setdefault(kernel.graph, []).append(kernel)
    timing: list[Job] = [
        partial(jobs.time_kernels, bundle, group, options.peers, options.timeout)
        for group in by_graph.values()
    ]
    return checking, timing


def main(bundle: Path) -> int:
    options = parse_options()
    start = time.monotonic()
    try:
        device = Cuda()
    except OSError as error:
        raise SystemExit(f"error: no usable NVIDIA driver: {error}") from error
    kernels = manifest.select(manifest.load(bundle), options)
    runnable = [kernel for kernel in kernels if runs_on(kernel.target, device.capability())]
    if not runnable:
        raise SystemExit(f"error: no kernel here is for sm_{device.capability()}")

    # The processes are the parallelism; each keeps to one thread.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ[variable] = "1"
    effort = Effort(options.shapes, 3_000_000, (0, 0), device.can_capture(), options.seed)
    checking, timing = plan(bundle, [k for k in runnable if not k.error], effort, options)
    # Checks hold back the timing, so kernels that hang may use only part of the time.
    deadlines = [start + options.deadline * (0.6 if timing else 1)] * len(checking)
    deadlines += [start + options.deadline] * len(timing)
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(len(deadlines) + 1) as pool:
        parts = pool.map(
            supervise, checking + timing, [Path(lock.name)] * len(deadlines), deadlines
        )
        outcomes = {name: outcome for part in parts for name, outcome in part.items()}

    if options.json:
        options.json.write_text(json.dumps({n: asdict(o) for n, o in outcomes.items()}, indent=1))
    print(f"{device.name()}, {time.monotonic() - start:.0f} s")
    if not effort.capture:
        print("skipped: CUDA graph capture, which this driver lacks")
    if skipped := sorted({k.target for k in kernels} - {k.target for k in runnable}):
        print(f"skipped: {', '.join(skipped)}, which this chip cannot run")
    return 0 if report.show(runnable, options.peers, outcomes) else 1
