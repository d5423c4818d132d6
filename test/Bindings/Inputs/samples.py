from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[3]
CAUSAL = ROOT / "examples/causal.mlir"

# It compiles in a fraction of an attention's time.
SCALE = """
func.func @scale(%x: tensor<?x?xf32>, %factor: f32) -> tensor<?x?xf32> {
  %y = attn.scale %x by %factor : tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}"""


def heads(seed, tokens=37):
    return np.random.default_rng(seed).standard_normal((3, 2, 3, tokens, 64), np.float32)


def causal(q, k, v):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    weights = np.tril(np.exp(q @ k.swapaxes(-1, -2) / 8))
    return weights @ v / weights.sum(-1, keepdims=True)
