"""Builds a graph twice at once: as MLIR, and as NumPy that shares nothing with the compiler.

A `Value` knows the text of its op and that op's NumPy twin. Python's operators work on scalars and
on tensors alike, and the body of a region is a Python function:

    q, k, v = (argument(name, "?x16xf32") for name in "qkv")
    scores = map_elements(ops.dots(q, k), lambda s, i, j: where(j <= i, s / 4, -np.inf))
    graph = Graph.of("causal", [q, k, v], [ops.matmul(ops.softmax(scores), v)])

This file has scalar code and upstream's ops, and ops.py the `attn` dialect's.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from harness.arrays import FLOAT8, STORAGE, Array, load, store

#: A dynamic size is a name, which may be "?".
Dims = Sequence[int | str]
Twin = Callable[..., Any]
Body = Callable[..., "Value"]

INTEGERS: dict[str, Any] = {
    "i1": np.bool_,
    "i8": np.int8,
    "i32": np.int32,
    "i64": np.int64,
    "index": np.int64,
}
CLAMP = "{attn.clamp}"
#: A static size is its own name, so these start above all sizes.
_numbers = itertools.count(2**30)


def _arithmetic(of_integers: str, of_floats: str = "", swapped: bool = False) -> Body:
    def method(x: Value, y: Value | float) -> Value:
        op = of_floats if x.is_float else of_integers
        return call(op, y, x) if swapped else call(op, x, y)

    return method


def _comparison(order: str) -> Body:
    return lambda x, y: compare(("o" if x.is_float else "s") + order, x, y)


class Value:
    """A tensor, or a scalar if `dims` is None.

    `text` is its op, with $ for its type; an argument has none. `twin` takes the operands' arrays.
    """

    def __init__(
        self, text: str, dims: Dims | None, dtype: str, twin: Twin = int, *operands: Value
    ) -> None:
        self.dims, self.dtype = dims if dims is None else tuple(dims), dtype
        self.twin, self.operands = twin, operands
        self.number = next(_numbers)
        self.name = f"%{self.number}"
        self.text = text and f"{self.name} = {text.replace('$', self.type)}"
        #: What a size is in the `dims` of the tensors that it shapes.
        self.extent: int | str = "?"

    def __str__(self) -> str:
        return self.name

    @property
    def key(self) -> str:
        """Its name among the arrays that `evaluate` is given."""
        return self.name.removeprefix("%")

    @property
    def shape(self) -> tuple[int | str, ...]:
        return self.dims or ()

    @property
    def type(self) -> str:
        sizes = ["?" if isinstance(size, str) else str(size) for size in self.shape]
        return self.dtype if self.dims is None else f"tensor<{'x'.join([*sizes, self.dtype])}>"

    @property
    def is_float(self) -> bool:
        return self.dtype in STORAGE

    def then(self, text: str, twin: Twin, *others: Value) -> Value:
        """An op whose first operand this is, and whose result has this type."""
        return Value(text, self.dims, self.dtype, twin, self, *others)

    def to(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        if self.is_float and dtype in STORAGE:
            op = "extf" if STORAGE[dtype].itemsize > STORAGE[self.dtype].itemsize else "truncf"
        elif self.is_float or dtype in STORAGE:
            op = "fptosi" if self.is_float else "uitofp" if self.dtype == "i1" else "sitofp"
        elif "index" in (self.dtype, dtype):
            op = "index_cast"
        else:
            narrows = int(dtype[1:]) < int(self.dtype[1:])
            op = "trunci" if narrows else "extui" if self.dtype == "i1" else "extsi"
        return Value(f"arith.{op} {self} : {self.type} to $", self.dims, dtype, np.asarray, self)

    def __abs__(self) -> Value:
        return call("absf" if self.is_float else "absi", self)

    def __neg__(self) -> Value:
        return call("negf", self)

    __add__, __radd__ = _arithmetic("addi", "addf"), _arithmetic("addi", "addf", True)
    __sub__, __rsub__ = _arithmetic("subi", "subf"), _arithmetic("subi", "subf", True)
    __mul__, __rmul__ = _arithmetic("muli", "mulf"), _arithmetic("muli", "mulf", True)
    __truediv__, __rtruediv__ = _arithmetic("divsi", "divf"), _arithmetic("divsi", "divf", True)
    __floordiv__, __and__, __or__ = map(_arithmetic, ["floordivsi", "andi", "ori"])
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ["lt", "le", "gt", "ge"])


def named(name: str, dims: Dims | None, dtype: str) -> Value:
    value = Value("", dims, dtype)
    value.name = f"%{name}"
    return value


def argument(name: str, of_type: str) -> Value:
    """Its type is written as "?x64xf32", or as "index"."""
    *sizes, dtype = re.split(r"(?<=[?\d])x", of_type)
    return named(name, [n if n == "?" else int(n) for n in sizes] or None, dtype)


def arguments_like(arrays: Mapping[str, Array]) -> dict[str, Value]:
    dtypes = {np.dtype(t): name for name, t in (INTEGERS | STORAGE).items()}
    return {name: named(name, a.shape or None, dtypes[a.dtype]) for name, a in arrays.items()}


def names(values: Iterable[Value]) -> str:
    return ", ".join(x.name for x in values)


def types(values: Iterable[Value]) -> str:
    return ", ".join(x.type for x in values)


def _lineage(values: Iterable[Value]) -> list[Value]:
    """All that they are made from, in the order in which it was made."""
    found, stack = set(), list(values)
    while stack:
        if (value := stack.pop()) not in found:
            found.add(value)
            stack += value.operands
    return sorted(found, key=lambda x: x.number)


def write(entry: str, inputs: Sequence[Value], results: Sequence[Value]) -> str:
    arguments = ", ".join(f"{x}: {x.type}" for x in inputs)
    lines = [f"func.func @{entry}({arguments}) -> ({types(results)}) {{"]
    lines += [x.text for x in _lineage(results) if x.text]
    lines.append(f"return {names(results)} : {types(results)}\n}}\n")
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    return re.sub(r"%\d+", lambda name: f"%{numbers[name[0]]}", "\n  ".join(lines))


def evaluate(results: Sequence[Value], given: Mapping[str, Array], exact: bool) -> list[Array]:
    """In float64 if `exact`, else with each op rounded to its type. Any value may be `given`."""
    known: dict[Value, Array] = {}

    def find(x: Value) -> Array:
        if x not in known:
            array = np.asarray(given[x.key] if x.key in given else x.twin(*map(find, x.operands)))
            if not x.is_float:
                known[x] = array.astype(INTEGERS[x.dtype], copy=False)
            elif (exact and x.dtype not in FLOAT8) or x.dtype == "f64":
                known[x] = load(array).astype(np.float64, copy=False)
            else:
                known[x] = load(store(load(array), x.dtype)).astype(np.float32, copy=False)
        return known[x]

    with np.errstate(all="ignore"):
        return list(map(find, results))


# Arithmetic


def _unsigned(twin: Twin) -> Twin:
    return lambda *operands: twin(*(x.astype(f"u{x.itemsize}") for x in operands))


ARITH: dict[str, Any] = {
    **{"addi": np.add, "subi": np.subtract, "muli": np.multiply},
    **{"addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide},
    **{"minsi": np.minimum, "minui": _unsigned(np.minimum), "minimumf": np.minimum},
    **{"maxsi": np.maximum, "maxui": _unsigned(np.maximum), "maximumf": np.maximum},
    **{"maxnumf": np.fmax, "negf": np.negative, "remf": np.fmod},
    **{"andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor},
    **{"shli": np.left_shift, "shrsi": np.right_shift, "shrui": _unsigned(np.right_shift)},
    **{"floordivsi": np.floor_divide, "ceildivsi": lambda x, y: x // y + (x % y != 0)},
    **{"divsi": lambda x, y: (x - np.fmod(x, y)) // y, "remsi": np.fmod},
    **{"divui": _unsigned(np.floor_divide), "remui": _unsigned(np.mod)},
}
#: The math dialect's functions that NumPy does not have under the same name.
MATH: dict[str, Any] = {
    **{"absf": np.abs, "absi": np.abs, "powf": np.power, "roundeven": np.rint},
    **{"round": lambda x: np.trunc(x + np.copysign(0.5, x)), "rsqrt": lambda x: x**-0.5},
    **{name: np.vectorize(getattr(math, name), "d") for name in ("erf", "erfc")},
}


def literal(number: float) -> str:
    return np.format_float_scientific(float(number), trim="0")


def constant(numbers: Any, dtype: str) -> Value:
    """A scalar of a number, and a tensor of an array."""
    data = np.asarray(numbers)
    if dtype in STORAGE:
        data = store(load(data), dtype)
    elif data.ndim == 0:
        return Value(f"arith.constant {numbers} : $", None, dtype, lambda: numbers)
    if data.ndim:
        text = f'dense<"0x{data.tobytes().hex()}">'
    else:
        text = literal(numbers) if np.isfinite(numbers) else f"0x{data.tobytes()[::-1].hex()}"
    return Value(f"arith.constant {text} : $", data.shape or None, dtype, lambda: load(data))


def _lift(*operands: Value | float) -> list[Value]:
    """Numbers take the type of the other operand, or else f32."""
    model = next((x for x in operands if isinstance(x, Value)), argument("", "f32"))

    def lift(number: float) -> Value:
        scalar = constant(number, model.dtype)
        return scalar if model.dims is None else splat(scalar, sizes_of(model))

    return [x if isinstance(x, Value) else lift(x) for x in operands]


def call(op: str, *operands: Value | float) -> Value:
    """An op of the arith or the math dialect, such as "maximumf"."""
    first, *others = values = _lift(*operands)
    twin = (ARITH | MATH).get(op) or getattr(np, op)
    dialect = "arith" if op in ARITH else "math"
    return first.then(f"{dialect}.{op} {names(values)} : $", twin, *others)


def compare(predicate: str, *operands: Value | float) -> Value:
    x, y = _lift(*operands)
    order, is_unordered = getattr(operator, predicate[-2:]), predicate[0] == "u"

    def of_floats(a: Array, b: Array) -> Array:
        return np.where(np.isnan(a) | np.isnan(b), is_unordered, order(a, b))

    twin = of_floats if x.is_float else _unsigned(order) if is_unordered else order
    text = f"arith.cmp{'f' if x.is_float else 'i'} {predicate}, {x}, {y} : {x.type}"
    return Value(text, x.dims, "i1", twin, x, y)


def where(condition: Value, *choices: Value | float) -> Value:
    x, y = _lift(*choices)
    text = f"arith.select {condition}, {x}, {y} : {condition.type}, $"
    return Value(text, x.dims, x.dtype, np.where, condition, x, y)


def read(table: Value, *indices: Value | int, attributes: str = "") -> Value:
    """The twin always clamps, since a read that is not chosen may lie outside."""
    at = [i.to("index") if isinstance(i, Value) else constant(i, "index") for i in indices]

    def twin(array: Array, *places: Array) -> Any:
        return array[tuple(i.clip(0, n - 1) for i, n in zip(places, array.shape, strict=True))]

    text = f"tensor.extract {table}[{names(at)}] {attributes} : {table.type}"
    return Value(text, None, table.dtype, twin, table, *at)


# Tensors


def static(extent: int) -> Value:
    size = Value("", None, "index", lambda: extent)
    size.name, size.extent = str(extent), extent
    return size


def sizes_of(x: Value) -> list[Value]:
    def dynamic(axis: int, extent: str) -> Value:
        at = constant(axis, "index")
        size = Value(f"tensor.dim {x}, {at} : {x.type}", None, "index", np.size, x, at)
        size.extent = extent
        return size

    return [dynamic(i, n) if isinstance(n, str) else static(n) for i, n in enumerate(x.shape)]


def _dynamic(sizes: Sequence[Value]) -> str:
    return names(size for size in sizes if isinstance(size.extent, str))


def _sized(text: str, sizes: Sequence[Value], source: Value, twin: Twin = np.broadcast_to) -> Value:
    dims = [size.extent for size in sizes]
    return Value(text, dims, source.dtype, lambda a, *shape: twin(a, shape), source, *sizes)


def empty(sizes: Sequence[Value], dtype: str) -> Value:
    return _sized(f"tensor.empty({_dynamic(sizes)}) : $", sizes, Value("", None, dtype))


def splat(scalar: Value, sizes: Sequence[Value]) -> Value:
    return _sized(f"tensor.splat {scalar}[{_dynamic(sizes)}] : $", sizes, scalar)


def fill(number: float, sizes: Sequence[Value], dtype: str = "f32") -> Value:
    x, init = constant(number, dtype), empty(sizes, dtype)
    return init.then(f"linalg.fill ins({x} : {dtype}) outs({init} : $) -> $", np.full_like, x)


def transpose(x: Value, order: Sequence[int]) -> Value:
    sizes = sizes_of(x)
    init = empty([sizes[i] for i in order], x.dtype)
    text = f"linalg.transpose ins({x} : {x.type}) outs({init} : $) permutation = {list(order)}"
    return init.then(text, lambda _, a: a.transpose(order), x)


def reshape(x: Value, groups: list[list[int]], sizes: Sequence[Value]) -> Value:
    text = f"tensor.collapse_shape {x} {groups}"
    if len(sizes) > len(x.shape):
        text = f"tensor.expand_shape {x} {groups} output_shape [{names(sizes)}]"
    return _sized(f"{text} : {x.type} into $", sizes, x, np.reshape)


def part(x: Value, axis: int, first: int, count: int) -> Value:
    sizes, offsets = sizes_of(x), [0] * len(x.shape)
    sizes[axis], offsets[axis] = static(count), first
    text = f"tensor.extract_slice {x}{offsets} [{names(sizes)}] {[1] * len(sizes)} : {x.type} to $"
    return _sized(text, sizes, x, lambda a, _: a.take(range(first, first + count), axis))


# Regions. A scalar in one is evaluated as an array, with a dimension for each loop.


def _block(start: Value, result: Value, terminator: str) -> str:
    """Takes what was made since `start` out of the function's body."""
    inner = [x for x in _lineage([result]) if x.number > start.number and x.text]
    lines = [x.text for x in inner]
    for x in inner:
        x.text = ""
    return "\n    ".join(["", *lines, f"{terminator} {result} : {result.dtype} }}"])


