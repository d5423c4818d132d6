"""Checks this bundle's kernels against float64, times them beside peers, or tunes them.

Each of --no-time, --no-check and --tune=TABLE is one run that ends within ten minutes.
"""

import argparse
import json
import os
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from bench.cases import GPU_PEERS, names_among
from bundle import jobs, manifest, report, tuning
from bundle.manifest import Kernel
from bundle.supervisor import Job, Outcome, supervise
from harness.devices import Cuda
from harness.sampling import Effort


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 BUNDLE", description=__doc__)
    manifest.add_filters(parser)
    add = parser.add_argument
    add("--tune", type=Path, metavar="TABLE", help="race the rivals, and write the winners here")
    add("--wheel", type=Path, help="attnc's wheel, for the checks of the PyTorch path")
    add("--peers", type=names_among(GPU_PEERS), default=GPU_PEERS, help=",".join(GPU_PEERS))
    add("--shapes", type=int, default=10, help="random shapes for each check")
    add("--seed", type=int, default=0)
    add("--rehearse", action="store_true", help="use tiny cases, whose times mean nothing")
    add("--jobs", type=int, default=min(12, os.cpu_count() or 1), help="processes that check")
    add("--timeout", type=float, default=30, help="seconds after which a kernel has hung")
    add("--deadline", type=float, default=540, help="seconds after which the table is printed")
    add("--json", type=Path, help="also write every outcome to this file")
    options = parser.parse_args()
    if options.tune and options.no_time:
        parser.error("--tune times its rivals, so it cannot go with --no-time")
    if options.wheel and not zipfile.is_zipfile(options.wheel):
        parser.error(f"--wheel: {options.wheel} is no wheel")
    for path in filter(None, [options.tune, options.json]):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write {path}")
    return options


def runs_on(target: str, capability: int) -> bool:
    needed = int(target.removeprefix("sm_").removesuffix("a"))
    return capability == needed if target.endswith("a") else capability >= needed


def choose_contenders(kernels: list[Kernel], options: argparse.Namespace) -> list[Kernel]:
    """Only a graph's newest target is timed, and rivals only tune, unless they are asked for."""
    newest = {k.graph: k.target for k in sorted(kernels, key=lambda kernel: kernel.target)}
    if options.tune:
        rivals = [k for k in kernels if k.schedule and k.cases and k.target == newest[k.graph]]
        if not rivals:
            raise SystemExit("error: this bundle and the filters leave no rival to tune")
        raced = {case for rival in rivals for case in rival.cases}
        defaults = [
            replace(k, checks=[], cases=[case for case in k.cases if case in raced])
            for k in kernels
            if not k.schedule and k.target == newest[k.graph]
        ]
        return [k for k in defaults if k.cases] + rivals
    if options.candidates:
        return kernels
    defaults = [k for k in kernels if not k.schedule]
    defaults = [k if k.target == newest[k.graph] else replace(k, cases=[]) for k in defaults]
    return [k for k in defaults if k.checks or k.cases]


def plan(
    bundle: Path, kernels: list[Kernel], effort: Effort, options: argparse.Namespace
) -> tuple[list[Job], list[Job]]:
    checked = jobs.order_checks([kernel for kernel in kernels if kernel.checks])
    checking: list[Job] = [
        partial(jobs.check_kernels, bundle, checked[first :: options.jobs], effort, options.timeout)
        for first in range(min(options.jobs, len(checked)))
    ]
    by_graph: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        if kernel.cases:
            by_graph.setdefault(kernel.graph, []).append(kernel)
    peers = [] if options.tune else options.peers
    # Those with the most cases go first, so that the last to end is short.
    groups = sorted(by_graph.values(), key=lambda group: -len(group[0].cases))
    timing: list[Job] = [
        partial(jobs.time_kernels, bundle, group, peers, options.timeout, options.rehearse)
        for group in groups
    ]
    return checking, timing


def run_jobs(
    checking: list[Job], timing: list[Job], start: float, options: argparse.Namespace
) -> dict[str, Outcome]:
    # Checks hold back the timing, so kernels that hang may use only part of the time.
    end_of_checks = start + options.deadline * (0.6 if timing else 1)
    with (
        tempfile.NamedTemporaryFile() as file,
        ThreadPoolExecutor(len(checking) + 1) as checkers,
        # Each holds PyTorch and its cases' tensors, so memory limits their number.
        ThreadPoolExecutor(2 * options.jobs) as timers,
    ):
        lock = Path(file.name)
        parts = [checkers.submit(supervise, job, lock, end_of_checks) for job in checking]
        parts += [timers.submit(supervise, job, lock, start + options.deadline) for job in timing]
        return {name: outcome for part in parts for name, outcome in part.result().items()}


def main(bundle: Path) -> int:
    options = parse_options()
    start = time.monotonic()
    try:
        device = Cuda()
    except OSError as error:
        raise SystemExit(f"error: no usable NVIDIA driver: {error}") from error
    held = manifest.select(manifest.load(bundle), options)
    torch_checks = [] if options.tune else manifest.select_torch_checks(options)
    runnable = [kernel for kernel in held if runs_on(kernel.target, device.capability())]
    if held and not runnable:
        raise SystemExit(f"error: no kernel here is for sm_{device.capability()}")
    kernels = choose_contenders(runnable, options)

    # The processes are the parallelism; each keeps to one thread.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ[variable] = "1"
    scores = 100_000 if options.rehearse else 3_000_000
    effort = Effort(options.shapes, scores, (0, 0), device.can_capture(), options.seed)
    checking, timing = plan(bundle, [k for k in kernels if not k.error], effort, options)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ATTNC_CACHE_DIR"] = f"{scratch}/cache"
        if torch_checks:
            if options.wheel:
                with zipfile.ZipFile(options.wheel) as wheel:
                    wheel.extractall(scratch)
            package = Path(scratch) if options.wheel else None
            checking.append(partial(jobs.check_pytorch, torch_checks, package))
        outcomes = run_jobs(checking, timing, start, options)

    if options.json:
        options.json.write_text(json.dumps({n: asdict(o) for n, o in outcomes.items()}, indent=1))
    print(f"{device.name()}, {time.monotonic() - start:.0f} s")
    if not effort.capture:
        print("skipped: CUDA graph capture, which this driver lacks")
    if skipped := sorted({k.target for k in held} - {k.target for k in runnable}):
        print(f"skipped: {', '.join(skipped)}, which this chip cannot run")
    if options.tune:
        trials = tuning.list_trials(kernels, outcomes)
        report.show_trials(trials)
        place = "a rehearsal, whose times mean nothing" if options.rehearse else device.name()
        options.tune.write_text(table := tuning.write_table(trials, place))
        print(f"\n{table}", end="")
    else:
        report.show_table(kernels, options.peers, outcomes, options.rehearse)
    return 0 if report.show_failures(kernels, torch_checks, outcomes) else 1
