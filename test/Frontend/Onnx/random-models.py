"""Compares random ONNX graphs with ONNX Runtime and with the onnx package's reference.

A case is a chain of one to three operators. Many independent cases share one model, and so one
compile. Where the two oracles differ, the result must be one of theirs.
"""

# Random graphs against ONNX Runtime and the onnx package's reference. --cases asks for more.
# RUN: %python %s --cases=100
# RUN: %simulate TARGET=sm_80 %python %s --first=140 --cases=20

import argparse
import collections
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import random_deployed_operators  # noqa: F401
from models import Compiled
from onnx import helper
from onnx.reference import ReferenceEvaluator
from random_operators import OPERATORS, UnsuitableError

from harness.abi import KernelError
from harness.graphs import CompileError

OPSETS = [11, 12, 13, 14, 16, 18, 19, 20, 21, 22, 23, 24, 25]
TOLERANCES = {"float16": 8e-3, "float32": 2e-5, "float64": 2e-6}


@dataclass
class Value:
    name: str
    array: np.ndarray

    @property
    def shape(self):
        return list(self.array.shape)

    @property
    def rank(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype.name


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def make_model(cases, opset, names=True):
    """ONNX Runtime plans its memory by the names of sizes, so it gets none."""
    inputs = [
        helper.make_tensor_value_info(
            name,
            type_code(case.feeds[name].dtype),
            [s if names or isinstance(s, int) else None for s in sizes],
        )
        for case in cases
        for name, sizes in case.declared.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for case in cases for name in case.outputs]
    nodes = [node for case in cases for node in case.nodes]
    constants = [constant for case in cases for constant in case.constants]
    graph = helper.make_graph(nodes, "g", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


class Case:
    """Builds one graph, and draws what its operators need."""

    def __init__(self, seed, opset):
        self.seed, self.opset = seed, opset
        self.random = np.random.default_rng([seed, opset])
        self.nodes, self.constants, self.outputs, self.answers = [], [], [], []
        self.feeds, self.declared = {}, {}
        self.previous = None
        self.count = 0
        self.dynamism = self.pick([0, 0.5, 1])
        self.emptiness = self.pick([0, 0, 0, 0.2])

    def coin(self, chance=0.5):
        return self.random.random() < chance

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def size(self):
        return 0 if self.coin(self.emptiness) else self.pick([1, 1, 2, 2, 3, 4, 5, 9, 17])

    def shape(self, least=0, most=4):
        return [self.size() for _ in range(self.between(least, most))]

    def narrowed(self, shape):
        """A shape that broadcasts to `shape`."""
        start = self.between(0, len(shape)) if self.coin(0.3) else 0
        return [1 if self.coin(0.3) else size for size in shape[start:]]

    def partner(self, shape):
        """A shape that broadcasts with `shape`."""
        wider = [self.size() if size == 1 and self.coin() else size for size in shape]
        return self.narrowed(self.shape(0, self.coin(0.2)) + wider)

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def axes(self, rank, least=1):
        chosen = self.random.permutation(rank)[: self.between(least, rank)]
        return [int(axis) - rank * self.coin() for axis in chosen]

    def name(self):
        self.count += 1
        return f"c{self.seed}_{self.count}"

    def numbers(self, shape, dtype, wide=False):
        """Floats are quarters, so that sums are exact. Wide numbers reach the type's ends."""
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.random.random(shape) < 0.6)
        if dtype.kind == "f":
            quarters = self.random.integers(-12, 13, shape) / 4
            special = self.random.choice([np.nan, np.inf, -np.inf], shape)
            return np.where(wide & (self.random.random(shape) < 0.2), special, quarters).astype(
                dtype
            )
        limits = np.iinfo(dtype)
        low, high = (limits.min, limits.max) if wide else (max(limits.min, -9), 9)
        return np.asarray(self.random.integers(low, high, shape, dtype, endpoint=True))

    def constant(self, array, dtype=None):
        value = Value(self.name(), np.asarray(array, dtype))
        self.constants.append(onnx.numpy_helper.from_array(value.array, value.name))
        return value

    def given(self, array, static=()):
        """An input, or sometimes a constant. Sizes have few names, which may be wrongly shared."""
        value = Value(self.name(), np.asarray(array))
        if self.coin(0.1):
            return self.constant(array)
        self.feeds[value.name] = value.array
        self.declared[value.name] = [
            self.pick(["n", f"n{size}", None])
            if self.coin(self.dynamism) and axis - value.rank not in static
            else size
            for axis, size in enumerate(value.shape)
        ]
        return value

    def tensor(self, shape, dtype, wide=False):
        return self.given(self.numbers(shape, dtype, wide))

    def operand(self, dtypes, least=0, most=4, wide=False):
        """The previous operator's result if there is one, or else a new tensor."""
        if self.previous is None:
            return self.tensor(self.shape(least, most), self.pick(dtypes), wide and self.coin(0.3))
        if self.previous.dtype not in dtypes or not least <= self.previous.rank <= most:
            raise UnsuitableError
        return self.previous

    def sizes(self, numbers, dtype="int64"):
        """Integers that are constant, or that only a call tells, by the shape of an empty input."""
        array = np.asarray(numbers, dtype)
        if self.coin(0.6) or not 0 < array.size < 8 or np.abs(array, dtype=float).max() > 1e5:
            return self.constant(array)
        offset = self.between(0, 2) - min(int(array.min()), 0)
        name = self.name()
        self.feeds[name] = np.empty([0, *(int(x) + offset for x in array.flat)], bool)
        self.declared[name] = [0] + [None] * array.size
        whole = self.node("Shape", name)
        part = self.node(
            "Gather", whole, self.constant(np.arange(array.size).reshape(array.shape) + 1)
        )
        shifted = self.node("Sub", part, self.constant(offset)) if offset else part
        return Value(self.node("Cast", shifted, to=type_code(dtype)), array)

    def some(self, **attributes):
        """Leaves each attribute out now and then."""
        return {key: value for key, value in attributes.items() if self.coin(0.7)}

    def node(self, op, *inputs, outputs=1, **attributes):
        """An input that is None is left out. Returns the name of the first output."""
        names = [getattr(x, "name", x) or "" for x in inputs]
        while names and not names[-1]:
            names.pop()
        self.outputs = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, names, self.outputs, **attributes))
        return self.outputs[0]

    def ask_oracles(self):
        model = make_model([self], self.opset, names=False)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.add_session_config_entry("session.x64quantprecision", "1")
        oracles = {
            "ONNX Runtime": lambda: onnxruntime.InferenceSession(
                model.SerializeToString(), options
            ),
            "reference": lambda: ReferenceEvaluator(model),
        }
        is_empty = any(x.size == 0 for x in self.feeds.values()) or any(
            0 in constant.dims for constant in self.constants
        )
        if is_empty and any(node.op_type == "Einsum" for node in self.nodes):
            del oracles["ONNX Runtime"]  # It may divide by 0, which ends the process.
        self.answers = {}
        for name, oracle in oracles.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    results = oracle().run(None, {k: x.copy() for k, x in self.feeds.items()})
                self.answers[name] = [np.asarray(result) for result in results]
            except Exception:  # Each has its own kinds, and the reference has NumPy's.
                continue

    def is_valid(self):
        try:
            onnx.shape_inference.infer_shapes(
                make_model([self], self.opset, names=False), True, True
            )
        except onnx.shape_inference.InferenceError:
            return False
        return True

    def describe(self):
        graph = onnx.printer.to_text(make_model([self], self.opset).graph)
        shapes = {name: array.shape for name, array in self.feeds.items()}
        return f"opset {self.opset}: {graph}\n{shapes}"


