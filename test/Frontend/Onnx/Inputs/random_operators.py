"""Each function adds one operator to a `Case` of random-models.py, in a random valid form."""

import math

import numpy as np
from onnx import helper, numpy_helper

FLOATS = ["float32", "float32", "float32", "float16", "float64"]
INDICES = ["int64", "int32"]
INTEGERS = [*INDICES, "int16", "int8", "uint8"]
NUMBERS = FLOATS + INTEGERS
ALL = [*NUMBERS, "bool"]
END = 2**63 - 1
OPERATORS = []


class UnsuitableError(Exception):
    """What was drawn so far has no defined result with this operator."""


def operator(function):
    OPERATORS.append(function)
    return function


def need(condition):
    if not condition:
        raise UnsuitableError


def with_axes(c, op, x, axes, since, **attributes):
    """Axes became an input at some opset."""
    if axes is None:
        return c.node(op, x, **attributes)
    if c.opset < since:
        return c.node(op, x, axes=axes, **attributes)
    return c.node(op, x, c.constant(axes, "int64"), **attributes)


def indices_into(c, size, shape, dtype="int64"):
    need(size > 0 or 0 in shape)
    return c.random.integers(-size, max(size, 1), shape).astype(dtype)


@operator
def function(c):
    names = """Ceil Cos Erf Exp Floor HardSwish IsNaN Log Mish Reciprocal Round Sigmoid Sin Softplus
        Sqrt Tanh Identity Dropout"""
    c.node(c.pick(names.split()), c.operand(FLOATS, wide=True))


@operator
def activation(c):
    op, attributes = c.pick(
        [
            ("Elu", {"alpha": 0.5}),
            ("Gelu", {"approximate": "tanh"}),
            ("HardSigmoid", {"alpha": 0.25, "beta": 0.75}),
            ("IsInf", {"detect_negative": 0, "detect_positive": c.between(0, 1)}),
            ("LeakyRelu", {"alpha": -2.0}),
            ("Swish", {"alpha": 2.0}),
        ]
    )
    c.node(op, c.operand(FLOATS, wide=op != "Gelu"), **c.some(**attributes))


@operator
def unary(c):
    op = c.pick(["Abs", "Neg", "Sign", "Relu", "Not", "BitwiseNot"])
    c.node(op, c.operand({"Not": ["bool"], "BitwiseNot": INTEGERS}.get(op, NUMBERS), wide=True))


@operator
@operator
def binary(c):
    names, types = c.pick(
        [
            ("Add Sub Mul", NUMBERS),
            ("Equal Less Greater LessOrEqual GreaterOrEqual", NUMBERS),
            ("And Or Xor Equal", ["bool"]),
            ("BitwiseAnd BitwiseOr BitwiseXor", INTEGERS),
        ]
    )
    x = c.operand(types, wide=True)
    pair = [x, c.tensor(c.partner(x.shape), x.dtype, c.coin(0.3))]
    c.node(c.pick(names.split()), *pair[:: c.pick([1, -1])])


@operator
def variadic(c):
    op = c.pick(["Max", "Min", "Sum", "Mean"])
    inputs = [c.operand(NUMBERS if op in ("Max", "Min") else FLOATS, wide=True)]
    for _ in range(c.between(0, 2)):
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        inputs.append(c.tensor(c.partner(shape), inputs[0].dtype))
    c.node(op, *inputs)


@operator
def division(c):
    x = c.operand(NUMBERS, wide=True)
    divisor = c.numbers(c.partner(x.shape), x.dtype)
    if x.dtype in INTEGERS:
        divisor = np.where((divisor == 0) | (divisor == -1), 7, divisor).astype(x.dtype)
    if c.coin():
        c.node("Div", x, c.given(divisor))
    else:
        c.node("Mod", x, c.given(divisor), fmod=int(x.dtype in FLOATS or c.coin()))


@operator
def power(c):
    x = c.operand(FLOATS + INDICES)
    exponent = c.numbers(c.partner(x.shape) if c.coin() else [], c.pick(FLOATS + INDICES))
    if x.dtype in INDICES:
        need(np.abs(x.array).max(initial=0) < 10)
        exponent = np.abs(exponent).round()
    c.node("Pow", x, c.given(exponent) if c.coin() else c.constant(exponent))


