// Says what fused and what did not, and what one call costs.
#include "dialect/Axes.h"
#include "dialect/GradientOps.h"
#include "dialect/Marks.h"
#include "dialect/ProductOps.h"
#include "dialect/RecurrenceOps.h"
#include "dialect/Schedules.h"
#include "lib/Inspect/Inspect.h"
#include "lib/Inspect/Labels.h"
#include "lib/Inspect/Scenario.h"
#include "lib/Inspect/TileMap.h"
#include "lib/Inspect/Trace.h"
#include "lib/Target/KernelABI.h"
#include "lib/Target/Target.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/StringSet.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

/// An amount is NaN where it depends on a number that was not given.
static constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

static std::string formatAmount(double amount, double step,
                                ArrayRef<const char *> units) {
  if (std::isnan(amount))
    return fmt::format("? {}", units.front());
  while (amount >= 999.5 && units.size() > 1) {
    amount /= step;
    units = units.drop_front();
  }
  return fmt::format("{:.3g} {}", amount, units.front());
}

static std::string formatBytes(double bytes) {
  return formatAmount(bytes, 1024, {"B", "KiB", "MiB", "GiB", "TiB"});
}

static std::string formatWork(double flop, double bytes) {
  return formatAmount(flop, 1000,
                      {"FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"}) +
         ", " + formatBytes(bytes) + " read and written";
}

/// The names of the ops among `sources`, in the graph's order.
static std::string listOps(func::FuncOp function,
                           const SetVector<Operation *> &sources) {
  llvm::MapVector<StringRef, int> counts;
  for (Operation &op : function.front())
    if (sources.contains(&op) && computesTensor(&op))
      ++counts[op.getName().stripDialect()];
  SmallVector<std::string> items;
  for (auto [name, count] : counts)
    items.push_back(count == 1 ? name.str()
                               : fmt::format("{} × {}", count, name.str()));
  return llvm::join(items, ", ");
}

namespace {

/// Explains one function.
class Explainer {
public:
  Explainer(func::FuncOp function, Trace &trace, Evaluator numbers,
            bool drawsTiles)
      : function(function), fused(trace.at(Stage::Fused, function)),
        trace(trace), numbers(std::move(numbers)), drawsTiles(drawsTiles) {}

  std::string run(const Target &target);

private:
  void addLine(StringRef label, const Twine &content) {
    text += fmt::format("  {:<10}{}\n", label.str(), content.str());
  }
  void addInputs();
  void addFusion(const Trace::Fusion &fusion);
  void addSaved();
  void addAttention(AttentionOp op, ScheduleAttr schedule, Operation *kernel);
  void addTiles(const TileMap &tiles);
  void addUnfused();
  void addMemory(bool onGpu);
  void addBalance(PartialOp op, const Chip &chip);
  Operation *findScheduled(Operation *anchor);
  double valueOf(Value size) {
    Evaluator::Number number = numbers.valueOf(size);
    return number ? static_cast<double>(*number) : kUnknown;
  }
  double sizeOf(Extent extent) {
    Evaluator::Number number = numbers.sizeOf(extent);
    return number ? static_cast<double>(*number) : kUnknown;
  }
  double elementsOf(Value shaped);
  double bytesOf(Value shaped) {
    double each = DataLayout().getTypeSize(getElementTypeOrSelf(shaped));
    return elementsOf(shaped) * each;
  }
  double countBytes(Operation *op);
  double countFlop(Operation *op);

  func::FuncOp function, fused;
  Trace &trace;
  Evaluator numbers;
  bool drawsTiles;
  SetVector<Operation *> explained;
  std::string text;
};

} // namespace

double Explainer::elementsOf(Value shaped) {
  double count = 1;
  for (int64_t axis : llvm::seq(std::ssize(shapeOf(shaped))))
    count *= sizeOf({shaped, axis});
  return count;
}

