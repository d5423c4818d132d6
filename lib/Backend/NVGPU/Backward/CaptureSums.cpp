#include "lib/Backend/NVGPU/Backward/CaptureSums.h"

#include "lib/Backend/NVGPU/Instructions.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// Where the terms of one attn.accumulate go.
struct Table {
  Expr offsetOf(ArrayRef<Expr> row, Expr column) {
    Exprs at;
    for (auto [index, size] : llvm::zip(op.getIndices(), memory.sizes)) {
      Expr value = code.evaluate(index, row, column);
      at.push_back(clamp(value, 0, size.to(value.type()) - 1));
    }
    return memory.offsetOf(at);
  }

  AccumulateOp op;
  const TileCode &code;
  Strided memory;
};

/// An element for each row, which stays in a register until the end.
class RowSum final : public CaptureSum {
public:
  RowSum(Table table, const OwnedRows &rows)
      : table(std::move(table)), rows(rows),
        totals(rows.exist.size(), f32Constant(rows.lane.builder(), 0)) {}

  void add(Fragment &terms, const KeyTile &) override {
    Rows sums =
        terms.weighAndSum(totals, [](Expr term, size_t) { return term; });
    llvm::copy(sums, totals.begin());
  }

  void finish() override {
    for (auto [row, exists, part] :
         llvm::zip(rows.coordinates, rows.exist, totals)) {
      Expr total = Fragment::sumAcrossLanes(part);
      Expr offset = table.offsetOf(row, rows.lane.like(0));
      ifThen(exists & equal(rows.lane % 4, 0), {},
             [&] { store(globalPointer(table.memory, offset), total); });
    }
  }

  Carried carried() override { return {totals}; }

private:
  Table table;
  const OwnedRows &rows;
  Rows totals;
};

/// An element for each pair, whose last index is the column.
class DenseSum final : public CaptureSum {
public:
  DenseSum(Table table, const OwnedRows &rows)
      : table(std::move(table)), rows(rows) {}

  void add(Fragment &terms, const KeyTile &tile) override {
    Expr first = tile.begin + FragmentLayout::originOf(rows.lane).column;
    for (int row = 0; row < terms.layout.rows; ++row) {
      Expr start = globalPointer(table.memory,
                                 table.offsetOf(rows.coordinates[row], first));
      Expr remaining = select(rows.exist[row], tile.end - first, 0);
      for (int column = 0; column < terms.layout.columns; ++column) {
        int offset = FragmentLayout::columnOffset(column);
        ifThen(offset < remaining, {}, [&] {
          store(
              advance(start, table.memory.strides.back().toI64() * 4 * offset),
              terms.at(row, column));
        });
      }
    }
  }

private:
  Table table;
  const OwnedRows &rows;
};

/// The element is a function of the diagonal, as in T5's bias. Each lane sums
/// some diagonals of each tile, and keeps their totals for as long as they go
/// to the same element, which far from the main diagonal they all do.
class DiagonalSum final : public CaptureSum {
public:
  DiagonalSum(Table table, const BackwardShape &shape, const OwnedRows &rows)
      : table(std::move(table)), rows(rows), b(rows.lane.builder()),
        lane(rows.lane), width(shape.diagonalsWidth()),
        scratch(threadIndex(b) / warpSize * (8 * 4 * width) +
                shape.diagonalsOffset()),
        offsets(llvm::divideCeil(width + 7, warpSize), lane.like(0).toI64()),
        totals(offsets.size(), f32Constant(b, 0)) {}

  void add(Fragment &terms, const KeyTile &tile) override;

  void finish() override {
    for (auto [offset, total] : llvm::zip(offsets, totals))
      flush(offset, total);
  }

  Carried carried() override { return {offsets, totals}; }

private:
  void foldIntoScratch(Fragment &terms);
  Expr sumDiagonal(Expr diagonal);
  void flush(Expr offset, Expr term);