@operator
def where(c):
    x = c.operand(ALL, wide=True)
    y = c.tensor(c.partner(x.shape), x.dtype)
    c.node("Where", c.tensor(c.partner(np.broadcast_shapes(x.shape, y.shape)), "bool"), x, y)


@operator
def clip(c):
    x = c.operand(NUMBERS, wide=True)
    c.node("Clip", x, *(c.tensor([], x.dtype) if c.coin(0.7) else None for _ in range(2)))


@operator
def cast(c):
    dtype = c.pick(ALL)
    x = c.operand(ALL, wide=dtype not in INTEGERS)
    if x.dtype in FLOATS and dtype in INTEGERS:
        need(dtype != "uint8" or (x.array >= 0).all())
    if c.coin(0.2):
        c.node("CastLike", x, c.tensor(c.shape(), dtype))
    else:
        c.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@operator
@operator
def reduction(c):
    kind = c.pick(["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare"])
    x = c.operand(
        ALL if kind in ("Max", "Min") else FLOATS + INDICES, most=2 if kind == "Prod" else 4
    )
    need(x.array.size < 10 or kind != "Prod")
    need(x.array.size > 0 or kind != "Mean")
    since = 13 if kind == "Sum" else 18
    attributes = c.some(keepdims=c.between(0, 1))
    if c.opset >= since:
        attributes |= c.some(noop_with_empty_axes=c.between(0, 1))
    axes = c.axes(x.rank, int(c.opset < since)) if x.rank and c.coin(0.8) else None
    with_axes(c, f"Reduce{kind}", x, axes, since, **attributes)


@operator
def extreme(c):
    x = c.operand(NUMBERS, 1)
    axis = c.axis(x.rank)
    need(x.shape[axis] > 0)
    last = c.some(select_last_index=1) if c.opset > 11 else {}
    c.node(c.pick(["ArgMax", "ArgMin"]), x, axis=axis, **c.some(keepdims=0), **last)


@operator
def running_sum(c):
    x = c.operand(FLOATS + INDICES, 1, wide=True)
    axis = c.constant(c.axis(x.rank), c.pick(INDICES))
    c.node("CumSum", x, axis, **c.some(exclusive=c.between(0, 1), reverse=c.between(0, 1)))


@operator
def softmax(c):
    x = c.operand(FLOATS if c.opset >= 13 else ["float32"], 1)
    c.node(c.pick(["Softmax", "LogSoftmax"]), x, **c.some(axis=c.axis(x.rank)))


@operator
def layer_norm(c):
    x = c.operand(["float32", "float64"], 1)
    axis = c.axis(x.rank)
    need(0 not in x.shape[axis:])
    scale, bias = (c.tensor(c.narrowed(x.shape[axis:]), x.dtype) for _ in range(2))
    attributes = {"axis": axis, "epsilon": 0.125}
    if c.coin():
        c.node("RMSNormalization", x, scale, **attributes)
    else:
        bias = bias if c.coin() else None
        c.node("LayerNormalization", x, scale, bias, outputs=c.between(1, 3), **attributes)


@operator
def channel_norm(c):
    x = c.operand(["float32"], 3)
    channels = x.shape[1]
    need(0 not in x.shape[1:])
    groups = c.pick([n for n in range(1, channels + 1) if channels % n == 0])
    op = c.pick(["Group", "Group", "Instance", "Batch", "Lp"])
    count = groups if op == "Group" and c.opset < 21 else channels
    vectors = [c.given(np.abs(c.numbers([count], x.dtype))) for _ in range(4)]
    if op == "Lp":
        c.node("LpNormalization", x, **c.some(axis=c.axis(x.rank), p=1))
    elif op == "Batch":
        c.node("BatchNormalization", x, *vectors, epsilon=0.125)
    else:
        attributes = {"num_groups": groups} if op == "Group" else {}
        c.node(f"{op}Normalization", x, *vectors[:2], epsilon=0.125, **attributes)


@operator
def matmul(c):
    x = c.operand(FLOATS + INDICES, 1)
    shape = [*c.partner(x.shape[:-2]), x.shape[-1], c.size()] if c.coin(0.8) else x.shape[-1:]
    c.node("MatMul", x, c.tensor(shape, x.dtype))


@operator
def matmul_integer(c):
    x = c.operand(["int8", "uint8"], 2, wide=True)
    y = c.tensor([x.shape[-1], c.size()], x.dtype, wide=True)
    shapes = [], c.pick([[], y.shape[1:]])
    c.node("MatMulInteger", x, y, *(c.tensor(s, x.dtype) if c.coin() else None for s in shapes))


