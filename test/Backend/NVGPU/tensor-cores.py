"""Each kind of projection, and fp8, takes its own instructions and agrees with NumPy.

With ptxas, nothing spills and no wgmma is serialised.
"""

# RUN: %simulate %python -B %s sm_90a projections-plain projections-rotated projections-fp8-blocks \
# RUN:   attention-fp8-tokens
# RUN: %simulate %python -B %s sm_80 projections-rotated

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kernels import embedded_ptx

from harness import tensor_cores
from harness.devices import Cuda
from harness.problems import run_check
from harness.sampling import Effort

TMA, FP8 = "cp.async.bulk.tensor", r"wgmma.mma_async\S*k32.f32.e4m3.e4m3"
#: What the PTX of each check has on Hopper. Only the schedule's `fp8` allows FP8.
WANTED = {
    "projections-plain": [TMA, "wgmma.mma_async", "setmaxnreg", r"st.global.v2.b32"],
    "projections-rotated": [TMA, "wgmma.mma_async", "mma.sync"],
    "projections-fp8-blocks": [TMA, FP8],
    "attention-fp8-tokens": [TMA, FP8, "cvt.rn.satfinite.e4m3x2.f32"],
}

target, *names = sys.argv[1:]
checks = {check.name.removeprefix("tensor_cores/"): check for check in tensor_cores.checks()}
with tempfile.TemporaryDirectory() as scratch:
    for name in names:
        library, source = Path(scratch, f"{name}.so"), Path(scratch, f"{name}.ptx")
        checks[name].graph.compile(library, [f"--target={target}"])
        ptx = embedded_ptx(library)
        for pattern in WANTED[name] if target == "sm_90a" else ["mma.sync"]:
            assert re.search(pattern, ptx), f"{name} has no {pattern}"
        run_check(Cuda(), str(library), checks[name], Effort(shapes=0, scores=0))
        if shutil.which("ptxas"):
            source.write_text(ptx)
            command = ["ptxas", "-v", f"-arch={target}", source, "-o", source.with_suffix(".cubin")]
            log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
            assert not re.search(r" [1-9]\d* bytes spill|\(C\d+\)", log), log
