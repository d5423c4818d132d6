"""The PyTorch path, from tensors to the compiler and back, against eager PyTorch in float64."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import attnc
from attnc.torch import fla, flex_attention, scaled_dot_product_attention

#: Of the largest element, for bf16. The other checks hold the kernels to more.
TOLERANCE = 2**-6
LONG_SLEEP_CYCLES = 500_000_000

causal = partial(scaled_dot_product_attention, is_causal=True)
eager_causal = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)


def _draw(device: str, count: int = 3) -> list[Any]:
    """Tokens lie before heads in memory, as a model's projections leave them."""
    return [
        torch.randn(2, 300, 4, 64, device=device).bfloat16().transpose(1, 2) for _ in range(count)
    ]


def _require_close(result: Any, exact: Any) -> None:
    error = float((result.detach() - exact.detach()).abs().max() / exact.detach().abs().max())
    if result.shape != exact.shape or not error <= TOLERANCE:
        raise AssertionError(f"off by {error:.2g} of the largest element")


def _compare(ours: Callable[..., Any], eager: Callable[..., Any], *tensors: Any) -> None:
    exact = eager(*(x.double() if x.is_floating_point() else x for x in tensors))
    _require_close(ours(*tensors), exact)


def _capped(q: Any, k: Any, v: Any) -> Any:
    return (torch.tanh(q.float() @ k.float().mT / 8)).softmax(-1).to(v.dtype) @ v


def check_sdpa(device: str) -> None:
    q, k, v = _draw(device)
    eager = torch.nn.functional.scaled_dot_product_attention
    _compare(causal, eager_causal, q, k, v)
    mask = torch.rand(2, 1, 300, 300, device=device) < 0.7
    _compare(scaled_dot_product_attention, eager, q, k, v, mask)
    ours, theirs = (partial(f, enable_gqa=True) for f in (scaled_dot_product_attention, eager))
    _compare(ours, theirs, q[:, :, :1], k[:, :2], v[:, :2])


def check_streams(device: str) -> None:
    """Q arrives late on a stream of its own, so a kernel on any other would read zeros."""
    q, k, v = _draw(device)
    expected, late = causal(q, k, v), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG_SLEEP_CYCLES)
        result = causal(late.copy_(q), k, v)
    torch.cuda.synchronize()
    if not torch.equal(result, expected):
        raise AssertionError("the bits change on another stream")


def check_cuda_graph(device: str) -> None:
    """Prefill, and decoding with its temporaries, replayed on new data."""
    q, k, v = tensors = _draw(device)

    def attend() -> Any:
        return torch.cat([causal(q, k, v), scaled_dot_product_attention(q[:, :, :1], k, v)], 2)

    attend()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = attend()
    for _ in range(2):
        for tensor in tensors:
            tensor.normal_()
        graph.replay()
        if not torch.equal(result, attend()):
            raise AssertionError("the bits change in a CUDA graph")


def check_gradients(device: str) -> None:
    def differentiate(attention: Callable[..., Any], cotangent: Any, *tensors: Any) -> Any:
        leaves = [x.detach().requires_grad_() for x in tensors]
        return torch.stack(torch.autograd.grad(attention(*leaves), leaves, cotangent))

    _compare(
        partial(differentiate, causal), partial(differentiate, eager_causal), *_draw(device, 4)
    )


def check_flex(device: str) -> None:
    ours = partial(flex_attention, score_mod=lambda score, b, h, i, j: torch.tanh(score))
    _compare(ours, _capped, *_draw(device))


def check_jit(device: str) -> None:
    _compare(attnc.jit(_capped, require_fusion=True), _capped, *_draw(device))


def check_compile(device: str) -> None:
    compiled = torch.compile(_capped, backend=attnc.torch.compile_backend)
    _compare(compiled, _capped, *_draw(device))


def check_recurrence(device: str) -> None:
    def ours(*tensors: Any) -> Any:
        q, k, v, gate = (x.transpose(1, 2) for x in tensors)
        return fla.chunk_simple_gla(q, k, v, gate)[0].transpose(1, 2)

    def quadratic(q: Any, k: Any, v: Any, gate: Any) -> Any:
        sums = gate.cumsum(-1)
        return (q @ k.mT / 8 * (sums[..., None] - sums[..., None, :]).exp()).tril() @ v

    _compare(ours, quadratic, *_draw(device), -0.1 * torch.rand(2, 4, 300, device=device))
