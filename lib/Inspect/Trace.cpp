#include "lib/Inspect/Trace.h"

#include "dialect/Pointwise.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;

namespace attn {

static void addOps(Block &block, SmallVectorImpl<Operation *> &ops) {
  for (Operation &op : block) {
    ops.push_back(&op);
    if (isa<scf::IfOp>(op))
      for (Region &side : op.getRegions())
        for (Block &inner : side)
          addOps(inner, ops);
  }
}

SmallVector<Operation *> getGraphOps(func::FuncOp function) {
  SmallVector<Operation *> ops;
  addOps(function.front(), ops);
  return ops;
}

/// Makes each op of `copy` point at the op of `graph` that it is in.
static void tagOps(ModuleOp graph, ModuleOp copy) {
  for (auto [function, twin] :
       llvm::zip(graph.getOps<func::FuncOp>(), copy.getOps<func::FuncOp>()))
    for (auto [source, op] :
         llvm::zip(getGraphOps(function), getGraphOps(twin))) {
      auto tag = [source = source](Operation *inner) {
        inner->setLoc(OpaqueLoc::get(source, inner->getLoc()));
      };
      if (isa<scf::IfOp>(op))
        tag(op);
      else
        op->walk(tag);
    }
}

FailureOr<Trace> Trace::run(ModuleOp graph, const PipelineOptions &options,
                            Stage last) {
  Trace trace;
  ScopedDiagnosticHandler handler(graph.getContext(), [&](Diagnostic &note) {
    if (note.getSeverity() != DiagnosticSeverity::Remark)
      return failure();
    trace.remarks.push_back(
        {anchorOf(note.getLocation()), note.str(), Reason::of(note)});
    return success();
  });
  // The functions of a gradient have been through part of fusion already.
  graph.walk([&](Operation *op) {
    if (std::optional<Reason> reason = Reason::of(op))
      trace.remarks.push_back({op, reason->message(), reason});
  });
  OwningOpRef<ModuleOp> module = graph.clone();
  tagOps(graph, *module);
  for (Stage stage : {Stage::Fused, Stage::Tiled, Stage::Vector}) {
    if (stage > last)
      break;
    auto pm = PassManager::on<ModuleOp>(graph.getContext());
    buildPipeline(pm, options, stage, stage);
    if (failed(pm.run(*module)))
      return failure();
    trace.stages[stage] = module->clone();
  }
  return trace;
}

func::FuncOp Trace::at(Stage stage, func::FuncOp function) {
  return stages.at(stage)->lookupSymbol<func::FuncOp>(function.getName());
}

SetVector<Operation *> Trace::sourcesOf(Location place) {
  SetVector<Operation *> sources;
  place->walk([&](Location part) {
    if (auto *source =
            OpaqueLoc::getUnderlyingLocationOrNull<Operation *>(part))
      sources.insert(source);
    return WalkResult::advance();
  });
  return sources;
}

Operation *Trace::anchorOf(Location place) {
  SetVector<Operation *> sources = sourcesOf(place);
  return sources.empty() ? nullptr : sources.front();
}

/// `sources` and the pointwise ops and views between them, which a pass may
/// have moved aside, in the function's order.
static SmallVector<Operation *>
fillGaps(func::FuncOp function, const SetVector<Operation *> &sources) {
  DenseSet<Operation *> after(llvm::from_range, sources), before = after;
  SmallVector<Operation *> ops = getGraphOps(function), between;
  for (Operation *op : ops)
    if (after.contains(op) && computesTensor(op))
      for (Operation *user : op->getUsers())
        if (isPointwise(user) ||
            isa<SplitHeadsOp, ConcatHeadsOp, tensor::ExtractSliceOp>(user))
          after.insert(user);
  for (Operation *op : llvm::reverse(ops))
    if (before.contains(op) && after.contains(op))
      for (Value operand : op->getOperands())
        before.insert(operand.getDefiningOp());
  for (Operation *op : ops)
    if (after.contains(op) && before.contains(op) && computesTensor(op))
      between.push_back(op);
  return between;
}

SmallVector<Trace::Fusion> Trace::getFusions(func::FuncOp function) {
  SmallVector<Fusion> fusions;
  DenseSet<Operation *> ropes;
  // By this stage every other attn op on tensors has become linalg.
  at(Stage::Fused, function).walk([&](Operation *op) {
    if (!isa<AttnDialect>(op->getDialect()) || !computesTensor(op) ||
        op->use_empty())
      return;
    SetVector<Operation *> sources = sourcesOf(op->getLoc());
    if (auto loads = dyn_cast<LoadRegions>(op))
      for (Region &region : loads.getLoadRegions())
        region.walk([&](Operation *inner) {
          if (!inner->hasTrait<OpTrait::ConstantLike>())
            sources.insert_range(sourcesOf(inner->getLoc()));
        });
    // Once a product has rotated, only a view of the rope is left to fuse.
    sources.remove_if([&](Operation *source) {
      return isa<RopeOp>(source) && !ropes.insert(source).second;
    });
    fusions.push_back({op, {llvm::from_range, fillGaps(function, sources)}});
  });
  return fusions;
}

bool computesTensor(Operation *op) {
  return !isa<tensor::EmptyOp, PlaceholderOp>(op) &&
         llvm::any_of(op->getResultTypes(), llvm::IsaPred<TensorType>);
}

} // namespace attn
