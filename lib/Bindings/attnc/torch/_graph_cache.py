"""Keeps translated formulas beside the kernels. A process's first trace takes half a second."""

import functools
import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from attnc._kernel import cache_folder


@functools.cache
def _translator() -> bytes:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return b"".join([torch.__version__.encode(), *(path.read_bytes() for path in sources)])


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).hexdigest().encode()


def cached_graph(key: object, translate: Callable[[], str]) -> str:
    """`repr(key)` must tell apart all that `translate` may give."""
    name = _digest(_translator(), repr((key, torch.get_default_dtype())).encode())
    if not (folder := cache_folder()):
        return translate()
    # Named as a kernel is, it counts toward the same limit and is evicted in its turn.
    path = Path(folder, f"{name.decode()}.kernel")
    with suppress(OSError):
        checksum, _, graph = path.read_bytes().partition(b"\n")
        if checksum == _digest(name, graph):
            with suppress(OSError):
                path.touch()
            return graph.decode()
    graph = translate().encode()
    # If the folder cannot be written, the compiler says so.
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=path.name, delete=False) as file:
            file.write(b"\n".join([_digest(name, graph), graph]))
        Path(file.name).replace(path)
    return graph.decode()
