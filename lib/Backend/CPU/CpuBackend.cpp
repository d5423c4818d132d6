#include "lib/Backend/CPU/CpuBackend.h"

#include "attn/Passes.h"
#include "lib/Backend/CPU/Functions.h"
#include "lib/Backend/CPU/Loops/RunTasks.h"
#include "lib/Backend/CPU/Product/Product.h"
#include "lib/Backend/CPU/Recurrence/Chunks.h"
#include "lib/Backend/CPU/Schedules.h"

using namespace mlir;

namespace attn::cpu {
namespace {

class CpuBackend : public Backend {
public:
  explicit CpuBackend(Target target) : Backend(std::move(target)) {}

  llvm::Error checkWidth(StringRef, int64_t) const override {
    return llvm::Error::success();
  }

  std::optional<ChunkShape>
  chooseChunks(const RecurrenceKind &kind) const override {
    return ChunkShape{.chunk = chooseChunk(kind)};
  }

  /// A kernel holds whole heads of a row in order to rotate or append them.
  bool canRotate(int64_t headWidth) const override { return headWidth <= 512; }
  bool canAppend(int64_t headWidth) const override {
    return canRotate(headWidth);
  }
  bool canCompute(LoadRegions op, unsigned operand) const override {
    return isa<ProductOp, AttentionOp>(*op) && operand > 0;
  }
  bool canTransposeInput() const override { return true; }
  bool mixesFactorTypes() const override { return true; }
  bool packsWeights(Value weights) const override {
    return isPackable(weights);
  }

  /// Segments cost half as much again, which few cores would not repay.
  Tasks getTasks() const override {
    return {.areLight = false,
            .countIn32Bits = false,
            .outnumberQueryTiles = false,
            .searchTile = 256,
            .recurrenceTasks = 4,
            .shortestSegment = 2048};
  }

  ScheduleAttr chooseSchedule(const Problem &problem) const override {
    return cpu::chooseSchedule(problem, Simd::of(getTarget()));
  }

  Choices listChoices(ScheduleAttr schedule, bool) const override {
    auto own = dyn_cast<CpuScheduleAttr>(schedule);
    return own ? cpu::listChoices(own, Simd::of(getTarget())) : Choices();
  }

  /// Past three quarters of the default tile of `dots`, `lanes` is faster, as
  /// it needs no shuffles.
  int64_t mostDecodedQueries(ScheduleAttr decode) const override {
    auto own = dyn_cast<CpuScheduleAttr>(decode);
    int64_t tile = decode.getQueryTile();
    return own && own.getKeyLoop() == KeyLoop::Dots ? tile - tile / 4 : tile;
  }

  /// It does not depend on the number of threads, so neither does the result.
  Expr countSplits(Expr tiles, Expr keys, ScheduleAttr) const override {
    constexpr int64_t wantedTasks = 32, fewestKeys = 1024;
    return clamp(wantedTasks / max(tiles, 1), 1, keys / fewestKeys);
  }

  LogicalResult distribute(func::FuncOp function,
                           bool vectorize) const override {
    if (!vectorize) {
      replaceWithRunTasks(function, std::nullopt);
      return success();
    }
    Simd simd = Simd::of(getTarget());
    replaceWithRunTasks(function, simd);
    return expandFunctions(Scope(function->getParentOfType<ModuleOp>()), simd);
  }

  void addTensorPasses(OpPassManager &pm) const override {
    pm.addPass(createPackWeightsPass());
  }
  void addTilePasses(OpPassManager &pm) const override {
    pm.addPass(createLowerCpuPass());
  }
  void addLaunchPasses(OpPassManager &pm) const override {
    pm.addPass(createOutlineTasksPass());
  }

  Launcher getLauncher() const override {
    return {.countThreads = "attn_rt_threads",
            .allocate = "attn_rt_allocate",
            .release = "attn_rt_release"};
  }
};

} // namespace

std::unique_ptr<Backend> createBackend(Target target) {
  return std::make_unique<CpuBackend>(std::move(target));
}

} // namespace attn::cpu
