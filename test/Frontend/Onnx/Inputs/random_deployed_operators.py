"""More of random_operators.py: quantised numbers, ONNX Runtime's own operators, and branches.

Scales are powers of two, so that no last bit decides how a number rounds. ONNX Runtime's own
operators get no empty tensors, on some of which it ends the process.
"""

import ml_dtypes
import numpy as np
import onnx
from onnx import helper
from random_operators import need, operator

BYTES = ["int8", "uint8"]
FEW_BITS = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def ms(c, op, *inputs, **attributes):
    return c.node(op, *inputs, domain="com.microsoft", **attributes)


def size(c):
    return max(c.size(), 1)


def floats(c, *shape):
    return c.tensor(shape, "float32")


def maybe(c, *shape):
    return floats(c, *shape) if c.coin() else None


def rows(c, least=1, most=4):
    x = c.operand(["float32"], least, most)
    need(x.array.size > 0)
    return x


def scales(c, shape):
    return c.given(np.float32(2.0 ** c.random.integers(-4, 2, shape)))


def spread(c, shape):
    """The shape of the scales, for a tensor, an axis or blocks, and the attributes that say so."""
    if not shape or 0 in shape or c.opset < 13 or c.coin(0.3):
        return [], {}
    axis = c.axis(len(shape))
    if c.opset < 21 or c.coin():
        return [shape[axis]], {"axis": axis}
    grid, block = list(shape), c.pick([2, 4, 16])
    grid[axis] = -(-shape[axis] // block)
    return grid, {"axis": axis, "block_size": block}


@operator
def quantize(c):
    """Numbers of few bits are dequantised again, since the oracles cannot return them."""
    x = c.operand(["float32"])
    grid, attributes = spread(c, x.shape)
    scale = scales(c, grid)
    if c.opset < 21 or c.coin():
        zero = c.tensor(grid, c.pick(BYTES)) if c.coin(0.7) else None
        return c.node("QuantizeLinear", x, scale, zero, **attributes)
    dtype = c.pick(FEW_BITS)
    zero = c.constant(c.random.integers(0, 1 if "float" in dtype.__name__ else 7, grid), dtype)
    numbers = c.node("QuantizeLinear", x, scale, zero, **attributes)
    return c.node("DequantizeLinear", numbers, scale, zero, **attributes)


@operator
def dequantize(c):
    x = c.operand(BYTES, wide=True)
    grid, attributes = spread(c, x.shape)
    zero = c.tensor(grid, x.dtype, wide=True) if c.coin(0.7) else None
    c.node("DequantizeLinear", x, scales(c, grid), zero, **attributes)


def spanning_256_steps(c, shape):
    """Floats from which DynamicQuantizeLinear takes a scale of 1/4."""
    x, low = c.numbers(shape, "float32"), c.between(12, 200)
    x.flat[0], x.flat[-1] = -low / 4, (255 - low) / 4
    return c.given(x)


@operator
def quantize_dynamically(c):
    need(c.previous is None)
    c.node("DynamicQuantizeLinear", spanning_256_steps(c, [size(c), size(c) + 1]), outputs=3)


@operator
def integer_product(c):
    need(c.previous is None)
    batch, depth, width = [size(c) for _ in range(c.between(1, 2))], c.pick([2, 17, 300]), size(c)
    op = c.pick(["MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"])
    numbers = c.numbers([depth, width], c.pick(BYTES), wide=True)
    # Without VNNI, ONNX Runtime's sums of signed weights saturate unless those have 7 bits.
    weights = c.given(numbers // 2 if numbers.dtype == np.int8 else numbers)
    grid = c.pick([[], [width]])
    zero = c.tensor(grid, weights.dtype) if c.coin() else None
    if op == "DynamicQuantizeMatMul":
        x = spanning_256_steps(c, [*batch, depth])
        return ms(c, op, x, weights, scales(c, grid), zero, maybe(c, width))
    x = c.tensor([*batch, depth], "uint8", wide=True)
    zeros = [c.tensor([], "uint8", wide=True) if c.coin() else None, zero]
    if op == "MatMulInteger":
        return c.node(op, x, weights, *zeros)
    return ms(c, op, x, weights, scales(c, []), scales(c, grid), *zeros, maybe(c, width))


def packed(c, *shape):
    return c.constant(c.numbers(shape, "uint8", wide=True))


@operator
def packed_product(c):
    x = rows(c, 1, 3) if c.previous or c.coin() else floats(c, size(c), c.pick([32, 64, 100]))
    depth, width, bits, block = x.shape[-1], size(c), c.pick([2, 4, 4, 8]), c.pick([16, 32])
    blocks = -(-depth // block)
    weights = packed(c, width, blocks, block * bits // 8)
    zeros = packed(c, width, -(-blocks * bits // 8)) if c.coin() else None
    inputs = [x, weights, scales(c, [width, blocks]), zeros, None, maybe(c, width)]
    ms(c, "MatMulNBits", *inputs, K=depth, N=width, bits=bits, block_size=block)


@operator
def packed_gather(c):
    need(c.previous is None)
    count, blocks, bits = size(c), c.between(1, 3), c.pick([4, 8])
    ids = c.given(c.random.integers(-count, count, [size(c) for _ in range(c.between(1, 2))]))
    zeros = packed(c, count, -(-blocks * bits // 8)) if c.coin() else None
    inputs = [packed(c, count, 2 * blocks * bits), ids, scales(c, [count, blocks]), zeros]
    ms(c, "GatherBlockQuantized", *inputs, bits=bits, block_size=16)


@operator
def fused_activation(c):
    x, op = rows(c), c.pick(["Gelu", "BiasGelu", "FastGelu", "QuickGelu"])
    has_bias = op == "BiasGelu" or (op == "FastGelu" and c.coin())
    attributes = c.some(alpha=1.0) if op == "QuickGelu" else {}
    ms(c, op, x, floats(c, x.shape[-1]) if has_bias else None, **attributes)


@operator
def fused_norm(c):
    x = rows(c, 3, 3)
    width = x.shape[-1]
    inputs = [x, floats(c, c.pick([1, x.shape[0]]), *x.shape[1:]), floats(c, width)]
    if c.coin():
        return ms(c, "SkipSimplifiedLayerNormalization", *inputs, maybe(c, width), epsilon=0.1)
    return ms(c, "SkipLayerNormalization", *inputs, maybe(c, width), maybe(c, width), epsilon=0.1)


@operator
def fused_product(c):
    x, flips = rows(c, 2, 4), [c.between(0, 1), c.between(0, 1)]
    sizes = [x.shape[-1 - flips[0]], size(c)]
    other = floats(c, *c.narrowed(x.shape[:-2]), *(sizes[::-1] if flips[1] else sizes))
    ms(c, "FusedMatMul", x, other, transA=flips[0], transB=flips[1], **c.some(alpha=0.5))


@operator
def runtime_rotary(c):
    need(c.previous is None)
    batch, heads, tokens, pairs = size(c), c.between(1, 3), size(c), c.between(1, 4)
    shape = c.pick([[batch, heads, tokens, 2 * pairs], [batch, tokens, heads * 2 * pairs]])
    positions = c.given(c.random.integers(0, 3, c.pick([[1], [batch, tokens]])))
    tables = [floats(c, 20, pairs) for _ in range(2)]
    ms(c, "RotaryEmbedding", floats(c, *shape), positions, *tables, **c.some(interleaved=1))


@operator
def multi_head_attention(c):
    need(c.previous is None)
    batch, heads, tokens, past = size(c), c.between(1, 3), size(c), c.pick([0, size(c)])
    inputs = [floats(c, batch, tokens, heads * 8) for _ in range(3)]
    mask = np.int32(c.numbers([batch, past + tokens], "bool") | (np.arange(past + tokens) == 0))
    inputs += [maybe(c, heads * 24), c.given(mask) if c.coin() else None]
    inputs.append(maybe(c, c.pick([1, batch]), heads, tokens, past + tokens))
    inputs += [floats(c, batch, heads, past, 8) for _ in range(2 if past else 0)]
    attributes = c.some(scale=0.25, unidirectional=1)
    ms(c, "MultiHeadAttention", *inputs, outputs=3 if past else 1, num_heads=heads, **attributes)


@operator
def group_query_attention(c):
    """All sequences fill the cache, whose other rows would be unspecified."""
    need(c.previous is None)
    shared, tokens, past, bits = c.between(1, 2), size(c), c.size(), c.pick([0, 0, 8, 4])
    heads, batch = shared * c.between(1, 3), 1 if past and tokens > 1 else size(c)
    counts = [heads, shared, shared] if c.coin() else [heads + 2 * shared, 0, 0]
    inputs = [floats(c, batch, tokens, 16 * count) if count else None for count in counts]
    dtype, width = {0: ("float32", 16), 8: ("int8", 16), 4: ("uint8", 8)}[bits]
    inputs += [c.tensor([batch, shared, past, width], dtype, wide=bits > 0) for _ in range(2)]
    inputs += [c.given(np.full(batch, past + tokens - 1, "int32")), c.sizes(past + tokens, "int32")]
    attributes = c.some(scale=0.125, local_window_size=c.between(1, 9), softcap=c.pick([0.0, 2.0]))
    if c.coin():
        attributes |= c.some(rotary_interleaved=1) | {"do_rotary": 1}
    inputs += [floats(c, 40, 8) if "do_rotary" in attributes else None for _ in range(2)]
    inputs += [None, maybe(c, 1, heads, tokens, past + tokens), maybe(c, heads)]
    if bits:
        kind, shape = c.pick([("PER_TENSOR", [1]), ("PER_CHANNEL", [1, shared, 1, 16])])
        attributes |= {"kv_cache_bit_width": bits, "k_quant_type": kind, "v_quant_type": kind}
        inputs += [c.given(np.float32(2.0 ** c.random.integers(-6, -3, shape))) for _ in range(2)]
    attributes |= {"num_heads": heads, "kv_num_heads": shared}
    ms(c, "GroupQueryAttention", *inputs, outputs=3, **attributes)


@operator
def branch(c):
    """One side fails on an empty input. A size without a name decides, since a condition that
    follows from names makes them binding, and those here may be wrong."""
    x = c.operand(["float32", "int32", "uint8"], least=1)
    is_taken = int(x.array.size > 0 and c.coin())
    condition = c.node("Greater", c.sizes(is_taken), c.constant(0, "int64"))
    sides = {}
    for name in ("then_branch", "else_branch"):
        first, axis = len(c.nodes), c.axis(x.rank)
        if name == "then_branch":
            c.node("Gather", x, c.constant([-1, 0], "int64"), axis=axis)
        elif c.coin(0.7):
            c.node("Concat", x, x, axis=axis)
        else:
            c.node("Identity", x)
        result = onnx.ValueInfoProto(name=c.outputs[0])
        sides[name] = helper.make_graph(c.nodes[first:], name, [], [result])
        del c.nodes[first:]
    c.node("If", condition, **sides)
