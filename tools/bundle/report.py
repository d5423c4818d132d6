"""The bundle's closing table."""

from collections.abc import Iterator

from bench.cases import GPU_CASES, Case, LayerCase
from bench.tables import markdown
from bundle.jobs import step_name
from bundle.manifest import Kernel
from bundle.supervisor import Outcome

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
    case: Case | LayerCase, labels: list[str], peers: list[str], outcomes: dict[str, Outcome]
) -> list[str]:
    rates = outcomes[case.name].value or {}

    def cell(contender: str) -> str:
        if contender in rates:
            return f"{rates[contender]:.0%}" if case.memory_bound else f"{rates[contender]:.0f}"
        return "FAIL" if outcomes.get(step_name(case.name, contender), Outcome()).error else ""

    ours, theirs = (max((rates.get(n, 0) for n in names), default=0) for names in (labels, peers))
    return [case.name, *map(cell, labels + peers), f"{ours / theirs:.2f}" if ours * theirs else ""]


def show(kernels: list[Kernel], peers: list[str], outcomes: dict[str, Outcome]) -> bool:
    """Returns whether all of our own work succeeded; a peer's failure is only noted."""
    peer_errors = {
        (peer, outcome.error[:60]): f"note: {name}: {outcome.error[:200]}"
        for name, outcome in outcomes.items()
        for peer in peers
        if outcome.error and name.endswith(step_name("", peer))
    }
    for note in list(peer_errors.values())[:5]:
        print(note)
    failures = sorted(_failures(kernels, outcomes), key=lambda f: f.endswith(NOT_REACHED.error))
    for failure in failures[:SHOWN_FAILURES]:
        print(f"FAIL {failure[:240]}")

    labels = _labels(kernels)
    rows = list(_check_rows(kernels, outcomes))
    header = ["case", *labels]
    if timed := [case for case in GPU_CASES if case.name in outcomes]:
        header += [*peers, "best / peer"]
        rows += [_timing_row(case, labels, peers, outcomes) for case in timed]
        print("\nTFLOP/s of useful work; for decode, the share of a copy's bandwidth.")
    print(f"\n{markdown(header, rows)}\n\n{len(failures)} failure{'s' * (len(failures) != 1)}")
    return not failures
