"""The CPU flash attention of llama.cpp, called through ggml's C API."""

import ctypes
import os
import weakref
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

from bench.workload import Contender, Workload
from harness.catalog import SOFTCAP

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
QUANTIZED_TYPES = {"q4_0": 2, "q8_0": 8}
SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "ggml_free": (None, [c_void_p]),
    "ggml_new_tensor_4d": (c_void_p, [c_void_p, c_int, *[c_int64] * 4]),
    "ggml_get_data": (c_void_p, [c_void_p]),
    "ggml_flash_attn_ext": (c_void_p, [*[c_void_p] * 5, *[c_float] * 3]),
    "ggml_new_graph": (c_void_p, [c_void_p]),
    "ggml_build_forward_expand": (None, [c_void_p] * 2),
    "ggml_backend_cpu_init": (c_void_p, []),
    "ggml_backend_cpu_set_n_threads": (None, [c_void_p, c_int]),
    "ggml_backend_graph_compute": (c_int, [c_void_p] * 2),
    "ggml_backend_free": (None, [c_void_p]),
}


class _InitParams(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


@cache
def _library() -> ctypes.CDLL:
    """`tools/dev bench` builds it for this CPU."""
    library = ctypes.CDLL(str(Path(os.environ["GGML_LIBRARIES"], "libggml-cpu.so")))
    for name, (result, arguments) in (
        SIGNATURES | {"ggml_init": (c_void_p, [_InitParams])}
    ).items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def flash_attention(
    tensors: Sequence[Any], scale: float, threads: int, softcap: float = 0, quantized: str = ""
) -> Contender:
    """Of Q in f32, K, V and perhaps a dense mask in f16. K and V may be `quantized` bytes."""
    ggml, q = _library(), tensors[0]
    size = sum(tensor.nbytes for tensor in tensors) + tensors[0].nbytes + (1 << 20)
    context = ggml.ggml_init(_InitParams(size, None, False))

    handles = [None] * 4
    for index, tensor in enumerate(tensors):
        if tensor.is_floating_point():
            kind, shape = TYPES[tensor.dtype], tensor.shape
        else:
            kind, shape = QUANTIZED_TYPES[quantized], (*tensor.shape[:-1], q.shape[-1])
        handle = ggml.ggml_new_tensor_4d(context, kind, *reversed(shape))
        ctypes.memmove(ggml.ggml_get_data(handle), tensor.data_ptr(), tensor.nbytes)
        handles[index] = handle
    attention = ggml.ggml_flash_attn_ext(context, *handles, scale, 0, softcap)
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, attention)
    backend = ggml.ggml_backend_cpu_init()
    ggml.ggml_backend_cpu_set_n_threads(backend, threads)

    memory = (c_float * q.numel()).from_address(ggml.ggml_get_data(attention))
    tokens_first = q.transpose(1, 2).shape
    result = torch.frombuffer(memory, dtype=torch.float32).view(tokens_first).transpose(1, 2)

    def call() -> Any:
        if status := ggml.ggml_backend_graph_compute(backend, graph):
            raise RuntimeError(f"ggml failed with status {status}")
        return result

    weakref.finalize(call, ggml.ggml_free, context)
    weakref.finalize(call, ggml.ggml_backend_free, backend)
    return call


def contenders(work: Workload, threads: int) -> Iterator[tuple[str, Contender]]:
    tensors = [work.q.float(), work.k, work.v]
    if work.case.causal or work.case.masked:
        tensors.append(torch.where(work.visible(0), 0.0, -torch.inf).half()[None, None])
    softcap = SOFTCAP if work.case.variant.score else 0
    yield "flash_attn_ext", flash_attention(tensors, work.scale, threads, softcap)
