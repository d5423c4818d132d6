"""Writes attention in linalg in random ways, and compares the kernels with NumPy.

usage: spellings.py PREFIX SEED COUNT
"""

# Attention spelled in linalg at random must fuse, and what only looks like it must stay right.
# RUN: %python %s %t 0 8

import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness import builder
from harness.builder import Value, call, where
from harness.calls import Call
from harness.devices import Host

# Batch, KV head, member of a group, query, key, width; and products of these.
SIZES = {"b": 2, "h": 3, "g": 2, "i": 19, "j": 19, "d": 8, "e": 8, "0": 1}
JOINED = {"H": "hg", "B": "bhg"}
SIZES |= {name: int(np.prod([SIZES[part] for part in parts])) for name, parts in JOINED.items()}
NUMBERS = np.random.default_rng(0)


@dataclass
class Tensor:
    value: Value
    axes: str


class Speller:
    """Writes each op with its loops in a random order."""

    def __init__(self, dynamic):
        self.dynamic, self.inputs, self.arrays = dynamic, [], {}
        self.sizes = {axis: builder.static(n) for axis, n in SIZES.items() if axis not in dynamic}

    def input(self, axes):
        dims = ["?" if axis in self.dynamic else SIZES[axis] for axis in axes]
        x = builder.named(f"x{len(self.inputs)}", dims, "f32")
        self.inputs.append(x)
        self.arrays[x.key] = NUMBERS.standard_normal([SIZES[axis] for axis in axes], np.float32)
        self.sizes = dict(zip(axes, builder.sizes_of(x), strict=True)) | self.sizes
        if "b" in self.dynamic and len(self.inputs) == 1:
            self.sizes["B"] = self.sizes["b"] * SIZES["H"]
        return Tensor(x, axes)

    def generic(self, axes, inputs, body, combine="", start=0):
        """`body` takes the inputs' elements, and the coordinates by their letters."""
        loops = sorted(set(axes).union(*(x.axes for x in inputs)) - {"0"})
        random.shuffle(loops)
        sizes = [self.sizes[axis] for axis in axes]

        def element(*values):
            at = zip(axes.replace("0", ""), values[len(inputs) + 1 :], strict=True)
            return body(*values[: len(inputs)], **dict(at))

        value = builder.generic(
            f"{','.join(x.axes for x in inputs)}->{axes}",
            element,
            *(x.value for x in inputs),
            into=builder.fill(start, sizes) if combine else builder.empty(sizes, "f32"),
            combine=combine,
            loops="".join(loops),
        )
        return Tensor(value, axes)

    def copy(self, x, axes):
        return self.generic(axes, [x], lambda a, **_: a)

    def apply(self, op, x, *others):
        return self.generic(shuffled(x.axes), [x, *others], lambda *xs, **_: call(op, *xs))

    def scale(self, x):
        return self.generic(shuffled(x.axes), [x], lambda a, **_: a / 2)

    def contract(self, x, y, axes):
        return self.generic(axes, random.sample([x, y], 2), lambda x, y, **_: x * y, "addf")

    def reduce(self, op, x, axis, start):
        axes = shuffled(x.axes.replace(axis, random.choice(["", "0"])))
        return self.generic(axes, [x], lambda a, **_: a, op, start)

    def causal(self, x):
        return self.generic(x.axes, [x], lambda a, i, j, **_: where(j <= i, a, -np.inf))

    def reshape(self, x, axes):
        """Joins or cuts one dimension."""
        coarse, fine = sorted([x.axes, axes], key=len)
        first = next(i for i, axis in enumerate(coarse) if axis != fine[i])
        last = first + len(fine) - len(coarse) + 1
        groups = [[i] for i in range(len(fine))]
        groups[first:last] = [list(range(first, last))]
        return Tensor(builder.reshape(x.value, groups, [self.sizes[axis] for axis in axes]), axes)

    def fold(self, x):
        rest = x.axes.replace("b", "").replace("H", "")
        return x if "B" in x.axes else self.reshape(self.copy(x, "bH" + rest), "B" + rest)

    def unfold(self, x):
        rest = x.axes.replace("B", "")
        return self.reshape(self.copy(x, "B" + rest), "bH" + rest) if "B" in x.axes else x


def shuffled(axes):
    """As exporters do, this mostly keeps the order."""
    return "".join(random.sample(axes, len(axes))) if coin(0.25) else axes


def coin(chance=0.5):
    return random.random() < chance


