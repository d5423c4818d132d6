#include "lib/Backend/NVGPU/Product/Grid.h"

#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Backend/Shared/Products.h"
#include "lib/Emit/Tasks.h"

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

int widenToHeads(ProductOp op, int columns) {
  for (unsigned output : llvm::seq(op.getOutputs().size()))
    while (columns < columnUnit(op.getHeadWidth(output)))
      columns *= 2;
  return columns;
}

SmallVector<int> fitHeads(ProductOp op, int columns) {
  SmallVector<int> fitted;
  for (unsigned output : llvm::seq(op.getOutputs().size()))
    fitted.push_back(
        columns -
        static_cast<int>(columns % columnUnit(op.getHeadWidth(output))));
  return fitted;
}

ProductRows::ProductRows(Builder &b, ProductOp op)
    : counts(countRows(b, op)), matrices(indexConstant(b, 1)),
      rows(product(counts)) {
  if (cast<ShapedType>(op.getWeights()[0].getType()).getRank() > 2)
    joinOnlyIf(constant(b, b.getI1Type(), 0));
}

void ProductRows::joinOnlyIf(Expr condition) {
  if (counts.size() == 1)
    return;
  matrices = select(condition, matrices, product(ArrayRef(counts).drop_back()));
  rows = select(condition, rows, counts.back());
}

Exprs ProductTask::coordinatesOf(Expr row) const {
  return delinearize(firstRow + min(row, rows - 1).toIndex(), rowCounts);
}

Exprs ProductTask::batchIn(const Strided &factor, ArrayRef<Expr> row) const {
  size_t rank = factor.sizes.size() - 2;
  Exprs batch;
  for (auto [size, whole, coordinate] :
       llvm::zip(factor.sizes, ArrayRef(rowCounts).drop_back().take_back(rank),
                 row.drop_back().take_back(rank)))
    batch.push_back(size.asConstant() == 1 ? size.like(0)
                                           : coordinate / (whole / size));
  return batch;
}

Exprs ProductTask::pointInInput(ProductOp op, Expr row, Expr depth) const {
  Exprs at = coordinatesOf(row);
  Exprs point = batchIn(Strided(row.builder(), op.getInput()), at);
  point.append({at.back(), widenCoordinate(depth)});
  return point;
}

Exprs ProductTask::pointInWeights(ProductOp op, unsigned output, Expr row,
                                  Expr column) const {
  Exprs point = batchIn(Strided(row.builder(), op.getWeights()[output]),
                        delinearize(firstRow, rowCounts));
  point.append({widenCoordinate(row), widenCoordinate(column)});
  return point;
}

Expr ProductTask::hasStoredWeights(ProductOp op) const {
  auto isStored = [&](unsigned output) {
    return constant(which.builder(), which.builder().getI1Type(),
                    !op.getLoad(1 + output));
  };
  Expr result = isStored(0);
  for (unsigned output = 1; output < outputs; ++output)
    if (!op.getLoad(1 + output) != !op.getLoad(1))
      result = select(equal(which, output), isStored(output), result);
  return result;
}

void ProductTask::forOwnOutput(const Carried &carried,
                               function_ref<void(unsigned)> body) const {
  std::function<void(unsigned)> emitFrom = [&](unsigned output) {
    if (output + 1 == outputs)
      return body(output);
    ifThen(
        which <= output, carried, [&] { body(output); },
        [&] { emitFrom(output + 1); });
  };
  emitFrom(0);
}

ProductGrid::ProductGrid(ProductOp op, const ProductRows &rows, Expr tileRows,
                         ArrayRef<int> tileColumns)
    : all(rows), tileRows(tileRows), rowTiles(ceilDiv(rows.rows, tileRows)),
      tileColumns(tileColumns) {
  Expr end = tileRows.like(0);
  for (auto [output, columns] : llvm::enumerate(tileColumns)) {
    widths.push_back(countColumns(end.builder(), op, output));
    end = end + ceilDiv(widths.back(), columns);
    columnTileEnds.push_back(end);
  }
}

ProductTask ProductGrid::locate(Expr task) const {
  // A band of rows meets all the columns while it is in L2.
  constexpr int bandTiles = 16;
  Expr down = rowTiles.toI32(), across = columnTileEnds.back().toI32();
  Exprs at = delinearize(task, {task, down * across});
  Expr band = at[1] / (across * bandTiles) * bandTiles;
  Exprs inBand =
      delinearize(at[1] - band * across, {across, min(down - band, bandTiles)});
  Expr top = (band + inBand[1]).toIndex() * tileRows;

  ProductTask own = {all.counts, static_cast<unsigned>(widths.size())};
  own.matrix = at[0];
  own.top = top.toI32();
  own.firstRow = at[0].toIndex() * all.rows + top;
  own.rows = min(all.rows - top, tileRows).toI32();
  for (unsigned output = 0; output < own.outputs; ++output) {
    Expr local = inBand[0];
    if (output > 0)
      local = local - columnTileEnds[output - 1].toI32();
    Expr first = local * tileColumns[output];
    auto update = [&](Expr &field, Expr value) {
      field = output == 0 ? value : select(local >= 0, value, field);
    };
    update(own.which, local.like(output));
    update(own.firstColumn, first);
    update(own.columns,
           min(widths[output].toI32() - first, tileColumns[output]));
  }
  return own;
}

} // namespace attn::nvgpu
