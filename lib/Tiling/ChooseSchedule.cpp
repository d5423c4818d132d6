#include "lib/Tiling/ChooseSchedule.h"

#include "dialect/Schedules.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Tiling/ScheduleTable.h"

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

std::string spellFacts(AttentionOp op, const Target &target) {
  return spellFacts(describe(op, /*decode=*/false), target);
}

namespace {

/// The fields that bear on one attention.
class Overrides {
public:
  Overrides(AttentionOp op, const Backend &backend, StringRef text)
      : backend(backend), loc(op.getLoc()) {
    for (StringRef item : llvm::split(text, ',')) {
      std::optional<TableEntry> entry = TableEntry::parse(item);
      if (!entry)
        plain.push_back(item.trim());
      else if (entry->serves(describe(op, false), backend.getTarget()))
        tuned.append(entry->fields);
    }
  }

  /// Each of these two gives null after an error.
  ScheduleAttr getDefault(const Problem &problem, StringRef prefix) const {
    return change(backend.chooseSchedule(problem), tuned, prefix);
  }
  ScheduleAttr apply(ScheduleAttr schedule, StringRef prefix) const {
    return change(schedule, plain, prefix);
  }
  ScheduleAttr choose(const Problem &problem, StringRef prefix) const {
    return apply(getDefault(problem, prefix), prefix);
  }

private:
  ScheduleAttr change(ScheduleAttr schedule, ArrayRef<StringRef> fields,
                      StringRef prefix) const {
    SmallVector<StringRef> own;
    for (StringRef field : fields)
      if (takeKernelPrefix(field) == prefix && !field.empty())
        own.push_back(field);
    return schedule ? overrideSchedule(schedule, own, loc) : nullptr;
  }

  const Backend &backend;
  Location loc;
  SmallVector<StringRef> plain, tuned;
};

} // namespace

ScheduleAttr chooseBackwardSchedule(AttentionOp op, const Backend &backend,
                                    StringRef overrides, Streamed streamed,
                                    unsigned sums) {
  Problem problem = describe(op, /*decode=*/false);
  problem.backward = true;
  problem.streamsKeys = streamed == Streamed::Keys;
  problem.sums = sums;
  return Overrides(op, backend, overrides)
      .choose(problem, problem.streamsKeys ? "dq." : "backward.");
}

FailureOr<Schedules> chooseSchedules(AttentionOp op, const Backend &backend,
                                     StringRef overrides) {
  Overrides fields(op, backend, overrides);
  Problem problem = describe(op, /*decode=*/false);
  ScheduleAttr usual = fields.getDefault(problem, "");
  Schedules chosen;
  chosen.prefill =
      fields.apply(op.getSchedule() ? op.getScheduleAttr() : usual, "");
  if (chosen.prefill)
    chosen.decode = fields.choose(describe(op, /*decode=*/true), "decode.");
  if (!chosen.decode)
    return failure();
  if (!backend.getTasks().outnumberQueryTiles) {
    chosen.packsPrefill = !tellsHeadsApart(op);
    return chosen;
  }
  problem.needsRegisters = true;
  chosen.shares = chosen.prefill == usual
                      ? fields.choose(problem, "shares.")
                      : fields.apply(chosen.prefill, "shares.");
  if (!chosen.shares)
    return failure();
  return chosen;
}

} // namespace attn
