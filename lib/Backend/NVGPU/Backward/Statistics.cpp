#include "lib/Backend/NVGPU/Backward/Statistics.h"

#include "lib/Backend/NVGPU/Backward/PrepareDerivative.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn::nvgpu {

/// From the op's statistics to the prepared derivative's. A row that saw no key
/// gets weights of 0.
static Exprs convert(ArrayRef<Expr> stored) {
  Expr shift = stored[0], sum = stored[1], isEmpty = equal(sum, 0);
  Expr logSum(sum.builder(), math::Log2Op::create(sum.builder(), sum.value()));
  return {select(isEmpty, 0, shift), select(isEmpty, -INFINITY, -logSum),
          stored[2]};
}

Statistics::Statistics(PartialBackwardOp op, const BackwardShape &shape,
                       ArrayRef<Exprs> rows, Expr lane)
    : shape(shape), buffers(op.getStatistics()),
      batch(ArrayRef(rows.front()).drop_back()), lane(lane) {
  Builder &b = lane.builder();
  if (buffers.empty())
    return;
  if (!op.getStreamsKeys()) {
    requested.assign(statisticCount, f32Constant(b, 0));
    return;
  }
  Expr last = Strided(b, buffers.front()).sizes.back().toI32() - 1;
  for (const Exprs &row : rows)
    owned.push_back(convert(loadQuery(min(row.back(), last))));
}

Exprs Statistics::loadQuery(Expr query) const {
  Exprs at = batch;
  at.push_back(query);
  return llvm::map_to_vector<4>(buffers, [&](Value buffer) {
    Strided memory(lane.builder(), buffer);
    return load(elementPointer(memory, at), memory.elementType);
  });
}

Expr Statistics::pointerTo(Expr stage, unsigned statistic, Expr column) const {
  Expr start = stage * shape.statisticsBytes() + shape.statisticsOffset();
  return advance(sharedPointer(start + column * 4),
                 4 * statistic * shape.columns);
}

void Statistics::request(const KeyTile &tile) {
  if (requested.empty())
    return;
  Expr thread = threadIndex(lane.builder());
  ifThen(thread < shape.columns, requested, [&] {
    llvm::copy(loadQuery(min(tile.begin + thread, tile.end - 1)),
               requested.begin());
  });
}

void Statistics::publish(Expr stage) const {
  if (requested.empty())
    return;
  Expr thread = threadIndex(lane.builder());
  ifThen(thread < shape.columns, {}, [&] {
    for (auto [i, statistic] : llvm::enumerate(convert(requested)))
      store(pointerTo(stage, i, thread), statistic);
  });
}

SmallVector<Exprs> Statistics::read(Expr stage) const {
  if (requested.empty())
    return owned;
  SmallVector<Exprs> columns(shape.columns / 4);
  Expr origin = FragmentLayout::originOf(lane).column;
  for (int even = 0; even < std::ssize(columns); even += 2)
    for (unsigned i = 0; i < statisticCount; ++i) {
      Exprs pair = load(advance(pointerTo(stage, i, origin),
                                4 * FragmentLayout::columnOffset(even)),
                        lane.builder().getF32Type(), 2);
      columns[even].push_back(pair[0]);
      columns[even + 1].push_back(pair[1]);
    }
  return columns;
}

} // namespace attn::nvgpu
