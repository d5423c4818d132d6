// The key loop of a Hopper warpgroup. wgmma is asynchronous, so the aim is to
// keep the tensor cores busy while softmax runs: with this warpgroup's previous
// product (`overlap`), and with the other warpgroups' products (`ping_pong`).

#include "lib/Backend/NVGPU/Attention/WarpRows.h"
#include "lib/Backend/NVGPU/Attention/WgmmaRoles.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Wgmma.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// Lets the warpgroups issue their products in turn, with one named barrier
/// each. Left alone they fall into step, and all wait for the same unit.
class Turns {
public:
  Turns(const TileShape &shape, Expr group)
      : group(group), groups(shape.warps / 4),
        enabled(shape.wgmma.getPingPong()) {}

  void open() const {
    ifThen(equal(group, groups - 1), {}, [&] { pass(); });
  }
  void close() const {
    ifThen(equal(group, 0), {}, [&] { take(); });
  }
  void take() const {
    if (enabled)
      NVVM::BarrierOp::create(group.builder(), Type(), group + 1, pair(), {},
                              {});
  }
  void pass() const {
    if (enabled)
      NVVM::BarrierArriveOp::create(
          group.builder(), select(equal(group, groups - 1), 1, group + 2),
          pair());
  }

private:
  Value pair() const { return group.like(2 * warpgroupSize); }

  Expr group;
  int groups;
  bool enabled;
};

class Consumer {
public:
  Consumer(Builder &b, const TileShape &shape, const Chip &chip, Rings rings,
           Expr warp)
      : turns(shape, warp / 4), b(b), shape(shape), chip(chip), rings(rings),
        type(shape.problem.elementType), warp(warp) {}

  void emitTask(PartialOp op);
  Carried carried() { return {rings}; }

  Turns turns;

private:
  void emitPlainLoop(PartialOp op, WarpRows &rows, Expr steps);
  void emitOverlappedLoop(PartialOp op, WarpRows &rows, Expr steps);

  void requestRows(const WarpRows &rows, Expr step);
  void receiveQueries(PartialOp op);
  void receive(const Ring &ring, Expr step) {
    ring.waitUntilFull(rings.firstKeyTile + step);
  }
  Fragment startScores(Expr step);
  Rows weigh(PartialOp op, WarpRows &rows, Fragment &scores, Expr step,
             int pending);
  void startOutput(Fragment &output, ArrayRef<Expr> weights, Expr step);
  void finishOutput(Fragment &output, Expr step);
  void release(const Ring &ring, Expr tile);
  void releaseQueries();

  Builder &b;
  const TileShape &shape;
  const Chip &chip;
  Rings rings;
  Type type;
  Expr warp, lane;
  bool readsValues = true;
  /// By key step. Empty if wgmma reads Q from shared memory.
  SmallVector<Exprs> heldQueries;
};

} // namespace

void Consumer::emitTask(PartialOp op) {
  Operands operands(b, op);
  readsValues = !weighsNothing(op);
  lane = unhoistable(threadIndex(b)) % warpSize;
  WarpRows rows(op, chip, operands, warp * 16, 16, lane);
  Expr steps = Expr(b, op.getSteps()).toI32();
  ifThen(steps > 0, {rows, rings}, [&] {
    requestRows(rows, steps.like(0));
    receiveQueries(op);
    if (shape.wgmma.getOverlap())
      emitOverlappedLoop(op, rows, steps);
    else
      emitPlainLoop(op, rows, steps);
    rings.endTask(steps);
  });
  rows.finish();
}

void Consumer::emitPlainLoop(PartialOp op, WarpRows &rows, Expr steps) {
  forLoop(b, 0, steps, 1, rows, [&](Expr step) {
    receive(rings.keys, step);
    turns.take();
    Fragment scores = startScores(step);
    turns.pass();
    rows.output.scaleRows(weigh(op, rows, scores, step, /*pending=*/0));
    Exprs weights = scores.pack(type);
    receive(rings.values, step);
    startOutput(rows.output, weights, step);
    finishOutput(rows.output, step);
  });
  releaseQueries();
}

/// Each round starts this tile's scores and the previous tile's output, and
/// runs softmax on the first while the second is still in flight.
void Consumer::emitOverlappedLoop(PartialOp op, WarpRows &rows, Expr steps) {
  Expr zero = steps.like(0);
  auto receiveNext = [&](Expr step) {
    receive(rings.values, step);
    ifThen(step + 1 < steps, {}, [&] { receive(rings.keys, step + 1); });
  };
  receive(rings.keys, zero);
  Fragment first = startScores(zero);
  weigh(op, rows, first, zero, /*pending=*/0);
  Exprs weights = first.pack(type);
  receiveNext(zero);

  forLoop(b, 1, steps, 1, {rows, weights}, [&](Expr step) {
    turns.take();
    Fragment scores = startScores(step);
    startOutput(rows.output, weights, step - 1);
    turns.pass();

    Rows factors = weigh(op, rows, scores, step, /*pending=*/1);
    // This also ends a basic block. Within one, ptxas would move the next wait
    // above softmax, and nothing would overlap.
    receiveNext(step);

    finishOutput(rows.output, step - 1);
    llvm::copy(scores.pack(type), weights.begin());
    rows.output.scaleRows(factors);
  });

  releaseQueries();
  startOutput(rows.output, weights, steps - 1);
  finishOutput(rows.output, steps - 1);
}

