"""Random attention, retention and gated recurrences, from bare heads to whole layers."""

import operator
import random

import numpy as np
from features import DISTANCES, GATES, KINDS, MASKS, RUNNING, SCORES

from harness import formats, ops
from harness.arrays import store
from harness.builder import (
    CLAMP,
    call,
    compare,
    constant,
    empty,
    fill,
    generate,
    generic,
    map_elements,
    named,
    part,
    read,
    reduce_rows,
    sizes_of,
    transpose,
    where,
)
from harness.graphs import Graph
from harness.quantized import SCHEMES

FLOATS = ("f16", "bf16", "f32")
WIDTHS = {
    "whole_width": [8, 16, 16, 24, 32, 40, 64, 64, 72, 80, 96],
    "ragged_width": [2, 5, 12, 33],
    "wide": [128, 130, 256],
}
BATCHES = {
    "no_batch": [()],
    "static_batch": [(1,), (2,)],
    "dynamic_batch": [("batch",)],
    "two_batches": [(2, "batch")],
}
CACHES = ["keys", "values"]
LENGTHS = [0, 1, 1, 2, 7, 8, 9, 16, 17, 33, 64, 65, 100, 130, 257]

#: Weights from scores. The first two give 0 for a score of -inf.
FUNCTIONS = [
    lambda s: 1 / (1 + call("exp", -s)),
    lambda s: call("maximumf", s, 0) * 0.1,
    lambda s: (base := s * 0.125 + 1) * base * 0.1,
    lambda s: call("tanh", s) * 0.1,
]
#: The last gives hidden keys a weight too.
NONLINEAR = [
    lambda w: w * w,
    lambda w: call("minimumf", call("maximumf", w * 1.25 - 2**-8, 0), 1),
    lambda w: call("tanh", w) + 2**-8,
]


def loops_of(x):
    return "abhij"[-len(x.dims) :]


def by_row(x, rows, body):
    """`body` takes an element, and the number that `rows` has for its row."""
    loops, init = loops_of(x), empty(sizes_of(x), x.dtype)
    return generic(f"{loops},{loops[:-1]}->{loops}", lambda *y: body(*y[:2]), x, rows, into=init)


def softmax_by_hand(scores):
    # One static column is not raised, and so keeps the formula's NaN where it is hidden.
    if scores.dims[-1] == 1:
        return ops.softmax(scores)
    peaks = reduce_rows("maximumf", scores, -np.inf)
    powers = call("exp", by_row(scores, peaks, operator.sub))
    weights = by_row(powers, reduce_rows("addf", powers), operator.truediv)
    # A row with no visible key gives zeros, however the softmax is spelled.
    divide = weights.twin
    weights.twin = lambda *operands: np.nan_to_num(divide(*operands))
    return weights


def softpick(scores):
    """Shifted by the row's peak, as its paper does it."""
    peaks = reduce_rows("maximumf", scores)
    terms = by_row(scores, peaks, lambda s, peak: call("exp", s - peak) - call("exp", -peak))
    sums = reduce_rows("addf", where(scores > -np.inf, abs(terms), 0))
    return by_row(terms, sums, lambda term, total: call("maximumf", term, 0) / (total + 0.5))


def are_neighbours(sides, i, j):
    """Whether two tokens of a grid are at most 1 apart on each axis. The last has any length."""
    if not sides:
        return abs(i - j) <= 1
    side, *others = sides
    is_near = abs(call("remsi", i, side) - call("remsi", j, side)) <= 1
    return is_near & are_neighbours(others, i / side, j / side)


def by_position(scores, body):
    """A matrix that `body` makes from the query and the key."""
    return generate(sizes_of(scores)[-2:], body)


def zero_unless(x, keep):
    loops = loops_of(x)
    lined_up = zip(keep.dims, loops[len(loops) - len(keep.dims) :], strict=True)
    own = "".join("0" if size == 1 else loop for size, loop in lined_up)
    return generic(f"{own}->{loops}", lambda seen, y, *_: where(seen, y, 0), keep, into=x)


