"""attn.attention for builder.py: the op itself, and the graph that defines it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np

from harness import builder, ops
from harness.builder import Value, empty, generate, literal, names, sizes_of, types, where

#: Takes a function that reads a table, then the region's floats and coordinates.
Region = Callable[..., Value]


@dataclass(frozen=True)
class Attention:
    q: Value
    k: Value
    v: Value
    scale: float
    tables: Sequence[Value]
    mask: Region
    pages: Value | None = None
    #: It gives the score, and perhaps the term of a reduction.
    score: Callable[..., Sequence[Value]] | None = None
    weight: Region | None = None
    #: Its parts before and after the norm, if it has `groups`.
    epilogue: tuple[Region, Region] | None = None
    epilogue_tables: Sequence[Value] = ()
    groups: int = 0
    rms: bool = False
    segments: Sequence[int] = ()
    #: "softmax", or else "none", "sum" or "max" for the reduction of an unnormalized op.
    kind: str = "softmax"
    dtype: str = ""

    def plain(self) -> list[Value]:
        """The output and the row statistic, from graph ops."""
        k, v = (ops.paged(x, self.pages) if self.pages else x for x in (self.k, self.v))
        widths = self.segments or [int(k.shape[-1])]
        products = [
            ops.dots(*(builder.part(x, 3, end - width, width) for x in (self.q, k)), grouped=True)
            for end, width in zip(accumulate(widths), widths, strict=True)
        ]
        sizes = sizes_of(products[0])

        def visible(region: Region, hidden: float, *matrices: Value) -> Value:
            def element(*at: Value) -> Value:
                own = region(builder.read, *(builder.read(x, *at) for x in matrices), *at)
                return where(self.mask(builder.read, *at), own, hidden)

            return generate(sizes, element)

        def yielded(position: int, hidden: float) -> Value:
            score = self.score or (lambda _, product, *at: [product])
            scaled = [ops.scale(x, self.scale) for x in products]
            return visible(lambda *arguments: score(*arguments)[position], hidden, *scaled)

        if self.kind == "softmax":
            scores = yielded(0, -np.inf)
            weights, statistic = ops.softmax(scores), ops.logsumexp(scores)
            weights = visible(self.weight, 0, weights) if self.weight else weights
        else:
            op, identity = ("maximumf", -np.inf) if self.kind == "max" else ("addf", 0)
            weights = yielded(0, 0)
            statistic = builder.reduce_rows(op, yielded(-1, identity), identity)
        # Neither this graph nor a kernel may lose weights to the range of f16.
        rounded = ops.matmul(weights, v.to("bf16") if v.dtype == "f16" else v, "f32", grouped=True)
        output = self._finish(rounded).to(self.dtype or v.dtype)
        return [output] if self.kind == "none" else [output, statistic]

    def _finish(self, rows: Value) -> Value:
        def apply(part: Region, x: Value) -> Value:
            return builder.map_elements(x, lambda *arguments: part(builder.read, *arguments))

        if not self.epilogue:
            return rows
        rows = apply(self.epilogue[0], rows)
        rows = ops.norm(rows, groups=self.groups, rms=self.rms) if self.groups else rows
        return apply(self.epilogue[1], rows)

    def _region(self, name: str, floats: int, body: Callable[..., Sequence[Value]]) -> str:
        def read(table: Value, *indices: Value | int) -> Value:
            at = [i if isinstance(i, Value) else builder.constant(i, "index") for i in indices]
            own = tables[table]
            text = f"attn.read {own}[{names(at)} : {types(at)}] {builder.CLAMP} : {own.type}"
            return Value(text, None, table.dtype, int, *at)

        leading = [Value("", None, dtype) for dtype in ["f32"] * floats + ["index"] * 4]
        captures = self.epilogue_tables if name == "epilogue" else self.tables
        tables = {x: Value("", None, f"!attn.table<{len(x.shape)}, {x.dtype}>") for x in captures}
        arguments = ", ".join(f"{x}: {x.type}" for x in [*leading, *tables.values()])
        results = body(read, *leading)
        lines = [x.text for x in builder._lineage(results) if x.text]
        lines.append(f"attn.yield {names(results)} : {types(results)}")
        return "\n    ".join([f" {name} {{ ^bb0({arguments}):", *lines]) + " }"

    def _epilogue(self, read: Region, x: Value, *at: Value) -> list[Value]:
        assert self.epilogue
        x = self.epilogue[0](read, x, *at)
        if self.groups:
            options = f"{{groups = {self.groups}, epsilon = 1.0e-5}}"
            x = x.then(f"attn.normalize {'rms' * self.rms} {x} {options}", int)
        return [self.epilogue[1](read, x, *at)]

    def fused(self) -> list[Value]:
        """The same from the op. These values have no twins."""
        inputs, rows = [self.q, self.k, self.v], sizes_of(self.q)[:-1]
        outputs = [empty([*rows, sizes_of(self.v)[-1]], self.dtype or self.v.dtype)]
        outputs += [empty(rows, "f32")] * (self.kind != "none")
        pages = [self.pages] if self.pages else []
        operands = {
            "ins": inputs,
            "pages": pages,
            "captures": self.tables,
            "epilogue_captures": self.epilogue_tables if self.epilogue else [],
            "outs": outputs,
        }
        text = "attn.attention"
        text += "".join(f" {key}({names(x)} : {types(x)})" for key, x in operands.items() if x)
        text += f" reduction {self.kind}" * (self.kind in ("sum", "max"))
        text += f" {{scale = {literal(self.scale)}" + ", unnormalized" * (self.kind != "softmax")
        if self.segments:
            text += f", segments = array<i64: {', '.join(map(str, self.segments))}>"
        text += "}"
        if self.score:
            text += self._region("score", len(self.segments) or 1, self.score)
        text += self._region("mask", 0, lambda *arguments: [self.mask(*arguments)])
        if weight := self.weight:
            text += self._region("weight", 1, lambda *arguments: [weight(*arguments)])
        if self.epilogue:
            text += self._region("epilogue", 1, self._epilogue)

        op = Value(f"{text} -> {types(outputs)}", None, "", int, *chain(*operands.values()))
        op.text = op.text.replace(" = ", f":{len(outputs)} = ", 1)
        results = [Value("", x.dims, x.dtype, int, op) for x in outputs]
        for number, result in enumerate(results):
            result.name = f"{op}#{number}"
        return results
