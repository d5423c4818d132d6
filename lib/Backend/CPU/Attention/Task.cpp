#include "lib/Backend/CPU/Attention/Task.h"

#include "lib/Backend/CPU/Attention/Shifts.h"
#include "lib/Backend/CPU/Functions.h"

#include "mlir/IR/TypeUtilities.h"

#include <numbers>

using namespace mlir;

namespace attn::cpu {

using std::numbers::log2e;

namespace {

/// Its exponential is a polynomial, as exact as weights of `weightType` need.
class PolynomialSoftmax final : public Softmax {
public:
  PolynomialSoftmax(double toLog2, Type weightType)
      : Softmax(toLog2), weightType(weightType) {}

protected:
  Expr weigh(Expr score, Expr shift) const override {
    return exp2OfNegative((score - shift) * toLog2, weightType);
  }

private:
  Type weightType;
};

} // namespace

static std::unique_ptr<const Normalizer> chooseNormalizer(const Task &task) {
  if (task.op.getUnnormalized())
    return std::make_unique<PlainWeights>(task.op);
  if (task.hasWholeShifts)
    return std::make_unique<WholeShiftSoftmax>();
  // The statistics are f32, and sum the weights before any rounding.
  bool isRounded = task.usesPairs && task.op.getStatistics().empty();
  return std::make_unique<PolynomialSoftmax>(task.hasScore ? log2e : 1,
                                             isRounded ? task.key.elementType
                                                       : task.b.getF32Type());
}

static SmallVector<Segment> listSegments(PartialOp op, Expr width) {
  Expr begin = width.like(0);
  if (!op.getSegments())
    return {{begin, width}};
  SmallVector<Segment> segments;
  for (int64_t size : op.getSegmentsAttr().asArrayRef()) {
    segments.push_back({begin, begin + size});
    begin = segments.back().end;
  }
  return segments;
}

MicroKernel chooseKernel(PartialOp op, const Simd &simd) {
  Type element = getElementTypeOrSelf(op.getKey());
  MicroKernel fastest = MicroKernel::choose(simd, element);
  auto schedule = cast<CpuScheduleAttr>(op.getSchedule());
  if (element.isF32() && schedule.getBf16Parts() && simd.hasBf16Tiles &&
      simd.mayUseTiles)
    fastest = MicroKernel::inParts(simd, element);
  bool suits = schedule.getKeyLoop() == KeyLoop::Lanes;
  // Only a softmax's own weights are sure to be within the range of f16, and to
  // have parts.
  if (!element.isBF16())
    suits &= !op.getUnnormalized() && op.getWeight().empty();
  // No step may hold channels of two segments.
  if (op.getSegments())
    for (int64_t size : op.getSegmentsAttr().asArrayRef().drop_back())
      suits &= size % fastest.stepElements() == 0;
  return suits ? fastest
               : MicroKernel::widening(simd, Float32Type::get(op.getContext()));
}

Task::Task(Builder &b, PartialOp op, const Simd &simd)
    : b(b), op(op), simd(simd),
      schedule(cast<CpuScheduleAttr>(op.getSchedule())), operands(b, op),
      query(operands.query, simd), key(operands.key, simd),
      value(operands.value, simd), output(operands.output, simd),
      rows(operands.rows.toIndex()), segments(listSegments(op, key.width)),
      hasScore(!op.getScore().empty()), hasMask(!op.getMask().empty()),
      hasWeight(!op.getWeight().empty()), readsValues(!weighsNothing(op)),
      hasValueInKey(op.getValueInKey() &&
                    (value.width % simd.lanes).asConstant() == 0),
      kernel(chooseKernel(op, simd)), usesPairs(kernel.format.elements() == 2),
      hasWholeShifts(schedule.getKeyLoop() == KeyLoop::Lanes && !usesPairs &&
                     !kernel.usesTiles() && !hasScore && !hasWeight &&
                     !op.getUnnormalized()),
      scale(op.getScale().convertToDouble() *
            (hasScore || op.getUnnormalized() ? 1 : log2e) /
            (hasWholeShifts ? scoreUnit : 1)),
      normalizer(chooseNormalizer(*this)),
      epilogue(op.getEpilogue(), op.getEpilogueCaptures()),
      queryRows(
          Buffer::scratch(b, b.getIndexType(), {schedule.getQueryTile()})),
      outputRows(
          Buffer::scratch(b, b.getIndexType(), {schedule.getQueryTile()})) {
  locateRows();
}

/// It takes several divisions to find a head, so each is found once.
void Task::locateRows() const {
  Expr queries(b, op.getQueries());
  forLoop(b, 0, rows, queries, {}, [&](Expr first) {
    Exprs coordinates = coordinatesOf(first);
    Expr from = operands.queryOffset(coordinates);
    Expr to = operands.output.offsetOf(coordinates);
    forLoop(b, first, first + queries, 1, {from, to}, [&](Expr row) {
      queryRows.store(from, {row});
      outputRows.store(to, {row});
      from = from + operands.query.rowStride();
      to = to + operands.output.rowStride();
    });
  });
}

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
  return queryRows.load({min(row, rows - 1)});
}

Expr Task::outputRow(Expr row) const {
  return outputRows.load({min(row, rows - 1)});
}

void Task::storeStatistics(Expr row, Expr level, Expr total) const {
  if (op.getStatistics().empty())
    return;
  Exprs coordinates = coordinatesOf(row);
  SmallVector<Term> indices(coordinates.begin(), coordinates.end());
  for (auto [memref, statistic] : llvm::zip_equal(
           op.getStatistics(), normalizer->getStatistics(level, total)))
    Buffer({b, memref}).store(statistic, indices);
}

} // namespace attn::cpu
