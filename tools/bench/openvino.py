"""OpenVINO's ScaledDotProductAttention and GatedDeltaNet, compiled for one shape.

K and V are inputs. OpenVINO has another kernel for a cache that the model keeps as its state,
which is not timed.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from bench.workload import Contender, Workload

TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

# Its model converter, which is not needed here, reports each import to an analytics service.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
ov = importlib.import_module("openvino")
ops = ov.opset13


def _share(tensor: Any) -> Any:
    """The same memory as an OpenVINO tensor."""
    memory = tensor.view(torch.uint8).numpy()
    return ov.Tensor(memory, ov.Shape(list(tensor.shape)), getattr(ov.Type, TYPES[tensor.dtype]))


def constant(tensor: Any) -> Any:
    return ops.constant(_share(tensor.contiguous()))


def _bind_model(model: Any, inputs: list[Any], outputs: list[Any], threads: int) -> Contender:
    options = {
        "INFERENCE_PRECISION_HINT": TYPES[outputs[0].dtype],
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    request = ov.Core().compile_model(model, "CPU", options).create_infer_request()
    request.set_input_tensors(dict(enumerate(map(_share, inputs))))
    request.set_output_tensors(dict(enumerate(map(_share, outputs))))
    borrowed = (inputs, outputs)

    def call() -> Any:
        request.infer(share_outputs=True)
        return borrowed[1][0]

    return call


def bind(graph: Callable[..., Any], inputs: list[Any], output: Any, threads: int) -> Contender:
    """A call that runs `graph` on the inputs in their own precision, and returns `output`."""
    parameters = [ops.parameter(x.shape, x.element_type) for x in map(_share, inputs)]
    return _bind_model(ov.Model(graph(*parameters), parameters), inputs, [output], threads)


def bind_gated_delta_net(inputs: list[Any], outputs: list[Any], threads: int) -> Contender:
    """Its fused op for Q, K, V, the state, a gate for each token and beta. No opset lists it."""
    factory = importlib.import_module("openvino.utils.node_factory").NodeFactory()
    factory.add_extension(str(Path(ov.__path__[0], "libs", "libopenvino_intel_cpu_plugin.so")))
    parameters = [ops.parameter(x.shape, x.element_type) for x in map(_share, inputs)]
    norms = {"fuse_qk_l2norm": False, "q_l2_norm_eps": 1e-6, "k_l2_norm_eps": 1e-6}
    node = factory.create("GatedDeltaNet", [x.output(0) for x in parameters], norms)
    return _bind_model(ov.Model(node.outputs(), parameters), inputs, outputs, threads)


def contenders(work: Workload, threads: int) -> Iterator[tuple[str, Contender]]:
    """The op has neither a softcap nor grouped heads, which can be spelled in two ways."""
    case = work.case
    if case.variant.score:
        return

    def attend(q: Any, k: Any, v: Any, mask: Any = None) -> Any:
        return ops.scaled_dot_product_attention(q, k, v, mask, causal=case.causal)

    def contender(q: Any, k: Any, v: Any, repeats: int) -> Contender:
        inputs = [q, k, v]
        if case.masked:
            mask = torch.where(work.visible(0), 0.0, -torch.inf).to(q.dtype)
            inputs.append(mask.repeat(1, 1, repeats, 1))
        call = bind(attend, inputs, torch.empty_like(q), threads)
        return lambda: call().view(work.q.shape)

    if case.group == 1 or not case.causal:
        stacked = work.q.view(*work.k.shape[:2], -1, case.width)
        yield "stacked queries", contender(stacked, work.k, work.v, case.group)
    if case.group > 1:
        groups = work.q.view(-1, case.group, *work.q.shape[2:])
        k, v = (x.flatten(0, 1)[:, None] for x in (work.k, work.v))
        yield "broadcast heads", contender(groups, k, v, 1)
