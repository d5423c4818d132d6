// Says what fused and what did not, and what one call costs.
#include "dialect/GradientOps.h"
#include "dialect/Loads.h"
#include "dialect/Marks.h"
#include "dialect/Schedules.h"
#include "lib/Inspect/GpuEstimates.h"
#include "lib/Inspect/Inspect.h"
#include "lib/Inspect/Labels.h"
#include "lib/Inspect/Scenario.h"
#include "lib/Inspect/TileMap.h"
#include "lib/Inspect/Trace.h"
#include "lib/Target/KernelABI.h"
#include "lib/Tiling/ChooseSchedule.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/ScopedPrinter.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

/// The names of the ops among `sources`, in the graph's order.
static std::string listOps(func::FuncOp function,
                           const SetVector<Operation *> &sources) {
  llvm::MapVector<StringRef, int> counts;
  for (Operation *op : getGraphOps(function))
    if (sources.contains(op) && computesTensor(op))
      ++counts[op->getName().stripDialect()];
  SmallVector<std::string> items;
  for (auto [name, count] : counts)
    items.push_back(count == 1 ? name.str()
                               : fmt::format("{} × {}", count, name.str()));
  return llvm::join(items, ", ");
}

namespace {

/// Explains one function.
class Explainer : Amounts {
public:
  Explainer(func::FuncOp function, Trace &trace, Evaluator numbers,
            bool drawsTiles)
      : Amounts(std::move(numbers)), function(function),
        fused(trace.at(Stage::Fused, function)), target(*Target::of(fused)),
        trace(trace), drawsTiles(drawsTiles) {}

  FailureOr<std::string> run();

private:
  void addLine(StringRef label, const Twine &content) {
    text += fmt::format("  {:<10}{}\n", label.str(), content.str());
  }
  void addLines(StringRef label, ArrayRef<std::string> lines) {
    for (const std::string &line : lines)
      addLine(std::exchange(label, ""), line);
  }
  void addInputs();
  void addFusion(const Trace::Fusion &fusion);
  void addSaved();
  void addLoads(LoadRegions op);
  void addAttention(AttentionOp op, ScheduleAttr schedule, Operation *kernel);
  void addTiles(const TileMap &tiles);
  void addKernels(Operation *anchor);
  void addUnfused();
  void addMemory();
  SmallVector<Operation *> findScheduled(Operation *anchor);
  void findLaunches(ArrayRef<Trace::Fusion> fusions);

  func::FuncOp function, fused;
  Target target;
  Trace &trace;
  bool drawsTiles;
  SetVector<Operation *> explained;
  /// On a GPU, those of fused ops that this call reaches.
  SmallVector<gpu::LaunchFuncOp> launches;
  std::optional<KernelCode> code;
  std::string text;
};

} // namespace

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

static ScheduleAttr scheduleOf(Operation *op) {
  return op->getAttrOfType<ScheduleAttr>("schedule");
}

/// A kernel holds schedules for calls of different sizes. These are the ops
/// whose schedules these sizes reach.
SmallVector<Operation *> Explainer::findScheduled(Operation *anchor) {
  SmallVector<Operation *> found;
  numbers.walkReached(trace.at(Stage::Tiled, function), [&](Operation *op) {
    // Only a GPU's backward pass has several that always run.
    if (Trace::anchorOf(op->getLoc()) == anchor && scheduleOf(op) &&
        (found.empty() || (target.gpu && isa<PartialBackwardOp>(op))))
      found.push_back(op);
  });
  return found;
}

void Explainer::findLaunches(ArrayRef<Trace::Fusion> fusions) {
  DenseSet<Operation *> anchors;
  for (const Trace::Fusion &fusion : fusions)
    anchors.insert(Trace::anchorOf(fusion.op->getLoc()));
  numbers.walkReached(trace.at(Stage::Vector, function), [&](Operation *op) {
    auto launch = dyn_cast<gpu::LaunchFuncOp>(op);
    if (launch && anchors.contains(Trace::anchorOf(op->getLoc())) &&
        numbers.valueOf(launch.getGridSizeX()) != 0)
      launches.push_back(launch);
  });
}

void Explainer::addKernels(Operation *anchor) {
  for (gpu::LaunchFuncOp launch : launches)
    if (Trace::anchorOf(launch.getLoc()) == anchor) {
      Lines lines = code->describe(launch, *this);
      addLine("kernel", lines.front());
      addLines("estimate", ArrayRef(lines).drop_front());
    }
}

