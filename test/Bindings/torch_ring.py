# REQUIRES: torch
# RUN: %pytest %s
import os
import subprocess
import sys

import pytest
from samples import ROOT


@pytest.mark.parametrize("ranks", [2, 3])
def test_gloo_ranks_on_loopback(ranks, tmp_path):
    example = ROOT / "examples/distributed/ring.py"
    command = [sys.executable, example, "--tokens=1998", f"--init-method=file://{tmp_path}/store"]
    shared = os.environ | {"WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(command, env=shared | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(ranks)
    ]
    try:
        for rank, process in enumerate(processes):
            output = process.communicate(timeout=300)[0].decode()
            assert output.startswith(f"rank {rank}: {1998 // ranks} tokens match")
    finally:
        for process in processes:
            process.kill()
