"""Graphs that index or divide with data."""

from harness.graphs import Graph, example


def biased(name, body, arguments, mask=""):
    """An attention whose scores gain `%bias`, which `body` computes from `%h`, `%i` and `%j`."""
    return Graph(
        name,
        f"""!heads = tensor<?x?x16xf32>
        !scores = tensor<?x?x?xf32>
        func.func @biased(%q: !heads, %v: !heads, {arguments}) -> !heads {{
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %heads = tensor.dim %q, %c0 : !heads
          %tokens = tensor.dim %q, %c1 : !heads
          %terms = tensor.generate %heads, %tokens, %tokens {{
          ^bb0(%h: index, %i: index, %j: index):
            {body}
            tensor.yield %bias : f32
          }} : !scores
          %dots = attn.matmul %q, %q transpose_rhs : (!heads, !heads) -> !scores
          %sums = arith.addf %dots, %terms : !scores
          {f"%masked = attn.mask %sums {mask} : !scores" if mask else ""}
          %weights = attn.softmax {"%masked" if mask else "%sums"} : !scores
          %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
          return %out : !heads
        }}""",
    )


# The distance is negative at the keys that the mask hides.
DISTANCES = biased(
    "distances",
    """%distance = arith.subi %i, %j : index
    %number = tensor.extract %buckets[%distance] : tensor<?xi32>
    %bucket = arith.index_cast %number : i32 to index
    %bias = tensor.extract %table[%h, %bucket] : tensor<?x?xf32>""",
    "%table: tensor<?x?xf32>, %buckets: tensor<?xi32>",
    mask="causal top_left",
)

# Past the first `count` keys, neither the read nor the quotient is chosen.
QUOTIENTS = biased(
    "quotients",
    """%zero = arith.constant 0 : i32
    %counts = arith.cmpi slt, %j, %count : index
    %divisor = tensor.extract %divisors[%j] : tensor<?xi32>
    %query = arith.index_cast %i : index to i32
    %quotient = arith.divsi %query, %divisor : i32
    %term = arith.select %counts, %quotient, %zero : i32
    %bias = arith.sitofp %term : i32 to f32""",
    "%divisors: tensor<?xi32>, %count: index",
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

GATHER = Graph(
    "gather",
    """func.func @gather(%table: tensor<?x4xf32>, %ids: tensor<?x?xi64>) -> tensor<?x?x4xf32> {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %rows = tensor.dim %table, %c0 : tensor<?x4xf32>
      %batch = tensor.dim %ids, %c0 : tensor<?x?xi64>
      %tokens = tensor.dim %ids, %c1 : tensor<?x?xi64>
      %out = tensor.generate %batch, %tokens {
      ^bb0(%b: index, %t: index, %x: index):
        %id = tensor.extract %ids[%b, %t] : tensor<?x?xi64>
        %given = arith.index_cast %id : i64 to index
        %negative = arith.cmpi slt, %given, %c0 : index
        %from_end = arith.addi %given, %rows : index
        %row = arith.select %negative, %from_end, %given : index
        %element = tensor.extract %table[%row, %x] {attn.label = "100% {}"} : tensor<?x4xf32>
        tensor.yield %element : f32
      } : tensor<?x?x4xf32>
      return %out : tensor<?x?x4xf32>
    }""",
)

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

INTEGERS = Graph(
    "integers",
    """!x = tensor<?xi32>
    func.func @integers(%x: !x, %y: !x) -> (!x, !x, !x, !x) {
      %quotient = arith.divsi %x, %y : !x
      %rest = arith.remsi %x, %y : !x
      %left = arith.shli %x, %y : !x
      %right = arith.shrsi %x, %y : !x
      return %quotient, %rest, %left, %right : !x, !x, !x, !x
    }""",
)

APPEND = Graph(
    "append",
    """!rows = tensor<?x?x4xf32>
    func.func @append(%rows: !rows, %keys: !rows, %values: !rows,
                      %lengths: tensor<?xi32>) -> (!rows, !rows) {
      %k = attn.append %rows to %keys at(%lengths : tensor<?xi32>) : !rows, !rows
      %v = attn.append %rows to %values at(%lengths : tensor<?xi32>) : !rows, !rows
      return %k, %v : !rows, !rows
    }""",
)

DECAY = Graph(
    "decay",
    """!heads = tensor<?x?x16xf32>
    !scores = tensor<?x?x?xf32>
    func.func @decay(%q: !heads, %gamma: tensor<?xf64>) -> !heads {
      %dots = attn.matmul %q, %q transpose_rhs : (!heads, !heads) -> !scores
      %weights = attn.decay %dots by %gamma causal top_left : !scores, tensor<?xf64>
      %out = attn.matmul %weights, %q : (!scores, !heads) -> !heads
      return %out : !heads
    }""",
)
