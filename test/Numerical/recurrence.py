"""Gated recurrences in pieces, in place, as the reference, and with the outputs for gradients."""

# RUN: %python %s cpu
# RUN: %simulate %python %s sm_80

# Each rule against NumPy's. Narrower and wider vectors take other register tiles.
# RUN: %numerical cpu ^recurrence/ --shapes 0
# RUN: %numerical sse2 '^recurrence/(delta-channel-f32-d20.*layer|conv-f32-3x2)' --shapes 0
# RUN: %simulate %numerical sm_80 '^recurrence/(add-(head|channel)|nan)' \
# RUN:   '^recurrence/delta-(token|channel.*layer)' --shapes 0
# RUN: %simulate %numerical sm_90a '^recurrence/(delta-f16|conv)' --shapes 0

import sys
import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from numerical import open_target

from harness import abi, oracle
from harness.calls import Call, upload
from harness.graphs import Graph
from harness.oracle import require_accurate
from harness.recurrence import CONVOLUTIONS, PACKED, Recurrence, Shape
from harness.sampling import Sampler

folder = tempfile.TemporaryDirectory()
device, flags, effort = open_target(sys.argv[1], Path(folder.name))
sampler = Sampler(np.random.default_rng(0), effort)


def build(graph, *options):
    library = Path(folder.name, "".join([graph.name, *options, ".so"]))
    if not library.exists():
        replace(graph, fuses=not options).compile(library, [*flags, *options])
    return str(library)


def run(graph, inputs, *options):
    with device.scope():
        arguments = [inputs[name] for name in graph.arguments]
        return Call(device, build(graph, *options), "f", arguments, graph.results).run()


def run_in_place(graph, inputs):
    """One buffer is the state that comes in and the one that goes out."""
    with device.scope():
        call = Call(device, build(graph), "f", [inputs[name] for name in graph.arguments], 2)
        state = upload(device, inputs["state"])
        call.tensors[graph.arguments.index("state")] = call.tensors[-1] = state
        call.poison()
        device.call(build(graph), "f", [abi.Context(), *call.tensors])
        after = np.frombuffer(device.read(state.data, inputs["state"].nbytes), np.float32)
        return call.fetch()[0], after.reshape(inputs["state"].shape)


def compare(label, results, graph, inputs):
    expected = [graph.evaluate(inputs, exact) for exact in (True, False)]
    share = max(map(require_accurate, results, *expected))
    print(f"{graph.name}, {label}: {share:.0%} of the allowed error")


def compare_pieces(form, axes, cuts):
    """`axes` has the tokens' dimension in each input that has one."""
    inputs = form.draw(sampler, Shape(2, 2, (cuts[-1],), 2))
    outputs, state = [], inputs["state"]
    for begin, end in pairwise(cuts):
        piece = {name: inputs[name].take(range(begin, end), axis) for name, axis in axes.items()}
        output, state = run_in_place(form.graph, inputs | piece | {"state": state})
        outputs.append(output)
    whole = np.concatenate(outputs, next(iter(axes.values())))
    compare("in pieces", [whole, state], form.graph, inputs)


def compare_kernel(name, extras, results, expect):
    """An attn.linear_attention as a gradient makes it: two sequences, and no graph op."""
    rows, states = "tensor<1x2x48x8xf32>", "tensor<1x2x3x8x8xf32>"
    types = [states if kind == "checkpoints" else rows for kind in results]
    empties = [f"%e{i} = tensor.empty() : {t}" for i, t in enumerate(types)]
    outs = [f"{kind}(%e{i} : {t})" for i, (kind, t) in enumerate(zip(results, types, strict=True))]
    names, listed = ", ".join(f"%r{i}" for i in range(len(types))), ", ".join(types)
    graph = Graph(
        name,
        f"""!x = {rows}
        func.func @f(%q: !x, %k: !x, %v: !x, %gate: !x, %beta: tensor<1x2x48x1xf32>,
                     %sequences: tensor<3xi32>) -> ({listed}) {{
          {" ".join(empties)}
          {names} = attn.linear_attention ins(%q, %k, %v : !x, !x, !x) gate(%gate : !x)
              beta(%beta : tensor<1x2x48x1xf32>) sequences(%sequences : tensor<3xi32>)
              {" ".join(outs)} {{{extras}, every = 16}} -> {listed}
          return {names} : {listed}
        }}""",
    )
    x = Recurrence("add", "channel", "f32", 8, 8, "packed").draw(sampler, Shape(1, 2, (32, 16)))
    x["beta"] = x["beta"][..., None]
    for options in ([], ["--reference"]):
        for result, exact in zip(run(graph, x, *options), expect(x), strict=True):
            require_accurate(result, exact, exact)


def states_of(x, keys, values, delta):
    """The state after each token, which the rows of the identity read as queries."""
    identity = np.broadcast_to(np.tile(np.eye(8), (2, 1))[None, :, None], (1, 16, 48, 8))
    given = {name: x[name] for name in ("gate", "sequences")} | {"beta": x["beta"][..., 0]}
    rows, _ = oracle.recur(identity, keys, values.astype(np.float64), scale=1, delta=delta, **given)
    return rows.reshape(1, 2, 8, 48, 8).swapaxes(2, 3)


def residuals(x):
    states = states_of(x, x["k"], x["v"], delta=True)
    before = np.roll(states, 1, axis=2)
    before[:, :, [0, 32]] = 0
    return [x["v"] - np.einsum("bhtk,bhtkv->bhtv", x["k"] * np.exp(x["gate"]), before)]


def with_gated_values(x):
    """It is the transposed state of the recurrence whose keys are V."""
    states = states_of(x, x["v"], x["k"], delta=False).swapaxes(-1, -2)
    return [np.einsum("bhtk,bhtkv->bhtv", x["q"], states), states[:, :, 15::16]]


CUTS = [0, 1, 30, 30, 31, 32, 75]
TOKENS = dict.fromkeys(["v", "q", "k", "gate", "beta"], 2)
compare_pieces(Recurrence("delta", "channel", "f32", 16, 24, "beta state grouped"), TOKENS, CUTS)
compare_pieces(CONVOLUTIONS[0], {"x": 1}, CUTS)
compare_pieces(CONVOLUTIONS[2], {"x": 2}, CUTS)

# The token loop, which also runs whatever has no kernel. The reference is for the CPU.
PLAIN = [PACKED, Recurrence("add", "channel", "f16", 5, 3, "grouped layer"), CONVOLUTIONS[1]]
for form in PLAIN if sys.argv[1] == "cpu" else []:
    for lengths in [(9, 0, 5), (0,)] if "packed" in form.traits else [(14,), (0,)]:
        inputs = form.draw(sampler, Shape(2, 2, lengths, 2))
        compare("reference", run(form.graph, inputs, "--reference"), form.graph, inputs)

compare_kernel("residuals", "delta", ["residuals"], residuals)
compare_kernel("checkpoints", "gates_values", ["outs", "checkpoints"], with_gated_values)
