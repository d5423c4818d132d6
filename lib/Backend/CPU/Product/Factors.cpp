#include "lib/Backend/CPU/Product/Factors.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"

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

/// One word of each column of a `[k, n]` matrix, from `column` on. Its rows lie
/// `stride` apart from `origin` on.
Expr loadColumns(const Matrix &matrix, const PanelShape &panel, Expr origin,
                 Expr stride, Expr depth, Expr word, Expr column) {
  Builder &b = word.builder();
  if (panel.format.elements() == 1)
    return matrix.load(origin + word * stride, column);
  auto loadHalves = [&](Expr row) {
    return zeroExtend(
        matrix.loadBits(origin + row * stride, column, panel.lanes),
        b.getI32Type());
  };
  Expr second = word * 2 + 1;
  Expr low = loadHalves(word * 2);
  Expr high = loadHalves(min(second, depth - 1)) << 16;
  Expr kept = select(second < depth, i32Constant(b, -1), 0);
  return bitcast(low | (high & kept), b.getF32Type());
}

Strided transposed(Strided matrices) {
  std::swap(atRows(matrices.sizes), atColumns(matrices.sizes));
  std::swap(atRows(matrices.strides), atColumns(matrices.strides));
  return matrices;
}

} // namespace

InputBlock::InputBlock(Builder &b, ProductOp op, const Simd &simd,
                       const PanelShape &panel, const ProductPlan &plan)
    : b(b), simd(simd), panel(panel), plan(plan),
      isTransposed(op.getTransposeInput()),
      memory(isTransposed ? transposed({b, op.getInput()})
                          : Strided(b, op.getInput())),
      matrix(memory, simd), isInPlace(constant(b, b.getI1Type(), 0)) {
  // The rows of a tile must not all fall into one set of the first-level cache,
  // so those of a copy have an odd number of lines.
  constexpr int64_t wordsOfWay = 1024;
  paddedWords = roundUp(plan.words, std::max(panel.lanes, panel.decodedStep));
  if (panel.codes)
    paddedWords = max(paddedWords, panel.codes->codes.count);
  if (panel.multipliesBytes)
    bytes.emplace(*panel.codes, simd, plan.blockRows);
  pitch = pitchFor(paddedWords);
  if (memory.elementType.isF32() && !isTransposed) {
    isInPlace = equal(memory.strides.back(), 1);
    isInPlace = isInPlace & notEqual(memory.rowStride() & (wordsOfWay - 1), 0);
    isInPlace = isInPlace & (panel.codes ? equal(paddedWords, plan.words)
                                         : !plan.readsInPlace);
  }
  words = copy = Buffer::scratch(
      b, b.getF32Type(), {select(isInPlace, 0, plan.blockRows * pitch)});
  if (isInPlace.asConstant() != 0) {
    Expr own(b, b.createOrFold<memref::CastOp>(matrix.flat.memref.type(),
                                               copy.memref.value()));
    words = Buffer(select(isInPlace, matrix.flat.memref, own));
  }
  coordinates = Buffer::scratch(b, b.getIndexType(),
                                {plan.blockRows, std::ssize(plan.sizes)});
  starts = Buffer::scratch(b, b.getIndexType(), {plan.blockRows});
}

Exprs InputBlock::coordinatesOf(Expr row) const {
  Exprs result;
  for (size_t i = 0; i < plan.sizes.size(); ++i)
    result.push_back(coordinates.load({row, i}));
  return result;
}

Expr InputBlock::sourceOf(ArrayRef<Expr> row) const {
  Expr origin = memory.matrixOffset(plan.sizes, row);
  return origin + row.back() * memory.rowStride();
}

void InputBlock::copyRows(Expr begin, Expr end) const {
  forLoop(b, begin, end, 1, {}, [&](Expr row) {
    Expr source = sourceOf(coordinatesOf(row));
    matrix.branchOnStride({}, [&](const Matrix &rows) {
      forLoop(b, 0, plan.words, panel.lanes, {}, [&](Expr word) {
        copy.store(loadWords(rows, panel, source, word), {row * pitch + word});
      });
    });
  });
}

