"""Compiles attention graphs into fused kernels, and calls them on NumPy or PyTorch arrays.

`attnc.jit` compiles plain PyTorch code, and `attnc.torch` has drop-ins for PyTorch's attention.
Importing `attnc.transformers` adds
`attn_implementation="attnc"` to Hugging Face models.
"""

import functools
import gc
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from attnc._core import version as __version__
from attnc._decoder import Decoder
from attnc._kernel import CompileError, Gradient, Kernel, Parameter, compile

__all__ = [
    "CompileError",
    "Decoder",
    "Gradient",
    "Kernel",
    "Parameter",
    "__version__",
    "compile",
    "jit",
]


def jit(function: Callable[..., Any] | None = None, require_fusion: bool = False) -> Any:
    """Compiles a function, a method or a module that is written in plain PyTorch.

    The result gives the same values, and has `explain(*args)` and `ir(stage)`. Without a
    function, this returns a decorator.

    Args:
        require_fusion: Whether to raise CompileError rather than store a matrix of scores, or
            leave an op to PyTorch.
    """
    if function is None:
        return functools.partial(jit, require_fusion=require_fusion)
    if not callable(function):
        raise TypeError(f"attnc.jit takes a function or a module, not {type(function).__name__}")
    # PyTorch's tracer has a thousand modules, and the collector would visit them again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        from torch.nn import Module

        from attnc.torch._jit.function import Jit, JitModule
    finally:
        if was_collecting:
            gc.enable()
    return (JitModule if isinstance(function, Module) else Jit)(function, require_fusion)


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "transformers"):
        return importlib.import_module(f"attnc.{name}")
    raise AttributeError(f"module 'attnc' has no attribute {name!r}")
