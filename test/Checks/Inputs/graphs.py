"""Graphs that index or divide with data."""

from harness import ops
from harness.builder import argument, call, generate, read, sizes_of, static, where
from harness.graphs import Graph, example


def arguments(**types):
    return [argument(*pair) for pair in types.items()]


def graph_of(function, **types):
    inputs = arguments(**types)
    return Graph.of(function.__name__, inputs, function(*inputs))


def biased(name, bias, causal=False, **types):
    """An attention whose scores gain what `bias` makes of head, query, key and the arguments."""
    q, v, *others = inputs = arguments(q="?x?x16xf32", v="?x?x16xf32", **types)
    heads, tokens, _ = sizes_of(q)
    terms = generate([heads, tokens, tokens], lambda *at: bias(*at, *others))
    scores = ops.dots(q, q) + terms
    weights = ops.softmax(ops.causal(scores) if causal else scores)
    return Graph.of(name, inputs, [ops.matmul(weights, v)])


# The distance is negative at the keys that the mask hides.
DISTANCES = biased(
    "distances",
    lambda h, i, j, table, buckets: read(table, h, read(buckets, i - j)),
    causal=True,
    table="?x?xf32",
    buckets="?xi32",
)

# Past the first `count` keys, neither the read nor the quotient is chosen.
QUOTIENTS = biased(
    "quotients",
    lambda h, i, j, divisors, count: where(j < count, i.to("i32") / read(divisors, j), 0).to("f32"),
    divisors="?xi32",
    count="index",
)

PAGED = example("paged", "f32", 16)

FUSED = Graph(
    "fused",
    """!heads = tensor<1x1x?x16xf32>
    !cache = tensor<?x1x4x16xf32>
    func.func @fused(%q: !heads, %cache: !cache, %pages: tensor<1x?xi32>,
                     %terms: tensor<?xf32>) -> !heads {
      %out = attn.attention ins(%q, %cache, %cache : !heads, !cache, !cache)
          pages(%pages : tensor<1x?xi32>) captures(%terms : tensor<?xf32>) outs(%q : !heads) score {
      ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index, %t: !attn.table<1, f32>):
        %term = attn.read %t[%j : index] : !attn.table<1, f32>
        %sum = arith.addf %s, %term : f32
        attn.yield %sum : f32
      } mask {
      ^bb0(%b: index, %h: index, %i: index, %j: index, %t: !attn.table<1, f32>):
        %past = arith.cmpi sle, %j, %i : index
        attn.yield %past : i1
      } -> !heads
      return %out : !heads
    }""",
)


def gather(table, ids):
    rows = sizes_of(table)[0]

    def element(sequence, token, column):
        given = read(ids, sequence, token).to("index")
        row = where(given < 0, given + rows, given)
        return read(table, row, column, attributes='{attn.label = "100% {}"}')

    return [generate([*sizes_of(ids), static(4)], element)]


def integers(x, y):
    return [call(op, x, y) for op in ("divsi", "remsi", "shli", "shrsi")]


def append(rows, keys, values, lengths):
    return [ops.append(rows, cache, lengths) for cache in (keys, values)]


def append_to_pages(rows, keys, values, lengths, table):
    return [ops.append(rows, cache, lengths, table) for cache in (keys, values)]


def decay(q, gamma):
    return [ops.matmul(ops.decay(ops.dots(q, q), gamma), q)]


GATHER = graph_of(gather, table="?x4xf32", ids="?x?xi64")
INTEGERS = graph_of(integers, x="?xi32", y="?xi32")
APPEND = graph_of(append, rows="?x?x4xf32", keys="?x?x4xf32", values="?x?x4xf32", lengths="?xi32")
APPEND_TO_PAGES = graph_of(
    append_to_pages,
    **dict.fromkeys(["rows", "keys", "values"], "?x1x?x4xf32"),
    lengths="?xi32",
    table="?x?xi32",
)
DECAY = graph_of(decay, q="?x?x16xf32", gamma="?xf64")

# Neither op is pointwise: one sums, and the other reads a single element.
BAG = Graph(
    "bag",
    """func.func @bag(%table: tensor<?xf32>, %ids: tensor<?xi32>,
                      %first: tensor<1xi32>) -> tensor<f32> {
      %c0 = arith.constant 0 : index
      %zero = arith.constant 0.0 : f32
      %number = tensor.extract %first[%c0] : tensor<1xi32>
      %place = arith.index_cast %number : i32 to index
      %start = tensor.extract %table[%place] : tensor<?xf32>
      %init = tensor.splat %start : tensor<f32>
      %sum = linalg.reduce ins(%ids : tensor<?xi32>) outs(%init : tensor<f32>) dimensions = [0]
          (%id: i32, %total: f32) {
        %at = arith.index_cast %id : i32 to index
        %element = tensor.extract %table[%at] : tensor<?xf32>
        %padding = arith.cmpi slt, %at, %c0 : index
        %term = arith.select %padding, %zero, %element : f32
        %next = arith.addf %total, %term : f32
        linalg.yield %next : f32
      }
      return %sum : tensor<f32>
    }""",
)
