#include "lib/Tiling/ChooseSchedule.h"

#include "lib/Analysis/RegionValues.h"
#include "lib/Sizes/Sizes.h"
#include "lib/Target/Schedule.h"

using namespace mlir;

namespace attn {

bool readsMatrix(AttentionOp op, Region &region) {
  if (region.empty())
    return false;
  RegionValues values(region, op.getRank());
  return llvm::any_of(region.getOps<ReadOp>(), [&](ReadOp read) {
    auto isAlong = [&](Value own, Value other) {
      return llvm::any_of(read.getIndices(), [&](Value index) {
        return values.uses(index, own) && !values.uses(index, other);
      });
    };
    return isAlong(values.getKey(), values.getQuery()) &&
           isAlong(values.getQuery(), values.getKey());
  });
}

static Problem describe(AttentionOp op, bool decode) {
  auto widthOf = [](Value operand, std::optional<ArrayRef<int64_t>> layout) {
    return Extent(operand, layout ? layout->back() : -1).staticSize();
  };
  Problem problem;
  problem.elementType = getElementTypeOrSelf(op.getQuery());
  problem.keyWidth = widthOf(op.getKey(), op.getKeyLayout());
  problem.valueWidth = widthOf(op.getValue(), op.getValueLayout());
  problem.hasScore = !op.getScore().empty();
  problem.hasMask = !op.getMask().empty();
  problem.decode = decode;
  problem.paged = op.getPageTable() != nullptr;
  problem.needsRegisters = problem.paged || readsMatrix(op, op.getScore()) ||
                           readsMatrix(op, op.getMask());
  for (Type type : op->getOperands().take_front(3).getTypes())
    problem.rank =
        std::max<int64_t>(problem.rank, cast<ShapedType>(type).getRank());
  return problem;
}

ScheduleAttr chooseSchedule(AttentionOp op, const Target &target,
                            StringRef overrides, bool decode) {
  Problem problem = describe(op, decode);
  Schedule schedule = target.gpu ? chooseGpuSchedule(problem, *target.gpu)
                                 : chooseCpuSchedule(problem, target);
  if (!decode && op.getSchedule())
    schedule = Schedule::from(*op.getSchedule());
  for (StringRef field : llvm::split(overrides, ',')) {
    field = field.trim();
    if (field.consume_front("decode.") != decode)
      continue;
    if (llvm::Error error = schedule.override(field)) {
      emitError(op.getLoc(), llvm::toString(std::move(error)));
      return {};
    }
  }
  return schedule.toAttr(op.getLoc());
}

ScheduleAttr chooseSharesSchedule(AttentionOp op, const Chip &chip,
                                  ScheduleAttr prefill) {
  Problem problem = describe(op, /*decode=*/false);
  if (prefill != chooseGpuSchedule(problem, chip).toAttr(op.getLoc()))
    return prefill;
  problem.needsRegisters = true;
  return chooseGpuSchedule(problem, chip).toAttr(op.getLoc());
}

int64_t mostDecodedQueries(ScheduleAttr decode) {
  int64_t tile = decode.getQueryTile();
  // On x86 the default tile of `dots` is a vector's worth of rows. Past three
  // quarters of that, `lanes` is faster, as it needs no shuffles.
  return decode.getKeyLoop() == KeyLoop::Dots ? tile - tile / 4 : tile;
}

} // namespace attn
