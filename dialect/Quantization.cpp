// attn.dequantize and attn.quantize as arithmetic. Each index is a quotient or
// a remainder of a coordinate by a constant, which back ends see through.

#include "dialect/Quantization.h"

#include "dialect/MapTensors.h"
#include "dialect/Marks.h"
#include "dialect/QuantizedOps.h"
#include "dialect/Tensors.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn {

static Value createResult(Builder &b, Value result) {
  return createEmpty(
      b, result.getType(),
      llvm::map_to_vector(*findFormulas(result), [&](const SizeFormula &size) {
        return size.emit(b);
      }));
}

/// The op's shape rule keeps each index in range.
static Expr readInside(Builder &b, Value tensor, ArrayRef<Expr> point) {
  Expr element = extract(b, tensor, point);
  for (StringRef mark : {kClampAttr, kGuardedAttr})
    element.value().getDefiningOp()->setAttr(mark, b.getUnitAttr());
  return element;
}

static Exprs withColumn(Exprs point, Expr column) {
  point.back() = column;
  return point;
}

/// llama.cpp's 4-bit numbers are stored with this added.
static int64_t offsetOf(const StoredFormat &format) {
  return format.holdsScales() && format.numbers.lowest == 0 ? 8 : 0;
}

namespace {

/// The scales and the zero points of floats of a certain shape.
struct Scales {
  /// Null if there is no such table.
  Expr read(Value table, ArrayRef<Expr> point) const;
  Expr getScale(ArrayRef<Expr> point, Type wide) const;
  /// An i32 or a float. Null if there are none.
  Expr getZero(ArrayRef<Expr> point) const;

  Builder &b;
  const NumberFormat &format;
  ArrayRef<int64_t> shape;
  OptionalBlock block;
  Value scale, zero;
};

} // namespace

Expr Scales::read(Value table, ArrayRef<Expr> point) const {
  if (!isa<TensorType>(table.getType()))
    return {b, table};
  Exprs at;
  for (auto [index, size] : llvm::zip_equal(point.take_back(rankOf(table)),
                                            findBlock(table, shape, block)))
    at.push_back(size == kWholeDimension ? index.like(0) : index / size);
  return readInside(b, table, at);
}

Expr Scales::getScale(ArrayRef<Expr> point, Type wide) const {
  return scale ? read(scale, point).to(wide) : constant(b, wide, 1);
}

Expr Scales::getZero(ArrayRef<Expr> point) const {
  if (!zero)
    return {};
  Expr own = read(zero, point);
  if (isa<FloatType>(own.type()))
    return own;
  return format.lowest < 0 ? own.toI32() : extendUnsigned(own, b.getI32Type());
}

//===----------------------------------------------------------------------===//
// attn.dequantize
//===----------------------------------------------------------------------===//

/// An element of one of llama.cpp's formats. The first half of a unit has the
/// low bits of its bytes, and the second half the high ones.
static Expr dequantizeUnit(Builder &b, const StoredFormat &format, Value bytes,
                           const Exprs &point, Type element) {
  Expr column = point.back();
  Expr start = column / format.count * format.getBytes();
  auto byteAt = [&](Term offset) {
    return readInside(b, bytes, withColumn(point, start + offset));
  };
  Expr low = extendUnsigned(byteAt(0), b.getI16Type());
  Expr high = extendUnsigned(byteAt(1), b.getI16Type());
  Expr scale = reinterpret(low | (high << 8), b.getF16Type());

  int64_t words = format.count / format.numbers.perWord();
  Expr word = byteAt(column % words + format.getScaleBytes());
  Expr place = words < format.count ? column % format.count / words : Expr();
  Expr number = format.numbers.decode(word, place);
  return restore(number, scale, number.like(double(offsetOf(format))), element);
}

