"""The MLIR function being written: its tensors, its sizes, and the few ways of making a tensor."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from attnc.torch._translator.pointwise import Operation
from attnc.torch._translator.scalars import MAX_SIZE, Emitter, Scalar, Untranslatable, limits

#: A number, or an expression in the symbols of a trace.
Size = Any
Shape = tuple[Size, ...]

#: A kernel takes unsigned integers by their bits.
SIGNED = {torch.uint8: torch.int8, torch.uint16: torch.int16, torch.uint32: torch.int32}

_ELEMENTS = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float64: "f64",
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}

#: For each of SymPy's functions, the op on sizes and the step on an element's scalars.
_ARITHMETIC: dict[str, tuple[str, Callable[..., Scalar]]] = {
    "Add": ("addi", Operation.add),
    "Mul": ("muli", Operation.mul),
    "FloorDiv": ("floordivsi", functools.partial(Operation.div, rounding_mode="floor")),
    "Mod": ("remsi", Operation.fmod),
    "Max": ("maxsi", functools.partial(Operation.extreme, pick=max)),
    "Min": ("minsi", functools.partial(Operation.extreme, pick=min)),
}
_ARITHMETIC["CleanDiv"] = _ARITHMETIC["FloorDiv"]


class Source(NamedTuple):
    """A call in the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def element_of(dtype: torch.dtype) -> str:
    if SIGNED.get(dtype, dtype) not in _ELEMENTS:
        raise Untranslatable(f"kernels do not compute in {dtype}")
    return _ELEMENTS[SIGNED.get(dtype, dtype)]


def is_static(size: Size) -> bool:
    return isinstance(size, int) or bool(size.is_number)


def quote(text: str) -> str:
    """A string of MLIR's."""
    codes = text.encode(errors="surrogateescape")
    letters = [chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:02X}" for x in codes]
    return f'"{"".join(letters)}"'


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    dtype: torch.dtype
    #: What it is stored as. That may be f32 for a 16-bit float, which is then not yet rounded.
    element: str
    #: The least and the greatest value, if it holds integers.
    bounds: tuple[int, int] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> str:
        sizes = [f"{size}x" if is_static(size) else "?x" for size in self.shape]
        return f"tensor<{''.join(sizes)}{self.element}>"


#: A tensor, and the loop along each of its dimensions. None stays at 0.
Operand = tuple[Tensor, Sequence[int | None]]


def broadcast(tensor: Tensor, shape: Shape) -> Operand:
    loops = range(len(shape) - tensor.rank, len(shape))
    pairs = zip(loops, tensor.shape, strict=True)
    return tensor, [None if size == 1 and shape[loop] != 1 else loop for loop, size in pairs]


class Body(Emitter):
    """The scalar code of one op."""

    def __init__(self, function: "Function") -> None:
        super().__init__(function.rounds, function.is_active)
        self._function = function
        self.integers = Operation(self, torch.int64)

    def position(self, loop: int, size: Size) -> Scalar:
        index = self.line(f"linalg.index {loop} : index")
        return self._from_index(index, 0, (int(size) if is_static(size) else MAX_SIZE) - 1)

    def _from_index(self, name: str, *bounds: int) -> Scalar:
        return self.bounded(
            self.emit(f"arith.index_cast {name} : index to i64", torch.int64), bounds
        )

    def operand(self, x: Any) -> Any:
        """A symbolic number as a Scalar. Anything else stays as it is."""
        if not isinstance(x, sympy.Expr):
            return x
        if x.is_Integer:
            return int(x)
        return replace(self._evaluate(x), is_number=True)

    def _evaluate(self, x: Size) -> Scalar:
        f = self._function
        if x.is_Integer:
            return self.number(int(x))
        if f.is_dimension(x):
            return self._from_index(f.index(x), 0, MAX_SIZE)
        if not x.is_integer:
            return Scalar(f.scalar(x), torch.float64)
        if step := _split(x):
            apply = functools.partial(step[0][1], self.integers)
            return functools.reduce(apply, map(self._evaluate, step[1]))
        value, bounds = Scalar(f.scalar(x), torch.int64), f.sizes.bound_sympy(x)
        if not (bounds.lower >= -MAX_SIZE and bounds.upper <= MAX_SIZE):
            return value
        # The bounds always hold. Stating them lets the compiler compute in 32 bits.
        return self.integers.clamp(value, int(bounds.lower), int(bounds.upper))

    def load(self, name: str, tensor: Tensor) -> Scalar:
        x = self.widen(name, tensor.element, tensor.dtype)
        return self.bounded(x, tensor.bounds) if tensor.bounds else x

    def store(self, x: Scalar, element: str) -> str:
        if x.type == element:
            return x.name
        return self.line(f"arith.trunc{x.type[0]} {x.name} : {x.type} to {element}")

    def read(self, table: Tensor, point: Sequence[Scalar], rule: str = "attn.clamp") -> Scalar:
        """`rule` has the attributes that say what an index outside the table means."""
        places = [self.line(f"arith.index_cast {x.name} : i64 to index") for x in point]
        op = f"tensor.extract {table.name}[{', '.join(places)}] {{{rule}}} : {table.type}"
        return self.load(self.line(op), table)


