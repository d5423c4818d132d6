"""Spells a trace as MLIR's scalar arithmetic, with PyTorch's rules of promotion and rounding.

A value is a boolean, a 64-bit integer or a float of the scores' type. The compiler narrows the
integers where it can prove that 32 bits are enough.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

#: No dimension is larger, so sums of a few such integers and coordinates fit in 32 bits.
MAX_INTEGER = 1 << 29

_BOOL, _INTEGER = "i1", "i64"
_DTYPES = {"torch.bool": _BOOL, "torch.int32": _INTEGER, "torch.int64": _INTEGER}
_DTYPES |= {"torch.float16": "f16", "torch.bfloat16": "bf16"}
_DTYPES |= {"torch.float32": "f32", "torch.float64": "f64"}


@dataclass(frozen=True)
class Scalar:
    name: str
    type: str
    #: Whether it is known not to be negative. Such an index needs no wrapping.
    natural: bool = False


@dataclass(frozen=True)
class Table:
    """A captured tensor, and the indices that it has been given so far."""

    name: str
    type: str
    rank: int
    element: str
    unsigned: bool
    indices: tuple[str, ...] = ()


class _Emitter:
    """Each method takes Scalars, Tables that have all their indices, or Python's numbers."""

    def __init__(self, real: str) -> None:
        self.real = real
        self.lines: list[str] = []

    def emit(self, op: str, type: str, natural: bool = False) -> Scalar:
        name = f"%s{len(self.lines)}"
        self.lines.append(f"{name} = {op}")
        return Scalar(name, type, natural or type == _BOOL)

    def apply(self, op: str, *operands: Scalar, natural: bool = False) -> Scalar:
        type = operands[0].type
        return self.emit(f"{op} {', '.join(x.name for x in operands)} : {type}", type, natural)

    def cast(self, op: str, x: Scalar, type: str, natural: bool = False) -> Scalar:
        return self.emit(f"arith.{op} {x.name} : {x.type} to {type}", type, natural)

    def scalar(self, x: Any) -> Scalar:
        if isinstance(x, Scalar):
            return x
        if isinstance(x, Table):
            return self._read(x)
        if isinstance(x, bool):
            return self.emit(f"arith.constant {str(x).lower()}", _BOOL)
        if isinstance(x, int):
            return self.emit(f"arith.constant {x} : {_INTEGER}", _INTEGER, x >= 0)
        if isinstance(x, float):
            bits = self.emit(f"arith.constant 0x{struct.pack('>d', x).hex()} : f64", "f64")
            return self._resize(bits)
        raise TypeError(f"expected a number, not {x}")

    def _read(self, table: Table) -> Scalar:
        if len(table.indices) != table.rank:
            raise TypeError(f"a tensor of rank {table.rank} has {len(table.indices)} indices")
        read = f"tensor.extract {table.name}[{', '.join(table.indices)}] : {table.type}"
        x = self.emit(read, table.element)
        if x.type in (_BOOL, _INTEGER):
            return x
        if x.type.startswith("i"):
            return self.cast("extui" if table.unsigned else "extsi", x, _INTEGER, table.unsigned)
        return self._resize(x)

    def _resize(self, x: Scalar) -> Scalar:
        if x.type == self.real:
            return x
        return self.cast("truncf" if x.type == "f64" else "extf", x, self.real)

    def convert(self, value: Any, type: str) -> Scalar:
        """Every float type stands for that of the scores."""
        x = self.scalar(value)
        if type == _BOOL:
            return x if x.type == _BOOL else self.compare("ne", "une", x, 0)
        if type == _INTEGER and x.type != _INTEGER:
            return self.cast("extui" if x.type == _BOOL else "fptosi", x, type, x.natural)
        if type == _INTEGER:
            return x
        if x.type == self.real:
            return x
        return self.cast("uitofp" if x.type == _BOOL else "sitofp", x, self.real)

    def promote(self, *values: Any, at_least: str = _BOOL) -> list[Scalar]:
        scalars = [self.scalar(value) for value in values]
        order = [_BOOL, _INTEGER, self.real]
        type = max([at_least, *(x.type for x in scalars)], key=order.index)
        return [self.convert(x, type) for x in scalars]

    def arithmetic(self, ops: str, input: Any, other: Any) -> Scalar:
        """`ops` names the op for booleans, integers and floats, or has "-" for none."""
        x, y = self.promote(input, other)
        op = ops.split()[[_BOOL, _INTEGER, self.real].index(x.type)]
        if op == "-":
            raise TypeError(f"it is not defined for {x.type}")
        natural = x.natural and y.natural and op != "subi"
        return self.apply(f"arith.{op}", x, y, natural=natural)

    def compare(self, integer: str, real: str, input: Any, other: Any) -> Scalar:
        x, y = self.promote(input, other, at_least=_INTEGER)
        op = f"cmpi {integer}" if x.type == _INTEGER else f"cmpf {real}"
        return self.emit(f"arith.{op}, {x.name}, {y.name} : {x.type}", _BOOL)

    def logical(self, op: str, input: Any, other: Any) -> Scalar:
        return self.apply(f"arith.{op}", self.convert(input, _BOOL), self.convert(other, _BOOL))

    def function(self, name: str, input: Any) -> Scalar:
        return self.apply(f"math.{name}", self.convert(input, self.real))

    def round(self, name: str, input: Any) -> Scalar:
        x = self.scalar(input)
        return self.function(name, x) if x.type == self.real else x

    def call(self, name: str, *operands: Any) -> Scalar:
        result: Scalar = OPERATIONS[name](self, *operands)
        return result

    def where(self, condition: Any, input: Any, other: Any) -> Scalar:
        test, (x, y) = self.convert(condition, _BOOL), self.promote(input, other)
        op = f"arith.select {test.name}, {x.name}, {y.name} : {x.type}"
        return self.emit(op, x.type, x.natural and y.natural)

    def neg(self, input: Any) -> Scalar:
        x = self.scalar(input)
        return self.apply("arith.negf", x) if x.type == self.real else self.call("sub", 0, x)

    def abs(self, input: Any) -> Scalar:
        x = self.scalar(input)
        if x.type == self.real:
            return self.function("absf", x)
        return x if x.natural else self.apply("math.absi", x, natural=True)

    def invert(self, input: Any) -> Scalar:
        x = self.scalar(input)
        return self.call("xor", x, True if x.type == _BOOL else -1)

    def divide(self, input: Any, other: Any, rounding_mode: str | None = None) -> Scalar:
        x, y = self.promote(input, other, at_least=_INTEGER if rounding_mode else self.real)
        if x.type == self.real:
            quotient = self.apply("arith.divf", x, y)
            return self.function(rounding_mode, quotient) if rounding_mode else quotient
        natural = x.natural and y.natural
        op = "divsi" if natural or rounding_mode == "trunc" else "floordivsi"
        return self.apply(f"arith.{op}", x, y, natural=natural)

    def remainder(self, input: Any, other: Any) -> Scalar:
        """It has the sign of the divisor."""
        x, y = self.promote(input, other, at_least=_INTEGER)
        rest = self.call("fmod", x, y)
        if rest.natural:
            return rest
        signs_differ = self.call("xor", self.call("lt", rest, 0), self.call("lt", y, 0))
        wrong = self.call("and", signs_differ, self.call("ne", rest, 0))
        return replace(self.where(wrong, self.call("add", rest, y), rest), natural=y.natural)

    def power(self, input: Any, exponent: Any) -> Scalar:
        x, y = self.promote(input, exponent, at_least=_INTEGER)
        if exponent in (1, 2, 3, 4):
            return x if exponent == 1 else self.call("mul", self.power(x, exponent - 1), x)
        if exponent == 0.5:
            return self.function("sqrt", x)
        if x.type == _INTEGER:
            return self.apply("math.ipowi", x, y)
        if isinstance(input, (int, float)) and input > 0:
            return self.function("exp2", self.call("mul", y, math.log2(input)))
        return self.apply("math.powf", x, y)

    def clamp(self, input: Any, min: Any = None, max: Any = None) -> Scalar:
        x = self.scalar(input) if min is None else self.call("maximum", input, min)
        return x if max is None else self.call("minimum", x, max)

    def index(self, table: object, indices: Any) -> Table:
        if not isinstance(table, Table):
            raise TypeError("only a captured tensor can be indexed")
        for index in indices if isinstance(indices, tuple) else (indices,):
            x = self.scalar(index)
            if x.type != _INTEGER or len(table.indices) == table.rank:
                raise TypeError(f"a tensor of rank {table.rank} takes that many integers")
            if not x.natural:
                axis = self.emit(f"arith.constant {len(table.indices)} : index", "index")
                size = self.emit(f"tensor.dim {table.name}, {axis.name} : {table.type}", "index")
                wrapped = self.call("add", x, self.cast("index_cast", size, _INTEGER))
                x = self.where(self.call("lt", x, 0), wrapped, x)
            name = self.cast("index_cast", x, "index").name
            table = replace(table, indices=(*table.indices, name))
        return table

    def to(self, input: Any, *places: Any, dtype: Any = None, device: Any = None) -> Scalar:
        """Takes a dtype, or a value that has one, and ignores a device."""
        for place in (dtype, *places):
            if isinstance(place, (Scalar, Table)):
                return self.convert(input, self.scalar(place).type)
            if place in _DTYPES:
                return self.convert(input, _DTYPES[place])
            if str(place).startswith("torch."):
                raise TypeError(f"there is no conversion to {place}")
        return self.scalar(input)

    def fill(
        self, value: Any, like: Any, size: Any = (), dtype: Any = None, device: Any = None
    ) -> Scalar:
        if size != ():
            raise TypeError("only scalars can be made")
        return self.to(value, dtype or like)

    def run_time_integer(self, name: str, natural: bool) -> Scalar:
        """The bounds always hold. Stating them lets the compiler compute in 32 bits."""
        low, high = (0, MAX_INTEGER) if natural else (-MAX_INTEGER, 0)
        return replace(self.clamp(Scalar(name, _INTEGER), low, high), natural=natural)


