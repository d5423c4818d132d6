// Retention's chunkwise and recurrent forms. For a chunk of n positions, with S
// the state before it and D[i, j] = γ^(i−j) for j ≤ i:
//
//   O = (Q Kᵀ ⊙ D) V + γ^(i+1) · Q S
//   S ← γⁿ S + (γ^(n−1−j) · K)ᵀ V
//
// Each warp owns 16 positions of a chunk, so a finished row lies in four lanes
// and is ready for its norm. The state stays in shared memory in f32, whatever
// the type of Q, K and V: a sum over a long sequence would overflow f16.

#include "lib/Backend/Shared/Chunks.h"
#include "dialect/RecurrenceOps.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Kernels.h"
#include "lib/Backend/NVGPU/OutputRows.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "lib/Backend/NVGPU/SharedTile.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

constexpr int recurrentThreads = 256;

/// Shared memory holds K, V, the state, Q and the powers of γ, in that order.
struct ChunkTiles {
  ChunkTiles(Type type, int64_t keyWidth, int64_t valueWidth, unsigned chunk)
      : bytes(type.isF32() ? 4 : 2), keyWidth(static_cast<int>(keyWidth)),
        valueWidth(static_cast<int>(valueWidth)),
        chunk(static_cast<int>(chunk)) {}
  explicit ChunkTiles(ChunksOp op)
      : ChunkTiles(getElementTypeOrSelf(op.getKey()),
                   op.getKey().getType().getDimSize(1),
                   op.getValue().getType().getDimSize(1), op.getChunk()) {}

  SwizzledLayout keys() const { return {chunk, keyWidth * bytes}; }
  SwizzledLayout values() const { return {chunk, valueWidth * bytes}; }
  SwizzledLayout state() const { return {padded(keyWidth), valueWidth * 4}; }
  int stateOffset() const { return keys().size() + values().size(); }
  int queriesOffset() const { return stateOffset() + state().size(); }
  int powersOffset() const { return queriesOffset() + keys().size(); }
  int sharedBytes() const { return powersOffset() + 4 * (chunk + 1); }
  int warps() const { return chunk / 16; }

  int bytes, keyWidth, valueWidth, chunk;
};

Expr loadElement(const Strided &matrix, Expr row, Expr column) {
  return load(elementPointer(matrix, {row, column}), matrix.elementType)
      .toF32();
}

void finishRow(const ChunkOperands &operands, const OutputRow &row,
               Expr position, Expr exists) {
  Exprs coordinates = operands.coordinatesAt(position);
  row.applyEpilogue(operands.epilogue, coordinates, operands.firstColumn);
  row.store(*operands.output, coordinates.back(), exists);
}

/// One token is bound by memory. Adjacent threads take adjacent columns of the
/// state, and teams of them take turns at its rows.
void emitRecurrentStep(Builder &b, ChunksOp op) {
  // Loads cannot pass the stores before them, so they are issued in batches.
  constexpr int batch = 8;
  ChunkOperands operands(b, op);
  ChunkTiles tiles(op);
  int teamSize = static_cast<int>(llvm::PowerOf2Ceil(padded(tiles.valueWidth)));
  int teams = recurrentThreads / teamSize;
  Expr thread = threadIndex(b), zero = thread.like(0);
  Expr column = thread % teamSize, sum = f32Constant(b, 0);

  ifThen(column < tiles.valueWidth, sum, [&] {
    Expr gamma = operands.power(indexConstant(b, 1));
    Expr value = loadElement(operands.value, zero, column) * operands.keyScale;
    forLoop(
        b, thread / teamSize, tiles.keyWidth, teams * batch, sum,
        [&](Expr first) {
          Exprs states;
          for (int i = 0; i < batch; ++i) {
            Expr row = min(first + i * teams, tiles.keyWidth - 1);
            Expr state = loadElement(operands.key, zero, row) * value;
            ifThen(operands.hasInitial, state, [&] {
              state =
                  fma(loadElement(operands.initial, row, column), gamma, state);
            });
            states.push_back(state);
            Expr added =
                fma(loadElement(operands.query, zero, row), state, sum);
            sum = select(first < tiles.keyWidth - i * teams, added, sum);
          }
          for (int i = 0; i < batch; ++i) {
            Expr row = first + i * teams;
            ifThen(operands.hasFinal & (row < tiles.keyWidth), {}, [&] {
              store(elementPointer(operands.final, {row, column}), states[i]);
            });
          }
        });
  });
  store(sharedPointer(thread * 4), sum);
  syncBlock(b);

  ifThen(thread < warpSize, {}, [&] {
    Fragment output(b, 16, padded(tiles.valueWidth));
    Expr origin = FragmentLayout::originOf(thread).column;
    for (int i = 0; i < output.layout.columns; ++i)
      for (int team = 0; team < teams; ++team) {
        int offset = team * teamSize + FragmentLayout::columnOffset(i);
        Expr part = load(sharedPointer((origin + offset) * 4), b.getF32Type());
        output.at(0, i) = output.at(0, i) + part;
      }
    finishRow(operands, {output, 0, tiles.valueWidth, thread},
              indexConstant(b, 0), thread < 4);
  });
}

