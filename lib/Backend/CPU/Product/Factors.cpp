#include "lib/Backend/CPU/Product/Factors.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// One register of words from a row.
Expr loadWords(const Matrix &matrix, const PanelShape &panel, Expr row,
               Expr word) {
  if (panel.format.elements() == 1)
    return matrix.load(row, word);
  return bitcast(matrix.loadBits(row, word * 2, panel.lanes * 2),
                 row.builder().getF32Type());
}

} // namespace

InputBlock::InputBlock(Builder &b, ProductOp op, const Simd &simd,
                       const PanelShape &panel, const ProductPlan &plan)
    : b(b), panel(panel), plan(plan), memory(b, op.getInput()),
      matrix(memory, simd) {
  // An odd number of cache lines, so that the rows of a tile use different
  // sets.
  constexpr int64_t line = cacheLineBits / 32;
  pitch = (ceilDiv(plan.words, line) | 1) * line;
  words = Buffer::scratch(b, b.getF32Type(), {plan.blockRows, pitch});
  coordinates = Buffer::scratch(b, b.getIndexType(),
                                {plan.blockRows, std::ssize(plan.sizes)});
}

Exprs InputBlock::coordinatesOf(Expr row) const {
  Exprs result;
  for (size_t i = 0; i < plan.sizes.size(); ++i)
    result.push_back(coordinates.load({row, i}));
  return result;
}

void InputBlock::pack(Expr first, Expr count) const {
  // Copies of the last row fill the last tile.
  forLoop(b, 0, roundUp(count, panel.rows), 1, {}, [&](Expr row) {
    Expr position = first + min(row, count - 1);
    Exprs at(plan.sizes.size());
    for (size_t i = at.size(); i-- > 0;) {
      at[i] = i == 0 ? position : position % plan.sizes[i];
      coordinates.store(at[i], {row, i});
      position = position / plan.sizes[i];
    }
    Expr source = memory.matrixOffset(plan.sizes, at);
    source = source + at.back() * memory.rowStride();
    matrix.branchOnStride({}, [&](const Matrix &rows) {
      forLoop(b, 0, plan.words, panel.lanes, {}, [&](Expr word) {
        words.store(loadWords(rows, panel, source, word), {row, word});
      });
    });
  });
}

Weights::Weights(ProductOp op, const Simd &simd, const PanelShape &panel,
                 const ProductPlan &plan, Expr which, ArrayRef<Expr> row)
    : b(which.builder()), isPacked(op.getPacked()),
      isTransposed(op.getTransposeWeights()), panel(panel), plan(plan),
      memory(Strided::choose(op.getWeights(), which)),
      origin(memory.matrixOffset(plan.sizes, row)), matrix(memory, simd) {
  if (!op.getPacked())
    copy =
        Buffer::scratch(b, b.getF32Type(), {plan.blockWords, panel.columns()});
}

Expr Weights::rowAt(Expr row) const {
  return origin + row * memory.rowStride();
}

Expr Weights::loadAlong(Expr column, Expr word) const {
  // Copies of the last column fill the last panel.
  Expr last = memory.rows() - 1;
  return loadWords(matrix, panel, rowAt(min(column, last)), word);
}

Expr Weights::loadWhole(Expr column, Expr word) const {
  Expr row = rowAt(min(column, memory.rows() - 1));
  return panel.format.load(matrix.flat, {row + word * panel.format.elements()},
                           panel.lanes);
}

void Weights::prefetchAlong(Expr column, Expr word) const {
  matrix.flat.prefetch({rowAt(column) + word * panel.format.elements()});
}

Expr Weights::countWholeWords() const {
  Expr vectors = matrix.width / (panel.lanes * panel.format.elements());
  return select(equal(memory.strides.back(), 1), vectors * panel.lanes, 0);
}

Expr Weights::loadAcross(const Matrix &rows, Expr word, Expr column) const {
  if (panel.format.elements() == 1)
    return rows.load(rowAt(word), column);
  auto loadHalves = [&](Expr row) {
    return zeroExtend(rows.loadBits(rowAt(row), column, panel.lanes),
                      b.getI32Type());
  };
  Expr depth = memory.rows(), second = word * 2 + 1;
  Expr low = loadHalves(word * 2);
  Expr high = loadHalves(min(second, depth - 1)) << 16;
  Expr kept = select(second < depth, i32Constant(b, -1), 0);
  return bitcast(low | (high & kept), b.getF32Type());
}

