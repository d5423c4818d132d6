#include "lib/Inspect/GpuEstimates.h"

#include "dialect/Axes.h"
#include "dialect/GradientOps.h"
#include "dialect/Loads.h"
#include "lib/Inspect/Sass.h"
#include "lib/Target/Backend.h"
#include "lib/Target/CudaToolkit.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/Regex.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

/// Each task goes to the multiprocessor that is free first, and lasts as long
/// as it has tiles to stream.
Lines estimateBalance(Operation *tile, Operation *fused, const Chip &chip,
                      Amounts &amounts) {
  // Counting more would take longer than a person waits.
  constexpr int64_t mostTasks = 1 << 13;
  auto backward = dyn_cast<PartialBackwardOp>(tile);
  Value steps =
      backward ? backward.getSteps() : cast<PartialOp>(tile).getSteps();
  Value heads = backward ? backward.getHeads() : Value();
  auto loop = tile->getParentOfType<scf::ForallOp>();
  Evaluator::Number tasks =
      amounts.numbers.valueOf(loop.getMixedUpperBound().front());
  if (!tasks || *tasks > mostTasks)
    return {};
  SmallVector<double> loads(chip.multiprocessors);
  for (int64_t task : llvm::seq(*tasks)) {
    amounts.numbers.bind(loop.getInductionVar(0), task);
    *llvm::min_element(loads) +=
        amounts.valueOf(steps) * (heads ? amounts.valueOf(heads) : 1);
  }
  double tiles = llvm::sum_of(loads);
  if (std::isnan(tiles) || tiles == 0)
    return {};

  // Q and dO are as wide as K and V.
  bool streamsKeys = !backward || backward.getStreamsKeys();
  auto schedule = tile->getAttrOfType<ScheduleAttr>("schedule");
  double bytes = 0;
  for (unsigned matrix : {kKey, kValue})
    bytes += amounts.sizeOf({tile->getOperand(matrix), kColumns}) *
             amounts.countBytesPerElement(fused, matrix);
  bytes *= streamsKeys ? schedule.getKeyTile() : schedule.getQueryTile();
  return {fmt::format("{} tasks keep {} of {} multiprocessors busy, with a "
                      "balance of {:.2f}",
                      *tasks, loads.size() - llvm::count(loads, 0),
                      loads.size(),
                      tiles / chip.multiprocessors / *llvm::max_element(loads)),
          fmt::format("their blocks read {} of {}", formatBytes(bytes * tiles),
                      streamsKeys ? "K and V" : "Q and dO")};
}

/// Of these kernels alone, which is faster than all that a call may take.
static FailureOr<std::string>
compileToPtx(ArrayRef<gpu::LaunchFuncOp> launches) {
  llvm::StringSet<> wanted;
  for (gpu::LaunchFuncOp launch : launches)
    wanted.insert(launch.getKernelName());
  OwningOpRef<ModuleOp> module =
      launches.front()->getParentOfType<ModuleOp>().clone();
  module->walk<WalkOrder::PreOrder>([&](FunctionOpInterface function) {
    auto kernel = dyn_cast<gpu::GPUFuncOp>(*function);
    if (isa<func::FuncOp>(*function) ||
        (kernel && kernel.isKernel() && !wanted.contains(kernel.getName())))
      function.erase();
    return WalkResult::skip();
  });
  auto pm = PassManager::on<ModuleOp>(module->getContext());
  Backend::of(*module)->addLaunchPasses(pm);
  if (failed(pm.run(*module)))
    return failure();
  return getEmbeddedPtx(*module).str();
}

