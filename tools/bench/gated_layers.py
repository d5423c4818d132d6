"""Whole recurrent layers of transformers, on our kernels and in eager PyTorch."""

import copy
import functools
import importlib
import re
from typing import Any

import torch

from bench.tables import markdown
from bench.timing import take_turn

PREFILL_TOKENS = 1024
#: The class of each layer, and the sizes of a small model that has it.
LAYERS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_next": (
        "Qwen3NextGatedDeltaNet",
        {"hidden_size": 1024, "linear_num_value_heads": 16, "layer_types": ["linear_attention"]},
    ),
    "mamba2": ("Mamba2Mixer", {"hidden_size": 768, "num_heads": 24, "n_groups": 1}),
}


def _measure(family: str, rounds: int) -> list[list[str]]:
    import transformers

    from attnc.transformers import use_recurrent_kernels

    kind, sizes = LAYERS[family]
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **sizes)
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    torch.manual_seed(0)
    eager = getattr(module, kind)(config, 0).eval()
    layers = [use_recurrent_kernels(copy.deepcopy(eager)), eager]
    caches = [transformers.DynamicCache(config=config) for _ in layers]
    rows = []
    for tokens in PREFILL_TOKENS, 1:
        x = torch.randn(1, tokens, config.hidden_size)
        results = [layer(x, cache) for layer, cache in zip(layers, caches, strict=True)]
        torch.testing.assert_close(*results, rtol=0, atol=1e-3 * results[1].abs().max().item())
        # A prefill starts anew, so that both caches stay where the check left them.
        calls = [
            functools.partial(layer, x, cache if tokens == 1 else None)
            for layer, cache in zip(layers, caches, strict=True)
        ]
        turns = [[take_turn(call) for call in calls] for _ in range(rounds)]
        ours, theirs = map(min, zip(*turns, strict=True))
        times = [f"{seconds * 1e3:#.3g}".rstrip(".") for seconds in (ours, theirs)]
        rows.append([f"{family}-layer", str(tokens), *times, f"{theirs / ours:.2f}"])
    return rows


def find_layers(pattern: re.Pattern[str]) -> list[str]:
    return [family for family in LAYERS if pattern.search(f"{family}-layer")]


def measure_layers(families: list[str], rounds: int) -> str:
    """Returns a table."""
    rows = [row for family in families for row in _measure(family, rounds)]
    return markdown(["case", "tokens", "attnc", "eager", "eager / attnc"], rows)
