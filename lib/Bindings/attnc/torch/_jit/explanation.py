"""What `explain` returns, and how a call gathers it."""

import html
import linecache
import re
import shutil
import subprocess
from contextvars import ContextVar
from typing import Any

import attnc
from attnc.torch._jit.call import Call, numbers_of
from attnc.torch._jit.launch import Launch
from attnc.torch._jit.obstacles import Obstacle
from attnc.torch._jit.plan import evaluator
from attnc.torch._jit.program import Program
from attnc.torch._translator.graph import shape_of

_CURRENT: ContextVar["Report | None"] = ContextVar("report", default=None)
_PLACE = re.compile(r"(?:^| )([^ :]+|<[^>]+>):(\d+)\b")


class Explanation(str):
    """Text, which in a notebook comes with a picture of each kernel."""

    kernels: list[attnc.Kernel]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        pictures = [_draw(kernel.ir("dot")) for kernel in self.kernels]
        return f"<pre>{html.escape(self)}</pre>{''.join(pictures)}"


def _draw(picture: str) -> str:
    if not (dot := shutil.which("dot")):
        return "<p>Install Graphviz to see the picture.</p>"
    svg = subprocess.run([dot, "-Tsvg"], input=picture, capture_output=True, text=True, check=True)
    return svg.stdout[svg.stdout.index("<svg") :]


def _with_source(text: str) -> str:
    """Quotes the user's code under each line that names a place in it."""
    lines = []
    for line in text.rstrip().splitlines():
        lines.append(line)
        place = _PLACE.search(line)
        if code := place and linecache.getline(place[1], int(place[2])).strip():
            lines.append(f"  | {code}")
    return "\n".join(lines)


def _explain(launch: Launch, program: Program, call: Call) -> str:
    symbols, numbers = program.run.symbols, numbers_of(call.leaves)

    def value(x: Any) -> Any:
        is_known = isinstance(x, int) or x.free_symbols <= set(symbols)
        return evaluator(symbols, [x])(*numbers)[0] if is_known else 0

    shapes = [tuple(map(value, shape_of(node))) for node in launch.part.inputs]
    return "\n".join(x.explain(*shapes, *map(value, launch.scalars)) for x in launch.kernels())


class Report:
    """Within it, each Jit says what it does. Without `run`, it does nothing else."""

    def __init__(self, run: bool) -> None:
        self._run, self._outer = run, _CURRENT.get()
        self._entries: list[str | tuple[Program, Call]] = []

    @staticmethod
    def current() -> "Report | None":
        return _CURRENT.get()

    def __enter__(self) -> "Report":
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)
        if self._outer:
            self._outer._entries += self._entries

    @property
    def programs(self) -> list[Program]:
        return [entry[0] for entry in self._entries if not isinstance(entry, str)]

    def add_note(self, text: str) -> None:
        self._entries.append(text)

    def add_obstacle(self, obstacle: Obstacle) -> bool:
        """Returns whether to go on and run the function."""
        self.add_note(f"All of it runs in PyTorch: {obstacle}")
        return self._run

    def add_program(self, program: Program, call: Call) -> bool:
        self._entries.append((program, call))
        return self._run

    def explanation(self) -> Explanation:
        sections: list[str] = []
        kernels: list[attnc.Kernel] = []
        for entry in self._entries:
            if isinstance(entry, str):
                sections.append(entry)
                continue
            program, call = entry
            sections += [_explain(launch, program, call) for launch in program.launches]
            sections += map(str, program.obstacles)
            kernels += program.kernels()
        result = Explanation("\n\n".join(map(_with_source, dict.fromkeys(sections))))
        result.kernels = list(dict.fromkeys(kernels))
        return result
