"""Runs one sequence through each of retention's three forms, and compares all with NumPy's."""

# RUN: %python %s cpu
# RUN: %simulate %python %s sm_80

# Each spelling against NumPy's recurrence. Narrower vectors take other register tiles.
# RUN: %numerical cpu ^retention/ --shapes 2
# RUN: %numerical sse2 ^retention/op-f16 --shapes 0
# RUN: %simulate %numerical sm_80 '^retention/(op-f16|bottom_right|stabilised|dense|pitfalls)' \
# RUN:   '^retention/(masked-f32|example-layer)' --shapes 0
# RUN: %simulate %numerical sm_90a '^retention/(harmonic|segments|masked-f16)' --shapes 0

import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
from numerical import open_target

from harness import retention
from harness.calls import Call
from harness.oracle import require_accurate
from harness.retention_graphs import Retention
from harness.sampling import Sampler, Shape
from harness.scratch import scratch_bytes

folder = tempfile.TemporaryDirectory()
device, flags, effort = open_target(sys.argv[1], Path(folder.name))
sampler = Sampler(np.random.default_rng(0), effort)


def prepare(form, inputs):
    library = Path(folder.name, f"{form.graph.name}.so")
    if not library.exists():
        form.graph.compile(library, flags)
    arguments = [inputs[name] for name in form.graph.arguments]
    return str(library), Call(device, str(library), "retention", arguments, form.graph.results)


def run(form, inputs):
    with device.scope():
        return prepare(form, inputs)[1].run()


def in_pieces(form, inputs, cuts):
    outputs, state = [], inputs["state"]
    for begin, end in pairwise(cuts):
        piece = {name: inputs[name][:, :, begin:end] for name in "qkv"}
        output, state = run(form, inputs | piece | {"state": state})
        outputs.append(output)
    return np.concatenate(outputs, axis=2), state


def compare_forms(dtype, heads, tokens):
    form = Retention("op", dtype, 16, 16, "norm", state=True)
    inputs = retention.draw(form, sampler, Shape(1, heads, tokens, tokens))
    inputs["gamma"] = retention.gammas(heads)
    inputs["state"][...] = 0
    ages = np.subtract.outer(np.arange(tokens), np.arange(tokens))
    inputs["decay"] = np.tril(np.power.outer(inputs["gamma"], abs(ages)))[None].astype(np.float32)
    expected = [retention.evaluate(form, inputs, exact) for exact in (True, False)]
    for name, results in {
        "quadratic": run(Retention("dense", dtype, 16, 16, "norm"), inputs),
        "chunkwise": in_pieces(form, inputs, [0, tokens]),
        "in pieces": in_pieces(form, inputs, [0, 1, 34, 34, 35, tokens]),
        "recurrent": in_pieces(form, inputs, range(tokens + 1)),
    }.items():
        share = max(map(require_accurate, results, *expected))
        print(f"{dtype}, {heads} heads, {name}: {share:.0%} of the allowed error")


def scratch_at(tokens):
    form = Retention("op", "f32", 16, 16, "norm", state=True)
    with device.scope():
        library, call = prepare(form, retention.draw(form, sampler, Shape(1, 4, tokens, tokens)))
        return scratch_bytes(lambda c: device.call(library, "retention", [c, *call.tensors]), 1)


if sys.argv[1] == "cpu":
    compare_forms("f32", 3, 203)
    compare_forms("bf16", 32, 101)
    assert 0 < scratch_at(100) == scratch_at(20_000)
else:
    compare_forms("bf16", 32, 67)
