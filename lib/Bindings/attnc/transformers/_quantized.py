"""Keys or values that stay quantised while a cache layer joins, slices and reorders them."""

import weakref
from typing import Any

import torch
from torch import Tensor

from attnc.torch._quantization import Format, dequantize, width_of
from attnc.transformers._deferred import Deferred

_TOKENS = 2
#: A buffer has room for a quarter more tokens, and for at least so many.
_LEAST_ROOM = 32
_WHOLE = slice(None)


def _capacity_for(tokens: int) -> int:
    return tokens + max(tokens // 4, _LEAST_ROOM)


class _Buffer:
    """The tensors of a quantised one, with room for more tokens."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.capacity = tensors, tensors[0].shape[_TOKENS]
        self.views: list[weakref.ref[Quantized]] = []

    def is_free(self, begin: int, end: int) -> bool:
        """Whether those tokens may be written, since no living tensor shows them."""
        views = [x for view in self.views if (x := view()) is not None]
        self.views = [weakref.ref(x) for x in views]
        is_frozen = self.tensors[0].is_inference() and not torch.is_inference_mode_enabled()
        return end <= self.capacity and not is_frozen and all(x.tokens.stop <= begin for x in views)


class Quantized(Deferred):
    """[batch, heads, tokens, width]: a run of the tokens of a buffer. It never changes."""

    buffer: _Buffer
    tokens: range

    @staticmethod
    def of(rows: Tensor, format: Format) -> "Quantized":
        return _whole(format.quantize(rows), rows.dtype)

    def stored(self) -> list[Tensor]:
        return [x.narrow(_TOKENS, self.tokens.start, len(self.tokens)) for x in self.buffer.tensors]

    def compute(self) -> Tensor:
        stored = self.stored()
        return dequantize(stored, self.dtype) if len(stored) > 1 else stored[0].clone()

    def alias(self) -> "Quantized":
        """Opening it leaves this one closed."""
        return _view(self.buffer, self.tokens, self.dtype)

    def answer(self, name: str, args: Any, kwargs: Any) -> Any:
        if name in ("contiguous", "clone", "detach"):
            return self if name == "contiguous" else self.alias()
        if name == "__getitem__":
            return self._index(args[0])
        dim = kwargs.get("dim", args[0] if name == "index_select" and args else None)
        if name in ("index_select", "repeat_interleave") and type(dim) is int and dim == 0:
            return self._along_batch(lambda x: getattr(x, name)(*args, **kwargs))
        return super().answer(name, args, kwargs)

    def _index(self, key: Any) -> Any:
        *before, last = key if isinstance(key, tuple) and key else (key,)
        if last is ... and len(before) == 1 and isinstance(before[0], Tensor):
            is_list = before[0].dim() == 1
            return self._along_batch(lambda x: x[before[0]]) if is_list else NotImplemented
        if not all(x is ... or isinstance(x, slice) for x in (*before, last)):
            return NotImplemented
        if before[:-1] not in ([...], [_WHOLE, _WHOLE]) or last != _WHOLE:
            return NotImplemented
        span = before[-1]
        if isinstance(span, slice) and span.step in (None, 1):
            return _view(self.buffer, self.tokens[span], self.dtype)
        return NotImplemented

    def _along_batch(self, rearrange: Any) -> "Quantized":
        """The room comes along, so that the next token causes no second copy."""
        count = len(self.tokens)
        span = slice(self.tokens.start, self.tokens.start + _capacity_for(count))
        tensors = [rearrange(x[:, :, span]) for x in self.buffer.tensors]
        return _view(_Buffer(tensors), range(count), self.dtype)

    def _is_like(self, other: "Quantized") -> bool:
        def form(x: Quantized) -> Any:
            return [(y.dtype, y.device, y.shape[:_TOKENS], y.shape[-1]) for y in x.buffer.tensors]

        return self.dtype == other.dtype and bool(form(self) == form(other))

    def _append(self, new: "Quantized") -> "Quantized":
        buffer, old, count = self.buffer, self.tokens, len(self.tokens) + len(new.tokens)
        # What a window has left behind is given back.
        is_roomy = buffer.capacity > 2 * _capacity_for(count)
        if is_roomy or not buffer.is_free(old.stop, old.start + count):
            sizes = [
                (*x.shape[:_TOKENS], _capacity_for(count), x.shape[-1]) for x in buffer.tensors
            ]
            buffer = _Buffer([x.new_empty(n) for x, n in zip(buffer.tensors, sizes, strict=True)])
            old = range(len(old))
            _write(buffer, 0, self)
        _write(buffer, old.stop, new)
        return _view(buffer, range(old.start, old.start + count), self.dtype)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = _join(*args, **kwargs or {}) if function is torch.cat else None
        return (
            super().__torch_function__(function, types, args, kwargs) if result is None else result
        )

    def __deepcopy__(self, memo: Any) -> Any:
        make, arguments = self.__reduce_ex__(0)
        return make(*arguments)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.opened is not None:
            return torch.clone, (self.opened,)
        return _whole, ([x.clone() for x in self.stored()], self.dtype)


def _view(buffer: _Buffer, tokens: range, dtype: torch.dtype) -> Quantized:
    numbers = buffer.tensors[0]
    shape = *numbers.shape[:_TOKENS], len(tokens), width_of(buffer.tensors)
    view = Quantized.blank(shape, dtype, numbers.device)
    view.buffer, view.tokens = buffer, range(tokens.start, tokens.start + len(tokens))
    buffer.views.append(weakref.ref(view))
    return view


def _whole(tensors: list[Tensor], dtype: torch.dtype) -> Quantized:
    buffer = _Buffer(tensors)
    return _view(buffer, range(buffer.capacity), dtype)


def _write(buffer: _Buffer, first: int, source: Quantized) -> None:
    for whole, part in zip(buffer.tensors, source.stored(), strict=True):
        whole.narrow(_TOKENS, first, len(source.tokens)).copy_(part)


def _join(tensors: Any, dim: Any = 0, **others: Any) -> Quantized | None:
    """`torch.cat`, if it appends tokens. A cache layer starts from a tensor of shape [0]."""
    if others or len(tensors) != 2 or dim not in (_TOKENS, -2) or not is_closed(tensors[1]):
        return None
    old, new = tensors
    if is_closed(old):
        return old._append(new) if old._is_like(new) else None
    return new.alias() if old.shape == (0,) and old.dtype == new.dtype else None


def is_closed(tensor: Any) -> bool:
    return isinstance(tensor, Quantized) and tensor.opened is None
