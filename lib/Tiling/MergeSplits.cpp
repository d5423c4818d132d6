#include "lib/Tiling/MergeSplits.h"

#include "dialect/MapTensors.h"
#include "dialect/Tensors.h"
#include "lib/Tiling/StoreRows.h"

using namespace mlir;

namespace attn {
namespace {

/// Loops over the splits, within the body of a map over rows or elements.
class Merger {
public:
  explicit Merger(const Destination &from)
      : b(from.splits->builder()), splits(*from.splits), from(from),
        rowRank(loopsOf(from.output).size() - 2) {}

  /// Combines the `term` of each split.
  Expr reduce(Reducer reducer, function_ref<Expr(Expr)> term);
  Expr findHighest();
  Expr sumWeights(Expr highest);
  Expr computeLogSumExp();
  Expr computeOutput();
  Expr addIntoFirst();
  Expr loadPart(Expr split);
  /// The indices of the current row in a split.
  Exprs rowIn(Expr split);

private:
  Value rowMax() const { return from.statistics[0]; }
  Value rowSum() const { return from.statistics[1]; }
  Exprs elementIn(Expr split, Expr column);
  Expr weigh(Expr split, Expr highest);

  Builder &b;
  Expr splits;
  Destination from;
  size_t rowRank;
};

} // namespace

Exprs Merger::rowIn(Expr split) {
  Exprs indices = {split};
  for (size_t loop = 0; loop < rowRank; ++loop)
    indices.push_back(loopIndex(b, loop));
  return indices;
}

Exprs Merger::elementIn(Expr split, Expr column) {
  Exprs indices = rowIn(split);
  indices.push_back(column);
  return indices;
}

Expr Merger::reduce(Reducer reducer, function_ref<Expr(Expr)> term) {
  Expr total = f32Constant(b, reducer.identity());
  forLoop(b, 0, splits, 1, total,
          [&](Expr split) { total = reducer(total, term(split)); });
  return total;
}

Expr Merger::findHighest() {
  // A finite start keeps a row with no visible key from giving NaN.
  Expr highest = f32Constant(b, std::numeric_limits<float>::lowest());
  forLoop(b, 0, splits, 1, highest, [&](Expr split) {
    highest = max(highest, load(rowMax(), rowIn(split)));
  });
  return highest;
}

Expr Merger::weigh(Expr split, Expr highest) {
  Exprs row = rowIn(split);
  Expr factor = exp(load(rowMax(), row) - highest);
  return factor * load(rowSum(), row);
}

Expr Merger::sumWeights(Expr highest) {
  return reduce({RowReduction::Sum},
                [&](Expr split) { return weigh(split, highest); });
}

Expr Merger::loadPart(Expr split) {
  return load(from.output, elementIn(split, loopIndex(b, rowRank)));
}

Expr Merger::computeLogSumExp() {
  Expr highest = findHighest();
  return highest + log(sumWeights(highest));
}

static Expr divideUnlessZero(Expr part, Expr sum) {
  Expr quotient = part / sum;
  return select(equal(sum, 0), 0, quotient);
}

/// One pass, with several splits' loads in flight: a GPU has too few elements
/// here to hide their latency.
Expr Merger::computeOutput() {
  constexpr int atOnce = 8;
  Expr highest = f32Constant(b, std::numeric_limits<float>::lowest());
  Expr sum = highest.like(0), output = sum;
  forLoop(b, 0, splits, atOnce, {highest, sum, output}, [&](Expr first) {
    Expr before = highest;
    Exprs batch;
    for (int i = 0; i < atOnce; ++i) {
      batch.push_back(min(first + i, splits - 1));
      highest = max(highest, load(rowMax(), rowIn(batch.back())));
    }
    Expr kept = exp(before - highest);
    sum = sum * kept;
    output = output * kept;
    for (auto [i, split] : llvm::enumerate(batch)) {
      Expr weight = select(first + i < splits, weigh(split, highest), 0);
      output = output + select(first + i < splits, weight * loadPart(split), 0);
      sum = sum + weight;
    }
  });
  return divideUnlessZero(output, sum);
}

/// Leaves the row's output in the first split, and returns its highest score.
/// The loops along the row are innermost, where LLVM vectorises them.
Expr Merger::addIntoFirst() {
  Expr highest = findHighest(), first = indexConstant(b, 0);
  ifThen(splits > 1, {}, [&] {
    Expr sum = sumWeights(highest);
    forLoop(b, 0, splits, 1, {}, [&](Expr split) {
      Expr share = divideUnlessZero(weigh(split, highest), sum);
      forLoop(
          b, 0, sizeOf(b, {from.output, kColumns}), 1, {}, [&](Expr column) {
            Exprs total = elementIn(first, column);
            Expr before = select(equal(split, 0), 0, load(from.output, total));
            Expr part = load(from.output, elementIn(split, column));
            store(before + share * part, from.output, total);
          });
    });
  });
  return highest;
}

void averageSplits(const Destination &from, const Buffers &to, Value rowMax,
                   const RowEpilogue &epilogue, bool byRows) {
  Builder &b = from.splits->builder();
  Merger merger(from);
  if (to.logSumExp)
    fillBuffer(b, to.logSumExp, [&] { return merger.computeLogSumExp(); });
  if (to.shift) {
    fillBuffer(b, to.shift, [&] { return merger.findHighest(); });
    fillBuffer(b, to.sum,
               [&] { return merger.sumWeights(merger.findHighest()); });
  }
  if (rowMax)
    fillBuffer(b, rowMax, [&] {
      return byRows ? merger.addIntoFirst() : merger.findHighest();
    });
  storeRows(b, to.output, epilogue, [&] {
    return byRows ? merger.loadPart(indexConstant(b, 0))
                  : merger.computeOutput();
  });
}

void addSplits(const Destination &from, const Buffers &to,
               std::optional<RowReduction> reduction,
               const RowEpilogue &epilogue) {
  Builder &b = from.splits->builder();
  Merger merger(from);
  if (reduction)
    fillBuffer(b, to.reduction, [&] {
      return merger.reduce({*reduction}, [&](Expr split) {
        return load(from.statistics.front(), merger.rowIn(split));
      });
    });
  storeRows(b, to.output, epilogue, [&] {
    return merger.reduce({RowReduction::Sum},
                         [&](Expr split) { return merger.loadPart(split); });
  });
}

} // namespace attn