def heads(graph, axes, grouped):
    if not grouped:
        return graph.input(shuffled("bH" + axes))
    return graph.reshape(graph.copy(graph.input(shuffled("bh" + axes)), "bhg" + axes), "bH" + axes)


def attention(graph, flaw):
    """A flaw makes it something that only looks like attention."""
    grouped, folded = coin(), coin()
    q, k, v = heads(graph, "id", False), heads(graph, "jd", grouped), heads(graph, "je", grouped)
    if flaw == "heads repeat as a whole":
        k = graph.reshape(graph.copy(graph.input("bhjd"), "bghjd"), "bHjd")
    q, k = (graph.scale(x) if coin(0.3) else x for x in [q, k])
    if folded:
        q, k, v = map(graph.fold, [q, k, v])
    batch = "B" if folded else "bH"
    scores = graph.contract(q, k, shuffled(batch + "ij"))
    if coin():
        scores = graph.scale(scores)
    if coin():
        scores = graph.apply("addf", graph.unfold(scores), graph.input("bj"))
        scores = graph.fold(scores) if folded and coin() else scores
    if coin() and flaw is None:
        scores = graph.causal(scores)

    logits = scores
    if coin(0.8) or flaw == "maximum of another axis":
        axis = "i" if flaw in ["maximum of another axis", "softmax of another axis"] else "j"
        top = graph.reduce("maximumf", scores, axis, -np.inf)
        logits = graph.apply("subf", scores, top)
    powers = graph.apply("exp", logits)
    terms = graph.scale(powers) if flaw == "sum of something else" else powers
    axis = "i" if flaw == "softmax of another axis" else "j"
    total = graph.reduce("addf", terms, axis, int(flaw == "sum starts from one"))
    if flaw == "sum of another row":
        total = Tensor(total.value, total.axes.replace("i", "j"))

    spelling = random.choice(["divide", "reciprocal", "again", "late"][: 2 if flaw else 4])
    if spelling == "divide":
        weights = graph.apply("divf", powers, total)
    elif spelling == "reciprocal":
        weights = graph.generic(powers.axes, [powers, total], lambda x, y, **_: 1 / y * x)
    elif spelling == "again":
        weights = graph.generic(logits.axes, [logits, total], lambda x, y, **_: call("exp", x) / y)
    else:
        v = v if "B" in powers.axes else graph.unfold(v)
        sums = graph.contract(powers, v, powers.axes.replace("j", "e"))
        return [graph.unfold(graph.apply("divf", sums, total))]

    if flaw == "weights transposed":
        weights = Tensor(weights.value, weights.axes.translate(str.maketrans("ij", "ji")))
    left = graph.fold(weights) if folded else weights
    results = [graph.unfold(graph.contract(left, v, shuffled(batch + "ie")))]
    if flaw == "scores used again":
        results.append(graph.reduce("addf", scores, "i", 0))
    return results


FLAWS = [
    "heads repeat as a whole",
    "maximum of another axis",
    "softmax of another axis",
    "sum of something else",
    "sum starts from one",
    "sum of another row",
    "weights transposed",
    "scores used again",
]


def check(path, flaws, *flags):
    graphs = [Speller(random.choice(["", "bij"])) for _ in flaws]
    results = [[x.value for x in attention(*case)] for case in zip(graphs, flaws, strict=True)]
    with Path(f"{path}.mlir").open("w") as file:
        for index, graph in enumerate(graphs):
            file.write(builder.write(f"case{index}", graph.inputs, results[index]))
    command = ["attn-compile", f"{path}.mlir", "-o", f"{path}.so", "--remarks", *flags]
    compiled = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    assert compiled.returncode == 0, compiled.stderr

    host = Host()
    for index, graph in enumerate(graphs):
        inputs = list(graph.arrays.values())
        with host.scope():
            outputs = Call(host, f"{path}.so", f"case{index}", inputs, len(results[index])).run()
        exact = builder.evaluate(results[index], graph.arrays, exact=True)
        for output, expected in zip(outputs, exact, strict=True):
            error = np.abs(output - expected).max() / np.abs(expected).max()
            assert error < 1e-5, f"@case{index} of {path}.mlir ({flaws[index]}) is off by {error}"
    return compiled.stderr.count("remark: fused into one attention")


if __name__ == "__main__":
    prefix, seed, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    random.seed(seed)
    fused = check(f"{prefix}.attention", [None] * count, "--require-fusion")
    assert fused == count, f"{fused} of {count} fused"
    check(f"{prefix}.alike", FLAWS)
