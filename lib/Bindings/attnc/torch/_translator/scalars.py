"""MLIR's scalar arithmetic, on values that have PyTorch's dtypes.

Every integer is held in 64 bits and wraps at its dtype's width. The compiler narrows those that it
can prove to fit in 32. A 16-bit float is held in f32, and can be rounded after each operation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

#: No dimension is larger.
MAX_SIZE = 1 << 29

_UNSIGNED = {torch.uint8: 8, torch.uint16: 16, torch.uint32: 32}
_BITS = _UNSIGNED | {torch.int8: 8, torch.int16: 16, torch.int32: 32, torch.int64: 64}
_HELD_IN = dict.fromkeys(_BITS, "i64") | {torch.bool: "i1", torch.float64: "f64"}
#: Kernels read these and move them. As in PyTorch, there is no arithmetic on them.
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_HELD_IN |= dict.fromkeys([*FLOAT8, torch.float16, torch.bfloat16, torch.float32], "f32")

_PREDICATES = {"lt": "slt olt", "le": "sle ole", "gt": "sgt ogt", "ge": "sge oge"}
_PREDICATES |= {"eq": "eq oeq", "ne": "ne une"}


class Untranslatable(NotImplementedError):
    """Why an op has no counterpart in a kernel."""


def limits(dtype: torch.dtype) -> tuple[int, int]:
    bits = _BITS[dtype]
    return (0, 2**bits - 1) if dtype in _UNSIGNED else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


@dataclass(frozen=True)
class Scalar:
    name: str
    dtype: torch.dtype
    #: Bounds of an integer. Within its dtype's it needs no wrapping, nor as an index if low >= 0.
    low: int = -(2**63)
    high: int = 2**63 - 1
    #: Whether it is one of Python's numbers, rather than a tensor.
    is_number: bool = False

    @property
    def type(self) -> str:
        return _HELD_IN[self.dtype]

    @property
    def is_float(self) -> bool:
        return self.type[0] == "f"


class Emitter:
    """Collects the lines of one block. Operands have one dtype, or are Python's numbers."""

    def __init__(self, rounds: bool = True, is_active: bool = False) -> None:
        self.lines: list[str] = []
        self._rounds, self._is_active = rounds, is_active

    @staticmethod
    def literal(x: float, element: str) -> str:
        """A number of a type that holds values, with that type."""
        if element[0] == "i":
            return str(bool(x)).lower() if element == "i1" else f"{x} : {element}"
        with np.errstate(over="ignore"):
            value = np.float32(x) if element == "f32" else np.float64(x)
        text = np.format_float_scientific(value, trim="0")
        return f"{text if np.isfinite(value) else '0x' + value.tobytes()[::-1].hex()} : {element}"

    def line(self, op: str) -> str:
        name = f"%s{len(self.lines)}"
        self.lines.append(f"{name} = {op}")
        return name

    def emit(self, op: str, dtype: torch.dtype) -> Scalar:
        """`op` gives a value that `dtype` can hold."""
        if dtype not in _HELD_IN:
            raise Untranslatable(f"kernels do not compute in {dtype}")
        return Scalar(self.line(op), dtype, *limits(dtype) if dtype in _BITS else ())

    def number(self, x: Any) -> Scalar:
        if isinstance(x, Scalar):
            return x
        if not isinstance(x, (int, float)):
            raise Untranslatable(f"kernels do not compute with {type(x).__name__}")
        dtype = {bool: torch.bool, int: torch.int64}.get(type(x), torch.float64)
        return replace(self._constant(x, dtype), is_number=True)

    def _constant(self, x: float, dtype: torch.dtype) -> Scalar:
        value = self.emit(f"arith.constant {self.literal(x, _HELD_IN[dtype])}", dtype)
        return replace(value, low=int(x), high=int(x)) if dtype == torch.int64 else value

    def apply(self, op: str, x: Scalar, *others: Any) -> Scalar:
        """One op in the type that holds x, neither wrapped nor rounded."""
        dtype = held_as(x.dtype)
        names = [x.name, *[self._like(x, other).name for other in others]]
        return self.emit(f"{op} {', '.join(names)} : {x.type}", dtype)

    def cast(self, op: str, x: Scalar, dtype: torch.dtype) -> Scalar:
        return self.emit(f"arith.{op} {x.name} : {x.type} to {_HELD_IN.get(dtype)}", dtype)

    def _like(self, x: Scalar, other: Any) -> Scalar:
        return other if isinstance(other, Scalar) else self.convert(other, held_as(x.dtype))

    def compare(self, relation: str, x: Scalar, other: Any) -> Scalar:
        if x.dtype == torch.bool:
            x, other = self.convert(x, torch.int64), self.convert(other, torch.int64)
        op = f"cmp{x.type[0]} {_PREDICATES[relation].split()[x.is_float]}"
        return self.emit(
            f"arith.{op}, {x.name}, {self._like(x, other).name} : {x.type}", torch.bool
        )

    def select(self, condition: Scalar, x: Any, y: Any) -> Scalar:
        like = x if isinstance(x, Scalar) else y
        x, y = self._like(like, x), self._like(like, y)
        name = self.line(f"arith.select {condition.name}, {x.name}, {y.name} : {x.type}")
        return Scalar(name, held_as(x.dtype), min(x.low, y.low), max(x.high, y.high))

    def bounded(self, x: Scalar, bounds: Sequence[int]) -> Scalar:
        """`bounds` enclose what x would be had it not overflowed."""
        least, most = limits(torch.int64)
        fits = x.type == "i64" and least <= min(bounds) and max(bounds) <= most
        return replace(x, low=min(bounds), high=max(bounds)) if fits else x

    def convert(self, value: Any, dtype: torch.dtype) -> Scalar:
        """As `Tensor.to`."""
        if dtype not in _HELD_IN:
            raise Untranslatable(f"kernels do not compute in {dtype}")
        if isinstance(value, (int, float)) and dtype.is_floating_point:
            value = self._constant(value, held_as(dtype))
        elif isinstance(value, (int, float)) and dtype == torch.bool:
            value = bool(value)
        x = replace(self.number(value), is_number=False)
        if x.dtype == dtype:
            return x
        if dtype == torch.bool:
            return self.compare("ne", x, 0)
        if dtype in _BITS:
            return self._wrap(self._to_integer(x, dtype), dtype)
        if dtype in FLOAT8:
            raise Untranslatable(f"kernels do not round to {dtype}")
        wide = held_as(dtype)
        if not x.is_float:
            x = self.cast("uitofp" if x.dtype == torch.bool else "sitofp", x, wide)
        elif x.type != _HELD_IN[wide]:
            x = self.cast("truncf" if x.type == "f64" else "extf", x, wide)
        if dtype != wide and self._rounds:
            x = self._round_with_slope(x, dtype) if self._is_active else self._round(x, dtype)
        return replace(x, dtype=dtype)

    def _to_integer(self, x: Scalar, dtype: torch.dtype) -> Scalar:
        if x.dtype == torch.bool:
            return self.bounded(self.cast("extui", x, torch.int64), [0, 1])
        if not x.is_float:
            return x
        # C++ leaves a float that does not fit undefined. This is what PyTorch gives on x86.
        least, _ = limits(torch.int64 if dtype in (torch.int64, *_UNSIGNED) else torch.int32)
        fits = self.compare("lt", self.apply("math.absf", x), -float(least))
        whole = self.cast("fptosi", self.select(fits, x, least), torch.int64)
        return self.bounded(whole, [least, -least - 1])

    def _wrap(self, x: Scalar, dtype: torch.dtype) -> Scalar:
        least, most = limits(dtype)
        if least <= x.low and x.high <= most:
            return replace(x, dtype=dtype)
        narrow = f"i{_BITS[dtype]}"
        return self.widen(self.line(f"arith.trunci {x.name} : i64 to {narrow}"), narrow, dtype)

    def widen(self, name: str, element: str, dtype: torch.dtype) -> Scalar:
        """A value of `dtype` from the type that stores it."""
        held = _HELD_IN[dtype]
        if element == held:
            return Scalar(name, dtype)
        op = "extf" if held == "f32" else "extui" if dtype in _UNSIGNED else "extsi"
        return self.emit(f"arith.{op} {name} : {element} to {held}", dtype)

    def _on_bits(self, op: str, bits: str, other: str | int) -> str:
        if isinstance(other, int):
            other = self.line(f"arith.constant {other} : i32")
        return self.line(f"arith.{op} {bits}, {other} : i32")

    def _round_with_slope(self, x: Scalar, dtype: torch.dtype) -> Scalar:
        """Bits have no derivative, so x loses its exact rounding error as a constant."""
        bits = self.line(f"arith.bitcast {x.name} : f32 to i32")
        # Two casts in a row would be folded away.
        parts = [self._on_bits("andi", bits, mask) for mask in (-(2**31), 2**31 - 1)]
        held = self.emit(f"arith.bitcast {self._on_bits('ori', *parts)} : i32 to f32", x.dtype)
        rounded = self._round(held, dtype)
        is_finite = self.compare("lt", self.apply("math.absf", rounded), math.inf)
        error = self.apply("arith.subf", held, rounded)
        return self.select(is_finite, self.apply("arith.subf", x, error), rounded)

    def _round(self, x: Scalar, dtype: torch.dtype) -> Scalar:
        """To the nearest 16-bit float. Fusion may drop a change of type, but keeps arithmetic."""
        format = torch.finfo(dtype)
        dropped, on_bits = 23 + int(math.log2(format.eps)), self._on_bits
        size = self.apply("math.absf", x)
        bits = self.line(f"arith.bitcast {size.name} : f32 to i32")
        is_odd = on_bits("andi", on_bits("shrui", bits, dropped), 1)
        bits = on_bits("addi", on_bits("addi", bits, 2 ** (dropped - 1) - 1), is_odd)
        bits = on_bits("andi", bits, -(2**dropped))
        normal = self.emit(f"arith.bitcast {bits} : i32 to f32", torch.float32)
        normal = self.select(self.compare("gt", normal, format.max), math.inf, normal)
        # The last bit of this sum is worth one step between subnormal numbers.
        shift = format.smallest_normal * 2**dropped
        tiny = self.apply("arith.subf", self.apply("arith.addf", size, shift), shift)
        rounded = self.select(self.compare("ge", size, format.smallest_normal), normal, tiny)
        return self.apply("math.copysign", rounded, x)


def held_as(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` is done."""
    if dtype in (*FLOAT8, torch.float16, torch.bfloat16):
        return torch.float32
    return torch.int64 if dtype in _BITS else dtype
