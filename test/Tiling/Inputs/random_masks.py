"""Checks mask analysis by brute force, on random masks.

Each mask is built twice at once, as MLIR and as NumPy, which evaluates it at every score. A tile
that is wrongly skipped, or wrongly taken as unmasked, changes the kernel's result. Masks depend on
run-time scalars and tables, so one compiled formula is tried as many different masks.

With --pack, a scalar chooses among the formulas of one kernel. That saves compiles, and leaves all
of a formula to the tile tests; without it, the interval solver sees the formula first.
"""

import argparse
import operator
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.devices import Cuda, Host
from harness.graphs import Graph
from harness.oracle import MismatchError, attend
from harness.problems import Check, Problem, run_check
from harness.sampling import Effort


def unsigned(function):
    def on_signed(x, y):
        signed = np.asarray(x).dtype
        result = function(*(np.asarray(z).astype(signed.str.replace("i", "u")) for z in (x, y)))
        return result if result.dtype == bool else result.astype(signed)

    return on_signed


TYPES = {"index": np.int64, "i64": np.int64, "i32": np.int32, "i8": np.int8}
TABLES = {"numbers": "tensor<?x?xi32>", "flags": "tensor<?x?xi1>", "reals": "tensor<?x?xf32>"}
ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
LOGIC = {"andi": operator.and_, "ori": operator.or_, "xori": operator.xor}
INTEGER_OPS = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "minui": unsigned(np.minimum),
    "maxui": unsigned(np.maximum),
    **LOGIC,
}
DIVISIONS = {
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda x, y: x // y + (x % y != 0),
    "divsi": lambda x, y: (x - np.fmod(x, y)) // y,
    "remsi": np.fmod,
    "divui": unsigned(operator.floordiv),
    "remui": unsigned(operator.mod),
}
SHIFTS = {"shli": operator.lshift, "shrsi": operator.rshift, "shrui": unsigned(operator.rshift)}
FLOAT_OPS = {
    "addf": operator.add,
    "subf": operator.sub,
    "mulf": operator.mul,
    "divf": operator.truediv,
    "minimumf": np.minimum,
    "maxnumf": np.fmax,
}
# These round correctly, so NumPy gives the same bits.
FLOAT_FUNCTIONS = {
    "arith.negf": np.negative,
    "math.absf": np.abs,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "math.roundeven": np.rint,
    "math.sqrt": np.sqrt,
}
# Most scalars are near the lengths; the rest make sums and products wrap around.
EXTREMES = [2**31 - 1, -(2**31), 2**31 - 20, 2**32 + 5, 2**63 - 1, -(2**63), 2**62]


@dataclass(frozen=True)
class Value:
    name: str
    type: str
    evaluate: object


def argument(name):
    return Value(f"%{name}", "index", lambda x: x[name])


