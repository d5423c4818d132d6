// A block carries one state through chunks of 16 tokens. All warps stage a
// chunk's rows in shared memory, while the next chunk's are on their way into
// registers. WarpState.h has the arithmetic.

#include "dialect/MapTensors.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Recurrence/Forms.h"
#include "lib/Backend/NVGPU/Recurrence/KeyGates.h"
#include "lib/Backend/NVGPU/Recurrence/TokenRows.h"
#include "lib/Backend/NVGPU/Recurrence/WarpState.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// One of the tokens that a warp stages.
struct FetchedToken {
  Carried carried() { return {query, key, gate, beta}; }

  FetchedRow query, key, gate, beta;
};

/// A thread's part of a chunk, as it is stored.
struct FetchedChunk {
  Carried carried() { return {tokens, values}; }

  SmallVector<FetchedToken, 4> tokens;
  Fragment values;
};

class ChunkLoop {
public:
  ChunkLoop(Builder &b, ChunksOp op)
      : b(b), op(op), operands(b, op), memory(op.getKind()),
        thread(threadIndex(b)), lane(thread % warpSize),
        warp(thread / warpSize), state(memory, thread) {}

  void emit();

private:
  /// The place in the chunk of one of the warp's tokens.
  Expr slotOf(size_t own) const { return warp + own * memory.warps; }
  FetchedRow fetchQuery(Expr head, Expr position) const;
  FetchedChunk fetch(Expr first) const;
  void stageRow(const Factor &factor, Expr slot, Exprs row) const;
  Expr stageQuery(const FetchedRow &query, Expr slot);
  void stageGate(const FetchedRow &gate, Expr slot, Expr position) const;
  void stageKey(const FetchedToken &token, Expr slot);
  void totalDecays(Expr first) const;
  void relate(const Factor &factor, int multiplier) const;
  void answer(Expr head, Expr first, ArrayRef<Expr> factors, Fragment &updates);
  void runChunk(Expr first, FetchedChunk &next);

  Builder &b;
  ChunksOp op;
  ChunkOperands operands;
  ChunkMemory memory;
  Expr thread, lane, warp;
  WarpState state;
};

} // namespace

FetchedRow ChunkLoop::fetchQuery(Expr head, Expr position) const {
  return {operands.forHead(head).query, position - operands.offset,
          operands.hasQuery(position), lane};
}

FetchedChunk ChunkLoop::fetch(Expr first) const {
  FetchedChunk chunk{{}, state.createValues()};
  for (int own = 0; own < chunkTokens / memory.warps; ++own) {
    FetchedToken &token = chunk.tokens.emplace_back();
    Expr position = first + slotOf(own).toIndex();
    Expr exists = operands.hasKey(position);
    token.key = {operands.key, position, exists, lane};
    if (operands.gate)
      token.gate = {*operands.gate, position, exists, lane};
    if (operands.beta)
      token.beta = {*operands.beta, position, exists, lane};
    if (operands.output)
      token.query = fetchQuery(first.like(0), position);
  }
  state.forEachValue(chunk.values, [&](Expr &value, Expr token, Expr column) {
    Expr position = first + token.toIndex();
    Expr exists = operands.hasKey(position);
    value = constant(b, operands.value.elementType, 0);
    ifThen(exists & (column < memory.kind.valueWidth), value,
           [&] { value = loadStored(operands.value, {position, column}); });
  });
  return chunk;
}

void ChunkLoop::stageRow(const Factor &factor, Expr slot, Exprs row) const {
  row.resize(memory.stagedWidth / warpSize, f32Constant(b, 0));
  SharedTile tile = memory.tileAt(b, factor.tile);
  for (auto [i, element] : llvm::enumerate(row)) {
    Expr column = lane + i * warpSize;
    store(memory.gatesKeys() ? factor.undecayed.pointerTo(slot, column)
                             : tile.pointerTo(slot, column),
          element);
  }
}

