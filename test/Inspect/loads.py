"""--explain and DOT, for operands that load regions compute. Bytes count as they are stored."""

# RUN: %pytest %s

import re
import shutil
import subprocess

import pytest

from harness import computed, quantized

LATENT = computed.latent("one", "bf16", 576, 512)
TOP_K = computed.top_k("bytes", "bf16", 80, 64)
PAGED = quantized.attention(quantized.SCHEMES["q4_0"], "bf16", 128, page=16)
LINEAR = quantized.projection(quantized.SCHEMES["int4-block"], "bf16", 256, 512)


def run(graph, *flags):
    """With no PATH, it finds no ptxas to wait for."""
    command = [shutil.which("attn-compile"), "-", *flags]
    return subprocess.check_output(command, input=graph.text, text=True, env={"PATH": ""})


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize(
    ("graph", "inputs", "stored", "loads"),
    [
        (
            LATENT,
            "q=1x16x1x576,cache=1x1x512x576",
            2 * (16 * (576 + 512) + 512 * 576),
            "V is K's first columns",
        ),
        # 64 of the 4096 rows, each with its scale and its place in the list.
        (
            TOP_K,
            "q=1x1x16x80,cache=1x1x4096x80,scales=1x1x4096,chosen=1x1x64",
            2 * 16 * (80 + 64) + 64 * (80 + 4 + 4),
            "K is computed from chosen (i32), cache (i8), scales (f32): 1.1 bytes to an element",
        ),
        # 4 of the 1000 pages.
        (
            PAGED,
            "q=1x4x1x128,k=1000x1x16x72,v=1000x1x16x72,table=1x4,past=63",
            2 * 2 * 4 * 128 + 2 * 64 * 72 + 16,
            "V is computed from table (i32), v (i8): 0.564 bytes",
        ),
        (
            LINEAR,
            "x=1x1x512",
            2 * (512 + 2 * 256) + 256 * (256 + 2 * 16),
            "weight 0 is computed from w (i8), w_scale (f16): 0.562 bytes",
        ),
    ],
    ids=["latent", "top-k", "paged", "linear"],
)
def test_explain(target, graph, inputs, stored, loads):
    text = run(graph, "--explain", f"--target={target}", f"--inputs={inputs}")
    assert re.findall(r"FLOP, (.*) read and written", text) == [f"{stored / 1024:.3g} KiB"]
    assert loads in text
    if graph is LATENT and target != "cpu":
        assert "their blocks read 576 KiB of K and V" in text


def test_the_cluster_holds_what_computes_the_operands():
    text = run(TOP_K, "--emit=dot", "-o", "-")
    [cluster] = re.findall(r"subgraph .*?\n  }", text, re.DOTALL)
    nodes = {label: node for node, label in re.findall(r"(n\d+) \[label=.*?<b>(.*?)</b>", text)}
    [dequantize] = [node for label, node in nodes.items() if "scales[" in label]
    [gather] = [node for label, node in nodes.items() if "chosen[" in label]
    assert all(f"{node} [" in cluster for node in (dequantize, gather, nodes["extract_slice"]))
    for name, user in [("cache", dequantize), ("scales", dequantize), ("chosen", gather)]:
        assert re.search(rf"{nodes[name]} -> {user}\b", text)
