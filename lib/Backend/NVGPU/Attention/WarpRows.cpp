#include "lib/Backend/NVGPU/Attention/WarpRows.h"

#include "lib/Backend/NVGPU/Attention/Normalizers.h"
#include "lib/Backend/NVGPU/Attention/Recompute.h"
#include "lib/Backend/NVGPU/Attention/TileRegions.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Resources.h"

using namespace mlir;

namespace attn::nvgpu {

std::optional<ColumnSlice> findSlice(const TileShape &shape, Expr thread) {
  if (shape.slices() == 1)
    return std::nullopt;
  int width = shape.sliceWidth();
  Expr number = thread / warpSize / shape.rowWarps(), begin = number * width;
  return {{number, min(begin, shape.lastSliceStart()), begin,
           min(begin + width, shape.valueWidth)}};
}

WarpRows::WarpRows(PartialOp op, const Chip &chip, const Operands &operands,
                   Expr first, int count, Expr lane)
    : output(lane.builder(), count, TileShape(op).sliceWidth()),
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

/// By way of the memory that Q has had.
Expr WarpRows::sumAcrossSlices(int row, Expr part) const {
  Builder &b = lane.builder();
  TileShape shape(op);
  auto placeOf = [&](Term number) {
    return sharedPointer(
        (rowsOfThread(first, 16, lane)[row] * shape.slices() + number) * 4);
  };
  syncBlock(b);
  ifThen(equal(lane % 4, 0), {}, [&] { store(placeOf(slice->number), part); });
  syncBlock(b);
  Expr sum = load(placeOf(0), part.type());
  for (int number = 1; number < shape.slices(); ++number)
    sum = sum + load(placeOf(number), part.type());
  return sum;
}

void WarpRows::storeRow(int row, Expr exists) {
  auto sum = std::bind_front(&WarpRows::sumAcrossSlices, this, row);
  OutputRow own = {output, row, TileShape(op).valueWidth, lane, slice, sum};
  own.applyEpilogue({op.getEpilogue(), op.getEpilogueCaptures()},
                    coordinates[row], getFirstColumn());
  own.store(operands.output, coordinates[row], exists);
}

void WarpRows::storeStatistics(int row, Expr exists) {
  if (slice)
    exists = exists & equal(slice->number, 0);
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
  Expr thread = unhoistable(threadIndex(lane.builder()));
  lane = thread % warpSize;
  slice = findSlice(TileShape(op), thread);
  coordinates.clear();
  Exprs exists;
  for (Expr row : rowsOfThread(first, 8 * output.layout.rows, lane)) {
    exists.push_back(row < operands.rows);
    coordinates.push_back(operands.coordinatesOf(row));
  }

  for (Expr &total : state.total)
    total = Fragment::reduceLanes(total, normalizer->reducer);
  if (maySpoil())
    ifThen(isSpoilt(exists), *this, [&] {
      recompute(op, {coordinates, lane, getFirstColumn()}, output, state);
    });
  output.scaleRows(normalizer->finish(state));
  for (int row = 0; row < output.layout.rows; ++row) {
    storeRow(row, exists[row]);
    if (!op.getStatistics().empty())
      storeStatistics(row, exists[row]);
  }
}

} // namespace attn::nvgpu
