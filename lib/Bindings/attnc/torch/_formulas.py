"""What the drop-ins' formulas share, and how a formula becomes a kernel for every size."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnc
from attnc.torch._graph_cache import cached_graph
from attnc.torch._translator.formula import translate_formula
from attnc.torch._translator.ops import dropout, product

#: How many kernels each drop-in keeps loaded.
LOADED_KERNELS = 256

#: The target for each compute capability, and for later ones up to the next.
_CHIPS = {80: "sm_80", 86: "sm_86", 87: "sm_80", 89: "sm_89", 90: "sm_90a"}
_CHIPS |= {91: "sm_90", 100: "sm_100", 120: "sm_120"}


class Form(NamedTuple):
    """A tensor that a formula takes. A name stands for a size that each call chooses."""

    dtype: torch.dtype
    sizes: tuple[int | str, ...]


DROPOUT_FORMS: dict[str, Form | type] = {"dropout_p": float, "seed": Form(torch.int64, ())}


class Operands(NamedTuple):
    """What a kernel knows of Q, K and V."""

    device: torch.device
    dtype: torch.dtype
    rank: int
    width: int
    value_width: int

    @staticmethod
    def of(query: Tensor, value: Tensor) -> "Operands":
        widths = int(query.shape[-1]), int(value.shape[-1])
        return Operands(query.device, query.dtype, query.dim(), *widths)

    @property
    def batch(self) -> list[str]:
        return [f"batch{axis}" for axis in range(self.rank - 3)]

    @property
    def usual_scale(self) -> float:
        return float(max(self.width, 1) ** -0.5)

    def forms(self) -> dict[str, Form | type]:
        # A trace cannot hold an empty tensor, but a kernel can.
        width, value_width = self.width or "width", self.value_width or "value_width"
        return {
            "query": Form(self.dtype, (*self.batch, "heads", "queries", width)),
            "key": Form(self.dtype, (*self.batch, "key_heads", "keys", width)),
            "value": Form(self.dtype, (*self.batch, "value_heads", "keys", value_width)),
        }


def score_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def scores_of(query: Tensor, key: Tensor, scale: float) -> Tensor:
    return product(query, key.mT, True, score_dtype(query.dtype)) * scale


def weigh(weights: Tensor, value: Tensor) -> Tensor:
    return product(weights, value, True, value.dtype)


def drop(weights: Tensor, inputs: Sequence[Any]) -> Tensor:
    """`inputs` are those of DROPOUT_FORMS, or there are none."""
    return dropout(weights, *inputs) if inputs else weights


class Formula(NamedTuple):
    """A function that becomes a kernel for every size."""

    function: Callable[..., list[Tensor]]
    #: All else that it depends on.
    options: object
    #: Its arguments. `int` and `float` stand for numbers.
    forms: dict[str, Form | type]

    def translate(self, for_gradient: bool = False) -> str:
        key = self.function.__name__, self.options, self.forms, for_gradient
        return cached_graph(key, lambda: _translate(self.function, self.forms, for_gradient))


def compile_formula(
    formula: Callable[..., list[Tensor]],
    options: object,
    forms: dict[str, Form | type],
    device: torch.device,
) -> attnc.Kernel:
    return attnc.compile(Formula(formula, options, forms).translate(), target=target_of(device))


def _translate(
    formula: Callable[..., list[Tensor]], forms: dict[str, Form | type], for_gradient: bool
) -> str:
    # Sizes of different names differ, so that the trace takes none for another.
    samples = defaultdict(itertools.count(7).__next__, heads=6, key_heads=2, value_heads=3)
    examples: list[Any] = []
    dynamic: list[list[int]] = []
    for form in forms.values():
        if isinstance(form, Form):
            shape = [samples[x] if isinstance(x, str) else x for x in form.sizes]
            examples.append(torch.empty((), dtype=form.dtype, device="cpu").expand(shape))
            dynamic.append([axis for axis, x in enumerate(form.sizes) if isinstance(x, str)])
        else:
            examples.append(form(3))
            dynamic.append([])
    named = dict(zip(forms, examples, strict=True))
    return translate_formula(formula, named, dynamic, for_gradient)


def target_of(device: torch.device) -> str:
    return chip_for(torch.cuda.get_device_capability(device)) if device.type == "cuda" else "cpu"


def chip_for(capability: tuple[int, int]) -> str:
    # On a chip that is too old, the kernel says so.
    number = 10 * capability[0] + capability[1]
    return _CHIPS[max((known for known in _CHIPS if known <= number), default=80)]