void Weights::copyPanel() const {
  Expr last = (matrix.width - 1) / panel.lanes * panel.lanes;
  matrix.branchOnStride({}, [&](const Matrix &rows) {
    forLoop(b, begin, end, 1, {}, [&](Expr word) {
      forLoop(b, 0, panel.columns(), panel.lanes, {}, [&](Expr offset) {
        copy.store(loadAcross(rows, word, min(column + offset, last)),
                   {word - begin, offset});
      });
    });
  });
  if (!panel.kernel.isMatrixUnit())
    return;
  Expr filled = end - begin;
  forLoop(b, filled, roundUp(filled, panel.kernel.stepWords()), 1, {},
          [&](Expr word) {
            for (int64_t offset = 0; offset < panel.columns();
                 offset += panel.lanes)
              copy.store(floatVector(b, panel.lanes, 0), {word, offset});
          });
}

void Weights::transposePanel() const {
  int64_t lanes = panel.lanes, elements = panel.format.elements();
  Buffer staging = Buffer::scratch(b, b.getF32Type(), {lanes, lanes});
  Expr stride = memory.rowStride();
  forLoop(b, 0, panel.columns(), lanes, {}, [&](Expr offset) {
    Expr first = column + offset;
    Expr isRegular = equal(memory.strides.back(), 1);
    isRegular = isRegular & (first + lanes <= memory.rows());
    forLoop(b, begin, end, lanes, {}, [&](Expr word) {
      Exprs square(lanes, floatVector(b, lanes, 0));
      auto loadWhole = [&] {
        Expr corner = rowAt(first) + word * elements;
        for (auto [i, row] : llvm::enumerate(square))
          row = panel.format.load(matrix.flat, {corner + stride * i}, lanes);
      };
      auto loadRagged = [&] {
        forLoop(b, 0, lanes, 1, {}, [&](Expr i) {
          staging.store(loadAlong(first + i, word), {i, 0});
        });
        for (auto [i, row] : llvm::enumerate(square))
          row = staging.load({i, 0}, lanes);
      };
      ifThen(isRegular & ((word + lanes) * elements <= matrix.width), {square},
             loadWhole, loadRagged);
      transposeSquare(
          lanes, [&](int64_t i) { return square[i]; },
          [&](int64_t i, Expr x) {
            copy.store(x, {word - begin + i, offset});
          });
    });
  });
}

void Weights::selectPanel(Expr firstColumn, Expr firstWord, Expr endWord) {
  column = firstColumn;
  begin = firstWord;
  end = endWord;
}

void Weights::copyPanelUnlessPacked() const {
  if (isPacked)
    return;
  if (isTransposed)
    transposePanel();
  else
    copyPanel();
}

Place Weights::locate(Expr word, int64_t vector) const {
  if (!isPacked)
    return {copy, {word, vector * panel.lanes}, panel.columns()};
  int64_t elements = panel.format.elements();
  Expr offset = (begin + word) * panel.columns() + vector * panel.lanes;
  return {matrix.flat,
          {rowAt(column / panel.columns()) + offset * elements},
          panel.columns() * elements};
}

PrefetchCursor Weights::lookAhead(Expr tile, Expr tiles) const {
  int64_t elements = panel.format.elements();
  int64_t line = cacheLineBits / memory.elementType.getIntOrFloatBitWidth();
  if (isPacked) {
    int64_t wordStep = panel.columns() * elements;
    Expr step = min(ceilDiv(wordStep, tiles), line);
    Expr next = rowAt(column / panel.columns()) + end * wordStep;
    return {next + min(tile * step, wordStep - step) * (end - begin), step};
  }

  Expr isLastBlock = end >= plan.words;
  Expr word = select(isLastBlock, 0, end);
  Expr next = select(isLastBlock, column + panel.columns(), column);
  if (!isTransposed) {
    // Each of the first tiles fetches one line of every row.
    Expr share = min(tile * line, panel.columns() - 1);
    return {rowAt(word * elements) + next + share,
            memory.rowStride() * elements};
  }
  // Each tile fetches some columns, which adjoin unless the sum has blocks.
  Expr share = min(ceilDiv(panel.columns(), tiles), line / elements);
  share = select(plan.depthBlocks > 1, 1, share);
  Expr own = min(tile * share, panel.columns() - share);
  return {rowAt(next + own) + word * elements, share * elements};
}

} // namespace attn::cpu
