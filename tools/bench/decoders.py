"""Language models with random quantised weights: as ONNX files spell them, and in float64."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from harness.arrays import Array

MICROSOFT, EPSILON, MOST_TOKENS = "com.microsoft", 1e-5, 512


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head: int
    #: With none, floats go in and come out. The embedding is tied to the last projection.
    vocabulary: int = 0


@dataclass(frozen=True)
class Format:
    bits: int
    #: With none, each column has one scale, and DynamicQuantizeLinear rounds the input.
    block: int = 0
    has_zeros: bool = False


class Matrix:
    """`[columns, depth]` weights, which are `(codes - zeros) * scales`."""

    def __init__(self, rng: np.random.Generator, kind: Format, columns: int, depth: int) -> None:
        block, middle = kind.block or depth, 1 << (kind.bits - 1)
        grid = (columns, depth // block, 1)
        # ONNX Runtime's products of bytes saturate on AVX2 if the weights have all 8 bits.
        reach = middle if kind.block else middle // 2
        self.codes = rng.integers(middle - reach + 1, middle + reach, (*grid[:2], block), np.uint8)
        self.zeros = rng.integers(-1, 2, grid) * kind.has_zeros + middle
        self.scales = (rng.uniform(1, 2, grid) / reach / depth**0.5).astype(np.float32)

    def floats(self, rows: Any = slice(None)) -> Array:
        weights = self.codes[rows].astype(np.float64)
        weights -= self.zeros[rows]
        weights *= self.scales[rows]
        return np.asarray(weights.reshape(len(weights), -1))


def _pack(numbers: Array, bits: int) -> Array:
    numbers = numbers.astype(np.uint8)
    if bits == 8:
        return numbers
    numbers = np.pad(numbers, [*[(0, 0)] * (numbers.ndim - 1), (0, numbers.shape[-1] % 2)])
    return np.asarray(numbers[..., ::2] | numbers[..., 1::2] << 4)


def _normalize(x: Array) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON))


class Decoder:
    def __init__(self, sizes: Sizes, kind: Format) -> None:
        self.sizes, self.kind, rng = sizes, kind, np.random.default_rng(0)
        width, hidden = sizes.width, sizes.hidden
        queries, keys = sizes.heads * sizes.head, sizes.key_heads * sizes.head
        shapes = {"q": (queries, width), "k": (keys, width), "v": (keys, width)}
        shapes |= {"o": (width, queries), "gate": (hidden, width), "up": (hidden, width)}
        shapes |= {"down": (width, hidden)}
        shapes = {f"{name}{i}": s for i in range(sizes.layers) for name, s in shapes.items()}
        if sizes.vocabulary:
            shapes["head"] = (sizes.vocabulary, width)
        self.matrices = {name: Matrix(rng, kind, *shape) for name, shape in shapes.items()}
        angles = np.outer(np.arange(MOST_TOKENS), 1e4 ** -np.linspace(0, 1, sizes.head // 2))
        self.cos, self.sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        self.input = (
            rng.integers(0, sizes.vocabulary, MOST_TOKENS)
            if sizes.vocabulary
            else rng.standard_normal((MOST_TOKENS, width), np.float32)
        )

    def inputs(self, tokens: int) -> dict[str, Array]:
        """In the order in which the model takes them. The cache is empty."""
        lengths = {"last": np.array([tokens - 1], np.int32), "total": np.array(tokens, np.int32)}
        return {"x": self.input[None, :tokens], **lengths}

    def _attend(self, q: Array, k: Array, v: Array) -> Array:
        tokens, group = len(q), self.sizes.heads // self.sizes.key_heads
        q, k, v = (x.reshape(tokens, -1, self.sizes.head).swapaxes(0, 1) for x in (q, k, v))
        cos, sin = self.cos[:tokens], self.sin[:tokens]
        q, k = (
            np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)
            for low, high in (np.split(x, 2, -1) for x in (q, k))
        )
        scores = q @ k.repeat(group, 0).swapaxes(1, 2) / self.sizes.head**0.5
        weights = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        heads = weights @ v.repeat(group, 0) / weights.sum(-1, keepdims=True)
        return np.asarray(heads.swapaxes(0, 1).reshape(tokens, -1))

    def evaluate(self, tokens: int) -> Array:
        """With no rounding of any input. Its first rows are the result for fewer tokens."""

        def project(x: Array, name: str) -> Array:
            return np.asarray(x @ self.matrices[name].floats().T)

        given = self.input[:tokens]
        x = self.matrices["head"].floats(given) if given.ndim == 1 else given.astype(np.float64)
        for i in range(self.sizes.layers):
            heads = self._attend(*(project(_normalize(x), f"{name}{i}") for name in "qkv"))
            x = x + project(heads, f"o{i}")
            gate, up = (project(_normalize(x), f"{name}{i}") for name in ("gate", "up"))
            x = x + project(gate / (1 + np.exp(-gate)) * up, f"down{i}")
        return project(_normalize(x), "head") if self.sizes.vocabulary else _normalize(x)

    def serialize(self, level: int) -> bytes:
        """`level` is MatMulNBits' `accuracy_level`."""
        return _Writer(self, level).write()


