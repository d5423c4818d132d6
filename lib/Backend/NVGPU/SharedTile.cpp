#include "lib/Backend/NVGPU/SharedTile.h"

#include "lib/Backend/NVGPU/Instructions.h"

using namespace mlir;

namespace attn::nvgpu {

/// Eight adjacent threads copy one row of a panel.
static constexpr int across = SwizzledLayout::chunksInPanel;

Exprs SharedTile::rowsCopiedBy(Expr thread, int threads, int rows) {
  Exprs copied;
  for (int first = 0; first < rows; first += threads / across)
    copied.push_back(thread / across + first);
  return copied;
}

void SharedTile::copyRowsAsync(int rows, int threads,
                               function_ref<Expr(Expr)> rowPointer,
                               function_ref<Expr(Expr)> exists,
                               std::optional<Expr> rowBytes) const {
  Builder &b = offset.builder();
  int rowsAtOnce = threads / across;
  Expr thread = threadIndex(b) % threads;
  Position<Expr> own{thread / across, thread % across};

  for (int first = 0; first < rows; first += rowsAtOnce) {
    int phase = first % SwizzledLayout::period;
    Expr inTile = first + rowsAtOnce <= rows ? constant(b, b.getI1Type(), 1)
                                             : own.row < rows - first;
    ifThen(inTile, {}, [&] {
      Expr source = rowPointer(own.row + first);
      for (int panel = 0; panel < layout.panels(); ++panel) {
        // Columns past the width become zeros, which add nothing to a product.
        Expr left = rowBytes.value_or(thread.like(layout.rowBytes)) -
                    panel * SwizzledLayout::panelBytes;
        Expr column = own.column * chunkBytes, bytes = thread.like(chunkBytes);
        if (left.asConstant().value_or(0) < SwizzledLayout::panelBytes) {
          bytes = clamp(left - column, 0, chunkBytes);
          column = select(column < left, column, 0);
        }
        if (exists)
          bytes = select(exists(own.row + first), bytes, 0);
        Expr target = layout.offsetOf<Expr>({own.row + phase, own.column},
                                            {first - phase, panel * across});
        copyChunkAsync(sharedPointer(offset + target),
                       advance(advance(source, column),
                               panel * SwizzledLayout::panelBytes),
                       bytes);
      }
    });
  }
}

Expr SharedTile::pointerTo(Expr row, Expr column) const {
  Expr byte = column * (type.getIntOrFloatBitWidth() / 8);
  Expr panel = byte / SwizzledLayout::panelBytes * layout.panelSize();
  Expr chunk = layout.offsetOf<Expr>(
      {row, byte / chunkBytes % SwizzledLayout::chunksInPanel}, {0, 0});
  Expr start = offset + panel + chunk;
  return sharedPointer(start + byte % chunkBytes);
}

Exprs SharedTile::loadMatrices(Position<Expr> chunk, Position<int> step,
                               bool transposed) const {
  return nvgpu::loadMatrices(
      sharedPointer(offset + layout.offsetOf(chunk, step)), transposed);
}

static int rowBlocksOf(const Fragment &matrix) {
  return matrix.layout.rows / 2;
}
static int columnBlocksOf(const Fragment &matrix) {
  return matrix.layout.columns / 2;
}

WarpProducts::Operand WarpProducts::split(Type type,
                                          ArrayRef<Expr> registers) const {
  if (!type.isF32())
    return {Exprs(registers)};
  Operand operand;
  for (Expr bits : registers) {
    Expr whole = bitcast(bits, type);
    operand.high.push_back(roundToTf32(whole));
    if (!tf32)
      operand.low.push_back(
          roundToTf32(whole - bitcast(operand.high.back(), type)));
  }
  return operand;
}

WarpProducts::Operand WarpProducts::splitRight(Type type,
                                               ArrayRef<Expr> registers) const {
  if (!isRightExact)
    return split(type, registers);
  return {llvm::map_to_vector<4>(
      registers, [&](Expr x) { return bitcast(x, lane.type()); })};
}

void WarpProducts::multiplyAdd(Type type, MutableArrayRef<Expr> sum,
                               const Operand &lhs, const Operand &rhs) {
  if (lhs.low.empty()) {
    llvm::copy(mmaSync(type, lhs.high, rhs.high, sum), sum.begin());
    return;
  }
  // Tensor cores truncate as they accumulate, a bias that would grow with the
  // number of keys. So each product starts from zero and is added outside them.
  Exprs product(4, sum.front().like(0));
  product = mmaSync(type, lhs.low, rhs.high, product);
  if (!rhs.low.empty())
    product = mmaSync(type, lhs.high, rhs.low, product);
  product = mmaSync(type, lhs.high, rhs.high, product);
  for (auto [total, term] : llvm::zip_equal(sum, product))
    total = total + term;
}

/// Adds to the columns of blocks n and n + 1, whose right operands are `pair`.
void WarpProducts::addToPair(Fragment &sums, int n, ArrayRef<Operand> left,
                             Type type, ArrayRef<Expr> pair) const {
  Operand first = splitRight(type, pair.take_front(2));
  Operand second = splitRight(type, pair.take_back(2));
  for (int m = 0; m < rowBlocksOf(sums); ++m) {
    multiplyAdd(type, sums.block(m, n), left[m], first);
    multiplyAdd(type, sums.block(m, n + 1), left[m], second);
  }
}

Exprs WarpProducts::loadOperand(const SharedTile &tile, Expr firstRow,
                                int rowBlock, Expr panel, int step) const {
  Position<Expr> chunk = rowsFirstChunk(lane);
  chunk.row = chunk.row + firstRow;
  return tile.fromPanel(panel).loadMatrices(chunk, {16 * rowBlock, 2 * step});
}

/// Zeros what lies outside the span, in a register that ldmatrix has filled
/// from the first or the second chunk of a step.
Expr WarpProducts::keepSpan(Expr bits, int chunk, Span inStep) const {
  int first = chunk * chunkBytes;
  if (inStep.begin <= first && first + chunkBytes <= inStep.end)
    return bits;
  Expr mask = lane.like(0);
  for (int half : {0, 1}) {
    Expr byte = lane % 4 * 4 + (first + 2 * half);
    Expr isInside = byte >= inStep.begin;
    isInside = isInside & (byte < inStep.end);
    mask = mask | select(isInside, lane.like(0xffff) << 16 * half, 0);
  }
  return bits & mask;
}

/// Covers the 32 bytes of each row that lie `step` steps after `panel`.
void WarpProducts::addStep(Fragment &sums, LoadOperand lhs,
                           const SharedTile &rhs, Expr panel, int step,
                           Span inStep) const {
  SmallVector<Operand> left;
  for (int m = 0; m < rowBlocksOf(sums); ++m) {
    Exprs registers = lhs(m, panel, step);
    for (int i = 0; i < 4; ++i)
      registers[i] = keepSpan(registers[i], i / 2, inStep);
    left.push_back(split(rhs.type, registers));
  }
  SharedTile tile = rhs.fromPanel(panel);
  Position<Expr> chunk = columnsFirstChunk(lane);
  for (int n = 0; n < columnBlocksOf(sums); n += 2) {
    Exprs pair = tile.loadMatrices(chunk, {8 * n, 2 * step});
    for (int i = 0; i < 4; ++i)
      pair[i] = keepSpan(pair[i], i % 2, inStep);
    addToPair(sums, n, left, rhs.type, pair);
  }
}

Fragment WarpProducts::multiplyTransposed(int rows, LoadOperand lhs,
                                          const SharedTile &rhs, Span span,
                                          std::optional<int> columns) const {
  constexpr int stepBytes = 2 * chunkBytes;
  constexpr int panelBytes = SwizzledLayout::panelBytes;
  Builder &b = lane.builder();
  Fragment sums(b, rows, columns.value_or(rhs.layout.rows));
  // Past the rows' end there are zeros.
  if (span.end == rhs.layout.rowBytes)
    span.end = rhs.steps() * stepBytes;
  for (int byte = span.begin / stepBytes * stepBytes; byte < span.end;) {
    // The products of f32 do not wait for each other. Unrolled, ptxas starts so
    // many at once that it spills.
    int first = byte / panelBytes, last = span.end / panelBytes;
    if (rhs.type.isF32() && byte >= span.begin && byte % panelBytes == 0 &&
        first < last) {
      forLoop(b, lane.like(first), last, 1, sums, [&](Expr panel) {
        for (int k = 0; k < panelBytes / stepBytes; ++k)
          addStep(sums, lhs, rhs, panel, k, {0, stepBytes});
      });
      byte = last * panelBytes;
    } else {
      addStep(sums, lhs, rhs, lane.like(0), byte / stepBytes,
              {span.begin - byte, span.end - byte});
      byte += stepBytes;
    }
  }
  return sums;
}

static bool overlaps(WarpProducts::Part part, int firstBlock, int blocks) {
  return 8 * firstBlock < part.endColumn &&
         part.firstColumn < 8 * (firstBlock + blocks);
}

/// For a register of the right operand of a block of columns.
Expr WarpProducts::keepPart(Expr numbers, Type type, int block,
                            Part part) const {
  int first = part.firstColumn - 8 * block, end = part.endColumn - 8 * block;
  if (first > 0)
    numbers = select(lane / 4 >= first, numbers, 0);
  if (end < 8)
    numbers = select(lane / 4 < end, numbers, 0);
  return part.isFiniteAlone ? keepFinite(numbers, type) : numbers;
}

void WarpProducts::addProduct(Fragment &sums, Fragment &lhs,
                              const SharedTile &rhs, Part part) const {
  if (rhs.type.isF32()) {
    addF32Product(sums, lhs, rhs, part);
    return;
  }
  Exprs packed = lhs.pack(rhs.type);
  Position<Expr> chunk = rowsFirstChunk(lane);
  int steps = columnBlocksOf(lhs) / 2;
  for (int k = 0; k < steps; ++k) {
    SmallVector<Operand> left;
    for (int m = 0; m < rowBlocksOf(sums); ++m) {
      size_t block = m * steps + k;
      left.push_back(split(rhs.type, ArrayRef(packed).slice(4 * block, 4)));
    }
    for (int n = 0; n < columnBlocksOf(sums); n += 2) {
      if (!overlaps(part, n, 2))
        continue;
      Exprs pair = rhs.loadMatrices(chunk, {16 * k, n}, /*transposed=*/true);
      for (int i = 0; i < 4; ++i)
        pair[i] = keepPart(pair[i], rhs.type, n + i / 2, part);
      addToPair(sums, n, left, rhs.type, pair);
    }
  }
}

void WarpProducts::addTransposedProduct(Fragment &sums, Fragment &lhs,
                                        const SharedTile &rhs) const {
  // The lane takes its own two columns of both sides; see `addF32Product`.
  Position<Expr> origin = FragmentLayout::originOf(lane);
  for (int k = 0; k < columnBlocksOf(lhs); ++k) {
    SmallVector<Operand> left;
    for (int m = 0; m < rowBlocksOf(sums); ++m) {
      ArrayRef<Expr> w = lhs.block(m, k);
      left.push_back(split(rhs.type, {w[0], w[2], w[1], w[3]}));
    }
    Exprs pair;
    for (int n = 0; n < columnBlocksOf(sums); ++n) {
      Expr chunk = rhs.layout.offsetOf<Expr>({origin.row, origin.column / 4},
                                             {8 * n, 2 * k});
      chunk = rhs.offset + chunk;
      pair.append(load(sharedPointer(chunk + lane % 2 * 8), rhs.type, 2));
      if (n % 2 == 1)
        addToPair(sums, n - 1, left, rhs.type, std::exchange(pair, {}));
    }
  }
}

void WarpProducts::addSharedStep(Fragment &sums, const SharedTile &lhs,
                                 const SharedTile &rhs, bool transposed,
                                 Expr step) const {
  auto loadAlongRows = [&](const SharedTile &tile, Position<Expr> chunk,
                           int row) {
    chunk.column = chunk.column + step * 2;
    return tile.loadMatrices(chunk, {row, 0});
  };
  // The operands of blocks n and n + 1.
  auto loadRight = [&](int n) {
    if (transposed)
      return loadAlongRows(rhs, columnsFirstChunk(lane), 8 * n);
    Expr top =
        rhs.offset + step * (rhs.layout.rows / 4 * SwizzledLayout::panelBytes);
    if (!rhs.type.isF32())
      return SharedTile{rhs.layout, top, rhs.type}.loadMatrices(
          rowsFirstChunk(lane), {0, n}, /*transposed=*/true);
    Exprs elements;
    for (int block : {n, n + 1})
      for (int row : {0, 4}) {
        Expr chunk = rhs.layout.offsetOf<Expr>({lane % 4 + row, lane / 16},
                                               {0, 2 * block});
        elements.push_back(
            load(sharedPointer(top + chunk + lane / 4 % 4 * 4), rhs.type));
      }
    return elements;
  };

  SmallVector<Operand> left;
  for (int m = 0; m < rowBlocksOf(sums); ++m)
    left.push_back(
        split(rhs.type, loadAlongRows(lhs, rowsFirstChunk(lane), 16 * m)));
  for (int n = 0; n < columnBlocksOf(sums); n += 2)
    addToPair(sums, n, left, rhs.type, loadRight(n));
}

/// A tf32 product wants a lane to hold columns t and t + 4 of the left side,
/// but it has 2t and 2t + 1. A sum may take its terms in any order, so the lane
/// reads those two rows of the right side instead.
void WarpProducts::addF32Product(Fragment &sums, Fragment &lhs,
                                 const SharedTile &rhs, Part part) const {
  Expr column = lane / 4;
  Expr tile = rhs.offset + column % 4 * 4;
  // Left alone, ptxas starts so many of these independent products that it
  // spills. So a load's address seems to depend on a sum some blocks back.
  constexpr int ahead = 4;
  int blocks = columnBlocksOf(sums);
  Expr zero = blocks > 2 * ahead ? unhoistable(lane.like(0)) : lane.like(0);
  for (int k = 0; k < columnBlocksOf(lhs); ++k) {
    SmallVector<Operand> left;
    for (int m = 0; m < rowBlocksOf(sums); ++m) {
      ArrayRef<Expr> w = lhs.block(m, k);
      left.push_back(split(rhs.type, {w[0], w[2], w[1], w[3]}));
    }
    for (int n = 0; n < blocks; ++n) {
      if (!overlaps(part, n, 1))
        continue;
      if (n % ahead == 0 && blocks > 2 * ahead)
        for (Expr sum : sums.block(0, (n + blocks - ahead - 1) % blocks))
          tile = tile | (bitcast(sum, zero.type()) & zero);
      Exprs elements;
      for (int row : {0, 1}) {
        Expr offset = rhs.layout.offsetOf<Expr>(
            {lane % 4 * 2 + row, column / 4}, {8 * k, 2 * n});
        Expr element = load(sharedPointer(tile + offset), rhs.type);
        elements.push_back(keepPart(element, rhs.type, n, part));
      }
      Operand right = splitRight(rhs.type, elements);
      for (int m = 0; m < rowBlocksOf(sums); ++m)
        multiplyAdd(rhs.type, sums.block(m, n), left[m], right);
    }
  }
}

} // namespace attn::nvgpu
