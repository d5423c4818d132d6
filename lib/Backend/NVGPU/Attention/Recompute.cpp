#include "lib/Backend/NVGPU/Attention/Recompute.h"

#include "dialect/Loads.h"
#include "lib/Backend/NVGPU/Attention/Normalizers.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "lib/Emit/LoadCode.h"
#include "lib/Emit/Regions.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// The scores of one key, which the four lanes of a row all hold.
class KeyScores final : public ScoreTile {
public:
  Rows maxOfRows(const Rows &floor) override {
    Rows highest;
    for (auto [before, score] : llvm::zip(floor, scores))
      highest.push_back(max(before, score));
    return highest;
  }

  Rows weighAndSum(const Rows &sums,
                   function_ref<Expr(Expr, size_t)> weigh) override {
    Rows totals;
    for (auto [row, score] : llvm::enumerate(scores)) {
      score = weigh(score, row);
      totals.push_back(sums[row] + score);
    }
    return totals;
  }

  Rows scores;
};

/// Gives the f32 in a column of one row of Q, K or V.
using Row = std::function<Expr(Expr column)>;

/// `at` holds the coordinates of a query, and `position` is the row's own.
Row findRow(PartialOp op, const Operands &operands, unsigned operand,
            ArrayRef<Expr> at, Expr position) {
  const Strided &matrix =
      *std::array{&operands.query, &operands.key, &operands.value}[operand];
  Type type = matrix.elementType;
  if (!op.getLoadRegions()[operand].empty()) {
    Exprs point = operands.batchIn(matrix, at);
    point.push_back(position);
    return [=](Expr column) {
      Exprs whole = point;
      whole.push_back(column);
      return loadElement(op, operand, whole).to(type).toF32();
    };
  }
  Expr start =
      globalPointer(matrix, operand == kQuery ? operands.queryOffset(at)
                            : operand == kKey ? operands.keyOffset(position)
                                              : operands.valueOffset(position));
  return [=](Expr column) {
    return load(advance(start, column * (type.getIntOrFloatBitWidth() / 8)),
                type)
        .toF32();
  };
}

/// The lanes of a row take turns at the columns of Q and K from `begin` up to
/// `end`.
Rows multiplyKey(PartialOp op, const Operands &operands, const ThreadRows &rows,
                 Expr key, int begin, int end) {
  Builder &b = key.builder();
  Rows dots(rows.coordinates.size(), f32Constant(b, 0));
  Row keyRow = findRow(op, operands, kKey, operands.origin, key);
  SmallVector<Row> queryRows;
  for (Exprs at : rows.coordinates) {
    for (auto [coordinate, size] : llvm::zip(at, operands.output.sizes))
      coordinate = min(coordinate, size.toI32() - 1);
    queryRows.push_back(findRow(op, operands, kQuery, at, at.back()));
  }
  // Given a known count, ptxas unrolls the loop and spills.
  forLoop(b, key.like(begin), uniform(key.like(end)), 4, dots, [&](Expr first) {
    Expr column = first + rows.lane % 4, exists = column < end;
    column = min(column, end - 1);
    Expr factor = keyRow(column);
    for (auto [dot, row] : llvm::zip(dots, queryRows))
      dot = select(exists, fma(row(column), factor, dot), dot);
  });
  return llvm::map_to_vector<4>(dots, Fragment::sumAcrossLanes);
}

/// The scores of one key. Its terms join `totals`, if the op has a reduction.
KeyScores scoreKey(PartialOp op, const Operands &operands,
                   const ThreadRows &rows, const Normalizer &normalizer,
                   Rows &totals, Expr key) {
  SmallVector<Exprs> products(rows.coordinates.size());
  for (auto [begin, end] : listSegments(op))
    for (auto [own, dot] :
         llvm::zip(products, multiplyKey(op, operands, rows, key, begin, end)))
      own.push_back(dot);
  KeyScores tile;
  for (auto [row, own, total] : llvm::zip(rows.coordinates, products, totals)) {
    Expr visible = inlineMask(op, row, key);
    Score score = inlineScore(op, own, row, key);
    tile.scores.push_back(select(visible, score.value, normalizer.hiddenScore));
    if (score.term)
      total = select(visible, normalizer.reducer(total, *score.term), total);
  }
  return tile;
}

} // namespace

void recompute(PartialOp op, ThreadRows rows, Fragment &output,
               RowState &state) {
  Builder &b = rows.lane.builder();
  // Addresses shared with the fast loop would hold registers all through it.
  Operands operands(b, op, llvm::map_to_vector<4>(op.getOrigin(), [&](Value x) {
                      return unhoistable(Expr(b, x).toI32());
                    }));
  std::unique_ptr<const Normalizer> normalizer = chooseExactNormalizer(op);
  output.map([](Expr element, int, int) { return element.like(0); });
  RowState empty = normalizer->init(b, b.getF32Type(), output.layout.rows);
  state.carried().rebind(empty.carried().values());

  TileShape shape(op);
  int width = shape.valueWidth, lastFirstColumn = shape.lastSliceStart();
  auto addKey = [&](Expr key) {
    KeyScores tile =
        scoreKey(op, operands, rows, *normalizer, state.total, key);
    Rows factors = normalizer->step(tile, state);
    for (auto [row, weight] : llvm::zip(rows.coordinates, tile.scores))
      weight = inlineWeight(op, weight, row, key);
    Row valueRow = findRow(op, operands, kValue, operands.origin, key);
    Expr origin = rows.firstColumn +
                  FragmentLayout::originOf(unhoistable(rows.lane)).column;
    for (int column = 0; column < output.layout.columns; ++column) {
      int offset = FragmentLayout::columnOffset(column);
      // The lanes' origins are 0 to 6.
      Expr at = lastFirstColumn + offset + 6 < width
                    ? origin + offset
                    : min(origin + offset, width - 1);
      Expr value = valueRow(at);
      // Left alone, ptxas starts all the reads of a region at once, and spills.
      // So the next columns seem to depend on this one.
      if (!op.getLoadValue().empty() && column % 8 == 7)
        origin = origin |
                 (bitcast(value, origin.type()) & unhoistable(origin.like(0)));
      for (auto [row, weight] : llvm::enumerate(tile.scores)) {
        Expr &sum = output.at(static_cast<int>(row), column);
        sum = sum * factors[row];
        sum = select(equal(weight, 0), sum, fma(weight, value, sum));
      }
    }
  };
  forLoop(b, 0, Expr(b, op.getSteps()).toI32(), 1, {output, state},
          [&](Expr step) {
            KeyTile keys = inlineKeys(op, step);
            forLoop(b, keys.begin, keys.end, 1, {output, state}, addKey);
          });
}

} // namespace attn::nvgpu
