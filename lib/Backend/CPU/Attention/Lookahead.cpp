#include "lib/Backend/CPU/Attention/Lookahead.h"

using namespace mlir;

namespace attn::cpu {

/// A block of scores asks for all its lines at once, as turns would slow it.
/// So the scores get one of this many parts, and the values the others.
constexpr int64_t parts = 4;

Lookahead::Lookahead(const Task &task, const KeyStreams &streams,
                     const Step &step, Expr firstRow, int64_t height)
    : task(task), streams(streams), step(step), firstRow(firstRow),
      height(height),
      perRow(streams.end() / roundUp(task.rows, task.simd.lanes)) {}

Lookahead::Pace Lookahead::pace(int64_t firstPart, int64_t count,
                                Expr work) const {
  Expr perPart = perRow * height / parts;
  return {streams, firstRow * perRow + firstPart * perPart,
          select(step.isLast, 0, count * perPart / max(work, 1))};
}

Lookahead::Pace Lookahead::paceScores(Expr work) const {
  return pace(0, task.readsValues ? 1 : parts, work);
}

Lookahead::Pace Lookahead::paceValues(Expr work) const {
  return pace(1, parts - 1, work);
}

void Lookahead::Pace::spreadOver(BlockProduct &block, Expr before,
                                 Term perWord) const {
  Expr origin = first + before * perWork, rate = perWord * perWork;
  block.beforeTurn = [&streams = streams, origin, rate](Expr begin, Expr end) {
    streams.prefetchBetween(origin + begin * rate, origin + end * rate);
  };
}

void Lookahead::prefetchRows(Expr block, Expr blocks) const {
  auto forShare = [&](Expr begin, function_ref<void(Expr row)> visit) {
    Expr share = ceilDiv(height, blocks.toI32()).toIndex();
    Expr end = min(begin + min((block + 1) * share, height), task.rows);
    forLoop(task.b, begin + block * share, end, 1, {}, visit);
  };
  ifThen(step.isFirst, {}, [&] {
    forShare(firstRow + height,
             [&](Expr row) { task.query.prefetch(task.queryRow(row)); });
  });
  // A short last tile would leave too little time.
  int64_t half = task.schedule.getKeyTile() / 2;
  Expr endsTask = select(step.isLast, step.isFirst | (step.keys.count >= half),
                         step.next.count < half);
  ifThen(endsTask, {}, [&] {
    forShare(firstRow,
             [&](Expr row) { task.output.prefetch(task.outputRow(row)); });
  });
}

} // namespace attn::cpu
