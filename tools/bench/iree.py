"""IREE's attention op, compiled for one shape and for this CPU."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import iree.compiler
import iree.runtime
import numpy as np

from bench.machine import MCPU
from bench.workload import Contender, Workload, from_numpy, to_numpy
from harness.arrays import STORAGE
from harness.catalog import SOFTCAP

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    f"--iree-llvmcpu-target-cpu={MCPU.replace('native', 'host')}",
    "--iree-opt-level=O3",
    "--iree-llvmcpu-stack-allocation-limit=262144",
]
ELEMENTS = {"f32": "FLOAT_32", "f16": "FLOAT_16", "bf16": "BFLOAT_16", "i1": "BOOL_8"}


def _source(work: Workload, operands: dict[str, Any]) -> str:
    """Axes are batch and KV head, head of the group, query, key, and the two widths."""
    dtype = work.case.dtype
    axes = {"q": "b, g, i, d", "k": "b, j, d", "v": "b, j, e", "scale": "", "mask": "i, j"}
    types = {
        name: f"tensor<{'x'.join(map(str, x.shape))}x{'i1' if name == 'mask' else dtype}>"
        for name, x in operands.items()
    }
    arguments = ", ".join(f"%{name}: {type_}" for name, type_ in types.items())
    types["scale"] = dtype
    names = [name for name in axes if name in types]
    maps = ", ".join(
        f"affine_map<(b, g, i, e, d, j) -> ({used})>"
        for used in [*(axes[name] for name in names), "b, g, i, e"]
    )
    score = "iree_linalg_ext.yield %s : f32"
    if work.case.variant.score:
        score = f"""%cap = arith.constant {SOFTCAP:e} : f32
            %small = arith.divf %s, %cap : f32
            %tanh = math.tanh %small : f32
            %capped = arith.mulf %tanh, %cap : f32
            iree_linalg_ext.yield %capped : f32"""
    return f"""func.func @attend({arguments}) -> {types["q"]} {{
        %scale = arith.constant {work.scale:.9e} : {dtype}
        %empty = tensor.empty() : {types["q"]}
        %out = iree_linalg_ext.attention <indexing_maps = [{maps}]>
            ins({", ".join(f"%{name}" for name in names)} : {", ".join(types[n] for n in names)})
            outs(%empty : {types["q"]}) {{ ^bb0(%s: f32): {score} }} -> {types["q"]}
        return %out : {types["q"]}
    }}"""


@cache
def compile_source(source: str) -> Any:
    return iree.compiler.compile_str(source, extra_args=FLAGS)


@cache
def _device(threads: int) -> Any:
    if threads == 1:
        return iree.runtime.get_device("local-sync")
    iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    return iree.runtime._binding.create_hal_driver("local-task").create_default_device()


def operands_of(work: Workload) -> dict[str, Any]:
    q = work.q.unflatten(1, (-1, work.case.group))
    operands = {"q": q.flatten(0, 1), "k": work.k.flatten(0, 1), "v": work.v.flatten(0, 1)}
    if work.case.causal or work.case.masked:
        operands["mask"] = work.visible(0).contiguous()
    return operands


def contenders(work: Workload, threads: int) -> Iterator[tuple[str, Contender]]:
    runtime, device, operands = iree.runtime, _device(threads), operands_of(work)
    instance = runtime.VmInstance()
    module = runtime.VmModule.copy_buffer(instance, compile_source(_source(work, operands)))
    context = runtime.VmContext(instance, [runtime.create_hal_module(instance, device), module])
    function = module.lookup_function("attend")
    arguments = runtime.VmVariantList(len(operands))
    for name, tensor in operands.items():
        element = ELEMENTS["i1" if name == "mask" else work.case.dtype]
        view = device.allocator.allocate_buffer_copy(
            runtime.MemoryType.DEVICE_LOCAL,
            runtime.BufferUsage.DEFAULT,
            device,
            to_numpy(tensor),
            getattr(runtime.HalElementType, element),
        )
        arguments.push_ref(view)

    def fetch(results: Any) -> Any:
        view = results.get_as_object(0, runtime.HalBufferView)
        array = view.map().asarray(view.shape, np.dtype(STORAGE[work.case.dtype]))
        return from_numpy(array.copy()).view(work.q.shape)

    def call() -> Any:
        results = runtime.VmVariantList(1)
        context.invoke(function, arguments, results)
        return partial(fetch, results)

    yield "attention", call
