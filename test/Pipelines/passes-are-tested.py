"""Each registered pass has a test that runs it alone, and checks its IR or its diagnostics."""

# RUN: %python %s
# END.

import re
import subprocess
import sys
from pathlib import Path

listing = subprocess.check_output(["attn-opt", "--help"], text=True)
passes = set(re.findall(r"--(attn-[-\w]+)", listing.partition("Pass Pipelines:")[0]))
assert len(passes) > 20, passes

ALONE = re.compile(
    r"RUN: attn-opt %s --(attn-[-\w]+)(?:='[^']*'|=\S+)?"
    r"(?: --split-input-file| --verify-diagnostics)*(?: \| FileCheck|(?<=--verify-diagnostics)\n)"
)
tested = set()
for test in Path(__file__).parents[1].rglob("*.mlir"):
    tested.update(ALONE.findall(re.sub(r"\s*\\\n.*RUN:\s*", " ", test.read_text(errors="replace"))))
sys.exit("\n".join(f"{name} has no test of its own" for name in sorted(passes - tested)) or 0)
