"""Builds a graph twice at once: as MLIR, and as NumPy that shares nothing with the compiler."""

from dataclasses import dataclass

import numpy as np

from harness.arrays import load, store
from harness.graphs import Graph

FLOATS = ("f16", "bf16", "f32")


@dataclass(frozen=True)
class Value:
    name: str
    #: Numbers, and the names of dynamic sizes. None for a scalar.
    dims: tuple | None
    dtype: str

    @property
    def type(self):
        if self.dims is None:
            return self.dtype
        sizes = ("?" if isinstance(size, str) else str(size) for size in self.dims)
        return f"tensor<{'x'.join([*sizes, self.dtype])}>"


def swap(x):
    return x.swapaxes(-1, -2)


def ages(scores, alignment="top_left"):
    queries, keys = scores.shape[-2:]
    offset = keys - queries if alignment == "bottom_right" else 0
    return np.arange(queries)[:, None] + offset - np.arange(keys)


def log_sum_exp(scores, sink=-np.inf):
    peak = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    peak = np.where(peak == -np.inf, 0, peak)
    return peak + np.log(np.exp(scores - peak).sum(-1, keepdims=True) + np.exp(sink - peak))


class Builder:
    def __init__(self):
        self.lines, self.steps, self.inputs = [], [], {}

    def input(self, dims, dtype, draw):
        """`draw` takes a generator and a shape."""
        value = Value(f"%in{len(self.inputs)}", dims, dtype)
        self.inputs[value] = draw
        return value

    def op(self, text, dims, dtype, function, *operands):
        """In `text`, {0.name} and {0.type} are the first operand's, and {r} the result's type."""
        value = Value(f"%{len(self.lines)}", dims if dims is None else tuple(dims), dtype)
        self.lines.append(f"{value.name} = {text.format(*operands, r=value.type)}")
        self.steps.append((value, function, operands))
        return value

    def graph(self, name, results, fuses):
        arguments = ", ".join(f"{x.name}: {x.type}" for x in self.inputs)
        names, types = (", ".join(getattr(x, key) for x in results) for key in ("name", "type"))
        lines = [f"func.func @f({arguments}) -> ({types}) {{", *self.lines]
        return Graph(name, "\n  ".join([*lines, f"return {names} : {types}"]) + "\n}\n", fuses)

    def evaluate(self, arrays, results, exact):
        """In float64 if `exact`, else with each op rounded to its type."""
        real = np.float64 if exact else np.float32
        known = {
            x: load(array).astype(real) if x.dtype in FLOATS else array
            for x, array in zip(self.inputs, arrays, strict=True)
        }
        with np.errstate(all="ignore"):
            for value, function, operands in self.steps:
                result = np.asarray(function(*(known[x] for x in operands)))
                if value.dtype in FLOATS:
                    result = (result if exact else load(store(result, value.dtype))).astype(real)
                known[value] = result
        return [known[x] for x in results]

    # Upstream ops

    def constant(self, array, dtype):
        data = store(array, dtype)
        text = f'arith.constant dense<"0x{data.tobytes().hex()}"> : {{r}}'
        return self.op(text, array.shape, dtype, lambda: load(data))

    def size(self, x, axis):
        at = self.op(f"arith.constant {axis} : index", None, "index", lambda: axis)
        return self.op("tensor.dim {0.name}, {1.name} : {0.type}", None, "index", np.size, x, at)

    def _dynamic_sizes(self, x, axes):
        return ", ".join(self.size(x, i).name for i in axes if isinstance(x.dims[i], str))

    def transpose(self, x, order):
        dims = [x.dims[i] for i in order]
        empty = self.op(
            f"tensor.empty({self._dynamic_sizes(x, order)}) : {{r}}", dims, x.dtype, int
        )
        text = "linalg.transpose ins({0.name} : {0.type}) outs({1.name} : {r})"
        text += f" permutation = {list(order)}"
        return self.op(text, dims, x.dtype, lambda a, _: a.transpose(order), x, empty)

    def columns(self, x, first, count):
        *rows, _ = x.dims
        sizes = [self.size(x, i).name if isinstance(n, str) else str(n) for i, n in enumerate(rows)]
        text = f"tensor.extract_slice {{0.name}}{[0] * len(rows) + [first]}"
        text += f" [{', '.join([*sizes, str(count)])}] {[1] * len(x.dims)} : {{0.type}} to {{r}}"
        return self.op(text, [*rows, count], x.dtype, lambda a: a[..., first : first + count], x)

    def unary(self, op, function, x):
        return self.op(op + " {0.name} : {r}", x.dims, x.dtype, function, x)

    def binary(self, op, function, x, y):
        return self.op(op + " {0.name}, {1.name} : {r}", x.dims, x.dtype, function, x, y)

    def convert(self, x, dtype):
        if x.dtype == dtype:
            return x
        op = "arith.extf" if dtype == "f32" else "arith.truncf"
        return self.op(op + " {0.name} : {0.type} to {r}", x.dims, dtype, np.asarray, x)

    def generate(self, scores, body, dtype, function, *operands):
        """A matrix that `body` makes from the query %i, the key %j, and %age, which is %i - %j."""
        rank = len(scores.dims)
        text = f"tensor.generate {self._dynamic_sizes(scores, [rank - 2, rank - 1])} {{{{"
        text += f" ^bb0(%i: index, %j: index): %age = arith.subi %i, %j : index {body}"
        text += f" tensor.yield %element : {dtype} }}}} : {{r}}"

        def evaluate(s, *others):
            return function(*np.indices(s.shape[-2:]), *others)

        return self.op(text, scores.dims[-2:], dtype, evaluate, scores, *operands)

    def zero_unless(self, x, keep):
        loops = [f"d{i}" for i in range(len(x.dims))]
        lined_up = zip(keep.dims, loops[len(loops) - len(keep.dims) :], strict=True)
        own = ["0" if size == 1 else loop for size, loop in lined_up]
        maps = [f"affine_map<({', '.join(loops)}) -> ({', '.join(at)})>" for at in (own, loops)]
        kinds = ", ".join(['"parallel"'] * len(loops))
        text = f"linalg.generic {{{{indexing_maps = [{', '.join(maps)}],"
        text += f" iterator_types = [{kinds}]}}}}"
        text += " ins({1.name} : {1.type}) outs({0.name} : {r}) {{"
        text += f" ^bb0(%keep: i1, %own: {x.dtype}): %zero = arith.constant 0.0 : {x.dtype}"
        text += f" %element = arith.select %keep, %own, %zero : {x.dtype}"
        text += f" linalg.yield %element : {x.dtype} }}}} -> {{r}}"
        return self.like_first(text, lambda a, k: np.where(k, a, 0), x, keep)

    # Attention

    def matmul(self, x, y, dtype, transposed=False, grouped=False):
        def multiply(a, b):
            if grouped:
                b = b.repeat(a.shape[-3] // b.shape[-3], -3)
            return a @ (swap(b) if transposed else b)

        flags = "transpose_rhs " * transposed + "grouped" * grouped
        text = f"attn.matmul {{0.name}}, {{1.name}} {flags} : ({{0.type}}, {{1.type}}) -> {{r}}"
        return self.op(text, [*x.dims[:-1], y.dims[-1 - transposed]], dtype, multiply, x, y)

    def scale(self, x, factor):
        if isinstance(factor, Value):
            return self.like_first("attn.scale {0.name} by {1.name} : {r}", np.multiply, x, factor)
        text = f"attn.scale {{0.name}} by {factor:.6e} : {{r}}"
        return self.like_first(text, lambda a: a * float(f"{factor:.6e}"), x)

    def like_first(self, text, function, x, *others):
        """An op whose result has the type of its first operand."""
        return self.op(text, x.dims, x.dtype, function, x, *others)

    def causal(self, x, rule):
        if isinstance(rule, Value):
            text = "attn.mask {0.name} causal offset {1.name} : {r}"
            return self.like_first(text, lambda s, n: np.where(ages(s) >= -n, s, -np.inf), x, rule)
        text = f"attn.mask {{0.name}} causal {rule} : {{r}}"
        return self.like_first(text, lambda s: np.where(ages(s, rule) >= 0, s, -np.inf), x)

    def mask(self, x, rule):
        selects = rule.dtype == "i1"
        text = (
            f"attn.mask {{0.name}} {'where' if selects else 'add'} {{1.name}} : {{r}}, {{1.type}}"
        )
        function = (lambda s, keep: np.where(keep, s, -np.inf)) if selects else np.add
        return self.like_first(text, function, x, rule)

    def softmax(self, x, *sink):
        def weigh(scores, *logits):
            total = log_sum_exp(scores, *(logit[..., None, None] for logit in logits))
            return np.exp(scores - np.where(total == -np.inf, 0, total))

        text = " sink {1.name} : {r}, {1.type}" if sink else " : {r}"
        return self.like_first("attn.softmax {0.name}" + text, weigh, x, *sink)

    def logsumexp(self, x):
        text = "attn.logsumexp {0.name} : {0.type} -> {r}"
        return self.op(text, x.dims[:-1], "f32", lambda s: log_sum_exp(s)[..., 0], x)

    # Layers

    def linear(self, x, weight, transposed, *bias):
        def project(a, w, b=0):
            return a @ (w if transposed else w.T) + b

        operands = (x, weight, *bias)
        names, types = (", ".join(getattr(v, key) for v in operands) for key in ("name", "type"))
        text = f"attn.linear {names} {'transposed' * transposed} : ({types}) -> {{r}}"
        return self.op(text, [*x.dims[:-1], weight.dims[transposed]], x.dtype, project, *operands)

    def split_heads(self, x, heads):
        *batch, tokens, width = x.dims

        def split(a):
            return a.reshape(*a.shape[:-1], heads, width // heads).swapaxes(-2, -3)

        text = f"attn.split_heads {{0.name}} into {heads} : {{0.type}} -> {{r}}"
        return self.op(text, [*batch, heads, tokens, width // heads], x.dtype, split, x)

    def concat_heads(self, x):
        *batch, heads, tokens, width = x.dims

        def join(a):
            return a.swapaxes(-2, -3).reshape(*a.shape[:-3], a.shape[-2], heads * width)

        text = "attn.concat_heads {0.name} : {0.type} -> {r}"
        return self.op(text, [*batch, tokens, heads * width], x.dtype, join, x)

    def rope(self, x, pairing, width, past):
        half = np.arange(width // 2)
        pair = (2 * half, 2 * half + 1) if pairing == "interleaved" else (half, half + width // 2)

        def rotate(a, first):
            angles = np.outer(first + np.arange(a.shape[-2]), 1e4 ** (-2 * half / width))
            turned = (a[..., pair[0]] + 1j * a[..., pair[1]]) * np.exp(1j * angles)
            result = a.copy()
            result[..., pair[0]], result[..., pair[1]] = turned.real, turned.imag
            return result

        text = (
            f"attn.rope {{0.name}} {pairing} at({{1.name}} : index) {{{{width = {width}}}}} : {{r}}"
        )
        return self.like_first(text, rotate, x, past)

    def append(self, rows, cache, at):
        def write(old, new, first):
            result = old.copy()
            for sequence in np.ndindex(first.shape):
                start = first[sequence]
                result[sequence][..., start : start + new.shape[-2], :] = new[sequence]
            return result

        text = "attn.append {1.name} to {0.name} at({2.name} : {2.type}) : {1.type}, {r}"
        return self.like_first(text, write, cache, rows, at)

    def paged(self, cache, table):
        def gather(pages, numbers):
            found = pages[numbers].swapaxes(1, 2)
            return found.reshape(
                *found.shape[:2], numbers.shape[1] * pages.shape[2], pages.shape[3]
            )

        text = "attn.paged {0.name}, {1.name} : ({0.type}, {1.type}) -> {r}"
        dims = [table.dims[0], cache.dims[1], "paged", cache.dims[3]]
        return self.op(text, dims, cache.dtype, gather, cache, table)

    def norm(self, x, groups, rms, *weight):
        def normalize(a, factor=1):
            parts = a.reshape(*a.shape[:-1], groups, a.shape[-1] // groups)
            parts = parts if rms else parts - parts.mean(-1, keepdims=True)
            parts = parts / np.sqrt((parts * parts).mean(-1, keepdims=True) + 0.25)
            return parts.reshape(a.shape) * factor

        text = f"attn.group_norm {'rms' * rms} {{0.name}} axes [{len(x.dims) - 1}] groups {groups}"
        text += " weight({1.name} : {1.type})" * len(weight) + " {{epsilon = 0.25}} : {r}"
        return self.like_first(text, normalize, x, *weight)

    # Retention

    def decay(self, x, gamma, alignment):
        def weigh(scores, rate):
            age = ages(scores, alignment)
            return np.where(age >= 0, scores * rate[..., None, None] ** age.clip(0), 0)

        text = f"attn.decay {{0.name}} by {{1.name}} causal {alignment} : {{r}}, {{1.type}}"
        return self.like_first(text, weigh, x, gamma)

    def read_state(self, q, state, gamma):
        def read(a, s, rate):
            return a @ s * rate[..., None, None] ** np.arange(1, a.shape[-2] + 1)[:, None]

        text = "attn.read_state {0.name}, {1.name} by {2.name}"
        text += " : ({0.type}, {1.type}, {2.type}) -> {r}"
        return self.op(text, [*q.dims[:-1], state.dims[-1]], q.dtype, read, q, state, gamma)

    def update_state(self, k, v, gamma, state):
        def update(s, a, b, rate):
            rate, count = rate[..., None, None], a.shape[-2]
            return s * rate**count + swap(a * rate ** np.arange(count)[::-1, None]) @ b

        text = "attn.update_state {1.name}, {2.name} by {3.name} from {0.name}"
        text += " : ({1.type}, {2.type}, {3.type}, {0.type}) -> {r}"
        return self.like_first(text, update, state, k, v, gamma)