  Table table;
  const OwnedRows &rows;
  Builder &b;
  Expr lane;
  int width;
  Expr scratch;
  /// For each 32 diagonals.
  Exprs offsets, totals;
};

} // namespace

/// A thread also holds the element eight rows down and eight columns on, so its
/// rows fold into one.
void DiagonalSum::foldIntoScratch(Fragment &terms) {
  Exprs folded(width / 4, f32Constant(b, 0));
  for (int row = 0; row < terms.layout.rows; ++row)
    for (int column = 0; column < terms.layout.columns; ++column) {
      Expr &sum = folded[column + 2 * (terms.layout.rows - 1 - row)];
      sum = sum + select(rows.exist[row], terms.at(row, column), 0);
    }
  Position<Expr> origin = FragmentLayout::originOf(lane);
  Expr start =
      sharedPointer(scratch + (origin.row * width + origin.column) * 4);
  syncWarp(b);
  for (int even = 0; even < std::ssize(folded); even += 2)
    store(advance(start, 4 * FragmentLayout::columnOffset(even)),
          ArrayRef(folded).slice(even, 2));
  syncWarp(b);
}

/// Diagonal 0 is the bottom left corner.
Expr DiagonalSum::sumDiagonal(Expr diagonal) {
  Expr sum = f32Constant(b, 0);
  for (int row = 0; row < 8; ++row) {
    Expr column = diagonal + (row - 7), inside = clamp(column, 0, width - 1);
    Expr term =
        load(sharedPointer(scratch + (inside + row * width) * 4), sum.type());
    sum = sum + select(equal(column, inside), term, 0);
  }
  return sum;
}

void DiagonalSum::add(Fragment &terms, const KeyTile &tile) {
  foldIntoScratch(terms);
  int lastRow = 8 * terms.layout.rows - 1;
  for (size_t i = 0; i < totals.size(); ++i) {
    Expr diagonal = lane + i * warpSize, &total = totals[i];
    // Each diagonal is met on the top or the left edge of the warp's rows.
    Exprs row = rows.first;
    row.back() = row.back() + max(lastRow - diagonal, 0);
    Expr offset =
        table.offsetOf(row, tile.begin + max(diagonal - lastRow, 0)).toI64();
    Expr moves = notEqual(offset, offsets[i]);
    ifThen(anyLane(moves & notEqual(total, 0)), total, [&] {
      flush(offsets[i], total);
      total = total.like(0);
    });
    offsets[i] = offset;
    total = total + sumDiagonal(diagonal);
  }
}

/// Of the lanes that add to one element, the first adds for all.
void DiagonalSum::flush(Expr offset, Expr term) {
  Expr sum = term.like(0), first = lane;
  forLoop(b, 0, uniform(lane.like(warpSize)), 1, {sum, first}, [&](Expr other) {
    Expr isSame = equal(readLane(offset, other), offset);
    sum = sum + select(isSame, readLane(term, other), 0);
    first = select(isSame, min(first, other), first);
  });
  Expr adds = equal(first, lane);
  ifThen(adds & notEqual(sum, 0), {}, [&] {
    Expr pointer = globalPointer(table.memory, offset);
    store(pointer, load(pointer, sum.type()) + sum);
  });
  syncWarp(b);
}

std::unique_ptr<CaptureSum> CaptureSum::of(AccumulateOp op,
                                           const TileCode &code,
                                           const BackwardShape &shape,
                                           const OwnedRows &rows) {
  Value sum = cast<PartialBackwardOp>(op->getParentOp()).getSums()[op.getSum()];
  Table table = {op, code, Strided(rows.lane.builder(), sum)};
  Dependences dependences = code.analyze(*op->getParentRegion());
  if (llvm::none_of(op.getIndices(),
                    [&](Value index) { return dependences.of(index).key; }))
    return std::make_unique<RowSum>(table, rows);
  if (dependences.isKey(op.getIndices().back()))
    return std::make_unique<DenseSum>(table, rows);
  return std::make_unique<DiagonalSum>(table, shape, rows);
}

} // namespace attn::nvgpu
