// Quantising, dequantising, and products of quantised matrices. Dequantising is
// one elementwise op on the data as the file stores it.

#include "lib/Frontend/Onnx/Operators/Quantized.h"

#include "dialect/ProductOps.h"
#include "lib/Frontend/Onnx/Weights.h"
#include "llvm/Support/ScopedPrinter.h"

using namespace mlir;

namespace attn::import {

static const Format &formatOf(const Tensor &tensor) {
  if (tensor.format)
    return *tensor.format;
  if (tensor.isUnsigned)
    return Format::get(DataType::UInt8);
  if (!tensor.element().isInteger(8) && !tensor.element().isInteger(16))
    refuse("{} is no type of quantised numbers",
           llvm::to_string(tensor.element()));
  return Format::get(tensor.element().isInteger(8) ? DataType::Int8
                                                   : DataType::Int16);
}

Quantized getQuantized(const Node &node, size_t numbers, size_t scale,
                       size_t zero) {
  if (node.has(zero))
    requireSameType({node[numbers], node[zero]});
  return {node[numbers], node.floats(scale), node.optional(zero)};
}

static Size countBlocks(Emitter &emit, const Size &size, int64_t block) {
  if (block < 1 || block > kMaxSize)
    refuse("a block cannot have {} elements", block);
  return emit.symbols.sizeOf(ceilDiv(emit.symbols.valueOf(size), block));
}

/// Each element is `body` of a number, of its scale and of its zero point.
static Tensor mapScaled(Emitter &emit, const Quantized &given, Type element,
                        int64_t axis, int64_t block,
                        function_ref<Expr(Expr, Expr, Expr)> body) {
  const Tensor &numbers = given.numbers;
  SmallVector<Operand, 3> operands = {{numbers, loopRange(0, numbers.rank())}};
  Tensors tables;
  for (const Tensor &factor : {given.scale, given.zero}) {
    if (!factor.value)
      continue;
    if (product(factor.shape) == 1 && (block == 0 || factor.rank() == 0)) {
      operands.push_back({emit.reshape(factor, {}), {}});
      continue;
    }
    axis = normalize(axis, numbers.rank());
    Shape shape = {numbers.shape[axis]};
    if (block != 0) {
      shape = numbers.shape;
      shape[axis] = countBlocks(emit, shape[axis], block);
    }
    emit.requireShape(factor, shape, "the scales and the zero points");
    if (block == 0)
      operands.push_back({factor, {axis}});
    else
      tables.push_back(factor);
  }
  if (!tables.empty() && operands.size() > 1)
    refuse("the scales and the zero points must have one shape");
  return emit.compute(
      element, numbers.shape, operands, tables, [&](Point point, Elements x) {
        Exprs all(x);
        for (const Tensor &table : tables) {
          Exprs at(point);
          at[axis] = at[axis] / block;
          all.push_back(emit.read(table, at));
        }
        return body(all[0], all[1], given.zero.value ? all[2] : all[0].like(0));
      });
}

Tensor dequantize(Emitter &emit, const Quantized &tensor, Type element,
                  int64_t axis, int64_t block) {
  // Biases are sums of products, in 32 bits.
  if (!tensor.numbers.element().isInteger(32))
    formatOf(tensor.numbers);
  return mapScaled(emit, tensor, element, axis, block,
                   [&](Expr number, Expr scale, Expr zero) {
                     return restore(number, scale, zero, element);
                   });
}

static Tensors dequantizeLinear(const Node &node) {
  Type element = node.integer("output_dtype", 0)
                     ? node.elementType("output_dtype")
                     : node.floats(1).element();
  if (!isa<FloatType>(element))
    refuse("'output_dtype' must be a type of floats");
  return {dequantize(node.emit, getQuantized(node, 0, 1, 2), element,
                     node.integer("axis", 1), node.integer("block_size", 0))};
}

static Tensors quantizeLinear(const Node &node) {
  Emitter &emit = node.emit;
  const Format *format =
      node.has(2) ? &formatOf(node[2]) : &Format::get(DataType::UInt8);
  if (int64_t asked = node.integer("output_dtype", 0)) {
    if (!Format::find(asked))
      refuse("the data type {} is not supported", asked);
    if (node.has(2) && format != Format::find(asked))
      refuse("'output_dtype' must be the zero point's type");
    format = Format::find(asked);
  }
  Type precision = node.integer("precision", 0) ? node.elementType("precision")
                                                : emit.b.getF32Type();
  if (!isa<FloatType>(precision) || node[0].format || node[1].format)
    refuse("it divides floats of 16 bits or more");
  auto quantize = [&](Expr x, Expr scale, Expr zero) {
    x = x.to(precision);
    x = (x / scale.to(precision)).toF32();
    return format->roundHeld(x, zero.toF32(), node.integer("saturate", 1) != 0);
  };
  return {mapScaled(emit, {node[0], node[1], node.optional(2)},
                    format->heldType(emit.b), node.integer("axis", 1),
                    node.integer("block_size", 0), quantize)
              .holding(*format)};
}

/// Unsigned bytes that span the range of `input`, and 0.
static Quantized quantizeOverRange(Emitter &emit, const Tensor &input) {
  Type f32 = emit.b.getF32Type();
  const Format &bytes = Format::get(DataType::UInt8);
  auto extreme = [&](Expr (*fold)(Term, Term)) {
    auto step = [&](Elements x) { return fold(x[1], x[0].toF32()); };
    // Rows first, because they run in parallel.
    Tensor rest = input;
    if (input.rank() > 1)
      rest = emit.reduce(f32, input.shape,
                         Operand{input, loopRange(0, input.rank())},
                         loopRange(0, input.rank() - 1), 0, step);
    return emit.reduce(f32, rest.shape,
                       Operand{rest, loopRange(0, rest.rank())}, {}, 0, step);
  };
  Tensor low = extreme(min), high = extreme(max);
  Tensor scale = emit.map(f32, {low, high}, [&](Elements x) {
    Expr step = (x[1] - x[0]) / bytes.highest;
    return select(equal(x[0], x[1]), 1, step);
  });
  Type held = bytes.heldType(emit.b);
  Tensor zero = emit.map(held, {low, scale}, [&](Elements x) {
    Expr steps = -x[0] / x[1];
    return bytes.roundHeld(steps, x[0].like(0));
  });
  Tensor numbers = emit.map(held, {input, scale, zero}, [&](Elements x) {
    Expr steps = x[0].toF32() / x[1];
    return bytes.roundHeld(steps, x[2].toF32());
  });
  return {numbers.holding(bytes), scale, zero.holding(bytes)};
}

static Tensors dynamicQuantizeLinear(const Node &node) {
  auto [numbers, scale, zero] = quantizeOverRange(node.emit, node.floats(0));
  return {numbers, scale, zero};
}

/// A vector has an element for each row of a left factor, and for each column
/// of a right one.
static Tensor spreadOver(Emitter &emit, Tensor vector, ArrayRef<Size> shape,
                         bool isLeft) {
  if (isLeft && vector.rank() == 1 && shape.size() > 1)
    vector = emit.reshape(vector, {vector.shape[0], 1});
  return emit.within(vector, shape);
}

/// The product, whose attn.matmul gains `mark`. An empty one has no such op.
static Tensor multiplyMarked(Emitter &emit, const Tensor &lhs,
                             const Tensor &rhs, bool transposeRhs,
                             StringRef mark) {
  Operation *before = arith::ConstantIndexOp::create(emit.b, 0);
  Tensor product = multiplyAny(emit, lhs, rhs, transposeRhs);
  for (Operation &op :
       llvm::make_range(before->getIterator(), emit.b.getInsertionPoint()))
    if (isa<MatmulOp>(op))
      op.setAttr(mark, emit.b.getUnitAttr());
  before->erase();
  return product;
}

/// The sums in i32. Where it can, it takes them from the kernels for f32: up to
/// `kExactDepth` products of differences of bytes stay below 2²⁴. Nearly always
/// they are converted to f32, which takes a single product.
static Tensor multiplyBytes(Emitter &emit, const Quantized &lhs,
                            const Quantized &rhs) {
  constexpr int64_t kExactDepth = 256, kMaxDepth = 64 * kExactDepth;
  for (const Tensor &numbers : {lhs.numbers, rhs.numbers})
    if (numbers.isFloat() || formatOf(numbers).bits != 8 || numbers.rank() == 0)
      refuse("it multiplies bytes, in at least one dimension");
  int64_t axis = std::max<int64_t>(rhs.numbers.rank() - 2, 0);
  Size depth = emit.symbols.requireEqual(
      lhs.numbers.size(-1), rhs.numbers.size(axis), "the contracted sizes");
  int64_t known = depth.asConstant().value_or(0);
  bool usesFloats = known > 0 && known <= kMaxDepth;
  Type i32 = emit.b.getI32Type();
  Type type = usesFloats ? emit.b.getF32Type() : i32;

  auto centre = [&](const Quantized &factor, bool isLeft) {
    if (!factor.zero.value)
      return emit.convert(factor.numbers, type);
    requireSameType({factor.numbers, factor.zero});
    Tensor zero = spreadOver(emit, factor.zero, factor.numbers.shape, isLeft);
    return emit.map(type, {factor.numbers, zero}, [&](Elements x) {
      Expr number = x[0].to(type);
      return number - x[1].to(type);
    });
  };
  Tensor left = centre(lhs, true), right = centre(rhs, false);
  if (!usesFloats)
    return multiplyAny(emit, left, right);
  Tensors parts;
  for (int64_t first = 0; first < known; first += kExactDepth) {
    Span span = {first, std::min(kExactDepth, known - first)};
    Tensor columns = emit.slice(left, left.rank() - 1, span);
    parts.push_back(multiplyAny(emit, columns, emit.slice(right, axis, span)));
  }
  Tensor sums = emit.map(i32, parts, [](Elements x) {
    Expr sum = x[0].toI32();
    for (Expr part : x.drop_front())
      sum = sum + part.toI32();
    return sum;
  });
  emit.asFloats[sums.value] = multiplyMarked(
      emit, left, right, /*transposeRhs=*/false, kInputIsBytesAttr);
  return sums;
}

static Tensors matMulInteger(const Node &node) {
  return {multiplyBytes(node.emit, {node[0], {}, node.optional(2)},
                        {node[1], {}, node.optional(3)})};
}

Tensor multiplyQuantized(Emitter &emit, const Quantized &lhs,
                         const Quantized &rhs, const Tensor &bias) {
  Tensor sums =
      emit.convert(multiplyBytes(emit, lhs, rhs), emit.b.getF32Type());
  // These operators take a vector of either factor's scales as one of columns.
  Tensors terms = {sums, emit.within(lhs.scale, sums.shape),
                   emit.within(rhs.scale, sums.shape)};
  if (bias.value)
    terms.push_back(emit.within(bias, sums.shape));
  Type type = rhs.scale.element();
  return emit.map(type, terms, [&](Elements given) {
    Exprs x = llvm::map_to_vector<4>(given, std::mem_fn(&Expr::toF32));
    Expr scaled = x[0] * (x[1] * x[2]);
    return (bias.value ? scaled + x[3] : scaled).to(type);
  });
}

static Tensors matMulIntegerToFloat(const Node &node) {
  return {multiplyQuantized(node.emit, getQuantized(node, 0, 2, 4),
                            getQuantized(node, 1, 3, 5), node.optional(6))};
}

static Tensors dynamicQuantizeMatMul(const Node &node) {
  return {multiplyQuantized(node.emit,
                            quantizeOverRange(node.emit, node.floats(0)),
                            getQuantized(node, 1, 2, 3), node.optional(4))};
}

/// The numbers that the bytes of an input hold, in rows of `shape`. Each row
/// begins with a byte of its own.
static Tensor unpackRows(const Node &node, size_t input, const Shape &shape) {
  int64_t bits = node.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8)
    refuse("'bits' must be 2, 4 or 8");
  if (!node[input].isUnsigned || shape.empty())
    refuse("input {} must hold rows of unsigned bytes", input);
  Shape stored = shape;
  stored.back() = countBlocks(node.emit, shape.back(), 8 / bits);
  Tensor bytes = node[input];
  if (bytes.shape != stored)
    bytes = node.emit.reshape(bytes, stored);
  if (bits == 8)
    return bytes;
  return node.emit.unpack(
      bytes, Format::get(bits == 4 ? DataType::UInt4 : DataType::UInt2), shape);
}