/// Gives the row's factor. Applied at the end, it rounds nothing.
Expr ChunkLoop::stageQuery(const FetchedRow &query, Expr slot) {
  Exprs row = query.unpack(lane);
  stageRow(memory.queries, slot, row);
  return factorOfRow(row, operands.queryScale, op.getQueryEpsilon());
}

void ChunkLoop::stageGate(const FetchedRow &gate, Expr slot,
                          Expr position) const {
  if (memory.kind.gating == Gating::Constant) {
    Expr decay = operands.power(position.like(1));
    decay = select(position < operands.end, decay, 1);
    ifThen(equal(lane, 0), {},
           [&] { store(memory.decays.pointerTo(slot, 0), decay); });
  }
  if (!operands.gate)
    return;
  Exprs logs = gate.unpack(lane);
  logs.resize(llvm::divideCeil(memory.logs.columns, warpSize),
              f32Constant(b, 0));
  ifThen(lane < memory.logs.columns, {}, [&] {
    for (auto [i, log] : llvm::enumerate(logs)) {
      Expr column = lane + i * warpSize, decay = exp(log);
      store(memory.logs.pointerTo(slot, column), log);
      store(memory.decays.pointerTo(slot, column), decay);
    }
  });
}

void ChunkLoop::stageKey(const FetchedToken &token, Expr slot) {
  Exprs row = token.key.unpack(lane);
  stageRow(memory.keys, slot, row);
  Expr factor = factorOfRow(row, operands.keyScale, op.getKeyEpsilon());
  Expr weight = operands.beta ? factor * token.beta.single() : factor;
  ifThen(equal(lane, 0), {},
         [&] { store(memory.factors.pointerTo(slot, 0), {factor, weight}); });
}

/// From the logs, since the rounding of a decay near 1 would add up over a long
/// sequence.
void ChunkLoop::totalDecays(Expr first) const {
  if (memory.kind.gating == Gating::None)
    return;
  Expr fromLast = memory.threads() - 1 - thread;
  forLoop(b, fromLast, memory.totals.columns, memory.threads(), {},
          [&](Expr column) {
            Expr total = f32Constant(b, 0);
            if (operands.gate) {
              for (int token = 0; token < chunkTokens; ++token)
                total = total + memory.logs.at(lane.like(token), column);
              total = exp(total);
            } else {
              total = operands.power(min(operands.end - first, chunkTokens));
            }
            store(memory.totals.pointerTo(lane.like(0), column), total);
          });
}

/// Fills a factor's dots. If tensor cores can, the warp `multiplier` does it.
void ChunkLoop::relate(const Factor &factor, int multiplier) const {
  if (memory.gatesKeys())
    return gateFactor(memory, factor, thread);
  ifThen(equal(warp, multiplier), {}, [&] {
    WarpProducts products = memory.productsFor(factor, lane);
    SharedTile keys = memory.tileAt(b, memory.keys.tile);
    Fragment dots = products.multiplyTransposed(
        chunkTokens,
        [&](int block, Expr panel, int step) {
          return products.loadOperand(keys, lane.like(0), block, panel, step);
        },
        memory.tileAt(b, factor.tile), {0, keys.layout.rowBytes});
    Position<Expr> origin = FragmentLayout::originOf(lane);
    for (int row : {0, 1})
      for (int column : {0, 2}) {
        Expr key = origin.row + FragmentLayout::rowOffset(row);
        Expr other = origin.column + FragmentLayout::columnOffset(column);
        store(factor.dots.pointerTo(key, other),
              {dots.at(row, column), dots.at(row, column + 1)});
      }
  });
}

