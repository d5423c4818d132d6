#include "lib/Backend/CPU/Attention/Lookahead.h"

using namespace mlir;

namespace attn::cpu {

/// With so few rows, a block of scores would ask for too many lines at once.
/// The blocks of values then take half.
constexpr int64_t fewRows = 64;

Lookahead::Lookahead(const Task &task, const KeyStreams &streams,
                     const Step &step, Expr firstRow, int64_t height)
    : task(task), streams(streams), step(step), firstRow(firstRow),
      height(height),
      perRow(streams.end() / roundUp(task.rows, task.simd.lanes)) {}

Expr Lookahead::shareOfValues() const {
  if (!task.readsValues)
    return perRow.like(0);
  return select(task.rows <= fewRows, perRow * height / 2, 0);
}

Lookahead::Pace Lookahead::pace(Expr skipped, Expr share, Expr work) const {
  return {streams, firstRow * perRow + skipped,
          select(step.isLast, 0, share / max(work, 1))};
}

Lookahead::Pace Lookahead::paceScores(Expr work) const {
  return pace(work.like(0), perRow * height - shareOfValues(), work);
}

Lookahead::Pace Lookahead::paceValues(Expr work) const {
  Expr share = shareOfValues();
  return pace(perRow * height - share, share, work);
}

void Lookahead::Pace::prefetch(Expr done, Term work) const {
  Expr from = first + done * perWork;
  streams.prefetchBetween(from, from + work * perWork);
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
