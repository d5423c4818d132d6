"""Random DSL expressions against NumPy. Each program is one graph with many results."""

# RUN: rm -rf %t && mkdir %t && cd %t
# RUN: %python %s --programs=2 --results=16 %{dsl}

import argparse
import operator
import random
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

INTEGERS = {"i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64, "idx": np.int64}
DTYPES = INTEGERS | {"boolean": np.bool_, "f16": np.float16, "f32": np.float32}
COORDINATES = {"batch": 4, "head": 3, "query": 2, "key": 1}
COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
FUNCTIONS = {"tanh": np.tanh, "sin": np.sin, "cos": np.cos}
EDGES = [127, 128, -128, -129, 200, 256, 32768, -40000, 2**31, 2**32 + 1, -(2**40)]
WIDTH = 8


class Unfit(Exception):
    """The DSL refuses what was drawn."""


@dataclass
class Value:
    code: str
    dtype: str
    # Its elements, given the shape that it is broadcast to in the end.
    at: Callable
    # None for a scalar.
    shape: tuple | None = None
    # How many axes from the end its coordinates reach.
    reach: int = 0

    @property
    def array(self):
        return np.broadcast_to(self.at(self.shape), self.shape)


def fixed(code, array, dtype="f32"):
    return Value(code, dtype, lambda _: array, array.shape)


def number(value):
    return Value(f"({value!r})", "number", lambda _: value)


def apply(code, dtype, function, *operands):
    shapes = [x.shape for x in operands if x.shape is not None]
    shape = np.broadcast_shapes(*shapes) if shapes else None
    reach = max(x.reach for x in operands)
    if shape is not None and reach > len(shape):
        raise Unfit

    def at(final):
        result = np.asarray(function(*(x.at(final) for x in operands)))
        return result.astype(np.float64 if dtype == "f32" else DTYPES[dtype])

    return Value(code.format(*(x.code for x in operands)), dtype, at, shape, reach)


def softmax(scores, sink=-np.inf):
    top = np.maximum(scores.max(-1, keepdims=True), sink)
    top = np.where(np.isfinite(top), top, 0)
    powers = np.exp(scores - top)
    total = powers.sum(-1, keepdims=True) + np.exp(sink - top)
    return powers / np.where(total > 0, total, 1), (np.log(total) + top)[..., 0]


class Program:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        pick = self.random.choice
        self.sizes = {"b": pick([1, 2]), "h": pick([1, 2, 3]), "q": pick([1, 5, 19])}
        self.sizes["k"] = pick([3, 17, 70])
        self.dims = {a: pick([f'"{a}"', f'"{a}"', str(n)]) for a, n in self.sizes.items()}
        self.inputs = {}

    def input(self, dtype, *axes):
        """Floats are quarters, so that sums, products and comparisons of a few are exact."""
        name = "_".join([dtype, "of", *map(str, axes)])
        if name not in self.inputs:
            limit = {"boolean": 3, "f16": 9, "f32": 9}.get(dtype, 127)
            data = self.rng.integers(-limit, limit + 1, [self.sizes.get(a, a) for a in axes])
            data = data > -2 if dtype == "boolean" else data / 4 if dtype[0] == "f" else data
            dims = "".join(f", {self.dims.get(a, a)}" for a in axes)
            maker = f"input<{dtype}{dims}>" if axes else f"scalar<{dtype}>"
            self.inputs[name] = (f'{maker}("{name}")', np.asarray(data, DTYPES[dtype]))
        data = self.inputs[name][1]
        data = data.astype(np.float64) if dtype == "f32" else data
        return Value(name, dtype, lambda _: data, data.shape if axes else None)

    def one_of(self, *makers):
        while True:
            try:
                return self.random.choice(makers)()
            except Unfit:
                continue

    def coordinate(self):
        name, depth = self.random.choice(list(COORDINATES.items()))

        def at(final):
            return np.arange(final[-depth]).reshape(-1, *[1] * (depth - 1))

        return Value(name, "idx", at, reach=depth)

    def leaf(self, dtype):
        shapes = [("b", 1, 1, "k"), (1, "h", "q", 1), ("b", "h", "q", "k"), (1, "k"), ()]
        return self.input(dtype, *self.random.choice(shapes))

    def lookup(self, dtype, depth):
        table, index = self.input(dtype, 7), self.integer(depth - 1)
        if index.shape is not None:
            raise Unfit
        code = self.random.choice([".clamped({})", "(minimum(maximum({}, 0), 6))"])
        return apply(table.code + code, dtype, lambda i: table.array[np.clip(i, 0, 6)], index)

    def integer(self, depth):
        pick = self.random.choice
        if depth <= 0:
            size = Value(f"size<0>({self.input('i8', 'k').code})", "idx", lambda _: self.sizes["k"])
            leaf = self.leaf(pick(["i8", "i16", "i32", "i64"]))
            return pick([self.coordinate(), self.coordinate(), self.coordinate(), leaf, leaf, size])

        def binary(code, function, other=None):
            a, b = self.integer(depth - 1), other or self.integer(depth - 1)
            dtype = max({a.dtype, b.dtype} - {"number"}, key=list(INTEGERS).index)
            return apply(code, dtype, lambda x, y: function(np.int64(x), np.int64(y)), a, b)

        def cast():
            dtype = pick(list(INTEGERS))
            return apply(f"cast<{dtype}>({{}})", dtype, np.asarray, self.integer(depth - 1))

        sign = pick(list(ARITHMETIC))
        return self.one_of(
            lambda: binary(f"({{}} {sign} {{}})", ARITHMETIC[sign]),
            lambda: binary(f"({{}} {sign} {{}})", ARITHMETIC[sign], number(pick([-7, 2, 100]))),
            lambda: binary(
                "({} / {})", lambda x, y: (x - np.fmod(x, y)) // y, number(pick([3, -4]))
            ),
            lambda: binary("({} % {})", np.fmod, number(pick([2, 5, -3]))),
            lambda: binary(
                *pick([("minimum({}, {})", np.minimum), ("maximum({}, {})", np.maximum)])
            ),
            lambda: self.lookup(pick(["i8", "i32"]), depth),
            lambda: apply("cast<i16>({})", "i16", np.trunc, self.exact(depth - 1)),
            lambda: apply("cast<i8>({})", "i8", np.asarray, self.boolean(depth - 1)),
            cast,
        )

    def boolean(self, depth):
        pick = self.random.choice
        sign = pick(list(COMPARISONS))

        def compare(a, b):
            def function(x, y):
                wide = np.float64 if "f32" in (a.dtype, b.dtype) else np.longdouble
                return getattr(operator, COMPARISONS[sign])(wide(x), wide(y))

            a, b = pick([(a, b), (b, a)])
            return apply(f"({{}} {sign} {{}})", "boolean", function, a, b)

        def with_fraction():
            x = self.integer(depth - 1)
            if x.shape is not None:
                raise Unfit
            return compare(x, number(pick([1.5, 2.9999999999, -0.25])))

        def join(sign, function):
            operands = self.boolean(depth - 1), self.boolean(depth - 1)
            return apply(f"({{}} {sign} {{}})", "boolean", function, *operands)

        if depth <= 0:
            return pick([self.leaf("boolean"), compare(self.coordinate(), self.coordinate())])
        return self.one_of(
            lambda: compare(self.integer(depth - 1), self.integer(depth - 1)),
            lambda: compare(self.integer(depth - 1), number(pick([0, 3, *EDGES]))),
            lambda: compare(self.exact(depth - 1), pick([self.exact(0), number(0.5)])),
            with_fraction,
            lambda: join("&&", np.logical_and),
            lambda: join("||", np.logical_or),
            lambda: apply("(!{})", "boolean", np.logical_not, self.boolean(depth - 1)),
        )

    def exact(self, depth):
        """A float that f32 holds without rounding."""
        pick = self.random.choice
        if depth <= 0:
            half = apply("cast<f32>({} + 1)", "f32", lambda x: x + 1, self.leaf("f16"))
            return pick([self.leaf("f32"), self.leaf("f32"), half])

        def unary(code, function):
            return apply(code, "f32", function, self.exact(depth - 1))

        def binary(code, function):
            return apply(code, "f32", function, self.exact(depth - 1), self.exact(0))

        def choose():
            operands = (
                self.boolean(depth - 1),
                self.exact(depth - 1),
                pick([self.exact(0), number(2)]),
            )
            return apply("where({}, {}, {})", "f32", np.where, *operands)

        def mapped():
            a, b = self.exact(depth - 1), self.input("f32", "b", 1, 1, "k")
            if a.shape is None:
                raise Unfit
            c = self.coordinate()
            code = "elementwise([](auto x, auto y) {{ return x - y + {2} % 3; }}, {0}, {1})"
            return apply(code, "f32", lambda x, y, i: x - y + i % 3, a, b, c)

        sign, divisor = pick(list(ARITHMETIC)), pick([41, 47, 55, 8])
        return self.one_of(
            lambda: binary(f"({{}} {sign} {{}})", ARITHMETIC[sign]),
            lambda: binary("maximum({}, {})", np.maximum),
            lambda: unary("({} * -0.5)", lambda x: x * -0.5),
            lambda: unary("(1 - abs({}))", lambda x: 1 - abs(x)),
            lambda: unary(f"floor(ceil({{}}) * {divisor} / {divisor})", np.ceil),
            lambda: apply(
                "cast<f32>({} % 5)", "f32", lambda i: np.fmod(i, 5), self.integer(depth - 1)
            ),
            lambda: apply(
                "({} + {} % 3)",
                "f32",
                lambda x, i: x + i % 3,
                self.exact(depth - 1),
                self.coordinate(),
            ),
            lambda: self.lookup("f32", depth),
            choose,
            mapped,
        )

    def smooth(self, depth):
        name, x = self.random.choice(list(FUNCTIONS)), self.exact(depth)
        return self.one_of(
            lambda: apply(name + "({})", "f32", FUNCTIONS[name], x),
            lambda: apply("({0} / (1 + exp(-{0})))", "f32", lambda x: x / (1 + np.exp(-x)), x),
            lambda: apply("sqrt(abs({}) / 3)", "f32", lambda x: np.sqrt(abs(x) / 3), x),
        )

    def hide(self, scores):
        def masked(rule, function):
            result = apply("mask({}, {})", "f32", function, scores, rule)
            # Only scores of every axis take every rule that is a tensor.
            if rule.shape is not None and "matmul" not in scores.code:
                raise Unfit
            return result

        def causal(alignment, offset):
            i, j = np.indices(scores.shape[-2:])
            hidden = np.where(j <= i + offset, scores.array, -np.inf)
            return fixed(f"mask({scores.code}, causal.{alignment})", hidden)

        choices = [
            lambda: masked(self.boolean(2), lambda s, keep: np.where(keep, s, -np.inf)),
            lambda: masked(self.boolean(1), lambda s, keep: np.where(keep, s, -np.inf)),
            lambda: masked(self.smooth(1), np.add),
        ]
        if "matmul" in scores.code:
            choices += [
                lambda: causal("topLeft", 0),
                lambda: causal("bottomRight", self.sizes["k"] - self.sizes["q"]),
                lambda: causal("offset(-2)", -2),
            ]
        return self.one_of(*choices)

    def dots(self):
        q, k = self.input("f32", "b", "h", "q", WIDTH), self.input("f32", "b", "h", "k", WIDTH)
        code = f"(matmul({q.code}, transpose({k.code})) / 6)"
        return fixed(code, q.array @ k.array.swapaxes(-1, -2) / 6)

    def attention(self):
        scores = self.dots()
        for _ in range(self.random.randint(1, 3)):
            scores = self.one_of(
                lambda s=scores: self.hide(s),
                lambda s=scores: self.hide(s),
                lambda s=scores: apply("({} + {})", "f32", np.add, s, self.smooth(1)),
                lambda s=scores: apply(
                    "({} + {})", "f32", np.add, s, self.hide(self.input("f32", "b", 1, 1, "k"))
                ),
            )
        v, sink = self.input("f32", "b", "h", "k", 4), self.input("f32", "h")
        weights, total = softmax(scores.array)
        sunk, _ = softmax(scores.array, sink.array[:, None, None])
        return self.random.choice(
            [
                fixed(f"matmul(softmax({scores.code}), {v.code})", weights @ v.array),
                fixed(f"matmul(softmax({scores.code}, {sink.code}), {v.code})", sunk @ v.array),
                fixed(f"softmax({scores.code})", weights),
                fixed(f"logSumExp({scores.code})", total),
            ]
        )

    def retention(self):
        scores, v = self.dots(), self.input("f32", "b", "h", "k", 4)
        scores = self.one_of(
            lambda: scores,
            lambda: apply("where({}, {}, 0)", "f32", lambda c, s: c * s, self.boolean(1), scores),
        )
        i, j = np.indices(scores.shape[-2:])
        weights = scores.array * np.where(j <= i, 0.75 ** np.abs(i - j), 0)
        code = f"matmul(decay({scores.code}, 0.75, causal.topLeft), {v.code})"
        return fixed(code, weights @ v.array)

    def layer(self):
        x = self.input("f32", "b", "k", WIDTH)
        w, g = self.input("f32", WIDTH, WIDTH), self.input("f32", WIDTH)
        for _ in range(self.random.randint(1, 3)):
            a, tokens = x.array, np.arange(self.sizes["k"])[:, None]
            centred = a - a.mean(-1, keepdims=True)
            heads = a.reshape(*a.shape[:2], 2, 2, 2)
            turned = (heads[..., 0] + 1j * heads[..., 1]) * np.exp(
                1j * (tokens[..., None] + 2) * np.array([1, 0.1])
            )
            steps = {
                "linear({x}, {w}, {g})": a @ w.array.T + g.array,
                "linear({x}, transpose({w}))": a @ w.array,
                "transpose(matmul({w}, transpose({x})))": a @ w.array.T,
                "groupNorm({x}, {{.epsilon = 1}}, none, {g})": centred
                / np.sqrt(centred.var(-1, keepdims=True) + 1)
                + g.array,
                "rmsNorm({x}, {{.epsilon = 2}}, {g})": g.array
                * a
                / np.sqrt((a * a).mean(-1, keepdims=True) + 2),
                "concat<-1>(slice<2, 3, 5>({x}), slice<-1, 0, 3>({x}))": np.roll(a, -3, -1),
                "concatHeads(rope(splitHeads<2>({x}), interleaved.withBase(100), 2))": np.stack(
                    [turned.real, turned.imag], -1
                ).reshape(a.shape),
                "transpose<0, 2>(transpose<2, 0>({x}) + query % 4)": a + tokens % 4,
            }
            code, array = self.random.choice(list(steps.items()))
            x = fixed(code.format(x=x.code, w=w.code, g=g.code), array)
        return x

    def elementwise(self):
        depth = self.random.randint(1, 3)
        value = self.random.choice([self.integer, self.boolean, self.exact, self.smooth])(depth)
        if value.shape is None:
            raise Unfit
        return value

    def draw(self):
        heavy = [self.attention, self.attention, self.attention, self.layer, self.layer]
        return self.one_of(*[self.elementwise] * 18, *heavy, self.retention)

    def source(self, cases):
        inputs = "".join(f"constexpr auto {n} = {code};\n" for n, (code, _) in self.inputs.items())
        results = "".join(f"constexpr auto r{i} = {case.code};\n" for i, case in enumerate(cases))
        ports = ", ".join(f'{{"r{i}", r{i}}}' for i in range(len(cases)))
        return (
            f"#include <attn/DSL.h>\nusing namespace attn::dsl;\n{inputs}{results}"
            f'constexpr Graph graph("graph", {{{", ".join(self.inputs)}}}, {{{ports}}});\n'
            "int main() { return emit(graph); }\n"
        )


def count_faults(seed, count, flags):
    program, folder = Program(seed), Path(f"seed-{seed}")
    cases = [program.draw() for _ in range(count)]
    folder.mkdir(exist_ok=True)
    (folder / "graph.cpp").write_text(program.source(cases))
    for name, (_, data) in program.inputs.items():
        np.save(folder / name, data)
    compiler = ["g++"] if seed % 2 else ["clang++", "-fconstexpr-steps=100000000"]
    subprocess.run([*compiler, *flags, "graph.cpp", "-o", "graph"], cwd=folder, check=True)
    (folder / "graph.mlir").write_bytes(subprocess.check_output(folder / "graph"))
    inputs = [f"{name}.npy" for name in program.inputs]
    subprocess.run(["attn-run", "graph.mlir", "-o", ".", "-i", *inputs], cwd=folder, check=True)
    (folder / "graph").unlink()

    faults = 0
    for i, case in enumerate(cases):
        got, right = np.load(folder / f"r{i}.npy"), case.array
        error = 2e-5 * (1 + abs(right[np.isfinite(right)]).max(initial=0)) * (case.dtype == "f32")
        if got.shape != right.shape or not np.allclose(got, right, rtol=0, atol=error):
            print(f"seed {seed}, r{i} differs from NumPy: {case.code}")
            faults += 1
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are the compiler's.")
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument("--programs", type=int, default=1)
    parser.add_argument("--results", type=int, default=50, help="in each program")
    options, flags = parser.parse_known_args()
    np.seterr(all="ignore")
    seeds = range(options.first, options.first + options.programs)
    faults = sum(count_faults(seed, options.results, flags) for seed in seeds)
    print(f"{len(seeds) * options.results} expressions, {faults} faults")
    sys.exit(faults > 0)