/// Writes the outputs of the head whose queries are staged.
void ChunkLoop::answer(Expr head, Expr first, ArrayRef<Expr> factors,
                       Fragment &updates) {
  ifThen(state.hasColumns(), {}, [&] { state.writeOutputs(updates); });
  syncBlock(b);
  for (auto [own, factor] : llvm::enumerate(factors)) {
    Expr slot = slotOf(own), position = first + slot.toIndex();
    ifThen(operands.hasQuery(position), {}, [&] {
      finishRow(operands.forHead(head), position, lane, [&](Expr column) {
        return memory.output.at(slot, column) * factor;
      });
    });
  }
}

void ChunkLoop::runChunk(Expr first, FetchedChunk &next) {
  Exprs factors;
  for (auto [own, token] : llvm::enumerate(next.tokens)) {
    Expr slot = slotOf(own);
    stageKey(token, slot);
    stageGate(token.gate, slot, first + slot.toIndex());
    if (operands.output)
      factors.push_back(stageQuery(token.query, slot));
  }
  Fragment values = next.values, updates = state.createValues();
  values.map([](Expr value, int, int) { return value.toF32(); });
  FetchedChunk fetched = fetch(first + chunkTokens);
  next.carried().rebind(fetched.carried().values());
  syncBlock(b);

  totalDecays(first);
  if (memory.gatesKeys())
    gateAddedKeys(memory, thread);
  if (memory.kind.delta)
    relate(memory.keys, 0);
  if (operands.output)
    relate(memory.queries, 1);
  syncBlock(b);

  ifThen(state.hasColumns(), updates, [&] {
    llvm::copy(state.findUpdates(values).registers, updates.registers.begin());
    if (operands.residuals)
      state.forEachValue(values, [&](Expr &residual, Expr token, Expr column) {
        Expr position = first + token.toIndex();
        Expr exists = operands.hasKey(position);
        ifThen(exists & (column < memory.kind.valueWidth), {}, [&] {
          store(elementPointer(*operands.residuals, {position, column}),
                residual);
        });
      });
  });
  if (operands.output)
    answer(first.like(0), first, factors, updates);
  if (operands.output && op.getGrouped())
    forLoop(b, 1, operands.heads, 1, {}, [&](Expr head) {
      for (auto [own, factor] : llvm::enumerate(factors)) {
        Expr slot = slotOf(own);
        factor = stageQuery(fetchQuery(head, first + slot.toIndex()), slot);
      }
      syncBlock(b);
      relate(memory.queries, 1);
      syncBlock(b);
      answer(head, first, factors, updates);
    });

  ifThen(state.hasColumns(), state, [&] { state.advance(updates); });
  syncBlock(b);
}

void ChunkLoop::emit() {
  // A gate for each key channel leaves the dots with later keys unwritten.
  if (memory.gatesKeys())
    forLoop(b, thread, chunkTokens * chunkTokens, memory.threads(), {},
            [&](Expr element) {
              for (const Factor &factor : {memory.queries, memory.keys}) {
                Expr zero = f32Constant(b, 0);
                store(factor.dots.pointerTo(lane.like(0), element), zero);
              }
            });
  ifThen(operands.hasInitial, state, [&] { state.load(operands.initial); });
  FetchedChunk next = fetch(operands.begin);
  forLoop(b, operands.begin, operands.end, chunkTokens, {state, next},
          [&](Expr first) {
            // Hoisted, the addresses of all operands would spill.
            thread = unhoistable(thread);
            lane = thread % warpSize;
            warp = thread / warpSize;
            runChunk(first, next);
            if (!operands.checkpoints)
              return;
            Expr end = first + chunkTokens;
            Expr isDue = equal(end % op.getEvery(), 0);
            ifThen(isDue & (end <= operands.end), {}, [&] {
              state.store(*operands.checkpoints, end / op.getEvery() - 1);
            });
          });
  ifThen(operands.hasFinal, {}, [&] { state.store(operands.final); });
}

void emitChunkLoop(Builder &b, ChunksOp op) { ChunkLoop(b, op).emit(); }

} // namespace attn::nvgpu
