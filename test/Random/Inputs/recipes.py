"""Random attention and retention, from bare heads to whole layers."""

import random

import numpy as np
from builder import FLOATS, Builder

from harness.arrays import store

WIDTHS = [1, 2, 5, 8, 8, 16, 16, 24, 32, 40, 64, 64, 72, 80, 96, 128, 130, 256]
LENGTHS = [0, 1, 1, 2, 7, 8, 9, 16, 17, 33, 64, 65, 100, 130, 257]


class Recipe(Builder):
    """`results` are the graph's, and `fuses` says that it must store no scores."""

    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.results, self.fuses = [], True
        self.dtype = self.pick(*FLOATS, "f32")
        self.retains = self.coin(0.3)
        self.dk = self.pick(*WIDTHS)
        self.dv = self.dk if self.coin(0.7) else self.pick(*WIDTHS)
        self.kv_heads = self.pick(1, 2, 3)
        self.heads = self.kv_heads * (1 if self.retains else self.pick(1, 1, 2, 5))
        self.batch = self.pick((), (1,), (2,), ("batch",), ("batch",), ("batch",), (2, "batch"))
        self.queries = self.pick("queries", "queries", "queries", self.pick(*LENGTHS[1:]))
        self.keys = self.queries if self.coin() else self.pick("keys", "keys", 1, 70)
        self.source = None

        q, k, v = self.pick(self.given_heads, self.projected_heads)()
        heads = self.retention(q, k, v) if self.retains else self.attention(q, k, v)
        self.results.insert(0, self.finish(heads))

    def coin(self, chance=0.5):
        return self.random.random() < chance

    def pick(self, *choices):
        return self.random.choice(choices)

    def draw_sizes(self, rng):
        sizes = {name: int(rng.choice(LENGTHS)) for name in ("queries", "keys")}
        sizes["batch"] = int(rng.choice([0, 1, 1, 1, 2, 2, 3]))
        if sizes["queries"] < 3 and rng.random() < 0.3:
            sizes["keys"] = 2100
        sizes |= {"pages": 5, "page": int(rng.choice([1, 16, 23])), "slots": int(rng.integers(6))}
        sizes["paged"] = sizes["page"] * sizes["slots"]
        sizes["capacity"] = sizes.get(self.keys, self.keys) + 20
        return sizes

    # Leaves

    def normal(self, dims, dtype=None, spread=1.0):
        dtype = dtype or self.dtype
        return self.input(
            tuple(dims), dtype, lambda rng, shape: store(rng.standard_normal(shape) * spread, dtype)
        )

    def index(self, low, high):
        return self.input(None, "index", lambda rng, _: np.array(rng.integers(low, high + 1)))

    def broadcast(self, dims):
        """Some of `dims`, as they may be given for all of them."""
        return tuple(n if self.coin() else 1 for n in dims[self.random.randrange(len(dims)) :])

    def keep(self, x, chance=0.06):
        """A second use, which a fusion must respect."""
        if self.coin(chance):
            self.results.append(x)
        return x

    # Q, K and V

    def given(self, dims):
        order = list(range(len(dims)))
        if self.coin(0.6):
            return self.normal(dims)
        if self.coin():
            order[-3], order[-2] = order[-2], order[-3]
        else:
            self.random.shuffle(order)
        return self.transpose(self.normal([dims[i] for i in order]), np.argsort(order).tolist())

    def given_heads(self):
        q = self.given([*self.batch, self.heads, self.queries, self.dk])
        if len(self.batch) == 1 and not self.retains and self.coin(0.25):
            table = self.input(
                (*self.batch, "slots"), "i32", lambda rng, n: rng.integers(-1, 7, n, np.int32)
            )
            caches = (self.normal(["pages", self.kv_heads, "page", n]) for n in (self.dk, self.dv))
            return q, *(self.paged(cache, table) for cache in caches)
        shape = [*self.batch, self.kv_heads, self.keys]
        return q, self.given([*shape, self.dk]), self.given([*shape, self.dv])

    def project(self, x, width):
        depth, transposed = x.dims[-1], self.coin(0.3)
        shape = (depth, width) if transposed else (width, depth)
        dtype = self.pick(self.dtype, self.dtype, self.dtype, "f16")
        if self.coin(0.4):
            weight = self.constant(self.rng.standard_normal(shape) * depth**-0.5, dtype)
        else:
            weight = self.normal(shape, dtype, depth**-0.5)
        bias = [self.normal([width])] if self.coin() else []
        return self.keep(self.linear(x, weight, transposed, *bias))

    def projected_heads(self):
        x = self.source = self.normal([*self.batch, self.queries, self.pick(1, 9, 32, 70)])
        memory = x if self.keys == self.queries else self.normal([*self.batch, self.keys, 12])
        counts = [self.heads, self.kv_heads, self.kv_heads]
        widths = (np.array(counts) * [self.dk, self.dk, self.dv]).tolist()
        if memory is x and self.coin(0.4):
            packed = self.project(x, sum(widths))
            parts = [self.columns(packed, sum(widths[:i]), widths[i]) for i in range(3)]
        else:
            parts = list(map(self.project, [x, memory, memory], widths))
        q, k, v = map(self.split_heads, parts, counts)

        past = self.index(0, 20)
        if self.coin(0.2):
            q, k = (self.norm(y, 1, True, self.normal([self.dk])) for y in (q, k))
        if self.dk > 1 and self.coin():
            width = self.pick(self.dk // 2, self.random.randint(1, self.dk // 2)) * 2
            pairing = self.pick("interleaved", "half_split")
            q, k = (self.keep(self.rope(y, pairing, width, past)) for y in (q, k))
        if not self.retains and self.coin(0.25):
            caches = (self.normal([*y.dims[:-2], "capacity", y.dims[-1]]) for y in (k, v))
            k, v = (self.keep(self.append(*x, past), 0.7) for x in zip((k, v), caches, strict=True))
        return q, k, v

    # Scores

    def dots(self, q, k, dtype):
        factor, on_queries = self.dk**-0.5, self.coin(0.3)
        q = self.scale(q, factor) if on_queries else q
        transposed = self.coin(0.8)
        if not transposed:
            *batch, rows, columns = range(len(k.dims))
            k = self.transpose(k, [*batch, columns, rows])
        scores = self.matmul(q, k, dtype, transposed, self.heads != self.kv_heads)
        return scores if on_queries else self.scale(scores, factor)

    def modify(self, s):
        match self.pick("factor", "softcap", "bias", "slope"):
            case "factor":
                factor = self.input(None, s.dtype, lambda rng, _: store(rng.normal(), s.dtype))
                return self.scale(s, factor)
            case "softcap":
                return self.scale(self.unary("math.tanh", np.tanh, self.scale(s, 0.5)), 2)
            case "bias":
                return self.mask(s, self.normal(self.broadcast(s.dims), self.pick(*FLOATS)))
        body = """%far = arith.minsi %age, {1.name} : index
            %integer = arith.index_cast %far : index to i32
            %real = arith.sitofp %integer : i32 to f32 %slope = arith.constant 0.0625 : f32
            %element = arith.mulf %real, %slope : f32"""
        bias = self.of_ages(s, body, "f32", lambda age, n: age.clip(max=n) / 16, self.index(0, 40))
        return self.mask(s, bias)

    def hide(self, s):
        def runs(rng, shape):
            return np.cumsum(rng.random(shape) < rng.choice([0.01, 0.5]), -1) % 2 == rng.integers(2)

        match self.pick("causal", "causal", "window", "boolean", "additive"):
            case "causal":
                return self.causal(s, self.pick("top_left", "bottom_right", None) or self.offset())
            case "window":
                body = "%element = arith.cmpi slt, %age, {1.name} : index"
                return self.mask(s, self.of_ages(s, body, "i1", np.less, self.offset()))
            case "boolean":
                return self.mask(s, self.input(self.broadcast(s.dims), "i1", runs))

        def additive(rng, shape):
            return np.where(runs(rng, shape), rng.normal(size=shape), -np.inf).astype(np.float32)

        return self.mask(s, self.input(self.broadcast(s.dims), "f32", additive))

    def offset(self):
        return self.index(-10, 90)

    def attention(self, q, k, v):
        scores = self.dots(q, k, self.pick("f32", "f32", self.dtype))
        for step in (self.modify, self.hide):
            for _ in range(self.pick(0, 1, 1, 2)):
                scores = step(scores)
        sink = [self.normal(self.broadcast(q.dims[:-2]), "f32")] if self.coin(0.15) else []
        weights = self.softmax(scores, *sink)
        if self.coin(0.2):
            self.results.append(self.logsumexp(scores))
            # The kernel's own sum would hold the sink.
            self.fuses &= not sink
        if self.coin(0.08):
            self.results.append(weights)
            self.fuses = False
        weights = self.convert(weights, self.dtype) if self.coin() else weights
        return self.matmul(weights, v, self.dtype, grouped=self.heads != self.kv_heads)

    def retention(self, q, k, v):
        def rates(rng, shape):
            return np.asarray(rng.choice([0.25, 0.9, 0.97, 1], shape))

        scores = self.dots(q, k, "f32")
        if self.coin(0.2):
            weights = self.unary("math.tanh", np.tanh, scores)
            return self.matmul(self.scale(weights, 0.1), v, self.dtype)
        gamma = self.input(self.broadcast(q.dims[:-2]) if self.coin(0.8) else None, "f64", rates)
        weights = self.decay(scores, gamma, self.pick("top_left", "top_left", "bottom_right"))
        heads = self.matmul(weights, v, self.dtype)
        if self.coin(0.4):
            state = self.normal([*q.dims[:-2], self.dk, self.dv], "f32", self.dk**-0.5)
            heads = self.binary("arith.addf", np.add, heads, self.read_state(q, state, gamma))
            if self.coin(0.8):
                self.results.append(self.update_state(k, v, gamma, state))
        return heads

    def finish(self, x):
        self.keep(x)
        groups = 1
        if self.coin(0.6):
            x, groups = self.keep(self.concat_heads(x)), self.heads
        elif self.coin():
            x = self.transpose(x, self.random.sample(range(len(x.dims)), len(x.dims)))
        is_static = isinstance(x.dims[-1], int)
        if is_static and self.coin(0.6 if self.retains else 0.15):
            weight = [self.normal(x.dims[-1:])] if self.coin() else []
            x = self.keep(self.norm(x, self.pick(groups, groups, 1), self.coin(), *weight))
        if self.coin(0.25):
            gate = self.unary("math.tanh", np.tanh, self.normal(x.dims))
            x = self.binary("arith.mulf", np.multiply, x, gate)
        if is_static and self.coin():
            x = self.project(x, self.source.dims[-1] if self.source else self.pick(3, 32, 67))
        if self.source and self.source.dims == x.dims and self.coin():
            x = self.binary("arith.addf", np.add, x, self.source)
        return x
