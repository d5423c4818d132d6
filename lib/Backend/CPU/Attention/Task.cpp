#include "lib/Backend/CPU/Attention/Task.h"

#include "lib/Backend/CPU/Attention/Shifts.h"
#include "lib/Backend/CPU/Functions.h"

#include <numbers>

using namespace mlir;

namespace attn::cpu {

using std::numbers::log2e;

Task::Task(Builder &b, PartialOp op, const Simd &simd)
    : b(b), op(op), simd(simd),
      schedule(cast<CpuScheduleAttr>(op.getSchedule())), operands(b, op),
      query(operands.query, simd), key(operands.key, simd),
      value(operands.value, simd), output(operands.output, simd),
      rows(operands.rows.toIndex()),
      firstQueryRow(operands.queryOffset(operands.origin)),
      hasScore(!op.getScore().empty()), hasMask(!op.getMask().empty()),
      usesPairs(simd.hasBf16Dot && query.elementType.isBF16() &&
                key.elementType.isBF16() && value.elementType.isBF16()),
      hasWholeShifts(schedule.getKeyLoop() == KeyLoop::Lanes && !usesPairs &&
                     !hasScore && !op.getUnnormalized()),
      scale(op.getScale().convertToDouble() *
            (hasScore || op.getUnnormalized() ? 1 : log2e) /
            (hasWholeShifts ? scoreUnit : 1)),
      hidden(normalizer(b.getF32Type()).hiddenScore()),
      epilogue(op.getEpilogue(), op.getEpilogueCaptures()) {}

Keys Task::keysAt(Expr step) const {
  KeyTile tile = inlineKeys(op, min(step, Expr(b, op.getSteps()) - 1));
  return {tile.begin, (tile.end - tile.begin).toIndex(),
          hasMask ? !tile.unmasked : constant(b, b.getI1Type(), 0)};
}

void Task::forEachStep(function_ref<void(const Step &)> body) const {
  Expr steps(b, op.getSteps());
  forLoop(b, 0, steps, 1, {}, [&](Expr step) {
    body({keysAt(step), keysAt(step + 1), step, equal(step, 0),
          equal(step, steps - 1)});
  });
}

Exprs Task::coordinatesOf(Expr row) const {
  return operands.coordinatesOf(min(row.toI32(), operands.rows - 1));
}

Expr Task::queryRow(Expr row) const {
  // Within one head, the divisions that find the head need not be repeated.
  if (!op.getHeads())
    return firstQueryRow + min(row, rows - 1) * operands.query.rowStride();
  return operands.queryOffset(coordinatesOf(row));
}

Expr Task::outputRow(Expr row) const {
  return operands.output.offsetOf(coordinatesOf(row));
}

Normalizer Task::normalizer(Type weightType) const {
  if (op.getUnnormalized())
    return {.plainScale = 1};
  if (hasWholeShifts)
    return {.toLog2 = scoreUnit, .shiftedWeight = shiftedWeight};
  // The statistics are f32, and sum the weights before any rounding.
  if (!op.getStatistics().empty())
    weightType = b.getF32Type();
  return {.toLog2 = hasScore ? log2e : 1, .power = [weightType](Expr x) {
            return exp2OfNegative(x, weightType);
          }};
}

void Task::storeStatistics(Expr row, Expr highest, Expr sum) const {
  if (op.getStatistics().empty())
    return;
  Exprs coordinates = coordinatesOf(row);
  SmallVector<Term> indices(coordinates.begin(), coordinates.end());
  Buffer({b, op.getStatistics()[0]})
      .store(normalizer(b.getF32Type()).toNatural(highest), indices);
  Buffer({b, op.getStatistics()[1]}).store(sum, indices);
}

} // namespace attn::cpu
