// The key loop of a Hopper warpgroup. wgmma is asynchronous, so the aim is to
// keep the tensor cores busy while softmax runs: with this warpgroup's previous
// product (`overlap`), and with the other warpgroups' products (`ping_pong`).

#include "dialect/Loads.h"
#include "lib/Backend/NVGPU/Attention/WarpRows.h"
#include "lib/Backend/NVGPU/Attention/WgmmaFp8.h"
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

/// A consumer's part of one task.
class Consumer {
public:
  Consumer(Builder &b, PartialOp op, const Chip &chip, Rings &rings,
           const Turns &turns, Expr warp)
      : b(b), op(op), shape(op), rings(rings), turns(turns), operands(b, op),
        type(shape.problem.elementType), warp(warp),
        lane(unhoistable(threadIndex(b)) % warpSize),
        rows(op, chip, operands, warp * 16, 16, lane),
        steps(Expr(b, op.getSteps()).toI32()) {}

  void emit(const std::optional<Fp8Tiles> &bytes);

private:
  void emitPlainLoop();
  void emitOverlappedLoop();
  void emitFp8Loop();

  void requestRows(Expr step);
  void receiveQueries();
  void receive(const Ring &ring, Expr step) {
    ring.waitUntilFull(rings.firstKeyTile + step);
  }
  Fragment startScores(Expr step);
  Rows weigh(Fragment &scores, Expr step, int pending);
  void startOutput(ArrayRef<Expr> weights, Expr step);
  void finishOutput(Expr step);
  void release(const Ring &ring, Expr tile) {
    ring.empty(tile).arriveIf(equal(lane, 0));
  }
  void releaseQueries();

  Builder &b;
  PartialOp op;
  TileShape shape;
  Rings &rings;
  const Turns &turns;
  Operands operands;
  Type type;
  Expr warp, lane;
  WarpRows rows;
  Expr steps;
  /// By key step. Empty if wgmma reads Q from shared memory.
  SmallVector<Exprs> heldQueries;
  std::optional<Fp8Rows> fp8;
};

} // namespace

void Consumer::emit(const std::optional<Fp8Tiles> &bytes) {
  ifThen(steps > 0, {rows, rings}, [&] {
    if (bytes)
      if (auto softmax =
              fp8.emplace(*bytes, operands, warp * 16, lane).createSoftmax())
        rows.setNormalizer(std::move(softmax));
    requestRows(steps.like(0));
    receiveQueries();
    if (fp8)
      emitFp8Loop();
    else if (shape.wgmma.getOverlap())
      emitOverlappedLoop();
    else
      emitPlainLoop();
    rings.endTask(steps);
  });
  rows.finish();
}

void Consumer::emitPlainLoop() {
  forLoop(b, 0, steps, 1, rows, [&](Expr step) {
    receive(rings.keys, step);
    turns.take();
    Fragment scores = startScores(step);
    turns.pass();
    rows.output.scaleRows(weigh(scores, step, /*pending=*/0));
    Exprs weights = scores.pack(type);
    receive(rings.values, step);
    startOutput(weights, step);
    finishOutput(step);
  });
  releaseQueries();
}

void Consumer::emitFp8Loop() {
  forLoop(b, 0, steps, 1, rows, [&](Expr step) {
    receive(rings.keys, step);
    turns.take();
    Fragment scores = startScores(step);
    turns.pass();
    Rows factors = weigh(scores, step, /*pending=*/0);
    receive(rings.values, step);
    Expr tile = rings.firstKeyTile + step;
    fp8->addOutput(rows.output, factors, scores, tile,
                   rings.values.offsetOf(tile));
    release(rings.values, tile);
  });
  releaseQueries();
  fp8->finish(rows.output);
}