/// Each tensor that `op` reads or writes counts once.
double Explainer::countBytes(Operation *op) {
  SetVector<Value> tensors(op->result_begin(), op->result_end());
  auto dps = dyn_cast<DestinationStyleOpInterface>(op);
  for (OpOperand &use : op->getOpOperands())
    if (!dps || !dps.isDpsInit(&use))
      tensors.insert(use.get());
  double bytes = 0;
  for (Value tensor : tensors)
    if (isa<TensorType>(tensor.getType()))
      bytes += bytesOf(tensor);
  return bytes;
}

double Explainer::countFlop(Operation *op) {
  if (auto product = dyn_cast<ProductOp>(op)) {
    double sums = 0;
    for (auto [i, output] : llvm::enumerate(product.getOutputs()))
      sums += product.isCache(i)
                  ? elementsOf(output) * sizeOf({product.getInput(), kRows}) /
                        std::max<double>(sizeOf({output, kRows}), 1)
                  : elementsOf(output);
    return 2 * sums * sizeOf(product.getDepth());
  }
  if (auto convolution = dyn_cast<ConvolveOp>(op))
    return 2 * elementsOf(convolution.getOutput()) *
           sizeOf({convolution.getWeight(), 1});
  // Each row of the output reads a state, and each of V updates one.
  if (auto recurrence = dyn_cast<LinearAttentionOp>(op)) {
    auto layout = recurrence.getKeyLayout();
    double reads =
        recurrence.getOutput() ? elementsOf(recurrence.getOutput()) : 0;
    double updates =
        elementsOf(recurrence.getValue()) * (recurrence.getDelta() ? 2 : 1);
    return 2 * (reads + updates) *
           sizeOf({recurrence.getKey(), layout ? layout->back() : kColumns});
  }
  auto linalg = dyn_cast<linalg::LinalgOp>(op);
  if (!linalg)
    return 0;
  double flop = llvm::count_if(*linalg.getBlock(), [](Operation &scalar) {
    return scalar.hasTrait<OpTrait::Elementwise>() &&
           isa<FloatType>(scalar.getResult(0).getType()) &&
           !isa<CastOpInterface, arith::SelectOp>(scalar);
  });
  for (unsigned loop : llvm::seq(linalg.getNumLoops())) {
    Value operand;
    unsigned axis = 0;
    if (succeeded(linalg.mapIterationSpaceDimToOperandDim(loop, operand, axis)))
      flop *= sizeOf({operand, axis});
  }
  return flop;
}

void Explainer::addInputs() {
  constexpr size_t kMostShown = 8;
  SmallVector<std::string> items;
  for (BlockArgument input : fused.getArguments()) {
    std::string name = getInputName(fused, input.getArgNumber());
    if (auto tensor = dyn_cast<RankedTensorType>(input.getType())) {
      auto sizes = llvm::map_range(llvm::seq(tensor.getRank()), [&](int64_t i) {
        return std::to_string(*numbers.sizeOf({input, i}));
      });
      items.push_back(name + "=" + llvm::join(sizes, "x"));
    } else if (Evaluator::Number number = numbers.valueOf(input)) {
      items.push_back(name + "=" + std::to_string(*number));
    }
  }
  if (size_t more = items.size() - kMostShown; items.size() > kMostShown) {
    items.resize(kMostShown);
    items.push_back(fmt::format("and {} more", more));
  }
  addLine("inputs", llvm::join(items, ", "));
}

void Explainer::addSaved() {
  SmallVector<std::string> names;
  double bytes = 0;
  for (auto [i, result] : llvm::enumerate(fused.front().back().getOperands()))
    if (fused.getResultAttr(i, kSavedAttr)) {
      names.push_back(getOutputName(fused, i));
      bytes += bytesOf(result);
    }
  if (!names.empty())
    addLine("saved", llvm::join(names, ", ") + ": " + formatBytes(bytes));
}

/// A kernel holds schedules for calls of different sizes. This is the op whose
/// schedule these sizes reach.
Operation *Explainer::findScheduled(Operation *anchor) {
  Operation *found = nullptr;
  numbers.walkReached(trace.at(Stage::Tiled, function), [&](Operation *op) {
    if (!found && Trace::anchorOf(op->getLoc()) == anchor &&
        op->hasAttrOfType<ScheduleAttr>("schedule"))
      found = op;
  });
  return found;
}

