"""What each pointwise ATen op computes, as PyTorch's own kernels round it.

An op that is missing here reaches us through its core ATen decomposition.
"""

import builtins
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from attnc.torch._translator.scalars import Emitter, Scalar, Untranslatable, held_as


class Operation:
    """Emits one op. Its result is then rounded or wrapped to the op's dtype."""

    def __init__(self, emitter: Emitter, dtype: torch.dtype, is_exact: bool = False) -> None:
        self.e = emitter
        #: What the operands are converted to. It is the result's dtype, except in a comparison.
        self.dtype = dtype
        #: Whether the last bit of a function's value can change a comparison or an integer.
        self.is_exact = is_exact

    def operand(self, x: Any) -> Scalar:
        return self.e.convert(x, self.dtype)

    def factor(self, x: Any) -> Scalar:
        """A number that scales a 16-bit float keeps the precision of f32."""
        is_number = not isinstance(x, Scalar) or x.is_number
        is_wide = is_number and self.dtype.is_floating_point
        return self.e.convert(x, held_as(self.dtype) if is_wide else self.dtype)

    def binary(self, ops: str, x: Scalar, y: Any) -> Scalar:
        """`ops` names the op for booleans, integers and floats, or has "-" for none."""
        op = ops.split()[2 if x.is_float else x.dtype != torch.bool]
        if op == "-":
            raise Untranslatable(f"it is not defined for {x.dtype}")
        return self.e.apply(f"arith.{op}", x, y)

    def bitwise(self, x: Any, y: Any, op: str) -> Scalar:
        x, y = self.operand(x), self.operand(y)
        result = self.binary(f"{op} {op} -", x, y)
        if min(x.low, y.low) < 0:
            return result
        return self.e.bounded(result, [0, 2 ** max(x.high, y.high).bit_length() - 1])

    def logical(self, x: Any, y: Any = True, *, op: str) -> Scalar:
        return self.e.apply(op, self.e.convert(x, torch.bool), self.e.convert(y, torch.bool))

    def invert(self, x: Scalar) -> Scalar:
        return self.e.apply("arith.xori", x, True if x.dtype == torch.bool else -1)

    def compare(self, x: Any, y: Any, relation: str) -> Scalar:
        return self.e.compare(relation, self.operand(x), self.operand(y))

    def add(self, x: Any, y: Any, alpha: Any = 1) -> Scalar:
        x, y = self.operand(x), self.operand(y)
        if alpha != 1 and x.is_float:
            return self.e.apply("math.fma", y, self.operand(alpha), x)
        y = y if alpha == 1 else self.mul(y, alpha)
        total = self.binary("ori addi addf", x, y)
        return self.e.bounded(total, [x.low + y.low, x.high + y.high])

    def sub(self, x: Any, y: Any, alpha: Any = 1) -> Scalar:
        if alpha != 1:
            return self.add(x, y, self.neg(alpha))
        x, y = self.operand(x), self.operand(y)
        difference = self.binary("- subi subf", x, y)
        return self.e.bounded(difference, [x.low - y.high, x.high - y.low])

    def mul(self, x: Any, y: Any) -> Scalar:
        x, y = self.operand(x), self.factor(y)
        corners = [a * b for a in (x.low, x.high) for b in (y.low, y.high)]
        return self.e.bounded(self.binary("andi muli mulf", x, y), corners)

    def neg(self, x: Any) -> Scalar:
        x = self.operand(x)
        return self.e.apply("arith.negf", x) if x.is_float else self.sub(0, x)

    def abs(self, x: Scalar) -> Scalar:
        if x.is_float:
            return self.e.apply("math.absf", x)
        if x.low >= 0 or x.dtype == torch.bool:
            return x
        return self.e.bounded(self.e.apply("math.absi", x), [0, max(-x.low, x.high)])

    def sign(self, x: Scalar) -> Scalar:
        if x.dtype == torch.bool:
            return x
        return self.e.select(self.e.compare("lt", x, 0), -1, self.compare_as(x, "gt", 0))

    def compare_as(self, x: Scalar, relation: str, y: Any) -> Scalar:
        """1 where the relation holds, and otherwise 0."""
        return self.e.convert(self.e.compare(relation, x, y), held_as(self.dtype))

    def extreme(self, x: Any, y: Any, pick: Callable[[int, int], int]) -> Scalar:
        x, y = self.operand(x), self.operand(y)
        ops = "andi minsi minimumf" if pick is min else "ori maxsi maximumf"
        return self.e.bounded(self.binary(ops, x, y), [pick(x.low, y.low), pick(x.high, y.high)])

    def clamp(self, x: Any, min: Any = None, max: Any = None) -> Scalar:
        # Unlike other numbers, a bound does not wrap to a narrow integer's type.
        if held_as(self.dtype) == torch.int64:
            self.dtype = torch.int64
        floored = self.operand(x) if min is None else self.extreme(x, min, builtins.max)
        return floored if max is None else self.extreme(floored, max, builtins.min)

    def where(self, condition: Scalar, x: Any, y: Any) -> Scalar:
        test = self.e.convert(condition, torch.bool)
        return replace(self.e.select(test, self.operand(x), self.operand(y)), dtype=self.dtype)

    def div(self, x: Any, y: Any, rounding_mode: str | None = None) -> Scalar:
        is_input = isinstance(y, Scalar) and y.is_number
        x, y = self.operand(x), self.factor(y)
        if is_input and self.dtype == torch.float32 and not (rounding_mode or self.is_exact):
            return self.mul(x, self.div(1, y))  # The division then leaves the loop.
        if not x.is_float:
            is_natural = x.low >= 0 and y.low >= 0
            op = "divsi" if is_natural or rounding_mode == "trunc" else "floordivsi"
            size = max(-x.low, x.high)
            bounds = [0 if is_natural else -size, size]
            return self.e.bounded(self.binary(f"- {op} -", x, y), bounds)
        if rounding_mode == "floor":
            return self._floor_divide(x, y)
        quotient = self.e.apply("arith.divf", x, y)
        return self.e.apply("math.trunc", quotient) if rounding_mode else quotient

    def _floor_divide(self, x: Scalar, y: Scalar) -> Scalar:
        """As in Python. The quotient may have been rounded up to a whole number, as 1 / 0.2 is."""
        e = self.e
        rest, quotient = e.apply("arith.remf", x, y), e.apply("arith.divf", x, y)
        whole = e.apply("arith.divf", e.apply("arith.subf", x, rest), y)
        whole = e.select(self._is_opposed(rest, y), e.apply("arith.subf", whole, 1), whole)
        floor = e.apply("math.floor", whole)
        is_nearer_above = e.compare("gt", e.apply("arith.subf", whole, floor), 0.5)
        floor = e.select(is_nearer_above, e.apply("arith.addf", floor, 1), floor)
        floor = e.select(
            e.compare("eq", whole, 0), e.apply("math.copysign", whole, quotient), floor
        )
        return e.select(e.compare("eq", y, 0), quotient, floor)

    def _is_opposed(self, rest: Scalar, divisor: Scalar) -> Scalar:
        e = self.e
        signs_differ = e.apply("arith.xori", e.compare("lt", rest, 0), e.compare("lt", divisor, 0))
        return e.apply("arith.andi", signs_differ, e.compare("ne", rest, 0))

    def fmod(self, x: Any, y: Any) -> Scalar:
        x, y = self.operand(x), self.operand(y)
        size = max(-y.low, y.high)
        return self.e.bounded(self.binary("- remsi remf", x, y), [0 if x.low >= 0 else -size, size])

    def remainder(self, x: Any, y: Any) -> Scalar:
        """It has the sign of the divisor."""
        x, y = self.operand(x), self.operand(y)
        rest = self.fmod(x, y)
        if x.low < 0 or y.low < 0:
            moved = self.binary("- addi addf", rest, y)
            rest = self.e.select(self._is_opposed(rest, y), moved, rest)
        return self.e.bounded(rest, [min(y.low, 0), max(y.high, 0)])

    def shift(self, x: Any, amount: Any, op: str) -> Scalar:
        """A shift by a negative amount, or by too much, moves all bits out."""
        x, amount = self.operand(x), self.operand(amount)
        if amount.low >= 0 and amount.high < 64:
            moved = self.binary(f"- {op} -", x, amount)
        else:
            safe = self.e.apply("arith.minui", amount, 63)
            moved = self.binary(f"- {op} -", x, safe)
            if op == "shli":
                moved = self.e.select(self.e.compare("eq", safe, amount), moved, 0)
        return moved if op == "shli" else self.e.bounded(moved, [min(x.low, 0), max(x.high, 0)])

    def pow(self, base: Any, exponent: Any) -> Scalar:
        x = self.operand(base)
        if not isinstance(exponent, Scalar):
            if exponent in (0, 1, 2, 3) or not x.is_float:
                return self._multiply_out(x, int(exponent))
            if exponent in (-1, -2):
                return self.div(1, self._multiply_out(x, int(-exponent)))
            if exponent in (0.5, -0.5) and self.dtype != torch.float16:
                return self.function(x, "sqrt") if exponent > 0 else self.rsqrt(x)
        y = self.operand(exponent)
        if x.is_float:
            return self._evaluate("powf", x, y)
        if x.low == x.high == 2:
            return self.shift(1, y, "shli")
        return self._integer_power(x, y)

    def _integer_power(self, x: Scalar, exponent: Scalar) -> Scalar:
        e, power, square = self.e, self.operand(1), x
        for bit in range(max(exponent.high, 1).bit_length()):
            is_set = e.compare("ne", e.apply("arith.andi", exponent, 1 << bit), 0)
            power = e.select(is_set, e.apply("arith.muli", power, square), power)
            square = e.apply("arith.muli", square, square)
        if exponent.low >= 0:
            return power
        # Only 1 and -1 have a negative power that is not 0.
        is_unit = e.compare("eq", e.apply("math.absi", x), 1)
        return e.select(e.apply("arith.ori", is_unit, e.compare("ge", exponent, 0)), power, 0)

    def _multiply_out(self, x: Scalar, exponent: int) -> Scalar:
        if exponent < 0:
            raise Untranslatable(f"an integer has no power of {exponent}")
        if exponent < 2:
            return x if exponent else self.operand(1)
        half = self._multiply_out(x, exponent // 2)
        square = self.mul(half, half)
        if exponent % 2 and self.dtype == torch.float16:
            return self.e.apply("arith.mulf", square, x)
        return self.mul(square, x) if exponent % 2 else square

    def _evaluate(self, name: str, *operands: Scalar) -> Scalar:
        # Rounded from f64, a result that f32 can hold is exact: log₂ 8 is 3. Powers are so already.
        if self.is_exact and name in ("exp", "exp2", "log", "log2"):
            operands = tuple(self.e.convert(x, torch.float64) for x in operands)
        return self.e.apply(f"math.{name}", *operands)

    def function(self, x: Any, name: str) -> Scalar:
        return self._evaluate(name, self.operand(x))

    def atan2(self, y: Any, x: Any) -> Scalar:
        return self._evaluate("atan2", self.operand(y), self.operand(x))

    def rsqrt(self, x: Any) -> Scalar:
        one = self.e.convert(1, held_as(self.dtype))
        return self.e.apply("arith.divf", one, self.function(x, "sqrt"))

    def sigmoid(self, x: Any) -> Scalar:
        power = self.e.convert(self.function(self.neg(x), "exp"), held_as(self.dtype))
        one = self.e.convert(1, held_as(self.dtype))
        return self.e.apply("arith.divf", one, self.e.apply("arith.addf", power, one))

    def gelu(self, x: Scalar, approximate: str = "none") -> Scalar:
        times, plus = partial(self.e.apply, "arith.mulf"), partial(self.e.apply, "arith.addf")
        if approximate == "none":
            step = self.e.apply("math.erf", times(x, math.sqrt(0.5)))
        else:
            cubic = plus(x, times(times(times(x, x), x), 0.044715))
            step = self.e.apply("math.tanh", times(cubic, math.sqrt(2 / math.pi)))
        return times(times(x, 0.5), plus(step, 1))

    def bound(self, x: Scalar, min: Any = None, max: Any = None) -> Scalar:
        """A clamp that has no gradient on its limits, unless they are tensors."""
        if any(isinstance(limit, Scalar) and not limit.is_number for limit in (min, max)):
            return self.clamp(x, min, max)
        x = self.operand(x)
        for limit, relation in (min, "le"), (max, "ge"):
            if limit is not None:
                edge = self.operand(limit)
                x = self.e.select(self.e.compare(relation, x, edge), edge, x)
        return x

    def leaky_relu(self, x: Scalar, negative_slope: Any = 0.01) -> Scalar:
        return self.e.select(self.e.compare("gt", x, 0), x, self.mul(x, negative_slope))

    def whole(self, x: Scalar, *, name: str, decimals: int = 0) -> Scalar:
        if decimals:
            raise Untranslatable("it rounds to decimals")
        return self.e.apply(f"math.{name}", x) if x.is_float else x


_O = Operation
_FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh erf erfc"
_FUNCTIONS += " asin acos atan asinh acosh atanh"

#: By the name of the op, whatever its overload.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(_O, name) for name in ("add", "sub", "mul", "div", "fmod", "remainder")},
    **{name: getattr(_O, name) for name in ("neg", "abs", "sign", "pow", "rsqrt", "atan2")},
    **{name: getattr(_O, name) for name in ("sigmoid", "gelu", "leaky_relu")},
    **{name: getattr(_O, name) for name in ("clamp", "where")},
    **{name: partial(_O.function, name=name) for name in _FUNCTIONS.split()},
    **{name: partial(_O.whole, name=name) for name in ("floor", "ceil", "trunc")},
    **{name: partial(_O.compare, relation=name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{f"bitwise_{name}": partial(_O.bitwise, op=f"{name}i") for name in ("and", "or", "xor")},
    **{
        f"logical_{name}": partial(_O.logical, op=f"arith.{name}i") for name in ("and", "or", "xor")
    },
    **dict.fromkeys(["lshift", "bitwise_left_shift"], partial(_O.shift, op="shli")),
    **dict.fromkeys(["rshift", "bitwise_right_shift"], partial(_O.shift, op="shrsi")),
    **dict.fromkeys(["to_copy", "scalar_tensor"], lambda o, x: x),
    "round": partial(_O.whole, name="roundeven"),
    "bitwise_not": _O.invert,
    "logical_not": partial(_O.logical, op="arith.xori"),
    "floor_divide": partial(_O.div, rounding_mode="floor"),
    "reciprocal": lambda o, x: o.div(1, x),
    "minimum": partial(_O.extreme, pick=min),
    "maximum": partial(_O.extreme, pick=max),
    "relu": lambda o, x: o.clamp(x, 0),
    "hardtanh": lambda o, x, min_val=-1, max_val=1: o.clamp(x, min_val, max_val),
    "isnan": lambda o, x: o.e.compare("ne", x, x),
    "isinf": lambda o, x: x.is_float and o.e.compare("eq", o.abs(x), math.inf),
}

#: At a tie, the compiler gives each side of a maximum half of the gradient. These do not.
FOR_GRADIENTS: dict[str, Callable[..., Any]] = {
    **OPERATIONS,
    "clamp": _O.bound,
    "relu": lambda o, x: o.bound(x, 0),
    "hardtanh": lambda o, x, min_val=-1, max_val=1: o.bound(x, min_val, max_val),
}
