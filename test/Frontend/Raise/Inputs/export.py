"""Writes the modules in exported/ with torch-mlir, as iree-base-compiler ships it.

No test runs this; it needs torch, onnxscript and iree-base-compiler.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from iree.compiler.extras.fx_importer import FxImporter

TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
BATCH, QUERIES, KEYS = (torch.export.Dim(name, max=4096) for name in ["batch", "queries", "keys"])


class Causal(torch.nn.Module):
    def forward(self, q, k, v):
        scores = q @ k.transpose(-2, -1) / 8**0.5
        future = torch.arange(k.shape[2]) > torch.arange(q.shape[2])[:, None]
        return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


class Grouped(torch.nn.Module):
    """Token-major, with two KV heads for four query heads and a finite padding mask."""

    def forward(self, q, k, v, keep):
        def repeat(x):
            batch, tokens, heads, width = x.shape
            x = x.transpose(1, 2)[:, :, None].expand(batch, heads, 2, tokens, width)
            return x.reshape(batch, 2 * heads, tokens, width)

        scores = (q.transpose(1, 2) * 8**-0.5) @ repeat(k).transpose(2, 3)
        scores = scores + torch.where(keep[:, None, None], 0.0, -1e9)
        return (scores.softmax(-1) @ repeat(v)).transpose(1, 2)


class Softcap(torch.nn.Module):
    def forward(self, q, k, v):
        scores = 5 * torch.tanh(torch.einsum("bihd,bjhd->bhij", q, k) / 5)
        return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v)


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def through_fx(model, inputs, dynamic, folder):
    importer = FxImporter()
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic)
    importer.import_frozen_program(program, import_symbolic_shape_expressions=False)
    (folder / "torch.mlir").write_text(str(importer.module))
    return "torchdynamo-export-to-torch-backend-pipeline"


def through_onnx(model, inputs, dynamic, folder):
    torch.onnx.export(model.eval(), inputs, folder / "model.onnx", dynamic_shapes=dynamic)
    run("iree-import-onnx", folder / "model.onnx", "-o", folder / "torch.mlir")
    return "torch-onnx-to-torch-backend-pipeline"


def write(name, importer, model, inputs, dynamic=None):
    with tempfile.TemporaryDirectory() as folder:
        first = importer(model, inputs, dynamic, Path(folder))
        pipeline = f"--pass-pipeline=builtin.module({first},{TO_LINALG})"
        text = run("iree-opt", f"{folder}/torch.mlir", pipeline)
    Path(sys.argv[1], f"{name}.mlir").write_text(f"// Written by export.py.\n{text.rstrip()}\n")


q, k, v = torch.ones(2, 4, 5, 8), torch.ones(2, 4, 7, 8), torch.ones(2, 4, 7, 8)
lengths = [{0: BATCH, 2: tokens} for tokens in [QUERIES, KEYS, KEYS]]
write("causal", through_onnx, Causal(), (q, k, v), lengths)

q, k, v = torch.ones(2, 5, 4, 8), torch.ones(2, 7, 2, 8), torch.ones(2, 7, 2, 8)
lengths = [{0: BATCH, 1: tokens} for tokens in [QUERIES, KEYS, KEYS, KEYS]]
write("grouped", through_fx, Grouped(), (q, k, v, torch.ones(2, 7, dtype=bool)), lengths)

write("softcap", through_fx, Softcap(), (q, torch.ones(2, 7, 4, 8), torch.ones(2, 7, 4, 8)))