def _coordinate(x: Value, axis: int, loop: int | None = None) -> Value:
    text = "" if loop is None else f"linalg.index {loop} : index"
    return Value(text, None, "index", lambda a: np.indices(a.shape, sparse=True)[axis], x)


def generate(sizes: Sequence[Value], body: Body) -> Value:
    """`body` takes the coordinates."""
    grid = _sized("", sizes, Value("", None, "i1"))
    at = [_coordinate(grid, axis) for axis in range(len(sizes))]
    element = body(*at)
    text = f"tensor.generate {_dynamic(sizes)} {{ ^bb0({', '.join(f'{i}: index' for i in at)}):"
    return _sized(f"{text}{_block(at[0], element, 'tensor.yield')} : $", sizes, element)


def map_elements(x: Value, body: Body) -> Value:
    """A linalg.map. `body` takes an element and its coordinates."""
    own, unused = Value("", None, x.dtype, np.asarray, x), Value("", None, x.dtype)
    element = body(own, *(_coordinate(x, axis, axis) for axis in range(len(x.shape))))
    text = f"linalg.map ins({x} : $) outs({x} : $) ({own}: {x.dtype}, {unused}: {x.dtype}) {{"
    text += _block(own, element, "linalg.yield")
    return x.then(text, lambda a, new: np.broadcast_to(new, a.shape), element)


