"""A part of a trace as a kernel, and as a pair of them where gradients are needed."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import attnc
from attnc.torch._autograd import Derivative, record
from attnc.torch._formulas import LOADED_KERNELS, target_of
from attnc.torch._translator.function import SIGNED
from attnc.torch._translator.graph import is_tensor, name_of, translate
from attnc.torch._translator.ops import FORMULAS

aten = torch.ops.aten


def function_of(node: fx.Node) -> Any:
    """What computes the node in PyTorch, where strides may differ from those in the trace."""
    is_view = name_of(node) in ("view", "unsafe_view")
    return aten.reshape.default if is_view else FORMULAS.get(node.target, node.target)


@dataclass
class Part:
    """The nodes that one kernel computes. Others may compute some of them too."""

    nodes: list[fx.Node]
    outputs: list[fx.Node] = field(default_factory=list)

    def _operands(self) -> list[fx.Node]:
        return sorted({x for node in self.nodes for x in node.all_input_nodes} - {*self.nodes})

    @property
    def inputs(self) -> list[fx.Node]:
        return list(filter(is_tensor, self._operands()))

    @property
    def numbers(self) -> list[fx.Node]:
        return [x for x in self._operands() if not is_tensor(x)]

    def replay(self, numbers: Sequence[Any], *arguments: Any) -> list[Tensor]:
        """The outputs, computed in PyTorch. The first `arguments` are the inputs."""
        values = dict(zip(self.numbers, numbers, strict=True))
        values.update(zip(self.inputs, arguments, strict=False))
        # The trace has the conversions.
        with torch.autocast(self.outputs[0].meta["val"].device.type, enabled=False):
            for node in self.nodes:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.get)
                values[node] = function_of(node)(*args, **kwargs)
        return [values[x] for x in self.outputs]


@functools.lru_cache(LOADED_KERNELS)
def _compile(text: str, target: str, require_fusion: bool) -> attnc.Kernel:
    return attnc.compile(text, target=target, require_fusion=require_fusion)


class Launch:
    """A part's kernel, as a function of PyTorch's tensors and then Python's numbers.

    Gradients flow through the `active` nodes.
    """

    def __init__(
        self,
        name: str,
        part: Part,
        sizes: ShapeEnv,
        require_fusion: bool,
        active: Collection[fx.Node] = (),
    ) -> None:
        inputs, outputs = part.inputs, part.outputs
        wrt, of = ([i for i, x in enumerate(xs) if x in active] for xs in (inputs, outputs))
        self.part = part
        self.text, self.scalars = translate(
            name, sizes, inputs, part.nodes, outputs, is_guarded=True, active=active if of else ()
        )
        self.device: torch.device = outputs[0].meta["val"].device
        self.derivative = (
            Derivative(self.text, self.device, wrt, of, require_fusion) if of else None
        )
        self.kernel = (
            self.derivative.load().forward
            if self.derivative
            else _compile(self.text, target_of(self.device), require_fusion)
        )
        self._count = len(inputs)
        values = [x.meta["val"] for x in (*inputs, *outputs)]
        #: The device and the dtype of each input and output.
        self.signature = [(x.device, x.dtype) for x in values]
        is_plain = [device == self.device and x not in SIGNED for device, x in self.signature]
        self._is_plain = bool(inputs) and all(is_plain)
        #: Whether an input needs a gradient, though none flows to it from here.
        self._is_detached = bool(wrt) and not of

    def kernels(self) -> list[attnc.Kernel]:
        return [self.kernel, *([self.derivative.load().backward] if self.derivative else [])]

    def allocate(self, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        pairs = zip(shapes, self.signature[self._count :], strict=True)
        return [torch.empty(shape, dtype=dtype, device=device) for shape, (device, dtype) in pairs]

    def __call__(
        self, *arguments: Any, shapes: Sequence[Sequence[int]], numbers: Sequence[Any] = ()
    ) -> list[Tensor]:
        """With a derivative, it also takes the values of the part's `numbers`."""
        outputs = self.allocate(shapes)
        if self.derivative:
            return self._record(self.derivative, self._as_inputs(arguments), outputs, numbers)
        if self._is_detached:
            arguments = tuple(x.detach() if isinstance(x, Tensor) else x for x in arguments)
        if self._is_plain:
            self.kernel(*arguments, out=outputs)
            return outputs
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        with torch.cuda.stream(stream):
            bits = [_as_bits(x) for x in outputs]
            self.kernel(*self._as_inputs(arguments), out=bits, stream=stream and stream.cuda_stream)
        return outputs

    def _as_inputs(self, arguments: Sequence[Any]) -> list[Any]:
        return [_as_bits(x.to(self.device)) if isinstance(x, Tensor) else x for x in arguments]

    def _record(
        self, derivative: Derivative, inputs: list[Any], models: list[Tensor], numbers: Any
    ) -> list[Tensor]:
        def formula(*arguments: Any) -> list[Tensor]:
            pairs = zip(arguments, self.signature[: self._count], strict=False)
            return self.part.replay(numbers, *[_as(x, dtype) for x, (_, dtype) in pairs])

        results, saved = record(derivative, inputs, models, formula), derivative.load().saved
        # Eager PyTorch keeps no result of a product, so the caller may change it in place.
        results = [x.clone() if i in saved else x for i, x in enumerate(results)]
        return [_as(x, model.dtype) for x, model in zip(results, models, strict=True)]


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """No gradient would pass such a view."""
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _as_bits(tensor: Tensor) -> Tensor:
    return _as(tensor, SIGNED.get(tensor.dtype, tensor.dtype))