FailureOr<KernelCode> KernelCode::of(ArrayRef<gpu::LaunchFuncOp> launches,
                                     const Chip &chip) {
  KernelCode code(chip);
  if (launches.empty())
    return code;
  auto omit = [&](StringRef what, StringRef why) {
    code.omission = (what + " are not counted: " + why).str();
    return code;
  };
  constexpr StringLiteral both = "registers and instructions";
  if (!llvm::sys::findProgramByName("ptxas"))
    return omit(both, "the CUDA Toolkit's ptxas is not on the PATH");
  FailureOr<std::string> ptx = compileToPtx(launches);
  if (failed(ptx))
    return failure();
  llvm::Expected<std::string> cubin = assemble(*ptx, chip, &code.log);
  if (!cubin)
    return omit(both, toString(cubin.takeError()));
  if (llvm::Error error = disassemble(*cubin).moveInto(code.sass))
    return omit("instructions", toString(std::move(error)));
  return code;
}

namespace {

/// Of one thread.
struct Registers {
  int count = 0, spilledBytes = 0;
};

} // namespace

static std::optional<Registers> findRegisters(StringRef log, StringRef kernel) {
  static const llvm::Regex usage(
      "([0-9]+) bytes spill stores[^\n]*\n[^\n]*Used ([0-9]+) registers");
  StringRef own =
      log.split(("Function properties for " + kernel + "\n").str()).second;
  SmallVector<StringRef> found;
  Registers registers;
  if (!usage.match(own, &found) ||
      !llvm::to_integer(found[1], registers.spilledBytes) ||
      !llvm::to_integer(found[2], registers.count))
    return std::nullopt;
  return registers;
}

/// By the rules of NVIDIA's occupancy calculator.
static std::string describeOccupancy(const Chip &chip, int64_t threads,
                                     int64_t sharedBytes,
                                     std::optional<Registers> registers) {
  constexpr int64_t reservedBytes = 1024, registersInLane = 512, quarters = 4;
  constexpr int64_t warpSize = 32;
  bool isLarge = chip.capability % 10 == 0 && chip.capability <= 100;
  int64_t mostWarps = isLarge ? 64 : 48;
  int64_t mostBlocks = isLarge ? 32 : chip.capability == 86 ? 16 : 24;
  int64_t warps = llvm::divideCeilSigned(threads, warpSize);
  int64_t blocks = std::min(
      {mostBlocks, mostWarps / warps,
       (chip.sharedBytes + reservedBytes) / (sharedBytes + reservedBytes)});
  if (registers) {
    auto each = static_cast<int64_t>(llvm::alignTo(registers->count, 8));
    blocks = std::min(blocks, registersInLane / each * quarters / warps);
  }
  return fmt::format("a multiprocessor holds {}{} block{}: {} of {} warps",
                     registers ? "" : "at most ", blocks,
                     blocks == 1 ? "" : "s", blocks * warps, mostWarps);
}

Lines KernelCode::describe(gpu::LaunchFuncOp launch, Amounts &amounts) const {
  StringRef name = launch.getKernelName();
  Evaluator &numbers = amounts.numbers;
  Evaluator::Number blocks = numbers.valueOf(launch.getGridSizeX());
  int64_t threads = numbers.valueOf(launch.getBlockSizeX()).value_or(1);
  Value shared = launch.getDynamicSharedMemorySize();
  int64_t sharedBytes = shared ? numbers.valueOf(shared).value_or(0) : 0;
  Lines lines = {fmt::format(
      "{}: {} block{} of {} threads, with {} of shared memory", name.str(),
      blocks ? std::to_string(*blocks) : "?", blocks == 1 ? "" : "s", threads,
      formatBytes(static_cast<double>(sharedBytes)))};

  std::optional<Registers> registers = findRegisters(log, name);
  lines.push_back(describeOccupancy(*chip, threads, sharedBytes, registers));
  if (registers)
    lines.push_back(
        fmt::format("a thread has {} registers, and spills {} bytes",
                    registers->count, registers->spilledBytes));
  if (std::optional<Round> round = findMainLoop(sass, name))
    lines.push_back(fmt::format(
        "the main loop has {} instructions, {:.1f} to each of {} tensor "
        "instructions{}",
        round->instructions,
        static_cast<double>(round->instructions) / round->tensorInstructions,
        round->tensorInstructions,
        round->hasInnerLoops ? ", with each inner loop counted once" : ""));
  return lines;
}

} // namespace attn
