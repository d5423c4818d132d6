"""Checks mask analysis by brute force, on random masks.

NumPy evaluates each mask at every score. A tile that is wrongly skipped, or wrongly taken as
unmasked, changes the kernel's result. Masks depend on run-time scalars and tables, so one compiled
formula is tried as many different masks.

With --pack, a scalar chooses among the formulas of one kernel. That saves compiles, and leaves all
of a formula to the tile tests; without it, the interval solver sees the formula first.

With --gradient, dV shows whether each tile of keys has found the queries that see it.
"""

# Small tiles put many boundaries into few scores.
# RUN: %python %s --kernels=8 --problems=20 \
# RUN:   --schedule=query_tile=16,key_tile=8,decode.key_tile=16
# RUN: %python %s --kernels=2 --pack=12 --problems=4 \
# RUN:   --schedule=query_tile=16,key_tile=8,decode.key_tile=16

# On a GPU, many threads share the tile tests, and a second loop compacts them.
# RUN: %simulate %python %s --target=sm_80 --first=20 \
# RUN:   --kernels=3 --problems=4
# RUN: %simulate %python %s --target=sm_80 --first=30 --gradient --kernels=4 --problems=5 \
# RUN:   --schedule=backward.key_tile=16,backward.query_tile=16,backward.warps=1

import argparse
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness import ops
from harness.builder import (
    CLAMP,
    argument,
    call,
    compare,
    constant,
    evaluate,
    generate,
    read,
    sizes_of,
    splat,
    where,
)
from harness.devices import Cuda, Host
from harness.graphs import Graph
from harness.oracle import MismatchError, attend
from harness.problems import Check, Problem, run_check
from harness.sampling import Effort

ARGUMENTS = {
    **dict.fromkeys("qkv", "?x?x?x16xf32"),
    **{"numbers": "?x?xi32", "flags": "?x?xi1", "reals": "?x?xf32"},
    **dict.fromkeys(["n", "m", "d", "which"], "index"),
}
ORDERS = ["lt", "le", "gt", "ge"]
INTEGER_OPS = ["addi", "subi", "muli", "minsi", "maxsi", "minui", "maxui", "andi", "ori", "xori"]
DIVISIONS = ["floordivsi", "ceildivsi", "divsi", "remsi", "divui", "remui"]
FLOAT_OPS = ["addf", "subf", "mulf", "divf", "minimumf", "maxnumf"]
# These round correctly, so NumPy gives the same bits.
FLOAT_FUNCTIONS = ["negf", "absf", "floor", "ceil", "roundeven", "sqrt"]
# Most scalars are near the lengths; the rest make sums and products wrap around.
EXTREMES = [2**31 - 1, -(2**31), 2**31 - 20, 2**32 + 5, 2**63 - 1, -(2**63), 2**62]


def binary(op, x, y):
    return call(op, x, y.to(x.dtype))


