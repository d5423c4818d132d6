"""No default schedule has a bank conflict, and each reads whole sectors.

There is a case for each row of the tables of mma.sync schedules, and each runs prefill and decode.
The simulator does not count wgmma and TMA, which follow a fixed swizzle.
"""

# RUN: %simulate %python -B %s \
# RUN:   sm_80:causal:bf16:64:qkv sm_80:causal:f16:96 sm_80:causal:bf16:256 \
# RUN:   sm_86:causal:f16:256 sm_80:causal:f32:64:qkv sm_86:causal:f32:128 \
# RUN:   sm_80:causal:f32:256 sm_90a:causal:bf16:64 sm_90a:causal:bf16:128

import csv
import os
import sys
import tempfile
from pathlib import Path

from kernels import Case, Problem

from harness.devices import Cuda


def check(device, case, folder, report):
    library = case.compile(folder)
    for queries in (16, 200):
        Problem(case, 1, queries, 300).solve(device, library)
    rows = list(csv.DictReader(report.read_text().splitlines(), delimiter="\t"))
    report.unlink()

    watched = [row for row in rows if row["space"] == "shared" or "cp.async" in row["opcode"]]
    assert {"ldmatrix", "cp"} <= {row["opcode"].split(".")[0] for row in watched}
    wasteful = [row for row in watched if int(row["excess"])]
    assert not wasteful, (str(case), wasteful)
    print(case, sum(int(row["requests"]) for row in watched), "requests")


with tempfile.TemporaryDirectory() as scratch:
    report = Path(scratch, "report.tsv")
    os.environ["ATTN_SIM_REPORT"] = str(report)
    device = Cuda()
    for text in sys.argv[1:]:
        check(device, Case.parse(text), Path(scratch), report)
