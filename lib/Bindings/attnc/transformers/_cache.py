"""A cache of quantised keys and values. Its layers are transformers' own."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, PreTrainedConfig

from attnc.torch._quantization import Format
from attnc.transformers._deferred import open_tensor
from attnc.transformers._quantized import Quantized, is_closed


class QuantizedCache(DynamicCache):  # type: ignore[misc]
    """A `DynamicCache` in 8 or 4 bits, which attnc's attention reads as it is stored.

    Args:
        config: The model's. It says which layers have a window.
        format: "int8", "fp8" or "int4".
        value_format: For the values, if it differs from that of the keys.
        block_size: How many of a head's columns share a scale. By default all do, and in int4 32.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        format: str = "int8",
        *,
        value_format: str | None = None,
        block_size: int | None = None,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be a model's configuration, not {type(config).__name__}")
        super().__init__(config=config)
        self.formats = Format(format, block_size), Format(value_format or format, block_size)

    @property
    def nbytes(self) -> int:
        """The memory of the quantised keys and values, with their scales and their room to grow."""
        held = [getattr(x, name, None) for x in self.layers for name in ("keys", "values")]
        return sum(y.nbytes for x in held if isinstance(x, Quantized) for y in x.buffer.tensors)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        states = key_states, value_states
        if torch.is_grad_enabled() and any(x.requires_grad for x in states):
            raise NotImplementedError(
                "no gradient passes through attnc's QuantizedCache; use it under torch.no_grad()"
            )
        layer = self.layers[layer_idx]
        if not isinstance(layer, DynamicLayer) or any(x.dim() != 4 for x in states):
            raise NotImplementedError(
                f"attnc's QuantizedCache cannot hold keys of {list(key_states.shape)} "
                f"in a {type(layer).__name__}"
            )
        layer.keys, layer.values = map(_close, (layer.keys, layer.values), self.formats)
        keys, values = map(Quantized.of, states, self.formats)
        both = super().update(keys, values, layer_idx, *args, **kwargs)
        keys, values = [x.alias() if is_closed(x) else x for x in both]
        return keys, values


def _close(held: Any, format: Format) -> Any:
    """A layer's keys or values, quantised again if someone has opened or replaced them."""
    if held is None or is_closed(held) or held.dim() != 4:
        return held
    if isinstance(held, Quantized) and torch.equal(held.open(), held.compute()):
        return held.alias()
    return Quantized.of(open_tensor(held), format)
