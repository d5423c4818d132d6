#include "lib/Backend/CPU/Attention/TileRows.h"

#include "dialect/Loads.h"

#include <numeric>

using namespace mlir;

namespace attn::cpu {

/// A turn of a product loads what one round of prefetches asks for, if that is
/// no more than so many vectors of one key, or so many keys.
constexpr int64_t turnBits = 4 * cacheLineBits, longestTurn = 8;

int64_t chooseRun(ArrayRef<Segment> segments, int64_t lanes, int64_t most) {
  int64_t elements = most * lanes;
  for (const Segment &segment : segments)
    elements = std::gcd(elements, segment.end.asConstant().value_or(1));
  return std::max<int64_t>(elements / lanes, 1);
}

int64_t TileReader::fitTurn(int64_t vectors) const {
  return llvm::bit_floor<uint64_t>(
      std::clamp<int64_t>(turnBits / (vectors * vectorBits), 1, longestTurn));
}

TileRows::TileRows(const Task &task, unsigned operand, int64_t slots,
                   ArrayRef<Segment> segments)
    : task(task), b(task.b), operand(operand),
      matrix(operand == kKey ? task.key : task.value),
      computed(ComputedRows::of(task, operand)), lanes(task.simd.lanes),
      slots(slots) {
  pitch = roundUp(matrix.width, lanes);
  bool sharesCopy = task.hasValueInKey && ComputedRows::of(task, kKey);
  if (!sharesCopy &&
      (computed ? computed->sharesWordsInPairs() : matrix.elementType.isBF16()))
    vectorsPerLoad = chooseRun(segments, lanes, 2);
  copy = Buffer::scratch(b, computed ? b.getF32Type() : matrix.elementType,
                         {pitch * slots});
  if (computed)
    return;
  offsets = Buffer::scratch(b, b.getIndexType(), {slots});
  Expr flatCopy(b, Strided(b, copy.memref).flat());
  memory = Buffer(select(matrix.isRegular(), matrix.flat.memref, flatCopy));
}

void TileRows::setRow(Expr slot, Expr offset) const {
  if (!computed)
    offsets.store(offset, {slot});
}

bool TileRows::holdsValues() const {
  return operand == kKey && computed && task.hasValueInKey;
}

bool TileRows::multipliesPairs() const {
  return !computed && vectorsPerLoad == 2 && task.simd.hasFastBf16Dot;
}

void TileRows::read(const Keys &keys,
                    function_ref<void(const TileReader &)> body) const {
  if (!computed) {
    ifThen(!matrix.isRegular(), {}, [&] { copyStored(); });
    return body(readStored());
  }
  if (holdsValues() || (matrix.width % lanes).asConstant() != 0) {
    computed->branchOnStride(keys.begin, {}, [&](const ComputedRows &rows) {
      copyComputed(rows, keys);
    });
    return body(readCopy());
  }
  ifThen(
      computed->isContiguous(keys.begin), {}, [&] { body(readComputed(keys)); },
      [&] {
        copyComputed(*computed, keys);
        // This is rare, and slow anyway, so it gets little code.
        TileReader reader = readCopy();
        reader.blockRows = 1;
        body(reader);
      });
}

void TileRows::copyStored() const {
  forLoop(b, 0, slots, 1, {}, [&](Expr slot) {
    Expr from = offsets.load({slot}), to = slot * pitch;
    setRow(slot, to);
    forLoop(b, 0, matrix.width, lanes, {}, [&](Expr column) {
      Expr bits = matrix.loadBits(from, column, lanes);
      copy.store(bitcast(bits, matrix.elementType), {to + column});
    });
  });
}

TileReader TileRows::readStored() const {
  auto wordsAt = [this](Expr slot) -> RowLoader {
    return [this, row = offsets.load({slot})](Expr column, int64_t,
                                              int64_t skip) -> Exprs {
      Expr elements =
          memory.load({row + column + skip}, vectorsPerLoad * lanes);
      return {vectorsPerLoad == 1 ? elements.toF32()
                                  : bitcast(elements, b.getI32Type())};
    };
  };
  auto splitWords = [this, wordsAt](Expr slot) -> RowLoader {
    return [this, load = wordsAt(slot)](Expr column, int64_t multiple,
                                        int64_t skip) -> Exprs {
      Expr pairs = load(column, multiple, skip).front();
      Expr even = bitcast(pairs << 16, b.getF32Type());
      return {even, bitcast(pairs & -0x10000, b.getF32Type())};
    };
  };
  TileReader reader = {wordsAt,
                       lanes * matrix.elementType.getIntOrFloatBitWidth(),
                       task.schedule.getRegisterRows()};
  if (vectorsPerLoad == 2)
    reader.rowAt = splitWords;
  if (multipliesPairs())
    reader.wordsAt = wordsAt;
  return reader;
}

Exprs TileRows::compute(const ComputedRows &rows, const LoadLine &line,
                        Expr column, int64_t multiple, int64_t skip) const {
  return llvm::map_to_vector<4>(llvm::seq(vectorsPerLoad), [&](int64_t i) {
    return rows.load(line, column, multiple, skip + i, vectorsPerLoad);
  });
}

void TileRows::copyComputed(const ComputedRows &rows, const Keys &keys) const {
  int64_t count = vectorsPerLoad * lanes;
  forLoop(b, 0, roundUp(keys.count, lanes), 1, {}, [&](Expr slot) {
    LoadLine line = rows.lineOf(keys.at(slot));
    rows.forEachColumn(count, {}, [&](Expr column) {
      for (auto [i, x] : llvm::enumerate(compute(rows, line, column, count, 0)))
        copy.store(x, {slot * pitch + column + i * lanes});
    });
  });
}

TileReader TileRows::readCopy() const {
  auto rowAt = [this](Expr slot) -> RowLoader {
    return [this, row = slot * pitch](Expr column, int64_t, int64_t skip) {
      return llvm::map_to_vector<4>(llvm::seq(vectorsPerLoad), [&](int64_t i) {
        return copy.load({row + column + (skip + i * lanes)}, lanes);
      });
    };
  };
  return {rowAt, lanes * 32, task.schedule.getRegisterRows()};
}

// The scalar code of a row runs in the products' loops, where it costs little.
TileReader TileRows::readComputed(const Keys &keys) const {
  std::optional<Buffer> factors;
  if (computed->lineOf(keys.begin).takeFactor())
    factors = Buffer::scratch(b, b.getF32Type(), {slots});
  // V's product takes each key many times, which is too often to find its page.
  SmallVector<std::optional<Buffer>> scalars;
  if (operand == kValue &&
      llvm::any_of(computed->listSources(),
                   std::mem_fn(&ComputedRows::Source::isIndirect)))
    for (Value scalar : computed->lineOf(keys.begin).carried().values())
      scalars.push_back(
          matchPattern(scalar, m_Constant())
              ? std::nullopt
              : std::optional(Buffer::scratch(b, scalar.getType(), {slots})));
  // V's factors are needed before its product.
  if (operand == kValue)
    forLoop(b, 0, keys.count, 1, {}, [&](Expr slot) {
      LoadLine line = computed->lineOf(keys.begin + slot.toI32());
      for (auto [table, scalar] : llvm::zip(scalars, line.carried().values()))
        if (table)
          table->store(Expr(b, scalar), {slot});
      if (factors)
        factors->store(*line.takeFactor(), {slot});
    });
  auto rowAt = [this, keys, factors, scalars](Expr slot) -> RowLoader {
    // Only K's product runs past the last key.
    LoadLine line = computed->lineOf(
        operand == kKey ? keys.at(slot) : keys.begin + slot.toI32());
    auto known = line.carried().values();
    for (auto [table, scalar] : llvm::zip(scalars, known))
      if (table)
        scalar = table->load({slot});
    line.carried().rebind(known);
    std::optional<Expr> factor = line.takeFactor();
    if (factor && operand == kKey)
      factors->store(*factor, {slot});
    return [this, line](Expr column, int64_t multiple, int64_t skip) {
      return compute(computed->assumeContiguous(), line, column, multiple,
                     skip);
    };
  };
  int64_t width = *matrix.width.asConstant(), bytes = 0;
  for (const ComputedRows::Source &source : computed->listSources())
    bytes = std::max(bytes, source.bytes.asConstant().value_or(width));
  int64_t bits = std::max<int64_t>(bytes * 8 / std::max<int64_t>(width, 1), 1);
  return {rowAt, lanes * bits, task.schedule.getRegisterRows(),
          /*isComputed=*/true, factors};
}

void TileRows::reorder(const Buffer &buffer, Expr row,
                       function_ref<int64_t(int64_t)> source) const {
  if (vectorsPerLoad == 1)
    return;
  forLoop(b, 0, pitch, 2 * lanes, {}, [&](Expr column) {
    buffer.store(permute(buffer.load({row, column}, 2 * lanes), source),
                 {row, column});
  });
}

void TileRows::unzip(const Buffer &buffer, Expr row) const {
  reorder(buffer, row, [&](int64_t i) { return i % lanes * 2 + i / lanes; });
}

void TileRows::zip(const Buffer &buffer, Expr row) const {
  reorder(buffer, row, [&](int64_t i) { return i % 2 * lanes + i / 2; });
}

} // namespace attn::cpu
