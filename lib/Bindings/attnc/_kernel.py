"""Compiling a graph, and calling the result."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, overload

from attnc import _core
from attnc._arrays import LIBRARIES, to_array

Stage = Literal["graph", "fused", "tiled", "vector", "llvm", "asm", "ptx", "dot"]


class CompileError(Exception):
    """The compiler's message, with the place in the graph."""


@dataclass(frozen=True)
class Parameter:
    """An input or an output of a kernel."""

    name: str
    #: NumPy's and PyTorch's name, such as "bfloat16".
    dtype: str
    #: None stands for a size that each call chooses.
    shape: tuple[int | None, ...]
    #: Whether it is an input that takes a Python number, on every target.
    is_scalar: bool
    #: Whether it is an output of a forward pass that the backward pass takes.
    is_saved: bool = False


def _describe(name: str, dtype: str, sizes: tuple[int, ...], *flags: bool) -> Parameter:
    return Parameter(name, dtype, tuple(None if size < 0 else size for size in sizes), *flags)


class Kernel:
    """A compiled graph function, made by `attnc.compile`. Threads may share one."""

    def __init__(
        self, code: _core.Kernel, target: str, feeding: "Callable[[tuple[str, ...]], Kernel]"
    ) -> None:
        name, inputs, outputs = code.signature()
        self.name = name
        self.target = target
        self.inputs = tuple(_describe(*fields) for fields in inputs)
        self.outputs = tuple(_describe(*fields) for fields in outputs)
        #: The compiler's warnings, and its remarks if they were asked for.
        self.diagnostics = code.diagnostics()
        self._code = code
        self._feeding = functools.cache(feeding)
        self._numbers = [(i, p) for i, p in enumerate(self.inputs) if not p.shape]
        self._first_array = next((i for i, p in enumerate(self.inputs) if not p.is_scalar), None)

    def __repr__(self) -> str:
        names = ", ".join(parameter.name for parameter in self.inputs)
        return f"<attnc.Kernel {self.name}({names}) for {self.target}>"

    def ir(self, stage: Stage = "fused") -> str:
        """The kernel at one stage of the compiler. "dot" is its picture, for Graphviz."""
        return self._code.ir(stage)

    def explain(self, /, *arguments: Any, **named: Any) -> str:
        """What fused, what did not and why, and what a call with these arguments costs.

        A shape may stand for an array. The sizes of inputs that are left out are assumed.
        """
        parameters = {parameter.name: parameter for parameter in self.inputs}
        if len(arguments) > len(parameters) or named.keys() - parameters.keys():
            raise self._wrong_arguments(arguments, named)
        facts = []
        for name, value in (dict(zip(parameters, arguments, strict=False)) | named).items():
            if parameters[name].shape:
                facts.append(f"{name}={'x'.join(map(str, getattr(value, 'shape', value)))}")
            elif parameters[name].is_scalar and "float" not in parameters[name].dtype:
                facts.append(f"{name}={int(value.item() if hasattr(value, 'item') else value)}")
        return self._code.explain(",".join(facts))

    def output_shapes(self, /, *arguments: Any) -> list[tuple[int, ...]]:
        """The shapes that a call with these arguments would give. It reads no array."""
        pairs = zip(self._bind(arguments, {}), self.inputs, strict=True)
        arrays = [to_array(x, parameter.dtype, parameter.name) for x, parameter in pairs]
        exported = [LIBRARIES[type(array)].export(array, None) for array in arrays]
        return _core.Call(self._code, exported).output_shapes()

    def check(self, stream: int = 0) -> None:
        """Waits for a `CUstream`, and raises if a replay of a CUDA graph on it met bad data."""
        self._code.check(stream)

    def __call__(
        self,
        /,
        *arguments: Any,
        out: Any = None,
        threads: int = 0,
        stream: int | None = None,
        **named: Any,
    ) -> Any:
        """Runs the graph, and returns its one output or a tuple of them.

        Outputs are PyTorch tensors if the first array is one, and otherwise NumPy arrays.

        Args:
            out: An array to write to, one for each output, or a function that gives the latter
                for a list of the outputs' shapes.
            threads: The most threads to use. The default is PyTorch's count, or OpenMP's.
            stream: A `CUstream`. The default is PyTorch's current one, or the default stream.
        """
        if named and (fed := self._find_fed(named)):
            return fed(*arguments, **named, out=out, threads=threads, stream=stream)
        if named or len(arguments) != len(self.inputs):
            arguments = self._bind(arguments, named)
        like = None if self._first_array is None else arguments[self._first_array]
        if self.target == "cpu":
            return self._run(arguments, like, out, threads, None)
        with LIBRARIES[type(like)].on_device_of(like) as current:
            return self._run(arguments, like, out, threads, current if stream is None else stream)

    def _find_fed(self, named: dict[str, Any]) -> "Kernel | None":
        """An ONNX input that has a default value is a constant, until a call gives it."""
        others = named.keys() - {parameter.name for parameter in self.inputs}
        fed = self._feeding(tuple(sorted(others))) if others else self
        return fed if len(fed.inputs) > len(self.inputs) else None

    def _bind(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        rest = [parameter.name for parameter in self.inputs[len(arguments) :]]
        if len(arguments) > len(self.inputs) or set(rest) != set(named):
            raise self._wrong_arguments(arguments, named)
        return (*arguments, *(named[name] for name in rest))

    def _wrong_arguments(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> TypeError:
        names = ", ".join(parameter.name for parameter in self.inputs) or "no inputs"
        given = ", ".join([f"{len(arguments)} by position", *named])
        return TypeError(f"@{self.name} takes {names}; got {given}")

    # On the path of every call, so it has plain loops and few calls of its own.
    def _run(
        self, arguments: tuple[Any, ...], like: Any, out: Any, threads: int, stream: int | None
    ) -> Any:
        arrays = list(arguments)
        for index, parameter in self._numbers:
            arrays[index] = to_array(arrays[index], parameter.dtype, parameter.name)
        for index, array in enumerate(arrays):
            arrays[index] = LIBRARIES[type(array)].export(array, stream)
        call = _core.Call(self._code, arrays)

        library = LIBRARIES[type(like)]
        if callable(out):
            results = out(call.output_shapes())
        elif out is not None:
            results = list(out) if isinstance(out, (tuple, list)) else [out]
        elif stream is not None and not library.allocates_on_gpu:
            raise TypeError("on a GPU, only PyTorch's outputs are allocated for you; pass out=")
        else:
            results = call.output_shapes()
            for index, parameter in enumerate(self.outputs):
                results[index] = library.empty(results[index], parameter.dtype, like)
        exported = []
        for result in results:
            exported.append(LIBRARIES[type(result)].export(result, stream))
        call.run(exported, threads or library.threads(), stream or 0)
        return results[0] if len(results) == 1 else tuple(results)


class Gradient:
    """The two passes of a graph function, made by `attnc.compile(..., gradient=True)`.

    `forward(*arguments)` gives the function's results, and then the other tensors that are saved.
    `backward(*arguments, *saved, *cotangents)` gives the gradients.
    """

    def __init__(self, source: bytes | Path, options: list[str], target: str) -> None:
        self.forward = _build(source, [*options, "gradient=forward"], target, ())
        self._backward = (source, [*options, "gradient=backward"], target, ())
        # A file may change or go before the backward pass is needed.
        if isinstance(source, Path):
            _ = self.backward
        #: The positions of the outputs of `forward` that `backward` takes.
        self.saved = tuple(i for i, output in enumerate(self.forward.outputs) if output.is_saved)

    @functools.cached_property
    def backward(self) -> Kernel:
        """Compiled when it is first used, unless the graph is a file."""
        return _build(*self._backward)


def cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return os.environ.get("ATTNC_CACHE_DIR", f"{home}/attnc")


def _source(graph: str | bytes | os.PathLike[str]) -> bytes | Path:
    if isinstance(graph, bytes):
        return graph
    # Every function has a brace. Unlike Path.exists, this takes a name of any length.
    if isinstance(graph, str) and "{" in graph and not os.path.exists(graph):  # noqa: PTH110
        return graph.encode()
    return Path(graph)


def _build(source: bytes | Path, options: list[str], target: str, feeds: Sequence[str]) -> Kernel:
    options = [*options, *(f"feed={name}" for name in feeds)]
    code = _core.Kernel(source, options, target != "cpu")
    if error := code.error():
        raise CompileError(error)
    source = source.absolute() if isinstance(source, Path) else source
    return Kernel(code, target, functools.partial(_build, source, options, target))


@overload
def compile(
    graph: str | bytes | os.PathLike[str],
    entry: str | None = ...,
    target: str = ...,
    *,
    gradient: Literal[False] = ...,
    mcpu: str | None = ...,
    schedule: str | None = ...,
    weights: str | os.PathLike[str] | None = ...,
    require_fusion: bool = ...,
    remarks: bool = ...,
    cache: bool = ...,
) -> Kernel: ...
@overload
def compile(
    graph: str | bytes | os.PathLike[str],
    entry: str | None = ...,
    target: str = ...,
    *,
    gradient: Literal[True],
    wrt: Sequence[str | int] | None = ...,
    of: Sequence[str | int] | None = ...,
    mcpu: str | None = ...,
    schedule: str | None = ...,
    weights: str | os.PathLike[str] | None = ...,
    require_fusion: bool = ...,
    remarks: bool = ...,
    cache: bool = ...,
) -> Gradient: ...
def compile(
    graph: str | bytes | os.PathLike[str],
    entry: str | None = None,
    target: str = "cpu",
    *,
    gradient: bool = False,
    wrt: Sequence[str | int] | None = None,
    of: Sequence[str | int] | None = None,
    mcpu: str | None = None,
    schedule: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    require_fusion: bool = False,
    remarks: bool = False,
    cache: bool = True,
) -> Kernel | Gradient:
    """Compiles one function of a graph into this process.

    Args:
        graph: The path of a graph file, MLIR text, or the bytes of text or bytecode.
        entry: The function's name, if the graph has several.
        target: "cpu", or an NVIDIA chip such as "sm_80".
        gradient: Whether to give a `Gradient`, with a forward and a backward kernel.
        wrt: The names or positions of the arguments that get gradients, if not all floats.
        of: The names or positions of the results that have cotangents, if not all floats.
        mcpu: The CPU to compile for, if not this one.
        schedule: Overrides of the schedule, such as "query_tile=64", or the path of a file of
            them. For a GPU the default is $ATTNC_GPU_SCHEDULE.
        weights: A safetensors file to write the weights to and map, in place of holding them.
        require_fusion: Whether to fail rather than store a matrix of scores.
        remarks: Whether `Kernel.diagnostics` says what fused. The cache is then not used.
        cache: Whether to keep the kernel in $ATTNC_CACHE_DIR, by default ~/.cache/attnc.

    Raises:
        CompileError: The graph or an option is wrong.
    """
    folder = cache_folder() if cache else None
    if schedule is None and target != "cpu":
        schedule = os.environ.get("ATTNC_GPU_SCHEDULE")
    values = {"entry": entry, "target": target, "mcpu": mcpu, "schedule": schedule, "cache": folder}
    options = [f"{name}={value}" for name, value in values.items() if value is not None]
    options += [] if weights is None else [f"weights={Path(weights).absolute()}"]
    options += ["require-fusion"] * require_fusion + ["remarks"] * remarks
    for option, names in {"wrt": wrt, "of": of}.items():
        if names is not None and (isinstance(names, str) or not names):
            raise TypeError(f"{option} is a list of one or more names or positions, not {names!r}")
        options += [f"{option}={name}" for name in names or ()]
    source = _source(graph)
    compiled: Kernel | Gradient
    if gradient:
        compiled = Gradient(source, options, target)
        kernel = compiled.forward
    else:
        compiled = kernel = _build(source, options, target, ())
    if kernel.diagnostics and not remarks:
        warnings.warn(kernel.diagnostics.rstrip(), RuntimeWarning, stacklevel=2)
    return compiled
