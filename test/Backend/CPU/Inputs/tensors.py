"""Writes FILE.safetensors with random inputs for any-width.mlir: FILE TYPE QUERIES KEYS DK DV."""

import sys

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

path, name, *sizes = sys.argv[1:]
queries, keys, dk, dv = map(int, sizes)
dtype = {"f32": np.float32, "bf16": ml_dtypes.bfloat16}[name]
rng = np.random.default_rng(0)
tensors = {
    "q": rng.standard_normal((6, queries, dk)).astype(dtype),
    "k": rng.standard_normal((2, keys, dk)).astype(dtype),
    "v": rng.standard_normal((2, keys, dv)).astype(dtype),
    "bias": rng.standard_normal((queries, keys), np.float32),
}
save_file(tensors, path)
