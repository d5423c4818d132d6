"""One call of a kernel on NumPy arrays, with their strides kept."""

from collections.abc import Sequence

import numpy as np

from harness import abi
from harness.arrays import Array
from harness.devices import Device

POISON = b"\xff"  # NaN in every floating-point type
GUARD_BYTES = 256
SPARSE_STRIDE_BYTES = 1 << 28


def _extent(array: Array) -> tuple[int, int]:
    """The range of byte offsets, from the first element, that an array touches."""
    if array.size == 0:
        return 0, 0
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + array.itemsize


def _copy(device: Device, address: int, array: Array) -> None:
    """Lays an array out by its own strides, with poison in the gaps."""
    low, high = _extent(array)
    if high - low > SPARSE_STRIDE_BYTES + array.nbytes:
        axis = int(np.argmax(np.multiply(array.shape, array.strides) - array.strides))
        for index, part in enumerate(np.moveaxis(array, axis, 0)):
            _copy(device, address + index * array.strides[axis], part)
    elif array.size:
        image = bytearray(POISON * (high - low))
        np.ndarray(array.shape, array.dtype, image, -low, array.strides)[...] = array
        device.write(address + low, bytes(image))


def _describe(address: int, array: Array) -> abi.Tensor:
    strides = [step // array.itemsize for step in array.strides]
    return abi.describe(address, array.dtype, array.shape, strides)


def upload(device: Device, array: Array) -> abi.Tensor:
    if array.ndim == 0 and device.separate_scalars:
        return _describe(array.ctypes.data, array)
    low, high = _extent(array)
    # A view that starts off its parent's alignment keeps that offset.
    skew = array.ctypes.data % 16 if low == 0 and array.size else 0
    address = device.allocate(high - low + skew) - low + skew
    _copy(device, address, array)
    return _describe(address, array)


class Output:
    """A poisoned result between two guards. `spread` leaves gaps in its rows."""

    def __init__(self, device: Device, shape: abi.Tensor, spread: bool) -> None:
        self._device = device
        dense = np.empty(shape.shape, abi.DTYPES[shape.dtype])
        self._layout = np.stack([dense, dense], axis=-1)[..., 0] if spread else dense
        self._size = _extent(self._layout)[1] + 2 * GUARD_BYTES
        self._address = device.allocate(self._size)
        self.tensor = _describe(self._address + GUARD_BYTES, self._layout)

    def poison(self) -> None:
        self._device.write(self._address, POISON * self._size)

    def fetch(self) -> Array:
        image = bytearray(self._device.read(self._address, self._size))
        layout = self._layout
        view: Array = np.ndarray(layout.shape, layout.dtype, image, GUARD_BYTES, layout.strides)
        result = view.copy()
        view.view(f"i{layout.itemsize}")[...] = -1
        if image != POISON * self._size:
            raise AssertionError("the kernel wrote outside its output")
        return result


class Call:
    """Inputs and outputs on a device. Use it inside the device's `scope`."""

    def __init__(
        self,
        device: Device,
        library: str,
        entry: str,
        inputs: Sequence[Array],
        results: int,
        spread: bool = False,
    ) -> None:
        self._device, self._library, self._entry = device, library, entry
        self._inputs = inputs  # descriptors of scalars point into these
        described = [upload(device, array) for array in inputs]
        shapes = [abi.Tensor() for _ in range(results)]
        device.call(library, f"{entry}_shapes", [*described, *shapes])
        self._outputs = [Output(device, shape, spread) for shape in shapes]
        self.tensors = [*described, *(output.tensor for output in self._outputs)]

    def poison(self) -> None:
        for output in self._outputs:
            output.poison()

    def fetch(self) -> list[Array]:
        return [output.fetch() for output in self._outputs]

    def run(self, threads: int = 0) -> list[Array]:
        self.poison()
        self._device.call(self._library, self._entry, [abi.Context(threads), *self.tensors])
        self._device.call(self._library, f"{self._entry}_status", [abi.Context()])
        return self.fetch()