SmallVector<Value> DequantizeOp::decompose(Builder &b) {
  const StoredFormat &format = *StoredFormat::find(getFormat());
  SmallVector<int64_t> shape = getStaticShape(*findFormulas(getResult()));
  Scales scales = {b, format.numbers, shape, getBlock(), getScale(), getZero()};
  Value empty = createResult(b, getResult());
  Type element = getType().getElementType(), wide = getComputeType(*this);
  return {mapTensors(b, {}, whole(empty), [&](Elements) {
    Exprs point = getPoint(b, empty);
    if (format.holdsScales())
      return dequantizeUnit(b, format, getNumbers(), point, element);
    Expr column = point.back();
    Expr word =
        readInside(b, getNumbers(), withColumn(point, column / format.count));
    Expr number = format.numbers.decode(
        word, format.count > 1 ? column % format.count : Expr());
    Expr scale = scales.getScale(point, wide), zero = scales.getZero(point);
    return restore(number, scale, zero.value() ? zero : number.like(0),
                   element);
  })};
}

//===----------------------------------------------------------------------===//
// attn.quantize
//===----------------------------------------------------------------------===//

/// Folds the elements of each block of `input`, from 0, in their order. The
/// result has the dimensions along which there are several blocks.
static Indexed foldBlocks(Builder &b, Value input, ArrayRef<int64_t> block,
                          Type wide, function_ref<Expr(Expr, Expr)> fold) {
  SmallVector<ReassociationIndices> groups;
  SmallVector<OpFoldResult> sizes;
  SmallVector<int64_t> shape;
  Loops kept, dimensions;
  auto addLoop = [&](Expr size, int64_t known) {
    groups.back().push_back(std::ssize(shape));
    shape.push_back(known);
    sizes.push_back(ShapedType::isStatic(known)
                        ? OpFoldResult(b.getIndexAttr(known))
                        : size.value());
  };
  for (auto [i, known, own] :
       llvm::enumerate(shapeOf(input), padBlock(block, rankOf(input)))) {
    Expr size = sizeOf(b, Extent(input, i));
    groups.emplace_back();
    if (own == kWholeDimension || own == known) {
      addLoop(size, known);
      continue;
    }
    kept.push_back(std::ssize(shape));
    dimensions.push_back(static_cast<int64_t>(i));
    addLoop(size / own, ShapedType::isStatic(known) ? known / own : known);
    if (own > 1)
      addLoop({}, own);
  }
  if (shape.size() > groups.size())
    input = tensor::ExpandShapeOp::create(
        b, cast<ShapedType>(input.getType()).clone(shape), input, groups,
        sizes);
  return {mapTensors(b, whole(input), fillAlong(b, input, kept, wide, 0),
                     [&](Elements x) { return fold(x[1], x[0].to(wide)); }),
          dimensions};
}

template <typename Op>
static Expr apply(Expr x) {
  return {x.builder(), Op::create(x.builder(), x.value())};
}

template <typename Op>
static Expr apply(Expr x, Expr y) {
  return {x.builder(), Op::create(x.builder(), x.value(), y.value())};
}

static Expr foldMagnitudes(Expr most, Expr x) {
  return apply<arith::MaximumFOp>(most, apply<math::AbsFOp>(x));
}

/// The first element of the largest magnitude, or NaN.
static Expr foldExtremes(Expr most, Expr x) {
  Expr magnitude = apply<math::AbsFOp>(x);
  Expr isLarger = magnitude > apply<math::AbsFOp>(most);
  return select(isLarger | notEqual(x, x), x, most);
}

/// A scale of 0 is that of a block of zeros.
static Expr divide(Expr x, Expr scale) {
  return x / select(equal(scale, 0), 1, scale);
}

static Expr orZero(Expr x) { return select(equal(x, x), x, 0); }

/// The scales, and with `asymmetric` the zero points.
static SmallVector<Value> findScales(Builder &b, QuantizeOp op,
                                     const NumberFormat &format) {
  Type wide = getComputeType(op);
  auto fold = [&](Expr (*step)(Expr, Expr)) {
    return foldBlocks(b, op.getInput(), *op.getBlock(), wide, step);
  };
  auto map = [&](Value result, ArrayRef<Indexed> inputs,
                 function_ref<Expr(Elements)> body) {
    return mapTensors(b, inputs, whole(createResult(b, result)),
                      [&](Elements x) { return body(x).to(x.back().type()); });
  };
  if (op.getSymmetric())
    return {map(op.getFound()[0], fold(foldMagnitudes),
                [&](Elements x) { return x[0] / format.highest; })};
  Indexed low = fold(apply<arith::MinimumFOp>);
  Value scales = map(op.getFound()[0], {low, fold(apply<arith::MaximumFOp>)},
                     [&](Elements x) {
                       return (x[1] - x[0]) / (format.highest - format.lowest);
                     });
  return {scales, map(op.getFound()[1], {low, whole(scales)}, [&](Elements x) {
            Expr steps = orZero(-divide(x[0], x[1].to(wide)));
            return format.round(steps, steps.like(format.lowest));
          })};
}

