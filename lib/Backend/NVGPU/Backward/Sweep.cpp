// The loop of both backward kernels. A warp owns some rows, and tiles of the
// other axis stream past it:
//
//                 owned    streamed   scores      sums
//   for dQ        Q, dO    K, V       Q · Kᵀ      dQ += dx · K
//                                     dO · Vᵀ
//   for dK, dV    K, V     Q, dO      K · Qᵀ      dK += dxᵀ · Q
//                                     V · dOᵀ     dV += wᵀ · dO
//
// The second works on transposed scores. So in both, what comes out of the
// first products is the left side of the last without leaving its registers,
// and no two warps add to one row.

#include "lib/Backend/NVGPU/Backward/Sweep.h"

#include "lib/Backend/NVGPU/Attention/TileMask.h"
#include "lib/Backend/NVGPU/Backward/CaptureSums.h"
#include "lib/Backend/NVGPU/Backward/PrepareDerivative.h"
#include "lib/Backend/NVGPU/Backward/Statistics.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/OutputRows.h"
#include "lib/Backend/NVGPU/SharedTile.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

using Fragments = SmallVector<Fragment, 4>;

/// A warp's rows of dQ, dK or dV.
struct Gradient {
  Carried carried() { return {sums, levels}; }

  Value buffer;
  /// 0 for dQ and dK, and 1 for dV.
  int side;
  Fragment sums;
  /// Those of `fitHalfPrecision`, if the terms could leave the range of f16.
  Rows levels;
};

class Sweep {
public:
  Sweep(Builder &b, PartialBackwardOp op, const Chip &chip);
  void emit();

private:
  void addMatrix(const Exprs &first);
  Fragments multiply(Expr stage) const;
  Fragments differentiate(Fragments &scores, const KeyTile &tile,
                          const StagedTerms &terms, const OwnedRows &rows,
                          ArrayRef<Exprs> statistics) const;
  void addTerms(Gradient &gradient, MutableArrayRef<Fragment> terms, Expr stage,
                Expr isSpoilt) const;
  void storeGradients();

  OwnedRows locateRows(const Exprs &first, Expr thread) const;
  Strided matrixOf(Value operand, ArrayRef<Expr> at) const;
  void copy(const SharedTile &tile, const Strided &matrix, Expr begin,
            Expr end) const;
  SharedTile ownedTile(int side) const {
    return {shape.owned(side), lane.like(shape.ownedOffset(side)), type};
  }
  SharedTile streamedTile(int side, Expr stage) const {
    return {shape.streamed(side),
            stage * shape.stageBytes() + shape.streamedOffset(side), type};
  }
  Exprs loadOwned(int side, int rowBlock, Expr panel, int step) const;
  void holdOwnedIfFew();

  Builder &b;
  mutable PartialBackwardOp op;
  BackwardShape shape;
  StagingPlan plan;
  Type type;
  Expr lane, firstRow, count, steps;
  Exprs origin;
  WarpProducts products;
  std::array<Value, 2> owned, streamed;
  SmallVector<Gradient, 2> gradients;
  /// For each side, by step and then row block. Empty if the operand is read
  /// anew for each tile.
  std::array<SmallVector<Exprs>, 2> held;
};

} // namespace

Sweep::Sweep(Builder &b, PartialBackwardOp op, const Chip &chip)
    : b(b), op(op), shape(op), plan(planStaging(op, chip)),
      type(shape.problem.elementType), lane(threadIndex(b) % warpSize),
      firstRow(threadIndex(b) / warpSize * shape.rowsPerWarp()),
      count(Expr(b, op.getCount()).toI32()),
      steps(Expr(b, op.getSteps()).toI32()),
      origin(llvm::map_to_vector<4>(wrap(b, op.getOrigin()),
                                    std::mem_fn(&Expr::toI32))),
      products(lane, shape.mma.getTf32()), owned{op.getKey(), op.getValue()},
      streamed{op.getQuery(), op.getOutputGradient()} {
  if (op.getStreamsKeys())
    std::swap(owned, streamed);
  bool isUnbounded = op.isUnnormalized() || !op.getWeight().empty();
  std::array<Value, 2> buffers = {ownGradientOf(op), op.getValueGradient()};
  for (int side : {0, 1}) {
    if (!buffers[side])
      continue;
    Fragment sums(b, shape.rowsPerWarp(), padded(shape.widths[side]));
    gradients.push_back({buffers[side], side, sums});
    if (type.isF16() && isUnbounded)
      gradients.back().levels.assign(sums.layout.rows,
                                     f32Constant(b, lowestLevel));
  }
}

