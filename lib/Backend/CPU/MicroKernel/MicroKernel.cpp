#include "lib/Backend/CPU/MicroKernel/MicroKernel.h"

#include "lib/Backend/CPU/MicroKernel/Amx.h"
#include "lib/Backend/CPU/MicroKernel/Bfmmla.h"
#include "mlir/Dialect/X86Vector/X86VectorDialect.h"

using namespace mlir;

namespace attn::cpu {

Place Place::after(int64_t elements) const {
  Builder &b = buffer.memref.builder();
  Place moved = *this;
  moved.indices.back() =
      indices.back().materialize(b, b.getIndexType()) + elements;
  return moved;
}

MicroKernel MicroKernel::choose(const Simd &simd, Type element) {
  if (simd.hasTilesFor(element) && simd.mayUseTiles)
    return {Instruction::Tdp, simd, element};
  if (element.isBF16() && simd.hasFastBf16Dot)
    return {Instruction::Vdpbf16ps, simd, element};
  if (element.isBF16() && simd.hasFastBfmmla)
    return {Instruction::Bfmmla, simd, element};
  return widening(simd, Float32Type::get(element.getContext()));
}

MicroKernel MicroKernel::widening(const Simd &simd, Type element) {
  return {Instruction::Fma, simd, element};
}

MicroKernel MicroKernel::inParts(const Simd &simd, Type f32) {
  return {Instruction::Tdp, simd, f32};
}

int64_t MicroKernel::stepWords() const {
  if (instruction == Instruction::Bfmmla)
    return bfmmlaSide;
  return usesTiles() ? tileSide : 1;
}

Expr MicroKernel::multiplyAdd(Expr left, Expr right, Expr sum) const {
  Builder &b = sum.builder();
  if (instruction == Instruction::Vdpbf16ps) {
    Value leftPairs = bitcast(left, b.getBF16Type());
    Value rightPairs = bitcast(right, b.getBF16Type());
    return {b, x86vector::DotBF16Op::create(b, sum.type(), sum.value(),
                                            leftPairs, rightPairs)};
  }
  for (int64_t i = 0; i < format.elements(); ++i) {
    Expr factor = format.unpack(left, i);
    sum = fma(factor, format.unpack(right, i), sum);
  }
  return sum;
}

RegisterTile MicroKernel::multiply(const BlockProduct &product) const {
  assert(!usesTiles() && "tiles leave their sums in memory");
  if (instruction == Instruction::Bfmmla)
    return multiplyWithBfmmla(product, format);
  RegisterTile tile(product.end.builder(), product.rows, product.vectors,
                    lanes);
  tile.accumulate(
      product.begin, product.end, 1,
      [&](int64_t row, Expr word) {
        Place place = product.left(row, word);
        return place.buffer.load(place.indices);
      },
      [&](int64_t vector, Expr word) {
        if (vector == 0 && product.prefetch)
          product.prefetch(word);
        if (product.loadRight)
          return product.loadRight(vector, word);
        Place place = product.right(vector, word);
        return format.load(place.buffer, place.indices, lanes);
      },
      [&](Expr x, Expr y, Expr sum) { return multiplyAdd(x, y, sum); });
  return tile;
}

void MicroKernel::multiplyInto(const BlockProduct &product, LocateSums sums,
                               Expr adds) const {
  if (usesTiles())
    return multiplyTiles(product, format.elementType(), sums, adds);
  RegisterTile tile = multiply(product);
  ifThen(adds, {tile.sums}, [&] {
    tile.forEach([&](int64_t row, int64_t vector, Expr sum) {
      Place place = sums(row, vector);
      tile.sums[row * product.vectors + vector] =
          sum + place.buffer.load(place.indices, lanes);
    });
  });
  tile.forEach([&](int64_t row, int64_t vector, Expr sum) {
    Place place = sums(row, vector);
    place.buffer.store(sum, place.indices);
  });
}

} // namespace attn::cpu
