"""Calls of a model whose caches grow in place."""

from collections.abc import Mapping
from typing import Any

from attnc._arrays import LIBRARIES
from attnc._kernel import Kernel, Parameter

_Shape = tuple[int, ...]


def _pair_by_name(kernel: Kernel) -> dict[str, str]:
    outputs = {parameter.name for parameter in kernel.outputs}
    pairs = {}
    for parameter in kernel.inputs:
        for past in ("past_key_values", "past"):
            present = parameter.name.replace(past, "present", 1)
            # The keys of cross-attention do not grow.
            if past in parameter.name and present in outputs and ".encoder." not in present:
                pairs[parameter.name] = present
    return pairs


def _find_shape(past: Parameter, present: Parameter, capacity: int) -> list[int | None]:
    """That of a whole cache, in which only the batch may be unknown."""
    if len(past.shape) < 2 or len(past.shape) != len(present.shape) or past.shape[-2] is not None:
        raise ValueError(f"'{past.name}' and '{present.name}' must be [..., tokens, width]")
    shape = [a if b is None else b for a, b in zip(past.shape, present.shape, strict=True)]
    shape[-2] = capacity
    if None in shape[1:]:
        raise ValueError(f"the model leaves a size of '{past.name}' open, besides batch and tokens")
    return shape


class Decoder:
    """A kernel with its caches of keys and values. A call writes only their new rows.

    Args:
        kernel: A model that takes each cache as an input, and returns it with more rows.
        capacity: The most tokens that a sequence will have.
        caches: The name of each cache's output, by that of its input. The default pairs
            `past_key_values.0.key` with `present.0.key`, and `past_0` with `present_0`.
    """

    def __init__(
        self, kernel: Kernel, capacity: int, caches: Mapping[str, str] | None = None
    ) -> None:
        pairs = _pair_by_name(kernel) if caches is None else caches
        inputs = {parameter.name: i for i, parameter in enumerate(kernel.inputs)}
        outputs = {parameter.name: i for i, parameter in enumerate(kernel.outputs)}
        if not pairs or pairs.keys() - inputs.keys() or set(pairs.values()) - outputs.keys():
            raise ValueError(f"caches must pair inputs of {kernel!r} with its outputs")
        self.kernel = kernel
        self.capacity = capacity
        #: The inputs that a call takes.
        self.inputs = tuple(parameter for parameter in kernel.inputs if parameter.name not in pairs)
        self._given = {parameter.name: inputs[parameter.name] for parameter in self.inputs}
        self._pairs = [(inputs[past], outputs[present]) for past, present in pairs.items()]
        self._others = [i for name, i in outputs.items() if name not in pairs.values()]
        self._shapes = [
            _find_shape(kernel.inputs[past], kernel.outputs[present], capacity)
            for past, present in self._pairs
        ]
        self._buffers: list[Any] = []
        self._filled: list[Any] = []

    @property
    def length(self) -> int:
        """How many tokens the caches hold."""
        return int(self._filled[0].shape[-2]) if self._filled else 0

    def truncate(self, length: int = 0) -> None:
        """Forgets all but the first tokens. After forgetting all, the batch may change."""
        if not 0 <= length <= self.length:
            raise ValueError(f"cannot keep {length} of {self.length} tokens")
        self._filled = [buffer[..., :length, :] for buffer in self._buffers] if length else []

    def __call__(self, *, threads: int = 0, **inputs: Any) -> Any:
        """Runs the model on new tokens, and returns its outputs but for the caches."""
        if inputs.keys() != self._given.keys():
            raise TypeError(f"the decoder takes {', '.join(self._given)}; got {', '.join(inputs)}")
        like = next((inputs[p.name] for p in self.inputs if p.shape), None)
        if like is None:
            raise TypeError("the decoder needs an input with a batch")
        arguments: list[Any] = [None] * len(self.kernel.inputs)
        for name, index in self._given.items():
            arguments[index] = inputs[name]
        for (past, _), rows in zip(self._pairs, self._filled or self._start(like), strict=True):
            arguments[past] = rows
        results = self.kernel(*arguments, out=lambda x: self._place(x, like), threads=threads)
        results = results if isinstance(results, tuple) else (results,)
        self._filled = [results[present] for _, present in self._pairs]
        others = tuple(results[index] for index in self._others)
        return others[0] if len(others) == 1 else others

    def _start(self, like: Any) -> list[Any]:
        """Empty caches, in the library and on the device of `like`."""
        shapes = [tuple(len(like) if n is None else n for n in shape) for shape in self._shapes]
        if shapes != [tuple(buffer.shape) for buffer in self._buffers]:
            self._buffers = [
                LIBRARIES[type(like)].empty(shape, self.kernel.inputs[past].dtype, like)
                for shape, (past, _) in zip(shapes, self._pairs, strict=True)
            ]
        return [buffer[..., :0, :] for buffer in self._buffers]

    def _place(self, shapes: list[_Shape], like: Any) -> list[Any]:
        results: list[Any] = [None] * len(shapes)
        for (_, present), buffer in zip(self._pairs, self._buffers, strict=True):
            length = shapes[present][-2]
            if length > self.capacity:
                raise ValueError(f"{length} tokens exceed the capacity of {self.capacity}")
            results[present] = buffer[..., :length, :]
        for index in self._others:
            dtype = self.kernel.outputs[index].dtype
            results[index] = LIBRARIES[type(like)].empty(shapes[index], dtype, like)
        return results
