#include "lib/Backend/CPU/Product/LoadedWeights.h"

#include "lib/Backend/CPU/Product/Factors.h"
#include "lib/Emit/LoadCode.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// One row of an output's weights, as the op has them: a column of the product
/// if they are `[n, k]`.
class Line {
public:
  Line(ProductOp op, unsigned output, const Simd &simd, const RunOfColumns &run,
       Expr row);

  /// `first` is a multiple of `count`. Past the end there are zeros.
  Expr load(Expr first, int64_t count) const;

private:
  Strided memory;
  std::optional<LoadLine> computed;
  std::optional<Matrix> stored;
  Expr start;
};

Line::Line(ProductOp op, unsigned output, const Simd &simd,
           const RunOfColumns &run, Expr row)
    : memory(row.builder(), op.getWeights()[output]) {
  Exprs point =
      findMatrix(memory, run.plan.sizes, run.input.coordinatesOf(row.like(0)));
  point.append({row, row.like(0)});
  if (op.getLoad(1 + output)) {
    computed.emplace(op, 1 + output, point, point.size() - 1);
  } else {
    stored.emplace(memory, simd);
    start = memory.offsetOf(point);
  }
}

Expr Line::load(Expr first, int64_t count) const {
  Builder &b = first.builder();
  if (stored)
    return bitcast(stored->loadBits(start, first, count), memory.elementType)
        .toF32();
  Expr values = floatVector(b, count, 0), width = memory.sizes.back();
  auto emit = [&](bool isContiguous) {
    values = computed->emit({first, count, count, isContiguous});
  };
  ifThen(
      computed->isContiguous(), values, [&] { emit(true); },
      [&] { emit(false); });
  if ((width % count).asConstant() == 0)
    return values;
  return select(laneNumbers(b, count) < (width - first).toI32(), values, 0);
}

class LoadedWeights : public Decoder {
public:
  LoadedWeights(ProductOp op, const Simd &simd, const RunOfColumns &run)
      : op(op), b(run.output.builder()), simd(simd), run(run),
        isTransposed(op.getTransposeWeights()), lanes(simd.lanes),
        step(isTransposed
                 ? run.panel.decodedStep
                 : std::min(run.panel.decodedStep, run.panel.columns())) {}

  void multiply(Expr rows, Expr columns, const Buffer &sums) const override {
    forLoop(b, 0, rows, 1, {}, [&](Expr row) {
      forOwnOutput([&](unsigned output) {
        isTransposed ? multiplyAlong(output, row, columns, sums)
                     : multiplyAcross(output, row, columns, sums);
      });
    });
  }

  void decode(Expr columns, Expr begin, Expr end, Store store) const override {
    if (isTransposed)
      return decodeAlong(columns, begin, end, store);
    forOwnOutput([&](unsigned output) {
      decodeAcross(output, columns, begin, end, store);
    });
  }

private:
  void forOwnOutput(function_ref<void(unsigned)> body) const {
    for (unsigned i : llvm::seq(run.plan.widths.size()))
      ifThen(equal(run.output, i), {}, [&] { body(i); });
  }
  void multiplyAlong(unsigned output, Expr row, Expr columns,
                     const Buffer &sums) const;
  void multiplyAcross(unsigned output, Expr row, Expr columns,
                      const Buffer &sums) const;
  void decodeAlong(Expr columns, Expr begin, Expr end, Store store) const;
  void decodeAcross(unsigned output, Expr columns, Expr begin, Expr end,
                    Store store) const;

  ProductOp op;
  Builder &b;
  const Simd &simd;
  RunOfColumns run;
  bool isTransposed;
  /// A line is loaded `step` elements at a time, which is whole registers.
  int64_t lanes, step;
};

void LoadedWeights::multiplyAlong(unsigned output, Expr row, Expr columns,
                                  const Buffer &sums) const {
  Expr start = run.input.startOf(row);
  forLoop(b, 0, columns, 1, {}, [&](Expr offset) {
    Line line(op, output, simd, run, run.firstColumn + offset);
    Expr dot = floatVector(b, step, 0);
    forLoop(b, 0, run.plan.words, step, dot, [&](Expr word) {
      Expr weights = line.load(word, step);
      dot = fma(run.input.words.load({start + word}, step), weights, dot);
    });
    sums.store(laneOf(sumEach(dot), 0), {row, offset});
  });
}

void LoadedWeights::multiplyAcross(unsigned output, Expr row, Expr columns,
                                   const Buffer &sums) const {
  forLoop(b, 0, columns, step, {}, [&](Expr offset) {
    sums.store(floatVector(b, step, 0), {row, offset});
  });
  Expr start = run.input.startOf(row);
  forLoop(b, 0, run.plan.words, 1, {}, [&](Expr word) {
    Line line(op, output, simd, run, word);
    Expr factor = run.input.words.load({start + word});
    forLoop(b, 0, columns, step, {}, [&](Expr offset) {
      Expr weights = line.load(run.firstColumn + offset, step);
      sums.store(fma(factor, weights, sums.load({row, offset}, step)),
                 {row, offset});
    });
  });
}

void LoadedWeights::decodeAlong(Expr columns, Expr begin, Expr end,
                                Store store) const {
  Buffer lines = Buffer::scratch(b, b.getF32Type(),
                                 {lanes, pitchFor(run.plan.blockWords)});
  forLoop(b, 0, columns, lanes, {}, [&](Expr offset) {
    forOwnOutput([&](unsigned output) {
      forLoop(b, 0, lanes, 1, {}, [&](Expr i) {
        // Copies of the last column fill the last panel.
        Expr last = run.plan.widths[output] - 1;
        Line line(op, output, simd, run,
                  min(run.firstColumn + offset + i, last));
        forLoop(b, begin, end, step, {}, [&](Expr word) {
          lines.store(line.load(word, step), {i, word - begin});
        });
      });
    });
    forLoop(b, begin, end, lanes, {}, [&](Expr word) {
      transposeSquare(
          lanes,
          [&](int64_t i) { return lines.load({i, word - begin}, lanes); },
          [&](int64_t i, Expr weights) { store(weights, offset, word + i); });
    });
  });
}

void LoadedWeights::decodeAcross(unsigned output, Expr columns, Expr begin,
                                 Expr end, Store store) const {
  Expr last = (run.plan.widths[output] - 1) / step * step;
  forLoop(b, begin, end, 1, {}, [&](Expr word) {
    Line line(op, output, simd, run, word);
    forLoop(b, 0, columns, step, {}, [&](Expr offset) {
      Expr weights = line.load(min(run.firstColumn + offset, last), step);
      for (int64_t i = 0; i < step; i += lanes)
        store(slice(weights, i, lanes), offset + i, word);
    });
  });
}

} // namespace

std::unique_ptr<Decoder> decodeLoads(ProductOp op, const Simd &simd,
                                     const RunOfColumns &run) {
  return std::make_unique<LoadedWeights>(op, simd, run);
}

} // namespace attn::cpu