def agree(got, expected):
    def same(x, y):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return False
        if x.dtype.kind != "f":
            return np.array_equal(x, y)
        tolerance = TOLERANCES[x.dtype.name]
        x, y = x.astype(float), y.astype(float)
        scale = max(1, np.abs(y[np.isfinite(y)]).max(initial=0))
        return np.allclose(x, y, 0, tolerance * scale, equal_nan=True)

    return all(same(x, y) for x, y in zip(got, expected, strict=True))


def draw_case(seed, opset, operators):
    """Tries again until an oracle takes the graph."""
    for attempt in range(1000):
        case = Case(seed * 1000 + attempt, opset)
        try:
            for _ in range(case.pick([1, 1, 2, 3])):
                if case.answers:
                    # Only an exact result may go on, or rounding could decide a later choice.
                    last = next(iter(case.answers.values()))[0]
                    exact = (np.abs(last, dtype=float) < 100).all() and (last * 16.0 % 1 == 0).all()
                    if not exact or last.size > 5000 or not is_settled(case):
                        break
                    case.previous = Value(case.outputs[0], last)
                case.pick(operators)(case)
                case.ask_oracles()
                if not case.answers or not case.is_valid():
                    raise UnsuitableError
        except UnsuitableError:
            continue
        return case
    raise AssertionError(f"no oracle takes these operators at opset {opset}")


def is_settled(case):
    return len(case.answers) == 2 and agree(*case.answers.values())


def find_faults(cases, opset):
    """A model that fails as a whole is halved until the case stands alone."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            compiled = Compiled(make_model(cases, opset), Path(folder))
            results = compiled({k: x for case in cases for k, x in case.feeds.items()})
        except (CompileError, KernelError, AssertionError) as error:
            if len(cases) == 1:
                return [f"{error}\n{cases[0].describe()}\n{list(cases[0].answers)}"]
            halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
            faults = [x for half in halves for x in find_faults(half, opset)]
            return faults or [f"only together: {error}"]
    faults = []
    for case in cases:
        got = [results[name] for name in case.outputs]
        if not any(agree(got, answer) for answer in case.answers.values()):
            faults.append(f"{case.describe()}\n{case.feeds}\ngot {got}\n{case.answers}")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--per-model", type=int, default=20)
    parser.add_argument("--only", nargs="+", help="names of functions in Inputs/random_*.py")
    options = parser.parse_args()
    np.set_printoptions(threshold=40, edgeitems=2, linewidth=200)
    operators = [f for f in OPERATORS if not options.only or f.__name__ in options.only]

    counts = collections.Counter()
    end = options.first + options.cases
    for first in range(options.first, end, options.per_model):
        opset = OPSETS[first // options.per_model * 5 % len(OPSETS)]
        seeds = range(first, min(first + options.per_model, end))
        cases = [draw_case(seed, opset, operators) for seed in seeds]
        for fault in find_faults(cases, opset):
            # GPUs lack some functions, most of them in f64, and the compiler says so.
            kind = "refused" if "is not supported on a GPU" in fault else "faults"
            print(f"{kind}: {fault}\n", flush=True)
            counts[kind] += 1
        for case in cases:
            alone = len(case.answers) == 1
            counts["one oracle" if alone else "both agree" if is_settled(case) else "differ"] += 1
    print(f"{options.cases} cases: {dict(counts)}")
    return counts["faults"] > 0


if __name__ == "__main__":
    sys.exit(main())