/// An estimate, in which each task goes to the multiprocessor that is free
/// first, and lasts as long as it has tiles of keys.
void Explainer::addBalance(PartialOp op, const Chip &chip) {
  // Counting more would take longer than a person waits.
  constexpr int64_t mostTasks = 1 << 13;
  auto loop = op->getParentOfType<scf::ForallOp>();
  Evaluator::Number tasks = numbers.valueOf(loop.getMixedUpperBound().front());
  if (!tasks || *tasks > mostTasks)
    return;
  SmallVector<double> loads(chip.multiprocessors);
  for (int64_t task : llvm::seq(*tasks)) {
    numbers.bind(loop.getInductionVar(0), task);
    *llvm::min_element(loads) += valueOf(op.getSteps());
  }
  double keyTiles = llvm::sum_of(loads);
  if (std::isnan(keyTiles) || keyTiles == 0)
    return;
  double tileBytes =
      (sizeOf({op.getKey(), kColumns}) + sizeOf({op.getValue(), kColumns})) *
      op.getKey().getType().getElementTypeBitWidth() / 8 *
      op.getSchedule().getKeyTile();
  addLine(
      "estimate",
      fmt::format("{} tasks keep {} of {} multiprocessors busy, with a "
                  "balance of {:.2f}",
                  *tasks, loads.size() - llvm::count(loads, 0), loads.size(),
                  keyTiles / chip.multiprocessors / *llvm::max_element(loads)));
  addLine("", formatBytes(tileBytes * keyTiles) +
                  " of K and V go to shared memory");
}

void Explainer::addTiles(const TileMap &tiles) {
  addLine("tiles",
          fmt::format("{} full (#), {} partial (+), {} skipped (.){}",
                      tiles.full, tiles.partial, tiles.skipped,
                      tiles.isTested ? "; the data may change a partial "
                                       "tile to either"
                                     : ""));
  if (!drawsTiles || tiles.picture.empty())
    return;
  addLine("", fmt::format("each mark is {} queries down by {} keys across",
                          tiles.cellQueries, tiles.cellKeys));
  for (const std::string &row : tiles.picture)
    addLine("", row);
}

/// `kernel` is `op`, or its backward pass.
void Explainer::addAttention(AttentionOp op, ScheduleAttr schedule,
                             Operation *kernel) {
  Builder b(op.getLoc(), op);
  AttentionSizes sizes(b, op);
  // The products that run along each of the two widths.
  int ofKeys = 1, ofValues = 1;
  if (auto backward = dyn_cast<AttentionBackwardOp>(kernel)) {
    ofKeys += (backward.getQueryGradient() != nullptr) +
              (backward.getKeyGradient() != nullptr);
    ofValues += backward.getValueGradient() != nullptr;
  }
  double perScore =
      2 * valueOf(sizes.matrices) *
      (ofKeys * valueOf(sizes.keyWidth) + ofValues * valueOf(sizes.valueWidth));
  llvm::Expected<TileMap> tiles = TileMap::get(op, schedule, numbers);
  double scores =
      tiles ? tiles->scores : valueOf(sizes.queries) * valueOf(sizes.keys);
  addLine("work", (tiles && !tiles->isTested ? "" : "at most ") +
                      formatWork(perScore * scores, countBytes(kernel)));
  if (tiles)
    addTiles(*tiles);
  else
    addLine("tiles", "not counted: " + toString(tiles.takeError()));
}

