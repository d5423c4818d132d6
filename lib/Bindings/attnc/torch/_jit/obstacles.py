"""Why something runs in PyTorch."""

import attnc
from attnc.torch._translator.function import Source


class Obstacle(Exception):  # noqa: N818
    def __init__(self, reason: str, source: Source | None = None, has_state: bool = True) -> None:
        super().__init__(reason if source is None else f"{source}: {reason}")
        #: Whether it is only that the function reads or changes state that a trace would miss.
        self.has_state = has_state

    def as_error(self) -> attnc.CompileError:
        return attnc.CompileError(f"{self} (require_fusion is set)")
