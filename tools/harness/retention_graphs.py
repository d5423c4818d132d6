"""The retention graphs that checks and benchmarks compile."""

from dataclasses import dataclass

from harness.graphs import Graph, scale_for


def _scalar_code(body: str) -> str:
    """Weights from scalar code on the score %s, the head's gamma %g, and %age, which is i - j."""
    return f"""
      %weights = linalg.map ins(%dots : !scores) outs(%dots : !scores) (%s: f32, %unused: f32) {{
        %zero = arith.constant 0.0 : f32
        %h = linalg.index 1 : index
        %i = linalg.index 2 : index
        %j = linalg.index 3 : index
        %gap = arith.subi %i, %j : index
        %whole = arith.index_cast %gap : index to i64
        %age = arith.sitofp %whole : i64 to f32
        %wide = tensor.extract %gamma[%h] : !gamma
        %g = arith.truncf %wide : f64 to f32
        {body}
        linalg.yield %w : f32
      }}"""


def _row_sums(matrix: str, name: str) -> str:
    return f"""
      {name} = linalg.reduce {{ arith.addf }} ins({matrix} : !scores) outs(%no_sums : !rows)
          dimensions = [3]"""


def _divide_rows(matrix: str, sums: str, name: str, divisor: str) -> str:
    """`divisor` makes %d of a row's %sum."""
    return f"""
      {name} = linalg.generic {{
          indexing_maps = [affine_map<(b, h, i, j) -> (b, h, i)>,
                           affine_map<(b, h, i, j) -> (b, h, i, j)>],
          iterator_types = ["parallel", "parallel", "parallel", "parallel"]}}
          ins({sums} : !rows) outs({matrix} : !scores) {{
      ^bb0(%sum: f32, %x: f32):
        {divisor}
        %y = arith.divf %x, %d : f32
        linalg.yield %y : f32
      }} -> !scores"""


def _stabilised(absolute: bool) -> str:
    """The paper's: D over the root of its rows' sums, and the scores over theirs."""
    at_least_one = """%size = math.absf %sum : f32
        %d = arith.maximumf %size, %one : f32"""
    return f"""
      %one = arith.constant 1.0 : f32
      %none = arith.constant 0.0 : f32
      {"".join(f"%c{i} = arith.constant {i} : index " for i in range(4))}
      {"".join(f"%n{i} = tensor.dim %dots, %c{i} : !scores " for i in range(4))}
      %no_sums = tensor.splat %none[%n0, %n1, %n2] : !rows
      %ones = tensor.splat %one[%n0, %n1, %n2, %n3] : !scores
      %decay = attn.decay %ones by %gamma causal top_left : !scores, !gamma
      {_row_sums("%decay", "%decay_sums")}
      {_divide_rows("%decay", "%decay_sums", "%even", "%d = math.sqrt %sum : f32")}
      %scores = arith.mulf %dots, %even : !scores
      %sizes = math.absf %scores : !scores
      {_row_sums("%sizes" if absolute else "%scores", "%score_sums")}
      {_divide_rows("%scores", "%score_sums", "%weights", at_least_one)}"""


#: Ways from %dots to %weights.
DECAYS = {
    "op": "%weights = attn.decay %dots by %gamma causal top_left : !scores, !gamma",
    "bottom_right": "%weights = attn.decay %dots by %gamma causal bottom_right : !scores, !gamma",
    "pow": _scalar_code("""%seen = arith.cmpf oge, %age, %zero : f32
        %power = math.powf %g, %age : f32
        %d = arith.select %seen, %power, %zero : f32
        %w = arith.mulf %s, %d : f32"""),
    "exp": _scalar_code("""%hidden = arith.cmpi sgt, %j, %i : index
        %rate = math.log %g : f32
        %safe = arith.maximumf %age, %zero : f32
        %exponent = arith.mulf %rate, %safe : f32
        %d = math.exp %exponent : f32
        %decayed = arith.mulf %d, %s : f32
        %w = arith.select %hidden, %zero, %decayed : f32"""),
    # Only earlier keys, and the latest of them already decayed once.
    "strict": _scalar_code("""%seen = arith.cmpi slt, %j, %i : index
        %flag = arith.uitofp %seen : i1 to f32
        %size = math.absf %age : f32
        %power = math.powf %g, %size : f32
        %d = arith.mulf %power, %flag : f32
        %w = arith.mulf %s, %d : f32"""),
    "linear": _scalar_code("""%seen = arith.cmpi ule, %j, %i : index
        %w = arith.select %seen, %s, %zero : f32"""),
    "stabilised": _stabilised(absolute=False),
    "absolute": _stabilised(absolute=True),
    # These have no form in linear time.
    "dense": "%weights = arith.mulf %dots, %decay : !scores",
    "harmonic": _scalar_code("""%seen = arith.cmpi sle, %j, %i : index
        %d = arith.addf %age, %g : f32
        %decayed = arith.divf %s, %d : f32
        %w = arith.select %seen, %decayed, %zero : f32"""),
}

#: Ways from %sums to %out.
NORMS = {
    "": "%out = tensor.cast %sums : !values to !values",
    "norm": "%out = attn.group_norm %sums axes [3] : !values",
    "tokens": "%out = attn.group_norm %sums axes [2, 3] : !values",
    "gated": """
      %normed = attn.group_norm rms %sums axes [3] groups 2 weight(%weight : !channels)
          {epsilon = 0.25} : !values
      %out = arith.mulf %normed, %gate : !values""",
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

    @property
    def graph(self) -> Graph:
        arguments = "%q: !keys, %k: !keys, %v: !values, %gamma: !gamma"
        arguments += ", %decay: !scores" * (self.decay == "dense") + ", %state: !state" * self.state
        arguments += ", %weight: !channels, %gate: !values" * (self.norm == "gated")
        types = "!values" + ", !state" * self.state
        carry = """
          %earlier = attn.read_state %scaled, %state by %gamma : (!keys, !state, !gamma) -> !values
          %sums = arith.addf %recent, %earlier : !values
          %next = attn.update_state %k, %v by %gamma from %state
              : (!keys, !values, !gamma, !state) -> !state"""
        text = f"""
        !keys = tensor<?x?x?x{self.dk}x{self.dtype}>
        !values = tensor<?x?x?x{self.dv}x{self.dtype}>
        !channels = tensor<{self.dv}xf32>
        !scores = tensor<?x?x?x?xf32>
        !rows = tensor<?x?x?xf32>
        !state = tensor<?x?x{self.dk}x{self.dv}xf32>
        !gamma = tensor<?xf64>
        func.func @retention({arguments}) -> ({types}) {{
          %scaled = attn.scale %q by {scale_for(self.dk)} : !keys
          %dots = attn.matmul %scaled, %k transpose_rhs : (!keys, !keys) -> !scores
          {DECAYS[self.decay]}
          {"%recent" if self.state else "%sums"} = attn.matmul %weights, %v
              : (!scores, !values) -> !values
          {carry * self.state}
          {NORMS[self.norm]}
          return %out{", %next" * self.state} : {types}
        }}"""
        traits = [self.decay, self.dtype, f"d{self.dk}v{self.dv}", self.norm, "state" * self.state]
        return Graph("-".join(filter(None, ["retention", *traits])), text)
