#include "lib/Backend/NVGPU/Attention/WarpRows.h"

#include "lib/Backend/NVGPU/Attention/Normalizers.h"
#include "lib/Backend/NVGPU/Attention/Recompute.h"
#include "lib/Backend/NVGPU/Attention/TileRegions.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/OutputRows.h"
#include "lib/Backend/NVGPU/Resources.h"

using namespace mlir;

namespace attn::nvgpu {

WarpRows::WarpRows(PartialOp op, const Chip &chip, const Operands &operands,
                   Expr first, int count, Expr lane)
    : output(lane.builder(), count, TileShape(op).paddedValueWidth()),
      coordinates(llvm::map_to_vector(
          rowsOfThread(first, count, lane),
          [&](Expr row) { return operands.coordinatesOf(row); })),
      terms({op, chip}, operands.origin,
            std::bind_front(&Operands::coordinatesOf, &operands), first, lane,
            coordinates),
      op(op), operands(operands), first(first), lane(lane),
      normalizer(chooseFragmentNormalizer(op)) {
  Builder &b = lane.builder();
  state = normalizer->init(b, b.getF32Type(), output.layout.rows);
}

Rows WarpRows::weigh(MutableArrayRef<Fragment> products, const KeyTile &keys,
                     function_ref<void()> afterTerms) {
  TileRegions regions(op, terms, coordinates, lane, products, keys);
  if (op.getReduction())
    regions.applyScoreAndReduce(normalizer->reducer, state.total);
  else
    regions.applyScoreAndMask(normalizer->hiddenScore);
  if (op.getWeight().empty()) {
    afterTerms();
    return normalizer->step(products.front(), state);
  }
  Rows factors = normalizer->step(products.front(), state);
  regions.applyWeight();
  afterTerms();
  return factors;
}

void WarpRows::storeRow(int row, Expr exists) {
  OutputRow own = {output, row, TileShape(op).valueWidth, lane};
  own.applyEpilogue({op.getEpilogue(), op.getEpilogueCaptures()},
                    coordinates[row], lane.like(0));
  own.store(operands.output, coordinates[row], exists);
}

void WarpRows::storeStatistics(int row, Expr exists) {
  ifThen(exists & equal(lane % 4, 0), {}, [&] {
    for (auto [memref, statistic] : llvm::zip_equal(
             op.getStatistics(),
             normalizer->getStatistics(state.level[row], state.total[row]))) {
      Strided memory(lane.builder(), memref);
      store(elementPointer(memory, coordinates[row]), statistic);
    }
  });
}

/// Tensor cores multiply a hidden key's row of V by zero, which spreads a NaN
/// or an infinity in it. A weight region may also overflow f16. Either leaves
/// an output that is not finite.
bool WarpRows::maySpoil() {
  bool scoreMayHide = !op.getUnnormalized() && !op.getScore().empty();
  return !weighsNothing(op) &&
         (!op.getMask().empty() || scoreMayHide || !op.getWeight().empty());
}

Expr WarpRows::isSpoilt(ArrayRef<Expr> exists) {
  Builder &b = lane.builder();
  Expr spoilt = constant(b, b.getI1Type(), 0);
  for (int row = 0; row < output.layout.rows; ++row) {
    Expr isWrong = exists[row] & !output.isFinite(row);
    // A visible score that is NaN makes the row NaN by any method.
    if (!op.getUnnormalized() && terms.plan.implied.empty())
      isWrong = isWrong & equal(state.total[row], state.total[row]);
    spoilt = spoilt | isWrong;
  }
  return anyLane(spoilt);
}

void WarpRows::finish() {
  // Kept from before the key loop, these would hold registers all through it.
  lane = unhoistable(threadIndex(lane.builder())) % warpSize;
  coordinates.clear();
  Exprs exists;
  for (Expr row : rowsOfThread(first, 8 * output.layout.rows, lane)) {
    exists.push_back(row < operands.rows);
    coordinates.push_back(operands.coordinatesOf(row));
  }

  for (Expr &total : state.total)
    total = Fragment::reduceLanes(total, normalizer->reducer);
  if (maySpoil())
    ifThen(isSpoilt(exists), *this,
           [&] { recompute(op, {coordinates, lane}, output, state); });
  output.scaleRows(normalizer->finish(state));
  for (int row = 0; row < output.layout.rows; ++row) {
    storeRow(row, exists[row]);
    if (!op.getStatistics().empty())
      storeStatistics(row, exists[row]);
  }
}

} // namespace attn::nvgpu