class ChunkLoop {
public:
  ChunkLoop(Builder &b, ChunksOp op)
      : b(b), operands(b, op), tiles(op), type(operands.key.elementType),
        threads(tiles.warps() * warpSize), thread(threadIndex(b)),
        lane(thread % warpSize), warp(thread / warpSize),
        origin(FragmentLayout::originOf(lane)),
        products(lane, /*tf32=*/!type.isF32()),
        keys{tiles.keys(), thread.like(0), type},
        values{tiles.values(), thread.like(tiles.keys().size()), type},
        state{tiles.state(), thread.like(tiles.stateOffset()), b.getF32Type()},
        queries{tiles.keys(), thread.like(tiles.queriesOffset()), type} {}

  void emit();

private:
  Expr powerPointer(Expr age) const {
    return sharedPointer(age * 4 + tiles.powersOffset());
  }
  Expr power(Expr age) const { return load(powerPointer(age), b.getF32Type()); }

  void forEachOfState(int rows, int columns,
                      function_ref<void(Expr row, Expr column)> body) const;
  void start() const;
  void copyChunk(Expr first) const;
  Fragment loadBlock(const SharedTile &tile, Expr row, Expr column,
                     bool transposed) const;
  void addKeyByKey(Fragment &output) const;
  void computeOutputs(Expr first) const;
  void updateState(Expr count) const;
  void updateBlock(Expr row, int column, int width, Expr count) const;

  Builder &b;
  ChunkOperands operands;
  ChunkTiles tiles;
  Type type;
  int threads;
  Expr thread, lane, warp;
  Position<Expr> origin;
  WarpProducts products;
  SharedTile keys, values, state, queries;
};

} // namespace

void ChunkLoop::emit() {
  start();
  forLoop(b, operands.begin, operands.end, tiles.chunk, {}, [&](Expr first) {
    Expr count = min(operands.end - first, tiles.chunk);
    copyChunk(first);
    if (operands.output) {
      // Without any query, the epilogue's tables may be empty.
      Expr firstQuery = max(first, operands.offset);
      Expr hasQuery = operands.hasQuery(firstQuery);
      ifThen(hasQuery & (firstQuery < first + count), {},
             [&] { computeOutputs(first); });
      syncBlock(b);
    }
    ifThen(operands.hasFinal | (first + count < operands.end), {},
           [&] { updateState(count.toI32()); });
    syncBlock(b);
  });
  ifThen(operands.hasFinal, {}, [&] {
    forEachOfState(
        tiles.keyWidth, tiles.valueWidth, [&](Expr row, Expr column) {
          Expr element = load(state.pointerTo(row, column), b.getF32Type());
          store(elementPointer(operands.final, {row, column}), element);
        });
  });
}

void ChunkLoop::forEachOfState(int rows, int columns,
                               function_ref<void(Expr, Expr)> body) const {
  forLoop(b, thread, rows * columns, threads, {}, [&](Expr element) {
    Expr row = element / columns;
    body(row, element % columns);
  });
}

void ChunkLoop::start() const {
  forLoop(b, thread, tiles.chunk + 1, threads, {}, [&](Expr age) {
    Expr power = operands.power(age);
    store(powerPointer(age), power);
  });
  forEachOfState(padded(tiles.keyWidth), padded(tiles.valueWidth),
                 [&](Expr row, Expr column) {
                   Expr exists = operands.hasInitial & (row < tiles.keyWidth);
                   Expr element = f32Constant(b, 0);
                   ifThen(exists & (column < tiles.valueWidth), element, [&] {
                     element = loadElement(operands.initial, row, column);
                   });
                   store(state.pointerTo(row, column), element);
                 });
  syncBlock(b);
}

