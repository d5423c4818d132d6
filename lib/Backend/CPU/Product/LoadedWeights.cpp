#include "lib/Backend/CPU/Product/LoadedWeights.h"

#include "dialect/Shapes.h"
#include "lib/Analysis/RegionValues.h"
#include "lib/Backend/CPU/LookUp.h"
#include "lib/Backend/CPU/Product/Factors.h"
#include "lib/Emit/LoadCode.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// Lines are prefetched this many ahead.
constexpr int64_t linesAhead = 4;

/// The batch coordinates of the matrix that `Strided::matrixOffset` finds.
Exprs findMatrix(const Strided &matrices, ArrayRef<Expr> rowCounts,
                 ArrayRef<Expr> row) {
  size_t rank = matrices.sizes.size() - 2;
  Exprs batch;
  for (auto [size, whole, coordinate] :
       llvm::zip(matrices.sizes, rowCounts.drop_back().take_back(rank),
                 row.drop_back().take_back(rank)))
    batch.push_back(coordinate / (whole / size));
  return batch;
}

/// How a line is cut into loads.
struct Steps {
  /// The element of a step that a lane of its registers holds.
  int64_t placeOf(int64_t lane) const {
    int64_t own = lane % (2 * lanes);
    return takesPairs ? lane - own + own % lanes * 2 + own / lanes : lane;
  }
  /// The registers of a step whose elements are in order.
  Exprs split(Expr elements) const {
    elements = permute(elements, [&](int64_t i) { return placeOf(i); });
    Exprs registers;
    for (int64_t i = 0; i < size; i += lanes)
      registers.push_back(slice(elements, i, lanes));
    return registers;
  }

  int64_t size, lanes;
  /// Registers take the even and the odd elements in turn.
  bool takesPairs;
};

/// One row of an output's weights, as the op has them: a column of the product
/// if they are `[n, k]`.
class Line {
public:
  Line(ProductOp op, unsigned output, const Simd &simd, const RunOfColumns &run,
       Expr row, Steps steps);

  /// What `load` then leaves out: 1, unless the whole line shares a factor.
  Expr takeFactor();
  /// Registers, in the order of `placeOf`. `first` is a multiple of the step.
  /// Past the end there are zeros.
  Exprs load(Expr first) const;

private:
  /// Where a later line begins in a table, and how far a step takes it.
  struct Stream {
    Buffer table;
    Expr start, stride;
  };

  void findStreams(ProductOp op, Region &region, Exprs point);

  Strided memory;
  Steps steps;
  LookUp lookUp;
  std::optional<LoadLine> computed;
  std::optional<Matrix> stored;
  Expr start;
  SmallVector<Stream> streams;
};

Line::Line(ProductOp op, unsigned output, const Simd &simd,
           const RunOfColumns &run, Expr row, Steps steps)
    : memory(row.builder(), op.getWeights()[output]), steps(steps),
      lookUp(chooseLookUp(op, simd)) {
  Exprs point =
      findMatrix(memory, run.plan.sizes, run.input.coordinatesOf(row.like(0)));
  point.append({row, row.like(0)});
  if (Region *region = op.getLoad(1 + output)) {
    computed.emplace(op, 1 + output, point, point.size() - 1);
    findStreams(op, *region, point);
  } else {
    stored.emplace(memory, simd);
    start = memory.offsetOf(point);
  }
}

void Line::findStreams(ProductOp op, Region &region, Exprs point) {
  Builder &b = point.back().builder();
  atRows(point) = min(atRows(point) + linesAhead, memory.rows() - 1);
  Exprs last = point;
  Expr width = memory.sizes.back();
  last.back() = width - 1;
  RegionValues values(region, 0, point.size(), op.getCaptures());
  DenseSet<Value> tables;
  for (ReadOp read : region.getOps<ReadOp>()) {
    if (!values.usesKey(read) || !tables.insert(read.getTable()).second)
      continue;
    auto [table, first] = locateRead(op, read, point);
    Expr span = locateRead(op, read, last).second - first + 1;
    streams.push_back({Buffer({b, table.flat()}), first,
                       ceilDiv(max(span, 0) * steps.size, max(width, 1))});
  }
}

Expr Line::takeFactor() {
  std::optional<Expr> factor = computed ? computed->takeFactor() : std::nullopt;
  return factor ? *factor : f32Constant(memory.offset.builder(), 1);
}

Exprs Line::load(Expr first) const {
  Builder &b = first.builder();
  auto [size, lanes, takesPairs] = steps;
  if (stored)
    return steps.split(
        bitcast(stored->loadBits(start, first, size), memory.elementType)
            .toF32());
  for (const Stream &stream : streams)
    stream.table.prefetch({stream.start + first / size * stream.stride});

  int64_t stride = takesPairs ? 2 : 1;
  Exprs registers(size / lanes, floatVector(b, lanes, 0));
  auto loadSpans = [&] {
    for (auto [i, values] : llvm::enumerate(registers))
      values = computed->emit(
          {first, lanes, size, true, steps.placeOf(i * lanes), stride, lookUp});
  };
  ifThen(computed->isContiguous(), registers, loadSpans, [&] {
    llvm::copy(steps.split(computed->emit({first, size, size, false})),
               registers.begin());
  });
  Expr width = memory.sizes.back();
  if ((width % size).asConstant() != 0)
    for (auto [i, values] : llvm::enumerate(registers))
      values = select(laneNumbers(b, lanes) * stride <
                          (width - first - steps.placeOf(i * lanes)).toI32(),
                      values, 0);
  return registers;
}