_Operation = Callable[..., Any]


def _method(method: _Operation, *first: Any, **named: Any) -> _Operation:
    return lambda emitter, *rest, **more: method(emitter, *first, *rest, **named, **more)


_E = _Emitter
_FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan tanh sinh cosh atan erf"
_CONVERSIONS = {"bool": _BOOL, "int": _INTEGER, "long": _INTEGER, "half": "f16"}
_CONVERSIONS |= {"bfloat16": "bf16", "float": "f32", "double": "f64"}

# Each key lists the names of one operation, as a function, a method or an operator.
_SYNONYMS: dict[str, _Operation] = {
    "add": _method(_E.arithmetic, "ori addi addf"),
    "sub subtract": _method(_E.arithmetic, "- subi subf"),
    "mul multiply": _method(_E.arithmetic, "andi muli mulf"),
    "fmod": _method(_E.arithmetic, "- remsi remf"),
    "minimum min": _method(_E.arithmetic, "andi minsi minimumf"),
    "maximum max": _method(_E.arithmetic, "ori maxsi maximumf"),
    "and bitwise_and": _method(_E.arithmetic, "andi andi -"),
    "or bitwise_or": _method(_E.arithmetic, "ori ori -"),
    "xor bitwise_xor": _method(_E.arithmetic, "xori xori -"),
    "lshift bitwise_left_shift": _method(_E.arithmetic, "- shli -"),
    "rshift bitwise_right_shift": _method(_E.arithmetic, "- shrsi -"),
    "lt less": _method(_E.compare, "slt", "olt"),
    "le less_equal": _method(_E.compare, "sle", "ole"),
    "gt greater": _method(_E.compare, "sgt", "ogt"),
    "ge greater_equal": _method(_E.compare, "sge", "oge"),
    "eq": _method(_E.compare, "eq", "oeq"),
    "ne not_equal": _method(_E.compare, "ne", "une"),
    "logical_and": _method(_E.logical, "andi"),
    "logical_or": _method(_E.logical, "ori"),
    "logical_xor": _method(_E.logical, "xori"),
    "logical_not": _method(_E.logical, "xori", True),
    "invert bitwise_not": _E.invert,
    "div divide truediv true_divide": _E.divide,
    "floordiv floor_divide": _method(_E.divide, rounding_mode="floor"),
    "mod remainder": _E.remainder,
    "pow": _E.power,
    "neg negative": _E.neg,
    "abs absolute": _E.abs,
    "clamp clip clamp_min": _E.clamp,
    "clamp_max": lambda e, input, max: e.clamp(input, max=max),
    "where": _E.where,
    "masked_fill": lambda e, input, mask, value: e.where(mask, e.to(value, input), input),
    "relu": lambda e, input, inplace=False: e.clamp(input, 0),
    "square": _method(_E.power, exponent=2),
    "reciprocal": _method(_E.divide, 1),
    "sigmoid": lambda e, input: e.divide(1, e.call("add", e.function("exp", e.neg(input)), 1)),
    "sign": lambda e, x: e.to(e.where(e.call("lt", x, 0), -1, e.call("gt", x, 0)), x),
    "round": _method(_E.round, "roundeven"),
    "getitem": _E.index,
    "to type type_as": _E.to,
    # A value stands for its own dtype.
    "pos clone detach dtype": _E.scalar,
    "new_zeros zeros_like": _method(_E.fill, 0),
    "new_ones ones_like": _method(_E.fill, 1),
    "new_full": lambda e, like, size, fill_value, **rest: e.fill(fill_value, like, size, **rest),
    "full_like": lambda e, like, fill_value, **rest: e.fill(fill_value, like, **rest),
    **{name: _method(_E.round, name) for name in ("floor", "ceil", "trunc")},
    **{name: _method(_E.function, name) for name in _FUNCTIONS.split()},
    **{name: partial(_E.convert, type=type) for name, type in _CONVERSIONS.items()},
}
OPERATIONS = {name: operation for names, operation in _SYNONYMS.items() for name in names.split()}


