#include "lib/Backend/CPU/Product/StoreSums.h"

#include "lib/Backend/CPU/Matrices.h"
#include "lib/Backend/CPU/Tables.h"
#include "lib/Backend/Shared/Products.h"

#include <numeric>

using namespace mlir;

namespace attn::cpu {

/// Rotates each head of the row where it lies.
static void rotate(ProductOp op, int64_t headWidth, const Simd &simd,
                   const FinishedRow &row) {
  Builder &b = row.slot.builder();
  Strided memory(b, op.getRotation());
  Matrix table(memory, simd);
  Expr cosines = rotationOffset(memory, row.coordinates);
  Expr sines = cosines + memory.rowStride();

  bool isInterleaved = op.getPairing() == Pairing::Interleaved;
  int64_t span = *table.width.asConstant() / (isInterleaved ? 1 : 2);
  int64_t lanes = std::gcd(span, simd.lanes);
  forLoop(b, 0, row.columns, headWidth, {}, [&](Expr head) {
    auto turn = [&](Expr channel, Expr own, Expr partner) {
      auto factor = [&](Expr factors) {
        return bitcast(table.loadBits(factors, channel, lanes), b.getF32Type());
      };
      Expr turned = own * factor(cosines);
      row.sums.store(fma(partner, factor(sines), turned),
                     {row.slot, head + channel});
    };
    forLoop(b, 0, span, lanes, {}, [&](Expr channel) {
      Expr own = row.sums.load({row.slot, head + channel}, lanes);
      if (isInterleaved)
        return turn(channel, own, swapPairs(own));
      Expr partner = row.sums.load({row.slot, head + channel + span}, lanes);
      turn(channel, own, partner);
      turn(channel + span, partner, own);
    });
  });
}

void storeRow(ProductOp op, unsigned output, const Simd &simd,
              const FinishedRow &row) {
  Builder &b = row.slot.builder();
  auto applyEpilogue = [&](Expr offset) {
    Expr sums = row.sums.load({row.slot, offset}, simd.lanes);
    Expr first = row.firstColumn + offset;
    Expr columns = first + laneNumbers(b, simd.lanes).toIndex();
    return inlineEpilogue(op, output, sums, row.coordinates, columns,
                          KeyLanesReader{first, simd.lanes})
        .shapedAs(sums.type());
  };
  int64_t headWidth = op.getHeadWidth(output);
  if (headWidth) {
    forLoop(b, 0, row.columns, simd.lanes, {}, [&](Expr offset) {
      row.sums.store(applyEpilogue(offset), {row.slot, offset});
    });
    rotate(op, headWidth, simd, row);
  }

  Strided memory(b, op.getOutputs()[output]);
  Matrix matrix(memory, simd);
  // `count` sums from `offset` on go to the row at `start`, from `column` on.
  auto store = [&](Expr offset, Expr count, Expr start, Expr column) {
    forLoop(b, 0, count, simd.lanes, {}, [&](Expr i) {
      Expr values = headWidth
                        ? row.sums.load({row.slot, offset + i}, simd.lanes)
                        : applyEpilogue(offset + i);
      matrix.store(values, start, column + i);
    });
  };
  Expr zero = indexConstant(b, 0);
  if (!op.isCache(output))
    return store(zero, row.columns, memory.offsetOf(row.coordinates),
                 row.firstColumn);

  CacheRow place(op, memory, row.coordinates);
  ifThen(place.isInside, {}, [&] {
    forLoop(b, 0, row.columns, matrix.width, {}, [&](Expr offset) {
      Expr head = (row.firstColumn + offset) / matrix.width;
      store(offset, matrix.width, place.offset + head * atHeads(memory.strides),
            zero);
    });
  });
}

} // namespace attn::cpu
