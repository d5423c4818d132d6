"""PyTorch's autograd over the NumPy twins of a graph.

The twins run unchanged, on arrays that pass each operation on floats to PyTorch.
"""

from unittest import mock

import numpy as np
import torch

from harness import ops, oracle
from harness.arrays import load, store
from harness.builder import INTEGERS

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
AS_ARRAY = np.asarray
NAMES = {"equal": "eq", "power": "pow", "rint": "round", "absolute": "abs"}
FOLDS = {"add": "sum", "multiply": "prod", "maximum": "amax", "minimum": "amin"}


def unwrap(x):
    if isinstance(x, tuple | list):
        return type(x)(map(unwrap, x))
    if isinstance(x, np.ndarray | np.generic):
        return torch.from_numpy(np.array(x))
    return x.tensor if isinstance(x, Traced) else x


def tensors(*operands):
    """With a Python number in the type of the others."""
    model = next(x.tensor for x in operands if isinstance(x, Traced))
    return [x if torch.is_tensor(x) else model.new_tensor(x) for x in unwrap(operands)]


def wrap(tensor):
    if not tensor.is_floating_point() and not tensor.is_complex():
        return tensor.numpy()
    if tensor.requires_grad and not tensor.is_complex():
        # What a mask hides has the gradient 0, where PyTorch computes 0 · ∞.
        tensor.register_hook(lambda g: g if g is None else g.masked_fill(g.isnan(), 0))
    return Traced(tensor)


def _method(function):
    return lambda self, *more, **named: wrap(function(self.tensor, *unwrap(more), **named))


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, tensor):
        self.tensor = tensor

    shape = property(lambda self: tuple(self.tensor.shape))
    ndim = property(lambda self: self.tensor.ndim)
    dtype = property(lambda self: self.tensor.new_empty(0).numpy().dtype)
    real = property(_method(torch.real))
    imag = property(_method(torch.imag))
    T = property(_method(torch.t))
    copy, reshape = _method(torch.clone), _method(torch.Tensor.reshape)
    detach = _method(torch.detach)
    swapaxes, repeat = _method(torch.swapaxes), _method(torch.repeat_interleave)
    transpose = _method(lambda x, order: x.permute([int(axis) for axis in order]))
    take = _method(lambda x, at, axis: x.index_select(axis, torch.tensor(at)))
    sum, __getitem__ = _method(torch.sum), _method(torch.Tensor.__getitem__)

    def __float__(self):
        return float(self.tensor.detach())

    def __setitem__(self, at, values):
        self.tensor[unwrap(at)] = unwrap(values).to(self.tensor.dtype)

    def astype(self, dtype, copy=True):
        return wrap(self.tensor.to(unwrap(np.empty(0, dtype)).dtype))

    def __array_ufunc__(self, ufunc, method, *inputs, axis=None):
        if method == "reduce":
            return wrap(getattr(torch, FOLDS[ufunc.__name__])(self.tensor, axis))
        operands = [torch.tensor(x) if isinstance(x, complex) else x for x in inputs]
        operands = tensors(*operands)
        if ufunc is np.matmul:
            common = torch.result_type(*operands)
            operands = [x.to(common) for x in operands]
        return wrap(getattr(torch, NAMES.get(ufunc.__name__, ufunc.__name__))(*operands))

    def __array_function__(self, function, types, operands, named):
        x, *others = unwrap(operands)
        match function.__name__:
            case "size":
                return x.shape[int(others[0])]
            case "full_like":
                return wrap(others[0].expand(x.shape))
            case "broadcast_to" | "reshape":
                return wrap(getattr(torch, function.__name__)(x, [int(n) for n in others[0]]))
            case "expand_dims":
                return wrap(x.reshape(np.expand_dims(np.empty(x.shape, bool), others[0]).shape))
            case "where":
                return wrap(torch.where(x, *others))
        return wrap(getattr(torch, function.__name__)(x, *others, **named))


def _rounded(x, dtype):
    """The cotangent is rounded too, on its way back."""
    return x.to(TYPES[dtype]).to(torch.float64 if dtype == "f64" else torch.float32)


def _beside(x, other):
    return x if x.dtype == np.float64 else wrap(_rounded(unwrap(x), other.dtype))


def _softmax(scores, sink=-np.inf):
    scores, sink = tensors(scores, sink)
    logits = torch.cat([scores, sink.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1)
    is_empty = (logits == -np.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(is_empty, 0)
    lse = logits.logsumexp(-1, keepdim=True).masked_fill(is_empty, -np.inf)
    return wrap(logits.softmax(-1).masked_fill(is_empty, 0)[..., :-1]), wrap(lse[..., 0])


def _as_array(x, *more, **named):
    return x if isinstance(x, Traced) else AS_ARRAY(x, *more, **named)


def find_gradients(results, cotangents, given, wrt, exact):
    """In float64 if `exact`, else with each op and its gradient rounded to the op's type."""
    known = {}

    def find(x):
        if x not in known:
            twin = _as_array if x.twin is AS_ARRAY else x.twin
            value = given[x.key] if x.key in given else twin(*map(find, x.operands))
            if not x.is_float:
                value = value.tensor.detach() if isinstance(value, Traced) else value
                known[x] = AS_ARRAY(value).astype(INTEGERS[x.dtype])
                return known[x]
            value = unwrap(value if isinstance(value, Traced) else load(AS_ARRAY(value)))
            if x in wrt:
                value = leaves[x] = value.double().requires_grad_()
            known[x] = wrap(_rounded(value, "f64" if exact else x.dtype).clone())
        return known[x]

    leaves = {}
    with (
        mock.patch.object(np, "asarray", _as_array),
        mock.patch.object(oracle, "softmax", _softmax),
        mock.patch.object(ops, "_beside", _beside),
        np.errstate(all="ignore"),
    ):
        outputs = [find(x).tensor for x in results]
        for x in wrt:
            find(x)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if output.requires_grad:
            output.backward(unwrap(load(cotangent)).to(output.dtype), retain_graph=True)
    return [
        np.zeros(leaves[x].shape) if leaves[x].grad is None else leaves[x].grad.numpy() for x in wrt
    ]


def run_passes(passes, values, results, arrays, rng, threads, arrange=lambda rng, x: x):
    """Gives the results and, for each float input, three gradients: ours, exact and unfused."""
    wrt = [x for x in values if x.is_float]
    inputs = [arrange(rng, arrays[x.key]) for x in values]
    outputs, saved = passes.forward(inputs, threads[0])
    cotangents = [
        store(rng.standard_normal(y.shape), x.dtype) for x, y in zip(results, outputs, strict=True)
    ]
    inputs += [arrange(rng, x) for x in [*saved, *cotangents]]
    spread = rng.random() < 0.2
    first, *others = (passes.backward(inputs, len(wrt), count, spread) for count in threads)
    for other in others:
        assert [x.tobytes() for x in first] == [x.tobytes() for x in other], "the bits vary"
    expected = [find_gradients(results, cotangents, arrays, wrt, exact) for exact in (True, False)]
    cases = zip(first, *expected, strict=True)
    return outputs, {x.key: tuple(map(np.asarray, y)) for x, y in zip(wrt, cases, strict=True)}