class _Writer:
    def __init__(self, decoder: Decoder, level: int) -> None:
        self.decoder, self.level = decoder, level
        self.nodes: list[Any] = []
        self.arrays = {"cos": decoder.cos, "sin": decoder.sin}
        self.arrays["ones"] = np.ones(decoder.sizes.width, np.float32)
        self.rounded: dict[str, list[str]] = {}

    def add(self, op: str, *inputs: str, results: int = 1, **attributes: Any) -> list[str]:
        names = [f"{op}{len(self.nodes)}_{i}" for i in range(results)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names

    def store(self, name: str) -> list[str]:
        matrix, kind = self.decoder.matrices[name], self.decoder.kind
        parts = {name: _pack(matrix.codes, kind.bits), f"{name}_scales": matrix.scales[..., 0]}
        if kind.has_zeros:
            parts[f"{name}_zeros"] = _pack(matrix.zeros[..., 0], kind.bits)
        self.arrays |= parts
        return list(parts)

    def project(self, x: str, name: str) -> str:
        matrix, kind = self.decoder.matrices[name], self.decoder.kind
        columns, depth = len(matrix.codes), matrix.codes[0].size
        if kind.block:
            sizes = {"K": depth, "N": columns, "bits": kind.bits, "block_size": kind.block}
            how: Any = {"domain": MICROSOFT, "accuracy_level": self.level}
            return self.add("MatMulNBits", x, *self.store(name), **sizes, **how)[0]
        self.arrays[name] = (matrix.codes[:, 0].T ^ 128).view(np.int8)
        self.arrays[f"{name}_zeros"] = (matrix.zeros.ravel() - 128).astype(np.int8)
        self.arrays[f"{name}_scales"] = matrix.scales.ravel()
        if x not in self.rounded:
            self.rounded[x] = self.add("DynamicQuantizeLinear", x, results=3)
        numbers, scale, zero = self.rounded[x]
        sums = self.add("MatMulInteger", numbers, name, zero, f"{name}_zeros")
        floats = self.add("Cast", *sums, to=TensorProto.FLOAT)
        return self.add("Mul", *floats, *self.add("Mul", scale, f"{name}_scales"))[0]

    def embed(self) -> str:
        sizes, kind = self.decoder.sizes, self.decoder.kind
        codes, *rest = self.store("head")
        self.arrays["rows"] = np.array([sizes.vocabulary, -1])
        table = self.add("Reshape", codes, "rows")
        how: Any = {"domain": MICROSOFT, "bits": kind.bits, "block_size": kind.block}
        return self.add("GatherBlockQuantized", *table, "x", *rest, **how)[0]

    def add_and_normalize(self, x: str, y: str) -> tuple[str, str]:
        op, how = "SkipSimplifiedLayerNormalization", {"domain": MICROSOFT, "epsilon": EPSILON}
        normal, _, _, total = self.add(op, x, y, "ones", results=4, **how)
        self.nodes[-1].output[1:3] = ["", ""]
        return total, normal

    def write(self) -> bytes:
        sizes = self.decoder.sizes
        x = self.embed() if sizes.vocabulary else "x"
        (normal,) = self.add("SimplifiedLayerNormalization", x, "ones", epsilon=EPSILON)
        heads = {"num_heads": sizes.heads, "kv_num_heads": sizes.key_heads, "do_rotary": 1}
        for i in range(sizes.layers):
            operands = [self.project(normal, f"{name}{i}") for name in "qkv"]
            operands += ["", "", "last", "total", "cos", "sin"]
            mixed = self.add("GroupQueryAttention", *operands, results=3, domain=MICROSOFT, **heads)
            x, normal = self.add_and_normalize(x, self.project(mixed[0], f"o{i}"))
            gate, up = (self.project(normal, f"{name}{i}") for name in ("gate", "up"))
            (hidden,) = self.add("Mul", *self.add("Mul", gate, *self.add("Sigmoid", gate)), up)
            x, normal = self.add_and_normalize(x, self.project(hidden, f"down{i}"))
        result = self.project(normal, "head") if sizes.vocabulary else normal

        describe, given = helper.make_tensor_value_info, self.decoder.inputs(1)
        shapes = {name: list(array.shape) for name, array in given.items()}
        shapes["x"][1] = "tokens"
        inputs = [
            describe(name, helper.np_dtype_to_tensor_dtype(array.dtype), shapes[name])
            for name, array in given.items()
        ]
        output = describe(result, TensorProto.FLOAT, [1, "tokens", sizes.vocabulary or sizes.width])
        weights = [numpy_helper.from_array(array, name) for name, array in self.arrays.items()]
        graph = helper.make_graph(self.nodes, "model", inputs, [output], weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
        return bytes(
            helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        )
