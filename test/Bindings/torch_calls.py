# REQUIRES: torch
# RUN: %pytest %s
import os
import subprocess
import sys

import pytest
import torch
from samples import CAUSAL, SCALE, causal, heads

import attnc


def test_tensors_in_and_out():
    kernel = attnc.compile(CAUSAL.read_text().replace("x64xf32", "x64xbf16"))
    q, k, v = torch.from_numpy(heads(0)).bfloat16().transpose(1, 2)
    result = kernel(q, k, v)
    assert result.dtype == torch.bfloat16
    expected = torch.from_numpy(causal(q.float(), k.float(), v.float()))
    torch.testing.assert_close(result.double(), expected, atol=2e-2, rtol=0)


def test_what_would_be_silently_wrong():
    scale = attnc.compile(SCALE)
    weight = torch.nn.Parameter(torch.ones(1, 1))
    with pytest.raises(NotImplementedError, match="records nothing for autograd"):
        scale(weight, 2)
    with torch.no_grad():
        assert scale(weight, torch.tensor(2.0)).item() == 2
    with pytest.raises(ValueError, match="resolve_neg"):
        scale(torch.tensor([[1j]]).conj().imag, 2)


@pytest.mark.parametrize("first", ["import torch", "import attnc; attnc.compile(SCALE)"])
def test_no_threads_but_pytorchs(first):
    code = f"""
SCALE = {SCALE!r}
{first}
import attnc, os, threading, torch
torch.set_num_threads(3)
kernel, q = attnc.compile({str(CAUSAL)!r}), torch.ones(1, 8, 600, 64)
q.exp()
before = set(os.listdir("/proc/self/task"))
kernel(q, q, q)
assert set(os.listdir("/proc/self/task")) == before
assert len({{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}}) == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_current_stream():
    scale = attnc.compile(SCALE, target="sm_80")
    x = torch.ones(4, 4, device="cuda")
    scale(x, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = scale(x, 2)
    x.fill_(5)
    graph.replay()
    assert (y == 10).all()
