"""Default schedules assemble with no spills, no serialised wgmma and no ignored setmaxnreg.

Their SASS has tensor-core instructions.
"""

# REQUIRES: ptxas
# DEFINE: %{assemble} = %python -B %s

# RUN: %{assemble} sm_80:causal:bf16:64 sm_80:plain:bf16:128 sm_86:causal:f16:256 \
# RUN:   sm_80:causal:f32:128 sm_90a:causal:bf16:64 sm_90a:causal:bf16:128 \
# RUN:   sm_90a:plain:f16:192 sm_90a:causal:bf16:256 sm_80:causal:f32:256

# The backward kernels.

# RUN: %{assemble} sm_90:causal:bf16:128:qkv sm_80:causal:bf16:64:qkv

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from kernels import Case, embedded_ptx


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def complaints(case, folder):
    source, cubin = folder / "kernels.ptx", folder / "kernels.cubin"
    ptx = embedded_ptx(case.compile(folder))
    source.write_text(ptx)
    log = output_of("ptxas", "-v", f"-arch={case.target}", source, "-o", cubin)
    spills = re.findall(r"for (\w+)\n.* (\d+) bytes spill stores", log)
    assert len(spills) == ptx.count(".entry"), log
    for kernel, size in spills:
        if int(size) > 0:
            yield f"{kernel} spills {size} bytes"
    # A serialised wgmma and an ignored setmaxnreg are only numbered remarks, such as (C7508).
    yield from re.findall(r".*(?:warning|\(C\d+\)).*", log)

    sass = output_of(triton.knobs.nvidia.nvdisasm.path, "-c", cubin)
    hopper = case.target == "sm_90a" and case.dtype != "f32" and case.width <= 256
    wanted = ["HMMA", "LDSM", "LDGSTS"] + ["HGMMA", "UTMALDG", "USETMAXREG"] * hopper
    yield from (f"the SASS has no {name}" for name in wanted if name not in sass)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", type=Case.parse, nargs="+")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    found = [
        f"{case}: {text}" for case in options.cases for text in complaints(case, Path(scratch))
    ]
sys.exit("\n".join(found) or 0)
