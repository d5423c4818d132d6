"""Builds the code for AVX-512 so that it runs without: LLVM splits its vectors into narrower ones.

QEMU has no AVX-512. This checks what we emit, and not LLVM's choice of instructions.
"""

import re
import subprocess
from pathlib import Path

FLAGS = ["--mcpu=znver4"]
DOT = """
define internal <16 x float> @dot(<16 x float> %sum, <32 x bfloat> %a, <32 x bfloat> %b) noinline {
  %wide.a = fpext <32 x bfloat> %a to <32 x float>
  %wide.b = fpext <32 x bfloat> %b to <32 x float>
  %products = fmul <32 x float> %wide.a, %wide.b
  %pairs = call {<16 x float>, <16 x float>} @llvm.vector.deinterleave2(<32 x float> %products)
  %even = extractvalue {<16 x float>, <16 x float>} %pairs, 0
  %odd = extractvalue {<16 x float>, <16 x float>} %pairs, 1
  %half = fadd <16 x float> %sum, %odd
  %whole = fadd <16 x float> %half, %even
  ret <16 x float> %whole
}
"""


def build(graph, library, flags):
    source = Path(library).with_suffix(".ll")
    graph.compile(source, flags)
    text = re.sub(r"(?m)^  .*@attn_rt_check_cpu.*", "", source.read_text())
    text = re.sub(r"(call .*)@llvm.x86.avx512bf16.dpbf16ps.512", r"\1@dot", text)
    source.write_text(text + DOT)
    command = ["clang-22", "-O1", "-march=haswell", "-shared", "-fPIC", "-w", source, "-o", library]
    subprocess.run([*command, "-l:libgomp.so.1", "-lm"], check=True)