/// Packs `number(place)` for each place of a byte.
static Expr packByte(const NumberFormat &format,
                     function_ref<Expr(int64_t)> number) {
  Expr byte = number(0);
  if (format.perWord() == 2) {
    byte = byte & 15;
    byte = byte | (number(1) << 4);
  }
  return byte;
}

/// Each step, and its rounding to f32, is that of llama.cpp's reference.
static Value quantizeUnits(Builder &b, QuantizeOp op,
                           const StoredFormat &format) {
  int64_t offset = offsetOf(format), words = format.getBytes() - 2;
  Indexed extremes = foldBlocks(b, op.getInput(), format.count, b.getF32Type(),
                                offset ? foldExtremes : foldMagnitudes);
  Value empty = createResult(b, op.getNumbers());
  return mapTensors(b, {}, whole(empty), [&](Elements) {
    Exprs point = getPoint(b, empty);
    Expr unit = point.back() / format.getBytes();
    Expr within = point.back() % format.getBytes();
    Exprs at;
    for (int64_t dimension : extremes.loops)
      at.push_back(withColumn(point, unit)[dimension]);
    Expr scale = readInside(b, extremes.operand, at) /
                 (offset ? double(-offset) : format.numbers.highest);
    Expr inverse = 1 / scale;
    inverse = select(equal(scale, 0), 0, inverse);

    Expr first = unit * format.count;
    first = first + max(within - format.getScaleBytes(), 0);
    Expr byte = packByte(format.numbers, [&](int64_t place) {
      Exprs own = withColumn(point, first + place * words);
      Expr x = orZero(readInside(b, op.getInput(), own).toF32() * inverse);
      x = offset ? x + (double(offset) + 0.5) : apply<math::RoundOp>(x);
      return clamp(x, format.numbers.lowest, format.numbers.highest).toI32();
    });
    Expr bits = reinterpret(scale.to(b.getF16Type()), b.getI16Type()).toI32();
    bits = bits >> ((within.toI32() & 1) * 8);
    return select(within < format.getScaleBytes(), bits, byte)
        .to(b.getI8Type());
  });
}

static Expr quantizeElement(Expr x, const Scales &scales,
                            ArrayRef<Expr> point) {
  x = divide(x, scales.getScale(point, x.type()));
  if (scales.format.isFloat())
    return scales.format.round(x, x.like(0));
  x = orZero(x);
  Expr zero = scales.getZero(point);
  if (!zero.value())
    return scales.format.round(x, x.like(0));
  if (!isa<FloatType>(zero.type()))
    return scales.format.round(x, zero.to(x.type()));
  x = x + zero.to(x.type());
  return scales.format.round(x, x.like(0));
}

SmallVector<Value> QuantizeOp::decompose(Builder &b) {
  const StoredFormat &format = *StoredFormat::find(getFormat());
  if (format.holdsScales())
    return {quantizeUnits(b, *this, format)};
  Scales scales = {b,          format.numbers, shapeOf(getInput()),
                   getBlock(), getScale(),     getZero()};
  SmallVector<Value> results;
  if (countFound() > 0) {
    results = findScales(b, *this, format.numbers);
    scales.scale = results.front();
    scales.zero = getAsymmetric() ? results.back() : Value();
  }
  Value empty = createResult(b, getNumbers());
  Type wide = getComputeType(*this);
  Value numbers = mapTensors(b, {}, whole(empty), [&](Elements own) {
    Exprs point = getPoint(b, empty);
    Expr byte = packByte(format.numbers, [&](int64_t place) {
      Exprs at = withColumn(point, point.back() * format.count + place);
      return quantizeElement(readInside(b, getInput(), at).to(wide), scales,
                             at);
    });
    return format.numbers.isFloat() ? reinterpret(byte, own[0].type())
                                    : byte.to(own[0].type());
  });
  results.insert(results.begin(), numbers);
  return results;
}

} // namespace attn
