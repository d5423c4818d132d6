"""Requires that ptxas has no complaint about each case, and gives it tensor-core instructions."""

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
    yield from (f"{kernel} spills {size} bytes" for kernel, size in spills if size != "0")
    # A serialised wgmma and an ignored setmaxnreg are only numbered remarks, such as (C7508).
    yield from re.findall(r".*(?:warning|\(C\d+\)).*", log)

    sass = output_of(triton.knobs.nvidia.nvdisasm.path, "-c", cubin)
    hopper = case.target == "sm_90a" and case.dtype != "f32"
    wanted = ["HMMA", "LDSM", "LDGSTS"] + ["HGMMA", "UTMALDG", "USETMAXREG"] * hopper
    yield from (f"the SASS has no {name}" for name in wanted if name not in sass)


with tempfile.TemporaryDirectory() as scratch:
    cases = map(Case.parse, sys.argv[1:])
    found = [f"{case}: {text}" for case in cases for text in complaints(case, Path(scratch))]
sys.exit("\n".join(found) or 0)
