"""Decoding reads each stored byte once, by cp.async, in a short loop that spills nothing."""

# REQUIRES: ptxas
# RUN: %simulate %python -B %s sm_80:latent-pages sm_90a:q4_0

import csv
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import triton

from harness import quantized
from harness.calls import Call
from harness.devices import Cuda
from harness.graphs import Graph
from harness.oracle import require_accurate
from harness.sampling import Effort, Sampler, Shape
from harness.wide import Head

KEYS = 256
SAMPLER = Sampler(np.random.default_rng(0), Effort(0, 0))


@dataclass(frozen=True)
class Case:
    graph: Graph
    inputs: dict
    #: The bytes that a key has in all the caches.
    key_bytes: int
    #: The elements of K and V that a key has.
    key_elements: int
    #: The most instructions that a thread may issue for each element that is its share.
    instructions: float


def cache(name, instructions, page=0):
    scheme, shape = quantized.SCHEMES[name], Shape(1, 1, 1, KEYS)
    inputs = quantized.attention_inputs(SAMPLER.rng, scheme, "bf16", 128, shape, page=page, group=8)
    key_bytes = sum(x[0, 0, 0].nbytes for name, x in inputs.items() if name[0] in "kv")
    graph = quantized.attention(scheme, "bf16", 128, page=page)
    return Case(graph, inputs, key_bytes, 256, instructions)


def latent(instructions, heads=16, scaled="", paged=False):
    head = Head("bf16", 576, 512, scaled, latent=True, paged=paged)
    inputs = head.arrange(head.draw(SAMPLER, Shape(1, heads, 1, KEYS)))
    return Case(head.graph(), inputs, 576 + 4 if scaled else 2 * 576, 576, instructions)


CASES = {
    "int8": lambda: cache("int8-token", 7),
    "int4": lambda: cache("int4-block", 7),
    "e4m3": lambda: cache("e4m3-token", 11),
    "q8_0": lambda: cache("q8_0", 7),
    "q4_0": lambda: cache("q4_0", 7, page=16),
    "latent": lambda: latent(3.5),
    "latent-64-heads": lambda: latent(7, heads=64),
    "latent-pages": lambda: latent(4, paged=True),
    "latent-int8": lambda: latent(8, scaled="k", paged=True),
}


def check_traffic(device, target, case, folder):
    library, report = folder / f"{target}-{case.graph.name}.so", Path(os.environ["ATTN_SIM_REPORT"])
    case.graph.compile(library, [f"--target={target}"])
    with device.scope():
        inputs = [case.inputs[name] for name in case.graph.arguments]
        [output] = Call(device, str(library), case.graph.entry, inputs, 1).run()
    require_accurate(output, *(case.graph.evaluate(case.inputs, x)[0] for x in (True, False)), 4)
    rows = list(csv.DictReader(report.read_text().splitlines(), delimiter="\t"))
    report.unlink()

    rows = [row for row in rows if "mma" in row["kernel"] and row["space"] == "global"]
    copied, loaded = (
        sum(int(row["bytes"]) for row in rows if row["opcode"].startswith(name))
        for name in ("cp.async", "ld")
    )
    # One block has all the keys, and fills a tile of at least 16 rows with Q.
    q = case.inputs["q"]
    queries, stored = max(q.nbytes, 16 * q[0, 0, 0].nbytes), KEYS * case.key_bytes
    print(f"  {copied} bytes copied and {loaded} loaded, for {stored} in the cache")
    assert stored + q.nbytes <= copied + loaded <= 1.04 * stored + queries
    # Each warp that converts a row loads that row's scale and the number of its page.
    assert loaded <= 0.07 * stored


def check_code(target, case):
    shapes = {name: "x".join(map(str, x.shape)) or str(x) for name, x in case.inputs.items()}
    sizes = ",".join(f"{name}={shape}" for name, shape in shapes.items())
    command = ["attn-compile", "-", f"--target={target}", "--explain", f"--inputs={sizes}"]
    text = subprocess.run(command, input=case.graph.text, capture_output=True, text=True).stdout
    found = re.search(
        r"key_tile = (\d+).*?warps = (\d+).*?spills (\d+) bytes\s+the main loop has (\d+)",
        text,
        re.S,
    )
    assert found, text
    keys, warps, spilled, instructions = map(int, found.groups())
    rate = instructions * 32 * warps / (keys * case.key_elements)
    print(f"  {rate:.1f} instructions to an element")
    assert spilled == 0 and rate <= case.instructions, text


with tempfile.TemporaryDirectory() as scratch:
    os.environ["ATTN_SIM_REPORT"] = str(Path(scratch, "report.tsv"))
    os.environ["PATH"] += os.pathsep + str(Path(triton.knobs.nvidia.nvdisasm.path).parent)
    device = Cuda()
    for argument in sys.argv[1:]:
        print(argument)
        target, name = argument.split(":")
        case = CASES[name]()
        check_traffic(device, target, case, Path(scratch))
        check_code(target, case)
