#include "lib/Backend/CPU/Backward/Runs.h"

using namespace mlir;

namespace attn::cpu {

Runs::Runs(const Tile &tile, const PairCode &code,
           const Dependences &dependences)
    : tile(tile), code(code) {
  auto note = [&](Operation *op, Value buffer, ValueRange indices) {
    if (indices.empty() || !dependences.isKey(indices.back()) ||
        !isa<FloatType>(getElementTypeOrSelf(buffer)))
      return;
    Dependence on = dependences.of(indices.drop_back());
    if (!on.key && !on.score)
      runs.insert({op, {{tile.b, buffer}, indices.drop_back(), on.query}});
  };
  OperandRange captures = tile.op.getCaptures();
  IRMapping tables;
  tables.map(code.region.getArguments().take_back(captures.size()), captures);
  for (ReadOp read : code.region.getOps<ReadOp>())
    note(read, tables.lookup(read.getTable()), read.getIndices());
  for (AccumulateOp add : code.accumulations)
    note(add, tile.op.getSums()[add.getSum()], add.getIndices());
}

Expr Runs::areRegular() const {
  Expr all = constant(tile.b, tile.b.getI1Type(), 1);
  for (const auto &[op, run] : runs)
    all = all & equal(run.memory.strides.back(), 1) &
          (tile.firstKey + tile.keys <= run.memory.sizes.back());
  return all;
}

Place Runs::locate(const Run &run, IRMapping &known, Expr slot) const {
  Exprs row;
  for (auto [index, size] : llvm::zip(run.indices, run.memory.sizes)) {
    Expr own = inlineValue(tile.b, code.region, index, known, readTable);
    row.push_back(clamp(own.toIndex(), 0, size - 1));
  }
  return {Buffer({tile.b, run.memory.flat()}),
          {run.memory.offsetOf(row) + tile.firstKey + slot}};
}

std::optional<Place> Runs::locate(Operation *op, IRMapping &known,
                                  Expr slot) const {
  const auto *found = runs.find(op);
  if (found == runs.end())
    return std::nullopt;
  return locate(found->second, known, slot);
}

void Runs::load(IRMapping &known, Expr slot) const {
  for (const auto &[op, run] : runs)
    if (isa<ReadOp>(op)) {
      Place place = locate(run, known, slot);
      known.map(op->getResult(0),
                place.buffer.load(place.indices, tile.lanes).value());
    }
}

void Runs::prefetch(const Queries &queries, Expr row, Expr slot,
                    bool ofSums) const {
  for (const auto &[op, run] : runs) {
    if (!run.variesWithQuery || isa<AccumulateOp>(op) != ofSums)
      continue;
    int64_t line =
        cacheLineBits / run.memory.elementType.getIntOrFloatBitWidth();
    for (int64_t i = 0; i < tile.blocking.rows; ++i) {
      IRMapping known;
      code.bind(known, tile.coordinatesOf(queries, row + i), tile.keyAt(slot));
      for (int64_t first = 0; first < tile.panelSlots; first += line) {
        Place place = locate(run, known, slot + first);
        place.buffer.prefetch(place.indices);
      }
    }
  }
}

} // namespace attn::cpu
