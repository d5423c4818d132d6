"""attn.attention_backward against its equations in NumPy, with derivatives written by hand."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

import numpy as np

from harness import builder
from harness.arrays import EPSILON, Array, load, store
from harness.builder import Value, argument, call, empty, names, sizes_of, types, where
from harness.graphs import Graph, scale_for
from harness.oracle import softmax
from harness.problems import Check, Problem
from harness.sampling import Sampler, Shape, lay_out

LOWEST = float(np.finfo(np.float32).min)
ZERO = builder.constant(0, "index")


class Pair:
    """What the regions take. `add` is attn.accumulate, into the gradient of a table."""

    def __init__(self, segments: int, tables: Mapping[str, Value]) -> None:
        self.products = [builder.named(f"x{n}", None, "f32") for n in range(segments)]
        self.ds, self.p, self.dw = (builder.named(x, None, "f32") for x in ("ds", "p", "dw"))
        self.b, self.h, self.i, self.j = self.at = [builder.named(x, None, "index") for x in "bhij"]
        self.x, self.tables = self.products[0], tables
        self.terms: list[tuple[str, Value, Sequence[Value]]] = []

    def read(self, name: str, *at: Value) -> Value:
        table = self.tables[name]
        element = builder.read(table, *at)
        element.text = f"{element} = attn.read {table}_[{names(at)}{' : ' * bool(at)}{types(at)}]"
        element.text += f" {builder.CLAMP} : {_table_type(table)}"
        return element

    def add(self, name: str, term: Value, *at: Value) -> None:
        self.terms.append((name, term, at))


def _table_type(table: Value) -> str:
    return f"!attn.table<{len(table.shape)}, {table.dtype}>"


@dataclass(frozen=True)
class Case:
    name: str
    mask: Callable[[Pair], Value] | None = None
    score: Callable[[Pair], Value] | None = None
    #: What the softmax's weight is multiplied by.
    gate: Callable[[Pair], Value] | None = None
    derivative: Callable[[Pair], Sequence[Value]] | None = None
    #: The type of each table, and how to draw it.
    tables: Mapping[str, tuple[str, Callable[[Sampler, Shape], Array]]] = field(
        default_factory=dict
    )
    segments: Sequence[int] = ()
    unnormalized: bool = False
    wanted: str = "qkv"
    #: The table that says which keys are real. The others hold NaN.
    real: str = ""
    #: What Q is multiplied by.
    spread: float = 1


class Backward:
    """A forward pass for the statistics, and then the backward pass."""

    def __init__(self, case: Case, dtype: str, dk: int, dv: int) -> None:
        self.case, self.dtype, self.dk, self.dv = case, dtype, dk, dv
        widths = {"q": dk, "k": dk, "v": dv, "do": dv}
        self.inputs = {x: argument(x, f"?x?x?x{n}x{dtype}") for x, n in widths.items()}
        self.inputs["delta"] = argument("delta", "?x?x?xf32")
        self.tables = {x: argument(x, of_type) for x, (of_type, _) in case.tables.items()}
        for table in self.tables.values():
            table.dims = table.shape
        self.pair = pair = Pair(len(case.segments) or 1, self.tables)
        self.mask, self.score, self.gate = (
            region and region(pair) for region in (case.mask, case.score, case.gate)
        )
        self.dx = case.derivative(pair) if case.derivative else [pair.ds]
        self.summed = list(dict.fromkeys(name for name, *_ in pair.terms))

    def _region(self, name: str, floats: Sequence[Value], results: Sequence[Value]) -> str:
        arguments = [f"{x}: {x.type}" for x in [*floats, *self.pair.at]]
        arguments += [f"{x}_: {_table_type(x)}" for x in self.tables.values()]
        terms = self.pair.terms if name == "derivative" else []
        needed = [*results, *(x for _, term, at in terms for x in (term, *at))]
        lines = [x.text for x in builder._lineage(needed) if x.text]
        for table, term, at in terms:
            indices = f"{names(at)} : {types(at)}" * bool(at)
            lines.append(f"attn.accumulate {term} into {self.summed.index(table)}[{indices}]")
        lines.append(f"attn.yield {names(results)} : {types(results)}")
        return "\n    ".join([f" {name} {{ ^bb0({', '.join(arguments)}):", *lines]) + " }"

    def graph(self) -> Graph:
        case, pair, x = self.case, self.pair, self.inputs

        def op(name: str, operands: Mapping[str, Sequence[Value]], results: str) -> Value:
            text = "".join(f" {key}({names(v)} : {types(v)})" for key, v in operands.items() if v)
            text += f" {{scale = {builder.literal(scale_for(self.dk))}"
            text += f", segments = array<i64: {str(list(case.segments))[1:-1]}>" * (
                len(self.dx) > 1
            )
            text += "}" + (self._region("score", pair.products, [self.score]) if self.score else "")
            text += self._region("mask", [], [self.mask]) if self.mask else ""
            text += self._region("weight", [pair.p], [pair.p * self.gate]) if self.gate else ""
            inputs = [value for group in operands.values() for value in group]
            return Value(f"attn.{name}{text}{results}", None, "", int, *inputs)

        def results_of(made: Value, outputs: Sequence[Value]) -> list[Value]:
            made.text = f"{made.text.replace(' = ', f':{len(outputs)} = ', 1)} -> {types(outputs)}"
            results = [Value("", output.dims, output.dtype, int, made) for output in outputs]
            for number, result in enumerate(results):
                result.name = f"{made}#{number}"
            return results

        def like(model: Value) -> Value:
            return empty(sizes_of(model), model.dtype)

        matrices, tables = [x["q"], x["k"], x["v"]], list(self.tables.values())
        statistics = []
        if not case.unnormalized:
            outputs = [like(x["do"]), like(x["delta"]), like(x["delta"])]
            forward = op("attention", {"ins": matrices, "captures": tables, "outs": outputs}, "")
            statistics = [*results_of(forward, outputs)[1:], x["delta"]]
        gradients = {f"d{name}": [like(x[name])] for name in case.wanted}
        gradients["sums"] = [like(self.tables[name]) for name in self.summed]
        floats = [*pair.products, pair.ds, pair.p, pair.dw]
        backward = op(
            "attention_backward",
            {"ins": [*matrices, x["do"]], "statistics": statistics, "captures": tables} | gradients,
            self._region("derivative", floats, self.dx) if case.derivative else "",
        )
        results = results_of(backward, [g for group in gradients.values() for g in group])
        name = f"{case.name}-{self.dtype}-d{self.dk}v{self.dv}"
        return Graph(name, builder.write("f", [*x.values(), *tables], results))

    def solve(self, inputs: Mapping[str, Array], exact: bool) -> tuple[Array, list[Array]]:
        """dO · O, and the gradients. Unless `exact`, they are rounded as unfused ops round."""

        def rounded(x: Array, dtype: str = self.dtype) -> Array:
            return x if exact else load(store(x, dtype)).astype(np.float32)

        def evaluate(*values: Value) -> list[Array]:
            return [np.broadcast_to(x, shape) for x in builder.evaluate(values, given, exact)]

        def spread(name: str) -> Array:
            x = np.nan_to_num(load(inputs[name]).astype(np.float64 if exact else np.float32))
            return np.asarray(x.repeat(shape[0] // len(x), 0).repeat(shape[1] // x.shape[1], 1))

        def gather(name: str, x: Array) -> Array:
            batch, heads, *rest = inputs[name].shape
            parts = rounded(x).reshape(batch, len(x) // batch, heads, shape[1] // heads, *rest)
            return rounded(parts.sum((1, 3)))

        shape = (*inputs["do"].shape[:3], inputs["k"].shape[2])
        q, k, v, do = map(spread, ["q", "k", "v", "do"])
        scale, ends = scale_for(self.dk), list(accumulate(self.case.segments))[:-1]
        queries, keys = np.split(q, ends, -1), np.split(k, ends, -1)
        given = {name: inputs[name] for name in self.tables}
        given |= zip("bhij", np.indices(shape, sparse=True), strict=True)
        for n, (a, b) in enumerate(zip(queries, keys, strict=True)):
            given[f"x{n}"] = rounded(a @ b.swapaxes(2, 3)) * scale

        (scores,) = evaluate(self.score or self.pair.x)
        visible = evaluate(self.mask)[0] if self.mask else np.True_
        gate = evaluate(self.gate)[0] if self.gate else 1
        given["dw"] = given["ds"] = dw = rounded(do @ v.swapaxes(2, 3))
        if self.case.unnormalized:
            p = np.where(visible, scores, 0)
        else:
            # A finite mask is arithmetic in f32, where it swallows the products.
            scores = np.where(scores < -1e8, scores.astype(np.float32), scores)
            p = rounded(softmax(np.where(visible, scores, -np.inf))[0])
            given["ds"] = p * (gate * dw - inputs["delta"][..., None])
        given["p"] = p

        dx = [rounded(np.where(visible, x, 0) * scale) for x in evaluate(*self.dx)]
        gradients = {
            "q": np.concatenate([d @ b for d, b in zip(dx, keys, strict=True)], -1),
            "k": np.concatenate(
                [d.swapaxes(2, 3) @ a for d, a in zip(dx, queries, strict=True)], -1
            ),
            "v": rounded(p * gate).swapaxes(2, 3) @ do,
        }
        results = [gather(name, gradients[name]) for name in self.case.wanted]
        for name in self.summed:
            total, squares = np.zeros(inputs[name].shape), np.zeros(inputs[name].shape)
            for _, term, at in (x for x in self.pair.terms if x[0] == name and total.size):
                terms, *indices = evaluate(term, *at)
                flat = np.ravel_multi_index(indices, total.shape, mode="clip").ravel()
                terms = np.where(visible, terms, 0).ravel()
                total += np.bincount(flat, terms, total.size).reshape(total.shape)
                squares += np.bincount(flat, terms**2, total.size).reshape(total.shape)
            # The error of a lone sum is luck, so this is what to expect of it.
            expected_error = 0 if exact else 4 * EPSILON[self.dtype] * np.sqrt(squares)
            results.append(rounded(total + expected_error, self.tables[name].dtype))
        return (p * gate * dw).sum(-1), results

    def draw(self, sampler: Sampler, shape: Shape) -> Problem:
        """Heads may be grouped, and the batch broadcast, differently for each operand."""
        heads = shape.heads * sampler.integer(1, 3)
        full = replace(shape, heads=heads)

        def matrices(rows: int, width: int, grouped: bool) -> Array:
            batch = 1 if sampler.integer(0, 4) == 0 else shape.batch
            own = shape.heads if grouped != (sampler.integer(0, 4) == 0) else heads
            return sampler.normal((batch, own, rows, width), self.dtype)

        inputs = {
            "q": matrices(shape.queries, self.dk, grouped=False),
            "k": matrices(shape.keys, self.dk, grouped=True),
            "v": matrices(shape.keys, self.dv, grouped=True),
            "do": sampler.normal((shape.batch, heads, shape.queries, self.dv), self.dtype),
            "delta": np.zeros((shape.batch, heads, shape.queries)),
            **{name: draw(sampler, full) for name, (_, draw) in self.case.tables.items()},
        }
        inputs["q"] = store(load(inputs["q"]) * self.case.spread, self.dtype)
        if self.case.real:
            for name in "kv":
                inputs[name][:, :, ~inputs[self.case.real].any(0)] = store(np.nan, self.dtype)
        # The second term is the log-sum-exp's cotangent.
        delta = self.solve(inputs, True)[0] - sampler.normal(inputs["delta"].shape)
        inputs["delta"] = store(delta, "f32")
        layouts = {name: sampler.layout() for name, x in inputs.items() if x.ndim > 1}
        strided = sampler.integer(0, 7) == 0
        notes = [f"{x} {inputs[x].shape} {layout}" for x, layout in layouts.items()]
        return Problem(
            ", ".join(notes + ["strided results"] * strided),
            inputs | {name: lay_out(inputs[name], layout) for name, layout in layouts.items()},
            lambda exact: self.solve(inputs, exact)[1],
            strided,
        )

    def problems(self, shapes: Sequence[Shape], sampler: Sampler) -> Iterator[Problem]:
        for shape in shapes or sampler.shapes(8 * max(self.dk, self.dv)):
            yield self.draw(sampler, shape)


def _normal(*axes: str | int, dtype: str = "f32") -> tuple[str, Callable[[Sampler, Shape], Array]]:
    """A table along the named axes. One with a ? may turn out to be 1 long."""

    def draw(sampler: Sampler, shape: Shape) -> Array:
        def size(axis: str) -> int:
            is_broadcast = "?" in axis and sampler.integer(0, 1)
            return 1 if is_broadcast else int(getattr(shape, axis.rstrip("?")))

        return sampler.normal(tuple(size(x) if isinstance(x, str) else x for x in axes), dtype)

    return "x".join([*("?" if isinstance(x, str) else str(x) for x in axes), dtype]), draw


def _draw_real(sampler: Sampler, shape: Shape) -> Array:
    """Padding at either end, and holes. The first key is real, or some queries see nothing."""
    keys = np.arange(shape.keys)
    first, end = np.sort(sampler.rng.integers(0, shape.keys + 1, (2, shape.batch, 1)), 0)
    return np.asarray((keys >= first // 2) & (keys < end) & (keys % 13 != 5))


def _causal(at: Pair) -> Value:
    return at.j <= at.i


def _bias(index: Callable[[Pair], Sequence[Value]], *axes: str | int, dtype: str = "f32") -> Case:
    def derivative(at: Pair) -> list[Value]:
        at.add("bias", at.ds, *index(at))
        return [at.ds]

    return Case(
        "bias",
        score=lambda at: at.x + at.read("bias", *index(at)).to("f32"),
        derivative=derivative,
        tables={"bias": _normal(*axes, dtype=dtype)},
    )


def _bucket(at: Pair) -> Value:
    distance = (at.j - at.i).to("i32")
    return (
        call("sqrt", abs(distance).to("f32") + 0.5).to("i32") * 2 + (distance > 0).to("i32")
    ).to("index")


def _learned_score(at: Pair) -> Value:
    """A learned scale under a softcap, slopes, and gates of queries and of keys."""
    gates = at.read("gates", at.b, at.h, at.i) - at.read("key_gates", at.b, at.j)
    distance = (at.j - at.i).to("i32").to("f32") / 256
    return (
        call("tanh", at.x * at.read("factor", ZERO)) * 5
        + at.read("slopes", at.h) * distance
        + gates
    )


def _learned_derivative(at: Pair) -> list[Value]:
    capped = call("tanh", at.x * at.read("factor", ZERO))
    inner = at.ds * 5 * (1 - capped * capped)
    at.add("factor", inner * at.x, ZERO)
    at.add("slopes", at.ds * (at.j - at.i).to("i32").to("f32") / 256, at.h)
    at.add("gates", at.ds, at.b, at.h, at.i)
    at.add("key_gates", -at.ds, at.b, at.j)
    return [inner * at.read("factor", ZERO)]


def _gate_derivative(at: Pair) -> list[Value]:
    at.add("gates", where(_is_kept(at), at.p * at.dw, 0), at.h, at.j)
    return [at.ds]


def _is_kept(at: Pair) -> Value:
    return call("remsi", at.i * 7 + at.j * at.j, 5) > 0


def _finite(low: float) -> Case:
    return Case(
        "finite",
        score=lambda at: at.x + where(at.read("real", at.b, at.j) & _causal(at), 0, low),
        tables={"real": ("?x?xi1", _draw_real)},
    )


CASES = {
    "plain": Case("plain"),
    "causal": Case("causal", mask=_causal),
    "window": Case("window", mask=lambda at: _causal(at) & ((at.i - at.j < 70) | (at.j < 3))),
    "padding": Case(
        "padding",
        mask=lambda at: _causal(at) & at.read("real", at.b, at.j),
        tables={"real": ("?x?xi1", _draw_real)},
        real="real",
    ),
    "billion": _finite(-1e9),
    "lowest": _finite(LOWEST),
    "dense": _bias(lambda at: at.at, "batch?", "heads?", "queries", "keys"),
    "transposed": _bias(lambda at: [at.j, at.i], "keys", "queries?", dtype="bf16"),
    "buckets": replace(_bias(lambda at: [_bucket(at), at.h], 32, "heads"), mask=_causal),
    "clipped": _bias(lambda at: [at.h, at.i, at.j - at.i + 4], "heads", "queries", 9),
    "signs": _bias(lambda at: [at.h, where(at.x > 0, ZERO + 1, ZERO)], "heads", 2),
    "learned": Case(
        "learned",
        mask=_causal,
        score=_learned_score,
        derivative=_learned_derivative,
        tables={
            "factor": ("1xf32", lambda sampler, _: np.array([0.3], np.float32)),
            "slopes": _normal("heads"),
            "gates": _normal("batch", "heads", "queries"),
            "key_gates": _normal("batch", "keys"),
        },
    ),
    "gated": Case(
        "gated",
        gate=lambda at: where(_is_kept(at), at.read("gates", at.h, at.j), 0),
        derivative=_gate_derivative,
        tables={"gates": _normal("heads", "keys")},
    ),
    "squared": Case(
        "squared",
        mask=lambda at: at.read("real", at.b, at.j),
        score=lambda at: at.x * at.x,
        derivative=lambda at: [at.ds * at.x * 2],
        tables={"real": ("?x?xi1", _draw_real)},
        unnormalized=True,
        real="real",
    ),
    "segments": Case(
        "segments",
        score=lambda at: at.products[0] * at.products[1],
        derivative=lambda at: [at.ds * at.products[1], at.ds * at.products[0]],
        segments=(11, 29),
    ),
    "huge": Case("huge", wanted="v", spread=1e7),
    "huge-biased": replace(_bias(lambda at: [at.h, at.j], "heads", "keys"), wanted="v", spread=1e7),
    "huge-finite": replace(_finite(LOWEST), wanted="v", spread=1e7),
    "queries": Case("queries", mask=_causal, wanted="q"),
    "values": Case("values", wanted="v"),
}


def checks() -> Iterator[Check]:
    def check(
        name: str, dtype: str, dk: int, dv: int, group: str = "", shapes: Sequence[Shape] = ()
    ) -> Check:
        backward = Backward(replace(CASES[name], name=name), dtype, dk, dv)
        graph = backward.graph()
        return Check(f"backward/{group}{graph.name}", graph, partial(backward.problems, shapes))

    for name in CASES:
        yield check(name, "f32", 40, 24)
    for name, dtype, dk, dv in [
        ("causal", "f32", 1, 7),
        ("causal", "bf16", 64, 64),
        ("padding", "bf16", 33, 80),
        ("learned", "bf16", 128, 128),
        ("window", "f16", 64, 40),
    ]:
        yield check(name, dtype, dk, dv)
    # On a GPU each of these takes another path.
    for name, dtype, dk, dv in [
        ("causal", "bf16", 256, 256),
        ("padding", "f32", 256, 255),
        ("dense", "bf16", 64, 64),
        ("buckets", "bf16", 16, 16),
        ("segments", "bf16", 40, 8),
        ("squared", "f16", 32, 16),
        ("gated", "f16", 192, 128),
    ]:
        yield check(name, dtype, dk, dv, "paths/")
    # On a CPU with small tiles of keys: tasks with copies, and tasks that take turns. Then enough
    # matrices for neither, and nothing.
    shapes = [Shape(1, 1, 1030, 1030), Shape(1, 8, 1550, 90), Shape(70, 2, 5, 9)]
    shapes += [Shape(2, 1, 0, 3), Shape(2, 1, 3, 0)]
    for name in ("window", "dense", "buckets"):
        yield check(name, "f32", 8, 8, "shares/", shapes)