def _fold(op: str, start: Array, terms: Array) -> Any:
    terms = np.broadcast_to(terms, (*start.shape, terms.shape[-1]))
    return ARITH[op].reduce(np.concatenate([start[..., None], terms], -1), -1)


def generic(
    indexing: str, body: Body, *inputs: Value, into: Value, combine: str = "", loops: str = ""
) -> Value:
    """A linalg.generic, indexed as an einsum is: "ik,kj->ij". "0" indexes a dimension of size 1.

    `body` takes an element of each input, one of `into`, and the coordinates of that. The loop that
    the result lacks is reduced by the op `combine`. `loops` gives the order of all of them.
    """
    *_, result_axes = maps = re.split(",|->", indexing)
    order = result_axes + "".join(set("".join(maps)) - set(result_axes) - {"0"})
    loops = loops or order.replace("0", "")

    def element(x: Value, axes: str) -> Value:
        def twin(array: Array) -> Array:
            array = array[tuple(0 if axis == "0" else slice(None) for axis in axes)]
            places = [order.index(axis) for axis in axes if axis != "0"]
            absent = tuple(set(range(len(order))) - set(places))
            return np.expand_dims(array.transpose(np.argsort(places)), absent)

        return Value("", None, x.dtype, twin, x)

    *_, own = elements = list(map(element, [*inputs, into], maps))
    at = [_coordinate(own, i, loops.index(a)) for i, a in enumerate(result_axes) if a != "0"]
    term = body(*elements, *at)

    def twin(start: Array, new: Array, *_: Array) -> Any:
        return _fold(combine, start, new) if combine else np.broadcast_to(new, start.shape)

    affine = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(m)})>" for m in maps)
    kinds = ", ".join('"parallel"' if loop in result_axes else '"reduction"' for loop in loops)
    text = f"linalg.generic {{indexing_maps = [{affine}], iterator_types = [{kinds}]}}"
    text += f" ins({names(inputs)} : {types(inputs)}) outs({into} : $) {{"
    text += f" ^bb0({', '.join(f'{x}: {x.dtype}' for x in elements)}):"
    text += _block(own, call(combine, own, term) if combine else term, "linalg.yield")
    return into.then(f"{text} -> $", twin, term, *inputs)


def reduce_rows(op: str, x: Value, start: float = 0) -> Value:
    init = splat(constant(start, x.dtype), sizes_of(x)[:-1])
    text = f"linalg.reduce {{ arith.{op} }} ins({x} : {x.type}) outs({init} : $)"
    return init.then(f"{text} dimensions = [{len(init.shape)}]", lambda *a: _fold(op, *a), x)
