"""The retention graphs that checks and benchmarks compile."""

from dataclasses import dataclass
from functools import cached_property, partial

from harness import ops
from harness.builder import (
    Body,
    Value,
    argument,
    call,
    compare,
    constant,
    generic,
    map_elements,
    read,
    reduce_rows,
    sizes_of,
    splat,
    where,
)
from harness.graphs import Graph, scale_for


def _scalar_code(weight: Body) -> Body:
    """`weight` takes the product, the head's gamma, i - j as a float, and then i and j."""

    def element(gamma: Value, s: Value, b: Value, h: Value, i: Value, j: Value) -> Value:
        return weight(s, read(gamma, h).to("f32"), (i - j).to("i64").to("f32"), i, j)

    return lambda dots, gamma: map_elements(dots, partial(element, gamma))


def _stabilised(size: Body, dots: Value, gamma: Value) -> Value:
    """The paper's: D over the root of its rows' sums, and the scores over theirs."""

    def divide(matrix: Value, terms: Value, divisor: Body) -> Value:
        sums = reduce_rows("addf", terms)
        return generic("bhi->bhij", lambda total, x, *_: x / divisor(total), sums, into=matrix)

    decay = ops.decay(splat(constant(1, "f32"), sizes_of(dots)), gamma)
    scores = dots * divide(decay, decay, partial(call, "sqrt"))
    return divide(scores, size(scores), lambda total: call("maximumf", abs(total), 1))


#: Weights, from the products and gamma.
DECAYS: dict[str, Body] = {
    "op": ops.decay,
    "bottom_right": partial(ops.decay, alignment="bottom_right"),
    "pow": _scalar_code(lambda s, g, age, i, j: s * where(age >= 0, call("powf", g, age), 0)),
    "exp": _scalar_code(
        lambda s, g, age, i, j: where(
            j > i, 0, call("exp", call("log", g) * call("maximumf", age, 0)) * s
        )
    ),
    # Only earlier keys, and the latest of them already decayed once.
    "strict": _scalar_code(
        lambda s, g, age, i, j: s * (call("powf", g, abs(age)) * (j < i).to("f32"))
    ),
    "linear": _scalar_code(lambda s, g, age, i, j: where(compare("ule", j, i), s, 0)),
    "stabilised": partial(_stabilised, lambda scores: scores),
    "absolute": partial(_stabilised, abs),
    # This has no form in linear time, and neither has a "dense" matrix.
    "harmonic": _scalar_code(lambda s, g, age, i, j: where(j <= i, s / (age + g), 0)),
}


@dataclass(frozen=True)
class Retention:
    """norm((Q Kᵀ / √dk ⊙ D) V). With `state`, one comes in and one goes out."""

    decay: str
    dtype: str
    dk: int
    dv: int
    norm: str = ""
    state: bool = False
    tokens: str = "?"

    @cached_property
    def values(self) -> dict[str, Value]:
        """The arguments, the scaled "queries", the "sums" before the norm, "out" and "next"."""
        keys, values = (f"?x?x{self.tokens}x{n}x{self.dtype}" for n in (self.dk, self.dv))
        types = {"q": keys, "k": keys, "v": values, "gamma": "?xf64", "decay": "?x?x?x?xf32"}
        types |= {"state": f"?x?x{self.dk}x{self.dv}xf32", "weight": f"{self.dv}xf32"}
        x = {name: argument(name, of_type) for name, of_type in (types | {"gate": values}).items()}

        x["queries"] = ops.scale(x["q"], scale_for(self.dk))
        dots = ops.dots(x["queries"], x["k"])
        weights = (
            dots * x["decay"] if self.decay == "dense" else DECAYS[self.decay](dots, x["gamma"])
        )
        x["out"] = x["sums"] = ops.matmul(weights, x["v"])
        if self.state:
            x["out"] = x["sums"] = x["sums"] + ops.read_state(x["queries"], x["state"], x["gamma"])
        x["next"] = ops.update_state(x["k"], x["v"], x["gamma"], x["state"])
        if self.norm == "gated":
            x["out"] = (
                ops.norm(x["sums"], x["weight"], groups=2, rms=True, epsilon=0.25) * x["gate"]
            )
        elif self.norm:
            x["out"] = ops.norm(x["sums"], axes=2 if self.norm == "tokens" else 1)
        return x

    @cached_property
    def graph(self) -> Graph:
        names = ["q", "k", "v", "gamma"] + ["decay"] * (self.decay == "dense")
        names += ["state"] * self.state + ["weight", "gate"] * (self.norm == "gated")
        results = [self.values["out"], self.values["next"]][: 1 + self.state]
        traits = [self.decay, self.dtype, f"d{self.dk}v{self.dv}", self.norm, "state" * self.state]
        name = "-".join(filter(None, ["retention", *traits, self.tokens.strip("?")]))
        return Graph.of(name, [self.values[x] for x in names], results, entry="retention")
