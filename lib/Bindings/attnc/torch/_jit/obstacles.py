"""Why something runs in PyTorch."""

import attnc
from attnc.torch._translator.function import Source


class Obstacle(Exception):
    def __init__(self, reason: str, source: Source | None = None) -> None:
        super().__init__(reason if source is None else f"{source}: {reason}")

    def as_error(self) -> attnc.CompileError:
        return attnc.CompileError(f"{self} (require_fusion is set)")


class HiddenState(Obstacle):
    """The function reads or changes something that a trace would miss."""


class NeedsData(Obstacle):
    """The function branches on the values in a tensor, or takes a size from them."""


class Failure(Obstacle):
    """The function raises an error on tensors without data, and may on real ones too."""
