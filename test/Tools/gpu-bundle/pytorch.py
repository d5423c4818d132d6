"""The bundle's calls of PyTorch and of its peers, as far as a CPU can make them."""

# REQUIRES: torch, python-package, large
# RUN: env PYTHONPATH=%root/tools:%{build}/python ATTNC_CACHE_DIR=%t %preload %pytest %s

from functools import partial

import pytest

from bench.gpu_cases import GPU_CASES, GraphCase, fp8_projection, projection
from bench.graph_workload import GraphWorkload
from bundle import torch_checks
from bundle.manifest import TORCH_CHECKS


@pytest.mark.parametrize("name", TORCH_CHECKS)
def test_check(name):
    check = getattr(torch_checks, f"check_{name}")
    if name in ("streams", "cuda_graph"):
        pytest.skip("it needs a GPU")
    check("cpu")


# A rehearsal keeps the sizes of weights, so those cases are made anew.
CASES = [x for x in GPU_CASES if isinstance(x, GraphCase) and not x.name.startswith("linear")]
CASES += [projection("q4_0", 3, 96, 64), fp8_projection(256)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_peer_computes_the_same(case):
    workload = GraphWorkload(case.rehearsal(), "cpu")
    peers = {"fla": partial(workload.fla, "attnc.torch.fla"), "eager": workload.eager}
    for peer in case.peers:
        contender = peers.get(peer, workload.sdpa)()
        workload.verify(contender)
        with pytest.raises(AssertionError, match="off by"):
            workload.verify(lambda contender=contender: [contender()[0] * 1.2])
