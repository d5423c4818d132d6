"""Compiles attention graphs into fused kernels, and calls them on NumPy or PyTorch arrays.

`attnc.torch` has drop-ins for PyTorch's attention. Importing `attnc.transformers` adds
`attn_implementation="attnc"` to Hugging Face models.
"""

import importlib
from types import ModuleType

_DEBIAN_PACKAGES = {
    "libMLIR.so": "libmlir-22",
    "libLLVM.so": "libllvm22",
    "libfmt.so": "libfmt9",
    "libonnx": "libonnx1",
    "libprotobuf.so": "libprotobuf32",
}

try:
    from attnc._core import version as __version__
    from attnc._kernel import CompileError, Kernel, Parameter, compile
except ImportError as error:
    for library, package in _DEBIAN_PACKAGES.items():
        if str(error).startswith(library):
            raise ImportError(f"{error}. On Debian: apt-get install {package}") from None
    raise

__all__ = ["CompileError", "Kernel", "Parameter", "__version__", "compile"]


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "transformers"):
        return importlib.import_module(f"attnc.{name}")
    raise AttributeError(f"module 'attnc' has no attribute {name!r}")
