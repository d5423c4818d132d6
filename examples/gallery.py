"""Published variants of attention, each as plain PyTorch. `attnc.jit` fuses every one as it stands.

    python examples/gallery.py [NAME]    # what the compiler makes of it

Q, K and V are [batch, heads, tokens, width].
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import attnc


def scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])


def future(q: Tensor, k: Tensor) -> Tensor:
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)


def distance(q: Tensor, k: Tensor) -> Tensor:
    queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    return queries[:, None] - keys


def alibi(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Press, Smith and Lewis, "Train Short, Test Long", 2021."""
    heads = q.shape[1]
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=q.device) / heads)
    s = scores(q, k) - slopes[:, None, None] * distance(q, k)
    return s.masked_fill(future(q, k), -math.inf).softmax(-1).to(v.dtype) @ v


def softcap(q: Tensor, k: Tensor, v: Tensor, cap: float, window: int) -> Tensor:
    """Gemma Team, "Gemma 2", 2024: capped logits in a sliding window."""
    s = cap * torch.tanh(scores(q, k) / cap)
    d = distance(q, k)
    return torch.where((d >= 0) & (d < window), s, -math.inf).softmax(-1) @ v


def sigmoid(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Ramapuram et al., "Theory, Analysis, and Best Practices for Sigmoid Self-Attention", 2024."""
    weights = torch.sigmoid(scores(q, k) - math.log(k.shape[-2]))
    return weights.tril() @ v


def relu(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Wortsman et al., "Replacing softmax with ReLU in Vision Transformers", 2023."""
    return (F.relu(scores(q, k)) / k.shape[-2]) @ v


def softpick(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Zuhri, Fuadi and Aji, "Softpick", 2025."""
    s = scores(q, k).masked_fill(future(q, k), -math.inf)
    top = s.max(dim=-1, keepdim=True).values
    shifted = (torch.exp(s - top) - torch.exp(-top)).masked_fill(future(q, k), 0)
    return (F.relu(shifted) / (shifted.abs().sum(-1, keepdim=True) + 1e-6)) @ v


def polynomial(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Kacham, Mirrokni and Zhong, "PolySketchFormer", 2023: the exact form, of degree 4."""
    weights = torch.tril(scores(q, k) ** 4)
    return weights @ v / (1 + weights.sum(-1, keepdim=True))


def differential(q: Tensor, k: Tensor, v: Tensor, weight: float) -> Tensor:
    """Ye et al., "Differential Transformer", 2024."""
    (q1, q2), (k1, k2) = q.chunk(2, -1), k.chunk(2, -1)
    first = scores(q1, k1).masked_fill(future(q, k), -math.inf).softmax(-1)
    second = scores(q2, k2).masked_fill(future(q, k), -math.inf).softmax(-1)
    return F.rms_norm((first - weight * second) @ v, v.shape[-1:], eps=1e-5) * 0.2


def forgetting(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
    """Lin et al., "Forgetting Transformer", 2025. There is one gate's logit for each token."""
    kept = F.logsigmoid(gates).cumsum(-1)
    s = scores(q, k) + kept[..., :, None] - kept[..., None, :]
    s.masked_fill_(future(q, k), -math.inf)
    return s.softmax(-1) @ v


def neighbourhood(q: Tensor, k: Tensor, v: Tensor, columns: int, size: int) -> Tensor:
    """Hassani et al., "Neighborhood Attention Transformer", 2022, on an image's rows in order."""
    pixels = torch.arange(q.shape[-2], device=q.device)

    def is_near(place: Tensor, count: int) -> Tensor:
        centre = place.clamp(size // 2, count - 1 - size // 2)
        return (centre[:, None] - place).abs() <= size // 2

    near = is_near(pixels // columns, q.shape[-2] // columns) & is_near(pixels % columns, columns)
    return scores(q, k).masked_fill(~near, -math.inf).softmax(-1) @ v


def sliding_tiles(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Zhang et al., "Fast Video Generation with Sliding Tile Attention", 2025.

    Tokens lie tile by tile. A tile has 16 of them, and a frame 4 by 4 tiles.
    """
    tile = torch.arange(q.shape[-2], device=q.device) // 16
    near = torch.ones((), dtype=torch.bool, device=q.device)
    for place, count in (tile // 16, q.shape[-2] // 256), (tile // 4 % 4, 4), (tile % 4, 4):
        near = near & ((place.clamp(1, count - 2)[:, None] - place).abs() <= 1)
    return F.softmax(scores(q, k).masked_fill(~near, -math.inf), dim=-1) @ v


def l2_distance(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Kim, Papamakarios and Mnih, "The Lipschitz Constant of Self-Attention", 2020."""
    return torch.softmax(-(torch.cdist(q, k) ** 2) / math.sqrt(q.shape[-1]), -1) @ v


def gated(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    """Qiu et al., "Gated Attention for Large Language Models", 2025."""
    return F.scaled_dot_product_attention(q, k, v, is_causal=True) * torch.sigmoid(gate)


def clipped_softmax(q: Tensor, k: Tensor, v: Tensor, gamma: float, zeta: float) -> Tensor:
    """Bondarenko, Nagel and Blankevoort, "Quantizable Transformers", 2023."""
    return torch.clip((zeta - gamma) * scores(q, k).softmax(-1) + gamma, 0, 1) @ v


def scalable_softmax(q: Tensor, k: Tensor, v: Tensor, factor: float) -> Tensor:
    """Nakanishi, "Scalable-Softmax Is Superior for Attention", 2025."""
    seen = torch.arange(1, q.shape[-2] + 1, device=q.device)
    s = torch.einsum("bhid,bhjd->bhij", q, k) * q.shape[-1] ** -0.5
    s = (s * factor * seen.log()[:, None]).masked_fill(future(q, k), -math.inf)
    return torch.einsum("bhij,bhjd->bhid", s.softmax(-1).to(v.dtype), v)


def rerope(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Su, "Rectified Rotary Position Embeddings", 2023."""

    def rotate(x: Tensor, positions: Tensor) -> Tensor:
        steps = torch.arange(0, x.shape[-1], 2, device=x.device, dtype=torch.float64)
        angles = positions[:, None] * 10000 ** (-steps / x.shape[-1])
        cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    positions = torch.arange(q.shape[-2], device=q.device)
    near = scores(rotate(q, positions), rotate(k, positions))
    far = scores(rotate(q, torch.full_like(positions, window)), k)
    s = torch.where(distance(q, k) < window, near, far)
    return s.masked_fill(future(q, k), -math.inf).softmax(-1) @ v


#: Each variant, and its arguments after V as a function of V. Lengths are multiples of 256.
GALLERY: dict[Callable[..., Tensor], Callable[[Tensor], tuple[Any, ...]]] = {
    alibi: lambda v: (),
    softcap: lambda v: (50.0, v.shape[-2] // 4),
    sigmoid: lambda v: (),
    relu: lambda v: (),
    softpick: lambda v: (),
    polynomial: lambda v: (),
    differential: lambda v: (0.8,),
    forgetting: lambda v: (torch.randn_like(v[..., 0]) + 4,),
    neighbourhood: lambda v: (32, 7),
    sliding_tiles: lambda v: (),
    l2_distance: lambda v: (),
    gated: lambda v: (torch.randn_like(v),),
    clipped_softmax: lambda v: (-0.5 / v.shape[-2], 1.0),
    scalable_softmax: lambda v: (0.43,),
    rerope: lambda v: (v.shape[-2] // 4,),
}


def arguments(variant: Callable[..., Tensor], *shape: int, **options: Any) -> tuple[Any, ...]:
    """Random ones, for Q, K and V of this shape."""
    q, k, v = (torch.randn(shape, **options) for _ in range(3))
    return q, k, v, *GALLERY[variant](v)


if __name__ == "__main__":
    variants = {variant.__name__: variant for variant in GALLERY}
    for name in sys.argv[1:] or ["softpick"]:
        if name not in variants:
            sys.exit(f"there is no variant '{name}'; choose from {', '.join(variants)}")
        print(attnc.jit(variants[name]).explain(*arguments(variants[name], 1, 8, 2048, 64)))