class Recipe:
    """A `graph`, and for each of its `inputs` a function of a generator and a shape."""

    def __init__(self, seed, features):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.features, self.used = features, set()
        self.inputs, self.results, self.fuses = {}, [], True
        self.dtype = self.which(FLOATS)
        self.dk = self.dv = self.pick(*WIDTHS[self.which(WIDTHS)])
        if self.has("own_dv"):
            self.dv = self.pick(*(n for n in (1, 8, 20, 64, 128) if n != self.dk))
        self.kv_heads = self.pick(1, 2, 3)
        self.heads = self.kv_heads * (self.pick(2, 2, 5) if self.has("grouped") else 1)
        self.batch = self.pick(*BATCHES[self.which(BATCHES)])
        self.batch = (1,) if self.has("sequences") else self.batch
        # The twin of a distance holds the difference of each query, key and channel.
        self.lengths = [n for n in LENGTHS if n <= 65 or not features & set(DISTANCES)]
        self.queries = self.pick(*self.lengths[1:]) if self.has("static_length") else "queries"
        self.keys = self.pick("keys", "keys", 1, 70) if self.has("own_keys") else self.queries
        self.source = None
        #: What the graph itself quantises: the floats that it gets back, and their parts.
        self.requantized = {}

        kinds = {"softmax": self.attention, "decay": self.retention, "pointwise": self.pointwise}
        kinds["recurrence"] = self.recurrence
        heads = kinds[self.which(KINDS)](*self.rewritten(*self.operands()))
        self.results.insert(0, self.finish(heads))
        assert self.used == features, f"the graph lacks {features - self.used}"
        self.graph = Graph.of(str(seed), list(self.inputs), self.results, fuses=self.fuses)

    def has(self, feature):
        self.used |= self.features & {feature}
        return feature in self.features

    def which(self, choice):
        return next(filter(self.has, choice))

    def some_of(self, options):
        return [x for x in self.random.sample(options, len(options)) if self.has(x)]

    def coin(self, chance=0.5):
        return self.random.random() < chance

    def pick(self, *choices):
        return self.random.choice(choices)

    def draw_sizes(self, rng, problem):
        """The first problem takes the prefill schedule, and the second that for decoding."""
        lengths = [[17, 33, 65, 100], [1, 2], self.lengths][min(problem, 2)]
        sizes = {"queries": int(rng.choice(lengths))}
        sizes["keys"] = int(rng.choice(self.lengths[4 if problem < 2 else 0 :]))
        sizes["batch"] = int(rng.choice([0, 1, 1, 1, 2, 2, 3][problem < 2 :]))
        if sizes.get(self.queries, self.queries) < 3 and rng.random() < 0.3:
            sizes["keys"] = 2100
        sizes |= {"sequences": 3, "pages": 5, "page": int(rng.choice([1, 16, 23]))}
        sizes["slots"] = int(rng.integers(problem < 2, 6))
        sizes["paged"] = sizes["page"] * sizes["slots"]
        sizes["capacity"] = max(sizes.get(self.keys, self.keys), sizes["paged"]) + 20
        sizes["tokens"] = max(sizes["capacity"], sizes.get(self.queries, self.queries))
        self.tokens = sizes.get(self.queries, self.queries)
        return sizes

    # Leaves

    def input(self, dims, dtype, draw):
        value = named(f"in{len(self.inputs)}", dims, dtype)
        self.inputs[value] = draw
        return value

    def normal(self, dims, dtype=None, spread=1.0):
        dtype = dtype or self.dtype
        return self.input(
            tuple(dims), dtype, lambda rng, shape: store(rng.standard_normal(shape) * spread, dtype)
        )

    def factor(self, dtype):
        return self.input(None, dtype, lambda rng, _: store(rng.normal(), dtype))

    def index(self, low, high):
        return self.input(None, "index", lambda rng, _: np.array(rng.integers(low, high + 1)))

    def integers(self, dims, end):
        return self.input(tuple(dims), "i32", lambda rng, n: rng.integers(0, end, n, np.int32))

    def broadcast(self, dims):
        """Some of `dims`, as they may be given for all of them."""
        return tuple(n if self.coin() else 1 for n in dims[self.random.randrange(len(dims)) :])

    def keep(self, x, chance=0.06):
        """A second use, which a fusion must respect."""
        if self.coin(chance):
            self.results.append(x)
        return x

    def elementwise(self, x, function):
        """As ops on tensors, or in a region."""
        return function(x) if self.coin() else map_elements(x, lambda y, *_: function(y))

    # Quantised numbers

    def scheme_for(self, width):
        def fits(scheme):
            sizes = [formats.UNITS.get(scheme.format, (1,))[0], *scheme.block[-1:]]
            return all(width % max(size, 1) == 0 for size in sizes)

        return self.pick(*filter(fits, SCHEMES.values()))

    def cache_scheme(self, which, width):
        """That of K or of V, if it is quantised."""
        return self.scheme_for(width) if self.has(f"quantized_{which}") else None

    def parts(self, scheme, dims, spread=1.0):
        """Arguments for the numbers, the scales and the zero points of floats of `dims`."""
        lowest, highest = formats.RANGES.get(scheme.format, (0, 0))

        def numbers(rng, shape):
            floats = rng.standard_normal((*shape[:-1], dims[-1]), np.float32) * spread
            return scheme.store("x", floats)["x"]

        def scales(rng, shape):
            return store(rng.uniform(2, 6, shape) * spread / (highest - lowest), scheme.scale_type)

        def zeros(rng, shape):
            middle = (lowest + highest) // 2 + rng.integers(-2, 3, shape)
            is_byte = scheme.zero_type == "i8"
            return middle.astype(np.int8) if is_byte else store(middle, scheme.zero_type)

        pairs = zip(scheme.arguments("x", dims), [numbers, scales, zeros], strict=False)
        return [self.input(x.dims, x.dtype, draw) for x, draw in pairs]

    def quantized_weight(self, shape, dtype, spread):
        scheme = self.scheme_for(shape[-1])
        if not self.has("constant_weights"):
            return scheme.dequantize(self.parts(scheme, shape, spread), dtype)
        arrays = scheme.store("w", self.rng.standard_normal(shape, np.float32) * spread)
        parts = [constant(arrays[x.key], x.dtype) for x in scheme.arguments("w", shape)]
        return scheme.dequantize(parts, dtype)

    def restored(self, scheme, parts, given=()):
        """Rounding may move a computed number by a step, so the oracle takes the kernel's."""
        self.results += parts
        floats = scheme.dequantize([*parts, *given], self.dtype)
        self.requantized[floats] = parts
        return floats

    # Q, K and V

    def stored(self, which, dims):
        if scheme := which and self.cache_scheme(which, dims[-1]):
            return scheme.dequantize(self.parts(scheme, dims), self.dtype)
        return self.normal(dims)

    def paged(self, which, width, table):
        if self.coin(0.3):
            return ops.paged(self.appended_to_pages(which, width), table)
        scheme, dims = self.cache_scheme(which, width), ["pages", self.kv_heads, "page", width]
        if not scheme:
            return ops.paged(self.normal(dims), table)
        parts = self.parts(scheme, dims)
        if self.coin():
            return ops.paged(scheme.dequantize(parts, self.dtype), table)
        count = len(parts) if scheme.is_by_token else 1
        parts[:count] = [ops.paged(x, table) for x in parts[:count]]
        return scheme.dequantize(parts, self.dtype)

    def appended_to_pages(self, which, width):
        """Each sequence writes to a page of its own."""

        def pages(rng, shape):
            return rng.permutation(5)[: shape[0], None].astype(np.int32)

        rows = self.normal([*self.batch, self.kv_heads, self.pick(1, "page"), width])
        table = self.input((*self.batch, 1), "i32", pages)
        return self.appended(which, rows, self.index(0, 0), table)

    def appended(self, which, rows, at, table=None):
        dims = [*rows.dims[:-2], "capacity", rows.dims[-1]]
        dims = ["pages", self.kv_heads, "page", dims[-1]] if table else dims
        scheme = self.cache_scheme(which, dims[-1])
        if not scheme:
            return self.keep(ops.append(rows, self.normal(dims), at, table), 0.7)
        parts = self.parts(scheme, dims)
        if scheme.is_by_token:
            new = scheme.quantize(rows)
        else:
            new = [formats.quantize(scheme.format, rows, *parts[1:])]
        caches = [ops.append(*pair, at, table) for pair in zip(new, parts, strict=False)]
        return self.restored(scheme, caches, parts[len(caches) :])

    def quantized_unless_stored(self, which, x):
        if f"quantized_{which}" in self.used:
            return x
        scheme = self.cache_scheme(which, x.dims[-1])
        return self.restored(scheme, scheme.quantize(x)) if scheme else x

    def given(self, which, dims):
        order = list(range(len(dims)))
        if self.coin():
            order[-3], order[-2] = order[-2], order[-3]
        else:
            self.random.shuffle(order)
        which = which if isinstance(dims[order[-1]], int) else None
        return transpose(self.stored(which, [dims[i] for i in order]), np.argsort(order).tolist())

    def project(self, x, width):
        depth, transposed = x.dims[-1], self.coin(0.8 if self.has("transposed") else 0.1)
        shape = (depth, width) if transposed else (width, depth)
        dtype = self.pick(self.dtype, self.dtype, self.dtype, "f16")
        if self.has("quantized_weights"):
            weight = self.quantized_weight(shape, dtype, depth**-0.5)
        elif self.has("constant_weights"):
            weight = constant(self.rng.standard_normal(shape) * depth**-0.5, dtype)
        else:
            weight = self.normal(shape, dtype, depth**-0.5)
        bias = [self.normal([width])] if self.coin() else []
        return self.keep(ops.linear(x, weight, *bias, transposed=transposed))

    def projected_heads(self, counts, widths):
        depths = (9, 32, 70, 160) if self.has("quantized_weights") else (1, 9, 32, 70)
        x = self.source = self.normal([*self.batch, self.queries, self.pick(*depths)])
        widths = (np.array(counts) * widths).tolist()
        if self.has("packed"):
            packed = self.project(x, sum(widths))
            parts = [part(packed, -1, sum(widths[:i]), widths[i]) for i in range(3)]
        else:
            own = self.keys != self.queries and len(counts) > 1
            memory = self.normal([*self.batch, self.keys, 12]) if own else x
            parts = list(map(self.project, [x, memory, memory], widths))
        return list(map(ops.split_heads, parts, counts))

    def operands(self):
        count = 1 if self.has("paged") else 3
        counts = [self.heads, self.kv_heads, self.kv_heads][:count]
        if self.has("shared_keys"):
            counts[2] = self.heads = self.kv_heads * self.pick(2, 3)
        widths = [self.dk, self.dk, self.dv][:count]
        if self.some_of(["projected", "packed", "constant_weights"]) or (
            self.has("quantized_weights") and not self.has("output_projection")
        ):
            heads = self.projected_heads(counts, widths)
        else:
            make = self.given if self.has("transposed") else self.stored
            shapes = zip(counts, [self.queries, self.keys, self.keys], widths, strict=False)
            heads = [
                make(which, [*self.batch, *shape])
                for which, shape in zip([None, *CACHES], shapes, strict=False)
            ]
        if self.has("paged"):
            table = self.integers([*self.batch, "slots"], 5)
            heads += [self.paged(*x, table) for x in zip(CACHES, (self.dk, self.dv), strict=True)]
        return heads

    def rewritten(self, q, k, v):
        past = self.index(0, 20)
        if self.has("qk_norm"):
            q, k = (ops.norm(y, self.normal([self.dk]), rms=True, epsilon=0.25) for y in (q, k))
        if self.has("rope"):
            width = self.pick(self.dk // 2, self.random.randint(1, self.dk // 2)) * 2
            pairing = self.pick("interleaved", "half_split")
            q, k = (self.keep(ops.rope(y, pairing, past, width=width)) for y in (q, k))
        if self.some_of(["append", "append_each"]):
            at = self.integers(k.dims[:1], 21) if self.has("append_each") else past
            k, v = self.appended("keys", k, at), self.appended("values", v, at)
        return q, *map(self.quantized_unless_stored, CACHES, (k, v))

    # Scores

    def dots(self, q, k, dtype):
        factor, on_queries = q.dims[-1] ** -0.5, self.coin(0.3)
        q = ops.scale(q, factor) if on_queries else q
        transposed = self.coin(0.8)
        if not transposed:
            *batch, rows, columns = range(len(k.dims))
            k = transpose(k, [*batch, columns, rows])
        scores = ops.matmul(q, k, dtype, transposed=transposed, grouped=self.has("grouped"))
        return scores if on_queries else ops.scale(scores, factor)

    def distances(self, q, k, dtype):
        def term(x, y, *_):
            gap = x.to("f32") - y.to("f32")
            return abs(gap) if self.has("l1_distance") else gap * gap

        # The distances of one static query are a row, which may be stored.
        self.fuses &= self.queries != 1
        batch = loops_of(q)[:-2]
        zeros = fill(0, [*sizes_of(q)[:-1], sizes_of(k)[-2]])
        sums = generic(f"{batch}id,{batch}jd->{batch}ij", term, q, k, into=zeros, combine="addf")
        if self.has("l2_distance") and self.coin():
            return (-call("sqrt", sums)).to(dtype)
        return ops.scale(sums, -1 / self.dk).to(dtype)

    def other_pair(self, q, k):
        """A second Q and K: a part of the first, or arguments of their own."""
        if self.coin():
            return (part(y, -1, self.dk // 2, self.dk // 2) for y in (q, k))
        width = self.pick(3, 16, 32)
        return (self.normal([*y.dims[:-1], width]) for y in (q, k))

    def scores(self, q, k, dtype):
        scores = (self.distances if self.some_of(DISTANCES) else self.dots)(q, k, dtype)
        if self.has("two_products"):
            other = self.dots(*self.other_pair(q, k), dtype)
            is_near = generate(sizes_of(scores), lambda *at: abs(at[-2] - at[-1]) < 9)
            scores = self.pick(scores + other, scores * other, where(is_near, scores, other))
        for feature in self.some_of(SCORES):
            scores = self.modify(scores, feature)
        return scores

    def modify(self, s, feature):
        match feature:
            case "factor":
                return ops.scale(s, self.factor(s.dtype))
            case "softcap":
                return self.pick(ops.softcap(s, 2), ops.scale(call("tanh", ops.scale(s, 0.5)), 2))
            case "bias":
                return ops.mask(s, self.normal(self.broadcast(s.dims), self.pick(*FLOATS)))
            case "token_bias":
                batch = loops_of(s)[:-2]
                data = [self.normal([*s.dims[:-2], n], s.dtype) for n in s.dims[-2:]]
                join = self.pick(operator.sub, operator.mul)
                indexing = f"{batch}i,{batch}j->{batch}ij"
                return generic(indexing, lambda x, y, own, *_: own + join(x, y), *data, into=s)
            case "table":
                buckets, table = self.integers([30], 7), self.normal([7], "f32")
                bias = by_position(
                    s, lambda i, j: read(table, read(buckets, i - j, attributes=CLAMP))
                )
                return ops.mask(s, bias)
        reach = self.index(0, 40)
        slope = by_position(
            s, lambda i, j: call("minsi", i - j, reach).to("i32").to("f32") * 0.0625
        )
        return ops.mask(s, slope)

    def rule(self, s, feature):
        """A mask of booleans, or one to add."""

        def runs(rng, shape):
            steps = np.cumsum(rng.random(shape) < rng.choice([0.01, 0.5]), -1)
            return steps % 2 == (rng.random() < 0.25)

        def additive(rng, shape):
            hidden = -np.inf if feature == "additive" else -1e4
            return np.where(runs(rng, shape), rng.normal(size=shape), hidden).astype(np.float32)

        def documents(rng, shape):
            return np.cumsum(rng.random(shape) < 0.02, dtype=np.int32)

        match feature:
            case "causal":
                return by_position(s, lambda i, j: j <= i)
            case "window":
                window = self.offset()
                return by_position(s, lambda i, j: i - j < window)
            case "boolean":
                return self.input(self.broadcast(s.dims), "i1", runs)
            case "patches":
                side = self.index(3, 30)
                return by_position(s, lambda i, j: abs((j - 1) // side - (i - 1) // side) <= 1)
            case "neighbourhood":
                sides = [self.pick(self.index(2, 14), 7) for _ in range(self.pick(1, 1, 2))]
                return by_position(s, lambda i, j: are_neighbours(sides, i, j))
            case "documents":
                owner = self.input(("tokens",), "i32", documents)
                return by_position(s, lambda i, j: compare("eq", read(owner, i), read(owner, j)))
        return self.input(self.broadcast(s.dims), "f32", additive)

    def offset(self):
        return self.index(-5, 90)

    def masked(self, scores):
        for feature in self.some_of(MASKS):
            if feature == "causal":
                rule = self.pick("top_left", "bottom_right", None) or self.offset()
                scores = ops.causal(scores, rule)
            else:
                scores = ops.mask(scores, self.rule(scores, feature))
        return scores

    def zeroed(self, weights):
        for feature in self.some_of(MASKS):
            weights = zero_unless(weights, self.rule(weights, feature))
        return weights

    # Weights

    def attention(self, q, k, v):
        # In 16 bits, a finite mask would leave a score no digit.
        dtype = "f32" if self.has("finite") else self.pick("f32", "f32", self.dtype)
        scores = self.masked(self.scores(q, k, dtype))
        sink = [self.normal(self.broadcast(q.dims[:-2]), "f32")] if self.has("sink") else []
        softmax = softmax_by_hand if self.has("by_hand") else ops.softmax
        weights = softmax(scores, *sink)
        if self.has("logsumexp"):
            self.results.append(ops.logsumexp(scores))
            # The kernel's own sum would hold the sink.
            self.fuses &= not sink
        if self.has("two_softmaxes"):
            other = softmax(self.masked(self.dots(*self.other_pair(q, k), dtype)))
            weights = weights - ops.scale(other, self.pick(0.5, self.factor(dtype)))
        if self.has("nonlinear_weights"):
            weights = self.elementwise(weights, self.pick(*NONLINEAR))
        if self.has("linear_weights"):
            weights = self.pick(
                weights * self.normal(weights.dims, dtype),
                zero_unless(weights, self.rule(weights, "boolean")),
                map_elements(weights, lambda w, *at: w / (at[-1] + 1).to("i32").to(dtype)),
            )
        return self.weigh(weights, v)

    def dropped(self, weights):
        seed = self.input(None, "i64", lambda rng, _: np.array(rng.integers(-(2**63), 2**63)))
        if self.coin():
            return ops.dropout(weights, self.pick(0.1, 0.5), seed)
        rate = self.input(None, "f32", lambda rng, _: np.float32(rng.choice([0, 0.3, 0.3, 1])))
        return ops.dropout(weights, rate, seed)

    def weigh(self, weights, v, dtype=None):
        if self.has("dropout"):
            weights = self.dropped(weights)
        if self.has("weights"):
            self.results.append(weights)
            self.fuses = False
        weights = weights.to(self.dtype) if self.coin() else weights
        return ops.matmul(weights, v, dtype or self.dtype, grouped=self.has("grouped"))

    def weigh_normalised(self, weights, v):
        """A row is divided before the product with V, or after it."""
        if not self.some_of(["row_sum", "row_magnitude"]):
            return self.weigh(weights, v)

        def divide(x, total):
            return x / (
                total + 0.5 if self.has("row_magnitude") else call("maximumf", abs(total), 1)
            )

        sums = reduce_rows("addf", abs(weights) if self.has("row_magnitude") else weights)
        if self.coin():
            return self.weigh(by_row(weights, sums, divide), v)
        return by_row(self.weigh(weights, v, "f32"), sums, divide).to(self.dtype)

    def pointwise(self, q, k, v):
        scores = self.scores(q, k, "f32")
        if self.has("softpick"):
            return self.weigh(softpick(self.masked(scores)), v)
        if self.some_of(["additive", "finite"]) or self.coin(0.3):
            weights = self.elementwise(self.masked(scores), self.pick(*FUNCTIONS[:2]))
        else:
            weights = self.zeroed(self.elementwise(scores, self.pick(*FUNCTIONS)))
        return self.weigh_normalised(weights, v)

    def gated_scores(self, q, k):
        def gates(dims, *choices):
            return self.input(dims, "f32", lambda rng, n: store(rng.choice(choices, n), "f32"))

        def causal(x):
            return zero_unless(x, self.rule(x, "causal"))

        def between(x, join):
            own = "".join(a if n != 1 else "0" for a, n in zip(batch, x.dims, strict=False))
            indexing = f"{own}i,{own}j->{batch}ij"
            return generic(indexing, lambda y, z, *_: join(y, z), x, x, into=scores)

        if self.has("running_channels"):
            sums = ops.accumulate("cumsum", gates(q.dims[-2:], 0, -0.01, -0.05), -2)

            def scaled(x, join):
                indexing = f"ij->{loops_of(x)}"
                return generic(indexing, lambda g, y, *_: join(y, call("exp", g)), sums, into=x)

            q, k = scaled(q.to("f32"), operator.mul), scaled(k.to("f32"), operator.truediv)
            return causal(self.scores(q, k, "f32"))
        scores, batch = self.scores(q, k, "f32"), loops_of(q)[:-2]
        rows = (*(n if self.coin(0.8) else 1 for n in q.dims[:-2]), self.queries)
        if self.has("running_product"):
            products = ops.accumulate("cumprod", gates(rows, 1, 0.97, 0.9, -0.9), -1)
            return causal(scores * between(products, operator.truediv))
        terms = gates(rows, 0, -0.01, -0.1, -0.1, -1, -20)
        sums = self.keep(ops.accumulate("cumsum", terms, -1))
        ages = between(self.pick(sums, sums - terms), operator.sub)
        if self.coin():
            return scores * call("exp", ops.causal(ages))
        return causal(scores * call("exp", causal(ops.scale(ages, 0.5))))

    def retention(self, q, k, v):
        def rates(rng, shape):
            return np.asarray(rng.choice([0.25, 0.9, 0.97, 1], shape))

        if self.has("state") or not self.some_of(RUNNING):
            heads = self.broadcast(q.dims[:-2]) if self.coin(0.8) else None
            gamma = self.input(heads, "f64", rates)
        if self.some_of(RUNNING):
            weights = self.gated_scores(q, k)
        else:
            alignment = self.pick("top_left", "top_left", "bottom_right")
            weights = ops.decay(self.scores(q, k, "f32"), gamma, alignment)
        heads = self.weigh_normalised(self.zeroed(weights), v)
        if self.has("state"):
            state = self.normal([*q.dims[:-2], self.dk, self.dv], "f32", self.dk**-0.5)
            heads = heads + ops.read_state(q, state, gamma)
            if not self.has("grouped") and self.coin(0.8):
                self.results.append(ops.update_state(k, v, gamma, state))
        return heads

    def convolved(self, x, packing):
        taps, dilation, last = self.pick(1, 2, 4, 4), self.pick(1, 1, 3), self.coin()
        *batch, rows, columns = range(len(x.dims))
        channels, x = x.dims[-1], x if last else transpose(x, [*batch, columns, rows])
        optional = dict(packing)
        if self.coin():
            optional["bias"] = self.normal([channels])
        if self.has("state"):
            history = (taps - 1) * dilation
            optional["state"] = self.normal([*self.states_of(x), channels, history])
        weight = self.normal([channels, taps], spread=taps**-0.5)
        y, state = ops.causal_conv(x, weight, optional, dilation=dilation, channels_last=last)
        self.keep(state, 0.5)
        y = self.elementwise(y, lambda z: call("tanh", z)) if self.coin() else y
        return y if last else transpose(y, [*batch, columns, rows])

    def states_of(self, x):
        """The batch of the states that go with the matrices of `x`."""
        return ["sequences", *x.dims[1:-2]] if self.has("sequences") else x.dims[:-2]

    def recurrence(self, q, k, v):
        def boundaries(rng, _):
            return np.sort([0, *rng.integers(0, self.tokens + 1, 2), self.tokens]).astype(np.int32)

        def gates(rng, shape):
            return store(rng.choice([0, -0.01, -0.1, -0.1, -1, -200], shape), "f32")

        def rates(rng, shape):
            return store(rng.random(shape), self.dtype)

        optional = {}
        if self.has("sequences"):
            optional["sequences"] = self.input((4,), "i32", boundaries)
        if self.has("convolution"):
            q, k, v = (
                self.convolved(x, optional) if x is v or self.coin() else x for x in (q, k, v)
            )
        if self.has("delta") or self.coin(0.3):
            k = ops.scale(ops.norm(k, rms=True, epsilon=0.25), self.dk**-0.5)
        for gate in self.some_of(GATES):
            rows = v.dims[:-1] if self.coin(0.7) else self.broadcast(v.dims[:-1])
            width = self.dk if gate == "channel_gate" else 1
            optional["gate"] = self.input((*rows, width), "f32", gates)
        if self.has("beta"):
            optional["beta"] = self.input(self.broadcast(v.dims[:-1]), self.dtype, rates)
        if self.has("state"):
            optional["state"] = self.normal([*self.states_of(v), self.dk, self.dv], "f32")
        heads, state = ops.recurrence(
            q,
            k,
            v,
            optional,
            factor=self.dk**-0.5,
            delta=self.has("delta"),
            grouped=self.has("grouped"),
        )
        self.keep(state, 0.5)
        return heads

    def finish(self, x):
        self.keep(x)
        if self.has("row_epilogue"):
            wide = x.to("f32")
            squares = reduce_rows("addf", wide * wide)
            unit = by_row(wide, squares, lambda y, total: y * call("rsqrt", total / self.dv + 0.25))
            x = self.elementwise(unit, self.pick(*FUNCTIONS)).to(self.dtype)
        groups = 1
        if self.has("concat"):
            x, groups = self.keep(ops.concat_heads(x)), self.heads
        elif self.has("transposed"):
            *rows, width = range(len(x.dims))
            x = transpose(x, [*self.random.sample(rows, len(rows)), width])
        if self.has("norm"):
            weight = [self.normal(x.dims[-1:])] if self.coin() else []
            groups = self.pick(groups, groups, 1)
            x = self.keep(ops.norm(x, *weight, groups=groups, rms=self.coin(), epsilon=0.25))
        if self.has("gate"):
            x = x * call("tanh", self.normal(x.dims))
        if self.has("output_projection"):
            x = self.project(x, self.source.dims[-1] if self.source else self.pick(3, 32, 67))
        if self.source and self.source.dims == x.dims:
            x = x + self.source
        elif self.has("transposed") and self.coin(0.3):
            x = transpose(x, self.random.sample(range(len(x.dims)), len(x.dims)))
        return x