void ChunkLoop::copyChunk(Expr first) const {
  auto copy = [&](const SharedTile &tile, const Strided &matrix, Expr firstRow,
                  Expr (ChunkOperands::*has)(Expr) const) {
    auto exists = [&](Expr slot) {
      return (operands.*has)(first + slot.toIndex());
    };
    auto pointer = [&](Expr slot) {
      Expr row = firstRow + slot.toIndex();
      return elementPointer(matrix, select(exists(slot), row, 0));
    };
    tile.copyAsync(threads, pointer, exists);
  };
  copy(keys, operands.key, first, &ChunkOperands::hasKey);
  copy(values, operands.value, first, &ChunkOperands::hasKey);
  if (operands.output)
    copy(queries, operands.query, first - operands.offset,
         &ChunkOperands::hasQuery);
  commitCopies(b);
  waitForCopies(b, 0);
  syncBlock(b);
}

/// The 16 × 16 elements from a corner of `tile` on, as f32.
Fragment ChunkLoop::loadBlock(const SharedTile &tile, Expr row, Expr column,
                              bool transposed) const {
  Fragment block(b, 16, 16);
  if (type.isF32()) {
    block.map([&](Expr, int i, int j) {
      Position<Expr> at = {origin.row + FragmentLayout::rowOffset(i),
                           origin.column + FragmentLayout::columnOffset(j)};
      if (transposed)
        std::swap(at.row, at.column);
      at.row = at.row + row;
      return load(tile.pointerTo(at.row, at.column + column), type);
    });
    return block;
  }
  Position<Expr> chunk =
      transposed ? columnsFirstChunk(lane) : rowsFirstChunk(lane);
  chunk.row = chunk.row + row;
  Exprs pairs = loadMatrices(
      tile.pointerTo(chunk.row, chunk.column * 8 + column), transposed);
  for (auto [i, element] : llvm::enumerate(block.registers))
    element = halfOf(pairs[i / 2], static_cast<int>(i % 2), type).toF32();
  return block;
}

/// The slow way, for a result that tensor cores spoilt: by multiplying a later
/// NaN in V by zero, or by reading a weight that f16 cannot hold.
void ChunkLoop::addKeyByKey(Fragment &output) const {
  auto element = [&](const SharedTile &tile, Expr row, Expr column) {
    return load(tile.pointerTo(row, column), type).toF32();
  };
  Position<Expr> own = FragmentLayout::originOf(unhoistable(lane));
  forLoop(b, lane.like(0), (warp + 1) * 16, 1, output, [&](Expr key) {
    for (int row : {0, 1}) {
      Expr slot = warp * 16 + own.row + FragmentLayout::rowOffset(row);
      Expr dot = f32Constant(b, 0);
      forLoop(b, lane.like(0), tiles.keyWidth, 1, dot, [&](Expr column) {
        dot = fma(element(queries, slot, column), element(keys, key, column),
                  dot);
      });
      Expr weight = dot * operands.keyScale * power(max(slot - key, 0));
      for (int column = 0; column < output.layout.columns; ++column) {
        Expr at = own.column + FragmentLayout::columnOffset(column);
        Expr &sum = output.at(row, column);
        sum = select(key <= slot, fma(weight, element(values, key, at), sum),
                     sum);
      }
    }
  });
}

void ChunkLoop::computeOutputs(Expr first) const {
  Expr firstRow = warp * 16, zero = lane.like(0);
  auto slotOf = [&](int row) {
    return firstRow + origin.row + FragmentLayout::rowOffset(row);
  };
  auto readState = [&] {
    Fragment sums(b, 16, padded(tiles.valueWidth));
    forLoop(b, zero, tiles.keyWidth, 16, sums, [&](Expr column) {
      Fragment block =
          loadBlock(queries, firstRow, column, /*transposed=*/false);
      products.addProduct(sums, block, state.fromRow(column));
    });
    sums.scaleRows({power(slotOf(0) + 1), power(slotOf(1) + 1)});
    return sums;
  };
  Fragment output = readState();

  Fragment scores = products.multiplyTransposed(
      16,
      [&](int block, Expr panel, int step) {
        return products.loadOperand(queries, firstRow, block, panel, step);
      },
      keys, {0, keys.layout.rowBytes});
  scores.map([&](Expr dot, int row, int column) {
    Expr age =
        slotOf(row) - origin.column - FragmentLayout::columnOffset(column);
    Expr score = dot * operands.keyScale;
    score = score * power(max(age, 0));
    return select(age >= 0, score, 0);
  });
  products.addProduct(output, scores, values);
  ifThen(anyLane(!(output.isFinite(0) & output.isFinite(1))), output, [&] {
    llvm::copy(readState().registers, output.registers.begin());
    addKeyByKey(output);
  });

  for (int row : {0, 1}) {
    Expr position = first + slotOf(row).toIndex();
    finishRow(operands, {output, row, tiles.valueWidth, lane}, position,
              operands.hasQuery(position));
  }
}

