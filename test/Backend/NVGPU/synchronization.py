"""Removes each barrier, wait, fence and arrival from a library in turn, and runs what is left.

Each removal must make the simulator fault or the result wrong, but for the few that --spare names.
"""

# DEFINE: %{remove} = %simulate %python -B %s

# The exception in an mma.sync kernel is the empty group that a task with no keys
# commits. There are two such kernels, for prefill and decode.

# DEFINE: %{mma} = --spare cp.async.commit_group cp.async.commit_group
# RUN: %{remove} sm_80:bottom_right:bf16:64 %{mma}
# RUN: %{remove} sm_80:bottom_right:f32:128 %{mma}

# On Hopper, the fence before the scores also covers the output product that
# follows them, and the last bar.sync only leaves its barrier empty.

# DEFINE: %{hopper} = --spare cp.async.commit_group wgmma.fence bar.sync
# RUN: %{remove} sm_90a:bottom_right:bf16:64 %{hopper}
# RUN: %{remove} sm_90a:bottom_right:bf16:128 %{hopper}

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path

from kernels import Case, Problem, embedded_ptx

from harness.abi import KernelError
from harness.devices import Cuda
from harness.oracle import MismatchError

SYNCHRONIZATION = re.compile(
    r"\b(bar\.|barrier\.|mbarrier\.(arrive|try_wait)|fence\.proxy|wgmma\.fence"
    r"|\S*(commit|wait)_group)[^;]*;"
)


def removed(instruction):
    """Text of the same length that does nothing. A wait succeeds at once."""
    wait = re.match(r"mbarrier\.try_wait\S*\s+(\S+),", instruction)
    return (f"mov.pred {wait[1]}, 1;" if wait else "").ljust(len(instruction))


def faults(device, library, problems):
    try:
        for problem in problems:
            problem.solve(device, library)
    except KernelError as error:
        assert "launch failure" in str(error), error
        return True
    except MismatchError:
        return True
    return False


def unneeded(case, folder):
    """Yields the opcode of each instruction that the kernels can do without."""
    device = Cuda()
    library = case.compile(folder)
    # Decode; prefill that reuses every stage and has ragged ends; many tasks of one tile;
    # and many of none, past which the producer runs ahead.
    problems = [Problem(case, 1, 16, 500), Problem(case, 2, 450, 500), Problem(case, 12, 40, 40)]
    problems.append(Problem(case, 1, 2500, 9))
    assert not faults(device, library, problems)

    ptx = embedded_ptx(library)
    # The kernel for shares of the keys has the key loop of the one for prefill.
    twin = re.search(r"\.entry \w+(wgmma_shares|shares_\d+)\(.*?\.entry", ptx, re.DOTALL)
    matches = [m for m in SYNCHRONIZATION.finditer(ptx) if m.start() not in range(*twin.span())]
    assert len(matches) > 10
    for match in matches:
        changed = ptx[: match.start()] + removed(match[0]) + ptx[match.end() :]
        mutant = folder / f"without-{match.start()}.so"
        mutant.write_bytes(library.read_bytes().replace(ptx.encode(), changed.encode()))
        if not faults(device, mutant, problems):
            line = ptx.count("\n", 0, match.start()) + 1
            print(f"{case} runs without line {line}: {match[0]}")
            yield re.match(r"\w+(\.async)?\.\w+", match[0])[0]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("case", type=Case.parse)
parser.add_argument("--spare", nargs="*", default=[], help="an opcode for each such instruction")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    unexpected = Counter(unneeded(options.case, Path(scratch))) - Counter(options.spare)
assert not unexpected, unexpected