@operator
def gemm(c):
    x = c.operand(FLOATS + INDICES, 2, 2)
    flip_left, flip_right = c.between(0, 1), c.between(0, 1)
    rows, depth = x.shape[:: 1 - 2 * flip_left]
    columns = c.size()
    y = c.tensor([depth, columns][:: 1 - 2 * flip_right], x.dtype)
    bias = c.tensor(c.narrowed([rows, columns]), x.dtype) if c.coin(0.7) else None
    factors = c.some(
        alpha=c.pick([-2.0, 0.5] if x.dtype in FLOATS else [-2.0]), beta=c.pick([0.0, 3.0])
    )
    c.node("Gemm", x, y, bias, transA=flip_left, transB=flip_right, **factors)


@operator
def einsum(c):
    need(c.previous is None)
    dtype = c.pick(["float32", "float32", "float64", *INDICES])
    sizes = {label: min(c.size(), 5) for label in "abcdE"}
    batch = c.shape(1, 2) if c.coin(0.3) else None
    terms = ["".join(c.random.choice(list(sizes), c.between(0, 3))) for _ in range(c.between(1, 4))]
    inputs = []
    for term in terms:
        leading = [1 if c.coin(0.3) else size for size in batch or []]
        inputs.append(c.tensor(leading + [sizes[label] for label in term], dtype))
    dots = "..." if batch else ""
    equation = ",".join(dots + term for term in terms)
    if c.coin(0.8):
        labels = c.random.permutation(sorted(set("".join(terms))))
        equation += f" -> {dots}" + "".join(label for label in labels if c.coin())
    need(equation)
    c.node("Einsum", *inputs, equation=equation)


