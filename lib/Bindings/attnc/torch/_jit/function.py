"""`attnc.jit`: chooses, for each call, the program that serves it."""

import functools
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import attnc
from attnc._kernel import Stage
from attnc.torch._jit.backend import unwrap_floats
from attnc.torch._jit.call import Call, Modes, find_oddity, numbers_of
from attnc.torch._jit.capture import Guard, capture
from attnc.torch._jit.explanation import Explanation, Report
from attnc.torch._jit.obstacles import Failure, HiddenState, Obstacle
from attnc.torch._jit.program import Program
from attnc.torch._jit.surroundings import Surroundings
from attnc.torch._jit.trees import Form, Leaves, objects_in
from attnc.torch._translator.tracing import TRACING, Replay

#: The most forms of arguments, states of the surroundings for each, and programs for each of those.
_FORMS, _STATES, _PROGRAMS = 256, 8, 64


@dataclass
class _State:
    surroundings: Surroundings
    #: By the modes, and the types and ranks of the leaves.
    programs: dict[Any, list[tuple[Guard, Program | Obstacle]]] = field(default_factory=dict)


class Jit:
    """A function that runs as compiled kernels. `attnc.jit` makes one."""

    def __init__(self, function: Callable[..., Any], require_fusion: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._require_fusion = function, require_fusion
        self._states: dict[Form, list[_State]] = {}
        #: The places of the leaves in the surroundings that have been seen to change.
        self._varying: set[tuple[int, Any]] = set()
        #: If a trace will not do, why not, and what Dynamo makes of the function.
        self._pieces: tuple[Obstacle, Callable[..., Any]] | None = None
        self._latest: list[Program] = []

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jit, (self._function, self._require_fusion)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return _call_untraced(self, args, kwargs)
        return self._call(args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What fuses for these arguments and what does not, by the lines of the source.

        It compiles the function, but runs it only if it has to be traced in pieces.
        """
        try:
            with Report(run=False) as report:
                self._call(args, kwargs)
        except attnc.CompileError:
            if not self._require_fusion:
                raise
            with Report(run=False) as report:
                Jit(self._function)._call(args, kwargs)
        self._latest = report.programs
        return report.explanation()

    def ir(self, stage: Stage = "fused") -> str:
        """The kernels of the latest call, at one stage of the compiler."""
        kernels = [x for program in self._latest for x in program.kernels()]
        if not kernels:
            raise RuntimeError("there is no kernel yet: call the function, or its explain()")
        return "\n".join(kernel.ir(stage) for kernel in kernels)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_exporting() or torch.jit.is_tracing() or is_being_traced():
            return self._function(*args, **kwargs)
        if self._pieces:
            return self._call_in_pieces(*self._pieces, args, kwargs)
        try:
            with TRACING:
                call, state = self._find_call(args, kwargs)
                program = self._find_program(call, state)
        except Obstacle as obstacle:
            if not isinstance(self._function, Replay):
                return self._call_in_pieces(obstacle, None, args, kwargs)
            program = obstacle
        report = Report.current()
        if isinstance(program, Program) and (found := program.find_obstacle(call)):
            program = found
        if isinstance(program, Obstacle):
            if self._require_fusion:
                raise program.as_error()
            if report and not report.add_obstacle(program):
                return None
            return self._function(*args, **kwargs)
        self._latest = [program]
        if report and not report.add_program(program, call):
            return None
        return program(call)

    def _find_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, _State]:
        leaves = Leaves()
        form = leaves.add((args, kwargs))
        count, states = len(leaves), self._states.get(form) or self._add_form(form)
        for state in states:
            if (values := state.surroundings.read()) is not None:
                break
        else:
            self._varying.update(states[0].surroundings.changed_leaves() if states else ())
            state = _State(Surroundings([self._function, *objects_in(form)], self._varying))
            states[:] = [state, *states][:_STATES]
            values = state.surroundings.read()
        inputs = tuple([leaves.add(value) for value in values or ()])
        modes = Modes.now()
        return Call(self._function, form, count, state.surroundings, inputs, leaves, modes), state

    def _add_form(self, form: Form) -> list[_State]:
        if len(self._states) >= _FORMS:
            del self._states[next(iter(self._states))]
        # A record of an object's attributes must not outlive it.
        for x in objects_in(form):
            if type(x).__weakrefoffset__ and not isinstance(x, (type, FunctionType)):
                weakref.finalize(x, self._states.pop, form, None)
        return self._states.setdefault(form, [])

    def _find_program(self, call: Call, state: _State) -> Program | Obstacle:
        kinds: list[Any] = [call.modes, call.inputs, call.learned()]
        for leaf in call.leaves:
            if not isinstance(leaf, Tensor):
                kinds.append(type(leaf))
            elif oddity := find_oddity(leaf):
                return Obstacle(oddity)
            else:
                kinds.append((leaf.dtype, leaf.device, leaf.dim(), leaf.is_contiguous()))
        known, numbers = state.programs.setdefault(tuple(kinds), []), numbers_of(call.leaves)
        for guard, program in known:
            if guard(numbers):
                return program

        guard, program = self._compile(call, [x for _, x in known if isinstance(x, Program)])
        known[:] = [(guard, program), *known][:_PROGRAMS]
        return program

    def _compile(self, call: Call, earlier: list[Program]) -> tuple[Guard, Program | Obstacle]:
        programs = {program.run: program for program in earlier}
        try:
            run, guard = capture(call, list(programs))
        except Obstacle as obstacle:
            if type(obstacle) is not Obstacle or not call.learned():
                raise
            # It has an autograd.Function, say, whose higher derivatives Dynamo would get wrong.
            return lambda _: True, obstacle
        name = getattr(self, "__name__", type(self._function).__name__)
        try:
            return guard, programs.get(run) or Program(
                run, name, call.learned(), self._require_fusion
            )
        except attnc.CompileError as error:
            if self._require_fusion:
                raise
            warnings.warn(f"attnc.jit runs '{name}' in PyTorch: {error}", stacklevel=5)
            return guard, Obstacle(f"the compiler has refused it: {error}")

    def _call_in_pieces(
        self, obstacle: Obstacle, pieces: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Dynamo follows side effects and branches on data, and hands us the graphs between."""
        if self._require_fusion and not isinstance(obstacle, HiddenState):
            if isinstance(obstacle, Failure):
                self._function(*args, **kwargs)  # If the arguments are wrong, this says so.
            raise obstacle.as_error() from obstacle.__cause__
        if pieces is None:
            backend = functools.partial(_compile_piece, self._require_fusion)
            pieces = torch.compile(
                self._function, backend=backend, dynamic=True, fullgraph=self._require_fusion
            )
        with Report(run=True) as report:
            report.add_note(f"It is traced in pieces, with Python between them: {obstacle}")
            try:
                result = pieces(*args, **kwargs)
            except Exception as error:
                if not type(error).__module__.startswith("torch."):
                    raise
                # Most often the arguments are wrong, and PyTorch says best how.
                result = self._function(*args, **kwargs)
                if self._require_fusion:
                    raise obstacle.as_error() from error
                report.add_obstacle(obstacle)
                pieces = self._function
        self._pieces, self._latest = (obstacle, pieces), report.programs
        return result


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_untraced(function: Jit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Under torch.compile, the function stays ours."""
    return function._call(args, kwargs)


def is_being_traced() -> bool:
    return type(torch.empty(())) is not Tensor or get_proxy_mode() is not None


def _compile_piece(require_fusion: bool, piece: fx.GraphModule, _: Any) -> Callable[..., Any]:
    floats = unwrap_floats(piece.graph)
    compiled = Jit(Replay(piece), require_fusion)
    return lambda *xs: compiled(*[x.item() if i in floats else x for i, x in enumerate(xs)])


class _Method:
    """A Jit that is bound to an object."""

    def __init__(self, function: Jit, instance: Any) -> None:
        self.__wrapped__ = MethodType(function.__wrapped__, instance)  # type: ignore[attr-defined]
        self._function, self._instance = function, instance
        self.ir = function.ir

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return self._function.explain(self._instance, *args, **kwargs)


class JitModule(torch.nn.Module):  # type: ignore[misc]
    """Holds `module`, and runs it as compiled kernels."""

    def __init__(self, module: torch.nn.Module, require_fusion: bool = False) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self._compiled = Jit(module, require_fusion)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._compiled if name in ("explain", "ir") else self.module, name)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)
