"""Runs a drop-in on libcuda.so.1, which may be the simulator, for tensors on the host."""

import torch
from device_arrays import CUDA, Head, capsule_pointer, device

import attnc


class DeviceTensor:
    def __init__(self, tensor):
        self.host = tensor.clone(memory_format=torch.contiguous_format)
        self.bytes = self.host.flatten().view(torch.uint8).numpy()
        self.address = device.allocate(self.bytes.nbytes)
        device.write(self.address, self.bytes.tobytes())

    def __dlpack__(self):
        capsule = self.host.__dlpack__()
        head = Head.from_address(capsule_pointer(capsule, b"dltensor"))
        head.data, head.kind = self.address, CUDA
        return capsule

    def read(self):
        device.synchronize()
        self.bytes[:] = bytearray(device.read(self.address, self.bytes.nbytes))
        return self.host


def compile_for(chip, compile=attnc.compile):
    """A stand-in for `attnc.compile`."""

    def compile_for_chip(graph, target):
        kernel = compile(graph, target=chip)

        def run(*inputs, out):
            results = [DeviceTensor(x) for x in out]
            pairs = zip(inputs, kernel.inputs, strict=True)
            kernel(*[x if input.is_scalar else DeviceTensor(x) for x, input in pairs], out=results)
            for tensor, result in zip(out, results, strict=True):
                tensor.copy_(result.read())

        return run

    return compile_for_chip
