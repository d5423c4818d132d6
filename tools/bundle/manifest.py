"""What a bundle holds, and the options that choose among it when building and when running."""

import argparse
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from bench.cases import regex

#: The functions of torch_checks.py, which only the process that runs them imports.
TORCH_CHECKS = (
    "sdpa",
    "streams",
    "cuda_graph",
    "gradients",
    "flex",
    "jit",
    "recurrence",
    "compile",
)


@dataclass(frozen=True)
class Kernel:
    target: str
    #: Empty for the default, and otherwise that of a rival.
    schedule: str
    graph: str
    #: Relative to the bundle.
    library: str
    checks: list[str]
    cases: list[str]
    #: Why it did not compile.
    error: str = ""
    #: Of a rival: what a table's entry for its attention has before the colon.
    facts: str = ""

    @property
    def label(self) -> str:
        return f"{self.target} {self.schedule}".strip()


def save(kernels: list[Kernel], bundle: Path) -> None:
    (bundle / "manifest.json").write_text(json.dumps([asdict(k) for k in kernels], indent=1))


def load(bundle: Path) -> list[Kernel]:
    return [Kernel(**fields) for fields in json.loads((bundle / "manifest.json").read_text())]


def add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--filter", type=regex, default="", help="only checks and cases named so")
    parser.add_argument("--candidates", type=regex, help="only schedules labelled so")
    parser.add_argument("--no-check", action="store_true", help="skip the checks")
    parser.add_argument("--no-time", action="store_true", help="skip the timed cases")


def select_torch_checks(options: argparse.Namespace) -> list[str]:
    names = [f"torch/{name}" for name in TORCH_CHECKS]
    return [] if options.no_check else list(filter(options.filter.search, names))


def select(kernels: list[Kernel], options: argparse.Namespace) -> list[Kernel]:
    """Keeps the work that the filters ask for, and the kernels that have any."""
    narrowed = [
        replace(
            kernel,
            checks=[] if options.no_check else list(filter(options.filter.search, kernel.checks)),
            cases=[] if options.no_time else list(filter(options.filter.search, kernel.cases)),
        )
        for kernel in kernels
        if not options.candidates or options.candidates.search(kernel.label)
    ]
    chosen = [kernel for kernel in narrowed if kernel.checks or kernel.cases]
    if not chosen and not select_torch_checks(options):
        raise SystemExit("error: the filters leave nothing to do")
    return chosen
