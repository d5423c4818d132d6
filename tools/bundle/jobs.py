"""The work of the bundle's processes: checking kernels, and timing them."""

import importlib
import importlib.util
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path

from bench.cases import Case
from bench.gpu_cases import GPU_CASES
from bundle.manifest import Kernel
from bundle.supervisor import Worker
from harness.checks import all_checks, variant_check
from harness.problems import Check, run_check
from harness.sampling import Effort

#: Families of checks, by how much depends on them. Others follow.
FAMILIES = ["shapes", "shares", "examples", "tensor_cores", "quantized", "computed", "wide"]
FAMILIES += ["masks", "backward", "recurrence", "layers", "pitfalls"]
#: Checks that repeat others with another seed or format. Every fourth is kept.
REPEATS = re.compile(r"^computed/random-|^quantized/.*(d64|d128v128|x256)")
#: The name of the step that says why the PyTorch path cannot be checked, if it cannot.
TORCH = "torch"
PEER_SECONDS = 120  # FlexAttention compiles on its first call


def bundled_checks() -> dict[str, Check]:
    """The tests' checks, and one for each timed graph that has none there."""
    # A GPU fuses only static widths.
    checks = [check for check in all_checks() if not re.search("computed/.*-dynamic", check.name)]
    repeats = [check.name for check in checks if REPEATS.search(check.name)]
    checks = [check for check in checks if check.name not in repeats or check.name in repeats[::4]]
    covered = {c.graph.name for c in checks if c.name.startswith(("shapes/", "examples/"))}
    checks += [
        variant_check("timed", case.variant, case.dtype, case.width)
        for case in GPU_CASES
        if isinstance(case, Case) and not case.wrt and case.graph.name not in covered
    ]
    return {check.name: check for check in checks}


def step_name(subject: str, contender: str) -> str:
    return f"{subject} [{contender}]"


def family_of(kernel: Kernel) -> tuple[str, str]:
    return min((name.partition("/")[0] for name in kernel.checks), key=_rank), kernel.label


def _rank(family: str) -> int:
    return [*FAMILIES, family].index(family)


def order_checks(kernels: list[Kernel]) -> list[Kernel]:
    """One kernel of each family, then a second of each, so that all are reached early."""
    newest_first = sorted(kernels, key=lambda kernel: kernel.target, reverse=True)
    seen: Counter[tuple[str, str]] = Counter()
    turns = {}
    for kernel in newest_first:
        seen[family_of(kernel)] += 1
        turns[kernel.library] = seen[family_of(kernel)], _rank(family_of(kernel)[0])
    return sorted(newest_first, key=lambda kernel: turns[kernel.library])


def check_kernels(
    bundle: Path, kernels: list[Kernel], effort: Effort, seconds: float, worker: Worker
) -> None:
    """A family that has hung or crashed waits until the others are done."""
    checks = bundled_checks()
    steps = [(step_name(check, k.label), check, k) for k in kernels for check in k.checks]
    fatal = {name for name, outcome in worker.earlier.items() if outcome.fatal}
    deaths = Counter(family_of(kernel) for name, _, kernel in steps if name in fatal)
    for name, check, kernel in sorted(steps, key=lambda step: deaths[family_of(step[2])]):
        if name not in worker.earlier:
            library = str(bundle / kernel.library)
            action = partial(run_check, worker.device, library, checks[check], effort)
            worker.step(name, action, seconds)


def _find_obstacle(has_wheel: bool) -> str:
    if not has_wheel and not importlib.util.find_spec("attnc"):
        return "attnc is not installed; give its wheel with --wheel"
    if not importlib.util.find_spec("torch"):
        return "PyTorch is not installed"
    if not importlib.import_module("torch").cuda.is_available():
        return "this PyTorch has no CUDA"
    importlib.import_module("attnc")
    try:
        importlib.import_module("attnc.torch")
    except ImportError as error:
        if "attnc needs" not in str(error):
            raise
        return str(error)
    return ""


def check_pytorch(names: list[str], package: Path | None, worker: Worker) -> None:
    """`package` is an unpacked wheel."""
    if package:
        sys.path.insert(0, str(package))
    probe = partial(_find_obstacle, package is not None)
    if not worker.step(TORCH, probe, PEER_SECONDS) or probe():
        return
    module = importlib.import_module("bundle.torch_checks")
    for name in names:
        if name not in worker.earlier:
            check = getattr(module, name.replace("torch/", "check_"))
            worker.step(name, partial(check, "cuda"), PEER_SECONDS)


def time_kernels(
    bundle: Path,
    kernels: list[Kernel],
    peers: list[str],
    seconds: float,
    rehearse: bool,
    worker: Worker,
) -> None:
    """Times kernels of one graph. Races wait until all first calls, which compile, are over."""
    from bench import gpu  # only these processes pay for importing PyTorch

    dead = {name.partition("[")[2][:-1] for name, past in worker.earlier.items() if past.fatal}
    races = []
    for case in GPU_CASES:
        entrants = [kernel for kernel in kernels if case.name in kernel.cases]
        if not entrants or case.name in worker.earlier:
            continue
        race = (
            gpu.Race(case.rehearsal(), worker.device, 1)
            if rehearse
            else gpu.Race(case, worker.device)
        )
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
