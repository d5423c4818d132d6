"""Builds the code for AVX-512 so that it runs without: LLVM splits its vectors into narrower ones.

QEMU has no AVX-512. This checks what we emit, and not LLVM's choice of instructions. Those of AMX
stay in the code, and amx.c runs them.
"""

import re
import subprocess
from pathlib import Path

#: On a CPU without AMX, `amx-refused` takes the path for a system that does not grant it.
CPUS = {"avx512": "znver4", "amx": "graniterapids", "amx-refused": "graniterapids"}
CLANG = ["clang-22", "-march=haswell", "-shared", "-fPIC", "-w"]
STAND_INS = """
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
define internal <16 x float> @look_up(<16 x float> %table, <16 x i32> %indices) noinline {
  %memory = alloca <16 x float>
  store <16 x float> %table, ptr %memory
  %low = and <16 x i32> %indices, splat (i32 15)
  %places = getelementptr float, ptr %memory, <16 x i32> %low
  %found = call <16 x float> @llvm.masked.gather(<16 x ptr> align 4 %places,
      <16 x i1> splat (i1 true), <16 x float> poison)
  ret <16 x float> %found
}
"""


def build_amx(folder):
    library = folder / "amx.so"
    if not library.exists():
        source = Path(__file__).with_name("amx.c")
        subprocess.run([*CLANG, "-O2", source, "-o", library], check=True)
    return library


def build(target, graph, library, flags):
    source = Path(library).with_suffix(".ll")
    graph.compile(source, flags)
    text = re.sub(r"(?m)^  .*@attn_rt_check_cpu.*", "", source.read_text())
    text = re.sub(r"(call .*)@llvm.x86.avx512bf16.dpbf16ps.512", r"\1@dot", text)
    text = re.sub(r"(call .*)@llvm.x86.avx512.permvar.sf.512", r"\1@look_up", text)
    libraries = ["-l:libgomp.so.1", "-lm"]
    if target == "amx":
        text = re.sub(r"(call .*)@attn_rt_request_tiles", r"\1@grant_tiles", text)
        text += "declare i32 @grant_tiles(i32)\n"
        libraries.append(build_amx(source.parent))
    source.write_text(text + STAND_INS)
    command = [*CLANG, "-O1", "-mamx-bf16", "-mamx-fp16", source, "-o", library]
    subprocess.run([*command, *libraries], check=True)