/// Each round starts this tile's scores and the previous tile's output, and
/// runs softmax on the first while the second is still in flight.
void Consumer::emitOverlappedLoop() {
  Expr zero = steps.like(0);
  auto receiveNext = [&](Expr step) {
    receive(rings.values, step);
    ifThen(step + 1 < steps, {}, [&] { receive(rings.keys, step + 1); });
  };
  receive(rings.keys, zero);
  Fragment first = startScores(zero);
  weigh(first, zero, /*pending=*/0);
  Exprs weights = first.pack(type);
  receiveNext(zero);

  forLoop(b, 1, steps, 1, {rows, weights}, [&](Expr step) {
    turns.take();
    Fragment scores = startScores(step);
    startOutput(weights, step - 1);
    turns.pass();

    Rows factors = weigh(scores, step, /*pending=*/1);
    // This also ends a basic block. Within one, ptxas would move the next wait
    // above softmax, and nothing would overlap.
    receiveNext(step);

    finishOutput(step - 1);
    llvm::copy(scores.pack(type), weights.begin());
    rows.output.scaleRows(factors);
  });

  releaseQueries();
  startOutput(weights, steps - 1);
  finishOutput(steps - 1);
}

void Consumer::receiveQueries() {
  rings.queries.waitUntilFull(rings.queryTile);

  // In registers, Q costs no shared-memory bandwidth and frees its stage early.
  int otherRegisters = op.getCaptures().empty() && !op.getHeads() ? 40 : 56;
  int needed = 4 * shape.keySteps() + shape.keyTile * 3 / 4 +
               shape.paddedValueWidth() / 2 + otherRegisters;
  if (fp8 || needed > consumerRegisters(shape))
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

void Consumer::requestRows(Expr step) {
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
  SwizzledLayout layout = fp8 ? fp8->tiles.keys() : shape.keys();
  Descriptor queries(group * (64 * SwizzledLayout::panelBytes),
                     fp8 ? fp8->tiles.queries() : shape.queries());
  Descriptor keys(rings.keys.offsetOf(tile), layout);

  NVVM::WgmmaFenceAlignedOp::create(b);
  Fragment scores(b, 16, shape.keyTile);
  for (int k = 0; 32 * k < layout.rowBytes; ++k) {
    SmallVector<Value> lhs = heldQueries.empty()
                                 ? SmallVector<Value>{queries.atColumns(k)}
                                 : unwrap(heldQueries[k]);
    addProduct(scores, fp8 ? fp8->tiles.bytes[kQuery].getType() : type, lhs,
               keys.atColumns(k), /*rhsRowsAreK=*/false, /*fromZero=*/k == 0,
               fp8 ? fp8->tiles.bytes[kKey].getType() : Type());
  }
  NVVM::WgmmaGroupSyncAlignedOp::create(b);
  return scores;
}

void Consumer::startOutput(ArrayRef<Expr> weights, Expr step) {
  Expr tile = rings.firstKeyTile + step;
  Descriptor values(rings.values.offsetOf(tile), shape.values());

  NVVM::WgmmaFenceAlignedOp::create(b);
  // Without weights the group is empty, and the waits count as they do with.
  if (!weighsNothing(op))
    for (int key = 0; key < shape.keyTile; key += 16)
      addProduct(rows.output, type, unwrap(weights.slice(key / 4, 4)),
                 values.atRows(key / 16), /*rhsRowsAreK=*/true);
  NVVM::WgmmaGroupSyncAlignedOp::create(b);
}

/// Waits for a tile's products and turns them into weights. Returns the factors
/// for the output so far.
Rows Consumer::weigh(Fragment &scores, Expr step, int pending) {
  KeyTile keys = inlineKeys(op, step);
  rows.getTerms().fillLines(keys);
  waitForProducts(scores, b, pending);
  if (fp8)
    fp8->scaleScores(scores, rings.firstKeyTile + step);
  release(rings.keys, rings.firstKeyTile + step);
  if (rows.getTerms().plan.has(Stage::Rows)) {
    waitForCopies(b, 0);
    syncWarp(b);
  }
  return rows.weigh(scores, keys, [&] { requestRows(step + 1); });
}

void Consumer::finishOutput(Expr step) {
  waitForProducts(rows.output, b, /*pending=*/0);
  release(rings.values, rings.firstKeyTile + step);
}

void emitConsumer(Builder &b, const TileShape &shape, const Chip &chip,
                  Rings rings, Expr warp, TaskLoop forEachTask) {
  Turns turns(shape, warp / 4);
  turns.open();
  forEachTask(rings, [&](PartialOp op) {
    Consumer(b, op, chip, rings, turns, warp).emit(Fp8Tiles::find(op, chip));
  });
  turns.close();
}

} // namespace attn::nvgpu
