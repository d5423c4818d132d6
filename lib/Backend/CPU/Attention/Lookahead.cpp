#include "lib/Backend/CPU/Attention/Lookahead.h"

using namespace mlir;

namespace attn::cpu {

/// Dividing 32 bits is several times faster on older CPUs.
static Expr divideUp(Expr dividend, Expr divisor) {
  return ceilDiv(dividend.toI32(), divisor.toI32()).toIndex();
}

Lookahead::Span::Span(Expr begin, Expr end, Expr blocks)
    : begin(begin), end(end), perBlock(divideUp(max(end - begin, 0), blocks)) {}

void Lookahead::Span::forShare(Expr block,
                               function_ref<void(Expr)> visit) const {
  Expr first = begin + block * perBlock;
  forLoop(block.builder(), first, min(first + perBlock, end), 1, {}, visit);
}

static Expr nextSlotOf(const Task &task, const Step &step, Expr row) {
  return min(row * divideUp(step.next.count << 8, task.rows) >> 8,
             step.next.count);
}

Lookahead::Lookahead(const Task &task, const Step &step, Expr firstRow,
                     int64_t height, Expr blocks)
    : task(task), step(step),
      queries(firstRow + height, min(firstRow + 2 * height, task.rows), blocks),
      outputs(firstRow, min(firstRow + height, task.rows), blocks),
      keys(nextSlotOf(task, step, firstRow),
           nextSlotOf(task, step, firstRow + height), blocks) {}

void Lookahead::prefetch(Expr block) const {
  ifThen(step.isFirst, {}, [&] {
    queries.forShare(
        block, [&](Expr row) { task.query.prefetch(task.queryRow(row)); });
  });
  ifThen(
      step.isLast, {},
      [&] {
        outputs.forShare(block, [&](Expr row) {
          task.output.prefetch(task.outputRow(row));
        });
      },
      [&] {
        keys.forShare(block, [&](Expr slot) {
          Expr key = step.next.begin + slot.toI32();
          task.key.prefetch(task.operands.keyOffset(key));
          task.value.prefetch(task.operands.valueOffset(key));
        });
      });
}

} // namespace attn::cpu
