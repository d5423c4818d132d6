"""Compiles the harness's checks for one target, runs them there, and compares with NumPy."""

import argparse
import faulthandler
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import avx512

from harness.checks import all_checks
from harness.devices import Cuda, Emulated, Host
from harness.graphs import CompileError
from harness.oracle import MismatchError
from harness.problems import run_check
from harness.sampling import Effort

#: Each as LLVM and as QEMU name it.
ARM_CPUS = {"neon": ("neoverse-n1", "neoverse-n1"), "bfmmla": ("neoverse-v1", "max,sve256=on")}
TARGETS = f"cpu, sse2, avx2, {', '.join([*avx512.CPUS, *ARM_CPUS])}, or a chip such as sm_80"


def emulated(compiler, emulator, folder):
    server = folder / "server"
    source = Path(__file__).with_name("server.c")
    subprocess.run([compiler, "-O1", source, "-o", server, "-ldl"], check=True)
    return Emulated([*emulator, str(server)])


def open_target(name, folder):
    """Returns the device, attn-compile's flags, and how hard the device can work."""
    if name == "cpu":
        return Host(), [], Effort(shapes=8, scores=1_500_000, repeats=(1, 3))
    slow = Effort(shapes=2, scores=100_000)
    if name == "sse2":
        return Host(), ["--mcpu=x86-64"], slow
    if name in avx512.CPUS:
        return Host(), [f"--mcpu={avx512.CPUS[name]}"], slow
    if name == "avx2":
        device = emulated("gcc", ["qemu-x86_64", "-cpu", "Haswell,check=off"], folder)
        return device, ["--mcpu=haswell"], slow
    if name in ARM_CPUS:
        emulator = ["qemu-aarch64", "-cpu", ARM_CPUS[name][1], "-L", "/usr/aarch64-linux-gnu"]
        device = emulated("aarch64-linux-gnu-gcc", emulator, folder)
        return device, ["--mtriple=aarch64-linux-gnu", f"--mcpu={ARM_CPUS[name][0]}"], slow
    return Cuda(), [f"--target={name}"], Effort(shapes=5, scores=400_000)


def build(target, graph, library, flags):
    if target in avx512.CPUS:
        avx512.build(target, graph, library, flags)
    else:
        graph.compile(library, flags)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help=TARGETS)
    parser.add_argument("filter", nargs="*", help="regular expressions; each must name a check")
    parser.add_argument("--schedule", default="")
    parser.add_argument("--shapes", type=int, help="random shapes for each check")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    checks = {}
    for pattern in options.filter or [""]:
        matches = {check.name: check for check in all_checks() if re.search(pattern, check.name)}
        checks |= matches or sys.exit(f"no check matches {pattern}")
    device, flags, effort = open_target(options.target, folder)
    shapes = effort.shapes if options.shapes is None else options.shapes
    effort = Effort(shapes, effort.scores, effort.repeats, seed=options.seed)

    failures = 0
    for name, check in checks.items():
        print(name, end=": ", flush=True)
        library = folder / f"{check.graph.name}.so"
        begin = time.monotonic()
        try:
            if not library.exists():
                build(
                    options.target, check.graph, library, [*flags, f"--schedule={options.schedule}"]
                )
            count, share = run_check(device, str(library), check, effort)
        except (CompileError, MismatchError) as error:
            failures += 1
            print(f"FAILED: {error}")
        else:
            seconds = time.monotonic() - begin
            print(f"{count} problems, {share:.0%} of the allowed error, {seconds:.1f} s")
    return int(failures > 0)


if __name__ == "__main__":
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
