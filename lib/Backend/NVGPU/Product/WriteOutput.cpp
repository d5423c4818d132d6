#include "lib/Backend/NVGPU/Product/WriteOutput.h"

#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Emit/Regions.h"

using namespace mlir;

namespace attn::nvgpu {

Expr OutputWriter::applyEpilogue(Expr row, ArrayRef<Expr> at, Expr column) {
  Expr sum = load(tiles.sumAt(row.like(0), row, column), b.getF32Type());
  for (int other = 1; other < tiles.slices; ++other)
    sum = sum + load(tiles.sumAt(row.like(other), row, column), b.getF32Type());
  return inlineEpilogue(op, output, sum, at, (firstColumn + column).toIndex());
}

Expr OutputWriter::rotate(Expr row, ArrayRef<Expr> at, Expr column) {
  Strided table(b, op.getRotation());
  int64_t width = shapeOf(op.getRotation()).back();
  Expr channel = column % op.getHeadWidth(output), turns = channel < width;
  Expr partner =
      op.getPairing() == Pairing::Interleaved
          ? column - channel + (channel ^ 1)
          : select(channel < width / 2, column + width / 2, column - width / 2);
  Expr cosine = rotationOffset(table, at) +
                min(channel, width - 1).toIndex() * table.strides.back();
  auto read = [&](Expr offset) {
    return load(globalPointer(table, offset), b.getF32Type());
  };
  Expr own = applyEpilogue(row, at, column);
  Expr other = applyEpilogue(row, at, select(turns, partner, column));
  Expr turned = own * read(cosine);
  return select(turns, fma(other, read(cosine + table.rowStride()), turned),
                own);
}

Expr OutputWriter::finalElement(Expr row, Expr column) {
  Exprs at;
  for (int i = 0; i + 1 < tiles.rank; ++i)
    at.push_back(
        load(tiles.tableField(row, ProductTiles::coordinatesField + 4 * i),
             b.getI32Type())
            .toIndex());
  return op.getHeadWidth(output) ? rotate(row, at, column)
                                 : applyEpilogue(row, at, column);
}

Expr OutputWriter::locateColumn(const Strided &memory, Expr column) {
  if (!op.isCache(output))
    return column.toIndex() * atColumns(memory.strides);
  int64_t width = atColumns(shapeOf(op.getOutputs()[output]));
  Expr head = (column / width).toIndex() * atHeads(memory.strides);
  return head + (column % width).toIndex() * atColumns(memory.strides);
}

void OutputWriter::write() {
  // No load moves above a store, so several rows load before any of them
  // stores.
  constexpr int rowsAtOnce = 8;
  Strided memory(b, op.getOutputs()[output]);
  int across = std::min(ProductTiles::threads, tiles.columns),
      down = ProductTiles::threads / across * rowsAtOnce;
  forLoop(b, thread % across, columns, across, {}, [&](Expr column) {
    Expr inRow = locateColumn(memory, firstColumn + column);
    forLoop(b, thread / across * rowsAtOnce, rows, down, {}, [&](Expr top) {
      Exprs elements;
      for (int i = 0; i < rowsAtOnce; ++i)
        elements.push_back(finalElement(top + i, column));
      for (auto [i, element] : llvm::enumerate(elements)) {
        Expr offset = load(tiles.tableField(top + i, ProductTiles::outputField),
                           b.getI64Type());
        Expr isStored = top + i < rows;
        if (op.isCache(output))
          isStored = isStored & notEqual(offset, ProductTiles::nowhere);
        ifThen(isStored, {}, [&] {
          store(globalPointer(memory, offset.toIndex() + inRow),
                element.to(memory.elementType));
        });
      }
    });
  });
}

} // namespace attn::nvgpu
