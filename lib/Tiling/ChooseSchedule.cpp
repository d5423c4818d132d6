#include "lib/Tiling/ChooseSchedule.h"

#include "dialect/Schedules.h"
#include "lib/Fusion/MatchAttention.h"

using namespace mlir;

namespace attn {

static bool readsMatrix(AttentionOp op, Region &region) {
  return !region.empty() && RegionValues(region, op.getRank()).readsMatrix();
}

/// Back ends may copy a region for each score that a thread holds.
static bool isLong(Region *region) {
  constexpr size_t mostOps = 96;
  return llvm::hasNItemsOrMore(region->getOps(), mostOps);
}

/// What depends on the head is cheaper where a whole tile has the same.
static bool tellsHeadsApart(AttentionOp op) {
  std::array regions = {&op.getScore(), &op.getMask(), &op.getWeight()};
  return op.getRank() < 3 ||
         llvm::any_of(
             regions,
             [&](Region *region) {
               return !region->empty() &&
                      !atHeads(
                           RegionValues(*region, op.getRank()).getCoordinates())
                           .use_empty();
             });
}

static Problem describe(AttentionOp op, bool decode) {
  Problem problem;
  problem.elementType = getElementTypeOrSelf(op.getQuery());
  problem.keyWidth = keyOf(op)[kColumns].staticSize();
  problem.valueWidth = valueOf(op)[kColumns].staticSize();
  problem.hasScore = !op.getScore().empty() || !op.getWeight().empty();
  problem.hasMask = !op.getMask().empty();
  problem.decode = decode;
  problem.paged = op.getPageTable() != nullptr;
  for (auto [i, isComputed] : llvm::enumerate(problem.isComputed))
    isComputed = op.getLoad(i) != nullptr;
  problem.valueInKey = op.getValueInKey();
  problem.op = op;
  problem.products = op.getProductCount();
  std::array regions = {&op.getScore(), &op.getMask(), &op.getWeight()};
  problem.hasLongRegion = llvm::any_of(regions, isLong);
  problem.needsRegisters =
      problem.paged || op.getReduction() || !op.getWeight().empty() ||
      llvm::any_of(regions,
                   [&](Region *region) { return readsMatrix(op, *region); });
  for (Type type : op->getOperands().take_front(3).getTypes())
    problem.rank =
        std::max<int64_t>(problem.rank, cast<ShapedType>(type).getRank());
  return problem;
}

StringRef takeKernelPrefix(StringRef &field) {
  for (StringRef prefix : {"decode.", "backward.", "dq."})
    if (field.consume_front(prefix))
      return prefix;
  return {};
}

/// The fields that have this prefix, without it.
static SmallVector<StringRef> selectFields(StringRef overrides,
                                           StringRef prefix) {
  SmallVector<StringRef> fields;
  for (StringRef field : llvm::split(overrides, ',')) {
    field = field.trim();
    if (takeKernelPrefix(field) == prefix && !field.empty())
      fields.push_back(field);
  }
  return fields;
}

static ScheduleAttr chooseSchedule(AttentionOp op, const Backend &backend,
                                   StringRef overrides, bool decode) {
  return overrideSchedule(!decode && op.getSchedule()
                              ? op.getScheduleAttr()
                              : backend.chooseSchedule(describe(op, decode)),
                          selectFields(overrides, decode ? "decode." : ""),
                          op.getLoc());
}

ScheduleAttr chooseBackwardSchedule(AttentionOp op, const Backend &backend,
                                    StringRef overrides, Streamed streamed,
                                    unsigned sums) {
  Problem problem = describe(op, /*decode=*/false);
  problem.backward = true;
  problem.streamsKeys = streamed == Streamed::Keys;
  problem.sums = sums;
  return overrideSchedule(
      backend.chooseSchedule(problem),
      selectFields(overrides, problem.streamsKeys ? "dq." : "backward."),
      op.getLoc());
}

FailureOr<Schedules> chooseSchedules(AttentionOp op, const Backend &backend,
                                     StringRef overrides) {
  Schedules chosen;
  chosen.prefill = chooseSchedule(op, backend, overrides, /*decode=*/false);
  if (chosen.prefill)
    chosen.decode = chooseSchedule(op, backend, overrides, /*decode=*/true);
  if (!chosen.decode)
    return failure();
  if (backend.getTasks().outnumberQueryTiles) {
    Problem problem = describe(op, /*decode=*/false);
    bool isDefault = chosen.prefill == backend.chooseSchedule(problem);
    problem.needsRegisters = true;
    chosen.shares =
        isDefault ? backend.chooseSchedule(problem) : chosen.prefill;
  } else {
    chosen.packsPrefill = !tellsHeadsApart(op);
  }
  return chosen;
}

} // namespace attn