Steps chooseSteps(ProductOp op, const PanelShape &panel, Builder &b) {
  if (!op.getTransposeWeights())
    return {std::min(panel.decodedStep, panel.columns()), panel.lanes, false};
  Block unused;
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToEnd(&unused);
  auto sharesWords = [&](unsigned operand) {
    Exprs point(rankOf(op->getOperand(operand)), indexConstant(b, 0));
    return op.getLoad(operand) &&
           LoadLine(op, operand, point, point.size() - 1).sharesWordsInPairs();
  };
  return {panel.decodedStep, panel.lanes,
          llvm::any_of(llvm::seq(1U, op.countMatrices()), sharesWords)};
}

class LoadedWeights : public Decoder {
public:
  LoadedWeights(ProductOp op, const Simd &simd, const RunOfColumns &run)
      : op(op), b(run.output.builder()), simd(simd), run(run),
        isTransposed(op.getTransposeWeights()), lanes(simd.lanes),
        steps(chooseSteps(op, run.panel, b)) {}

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
  int64_t lanes;
  Steps steps;
};

void LoadedWeights::multiplyAlong(unsigned output, Expr row, Expr columns,
                                  const Buffer &sums) const {
  Buffer input = Buffer::scratch(b, b.getF32Type(), {run.input.paddedWords});
  Expr start = run.input.startOf(row);
  forLoop(b, 0, run.plan.words, steps.size, {}, [&](Expr word) {
    Expr elements = run.input.words.load({start + word}, steps.size);
    for (auto [i, x] : llvm::enumerate(steps.split(elements)))
      input.store(x, {word + i * lanes});
  });
  auto multiply = [&](Expr offset) {
    Line line(op, output, simd, run, run.firstColumn + offset, steps);
    Expr factor = line.takeFactor();
    Exprs dots(steps.size / lanes, floatVector(b, lanes, 0));
    forLoop(b, 0, run.plan.words, steps.size, dots, [&](Expr word) {
      for (auto [i, weights] : llvm::enumerate(line.load(word)))
        dots[i] = fma(input.load({word + i * lanes}, lanes), weights, dots[i]);
    });
    for (Expr dot : llvm::drop_begin(dots))
      dots.front() = dots.front() + dot;
    return laneOf(sumEach(dots.front()), 0) * factor;
  };
  forLoop(b, 0, columns, 1, {}, [&](Expr offset) {
    // The tables of an empty line may have nothing to read.
    Expr sum = f32Constant(b, 0);
    ifThen(run.plan.words > 0, sum, [&] { sum = multiply(offset); });
    sums.store(sum, {row, offset});
  });
}

void LoadedWeights::multiplyAcross(unsigned output, Expr row, Expr columns,
                                   const Buffer &sums) const {
  forLoop(b, 0, columns, steps.size, {}, [&](Expr offset) {
    sums.store(floatVector(b, steps.size, 0), {row, offset});
  });
  Expr start = run.input.startOf(row);
  forLoop(b, 0, run.plan.words, 1, {}, [&](Expr word) {
    Line line(op, output, simd, run, word, steps);
    Expr x = run.input.words.load({start + word});
    forLoop(b, 0, columns, steps.size, {}, [&](Expr offset) {
      for (auto [i, weights] :
           llvm::enumerate(line.load(run.firstColumn + offset))) {
        Expr own = offset + i * lanes;
        sums.store(fma(x, weights, sums.load({row, own}, lanes)), {row, own});
      }
    });
  });
}

void LoadedWeights::decodeAlong(Expr columns, Expr begin, Expr end,
                                Store store) const {
  Buffer lines = Buffer::scratch(b, b.getF32Type(),
                                 {lanes, pitchFor(run.plan.blockWords)});
  forLoop(b, 0, columns, lanes, {}, [&](Expr offset) {
    forOwnOutput([&](unsigned output) {
      forLoop(b, 0, select(begin < end, end.like(double(lanes)), 0), 1, {},
              [&](Expr i) {
                // Copies of the last column fill the last panel.
                Expr last = run.plan.widths[output] - 1;
                Line line(op, output, simd, run,
                          min(run.firstColumn + offset + i, last), steps);
                forLoop(b, begin, end, steps.size, {}, [&](Expr word) {
                  for (auto [j, weights] : llvm::enumerate(line.load(word)))
                    lines.store(weights, {i, word - begin + j * lanes});
                });
              });
    });
    int64_t stride = steps.takesPairs ? 2 : 1;
    forLoop(b, 0, roundUp(end - begin, steps.size), lanes, {}, [&](Expr at) {
      // The second register of a pair begins one word after the first.
      Expr first = begin + at - at / lanes % stride * (lanes - 1);
      transposeSquare(
          lanes, [&](int64_t i) { return lines.load({i, at}, lanes); },
          [&](int64_t i, Expr weights) {
            store(weights, offset, first + i * stride);
          });
    });
  });
}

void LoadedWeights::decodeAcross(unsigned output, Expr columns, Expr begin,
                                 Expr end, Store store) const {
  Expr last = (run.plan.widths[output] - 1) / steps.size * steps.size;
  forLoop(b, begin, end, 1, {}, [&](Expr word) {
    Line line(op, output, simd, run, word, steps);
    forLoop(b, 0, columns, steps.size, {}, [&](Expr offset) {
      for (auto [i, weights] :
           llvm::enumerate(line.load(min(run.firstColumn + offset, last))))
        store(weights, offset + i * lanes, word);
    });
  });
}

} // namespace

std::unique_ptr<Decoder> decodeLoads(ProductOp op, const Simd &simd,
                                     const RunOfColumns &run) {
  return std::make_unique<LoadedWeights>(op, simd, run);
}

} // namespace attn::cpu