/// The zero point of packed numbers that come without one.
static int64_t middleOf(const Node &node) {
  return int64_t{1} << (node.integer("bits", 4) - 1);
}

static Tensors matMulNBits(const Node &node) {
  Emitter &emit = node.emit;
  node.requireDefault("weight_prepacked", 0);
  node.refuseInput(4, "g_idx");
  const Tensor &input = node.floats(0, 1);
  int64_t depth = node.integer("K"), width = node.integer("N");
  int64_t block = node.integer("block_size");
  if (std::min(depth, width) < 1 || std::max(depth, width) > kMaxSize)
    refuse("'K' and 'N' must be from 1 to {}", kMaxSize);
  Size blocks = countBlocks(emit, depth, block);
  Shape grid = {width, blocks}, shape = {width, blocks, block};

  SmallVector<Operand, 3> operands = {
      {unpackRows(node, 1, shape), {0, 1, 2}},
      {emit.reshape(node.floats(2), grid), {0, 1}}};
  if (node.has(3))
    operands.push_back({node[3].isFloat() ? emit.reshape(node[3], grid)
                                          : unpackRows(node, 3, grid),
                        {0, 1}});
  Type type = input.element();
  Tensor weights =
      emit.compute(type, shape, operands, {}, [&](Point, Elements x) {
        return restore(x[0], x[1],
                       node.has(3) ? x[2] : x[0].like(middleOf(node)), type);
      });
  weights =
      emit.slice(emit.reshape(weights, {width, blocks * block}), 1, {0, depth});
  // The lower levels permit 16-bit floats, which would gain nothing.
  constexpr int64_t kLevelOfBytes = 4;
  Tensor result =
      node.integer("accuracy_level", 0) == kLevelOfBytes
          ? multiplyMarked(emit, input, weights, /*transposeRhs=*/true,
                           kMayRoundInputAttr)
          : multiplyAny(emit, input, weights, /*transposeRhs=*/true);
  return {addBias(emit, result, node.optional(5))};
}

