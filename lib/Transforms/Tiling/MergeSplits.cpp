#include "lib/Transforms/Tiling/MergeSplits.h"

#include "lib/Transforms/MapTensors.h"

using namespace mlir;

namespace attn {
namespace {

/// Loops over the splits, within the body of a map over rows or elements.
class Merger {
public:
  Merger(Expr splits, const SplitResults &from)
      : b(splits.builder()), splits(splits), from(from),
        rowRank(loopsOf(from.rowMax).size() - 1) {}

  Expr findHighest();
  Expr computeLogSumExp();
  Expr computeOutput();

private:
  /// The indices of the current row in a split.
  Exprs rowIn(Expr split);
  Expr weigh(Expr split, Expr highest);

  Builder &b;
  Expr splits;
  SplitResults from;
  size_t rowRank;
};

} // namespace

Exprs Merger::rowIn(Expr split) {
  Exprs indices = {split};
  for (size_t loop = 0; loop < rowRank; ++loop)
    indices.push_back(loopIndex(b, loop));
  return indices;
}

Expr Merger::findHighest() {
  // A finite start keeps a row with no visible key from giving NaN.
  Expr highest = f32Constant(b, std::numeric_limits<float>::lowest());
  forLoop(b, 0, splits, 1, highest, [&](Expr split) {
    highest = max(highest, load(from.rowMax, rowIn(split)));
  });
  return highest;
}

Expr Merger::weigh(Expr split, Expr highest) {
  Exprs row = rowIn(split);
  Expr factor = exp(load(from.rowMax, row) - highest);
  return factor * load(from.rowSum, row);
}

Expr Merger::computeLogSumExp() {
  Expr highest = findHighest(), sum = f32Constant(b, 0);
  forLoop(b, 0, splits, 1, sum,
          [&](Expr split) { sum = sum + weigh(split, highest); });
  return highest + log(sum);
}

Expr Merger::computeOutput() {
  Expr highest = findHighest(), sum = f32Constant(b, 0), output = sum;
  forLoop(b, 0, splits, 1, {sum, output}, [&](Expr split) {
    Expr weight = weigh(split, highest);
    Exprs element = rowIn(split);
    element.push_back(loopIndex(b, rowRank));
    output = output + weight * load(from.output, element);
    sum = sum + weight;
  });
  Expr average = output / sum;
  return select(equal(sum, 0), 0, average);
}

void mergeSplits(Expr splits, const SplitResults &from,
                 const MergedResults &to) {
  Merger merger(splits, from);
  for (auto [buffer, compute] : {std::pair(to.output, &Merger::computeOutput),
                                 {to.rowMax, &Merger::findHighest},
                                 {to.logSumExp, &Merger::computeLogSumExp}})
    if (buffer)
      mapTensors(splits.builder(), {}, whole(buffer), [&](ArrayRef<Expr> x) {
        return (merger.*compute)().to(x[0].type());
      });
}

} // namespace attn