@operator
def convolution(c):
    x = c.operand(["float32"], 3)
    rank, channels = x.rank - 2, x.shape[1]
    need(0 not in x.shape[1:])
    groups = c.pick([n for n in range(1, channels + 1) if channels % n == 0])
    kernel = [c.between(1, min(3, size)) for size in x.shape[2:]]
    attributes = c.some(strides=[c.between(1, 3) for _ in kernel], kernel_shape=kernel)
    if c.coin(0.3):
        attributes["auto_pad"] = c.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])
    elif c.coin(0.7):
        attributes["pads"] = [c.between(1, 2) for _ in range(2 * rank)]
        attributes["dilations"] = [c.between(1, 2) for _ in kernel]
    count = groups * c.between(1, 3)
    weights = c.tensor([count, channels // groups, *kernel], x.dtype)
    bias = c.tensor([count], x.dtype) if c.coin() else None
    c.node("Conv", x, weights, bias, group=groups, **attributes)


@operator
def shape(c):
    x = c.operand(ALL)
    if c.coin(0.2):
        c.node("Size", x)
    else:
        bounds = c.some(start=c.between(-5, 5), end=c.between(-5, 5)) if c.opset > 14 else {}
        c.node("Shape", x, **bounds)


@operator
def fill(c):
    need(c.previous is None)
    value = numpy_helper.from_array(c.numbers([1], c.pick(ALL), wide=True))
    c.node("ConstantOfShape", c.sizes(c.shape()), **c.some(value=value))


@operator
def count(c):
    need(c.previous is None)
    dtype = c.pick(["float32", "float64", "int16", *INDICES])
    unit = c.pick([1, 1, 3000])
    numbers = [c.between(-9, 9) * unit, c.between(-9, 9) * unit, c.pick([-3, -1, 1, 2]) * unit]
    c.node("Range", *(c.sizes(number, dtype) for number in numbers))


@operator
@operator
def reshape(c):
    x = c.operand(ALL)
    factors = [f for size in x.shape for f in {4: [2, 2], 9: [3, 3]}.get(size, [size])]
    if c.coin(0.3):
        factors = list(c.random.permutation(factors))
    sizes = [1] * c.between(1 if x.array.size != 1 else 0, 4)
    places = sorted(c.between(0, len(sizes) - 1) for _ in factors if sizes)
    for place, factor in zip(places, factors, strict=False):
        sizes[place] *= int(factor)
    allowzero = c.opset >= 14 and c.coin(0.3)
    if not allowzero:
        same = [
            i for i, pair in enumerate(zip(sizes, x.shape, strict=False)) if len(set(pair)) == 1
        ]
        sizes = [0 if i in same and c.coin() else size for i, size in enumerate(sizes)]
    if sizes and x.array.size and c.coin():
        sizes[c.axis(len(sizes))] = -1
    c.node("Reshape", x, c.sizes(sizes), **({"allowzero": 1} if allowzero else {}))


@operator
def reshape_by_own_sizes(c):
    x = c.operand(ALL, 1)
    need(x.array.size > 0)
    own = c.node("Shape", x)
    parts = [c.node("Gather", own, c.constant([axis])) for axis in c.axes(x.rank, x.rank)]
    if len(parts) > 1 and c.coin():
        parts[:2] = [c.node("Mul", *parts[:2])]
    if c.coin():
        parts[c.axis(len(parts))] = c.constant([-1])
    c.node("Reshape", x, c.node("Concat", *parts, axis=0))


@operator
def rearrange(c):
    x = c.operand(ALL, 1)
    op = c.pick(["Flatten", "Transpose", "Squeeze", "Unsqueeze"])
    if op == "Flatten":
        c.node(op, x, **c.some(axis=c.between(-x.rank, x.rank)))
    elif op == "Transpose":
        c.node(op, x, **c.some(perm=c.random.permutation(x.rank).tolist()))
    elif op == "Squeeze":
        axes = [axis for axis in c.axes(x.rank, x.rank) if x.shape[axis] == 1]
        need(axes)
        with_axes(c, op, x, axes[: c.between(1, len(axes))], 13)
    else:
        added = c.between(1, 2)
        with_axes(c, op, x, c.axes(x.rank + added, added)[:added], 13)


@operator
def repeat(c):
    x = c.operand(ALL, most=3)
    if c.coin(0.6) or not x.rank:
        c.node("Expand", x, c.sizes(c.partner(x.shape)))
    else:
        c.node("Tile", x, c.sizes([min(c.size(), 3) for _ in x.shape]))


@operator
@operator
def cut(c):
    x = c.operand(ALL, 1)
    axes = c.axes(x.rank) if c.coin(0.8) else None
    count = len(axes) if axes else c.between(1, x.rank)
    steps = [c.pick([1, 1, 2, 3, -1, -2, END, -END]) for _ in range(count)] if c.coin(0.7) else None
    starts, ends = (
        c.sizes(
            [c.pick([END, -END - 1]) if c.coin(0.15) else c.between(-7, 7) for _ in range(count)]
        )
        for _ in range(2)
    )
    # ONNX Runtime alone reads this end as the start of the axis.
    need(not steps or not any(ends.array[np.less(steps, 0)] == END))
    c.node("Slice", x, starts, ends, axes and c.constant(axes), steps and c.constant(steps))


@operator
def split(c):
    x = c.operand(ALL, 1)
    axis, outputs = c.axis(x.rank), c.between(1, 3)
    size = x.shape[axis]
    parts = np.diff([0, *sorted(c.between(0, size) for _ in range(outputs - 1)), size]).tolist()
    if c.coin():
        need(
            size % outputs == 0
            or (c.opset >= 18 and math.ceil(size / outputs) * (outputs - 1) < size)
        )
        attributes = {"num_outputs": outputs} if c.opset >= 18 else {}
        c.node("Split", x, axis=axis, outputs=outputs, **attributes)
    elif c.opset < 13:
        c.node("Split", x, axis=axis, outputs=outputs, split=parts)
    else:
        c.node("Split", x, c.sizes(parts), axis=axis, outputs=outputs)


@operator
def concat(c):
    x = c.operand(ALL, 1)
    axis, parts = c.axis(x.rank), [x]
    for _ in range(c.between(0, 3)):
        sizes = x.shape
        sizes[axis] = c.size()
        parts.insert(c.between(0, len(parts)), c.tensor(sizes, x.dtype) if c.coin(0.8) else x)
    c.node("Concat", *parts, axis=axis)


@operator
@operator
def pad(c):
    x = c.operand(ALL, 1, 3)
    mode = c.pick(["constant", "constant", "edge", "reflect"] + ["wrap"] * (c.opset >= 19))
    axes = c.axes(x.rank) if c.opset >= 18 and c.coin() else None
    sizes = [x.shape[axis] for axis in axes or range(x.rank)]
    pairs = [(c.between(-min(size, 2), 3), c.between(-min(size, 2), 3)) for size in sizes]
    for size, pair in zip(sizes, pairs, strict=True):
        kept = size + sum(min(amount, 0) for amount in pair)
        need(
            kept >= (mode != "constant") + (max(pair) if mode == "reflect" and min(pair) < 0 else 0)
        )
    amounts = c.sizes(np.transpose(pairs).ravel())
    filler = c.tensor([], x.dtype) if c.coin() else None
    c.node("Pad", x, amounts, filler, axes and c.constant(axes), mode=mode)


@operator
def triangle(c):
    diagonal = c.given(np.int64(c.pick([-20, -2, -1, 0, 1, 3, 2**40]))) if c.coin(0.7) else None
    c.node("Trilu", c.operand(ALL, 2), diagonal, **c.some(upper=c.between(0, 1)))


@operator
def gather(c):
    x = c.operand(ALL, 1, 3)
    axis = c.axis(x.rank)
    indices = indices_into(c, x.shape[axis], c.shape(0, 2), c.pick(INDICES))
    c.node(
        "Gather", x, c.given(indices) if c.coin() else c.sizes(indices, indices.dtype), axis=axis
    )


@operator
def gather_elements(c):
    x = c.operand(ALL, 1)
    axis = c.axis(x.rank)
    sizes = [c.between(1, size) if size and c.coin(0.2) else size for size in x.shape]
    sizes[axis] = c.size()
    indices = indices_into(c, x.shape[axis], sizes, c.pick(INDICES))
    c.node("GatherElements", x, c.given(indices), axis=axis)


@operator
def gather_tuples(c):
    x = c.operand(ALL, 1)
    batch = c.between(0, x.rank - 1) if c.opset >= 12 else 0
    leading = x.shape[:batch] + c.shape(0, 2)
    columns = [
        indices_into(c, size, leading) for size in x.shape[batch : c.between(batch + 1, x.rank)]
    ]
    indices = c.given(np.stack(columns, -1), static=[-1])
    c.node("GatherND", x, indices, **({"batch_dims": batch} if batch else {}))


def pick_reduction(c):
    return c.pick(["none"] + ["add", "mul"] * (c.opset >= 16) + ["max", "min"] * (c.opset >= 18))


@operator
def scatter_elements(c):
    x = c.operand(ALL, 1)
    axis, reduction = c.axis(x.rank), pick_reduction(c)
    sizes = [c.between(1, size) if size and c.coin(0.2) else size for size in x.shape]
    sizes[axis] = x.shape[axis]
    # Without a reduction, no place may be named twice.
    indices = c.random.random(sizes).argsort(axis).take(range(c.between(0, sizes[axis])), axis)
    if reduction != "none":
        indices //= 2
    indices -= x.shape[axis] * c.random.integers(0, 2, indices.shape)
    attributes = {"reduction": reduction} if reduction != "none" else {}
    updates = c.tensor(indices.shape, x.dtype)
    c.node(
        "ScatterElements",
        x,
        c.given(indices.astype(c.pick(INDICES))),
        updates,
        axis=axis,
        **attributes,
    )


@operator
def scatter_tuples(c):
    x = c.operand(ALL, 1)
    reduction, indexed = pick_reduction(c), x.shape[: c.between(1, x.rank)]
    leading = c.shape(0, 2)
    need(math.prod(leading) <= math.prod(indexed))
    places = c.random.permutation(math.prod(indexed))[: math.prod(leading)]
    places = places // 2 if reduction != "none" else places
    indices = np.stack(np.unravel_index(places, np.maximum(indexed, 1)), -1)
    indices -= indexed * c.random.integers(0, 2, indices.shape) * c.coin()
    indices = c.given(indices.reshape([*leading, len(indexed)]), static=[-1])
    updates = c.tensor(leading + x.shape[len(indexed) :], x.dtype)
    c.node(
        "ScatterND",
        x,
        indices,
        updates,
        **({"reduction": reduction} if reduction != "none" else {}),
    )


@operator
def assign_to_slice(c):
    x = c.operand(ALL, 1)
    first, step = c.between(0, x.shape[0]), c.between(1, 3)
    end = c.between(first, x.shape[0])
    rows = c.node("Range", c.sizes(first), c.sizes(end), c.constant(step))
    with_axes(c, "Unsqueeze", rows, [1], 13)
    updates = c.tensor([len(range(first, end, step)), *x.shape[1:]], x.dtype)
    c.node("ScatterND", x, c.outputs[0], updates)


@operator
def write_cache(c):
    x = c.operand(ALL, 2)
    axis, mode = c.between(1, x.rank - 1), c.pick(["linear", "circular"])
    sizes = x.shape
    sizes[axis] = c.between(0, x.shape[axis])
    last = x.shape[axis] - sizes[axis] if mode == "linear" else 20
    starts = c.given(c.random.integers(0, last + 1, x.shape[0])) if c.coin(0.8) else None
    c.node(
        "TensorScatter",
        x,
        c.tensor(sizes, x.dtype),
        starts,
        axis=axis - x.rank * c.coin(),
        mode=mode,
    )


@operator
def rotary(c):
    need(c.previous is None)
    batch, heads, tokens, pairs = c.size(), c.between(1, 3), c.size(), c.between(1, 4)
    rotated = c.between(1, pairs)
    attributes = c.some(interleaved=1) | (
        {"rotary_embedding_dim": 2 * rotated} if rotated < pairs else {}
    )
    if c.coin():
        x = c.tensor([batch, heads, tokens, 2 * pairs], "float32")
    else:
        x, attributes["num_heads"] = c.tensor([batch, tokens, heads * 2 * pairs], "float32"), heads
    positions = c.given(c.random.integers(0, 6, [batch, tokens])) if c.coin() else None
    rows = [6] if positions else [batch, tokens]
    angles = [c.tensor([*rows, rotated], "float32") for _ in range(2)]
    c.node("RotaryEmbedding", x, *angles, positions, **attributes)


@operator
def attention(c):
    need(c.previous is None)
    batch, shared, queries, keys = c.size(), c.between(1, 2), c.size(), max(c.size(), 1)
    heads, width, past = shared * c.between(1, 2), c.pick([4, 8]), c.size() if c.coin(0.4) else None
    attributes = c.some(is_causal=c.between(0, 1), scale=0.25, softcap=c.pick([0.0, 2.0]))
    shapes = [[batch, heads, queries, width], *[[batch, shared, keys, width]] * 2]
    if c.coin():
        shapes = [[b, tokens, h * d] for b, h, tokens, d in shapes]
        attributes |= {"q_num_heads": heads, "kv_num_heads": shared}
    inputs = [c.tensor(sizes, "float32") for sizes in shapes]
    sizes = [*c.narrowed([batch, heads]), queries, keys + (past or 0)]
    if c.opset >= 24 and c.coin(0.3):
        sizes[-1] = c.between(1, sizes[-1])
    inputs.append(c.tensor(sizes, c.pick(["bool", "float32"])) if c.coin(0.7) else None)
    if past is not None:
        inputs += [c.tensor([batch, shared, past, width], "float32") for _ in range(2)]
    elif c.opset >= 24 and c.coin():
        inputs += [None, None, c.given(c.random.integers(1, keys + 1, batch))]
    c.node("Attention", *inputs, outputs=1 if past is None else 3, **attributes)


@operator
def spelled_attention(c):
    """Any batch size may be 1. With a guard, a row may have no softmax."""
    need(c.previous is None and c.opset >= 13)
    batch, queries, keys, width = c.shape(0, 2), c.size(), c.size(), c.pick([4, 8])
    q, k, v = (
        c.given(c.numbers([*c.narrowed(batch), *sizes], "float32"), static=[axis])
        for sizes, axis in [([queries, width], -1), ([width, keys], -2), ([keys, width], -1)]
    )
    scores = c.node("Mul", c.node("MatMul", q, k), c.constant(0.25, "float32"))
    is_guarded = c.coin()
    bias = c.numbers(c.narrowed([*batch, queries, keys]), "float32")
    if is_guarded:
        bias = np.where(c.random.random(bias.shape) < 0.1, np.float32(np.inf), bias)
        bias = np.where(c.random.random(bias.shape) < 0.4, -np.float32(np.inf), bias)
    weights = c.node("Softmax", c.node("Add", scores, c.given(bias)))
    if is_guarded:
        number = c.constant(c.pick([0, 0.5]), "float32")
        weights = c.node("Where", c.node("IsNaN", weights), number, weights)
    c.node("MatMul", weights, v)
