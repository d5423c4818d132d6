#include "lib/Backend/CPU/Attention/WeightedValues.h"

#include "lib/Backend/CPU/MicroKernel/Parts.h"

using namespace mlir;

namespace attn::cpu {
namespace {

class ValueProduct : PanelWeights {
public:
  explicit ValueProduct(const PanelWeights &weights)
      : PanelWeights(weights), b(task.b), kernel(task.kernel),
        format(kernel.format), lanes(task.simd.lanes) {}

  void addWithVectors(const Rows &rescale, Expr isFinite) const {
    auto dropUnweighted = [&](Expr value, Expr weight, Expr sum) {
      return kernel.multiplyAdd(format.dropUnweighted(value, weight), weight,
                                sum);
    };
    ifThen(
        !isFinite & hidesKeys, {},
        [&] { addEachColumn(rescale, dropUnweighted); },
        [&] { addBlocks(rescale); });
  }

  /// A matrix unit cannot leave out a product. So it gets the finite values,
  /// and the others follow, which adds exactly 0 to rows that do not see them.
  void addWithMatrixUnit(const Rows &rescale, Expr isFinite) const {
    Expr filled = endWord();
    forLoop(b, filled, roundUp(filled, kernel.stepWords()), 1, {},
            [&](Expr word) {
              for (int64_t group = 0; group < blocking.groups; ++group)
                words.store(floatVector(b, lanes, 0), {word, group, 0});
            });
    if (split)
      addParts(rescale);
    else if (kernel.usesTiles())
      addTiles(rescale);
    else
      addBlocks(rescale);

    auto addNonFinite = [&](Expr value, Expr weight, Expr sum) {
      value =
          format.drop(value, split ? isSplittable(value)
                                   : format.isFinite(format.magnitudes(value)));
      value = select(hidesKeys, format.dropUnweighted(value, weight), value);
      return kernel.multiplyAdd(value, format.dropUnweighted(weight, value),
                                sum);
    };
    ifThen(!isFinite, {}, [&] {
      addEachColumn(Rows(blocking.groups, floatVector(b, lanes, 1)),
                    addNonFinite);
    });
  }

private:
  Expr firstWord() const { return begin / format.elements(); }
  Expr endWord() const { return ceilDiv(end, format.elements()); }

  Place outputAt(Expr column, int64_t group) const {
    return {packed.outputs, {firstGroup + group, column, 0}, lanes};
  }

  void forEachBlock(
      function_ref<void(const BlockProduct &, Expr column)> body) const {
    SmallVector<ColumnRun, 2> runs = blocking.cover(task.value.width);
    Expr first = firstWord(), last = endWord();
    Lookahead::Pace pace = lookahead.paceValues(runs.back().end);
    for (const ColumnRun &run : runs) {
      forLoop(b, run.begin, run.end, run.columns, {}, [&](Expr column) {
        pace.prefetch(column, run.columns);
        auto value = [&](int64_t i, Expr word) -> Place {
          if (split)
            return split->valueAt(column + i, word);
          if (!kernel.isMatrixUnit())
            return {values, {word, column + i}};
          return {packed.transposedValues,
                  {column + i, word},
                  packed.transposedPitch};
        };
        auto weights = [&](int64_t group, Expr word) {
          return split ? split->weightsAt(group, word)
                       : Place{words, {word, group, 0}, pitch};
        };
        body({run.columns, blocking.groups, first, last, value, weights},
             column);
      });
    }
  }

  void addToOutput(Expr sum, Expr column, int64_t group,
                   const Rows &rescale) const {
    Place at = outputAt(column, group);
    at.buffer.store(fma(at.buffer.load(at.indices, lanes), rescale[group], sum),
                    at.indices);
  }

  void addToOutputs(const RegisterTile &tile, Expr column,
                    const Rows &rescale) const {
    tile.forEach([&](int64_t i, int64_t group, Expr sum) {
      addToOutput(sum, column + i, group, rescale);
    });
  }

  void addBlocks(const Rows &rescale) const {
    forEachBlock([&](const BlockProduct &product, Expr column) {
      addToOutputs(kernel.multiply(product), column, rescale);
    });
  }

  void addTiles(const Rows &rescale) const {
    for (int64_t group = 0; group < blocking.groups; ++group) {
      Expr factors = rescale[group];
      Expr changed = select(allOf(equal(factors, 1)), 0, task.value.width);
      forLoop(b, 0, changed, 1, {}, [&](Expr column) {
        Place at = outputAt(column, group);
        at.buffer.store(at.buffer.load(at.indices, lanes) * factors,
                        at.indices);
      });
    }
    forEachBlock([&](const BlockProduct &product, Expr column) {
      kernel.multiplyInto(
          product,
          [&](int64_t i, int64_t group) { return outputAt(column + i, group); },
          /*adds=*/constant(b, b.getI1Type(), 1));
    });
  }

  void addParts(const Rows &rescale) const {
    split->splitWeights(words, begin, roundUp(end, kernel.stepWords()),
                        blocking.groups);
    forEachBlock([&](const BlockProduct &product, Expr column) {
      kernel.multiplyInto(
          product,
          [&](int64_t i, int64_t group) {
            return split->sumsAt(column + i, group);
          },
          /*adds=*/constant(b, b.getI1Type(), 0));
    });
    forLoop(b, 0, task.value.width, 1, {}, [&](Expr column) {
      for (int64_t group = 0; group < blocking.groups; ++group) {
        Place sum = split->sumsAt(column, group);
        addToOutput(sum.buffer.load(sum.indices, lanes), column, group,
                    rescale);
      }
    });
  }

  /// The slow way, for values that are not all finite.
  void addEachColumn(const Rows &rescale,
                     RegisterTile::MultiplyAdd multiplyAdd) const {
    Expr first = firstWord(), last = endWord();
    forLoop(b, 0, task.value.width, 1, {}, [&](Expr column) {
      RegisterTile tile(b, 1, blocking.groups, lanes);
      tile.accumulate(
          first, last, 1,
          [&](int64_t, Expr word) { return values.load({word, column}); },
          [&](int64_t group, Expr word) {
            return words.load({word, group, 0}, lanes);
          },
          multiplyAdd);
      addToOutputs(tile, column, rescale);
    });
  }

  Builder &b;
  const MicroKernel &kernel;
  const WordFormat &format;
  int64_t lanes;
};

} // namespace

void addWeightedValues(const PanelWeights &weights, const Rows &rescale,
                       Expr isFinite) {
  ValueProduct product(weights);
  if (weights.task.kernel.isMatrixUnit())
    product.addWithMatrixUnit(rescale, isFinite);
  else
    product.addWithVectors(rescale, isFinite);
}

} // namespace attn::cpu