void Sweep::emit() {
  ifThen(steps > 0, {}, [&] {
    for (int side = 0; side <= int{needsValues(op)}; ++side)
      copy(ownedTile(side), matrixOf(owned[side], origin), origin.back(),
           origin.back() + count);
  });
  if (op.getHeads())
    forLoop(b, 0, Expr(b, op.getHeads()).toI32(), 1, gradients, [&](Expr head) {
      Exprs first = origin;
      first[first.size() - 2] = first[first.size() - 2] + head;
      addMatrix(first);
      syncBlock(b);
    });
  else
    addMatrix(origin);
  storeGradients();
}

/// Adds the tiles of the matrix in which the task's first row is `first`.
void Sweep::addMatrix(const Exprs &first) {
  OwnedRows rows = locateRows(first, threadIndex(b));
  auto locate = [&](Expr row) {
    Exprs at = first;
    at.back() = at.back() + row;
    return at;
  };
  StagedTerms terms(plan, first, locate, firstRow, lane, rows.coordinates);
  Statistics statistics(op, shape, rows.coordinates, lane);
  SmallVector<std::unique_ptr<CaptureSum>> sums;
  for (AccumulateOp sum : op.getDerivative().getOps<AccumulateOp>())
    sums.push_back(CaptureSum::of(sum, plan.code, shape, rows));
  auto allSums = llvm::make_pointee_range(sums);

  // Copies come in groups: a step's tiles, and after them its rows of tables.
  std::array matrices = {matrixOf(streamed[0], first),
                         matrixOf(streamed[1], first)};
  auto requestTiles = [&](Expr step) {
    ifThen(step < steps, statistics, [&] {
      KeyTile tile = inlineTile(op.getTiles(), step);
      statistics.request(tile);
      for (int side : {0, 1})
        copy(streamedTile(side, step % shape.stages), matrices[side],
             tile.begin, tile.end);
    });
    commitCopies(b);
  };
  bool stagesRows = plan.has(Stage::Rows), looksAhead = shape.stages == 2;
  auto requestRows = [&](Expr step) {
    terms.requestRows(step);
    if (stagesRows)
      commitCopies(b);
  };
  if (looksAhead) {
    // Every head has the same first tile, whose offsets would hold registers.
    requestTiles(op.getHeads() ? uniform(steps.like(0)) : steps.like(0));
    statistics.publish(steps.like(0));
  }
  requestRows(steps.like(0));
  if (looksAhead)
    holdOwnedIfFew();

  forLoop(b, 0, steps, 1, {gradients, allSums, statistics}, [&](Expr step) {
    Expr stage = step % shape.stages;
    if (!looksAhead) {
      syncBlock(b);
      requestTiles(step);
      statistics.publish(stage);
    }
    waitForCopies(b, looksAhead && stagesRows);
    syncBlock(b);
    if (looksAhead)
      requestTiles(step + 1);

    Fragments scores = multiply(stage);
    KeyTile tile = inlineTile(op.getTiles(), step);
    terms.fillLines(tile);
    if (stagesRows) {
      waitForCopies(b, 1);
      syncWarp(b);
    }
    // A row of K that is not finite shows in its whole column of scores.
    Expr isSpoilt = constant(b, b.getI1Type(), 0);
    if (op.getStreamsKeys() &&
        (shape.problem.hasMask || !op.getScore().empty()))
      for (Fragment &segment : llvm::drop_end(scores))
        isSpoilt = isSpoilt | anyLane(!segment.isFinite(0));
    Fragments results =
        differentiate(scores, tile, terms, rows, statistics.read(stage));
    requestRows(step + 1);

    MutableArrayRef<Fragment> rest = results;
    for (CaptureSum &sum : llvm::reverse(allSums))
      sum.add(rest.consume_back(), tile);
    for (Gradient &gradient : llvm::reverse(gradients)) {
      addTerms(gradient, gradient.side ? rest.take_back() : rest, stage,
               isSpoilt);
      rest = rest.drop_back();
    }
    if (looksAhead)
      statistics.publish(stage ^ 1);
  });
  for (CaptureSum &sum : allSums)
    sum.finish();
}

