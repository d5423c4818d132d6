"""The bundle's closing table."""

from collections.abc import Iterator

from bench.gpu_cases import GPU_CASES
from bench.tables import markdown
from bundle.jobs import TORCH, step_name
from bundle.manifest import Kernel
from bundle.supervisor import Outcome
from bundle.tuning import Trial

SHOWN_FAILURES = 20
NOT_REACHED = Outcome(error="not reached")


def _failures(kernels: list[Kernel], outcomes: dict[str, Outcome]) -> Iterator[str]:
    for kernel in kernels:
        if kernel.error:
            yield f"{step_name(kernel.graph, kernel.label)}: did not compile: {kernel.error}"
            continue
        for subject in kernel.checks + kernel.cases:
            name = step_name(subject, kernel.label)
            if error := outcomes.get(name, NOT_REACHED).error:
                yield f"{name}: {error}"
    for case in dict.fromkeys(c for kernel in kernels if not kernel.error for c in kernel.cases):
        for name in (step_name(case, "inputs"), case):
            if error := outcomes.get(name, NOT_REACHED).error:
                yield f"{name}: {error}"
                break


def _check_rows(kernels: list[Kernel], outcomes: dict[str, Outcome]) -> Iterator[list[str]]:
    groups: dict[str, dict[str, list[Outcome]]] = {}
    for kernel in kernels:
        for check in kernel.checks:
            outcome = outcomes.get(step_name(check, kernel.label), NOT_REACHED)
            group = groups.setdefault(f"check {check.partition('/')[0]}", {})
            group.setdefault(kernel.label, []).append(outcome)
    for name, columns in groups.items():
        cells = [columns.get(label, []) for label in _labels(kernels)]
        yield [name, *(f"{sum(not o.error for o in c)}/{len(c)}" if c else "" for c in cells)]


def _labels(kernels: list[Kernel]) -> list[str]:
    return list(dict.fromkeys(kernel.label for kernel in kernels))


def _timing_row(
    case: str, labels: list[str], peers: list[str], outcomes: dict[str, Outcome], rehearsal: bool
) -> list[str]:
    race = outcomes[case].value or {"seconds": {}}
    seconds = race["seconds"]

    def cell(contender: str) -> str:
        if contender not in seconds:
            return "FAIL" if outcomes.get(step_name(case, contender), Outcome()).error else ""
        if rehearsal:
            return "ran"
        if race["copy"]:
            return f"{race['copy'] / seconds[contender]:.0%}"
        if race["flops"]:
            return f"{race['flops'] / 1e12 / seconds[contender]:.0f}"
        return f"{seconds[contender] * 1e6:.0f} µs"

    ours, theirs = (
        min((seconds[name] for name in names if name in seconds), default=0)
        for names in (labels, peers)
    )
    ratio = f"{theirs / ours:.2f}" if ours * theirs and not rehearsal else ""
    return [case, *map(cell, labels + peers), ratio]


def show_table(
    kernels: list[Kernel], peers: list[str], outcomes: dict[str, Outcome], rehearsal: bool
) -> None:
    """A peer's failure is only noted, and one that never ran has no column."""
    peer_errors = {
        (peer, outcome.error[:60]): f"note: {name}: {outcome.error[:200]}"
        for name, outcome in outcomes.items()
        for peer in peers
        if outcome.error and name.endswith(step_name("", peer))
    }
    for note in list(peer_errors.values())[:5]:
        print(note)
    labels = _labels(kernels)
    rows = list(_check_rows(kernels, outcomes))
    header = ["case", *labels]
    if timed := [case.name for case in GPU_CASES if case.name in outcomes]:
        found = [peer for peer in peers if any(step_name(c, peer) in outcomes for c in timed)]
        if absent := [peer for peer in peers if peer not in found]:
            print(f"skipped: the peers {', '.join(absent)}, which are absent or serve no case")
        header += [*found, "best / peer"]
        rows += [_timing_row(case, labels, found, outcomes, rehearsal) for case in timed]
        print("\nTFLOP/s of useful work; for decode, the share of a copy's bandwidth.")
    if rows:
        print(f"\n{markdown(header, rows)}")


def show_trials(trials: list[Trial]) -> None:
    def describe(trial: Trial) -> list[str]:
        if not trial.speedups:
            return ["FAIL", ""]
        return [f"{trial.mean:.2f}", f"{min(trial.speedups):.2f}"]

    rows = [[trial.facts, trial.schedule, *describe(trial)] for trial in trials]
    print(f"\n{markdown(['problem', 'rival', 'speed over the default', 'at worst'], rows)}")


def _torch_failures(names: list[str], outcomes: dict[str, Outcome]) -> list[str]:
    probe = outcomes.get(TORCH, NOT_REACHED)
    if probe.value:
        print(f"\nskipped: the PyTorch path, since {probe.value}")
        return []
    steps = [TORCH] if probe.error else names
    errors = {name: outcomes.get(name, NOT_REACHED).error for name in steps}
    passed = [name for name, error in errors.items() if not error]
    print(f"\nThe PyTorch path passes {len(passed)} of {len(names)} checks.")
    return [f"{name}: {error}" for name, error in errors.items() if error]


def show_failures(
    kernels: list[Kernel], torch_checks: list[str], outcomes: dict[str, Outcome]
) -> bool:
    """Returns whether all of our own work succeeded."""
    failures = _torch_failures(torch_checks, outcomes) if torch_checks else []
    failures += _failures(kernels, outcomes)
    failures.sort(key=lambda failure: failure.endswith(NOT_REACHED.error))
    print()
    for failure in failures[:SHOWN_FAILURES]:
        print(f"FAIL {failure[:240]}")
    print(f"{len(failures)} failure{'s' * (len(failures) != 1)}")
    return not failures
