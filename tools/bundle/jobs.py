"""The work of the bundle's processes: checking kernels, and timing them."""

from functools import partial
from pathlib import Path

from bench.cases import GPU_CASES, Case
from bundle.manifest import Kernel
from bundle.supervisor import Worker
from harness.checks import all_checks, variant_check
from harness.problems import Check, run_check
from harness.sampling import Effort

PEER_SECONDS = 120  # FlexAttention compiles on its first call


def bundled_checks() -> dict[str, Check]:
    """The tests' checks, and one for each timed graph that has none there."""
    checks = all_checks()
    covered = {c.graph.name for c in checks if c.name.startswith(("shapes/", "examples/"))}
    checks += [
        variant_check("timed", case.variant, case.dtype, case.width)
        for case in GPU_CASES
        if isinstance(case, Case) and not case.wrt and case.graph.name not in covered
    ]
    return {check.name: check for check in checks}


def step_name(subject: str, contender: str) -> str:
    return f"{subject} [{contender}]"


def check_kernels(
    bundle: Path, kernels: list[Kernel], effort: Effort, seconds: float, worker: Worker
) -> None:
    checks = bundled_checks()
    for kernel in kernels:
        library = str(bundle / kernel.library)
        for check in kernel.checks:
            name = step_name(check, kernel.label)
            if name not in worker.earlier:
                action = partial(run_check, worker.device, library, checks[check], effort)
                worker.step(name, action, seconds)


def time_kernels(
    bundle: Path, kernels: list[Kernel], peers: list[str], seconds: float, worker: Worker
) -> None:
    """Times kernels of one graph. Races wait until all first calls, which compile, are over."""
    from bench import gpu  # only these processes pay for importing PyTorch

    dead = {name.partition("[")[2][:-1] for name, past in worker.earlier.items() if past.fatal}
    races = []
    for case in GPU_CASES:
        entrants = [kernel for kernel in kernels if case.name in kernel.cases]
        if not entrants or case.name in worker.earlier:
            continue
        race = gpu.Race(case)
        if not worker.step(step_name(case.name, "inputs"), race.prepare, PEER_SECONDS):
            continue
        for kernel in entrants:
            if kernel.label not in dead:
                enter = partial(race.enter_kernel, kernel.label, str(bundle / kernel.library))
                worker.step(step_name(case.name, kernel.label), enter, seconds)
        for peer in peers:
            if peer not in dead and gpu.can_run(peer, case):
                enter = partial(race.enter_peer, peer)
                worker.step(step_name(case.name, peer), enter, PEER_SECONDS)
        races.append(race)
    for race in races:
        worker.step(race.case.name, race.run, seconds, alone=True)