class Formula:
    def __init__(self, seed, pack, gradient):
        self.random, self.pack = random.Random(seed), pack
        self.leaves = {name: argument(name, of_type) for name, of_type in ARGUMENTS.items()}
        q, k, v, *_ = inputs = list(self.leaves.values())
        sizes = [*sizes_of(q)[:3], sizes_of(k)[2]]
        self.mask = generate(sizes, self.element)
        # Hiding where the formula holds puts a negation around all of it.
        self.keeps = seed % 3 != 1
        arms = [ops.dots(q, k, grouped=True), splat(constant(-np.inf, "f32"), sizes)]
        weights = ops.softmax(where(self.mask, *arms[:: 1 if self.keeps else -1]))
        self.graph = Graph.of(f"mask{seed}", inputs, [ops.matmul(weights, v, grouped=True)])
        self.graph = replace(self.graph, wrt=("v",) * gradient)

    def element(self, *coordinates):
        self.leaves |= dict(zip("bhij", coordinates, strict=True))
        if self.pack == 1:
            return self.condition(self.random.choice([0, 1, 1, 2, 2, 3]))
        # Choosing among numbers hides the formulas from the solver.
        chosen = constant(0, "i32")
        for number in range(self.pack):
            bit = self.condition(self.random.choice([0, 0, 1])).to("i32")
            chosen = where(compare("eq", self.leaves["which"], number), bit, chosen)
        return chosen > 0

    def leaf(self, names):
        return self.leaves[self.random.choice(names)]

    def read(self, table, row, column):
        return read(self.leaves[table], row, column, attributes=CLAMP)

    def integer(self, leaves, depth):
        """An expression whose leftmost leaf is one of `leaves`."""
        if depth == 0:
            return self.leaf(leaves)
        x, choice = self.integer(leaves, depth - 1), self.random.choice
        kinds = ["sum"] * 5 + ["op", "divide"] * 2 + ["scale", "shift", "abs", "cast", "read"]
        match choice([*kinds, "offset", "wrap", "round"]):
            case "sum" | "op" as kind:
                op = choice(["addi", "subi"] if kind == "sum" else INTEGER_OPS)
                others = "iiinmhb" if kind == "sum" else "ijn"
                y = self.integer(others, self.random.randrange(depth))
                return binary(op, *self.random.sample([x, y], 2))
            case "scale":
                return x * choice([-3, -1, 2, 5])
            case "divide":
                op, fixed = choice(DIVISIONS), constant(choice([3, 8, 14, 20, -5]), x.dtype)
                return binary(op, x, choice([fixed, self.leaves["d"]]))
            case "offset":
                return x + choice([-9, -1, 1, 2])
            case "shift":
                op, amount = choice(["shli", "shrsi", "shrui"]), self.leaf("ijn") & 7
                return binary(op, x, choice([amount, constant(self.random.randrange(8), x.dtype)]))
            case "wrap":
                return where(x < 0, binary("addi", x, self.leaves["n"]), x)
            case "round":
                return call("minimumf", call("maxnumf", self.real_of(x, 1), -1e6), 1e6).to("i32")
            case "abs":
                return abs(x.to("i32"))
            case "cast":
                return x.to(choice(["i32", "i32", "i8"]))
        return self.read("numbers", self.leaf("bh"), x)

    def comparison(self):
        lhs = self.integer("jjjji", self.random.randrange(4))
        rhs = self.integer("iiinmj", self.random.randrange(3)).to(lhs.dtype)
        sides, order = self.random.sample([lhs, rhs], 2), self.random.choice(ORDERS)
        return compare(self.random.choice(["s" + order] * 5 + ["eq", "ne", "u" + order]), *sides)

    def real_of(self, integer, depth):
        x = integer.to("i32").to("f32")
        for _ in range(depth):
            if self.random.randrange(3) == 0:
                x = call(self.random.choice(FLOAT_FUNCTIONS), x)
            else:
                op = self.random.choice(FLOAT_OPS)
                x = call(op, *self.random.sample([x, self.real_term()], 2))
        return x

    def real_term(self):
        match self.random.randrange(5):
            case 0 | 1:
                return self.random.choice([0.25, -0.3, 3, 17, 40, -8, 3e38, np.inf])
            case 2:
                return self.read("reals", self.leaves["h"], self.leaf("ij"))
        return self.real_of(self.integer("ijn", self.random.randrange(2)), 0)

    def real_comparison(self):
        lhs = self.real_of(self.integer("jji", self.random.randrange(2)), self.random.randrange(4))
        order = self.random.choice([*ORDERS, "eq"])
        return compare("uo"[self.random.randrange(2)] + order, lhs, self.real_term())

    def lookup(self):
        row, column = (self.integer(leaves, self.random.randrange(2)) for leaves in ("ibh", "j"))
        if self.random.randrange(2):
            return self.read("flags", row, column)
        return compare(
            self.random.choice(["ogt", "ule", "une"]), self.read("reals", row, column), 0
        )

    def condition(self, depth):
        if depth == 0:
            kinds = [self.lookup] + [self.real_comparison] * 2 + [self.comparison] * 6
            return self.random.choice(kinds)()
        x, y = self.condition(depth - 1), self.condition(self.random.randrange(depth))
        op = self.random.choice(["andi", "ori"] * 4 + ["xori", "select"])
        return where(self.condition(0), x, y) if op == "select" else call(op, x, y)

    def problem(self, sampler, which):
        rng = sampler.rng
        queries = sampler.integer(1, 4) if sampler.integer(0, 3) == 0 else sampler.integer(9, 70)
        keys, group = sampler.integer(1, 150), sampler.integer(1, 3)

        def scalar():
            extreme = sampler.integer(0, 5) == 0
            return np.array(rng.choice(EXTREMES) if extreme else sampler.integer(-20, 100))

        def runs(choices):
            """A table that is constant in blocks, as real masks are."""
            blocks = rng.choice(choices, (sampler.integer(1, 4), sampler.integer(1, 8)))
            return blocks.repeat(sampler.integer(1, 20), 0).repeat(sampler.integer(1, 20), 1)

        k = np.zeros((2, 1, keys, 16), np.float32)
        inputs = {
            "q": np.zeros((2, group, queries, 16), np.float32),
            "k": k,
            "v": sampler.normal(k.shape),
            "numbers": runs(rng.integers(-5, 90, 6, np.int32)),
            "flags": runs([True, False]),
            "reals": runs(np.float32([1, 1, -1, 0, np.nan, np.inf])),
            "n": scalar(),
            "m": scalar(),
            "d": np.array(sampler.integer(1, 40)),
            "which": np.array(which),
        }
        if self.graph.wrt:
            inputs["d_0"] = sampler.normal(inputs["q"].shape)
        visible = evaluate([self.mask], inputs, exact=False)[0] == self.keeps

        def expected(exact):
            operands = (inputs[name] for name in "qkv")
            masked = attend(*operands, exact=exact, modify=lambda s: np.where(visible, s, -np.inf))
            if not self.graph.wrt:
                return [masked.output]
            dv = masked.weights.swapaxes(2, 3) @ inputs["d_0"]
            return [masked.output, dv.sum(1, keepdims=True)]

        label = ", ".join(f"{name} = {inputs[name]}" for name in ["n", "m", "d", "which"])
        return Problem(f"{queries} queries, {keys} keys, {label}", inputs, expected)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--schedule", default="")
    parser.add_argument("--first", type=int, default=0, help="the first kernel's seed")
    parser.add_argument("--kernels", type=int, required=True)
    parser.add_argument("--pack", type=int, default=1, help="formulas in each kernel")
    parser.add_argument("--problems", type=int, required=True, help="for each formula")
    parser.add_argument("--gradient", action="store_true")
    options = parser.parse_args()

    device = Host() if options.target == "cpu" else Cuda()
    for seed in range(options.first, options.first + options.kernels):
        formula = Formula(seed, options.pack, options.gradient)
        graph, library = formula.graph, folder / f"{seed}.so"
        graph.compile(library, [f"--target={options.target}", f"--schedule={options.schedule}"])
        choices = [*range(options.pack)] * options.problems
        check = Check(
            graph.name, graph, lambda s, f=formula, c=choices: (f.problem(s, i) for i in c)
        )
        try:
            run_check(device, str(library), check, Effort(shapes=0, scores=0))
        except MismatchError as error:
            sys.exit(f"formula {seed}: {error}\n{graph.text}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