void Explainer::addFusion(const Trace::Fusion &fusion) {
  Operation *op = fusion.op;
  Operation *anchor = Trace::anchorOf(op->getLoc());
  std::string place = describePlace(op->getLoc());
  text += fmt::format("\nfused {}{}\n", op->getName().stripDialect().str(),
                      place.empty() ? "" : " at " + place);
  addLine("ops", listOps(function, fusion.members));
  explained.insert_range(fusion.members);
  llvm::StringSet<> notes;
  for (const Trace::Remark &remark : trace.getRemarks())
    if (remark.source == anchor && !remark.reason &&
        notes.insert(remark.text).second)
      addLine("note", remark.text);

  Operation *scheduled = findScheduled(anchor);
  ScheduleAttr schedule =
      scheduled ? scheduled->getAttrOfType<ScheduleAttr>("schedule") : nullptr;
  if (schedule)
    addLine("schedule", spellSchedule(schedule));
  if (AttentionOp attention = schedule ? findAttention(op) : nullptr)
    addAttention(attention, schedule, op);
  else
    addLine("work", formatWork(countFlop(op), countBytes(op)));
  if (auto partial = dyn_cast_if_present<PartialOp>(scheduled))
    if (const Chip *chip = Target::of(partial)->gpu)
      addBalance(partial, *chip);
}

void Explainer::addUnfused() {
  SetVector<Operation *> sources;
  double flop = 0, bytes = 0;
  fused.walk([&](linalg::LinalgOp op) {
    sources.insert_range(Trace::sourcesOf(op.getLoc()));
    // A cache that is updated in place is not copied.
    if (op->hasAttr(kCacheAttr))
      return;
    flop += countFlop(op);
    bytes += countBytes(op);
  });
  if (sources.empty())
    return;
  text += "\nnot fused\n";
  SetVector<Operation *> shared = sources;
  sources.set_subtract(explained);
  shared.set_subtract(sources);
  if (!sources.empty())
    addLine("ops", listOps(function, sources));
  if (!shared.empty())
    addLine("in part", listOps(function, shared));
  for (const auto &[source, remark, reason] : trace.getRemarks())
    if (reason && source && source->getParentOp() == function)
      addLine("why",
              describePlace(source->getLoc()) + ": " + reason->message());
  addLine("work", formatWork(flop, bytes));
}

void Explainer::addMemory(bool onGpu) {
  auto keepLarger = [](double &most, double amount) {
    most = std::isnan(amount) ? amount : std::max(most, amount);
  };
  double live = 0, peak = 0, scratch = 0;
  DenseMap<Operation *, double> ofLoops;
  numbers.walkReached(trace.at(Stage::Vector, function), [&](Operation *op) {
    if (auto launch = dyn_cast<gpu::LaunchFuncOp>(op))
      if (Value bytes = launch.getDynamicSharedMemorySize())
        keepLarger(scratch, valueOf(bytes));
    if (isa<memref::DeallocOp>(op))
      live -= bytesOf(op->getOperand(0));
    if (!isa<memref::AllocOp>(op))
      return;
    double bytes = bytesOf(op->getResult(0));
    if (auto loop = op->getParentOfType<scf::ForallOp>())
      keepLarger(scratch, ofLoops[loop] += bytes);
    else
      keepLarger(peak, live += bytes);
  });
  text += "\nmemory\n";
  addLine("scratch",
          formatBytes(scratch) + (onGpu ? " of shared memory for each block"
                                        : " for each thread"));
  addLine("temporary", formatBytes(peak) + " at most at one time");
}

std::string Explainer::run(const Target &target) {
  text = fmt::format("@{} for {}\n", function.getName().str(), target.name());
  addInputs();
  addSaved();
  for (const Trace::Fusion &fusion : trace.getFusions(function))
    addFusion(fusion);
  addUnfused();
  addMemory(target.gpu != nullptr);
  return text;
}

FailureOr<std::string> explainGraph(ModuleOp graph,
                                    const PipelineOptions &options,
                                    const Question &question) {
  FailureOr<Trace> trace = Trace::run(graph, options, Stage::Vector);
  if (failed(trace))
    return failure();
  SmallVector<std::string> parts;
  for (auto function : graph.getOps<func::FuncOp>()) {
    func::FuncOp fused = trace->at(Stage::Fused, function);
    FailureOr<Evaluator> numbers = chooseSizes(fused, question);
    if (failed(numbers))
      return failure();
    bool drawsTiles = !question.lengths.empty() || !question.inputs.empty();
    parts.push_back(Explainer(function, *trace, std::move(*numbers), drawsTiles)
                        .run(*Target::of(fused)));
  }
  return llvm::join(parts, "\n");
}

} // namespace attn
