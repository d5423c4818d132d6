"""Runs the harness's checks on graphs that attn-opt has lowered without tiling them."""

# The unfused lowering and both references agree with NumPy.

# DEFINE: %{oracle} = %python %s
# DEFINE: %{checks} = chains/minus shapes/bottom_right-bf16-d7 \
# DEFINE:   'examples/(paged|sink_logits|token_major|merge|relative_bias)-f32'

# RUN: %{oracle} "" %{checks} graphs/.*rank2
# RUN: %{oracle} "--attn-lower-reference" %{checks}
# RUN: %{oracle} "--attn-lower-reference" 'forms/((gated|softpick)-f32|extremes|mixed.*d40)'
# RUN: %{oracle} "--attn-lower-reference" 'backward/(padding|gated|segments)-f32'
# RUN: %{oracle} "--attn-fuse --attn-lower-reference" %{checks}

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from harness.checks import all_checks
from harness.devices import Host
from harness.problems import run_check
from harness.sampling import Effort

passes, *patterns = sys.argv[1:]
for pattern in patterns:
    checks = [check for check in all_checks() if re.search(pattern, check.name)]
    assert checks, f"no check matches {pattern}"
    for check in checks:
        print(check.name, flush=True)
        command = ["attn-opt", "--attn-select-entries", *passes.split(), "--attn-lower-graph"]
        lowered = subprocess.run(
            command, input=check.graph.text, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
        assert not re.search(r"= attn\.", lowered), "an attn op is left"
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / f"{check.graph.name}.so"
            replace(check.graph, text=lowered, fuses=False).compile(library, [])
            run_check(Host(), str(library), check, Effort(shapes=0, scores=0))