/// Takes a vector of rows at a time, where they are neighbours in memory.
void InputBlock::transposeRows(Expr count) const {
  int64_t lanes = panel.lanes;
  Matrix stored = Matrix(transposed(memory), simd).assumeRegular();
  forLoop(b, 0, count, lanes, {}, [&](Expr next) {
    // The last rows overlap those before.
    Expr row = max(min(next, count - lanes), 0), end = min(row + lanes, count);
    Exprs first = coordinatesOf(row);
    auto transposeSquares = [&] {
      Expr origin = memory.matrixOffset(plan.sizes, first);
      forLoop(b, 0, plan.words, lanes, {}, [&](Expr word) {
        auto load = [&](int64_t i) {
          Expr x = loadColumns(stored, panel, origin, memory.strides.back(),
                               matrix.width, min(word + i, plan.words - 1),
                               first.back());
          return select(word + i < plan.words, x, 0);
        };
        transposeSquare(lanes, load, [&](int64_t i, Expr x) {
          copy.store(x, {(row + i) * pitch + word});
        });
      });
    };
    Expr adjoin = equal(memory.rowStride(), 1);
    adjoin = adjoin & equal(end - row, lanes);
    adjoin = adjoin & (first.back() + lanes <= memory.rows());
    ifThen(adjoin, {}, transposeSquares, [&] { copyRows(row, end); });
  });
}

void InputBlock::selectRows(Expr first, Expr count) const {
  // The last row also fills the last tile.
  Expr filled = roundUp(count, panel.rows);
  forLoop(b, 0, filled, 1, {}, [&](Expr row) {
    Expr position = first + min(row, count - 1);
    Exprs at(plan.sizes.size());
    for (size_t i = at.size(); i-- > 0;) {
      at[i] = i == 0 ? position : position % plan.sizes[i];
      coordinates.store(at[i], {row, i});
      position = position / plan.sizes[i];
    }
    Expr source = sourceOf(at);
    starts.store(select(isInPlace, source, min(row, count - 1) * pitch), {row});
  });
  ifThen(!isInPlace, {}, [&] {
    isTransposed ? transposeRows(count) : copyRows(count.like(0), count);
    // AMX finds all the rows of a tile from the first.
    if (panel.kernel.usesTiles())
      copyRows(count, filled);
    if (!panel.decodedStep)
      return;
    forLoop(b, 0, count, 1, {}, [&](Expr row) {
      forLoop(b, roundUp(plan.words, panel.lanes), paddedWords, panel.lanes, {},
              [&](Expr word) {
                copy.store(floatVector(b, panel.lanes, 0),
                           {row * pitch + word});
              });
    });
  });
  if (bytes)
    forLoop(b, 0, count, 1, {},
            [&](Expr row) { bytes->setRow(row, words, startOf(row)); });
}

Weights::Weights(ProductOp op, const Simd &simd, const PanelShape &panel,
                 const ProductPlan &plan, Expr which, ArrayRef<Expr> row)
    : b(which.builder()), isPacked(panel.hasPanels),
      isTransposed(op.getTransposeWeights()), panel(panel), plan(plan),
      memory(Strided::choose(op.getWeights(), which)),
      origin(memory.matrixOffset(plan.sizes, row)), matrix(memory, simd) {
  if (plan.copiesPanels.asConstant() == 0 && isPacked)
    return;
  Expr panels = plan.runStrips * (plan.stripColumns / panel.columns());
  copy =
      Buffer::scratch(b, b.getF32Type(),
                      {select(plan.copiesPanels, panels * plan.blockWords, 0),
                       panel.columns()});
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

Expr Weights::countWholeWords() const {
  Expr vectors = matrix.width / (panel.lanes * panel.format.elements());
  return select(equal(memory.strides.back(), 1), vectors * panel.lanes, 0);
}

Expr Weights::loadAcross(const Matrix &rows, Expr word, Expr column) const {
  return loadColumns(rows, panel, origin, memory.rowStride(), memory.rows(),
                     word, column);
}

Place Weights::locateCopy(Expr offset, Expr word, int64_t vector) const {
  return {
      copy,
      {offset / panel.columns() * plan.blockWords + word, vector * panel.lanes},
      panel.columns()};
}

void Weights::storeCopy(Expr words, Expr offset, Expr word, Term column) const {
  copy.store(words, {locateCopy(offset, word, 0).indices.front(), column});
}

Place Weights::locatePacked(Expr offset, Expr word, int64_t vector) const {
  int64_t elements = panel.format.elements(), width = panel.slabColumns;
  int64_t inPanel = vector * panel.lanes;
  Expr slab = (column + offset) / width + inPanel / width;
  Expr inSlab = (begin + word) * width + inPanel % width;
  if (panel.columns() < width)
    inSlab = inSlab + (column + offset) % width;
  return {matrix.flat, {rowAt(slab) + inSlab * elements}, width * elements};
}

Expr Weights::loadPacked(Expr offset, Expr word, int64_t vector) const {
  int64_t half = panel.pairsVectors ? vector % 2 : 0;
  WordFormat format =
      panel.pairsVectors ? WordFormat(memory.elementType) : panel.format;
  Place place = locatePacked(offset, word, vector - half);
  Expr words = format.load(place.buffer, place.indices, panel.lanes);
  return panel.pairsVectors ? format.unpack(words, half) : words;
}

void Weights::widenPanel(Expr offset) const {
  forLoop(b, 0, end - begin, 1, {}, [&](Expr word) {
    for (int64_t vector : llvm::seq(panel.vectors))
      storeCopy(loadPacked(offset, word, vector), offset, word,
                vector * panel.lanes);
  });
}

void Weights::copyPanel(Expr offset) const {
  Expr last = (matrix.width - 1) / panel.lanes * panel.lanes;
  matrix.branchOnStride({}, [&](const Matrix &rows) {
    forLoop(b, begin, end, 1, {}, [&](Expr word) {
      forLoop(b, 0, panel.columns(), panel.lanes, {}, [&](Expr part) {
        storeCopy(loadAcross(rows, word, min(column + offset + part, last)),
                  offset, word - begin, part);
      });
    });
  });
  if (!panel.kernel.isMatrixUnit())
    return;
  Expr filled = end - begin;
  forLoop(b, filled, roundUp(filled, panel.kernel.stepWords()), 1, {},
          [&](Expr word) {
            for (int64_t part = 0; part < panel.columns(); part += panel.lanes)
              storeCopy(floatVector(b, panel.lanes, 0), offset, word, part);
          });
}

void Weights::transposePanel(Expr offset) const {
  int64_t lanes = panel.lanes, elements = panel.format.elements();
  Buffer staging = Buffer::scratch(b, b.getF32Type(), {lanes, lanes});
  Expr stride = memory.rowStride();
  forLoop(b, 0, panel.columns(), lanes, {}, [&](Expr part) {
    Expr first = column + offset + part;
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
            storeCopy(x, offset, word - begin + i, part);
          });
    });
  });
}