def _split(size: Size) -> tuple[tuple[str, Callable[..., Scalar]], Sequence[Size]] | None:
    """The last operation of an expression, and its operands."""
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return _ARITHMETIC["Mul"], [size.base] * int(size.exp)
    operation = _ARITHMETIC.get(type(size).__name__)
    return (operation, size.args) if operation and all(x.is_integer for x in size.args) else None


class Function:
    def __init__(self, sizes: ShapeEnv, names: Mapping[Size, str]) -> None:
        """`names` are those of some of the numbers that it may take."""
        self.sizes, self._names = sizes, names
        #: Where the ops that are written next come from.
        self.source: Source | None = None
        #: Whether their arithmetic on 16-bit floats rounds at each step.
        self.rounds = False
        #: Whether a gradient passes through them.
        self.is_active = False
        #: The numbers that the function takes after its tensors, and their names.
        self.scalars: dict[Size, str] = {}
        self._parameters: list[str] = []
        self._dimensions: dict[Size, tuple[Tensor, int]] = {}
        self._indices: dict[Size, str] = {}
        self._lines: list[str] = []

    def parameter(self, shape: Shape, dtype: torch.dtype, name: str | None) -> Tensor:
        tensor = Tensor(f"%arg{len(self._parameters)}", shape, dtype, element_of(dtype))
        self._declare(tensor.name, tensor.type, name)
        for axis, size in enumerate(shape):
            if not is_static(size):
                self._dimensions.setdefault(size, (tensor, axis))
        return tensor

    def _declare(self, value: str, spelling: str, name: str | None) -> None:
        attributes = f" {{attn.name = {quote(name)}}}" if name else ""
        self._parameters.append(f"{value}: {spelling}{attributes}")

    def scalar(self, number: Size) -> str:
        """A number that the caller computes."""
        if number not in self.scalars:
            value = self.scalars[number] = f"%number{len(self.scalars)}"
            self._declare(value, "i64" if number.is_integer else "f64", self._names.get(number))
        return self.scalars[number]

    def state_equal_sizes(self, parameters: Sequence[Tensor]) -> None:
        """The compiler learns from these checks, and so sees which reshapes undo each other."""
        for tensor in parameters:
            for axis, size in enumerate(tensor.shape):
                if self._dimensions.get(size, (tensor, axis)) != (tensor, axis):
                    own = self.op(f"tensor.dim {tensor.name}, {self.index(axis)} : {tensor.type}")
                    test = self.op(f"arith.cmpi eq, {own}, {self.index(size)} : index")
                    self._lines.append(f'attn.require {test}, "sizes differ" {self._location()}')

    def assumes_equal(self, first: Size, second: Size) -> bool:
        """Whether two sizes are equal in the trace's example. If so, that becomes a guard."""
        difference = sympy.expand(first - second)
        example = self.sizes.create_symintnode(difference, hint=None)
        if isinstance(example, torch.SymInt):
            return example.node.hint == 0 and bool(example == 0)
        return bool(example == 0)

    def is_dimension(self, size: Size) -> bool:
        return size in self._dimensions

    def index(self, size: Size) -> str:
        if size not in self._indices:
            self._indices[size] = self._compute_index(sympy.sympify(size))
        return self._indices[size]

    def _compute_index(self, size: Size) -> str:
        if size.is_number:
            return self.op(f"arith.constant {size} : index")
        if size in self._dimensions:
            tensor, axis = self._dimensions[size]
            return self.op(f"tensor.dim {tensor.name}, {self.index(axis)} : {tensor.type}")
        if step := _split(size):
            op, names = step[0][0], [self.index(x) for x in step[1]]
            return functools.reduce(lambda x, y: self.op(f"arith.{op} {x}, {y} : index"), names)
        return self.op(f"arith.index_cast {self.scalar(size)} : i64 to index")

    def mixed(self, sizes: Sequence[Size]) -> str:
        """A list of numbers and values."""
        return f"[{', '.join(str(x) if is_static(x) else self.index(x) for x in sizes)}]"

    def _location(self) -> str:
        if not self.source:
            return "loc(unknown)"
        return f"loc({quote(self.source.file)}:{self.source.line}:1)"

    def op(self, text: str, results: int = 1) -> str:
        name = f"%{len(self._lines)}"
        self._lines.append(f"{name}:{results} = {text} {self._location()}")
        return name

    def define(self, model: Tensor, text: str) -> Tensor:
        """The result of an op whose text ends with its type, which is that of `model`."""
        return replace(model, name=self.op(f"{text} {model.type}"))

    def empty(self, model: Tensor) -> Tensor:
        sizes = [self.index(size) for size in model.shape if not is_static(size)]
        return self.define(model, f"tensor.empty({', '.join(sizes)}) :")

    def compute(
        self, model: Tensor, operands: Sequence[Operand], body: Callable[..., Any]
    ) -> Tensor:
        """A tensor like `model`. Each element is `body` of a Body and the operands' elements."""
        output = self.empty(model), range(model.rank)
        return self._generic(model.rank, operands, output, lambda e, *x: body(e, *x[:-1]))

    def reduce(
        self,
        model: Tensor,
        operands: Sequence[Operand],
        kept: Sequence[int],
        start: float,
        body: Callable[..., Scalar],
    ) -> Tensor:
        """Folds the loops that are not `kept`. The last element that `body` gets is the total."""
        model = replace(model, bounds=None)
        first = self.op(f"arith.constant {Emitter.literal(start, model.element)}")
        fill = f"linalg.fill ins({first} : {model.element})"
        filled = self.define(model, f"{fill} outs({self.empty(model).name} : {model.type}) ->")
        loops = 1 + max(loop for _, at in operands for loop in at if loop is not None)
        return self._generic(loops, operands, (filled, kept), body)

    def _generic(
        self, loops: int, inputs: Sequence[Operand], output: Operand, body: Callable[..., Any]
    ) -> Tensor:
        operands, result, e = [*inputs, output], output[0], Body(self)
        elements = [e.load(f"%x{i}", tensor) for i, (tensor, _) in enumerate(inputs)]
        total = f"%x{len(inputs)}"
        is_reduction = len(output[1]) < loops
        value = body(e, *elements, e.load(total, result) if is_reduction else None)
        value = e.convert(value, result.dtype)
        e.lines.append(f"linalg.yield {e.store(value, result.element)} : {result.element}")

        dimensions = ", ".join(f"d{loop}" for loop in range(loops))
        points = [", ".join("0" if x is None else f"d{x}" for x in at) for _, at in operands]
        maps = ", ".join(f"affine_map<({dimensions}) -> ({point})>" for point in points)
        kinds = ['"parallel"' if loop in output[1] else '"reduction"' for loop in range(loops)]
        head = f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{', '.join(kinds)}]}}"
        if inputs:
            head += f" ins({list_of([tensor for tensor, _ in inputs])})"
        here = self._location()
        arguments = [f"%x{i}: {tensor.element} {here}" for i, (tensor, _) in enumerate(operands)]
        lines = "".join(f"\n    {line} {here}" for line in e.lines)
        region = f"{{\n  ^bb0({', '.join(arguments)}):{lines}\n  }}"
        is_bounded = value.type == "i64" and not is_reduction
        result = replace(result, bounds=(value.low, value.high) if is_bounded else None)
        return self.define(result, f"{head} outs({list_of([output[0]])}) {region} ->")

    def stored_as(self, tensor: Tensor, element: str) -> Tensor:
        if tensor.element == element:
            return tensor
        model = replace(tensor, element=element)
        return self.compute(model, [broadcast(tensor, tensor.shape)], lambda _, x: x)

    def rounded(self, tensor: Tensor) -> Tensor:
        """Stored in its own dtype."""
        return self.stored_as(tensor, element_of(tensor.dtype))

    def text(self, name: str, results: Sequence[Tensor]) -> str:
        results = [self.rounded(result) for result in results]
        types = ", ".join(result.type for result in results)
        body = "\n  ".join([*self._lines, f"return {list_of(results)} {self._location()}"])
        head = f"func.func @{quote(name)}({', '.join(self._parameters)}) -> ({types})"
        return f"{head} {{\n  {body}\n}} {self._location()}\n"


def list_of(tensors: Sequence[Tensor]) -> str:
    return f"{', '.join(x.name for x in tensors)} : {', '.join(x.type for x in tensors)}"


def extreme_of(dtype: torch.dtype, sign: int) -> float:
    """The lowest value of a type, or for a positive sign the highest."""
    if dtype.is_floating_point:
        return sign * math.inf
    return sign > 0 if dtype == torch.bool else limits(dtype)[sign > 0]