/// The warps take turns at blocks of 16 rows of the state.
void ChunkLoop::updateState(Expr count) const {
  int width = padded(tiles.valueWidth);
  // One panel of a 16-bit V, and few enough sums for the registers.
  constexpr int across = 64;
  forLoop(b, warp * 16, tiles.keyWidth, tiles.warps() * 16, {}, [&](Expr row) {
    for (int column = 0; column < width; column += across)
      updateBlock(row, column, std::min(across, width - column), count);
  });
}

void ChunkLoop::updateBlock(Expr row, int column, int width, Expr count) const {
  SharedTile columns =
      values.fromPanel(column * tiles.bytes / SwizzledLayout::panelBytes);
  Fragment sums(b, 16, width);
  forLoop(b, count.like(0), count, 16, sums, [&](Expr slot) {
    Fragment block = loadBlock(keys, slot, row, /*transposed=*/true);
    Expr oldest = count - 1 - slot - origin.column;
    block.map([&](Expr key, int, int j) {
      return key * power(max(oldest - FragmentLayout::columnOffset(j), 0));
    });
    products.addProduct(sums, block, columns.fromRow(slot));
  });

  Expr kept = power(count);
  sums.map([&](Expr sum, int i, int j) {
    Expr ownRow = row + origin.row + FragmentLayout::rowOffset(i);
    Expr pointer = state.pointerTo(
        ownRow, origin.column + (column + FragmentLayout::columnOffset(j)));
    Expr before = load(pointer, b.getF32Type());
    store(pointer, fma(before, kept, sum * operands.keyScale));
    return sum;
  });
}

LogicalResult emitChunksKernel(KernelBuilder &kernel, ChunksOp op,
                               const Chip &chip) {
  if (op.getDecay().empty() || op.getDelta() || op.getGrouped() ||
      op.getBeta() || op.getCheckpoints() || op.getQueryEpsilon() ||
      op.getKeyEpsilon() || !op.getQueryScale().isExactlyValue(1))
    return op.emitOpError("has a kernel only for retention");
  for (Value matrix :
       {op.getQuery(), op.getKey(), op.getValue(), op.getOutput()}) {
    auto type = matrix ? cast<MemRefType>(matrix.getType()) : MemRefType();
    if (type &&
        (!type.isLastDimUnitStride() || !isSupportedWidth(type.getDimSize(1))))
      return op.emitOpError() << "needs dense rows of 1 to " << maxWidth
                              << " elements, not " << type;
  }
  ChunkTiles tiles(op);
  bool isRecurrent = op.isRecurrent();
  if (isRecurrent)
    kernel.beginLaunch(kernel.tasks, recurrentThreads, 4 * recurrentThreads);
  else if (tiles.chunk % 16 == 0 && tiles.chunk <= 128 &&
           std::cmp_less_equal(tiles.sharedBytes(), chip.sharedBytes))
    kernel.beginLaunch(kernel.tasks, tiles.warps() * warpSize,
                       tiles.sharedBytes());
  else
    return op.emitOpError() << "has chunks too large for " << chip.name;

  kernel.emitTask(kernel.block());
  ChunksOp copy = *kernel.b.getBlock()->getOps<ChunksOp>().begin();
  if (isRecurrent)
    emitRecurrentStep(kernel.b, copy);
  else
    ChunkLoop(kernel.b, copy).emit();
  copy.erase();
  kernel.outline(isRecurrent ? "recurrent" : "chunks");
  return success();
}

/// Whole rows come first, since a norm can then join the kernel.
std::optional<ChunkShape> chooseChunks(const RecurrenceKind &kind,
                                       const Chip &chip) {
  int64_t width = kind.valueWidth;
  if (kind.gating != Gating::Constant || !isSupportedWidth(kind.keyWidth) ||
      width < 1)
    return std::nullopt;
  for (unsigned shortest : {32, 16})
    for (int64_t slice = std::min<int64_t>(width, maxWidth); slice > 0; --slice)
      for (unsigned chunk = 64; chunk >= shortest; chunk /= 2) {
        // A slice must start where cp.async can.
        bool isAligned = slice == width || slice % 8 == 0;
        ChunkTiles tiles(kind.elementType, kind.keyWidth, slice, chunk);
        if (width % slice == 0 && isAligned &&
            std::cmp_less_equal(tiles.sharedBytes(), chip.sharedBytes))
          return ChunkShape{chunk, width / slice};
      }
  return std::nullopt;
}

} // namespace attn::nvgpu
