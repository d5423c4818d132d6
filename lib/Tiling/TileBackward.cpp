#include "lib/Tiling/TileBackward.h"

#include "dialect/MapTensors.h"
#include "lib/Emit/Strided.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Tiling/ChooseSchedule.h"
#include "lib/Tiling/NarrowRegion.h"
#include "lib/Tiling/ProductBounds.h"
#include "lib/Tiling/StoreRows.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {

/// An i32 for each point of `loops`, which is 1 if some row there is low.
static Value findLowRows(Backward &backward, Ceiling hidden,
                         ArrayRef<int64_t> loops) {
  Builder &b = backward.b;
  const Buffers &buffers = backward.buffers;
  Value shifts = backward.op.getStatistics().front();
  Value highest =
      tabulate(buffers.rows, [&] { return load(shifts, getPoint(b, shifts)); });
  allowForProducts(*backward.forward, buffers, hidden, highest);
  auto sizes = llvm::map_to_vector(loops, [&](int64_t loop) {
    return getAsOpFoldResult(buffers.rows[loop].value());
  });
  Value flags = memref::AllocOp::create(b, sizes, b.getI32Type());
  fillBuffer(b, flags, [&] { return i32Constant(b, 0); });
  mapTensors(b, whole(highest), {flags, loops}, [&](Elements x) {
    return max(x[1], isLow(x[0], hidden).toI32());
  });
  return flags;
}

/// The forward pass had to try and then redo some rows. Here their highest
/// scores are known, so the mask can say exactly which keys have weight. Heads
/// that share a mask share its exceptions, and so their tests of tiles.
static void hideOutweighedKeys(Backward &backward) {
  OwningOpRef<AttentionOp> relaxed = backward.forward->clone();
  std::optional<Ceiling> hidden = peelFiniteMask(*relaxed);
  if (!hidden || relaxed->getMask().empty())
    return;
  MaskAnalysis analysis(*relaxed);
  Loops loops;
  unsigned query = relaxed->getRank() - 2;
  for (unsigned loop = 0; loop <= query; ++loop)
    if (loop == query || analysis.uses(loop))
      loops.push_back(loop);
  backward.op.addCapture(findLowRows(backward, *hidden, loops));

  backward.forward = backward.op.createForward();
  AttentionOp forward = *backward.forward;
  addToMask(forward, {});
  Region &mask = forward.getMask();
  Operation *yield = mask.front().getTerminator();
  Builder b(forward.getLoc(), yield);
  Expr hasWeight(b, copyInto(b, forward, {}, relaxed->getMask(),
                             relaxed->getCaptures(),
                             relaxed->getMask().front().back().getOperand(0)));
  auto row = llvm::map_to_vector(
      loops, [&](int64_t loop) -> Value { return mask.getArgument(loop); });
  Expr isLow(b, ReadOp::create(b, mask.getArguments().back(), row));
  yield->setOperand(0,
                    Expr(b, yield->getOperand(0)) & (hasWeight | (isLow > 0)));
  backward.op.getMask().getBlocks().clear();
  IRMapping copies;
  mask.cloneInto(&backward.op.getMask(), copies);
}

Backward::Backward(AttentionBackwardOp op)
    : op(op), b(op.getLoc(), op), forward(op.createForward()),
      buffers(b, *forward) {
  auto view = [&](Value gradient, std::optional<ArrayRef<int64_t>> layout) {
    return gradient ? applyLayout(b, gradient, layout) : Value();
  };
  gradients = {view(op.getQueryGradient(), op.getQueryLayout()),
               view(op.getKeyGradient(), op.getKeyLayout()),
               view(op.getValueGradient(), op.getValueLayout()), op.getSums()};
  hideOutweighedKeys(*this);
}

std::optional<MaskAnalysis> Backward::analyzeMask(Streamed streamed) {
  return MaskAnalysis::of(op.getMask(), op.getRank(), op.getCaptures(),
                          streamed);
}

PartialBackwardOp Backward::emitPartial(ScheduleAttr schedule,
                                        Streamed streamed, const Gradients &to,
                                        ArrayRef<Expr> origin, Expr count,
                                        const KeyTiles &tiles) {
  auto partial = PartialBackwardOp::create(
      b, buffers.query, buffers.key, buffers.value, buffers.output,
      op.getStatistics(), op.getCaptures(), to.query, to.key, to.value, to.sums,
      unwrap(origin), count, /*heads=*/Value(), tiles.count.toIndex(),
      op.getScaleAttr(), schedule, op.getSegmentsAttr(),
      /*streams_keys=*/UnitAttr(), /*adds=*/UnitAttr());
  partial.setStreamsKeys(streamed == Streamed::Keys);
  for (auto [from, own] :
       llvm::zip_equal(op->getRegions(), partial->getRegions().drop_front()))
    narrowRegion(from, own);
  writeTiles(b, tiles, partial.getTiles());
  return partial;
}

LogicalResult tileBackward(AttentionBackwardOp op, const Backend &backend,
                           StringRef overrides) {
  if (Backward backward(op); backend.getTasks().areLight) {
    if (failed(tileBackwardApart(backward, backend, overrides)))
      return failure();
  } else {
    ScheduleAttr schedule =
        chooseBackwardSchedule(*backward.forward, backend, overrides);
    if (!schedule)
      return failure();
    tileBackwardInShares(backward, schedule);
  }
  op.erase();
  return success();
}

} // namespace attn
