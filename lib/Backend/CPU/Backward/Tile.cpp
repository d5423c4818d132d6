#include "lib/Backend/CPU/Backward/Tile.h"

#include "lib/Backend/CPU/Backward/Backward.h"

#include <numeric>

using namespace mlir;

namespace attn::cpu {

MicroKernel chooseKernel(PartialBackwardOp op, const Simd &simd) {
  Type element = getElementTypeOrSelf(op.getKey());
  // Only a softmax's own weights are sure to be within the range of f16.
  if (element.isF16() && (op.isUnnormalized() || !op.getWeight().empty()))
    element = Float32Type::get(op.getContext());
  return MicroKernel::choose(simd, element);
}

Tile::Tile(Builder &b, PartialBackwardOp op, const Simd &simd)
    : b(b), op(op), simd(simd), kernel(chooseKernel(op, simd)),
      blocking(
          Blocking::fit(kernel, simd, cast<CpuScheduleAttr>(op.getSchedule()))),
      lanes(simd.lanes), perWord(kernel.format.elements()),
      panelSlots(blocking.groups * lanes),
      slotStep(std::lcm(blocking.groups, perWord) * lanes),
      mostRows(*padRows(indexConstant(b, op.getSchedule().getQueryTile()))
                    .asConstant()),
      mostSlots(llvm::alignTo(op.getSchedule().getKeyTile(), slotStep)),
      scorePitch(*pitchFor(indexConstant(b, mostSlots)).asConstant()),
      batch(wrap(b, op.getOrigin())), firstKey(batch.pop_back_val()),
      keys(b, op.getCount()), paddedKeys(roundUp(keys, slotStep)) {}

Queries Tile::queriesAt(Expr step) const {
  KeyTile range =
      inlineTile(op.getTiles(), min(step, Expr(b, op.getSteps()) - 1));
  Expr isRagged = notEqual(keys % lanes, 0);
  return {range.begin.toIndex(), (range.end - range.begin).toIndex(),
          op.getMask().empty() ? isRagged : isRagged | !range.unmasked};
}

Exprs Tile::coordinatesOf(const Queries &queries, Expr row) const {
  Exprs coordinates = llvm::map_to_vector<4>(batch, std::mem_fn(&Expr::toI32));
  coordinates.push_back((queries.begin + row).toI32());
  return coordinates;
}

Expr Tile::padRows(Expr count) const {
  return roundUp(roundUp(count, blocking.rows),
                 perWord * (kernel.isMatrixUnit() ? lanes : 1));
}

Buffer Tile::allocateScores(int64_t rows) const {
  return Buffer::scratch(b, b.getF32Type(), {rows, scorePitch});
}

} // namespace attn::cpu
