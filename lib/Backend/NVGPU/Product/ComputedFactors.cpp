#include "lib/Backend/NVGPU/Product/ComputedFactors.h"

using namespace mlir;

namespace attn::nvgpu {

ComputedFactors::ComputedFactors(ProductOp op, int rows, int columns, int depth,
                                 int room)
    : op(op), depth(depth), tiles(op.countMatrices()) {
  for (unsigned operand : llvm::reverse(llvm::seq(op.countMatrices()))) {
    std::optional<ComputedTile> &tile = tiles[operand];
    if (!op.getLoad(operand))
      continue;
    unsigned last = shapeOf(op->getOperand(operand)).size() - 1;
    TileCut cut = {rows, depth, last, 0};
    if (operand > 0)
      cut = op.getTransposeWeights()
                ? TileCut{columns, depth, last, last - 1}
                : TileCut{depth, fitHeads(op, columns)[operand - 1], last,
                          last - 1};
    tile.emplace(
        LoadPlan(op, operand, cut, room - (operand > 0 ? 0 : weightBytes)),
        4 * warpSize);
    int &bytes = operand > 0 ? weightBytes : inputBytes;
    bytes = std::max(bytes, tile->plan.stagingBytes);
  }
}

ComputedFactors::Held ComputedFactors::holdNothing(Builder &b) const {
  Held held;
  for (const std::optional<ComputedTile> &tile : tiles)
    held.push_back(tile ? tile->holdNothing(b) : ComputedTile::Held());
  return held;
}

void ComputedFactors::forOwnFactors(const ProductTask &task, Expr step,
                                    Expr staging, const Carried &carried,
                                    Visit visit) const {
  Builder &b = step.builder();
  Expr first = step * depth;
  if (tiles.front())
    visit(0, staging + weightBytes,
          [&](Expr row) { return task.pointInInput(op, row, first); });
  task.forOwnOutput(carried, [&](unsigned output) {
    if (!tiles[1 + output])
      return;
    visit(1 + output, staging, [&](Expr row) {
      if (op.getTransposeWeights())
        return task.pointInWeights(
            op, output, task.firstColumn + min(row, task.columns - 1), first);
      // The input is 0 past the depth.
      Expr last = Strided(b, op.getInput()).sizes.back().toI32() - 1;
      return task.pointInWeights(op, output, min(first + row, last),
                                 task.firstColumn);
    });
  });
}

void ComputedFactors::request(const ProductTask &task, Expr step, Expr staging,
                              Held &held) const {
  forOwnFactors(task, step, staging, held,
                [&](unsigned operand, Expr own, ComputedTile::Locate locate) {
                  tiles[operand]->request(own, locate, held[operand]);
                });
}

void ComputedFactors::convert(const ProductTask &task, Expr step, Expr staging,
                              const Held &held, const SharedTile &input,
                              const SharedTile &weights) const {
  forOwnFactors(task, step, staging, {},
                [&](unsigned operand, Expr own, ComputedTile::Locate locate) {
                  tiles[operand]->convert(own, locate, held[operand],
                                          operand > 0 ? weights : input);
                });
}

} // namespace attn::nvgpu