static Tensors gatherBlockQuantized(const Node &node) {
  Emitter &emit = node.emit;
  auto [data, scales, zeros] = getQuantized(node, 0, 2, 3);
  const Tensor &indices = node.indices(1);
  int64_t axis = normalize(node.integer("gather_axis", 0), data.rank());
  int64_t blocked = normalize(node.integer("quantize_axis", 1), data.rank());
  int64_t block = node.integer("block_size", 128);
  bool isPacked = formatOf(data).type == DataType::UInt8;
  if (isPacked) {
    Shape all = data.shape;
    all.back() =
        all.back() * (8 / std::clamp<int64_t>(node.integer("bits", 4), 1, 8));
    data = unpackRows(node, 0, all);
  }
  Shape grid = data.shape;
  grid[blocked] = countBlocks(emit, grid[blocked], block);
  emit.requireShape(scales, grid, "the scales");
  Tensors tables = {data, scales};
  if (node.has(3)) {
    tables.push_back(isPacked ? unpackRows(node, 3, grid) : zeros);
    emit.requireShape(tables.back(), grid, "the zero points");
  }

  Shape shape(ArrayRef(data.shape).take_front(axis));
  shape.append(indices.shape);
  llvm::append_range(shape, ArrayRef(data.shape).drop_front(axis + 1));
  int64_t end = axis + indices.rank();
  Type type = scales.element();
  auto body = [&](Point point, Elements x) {
    Expr row = emit.locate(x[0], tables[0].shape[axis], indices.isNonNegative);
    Expr isInside = row >= 0;
    isInside = isInside & (row < emit.index(tables[0].shape[axis]));
    Exprs at(point.take_front(axis));
    at.push_back(row);
    llvm::append_range(at, point.drop_front(end));
    Expr number = emit.read(tables[0], at);
    at[blocked] = at[blocked] / block;
    Expr scale = emit.read(tables[1], at);
    Expr zero = node.has(3) ? emit.read(tables[2], at)
                            : number.like(isPacked ? middleOf(node) : 0);
    return select(isInside, restore(number, scale, zero, type), 0);
  };
  return {emit.compute(type, shape, Operand{indices, loopRange(axis, end)},
                       tables, body)};
}

ArrayRef<Operator> getQuantizedOperators() {
  constexpr Source kQuantized = Source::Quantized;
  static const Operator operators[] = {
      {"QuantizeLinear", 3, quantizeLinear,
       "axis block_size output_dtype precision saturate", kQuantized},
      {"DequantizeLinear", 3, dequantizeLinear, "axis block_size output_dtype",
       kQuantized},
      {"com.microsoft.QuantizeLinear", 3, quantizeLinear, "axis", kQuantized},
      {"com.microsoft.DequantizeLinear", 3, dequantizeLinear, "axis",
       kQuantized},
      {"DynamicQuantizeLinear", 1, dynamicQuantizeLinear},
      {"MatMulInteger", 4, matMulInteger},
      {"com.microsoft.MatMulIntegerToFloat", 7, matMulIntegerToFloat},
      {"com.microsoft.DynamicQuantizeMatMul", 5, dynamicQuantizeMatMul},
      {"com.microsoft.MatMulNBits", 6, matMulNBits,
       "K N accuracy_level bits block_size weight_prepacked"},
      {"com.microsoft.GatherBlockQuantized", 4, gatherBlockQuantized,
       "bits block_size gather_axis quantize_axis", kQuantized},
  };
  return operators;
}

} // namespace attn::import