/// The input that `tensor` is, is a view of, or is an update of.
static std::string nameSource(Value tensor, func::FuncOp function) {
  std::string type = llvm::to_string(getElementTypeOrSelf(tensor));
  while (Operation *op = tensor.getDefiningOp()) {
    if (op->hasTrait<OpTrait::ConstantLike>() || op->getNumOperands() == 0)
      return "constant " + type;
    if (auto dps = dyn_cast<DestinationStyleOpInterface>(op);
        dps && !isa<linalg::TransposeOp>(op) && !op->hasAttr(kCacheAttr))
      tensor = dps.getTiedOpOperand(cast<OpResult>(tensor))->get();
    else if (isa<TensorType>(op->getOperand(0).getType()))
      tensor = op->getOperand(0);
    else
      break;
    if (tensor.getDefiningOp<tensor::EmptyOp>())
      break;
  }
  auto input = dyn_cast<BlockArgument>(tensor);
  if (!input || input.getOwner() != &function.front())
    return "temporary " + type;
  return getInputName(function, input.getArgNumber()) + " (" + type + ")";
}

void Explainer::addLoads(LoadRegions op) {
  auto attention = dyn_cast<AttentionOp>(*op);
  Lines lines;
  for (unsigned matrix : llvm::seq(op.countMatrices())) {
    if (attention && attention.getValueInKey() && matrix == kValue) {
      lines.emplace_back("V is K's first columns");
    } else if (op.getLoad(matrix)) {
      Lines sources;
      for (Value tensor :
           SetVector<Value>(llvm::from_range, findSources(op, matrix)))
        sources.push_back(nameSource(tensor, fused));
      std::string name = attention     ? std::string(1, "QKV"[matrix])
                         : matrix == 0 ? "the input"
                                       : fmt::format("weight {}", matrix - 1);
      lines.push_back(fmt::format(
          "{} is computed from {}: {:.3g} bytes to an element", name,
          sources.empty() ? "its coordinates" : llvm::join(sources, ", "),
          countBytesPerElement(op, matrix)));
    }
  }
  addLines("loads", lines);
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
  llvm::Expected<TileMap> tiles =
      schedule ? TileMap::get(op, schedule, numbers)
               : llvm::createStringError("this call reaches no schedule");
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
  if (auto loads = dyn_cast<LoadRegions>(op))
    addLoads(loads);

  SmallVector<Operation *> scheduled = findScheduled(anchor);
  AttentionOp attention = findAttention(op);
  if (attention && target.gpu)
    addLine("facts", spellFacts(attention, target));
  for (Operation *tile : scheduled)
    addLine("schedule", spellSchedule(scheduleOf(tile)));
  if (attention)
    addAttention(attention,
                 scheduled.empty() ? nullptr : scheduleOf(scheduled[0]), op);
  else
    addLine("work", formatWork(countFlop(op), countBytes(op)));
  if (!target.gpu)
    return;
  for (Operation *tile : scheduled)
    if (isa<PartialOp, PartialBackwardOp>(tile))
      addLines("estimate", estimateBalance(tile, op, *target.gpu, *this));
  addKernels(anchor);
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
    if (reason && source && function->isAncestor(source))
      addLine("why",
              describePlace(source->getLoc()) + ": " + reason->message());
  addLine("work", formatWork(flop, bytes));
}

void Explainer::addMemory() {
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
  addLine("scratch", formatBytes(scratch) +
                         (target.gpu ? " of shared memory for each block"
                                     : " for each thread"));
  addLine("temporary", formatBytes(peak) + " at most at one time");
}

FailureOr<std::string> Explainer::run() {
  text = fmt::format("@{} for {}\n", function.getName().str(), target.name());
  addInputs();
  addSaved();
  SmallVector<Trace::Fusion> fusions = trace.getFusions(function);
  if (target.gpu) {
    findLaunches(fusions);
    code = KernelCode::of(launches, *target.gpu);
    if (!code)
      return failure();
    if (!code->omission.empty())
      addLine("note", code->omission);
  }
  for (const Trace::Fusion &fusion : fusions)
    addFusion(fusion);
  addUnfused();
  addMemory();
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
    FailureOr<std::string> part =
        Explainer(function, *trace, std::move(*numbers), drawsTiles).run();
    if (failed(part))
      return failure();
    parts.push_back(*part);
  }
  return llvm::join(parts, "\n");
}

} // namespace attn
