"""ONNX Runtime's ways to spell attention, each given tensors in the layout it prefers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper

from bench.workload import Contender, Workload
from harness.catalog import SOFTCAP

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Spelling:
    nodes: Sequence[Any]
    #: An output `new_NAME` shares its buffer with the input NAME.
    inputs: dict[str, Any]


def _tokens_first(tensor: Any) -> Any:
    return tensor.transpose(1, 2).flatten(2).contiguous()


def _mask(work: Workload) -> dict[str, Any]:
    hidden = work.case.masked or work.case.causal
    return {"mask": torch.where(work.visible(0), 0.0, -np.inf)} if hidden else {}


def _softcap(work: Workload) -> dict[str, float]:
    return {"softcap": SOFTCAP} if work.case.variant.score else {}


def _primitives(work: Workload) -> Spelling:
    """The textbook graph. Grouped heads broadcast over K and V."""
    inputs = {
        "q": work.q.unflatten(1, (-1, work.case.group)),
        "k": work.k[:, :, None],
        "v": work.v[:, :, None],
        **_mask(work),
    }
    scale = work.scale / SOFTCAP if _softcap(work) else work.scale
    nodes = [helper.make_node("FusedMatMul", "qk", ["s0"], domain=MICROSOFT, transB=1, alpha=scale)]
    steps = [["Add", "mask"]] * ("mask" in inputs) + [["Softmax"], ["MatMul", "v"]]
    if _softcap(work):
        inputs["cap"] = torch.tensor([SOFTCAP])
        steps = [["Tanh"], ["Mul", "cap"], *steps]
    for index, (op, *operands) in enumerate(steps):
        result = "out" if op == "MatMul" else f"s{index + 1}"
        nodes.append(helper.make_node(op, [f"s{index}", *operands], [result]))
    return Spelling(nodes, inputs)


def _attention(work: Workload) -> Spelling:
    inputs = {"q": work.q, "k": work.k, "v": work.v} | (_mask(work) if work.case.masked else {})
    attributes = {"scale": work.scale, "is_causal": int(work.case.causal), **_softcap(work)}
    return Spelling([helper.make_node("Attention", inputs, ["out"], **attributes)], inputs)


def _multi_head(work: Workload) -> Spelling:
    inputs = {"q": _tokens_first(work.q), "k": work.k, "v": work.v}
    attributes = {"num_heads": work.case.shape.heads, "scale": work.scale}
    node = helper.make_node("MultiHeadAttention", inputs, ["out"], domain=MICROSOFT, **attributes)
    return Spelling([node], inputs)


def _group_query(work: Workload) -> Spelling:
    """Always causal. It appends the newest keys to a cache that it updates in place."""
    shape = work.case.shape
    inputs = {
        "q": _tokens_first(work.q),
        "k": _tokens_first(work.k[:, :, -shape.queries :]),
        "v": _tokens_first(work.v[:, :, -shape.queries :]),
        "k_cache": work.k.clone(),
        "v_cache": work.v.clone(),
        "last": torch.full([shape.batch], shape.keys - 1, dtype=torch.int32),
        "total": torch.tensor([shape.keys], dtype=torch.int32),
    }
    node = helper.make_node(
        "GroupQueryAttention",
        inputs,
        ["out", "new_k_cache", "new_v_cache"],
        domain=MICROSOFT,
        num_heads=shape.heads,
        kv_num_heads=shape.heads // work.case.group,
        scale=work.scale,
        local_window_size=work.case.window or -1,
        **_softcap(work),
    )
    return Spelling([node], inputs)


def quantized_group_query(
    q: Any, caches: Sequence[Any], scales: Sequence[Any], newest: Sequence[Any], threads: int
) -> Contender:
    """One query over K and V in int8, or in pairs of uint4 with 8 added.

    The op stores the `newest` floats as their last rows.
    """
    _, kv_heads, keys, width = caches[0].shape
    inputs = {
        "q": _tokens_first(q),
        **{name: _tokens_first(x) for name, x in zip("kv", newest, strict=True)},
        **{f"{name}_cache": x for name, x in zip("kv", caches, strict=True)},
        "last": torch.tensor([keys - 1], dtype=torch.int32),
        "total": torch.tensor([keys], dtype=torch.int32),
    }
    kind = "PER_TENSOR" if scales[0].numel() == 1 else "PER_CHANNEL"
    node = helper.make_node(
        "GroupQueryAttention",
        [*inputs, *[""] * 5, "k_scale", "v_scale"],
        ["out", "new_k_cache", "new_v_cache"],
        domain=MICROSOFT,
        num_heads=q.shape[1],
        kv_num_heads=kv_heads,
        k_quant_type=kind,
        v_quant_type=kind,
        kv_cache_bit_width=8 * width // q.shape[-1],
    )
    inputs |= {"k_scale": scales[0], "v_scale": scales[1]}
    out = torch.empty_like(inputs["q"])
    outputs = {"out": out, "new_k_cache": caches[0], "new_v_cache": caches[1]}
    return bind([node], inputs, outputs, out.view(q.shape), threads)


def _declare(tensors: dict[str, Any]) -> list[Any]:
    return [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype), tensor.shape
        )
        for name, tensor in tensors.items()
    ]


def serialize(
    nodes: Sequence[Any],
    inputs: dict[str, Any],
    outputs: dict[str, Any],
    weights: dict[str, Any] | None = None,
) -> bytes:
    """A model of the nodes, for tensors like these."""
    constants = [numpy_helper.from_array(x.numpy(), name) for name, x in (weights or {}).items()]
    graph = helper.make_graph(nodes, "attention", _declare(inputs), _declare(outputs), constants)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(MICROSOFT, 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def bind(
    nodes: Sequence[Any],
    inputs: dict[str, Any],
    outputs: dict[str, Any],
    result: Any,
    threads: int,
    weights: dict[str, Any] | None = None,
) -> Contender:
    """A call that runs the nodes on these tensors, and returns `result`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(serialize(nodes, inputs, outputs, weights), options)

    binding = session.io_binding()
    for attach, tensors in [(binding.bind_input, inputs), (binding.bind_output, outputs)]:
        for name, tensor in tensors.items():
            attach(name, "cpu", 0, tensor.numpy().dtype.type, tensor.shape, tensor.data_ptr())
    borrowed = (inputs, result, outputs)  # the binding holds only addresses

    def call() -> Any:
        session.run_with_iobinding(binding)
        return borrowed[1]

    return call


def _contender(spelling: Spelling, work: Workload, threads: int) -> Contender:
    inputs = spelling.inputs
    out = torch.empty_like(inputs["q"])
    outputs = {"out": out}
    outputs |= {name: inputs[name.removeprefix("new_")] for name in spelling.nodes[-1].output[1:]}
    if out.ndim == 3:
        view = out.unflatten(2, (work.case.shape.heads, -1)).transpose(1, 2)
    else:
        view = out.view(work.q.shape)
    return bind(spelling.nodes, inputs, outputs, view, threads)


def contenders(work: Workload, threads: int) -> Iterator[tuple[str, Contender]]:
    """Every spelling that can express the case. On the CPU it has no attention in 16 bits."""
    case = work.case
    if case.dtype != "f32":
        return
    spellings = {"MatMul": _primitives, "Attention": _attention}
    if case.variant.visible:
        spellings["GroupQueryAttention"] = _group_query
    else:
        spellings["MultiHeadAttention"] = _multi_head
    for name, spell in spellings.items():
        yield name, _contender(spell(work), work, threads)
