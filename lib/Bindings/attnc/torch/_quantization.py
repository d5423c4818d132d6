"""Rows of floats as small numbers, with a scale for each block of a row.

A quantised tensor is a list: its numbers, its scales and, for 4 bits, its offsets. Their count and
widths say all that it takes to read it. A list of one is a plain tensor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_NUMBERS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_LARGEST = {"int8": 127, "fp8": 448, "int4": 15}
_BLOCK_OF_INT4 = 32
#: A block of zeros has this scale.
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Format:
    name: str
    #: Where it does not divide a row, their greatest common divisor stands in.
    block_size: int | None = None

    def __post_init__(self) -> None:
        if self.name not in _LARGEST:
            raise ValueError(f"the format must be 'int8', 'fp8' or 'int4', not {self.name!r}")
        size = self.block_size
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"block_size must be a positive integer, not {size!r}")

    def quantize(self, rows: Tensor) -> list[Tensor]:
        width, largest = rows.shape[-1], _LARGEST[self.name]
        if not width:
            return [rows]
        size = self.block_size or (_BLOCK_OF_INT4 if self.name == "int4" else width)
        blocks = rows.float().unflatten(-1, (-1, math.gcd(size, width)))
        if self.name == "int4":
            return _to_nibbles(blocks)
        scales = blocks.abs().amax(-1).div_(largest).clamp_(min=_TINY)
        numbers = blocks / scales.unsqueeze(-1)
        numbers = numbers.round_() if self.name == "int8" else numbers
        return [numbers.to(_NUMBERS[self.name]).flatten(-2), scales]


def _to_nibbles(blocks: Tensor) -> list[Tensor]:
    """The even columns are the low halves of the bytes."""
    if (width := blocks.shape[-2] * blocks.shape[-1]) % 2:
        raise ValueError(f"int4 needs heads of an even width, not {width}")
    largest = _LARGEST["int4"]
    offsets = blocks.amin(-1).bfloat16()
    blocks = blocks - offsets.unsqueeze(-1)
    scales = blocks.amax(-1).div_(largest).clamp_(min=_TINY).bfloat16()
    numbers = blocks.div_(scales.unsqueeze(-1)).round_().clamp_(0, largest).flatten(-2)
    pairs = numbers[..., 0::2].add(numbers[..., 1::2], alpha=16).to(torch.uint8)
    return [pairs.view(torch.int8), scales, offsets]


def _has_nibbles(stored: Sequence[Tensor]) -> bool:
    return len(stored) == 3


def width_of(stored: Sequence[Tensor]) -> int:
    width: int = stored[0].shape[-1]
    return 2 * width if _has_nibbles(stored) else width


def dequantize(stored: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """It is traced into kernels, and runs in PyTorch too."""
    numbers, *factors = stored
    if not factors:
        return numbers.to(dtype)
    if _has_nibbles(stored):
        shifts = torch.arange(0, 8, 4, dtype=torch.int8, device=numbers.device)
        numbers = ((numbers.unsqueeze(-1) >> shifts) & 15).flatten(-2)
    scales, *offsets = [x.float().unsqueeze(-1) for x in factors]
    blocks = numbers.float().unflatten(-1, (scales.shape[-2], -1)) * scales
    return (blocks + offsets[0] if offsets else blocks).flatten(-2).to(dtype)