void Weights::selectRun(Expr firstColumn, Expr count, Expr firstWord,
                        Expr endWord, const Decoder *decoder) {
  column = firstColumn;
  columns = roundUp(count, panel.columns());
  begin = firstWord;
  end = endWord;
  ifThen(plan.copiesPanels, {}, [&] {
    if (decoder)
      return decoder->decode(
          columns, begin, end, [&](Expr words, Expr offset, Expr word) {
            storeCopy(words, offset, word - begin, offset % panel.columns());
          });
    forLoop(b, 0, columns, panel.columns(), {}, [&](Expr offset) {
      if (isPacked)
        widenPanel(offset);
      else if (isTransposed)
        transposePanel(offset);
      else
        copyPanel(offset);
    });
  });
}

PrefetchCursor Weights::lookAhead(Expr tile, Expr tiles) const {
  int64_t elements = panel.format.elements();
  int64_t line = cacheLineBits / memory.elementType.getIntOrFloatBitWidth();
  Expr isLastBlock = end >= plan.words, stride = memory.rowStride();
  Expr word = select(isLastBlock, 0, end);
  Expr next = select(isLastBlock, column + columns, column);
  if (isPacked) {
    // The tiles take turns at the slabs of a panel.
    int64_t width = panel.slabColumns, wordStep = width * elements;
    int64_t slabs = llvm::divideCeilSigned(panel.columns(), width);
    Expr slab = next / width;
    if (slabs > 1) {
      slab = slab + tile % slabs;
      tile = tile / slabs;
      tiles = ceilDiv(tiles, slabs);
    }
    Expr step = min(ceilDiv(wordStep, tiles), line);
    Expr share = min(tile * step, wordStep - step) * (end - begin);
    return {rowAt(slab) + word * wordStep + share, step, stride / width};
  }
  if (!isTransposed) {
    // Each of the first tiles fetches one line of every row.
    Expr share = min(tile * line, panel.columns() - 1);
    return {rowAt(word * elements) + next + share, stride * elements,
            stride.like(1)};
  }
  // Each tile fetches some columns, which adjoin unless the sum has blocks.
  Expr share = min(ceilDiv(panel.columns(), tiles), line / elements);
  share = select(plan.depthBlocks > 1, 1, share);
  Expr own = min(tile * share, panel.columns() - share);
  return {rowAt(next + own) + word * elements, share * elements, stride};
}

} // namespace attn::cpu