def translate(
    trace: str,
    score: str | None,
    coordinates: list[str],
    tables: list[Table],
    integers: list[str],
    real: str,
) -> list[str]:
    """The body of a linalg.map over `score`, or without that of a tensor.generate of booleans."""
    e = _Emitter(real)
    arguments = [Scalar(score, real)] if score else []
    arguments += [e.cast("index_cast", Scalar(c, "index"), _INTEGER, True) for c in coordinates]
    values: list[Any] = []
    leaves: dict[str, Callable[[str], Any]] = {
        "$argument": lambda text: arguments[int(text)],
        "$tensor": lambda text: tables[int(text)],
        "$natural": lambda text: e.run_time_integer(integers[int(text)], natural=True),
        "$negative": lambda text: e.run_time_integer(integers[int(text)], natural=False),
        "$tuple": lambda text: tuple(values[int(word)] for word in text.split()),
        "$word": lambda text: None if text == "None" else text,
        "$bool": lambda text: text == "1",
        "$int": int,
        "$float": float,
    }
    for step in trace.split(";"):
        name, _, text = step.partition(" ")
        if name in leaves:
            values.append(leaves[name](text))
            continue
        words = [word.rpartition("=") for word in text.split()]
        operands = [values[int(number)] for key, _, number in words if not key]
        named = {key: values[int(number)] for key, _, number in words if key}
        try:
            values.append(OPERATIONS[name](e, *operands, **named))
        except TypeError as error:
            raise TypeError(f"'{name}' in a {'score' if score else 'mask'}_mod: {error}") from None

    if not score and values[-1].type != _BOOL:
        raise TypeError("a mask_mod must return a boolean")
    result = e.convert(values[-1], real if score else _BOOL)
    return [*e.lines, f"{'linalg' if score else 'tensor'}.yield {result.name} : {result.type}"]
