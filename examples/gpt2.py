"""Runs one attention layer of GPT-2 through attn-run, on real text, and compares with PyTorch.

Needs `pip install numpy torch transformers`, and attn-run on the PATH. Downloads the model.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "openai-community/gpt2"
ROOT = Path(__file__).resolve().parent.parent


def trace_layer(text: str, layer: int) -> tuple[list[Any], Any]:
    """Q, K and V, and the model's own attention output, each as [1, heads, tokens, 64]."""
    model = AutoModel.from_pretrained(MODEL)
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", truncation=True)
    seen: dict[str, Any] = {}
    attention = model.h[layer].attn
    attention.c_attn.register_forward_hook(lambda _, args, result: seen.update(qkv=result))
    attention.c_proj.register_forward_pre_hook(lambda _, args: seen.update(out=args[0]))
    with torch.no_grad():
        model(**tokens)

    def split_heads(tensor: Any) -> Any:
        return tensor.unflatten(-1, (model.config.n_head, -1)).transpose(1, 2)

    return [split_heads(part) for part in seen["qkv"].chunk(3, -1)], split_heads(seen["out"])


def run_attnc(qkv: list[Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.npy") for name in "qkv"]
        for file, tensor in zip(files, qkv, strict=True):
            np.save(file, tensor.numpy())
        graph = ROOT / "examples/causal.mlir"
        subprocess.run(["attn-run", graph, "-i", *files, "-o", folder], check=True)
        return torch.from_numpy(np.load(Path(folder, "out0.npy")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, default=ROOT / "LICENSE", help="a text file")
    parser.add_argument("--layer", type=int, choices=range(12), default=5)
    options = parser.parse_args()

    qkv, expected = trace_layer(options.text.read_text(encoding="utf-8-sig"), options.layer)
    result = run_attnc(qkv)
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(tensor.double() for tensor in qkv), is_causal=True
    )
    print(f"layer {options.layer}, shape {list(result.shape)}; largest error against float64:")
    print(f"  attnc   {(result - exact).abs().max():.2e}")
    print(f"  PyTorch {(expected - exact).abs().max():.2e}")
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    print("attnc matches the model's own output")


if __name__ == "__main__":
    main()