void Consumer::receiveQueries(PartialOp op) {
  rings.queries.waitUntilFull(rings.queryTile);

  // In registers, Q costs no shared-memory bandwidth and frees its stage early.
  int otherRegisters = op.getCaptures().empty() && !op.getHeads() ? 40 : 56;
  int needed = 4 * shape.keySteps() + shape.keyTile * 3 / 4 +
               shape.paddedValueWidth() / 2 + otherRegisters;
  heldQueries.clear();
  if (needed > consumerRegisters(shape))
    return;
  Position<Expr> chunk = rowsFirstChunk(lane);
  chunk.row = chunk.row + warp * 16;
  for (int k = 0; k < shape.keySteps(); ++k)
    heldQueries.push_back(loadMatrices(
        sharedPointer(shape.queries().offsetOf(chunk, {0, 2 * k}))));
  syncWarp(b);
  release(rings.queries, rings.queryTile);
}

void Consumer::releaseQueries() {
  if (heldQueries.empty())
    release(rings.queries, rings.queryTile);
}

void Consumer::requestRows(const WarpRows &rows, Expr step) {
  if (!rows.getTerms().plan.has(Stage::Rows))
    return;
  rows.getTerms().requestRows(step);
  commitCopies(b);
}

Fragment Consumer::startScores(Expr step) {
  Expr tile = rings.firstKeyTile + step;
  // A wide Q has more descriptors than the uniform registers can keep, so
  // they are made anew for each tile.
  Expr group = (shape.keySteps() > 8 ? uniform(warp) : warp) / 4;
  Descriptor queries(group * (64 * SwizzledLayout::panelBytes),
                     shape.queries());
  Descriptor keys(rings.keys.offsetOf(tile), shape.keys());

  NVVM::WgmmaFenceAlignedOp::create(b);
  Fragment scores(b, 16, shape.keyTile);
  SmallVector<Type> types(scores.registers.size(), b.getF32Type());
  ValueRange sum;
  for (int k = 0; k < shape.keySteps(); ++k) {
    SmallVector<Value> lhs = heldQueries.empty()
                                 ? SmallVector<Value>{queries.atColumns(k)}
                                 : unwrap(heldQueries[k]);
    sum = WgmmaOp::create(b, types, lhs, keys.atColumns(k), sum, type,
                          /*rhs_rows_are_k=*/false)
              .getResults();
  }
  NVVM::WgmmaGroupSyncAlignedOp::create(b);
  scores.carried().rebind(sum);
  return scores;
}

void Consumer::startOutput(Fragment &output, ArrayRef<Expr> weights,
                           Expr step) {
  Expr tile = rings.firstKeyTile + step;
  Descriptor values(rings.values.offsetOf(tile), shape.values());

  NVVM::WgmmaFenceAlignedOp::create(b);
  // Without weights the group is empty, and the waits count as they do with.
  for (int key = 0; readsValues && key < shape.keyTile; key += 16) {
    SmallVector<Value> sum = unwrap(output.registers);
    auto product = WgmmaOp::create(b, ValueRange(sum).getTypes(),
                                   unwrap(weights.slice(key / 4, 4)),
                                   values.atRows(key / 16), sum, type,
                                   /*rhs_rows_are_k=*/true);
    output.carried().rebind(product.getResults());
  }
  NVVM::WgmmaGroupSyncAlignedOp::create(b);
}

/// Waits for a tile's products and turns them into weights. Returns the factors
/// for the output so far.
Rows Consumer::weigh(PartialOp op, WarpRows &rows, Fragment &scores, Expr step,
                     int pending) {
  KeyTile keys = inlineKeys(op, step);
  rows.getTerms().fillLines(keys);
  waitForProducts(scores, b, pending);
  release(rings.keys, rings.firstKeyTile + step);
  if (rows.getTerms().plan.has(Stage::Rows)) {
    waitForCopies(b, 0);
    syncWarp(b);
  }
  return rows.weigh(scores, keys, [&] { requestRows(rows, step + 1); });
}

void Consumer::finishOutput(Fragment &output, Expr step) {
  waitForProducts(output, b, /*pending=*/0);
  release(rings.values, rings.firstKeyTile + step);
}

void Consumer::release(const Ring &ring, Expr tile) {
  ring.empty(tile).arriveIf(equal(lane, 0));
}

void emitConsumer(Builder &b, const TileShape &shape, const Chip &chip,
                  Rings rings, Expr warp, TaskLoop forEachTask) {
  Consumer consumer(b, shape, chip, rings, warp);
  consumer.turns.open();
  forEachTask(consumer, [&](PartialOp op) { consumer.emitTask(op); });
  consumer.turns.close();
}

} // namespace attn::nvgpu
