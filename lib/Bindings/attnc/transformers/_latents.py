"""DeepSeek's latent attention, without the keys and values of each head.

A layer caches one narrow latent for each token, and its `expand_kv` projects them all, at each
step. We defer that. Attention can then project the query and the output instead, and read the
latents themselves as the keys and values of a single head.
"""

import weakref
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from attnc.transformers._deferred import Deferred, open_tensor
from attnc.transformers._quantized import is_closed

#: An `expand_kv` that uses no other names is the one that we know.
_KNOWN_NAMES = {"kv_b_proj", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "shape", "view"}
_KNOWN_NAMES |= {"transpose", "torch", "split", "expand", "new_empty", "copy_"}

_prepared: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@dataclass
class Latents:
    layer: Any
    #: [batch, 1, keys, rank], and the columns that all heads' keys end with.
    compressed: Tensor
    rotated: Tensor

    @cached_property
    def expanded(self) -> tuple[Tensor, Tensor]:
        inputs = map(open_tensor, (self.compressed, self.rotated))
        result: tuple[Tensor, Tensor] = type(self.layer).expand_kv(self.layer, *inputs)
        return result

    def _matrices(self) -> tuple[Tensor, Tensor]:
        """For keys and for values, each [heads, width, rank]."""
        widths = self.layer.qk_nope_head_dim, self.layer.v_head_dim
        keys, values = self.layer.kv_b_proj.weight.unflatten(0, (-1, sum(widths))).split(widths, 1)
        return keys, values

    def absorb(self, query: Tensor) -> Tensor:
        """The query that gives the same scores with the latents."""
        matrix = self._matrices()[0]
        own, rotated = query.tensor_split([matrix.shape[1]], -1)
        return torch.cat([torch.einsum("bhqd,hdr->bhqr", own, matrix), rotated], -1)

    def project(self, out: Tensor) -> Tensor:
        """From a mean of latents to that of their values."""
        return torch.einsum("bhqr,hdr->bhqd", out, self._matrices()[1])

    def is_better(self, queries: int, listed: int | None = None) -> bool:
        """Whether reading all latents, or a list of them, spares multiplications or a copy."""
        keys, rank = self.compressed.shape[-2:]
        widths = self.layer.qk_nope_head_dim + self.layer.v_head_dim
        absorbed = queries * rank * (widths + 2 * (keys if listed is None else listed))
        return is_closed(self.compressed) or bool(absorbed < keys * widths * (rank + queries))


class Expansion(Deferred):
    """The keys or the values of all heads."""

    latents: Latents
    is_value: bool

    def compute(self) -> Tensor:
        return self.latents.expanded[self.is_value]


def find_latents(key: Tensor, value: Tensor) -> Latents | None:
    """Those that both stand for, if the model has touched neither."""
    if not (isinstance(key, Expansion) and isinstance(value, Expansion)):
        return None
    is_pair = key.latents is value.latents and value.is_value and not key.is_value
    return key.latents if is_pair and key.opened is None and value.opened is None else None


def _has_hooks(module: nn.Module) -> bool:
    counts = []
    for register in (module.register_forward_pre_hook, module.register_forward_hook):
        with register(print) as handle:
            counts.append(len(handle.hooks_dict_ref()))
    return max(counts) > 1 or "forward" in vars(module)


def _is_matrix(projection: nn.Module, input: Tensor) -> bool:
    """An adapter, a hook or autocast would make it more than a product with its weight."""
    if type(projection) is not nn.Linear or projection.bias is not None or _has_hooks(projection):
        return False
    weight = projection.weight
    is_plain = type(weight) is nn.Parameter and not torch.is_autocast_enabled(input.device.type)
    return is_plain and (weight.dtype, weight.device) == (input.dtype, input.device)


def expand_kv(layer: Any, kv_nope: Tensor, k_rot: Tensor) -> Any:
    latents = Latents(layer, kv_nope, k_rot)
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if is_traced or kv_nope.dtype != k_rot.dtype or not _is_matrix(layer.kv_b_proj, kv_nope):
        return type(layer).expand_kv(layer, kv_nope, k_rot)
    batch, _, keys, _ = kv_nope.shape
    heads = layer.kv_b_proj.out_features // (layer.qk_nope_head_dim + layer.v_head_dim)
    widths = layer.qk_nope_head_dim + layer.qk_rope_head_dim, layer.v_head_dim
    both = [Expansion.blank((batch, heads, keys, n), kv_nope.dtype, kv_nope.device) for n in widths]
    for is_value, x in zip((False, True), both, strict=True):
        x.latents, x.is_value = latents, is_value
    return tuple(both)


def has_latents(kind: Any) -> bool:
    code = getattr(getattr(kind, "expand_kv", None), "__code__", None)
    return code is not None and set(code.co_names) == _KNOWN_NAMES


def _defer_expansions(model: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling() and model not in _prepared:
        _prepared.add(model)
        for layer in model.modules():
            if has_latents(type(layer)):
                vars(layer).setdefault("expand_kv", MethodType(expand_kv, layer))


def defer_expansions(model: nn.Module) -> None:
    """It waits for the first call, since a model chooses its back end before it has layers."""
    model.register_forward_pre_hook(_defer_expansions)
