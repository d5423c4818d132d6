#include "lib/Backend/NVGPU/Product/Tiles.h"

#include "lib/Backend/NVGPU/Instructions.h"

#include <numeric>

using namespace mlir;

namespace attn::nvgpu {

/// Tiles hold whole heads, and start on a chunk whatever the element type.
static int64_t columnUnit(int64_t headWidth) {
  return std::lcm(std::max<int64_t>(headWidth, 1), chunkBytes / 2);
}

bool canRotate(int64_t headWidth) {
  constexpr int maxColumns = 256;
  return columnUnit(headWidth) <= maxColumns;
}

ProductTiles::ProductTiles(ProductOp op, const Chip &chip, bool isFew)
    : elementBytes(getElementTypeOrSelf(op.getInput()).isF32() ? 4 : 2),
      rank(static_cast<int>(op.getRank())),
      rowsAreColumns(op.getTransposeWeights()),
      columns(isFew ? warpColumns : 2 * warpColumns),
      warpRows(isFew ? 16 : 128 / elementBytes), slices(isFew ? warps : 1),
      usesWgmma(chip.hasWgmma && !isFew && elementBytes == 2) {
  for (unsigned output : llvm::seq(op.getOutputs().size()))
    while (columns < columnUnit(op.getHeadWidth(output)))
      columns *= 2;
  rows = isFew ? warpRows : warpRows * warps * warpColumns / columns;
  // Two blocks fit a multiprocessor of the larger chips.
  int budget = std::min<int>(chip.sharedBytes, 110 << 10);
  stages = std::clamp((budget - start()) / stageBytes(), 2, isFew ? 8 : 4);
}

int64_t ProductTiles::columnsFor(int64_t headWidth) const {
  return llvm::alignDown(columns, columnUnit(headWidth));
}

Expr ProductTiles::tableField(Expr row, int field) const {
  return sharedPointer(row * tableEntryBytes() + field);
}

Expr ProductTiles::sumAt(Expr slice, Expr row, Expr column) const {
  return sharedPointer((slice * rows + row) * sumsPitch() + column * 4 +
                       start());
}

} // namespace attn::nvgpu
