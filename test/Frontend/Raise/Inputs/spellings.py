"""Writes attention in linalg in random ways, and compares the kernels with NumPy.

usage: spellings.py PREFIX SEED COUNT
"""

import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.calls import Call
from harness.devices import Host

# Batch, KV head, member of a group, query, key, width; and products of these.
SIZES = {"b": 2, "h": 3, "g": 2, "i": 19, "j": 19, "d": 8, "e": 8, "u": 1}
JOINED = {"H": "hg", "B": "bhg"}
SIZES |= {name: int(np.prod([SIZES[part] for part in parts])) for name, parts in JOINED.items()}
MINUS_INFINITY = "0xFF800000"
NUMBERS = np.random.default_rng(0)


@dataclass
class Tensor:
    name: str
    axes: str
    data: np.ndarray

    def along(self, axes):
        """The data with one dimension for each of `axes`."""
        own = [axis for axis in axes if axis in self.axes and axis != "u"]
        data = np.einsum(f"{self.axes}->{''.join(own)}", self.data)
        return data.reshape([SIZES[axis] if axis in own else 1 for axis in axes])


class Graph:
    """A function's text, and beside each op what NumPy computes for it."""

    def __init__(self, dynamic):
        self.dynamic = dynamic + "B" * ("b" in dynamic)
        self.inputs, self.lines, self.known = [], [], set()

    def type(self, axes):
        sizes = ["?" if axis in self.dynamic else str(SIZES[axis]) for axis in axes]
        return f"tensor<{'x'.join([*sizes, 'f32'])}>"

    def emit(self, text):
        self.lines.append(f"%{len(self.lines)} = {text}")
        return f"%{len(self.lines) - 1}"

    def number(self, value):
        return self.emit(f"arith.constant {value} : f32")

    def input(self, axes):
        data = NUMBERS.standard_normal([SIZES[axis] for axis in axes], np.float32)
        x = Tensor(f"%x{len(self.inputs)}", axes, data.astype(np.float64))
        self.inputs.append(x)
        for index, axis in enumerate(axes):
            if axis in self.dynamic and axis not in self.known:
                self.known.add(axis)
                at = self.emit(f"arith.constant {index} : index")
                self.lines.append(f"%{axis} = tensor.dim {x.name}, {at} : {self.type(axes)}")
                if axis == "b":
                    heads = self.emit(f"arith.constant {SIZES['H']} : index")
                    self.lines.append(f"%B = arith.muli %b, {heads} : index")
        return x

    def empty(self, axes):
        sizes = ", ".join(f"%{axis}" for axis in axes if axis in self.dynamic)
        return self.emit(f"tensor.empty({sizes}) : {self.type(axes)}")

    def generic(self, axes, inputs, body, compute, start=None):
        """`body` yields %r from %a0, %a1... and %out. `compute` takes all loops' arrays."""
        loops = sorted(set(axes).union(*(x.axes for x in inputs)) - {"u"})
        random.shuffle(loops)

        def to_map(own):
            indices = [axis if axis in loops else "0" for axis in own]
            return f"affine_map<({', '.join(loops)}) -> ({', '.join(indices)})>"

        init = self.empty(axes)
        if start:
            value, kind = self.number(start), self.type(axes)
            init = self.emit(f"linalg.fill ins({value} : f32) outs({init} : {kind}) -> {kind}")
        maps = ", ".join(map(to_map, [*(x.axes for x in inputs), axes]))
        kinds = ", ".join('"parallel"' if loop in axes else '"reduction"' for loop in loops)
        arguments = "".join(f"%a{index}: f32, " for index in range(len(inputs)))
        name = self.emit(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
            f" ins({', '.join(x.name for x in inputs)}"
            f" : {', '.join(self.type(x.axes) for x in inputs)})"
            f" outs({init} : {self.type(axes)}) {{\n^bb0({arguments}%out: f32):\n"
            + body.format(**{loop: index for index, loop in enumerate(loops)}).replace(";", "\n")
            + f"\nlinalg.yield {'%r' if body else '%a0'} : f32\n}} -> {self.type(axes)}"
        )
        order = axes + "".join(loop for loop in loops if loop not in axes)
        data = compute(*(x.along(order) for x in inputs))
        shape = [SIZES[axis] for axis in axes]
        data = data.reshape(shape) if start else np.broadcast_to(data, shape)
        return Tensor(name, axes, data)

    def copy(self, x, axes):
        return self.generic(axes, [x], "", lambda a: a)

    def binary(self, op, x, y, compute):
        body = f"%r = arith.{op} %a0, %a1 : f32"
        return self.generic(shuffled(x.axes), [x, y], body, compute)

    def scale(self, x):
        body = f"%r = arith.divf %a0, {self.number(2.0)} : f32"
        return self.generic(shuffled(x.axes), [x], body, lambda a: a / 2)

    def contract(self, x, y, axes):
        body = "%p = arith.mulf %a0, %a1 : f32;%r = arith.addf %out, %p : f32"
        pair = random.sample([x, y], 2)
        return self.generic(axes, pair, body, lambda a, b: (a * b).sum(-1), "0.0")

    def reduce(self, op, x, axis, compute, start):
        axes = shuffled(x.axes.replace(axis, random.choice(["", "u"])))
        body = f"%r = arith.{op} %a0, %out : f32"
        return self.generic(axes, [x], body, lambda a: compute(a, axis=-1), start)

    def causal(self, x):
        body = (
            "%q = linalg.index {i} : index;%k = linalg.index {j} : index;"
            "%seen = arith.cmpi sle, %k, %q : index;"
            f"%r = arith.select %seen, %a0, {self.number(MINUS_INFINITY)} : f32"
        )
        seen = Tensor("", "ij", np.tri(SIZES["i"], SIZES["j"])).along(x.axes)
        return self.generic(x.axes, [x], body, lambda a: np.where(seen, a, -np.inf))

    def reshape(self, x, axes):
        """Joins or cuts one dimension."""
        coarse, fine = sorted([x.axes, axes], key=len)
        first = next(i for i, axis in enumerate(coarse) if axis != fine[i])
        last = first + len(fine) - len(coarse) + 1
        groups = [[i] for i in range(len(fine))]
        groups[first:last] = [list(range(first, last))]
        text = f"tensor.collapse_shape {x.name} {groups}"
        if axes == fine:
            sizes = [f"%{axis}" if axis in self.dynamic else str(SIZES[axis]) for axis in axes]
            text = f"tensor.expand_shape {x.name} {groups} output_shape [{', '.join(sizes)}]"
        name = self.emit(f"{text} : {self.type(x.axes)} into {self.type(axes)}")
        return Tensor(name, axes, x.data.reshape([SIZES[axis] for axis in axes]))

    def fold(self, x):
        rest = x.axes.replace("b", "").replace("H", "")
        return x if "B" in x.axes else self.reshape(self.copy(x, "bH" + rest), "B" + rest)

    def unfold(self, x):
        rest = x.axes.replace("B", "")
        return self.reshape(self.copy(x, "B" + rest), "bH" + rest) if "B" in x.axes else x

    def text(self, name, results):
        arguments = ", ".join(f"{x.name}: {self.type(x.axes)}" for x in self.inputs)
        types = ", ".join(self.type(x.axes) for x in results)
        end = f"return {', '.join(x.name for x in results)} : {types}"
        return "\n".join(
            [f"func.func @{name}({arguments}) -> ({types}) {{", *self.lines, end, "}\n"]
        )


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
        scores = graph.binary("addf", graph.unfold(scores), graph.input("bj"), np.add)
        scores = graph.fold(scores) if folded and coin() else scores
    if coin() and flaw is None:
        scores = graph.causal(scores)

    logits = scores
    if coin(0.8) or flaw == "maximum of another axis":
        axis = "i" if flaw in ["maximum of another axis", "softmax of another axis"] else "j"
        top = graph.reduce("maximumf", scores, axis, np.max, MINUS_INFINITY)
        logits = graph.binary("subf", scores, top, np.subtract)
    powers = graph.generic(shuffled(logits.axes), [logits], "%r = math.exp %a0 : f32", np.exp)
    terms = graph.scale(powers) if flaw == "sum of something else" else powers
    axis = "i" if flaw == "softmax of another axis" else "j"
    if flaw == "sum starts from one":
        total = graph.reduce("addf", terms, axis, lambda a, axis: a.sum(axis) + 1, "1.0")
    else:
        total = graph.reduce("addf", terms, axis, np.sum, "0.0")
    if flaw == "sum of another row":
        total = Tensor(total.name, total.axes.replace("i", "j"), total.data)

    spelling = random.choice(["divide", "reciprocal", "again", "late"][: 2 if flaw else 4])
    if spelling == "divide":
        weights = graph.binary("divf", powers, total, np.divide)
    elif spelling == "reciprocal":
        body = f"%n = arith.divf {graph.number(1.0)}, %a1 : f32;%r = arith.mulf %n, %a0 : f32"
        weights = graph.generic(powers.axes, [powers, total], body, np.divide)
    elif spelling == "again":
        body = "%p = math.exp %a0 : f32;%r = arith.divf %p, %a1 : f32"
        weights = graph.generic(logits.axes, [logits, total], body, lambda a, b: np.exp(a) / b)
    else:
        v = v if "B" in powers.axes else graph.unfold(v)
        sums = graph.contract(powers, v, powers.axes.replace("j", "e"))
        return [graph.unfold(graph.binary("divf", sums, total, np.divide))]

    if flaw == "weights transposed":
        weights = Tensor(
            weights.name, weights.axes.translate(str.maketrans("ij", "ji")), weights.data
        )
    left = graph.fold(weights) if folded else weights
    results = [graph.unfold(graph.contract(left, v, shuffled(batch + "ie")))]
    if flaw == "scores used again":
        results.append(graph.reduce("addf", scores, "i", np.sum, "0.0"))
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
    graphs = [Graph(random.choice(["", "bij"])) for _ in flaws]
    results = [attention(graph, flaw) for graph, flaw in zip(graphs, flaws, strict=True)]
    with Path(f"{path}.mlir").open("w") as file:
        for index, graph in enumerate(graphs):
            file.write(graph.text(f"case{index}", results[index]))
    command = ["attn-compile", f"{path}.mlir", "-o", f"{path}.so", "--remarks", *flags]
    compiled = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    assert compiled.returncode == 0, compiled.stderr

    host = Host()
    for index, graph in enumerate(graphs):
        inputs = [x.data.astype(np.float32) for x in graph.inputs]
        with host.scope():
            outputs = Call(host, f"{path}.so", f"case{index}", inputs, len(results[index])).run()
        for output, expected in zip(outputs, results[index], strict=True):
            error = np.abs(output - expected.data).max() / np.abs(expected.data).max()
            assert error < 1e-5, f"@case{index} of {path}.mlir ({flaws[index]}) is off by {error}"
    return compiled.stderr.count("remark: fused into one attention")


if __name__ == "__main__":
    prefix, seed, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    random.seed(seed)
    fused = check(f"{prefix}.attention", [None] * count, "--require-fusion")
    assert fused == count, f"{fused} of {count} fused"
    check(f"{prefix}.alike", FLAWS)
