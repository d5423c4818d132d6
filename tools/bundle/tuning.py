"""Makes a table of schedules from the races of rivals against the defaults."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from bundle.jobs import step_name
from bundle.manifest import Kernel
from bundle.supervisor import Outcome

#: A rival wins if it is this much faster on average, and in no case much slower.
LEAST_GAIN, MOST_LOSS = 1.02, 0.97


@dataclass(frozen=True)
class Trial:
    facts: str
    schedule: str
    #: Over the default, for each case. Empty if any check or case failed or was not reached.
    speedups: list[float]

    @property
    def kernel(self) -> tuple[str, str]:
        """Trials of different kernels do not bear on each other."""
        return self.facts, self.schedule.partition("=")[0].rpartition(".")[0]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.speedups)

    @property
    def wins(self) -> bool:
        return bool(self.speedups) and self.mean >= LEAST_GAIN and min(self.speedups) >= MOST_LOSS


def _speedups(rival: Kernel, outcomes: dict[str, Outcome]) -> list[float]:
    steps = [outcomes.get(step_name(name, rival.label)) for name in rival.checks + rival.cases]
    races = [(outcomes.get(case, Outcome()).value or {}).get("seconds", {}) for case in rival.cases]
    if all(step and not step.error for step in steps) and all(
        rival.target in seconds and rival.label in seconds for seconds in races
    ):
        return [seconds[rival.target] / seconds[rival.label] for seconds in races]
    return []


def list_trials(kernels: list[Kernel], outcomes: dict[str, Outcome]) -> list[Trial]:
    """Graphs with the same facts share an entry, and so a trial."""
    parts = defaultdict(list)
    for kernel in kernels:
        if kernel.facts:
            parts[kernel.facts, kernel.schedule].append(_speedups(kernel, outcomes))
    return [
        Trial(facts, schedule, [x for own in lists for x in own] if all(lists) else [])
        for (facts, schedule), lists in parts.items()
    ]


def write_table(trials: list[Trial], device: str) -> str:
    """The best winner for each kernel, in the form that attn-compile's --schedule reads."""
    winners = sorted((trial for trial in trials if trial.wins), key=lambda trial: trial.mean)
    best = {trial.kernel: trial for trial in winners}
    lines = [f"# Tuned for {device}. What has no entry keeps its default schedule."]
    for _, trial in sorted(best.items()):
        fields = trial.schedule.replace(",", " ")
        lines.append(f"{trial.facts}: {fields}  # {trial.mean:.2f} times as fast")
    return "\n".join([*lines, ""])