//===----------------------------------------------------------------------===//
// One step
//===----------------------------------------------------------------------===//

/// The product of Q and K for each segment, and then that of dO and V.
Fragments Sweep::multiply(Expr stage) const {
  Fragments scores;
  auto add = [&](int side, int begin, int end) {
    scores.push_back(products.multiplyTransposed(
        shape.rowsPerWarp(), std::bind_front(&Sweep::loadOwned, this, side),
        streamedTile(side, stage),
        {begin * shape.elementBytes, end * shape.elementBytes}));
  };
  for (auto [begin, end] : listSegments(op.getSegments(), shape.widths[0]))
    add(0, begin, end);
  add(1, 0, needsValues(op) ? shape.widths[1] : 0);
  return scores;
}

/// A matrix for each result of the prepared derivative, with zeros for hidden
/// pairs.
Fragments Sweep::differentiate(Fragments &scores, const KeyTile &tile,
                               const StagedTerms &terms, const OwnedRows &rows,
                               ArrayRef<Exprs> statistics) const {
  Region &code = op.getDerivative();
  Fragments results(code.front().back().getNumOperands(), scores.front());
  TileMask mask(terms, rows.coordinates, lane, tile);
  StagedTerms::Loaded loaded;
  FragmentLayout layout = scores.front().layout;
  for (int column = 0; column < layout.columns; ++column)
    for (int row = 0; row < layout.rows; ++row) {
      Exprs leading;
      for (Fragment &product : scores)
        leading.push_back(product.at(row, column));
      if (statistics.empty())
        leading.append(statisticCount, f32Constant(b, 0));
      else
        leading.append(statistics[op.getStreamsKeys() ? row : column]);
      IRMapping known = terms.recall(code, row, column, loaded);
      bindRegion(known, code, leading, rows.coordinates[row],
                 mask.keyOf(column), op.getCaptures());
      for (auto [result, value] :
           llvm::zip(results, inlineResults(b, code, known, readTable)))
        result.at(row, column) = value;
    }
  mask.forEachCondition(
      results, loaded, [&](int row, int column, Expr visible) {
        for (Fragment &result : results)
          result.at(row, column) = select(visible, result.at(row, column), 0);
      });
  return results;
}

/// Tensor cores multiply a hidden key's row by zero, which would spread a NaN
/// in it. If the tile `isSpoilt`, they leave out what is not finite: that has
/// reached the terms of the queries that see it.
void Sweep::addTerms(Gradient &gradient, MutableArrayRef<Fragment> terms,
                     Expr stage, Expr isSpoilt) const {
  if (!gradient.levels.empty())
    gradient.sums.rescaleRows(fitHalfPrecision(terms, gradient.levels));
  int width = shape.widths[gradient.side];
  auto spans =
      listSegments(gradient.side ? std::nullopt : op.getSegments(), width);
  // Past the rows' end there are zeros.
  spans.back().second = padded(width);
  auto add = [&](bool isFiniteAlone) {
    for (auto [term, span] : llvm::zip_equal(terms, spans))
      products.addProduct(gradient.sums, term,
                          streamedTile(gradient.side, stage),
                          {span.first, span.second, isFiniteAlone});
  };
  ifThen(isSpoilt, gradient.sums, [&] { add(true); }, [&] { add(false); });
}

//===----------------------------------------------------------------------===//
// Operands
//===----------------------------------------------------------------------===//