class Formula:
    def __init__(self, seed, pack):
        self.random = random.Random(seed)
        self.lines = []
        depths = [0, 1, 1, 2, 2, 3] if pack == 1 else [0, 0, 1]
        self.choices = [self.condition(self.random.choice(depths)) for _ in range(pack)]
        self.visible = self.choices[0] if pack == 1 else self.choose()

    def choose(self):
        """Choosing among numbers hides the formulas from the solver."""
        chosen = self.constant(0, "i32")
        for number, truth in enumerate(self.choices):
            bit = self.emit("arith.extui {} : i1 to i32", "i32", None, truth)
            is_meant = self.compare("eq", None, argument("which"), self.constant(number, "index"))
            chosen = self.emit("arith.select {}, {}, {} : i32", "i32", None, is_meant, bit, chosen)
        return self.compare("sgt", None, chosen, self.constant(0, "i32"))

    def compare(self, predicate, function, lhs, rhs):
        text = f"arith.cmp{'f' if lhs.type == 'f32' else 'i'} {predicate}, {{}}, {{}} : {lhs.type}"
        return self.emit(text, "i1", function, lhs, rhs)

    def emit(self, text, type, function, *operands):
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text.format(*(operand.name for operand in operands))}")
        return Value(name, type, lambda x: function(*(o.evaluate(x) for o in operands)))

    def constant(self, number, type):
        return self.emit(f"arith.constant {number} : {type}", type, lambda: TYPES[type](number))

    def cast(self, value, type):
        if value.type == type:
            return value
        op = "trunci" if np.iinfo(TYPES[type]).bits < np.iinfo(TYPES[value.type]).bits else "extsi"
        op = "index_cast" if "index" in (value.type, type) else op
        text = f"arith.{op} {{}} : {value.type} to {type}"
        return self.emit(text, type, lambda x: np.asarray(x).astype(TYPES[type]), value)

    def binary(self, op, function, lhs, rhs):
        rhs = self.cast(rhs, lhs.type)
        return self.emit(f"arith.{op} {{}}, {{}} : {lhs.type}", lhs.type, function, lhs, rhs)

    def read(self, table, type, row, column):
        def clamped(array, *indices):
            return array[
                tuple(np.clip(i, 0, n - 1) for i, n in zip(indices, array.shape, strict=True))
            ]

        indices = (self.cast(index, "index") for index in (row, column))
        text = f"tensor.extract {{}}[{{}}, {{}}] {{{{attn.clamp}}}} : {TABLES[table]}"
        return self.emit(text, type, clamped, argument(table), *indices)

    def integer(self, leaves, depth):
        """An expression whose leftmost leaf is one of `leaves`."""
        if depth == 0:
            return argument(self.random.choice(leaves))
        x = self.integer(leaves, depth - 1)
        kinds = ["sum"] * 5 + ["op", "divide"] * 2 + ["scale", "shift", "abs", "cast", "read"]
        match self.random.choice([*kinds, "offset", "wrap", "round"]):
            case "sum" | "op" as kind:
                op = self.random.choice(["addi", "subi"] if kind == "sum" else [*INTEGER_OPS])
                y = self.integer(
                    "iiinmhb" if kind == "sum" else "ijn", self.random.randrange(depth)
                )
                x, y = self.random.sample([x, y], 2)
                return self.binary(op, INTEGER_OPS[op], x, y)
            case "scale":
                factor = self.constant(self.random.choice([-3, -1, 2, 5]), x.type)
                return self.binary("muli", operator.mul, x, factor)
            case "divide":
                op = self.random.choice([*DIVISIONS])
                constant = self.constant(self.random.choice([3, 8, 14, 20, -5]), x.type)
                return self.binary(
                    op, DIVISIONS[op], x, self.random.choice([constant, argument("d")])
                )
            case "offset":
                offset = self.constant(self.random.choice([-9, -1, 1, 2]), x.type)
                return self.binary("addi", operator.add, x, offset)
            case "shift":
                op, amount = self.random.choice([*SHIFTS]), self.integer("ijn", 0)
                amount = self.binary("andi", operator.and_, amount, self.constant(7, "index"))
                constant = self.constant(self.random.randrange(8), x.type)
                return self.binary(op, SHIFTS[op], x, self.random.choice([amount, constant]))
            case "wrap":
                is_negative = self.compare("slt", operator.lt, x, self.constant(0, x.type))
                from_end = self.binary("addi", operator.add, x, argument("n"))
                text = f"arith.select {{}}, {{}}, {{}} : {x.type}"
                return self.emit(text, x.type, np.where, is_negative, from_end, x)
            case "round":
                real = self.binary("maxnumf", np.fmax, self.real_of(x, 1), self.number(-1e6))
                real = self.binary("minimumf", np.minimum, real, self.number(1e6))
                return self.emit("arith.fptosi {} : f32 to i32", "i32", np.int32, real)
            case "abs":
                x = self.cast(x, "i32")
                return self.emit("math.absi {} : i32", "i32", np.abs, x)
            case "cast":
                return self.cast(x, self.random.choice(["i32", "i32", "i8"]))
        return self.read("numbers", "i32", argument(self.random.choice("bh")), x)

    def comparison(self):
        lhs = self.integer("jjjji", self.random.randrange(4))
        rhs = self.cast(self.integer("iiinmj", self.random.randrange(3)), lhs.type)
        lhs, rhs = self.random.sample([lhs, rhs], 2)
        order = self.random.choice([*ORDERS])
        predicate, function = self.random.choice(
            [("s" + order, ORDERS[order])] * 5
            + [("eq", operator.eq), ("ne", operator.ne), ("u" + order, unsigned(ORDERS[order]))]
        )
        return self.compare(predicate, function, lhs, rhs)

    def number(self, value):
        bits = np.float32(value).view(np.uint32)
        return self.emit(f"arith.constant 0x{bits:08X} : f32", "f32", lambda: np.float32(value))

    def real_of(self, integer, depth):
        x = self.emit("arith.sitofp {} : i32 to f32", "f32", np.float32, self.cast(integer, "i32"))
        for _ in range(depth):
            if self.random.randrange(3) == 0:
                op = self.random.choice([*FLOAT_FUNCTIONS])
                x = self.emit(f"{op} {{}} : f32", "f32", FLOAT_FUNCTIONS[op], x)
            else:
                op = self.random.choice([*FLOAT_OPS])
                x = self.binary(op, FLOAT_OPS[op], *self.random.sample([x, self.real_term()], 2))
        return x

    def real_term(self):
        match self.random.randrange(5):
            case 0 | 1:
                return self.number(self.random.choice([0.25, -0.3, 3, 17, 40, -8, 3e38, np.inf]))
            case 2:
                return self.read("reals", "f32", argument("h"), argument(self.random.choice("ij")))
        return self.real_of(self.integer("ijn", self.random.randrange(2)), 0)

    def real_comparison(self):
        lhs = self.real_of(self.integer("jji", self.random.randrange(2)), self.random.randrange(4))
        name, order = self.random.choice([*ORDERS.items(), ("eq", operator.eq)])
        if self.random.randrange(2):
            return self.compare("o" + name, order, lhs, self.real_term())
        return self.compare(
            "u" + name, lambda x, y: order(x, y) | np.isnan(x) | np.isnan(y), lhs, self.real_term()
        )

    def lookup(self):
        row, column = (self.integer(leaves, self.random.randrange(2)) for leaves in ("ibh", "j"))
        if self.random.randrange(2):
            return self.read("flags", "i1", row, column)
        real = self.read("reals", "f32", row, column)
        predicate, function = self.random.choice(
            [("ogt", operator.gt), ("ule", lambda x, y: ~(x > y)), ("une", operator.ne)]
        )
        return self.compare(predicate, function, real, self.number(0))

    def condition(self, depth):
        if depth == 0:
            return self.random.choice(
                [self.lookup] + [self.real_comparison] * 2 + [self.comparison] * 6
            )()
        x, y = self.condition(depth - 1), self.condition(self.random.randrange(depth))
        match self.random.choice(["andi", "ori"] * 4 + ["xori", "select"]):
            case "select":
                return self.emit(
                    "arith.select {}, {}, {} : i1", "i1", np.where, self.condition(0), x, y
                )
            case op:
                return self.binary(op, LOGIC[op], x, y)

    def graph(self, name):
        tables = ", ".join(f"%{table}: {type}" for table, type in TABLES.items())
        sizes = "\n".join(
            f"%c{axis} = arith.constant {min(axis, 2)} : index\n"
            f"%size{axis} = tensor.dim {source}, %c{axis} : !heads"
            for axis, source in enumerate(["%q", "%q", "%q", "%k"])
        )
        body = "\n".join(self.lines)
        # Hiding where the formula holds puts a negation around all of it.
        arms = "%dots, %hidden" if self.keeps else "%hidden, %dots"
        return Graph(
            name,
            f"""!heads = tensor<?x?x?x16xf32>
            !scores = tensor<?x?x?x?xf32>
            func.func @masked(%q: !heads, %k: !heads, %v: !heads, {tables},
                              %n: index, %m: index, %d: index, %which: index) -> !heads {{
              {sizes}
              %mask = tensor.generate %size0, %size1, %size2, %size3 {{
              ^bb0(%b: index, %h: index, %i: index, %j: index):
                {body}
                tensor.yield {self.visible.name} : i1
              }} : tensor<?x?x?x?xi1>
              %lowest = arith.constant 0xFF800000 : f32
              %hidden = tensor.splat %lowest[%size0, %size1, %size2, %size3] : !scores
              %dots = attn.matmul %q, %k transpose_rhs grouped : (!heads, !heads) -> !scores
              %scores = arith.select %mask, {arms} : tensor<?x?x?x?xi1>, !scores
              %weights = attn.softmax %scores : !scores
              %out = attn.matmul %weights, %v grouped : (!scores, !heads) -> !heads
              return %out : !heads
            }}""",
        )

    @property
    def keeps(self):
        return len(self.lines) % 3 != 0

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
        at = dict(zip("bhij", np.indices((2, group, queries, keys), sparse=True), strict=True))
        with np.errstate(all="ignore"):
            visible = self.choices[which].evaluate(inputs | at) == self.keeps

        def expected(exact):
            operands = (inputs[name] for name in "qkv")
            masked = attend(*operands, exact=exact, modify=lambda s: np.where(visible, s, -np.inf))
            return [masked.output]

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
    options = parser.parse_args()

    device = Host() if options.target == "cpu" else Cuda()
    for seed in range(options.first, options.first + options.kernels):
        formula = Formula(seed, options.pack)
        graph, library = formula.graph(f"mask{seed}"), folder / f"{seed}.so"
        graph.compile(library, [f"--target={options.target}", f"--schedule={options.schedule}"])
        choices = [*range(options.pack)] * options.problems
        check = Check(
            graph.name, graph, lambda s, f=formula, c=choices: (f.problem(s, i) for i in c)
        )
        try:
            run_check(device, str(library), check, Effort(shapes=0, scores=0))
        except MismatchError as error:
            sys.exit("\n".join([f"formula {seed}: {error}", *formula.lines]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
