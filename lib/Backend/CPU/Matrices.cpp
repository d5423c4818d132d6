#include "lib/Backend/CPU/Matrices.h"

using namespace mlir;

namespace attn::cpu {

constexpr int64_t mostUnrolled = 16;

Expr gather(const Buffer &memory, int64_t lanes,
            function_ref<Expr(int64_t)> offsetOf) {
  Builder &b = memory.memref.builder();
  SmallVector<Value> elements;
  for (int64_t lane = 0; lane < lanes; ++lane)
    elements.push_back(memory.load({offsetOf(lane)}));
  auto type = VectorType::get(lanes, elements.front().getType());
  return {b, vector::FromElementsOp::create(b, type, elements)};
}

Matrix::Matrix(const Strided &operand, const Simd &simd)
    : elementType(operand.elementType), width(operand.sizes.back()),
      flat({width.builder(), operand.flat()}), stride(operand.strides.back()),
      contiguous(equal(stride, 1)), simd(simd) {}

void Matrix::branchOnStride(const Carried &carried,
                            function_ref<void(const Matrix &)> body) const {
  Matrix dense = *this, strided = *this;
  dense.stride = stride.like(1);
  dense.contiguous = contiguous.like(1);
  strided.contiguous = contiguous.like(0);
  ifThen(contiguous, carried, [&] { body(dense); }, [&] { body(strided); });
}

void Matrix::branchOnRegularity(
    int64_t count, function_ref<void(const Matrix &)> regular,
    function_ref<void(const Matrix &)> other) const {
  if ((width % count).asConstant() != 0)
    return other(*this);
  branchOnStride({}, [&](const Matrix &matrix) {
    (matrix.contiguous.asConstant() == 0 ? other : regular)(matrix);
  });
}

void Matrix::forEachColumn(int64_t count, const Carried &carried,
                           function_ref<void(Expr)> body) const {
  std::optional<int64_t> known = width.asConstant();
  if (!known || *known > count * mostUnrolled || contiguous.asConstant() == 0)
    return forLoop(width.builder(), 0, width, count, carried, body);
  for (int64_t column = 0; column < *known; column += count)
    body(width.like(column));
}

Expr Matrix::isRegular() const {
  return contiguous & equal(width % simd.lanes, 0);
}

Matrix Matrix::assumeRegular() const {
  Matrix regular = *this;
  regular.stride = stride.like(1);
  regular.contiguous = contiguous.like(1);
  regular.hasWholeVectors = true;
  return regular;
}

Expr Matrix::isWhole(Expr column, int64_t count) const {
  if ((hasWholeVectors && count == simd.lanes) ||
      (width % count).asConstant() == 0)
    return contiguous;
  return contiguous & (column + count <= width);
}

Expr Matrix::loadEach(Expr row, Expr column, int64_t count) const {
  Builder &b = width.builder();
  Expr first = row + column * stride;
  if ((width % count).asConstant() == 0)
    return gather(flat, count,
                  [&](int64_t lane) { return first + stride * lane; });
  Buffer lanes = Buffer::scratch(b, elementType, {count});
  lanes.store(constant(b, VectorType::get(count, elementType), 0), {0});
  forLoop(b, 0, min(width - column, count), 1, {}, [&](Expr lane) {
    lanes.store(flat.load({first + stride * lane}), {lane});
  });
  return lanes.load({0}, count);
}

Expr Matrix::loadBits(Expr row, Expr column, int64_t count) const {
  Builder &b = width.builder();
  Type integer = b.getIntegerType(elementType.getIntOrFloatBitWidth());
  auto type = VectorType::get(count, elementType);
  Expr bits = constant(b, type.clone(integer), 0);
  auto whole = [&] {
    bits = bitcast(flat.load({row + column}, count), integer);
  };
  auto each = [&] { bits = bitcast(loadEach(row, column, count), integer); };
  auto masked = [&] {
    Expr inside = laneNumbers(b, count) < (width - column).toI32();
    Expr zeros = constant(b, type, 0);
    Value elements = vector::MaskedLoadOp::create(
        b, type, flat.memref, (row + column).value(), inside, zeros);
    bits = bitcast({b, elements}, integer);
  };
  ifThen(isWhole(column, count), {bits}, whole, [&] {
    if (simd.hasMasks && (width % count).asConstant() != 0)
      ifThen(contiguous, {bits}, masked, each);
    else
      each();
  });
  return bits;
}

Expr Matrix::load(Expr row, Expr column) const {
  return bitcast(loadBits(row, column, simd.lanes), elementType).toF32();
}

void Matrix::store(Expr values, Expr row, Expr column) const {
  Builder &b = width.builder();
  // Each branch rounds for itself. LLVM would carry bf16 into it lane by lane.
  auto storeWhole = [&] { flat.store(values.to(elementType), {row + column}); };
  ifThen(isWhole(column, simd.lanes), {}, storeWhole, [&] {
    Buffer lanes = Buffer::scratch(b, elementType, {simd.lanes});
    lanes.store(values.to(elementType), {0});
    forLoop(b, 0, min(width - column, simd.lanes), 1, {}, [&](Expr lane) {
      flat.store(lanes.load({lane}), {row + (column + lane) * stride});
    });
  });
}

void Matrix::prefetch(Expr row) const {
  int64_t line = cacheLineBits / elementType.getIntOrFloatBitWidth();
  forEachColumn(line, {}, [&](Expr column) { flat.prefetch({row + column}); });
}

} // namespace attn::cpu