OwnedRows Sweep::locateRows(const Exprs &first, Expr thread) const {
  OwnedRows rows = {.first = first, .lane = thread % warpSize};
  Expr top = thread / warpSize * shape.rowsPerWarp();
  rows.first.back() = first.back() + top;
  for (Expr row : rowsOfThread(top, shape.rowsPerWarp(), rows.lane)) {
    rows.coordinates.push_back(first);
    rows.coordinates.back().back() = first.back() + row;
    rows.exist.push_back(row < count);
  }
  return rows;
}

/// The matrix of `operand` that serves the row of dO with these coordinates.
Strided Sweep::matrixOf(Value operand, ArrayRef<Expr> at) const {
  Strided matrix(b, operand), whole(b, op.getOutputGradient());
  whole.sizes.pop_back();
  for (Expr &size : llvm::concat<Expr>(matrix.sizes, whole.sizes))
    size = size.toI32();
  matrix.offset = matrix.matrixOffset(whole.sizes, at);
  matrix.strides = {matrix.rowStride(), matrix.strides.back()};
  return matrix;
}

/// Rows past `end` repeat the last one, so nothing out of bounds is read.
void Sweep::copy(const SharedTile &tile, const Strided &matrix, Expr begin,
                 Expr end) const {
  Expr stride = matrix.rowStride() & maxRowStride;
  tile.copyAsync(shape.threads(), [&](Expr row) {
    Expr position = widenCoordinate(min(begin + row, end - 1));
    return globalPointer(matrix, matrix.offset + position * stride);
  });
}

Exprs Sweep::loadOwned(int side, int rowBlock, Expr panel, int step) const {
  if (!held[side].empty())
    return held[side][step * shape.rowsPerWarp() / 16 + rowBlock];
  return products.loadOperand(ownedTile(side), firstRow, rowBlock, panel, step);
}

void Sweep::holdOwnedIfFew() {
  int rowBlocks = shape.rowsPerWarp() / 16, spare = shape.spareRegisters();
  std::array<SmallVector<Exprs>, 2> operands;
  for (int side = 0; side <= int{needsValues(op)}; ++side) {
    int loads = rowBlocks * ownedTile(side).steps();
    if (spare -= 4 *loads; spare >= 0)
      operands[side].assign(loads, Exprs(4, lane.like(0)));
  }
  if (type.isF32() || operands[0].empty())
    return;
  ifThen(steps > 0, operands, [&] {
    waitForCopies(b, 0);
    syncBlock(b);
    for (int side : {0, 1})
      for (int i = 0; i < std::ssize(operands[side]); ++i)
        llvm::copy(loadOwned(side, i % rowBlocks, lane.like(0), i / rowBlocks),
                   operands[side][i].begin());
  });
  held = operands;
}

void Sweep::storeGradients() {
  // Kept from before the loop, these would hold registers all through it.
  OwnedRows rows = locateRows(origin, unhoistable(threadIndex(b)));
  for (auto &[buffer, side, sums, levels] : gradients) {
    if (!levels.empty())
      sums.scaleRows(levels);
    if (side == 0)
      sums.scaleRows(Rows(sums.layout.rows,
                          f32Constant(b, op.getScale().convertToDouble())));
    Strided matrix = matrixOf(buffer, origin);
    for (int row = 0; row < sums.layout.rows; ++row)
      OutputRow{sums, row, shape.widths[side], rows.lane}.store(
          matrix, rows.coordinates[row].back(), rows.exist[row]);
  }
}

StagingPlan planStaging(PartialBackwardOp op, const Chip &chip) {
  BackwardShape shape(op);
  return {{.tiles = &op.getTiles(),
           .steps = op.getSteps(),
           .mask = &op.getMask(),
           .scoring = {&op.getDerivative()},
           .captures = op.getCaptures(),
           .rank = op.getRank(),
           .packsHeads = false,
           .warps = shape.warps,
           .rowsPerWarp = shape.rowsPerWarp(),
           .keyTile = shape.columns},
          shape.sharedBytes(),
          chip};
}

void emitSweep(Builder &b, PartialBackwardOp op, const Chip &chip) {
  Sweep(b, op, chip).emit();
}

} // namespace attn::nvgpu
