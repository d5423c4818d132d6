#include "lib/Gradient/SavedValues.h"

#include "dialect/ProductOps.h"
#include "dialect/Shapes.h"
#include "lib/Emit/CheckRegions.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Gradient/Rules/Rules.h"
#include "lib/Memory/CarriedTensors.h"
#include "lib/Sizes/Sizes.h"
#include "lib/Target/KernelABI.h"
#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Analysis/TopologicalSortUtils.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace attn {

static std::string findFreeName(std::string name, unsigned count,
                                function_ref<std::string(unsigned)> nameAt) {
  llvm::StringSet<> taken;
  for (unsigned i : llvm::seq(count))
    taken.insert(nameAt(i));
  while (taken.contains(name))
    name += '_';
  return name;
}

Value addArgumentLike(func::FuncOp function, unsigned position,
                      std::string name, Value model) {
  Builder b(model.getLoc(), function.getContext());
  name = findFreeName(name, function.getNumArguments(),
                      [&](unsigned i) { return getInputName(function, i); });
  (void)function.insertArgument(
      position, getCotangentType(model),
      b.getDictionaryAttr({{kNameAttr, b.getStringAttr(name)}}), b.getLoc());
  Value argument = function.getArgument(position);
  // The name goes into a message, in which {} has a meaning.
  llvm::replace(name, '{', '(');
  b.setInsertionPointAfterValue(model);
  for (int64_t i : loopsOf(model)) {
    if (ShapedType::isStatic(shapeOf(model)[i]))
      continue;
    Exprs sizes = {sizeOf(b, {argument, i}), sizeOf(b, {model, i})};
    RequireOp::create(
        b, equal(sizes[0], sizes[1]),
        fmt::format("dimension {} of '{}' is {{}}, but must be {{}}", i, name),
        unwrap(sizes));
  }
  return argument;
}

/// The checks inside an op concern only its own results.
static void eraseUnused(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (op.getNumResults() > 0 && op.use_empty())
      op.erase();
    else if (isa<func::FuncOp, scf::ForOp, scf::IfOp>(op))
      for (Region &region : op.getRegions())
        llvm::for_each(region, eraseUnused);
}

void cleanUp(ModuleOp module) {
  Scope scope(module);
  RewritePatternSet patterns(module.getContext());
  addCarriedSizePatterns(patterns);
  tensor::DimOp::getCanonicalizationPatterns(patterns, module.getContext());
  FrozenRewritePatternSet ofDestinations(std::move(patterns));
  for (bool changed = true; changed;) {
    resolveSizes(scope);
    (void)applyPatternsGreedily(module, ofDestinations, {}, &changed);
  }
  eraseUnused(*module.getBody());
  // A view that is undone is written where its sizes are known, not where it is
  // first used.
  for (auto function : module.getOps<func::FuncOp>())
    if (function.getBody().hasOneBlock())
      sortTopologically(&function.front());
}

/// Whether `tensor` has a number for each pair of tokens.
static bool isQuadratic(Value tensor) {
  auto product = tensor.getDefiningOp<MatmulOp>();
  return tensor.getDefiningOp()->hasAttr(kScoresAttr) ||
         (product &&
          (becomesScores(tensor) ||
           (ShapedType::isStatic(atColumns(shapeOf(product.getLhs()))) &&
            llvm::all_of(shapeOf(tensor).take_back(2),
                         ShapedType::isDynamic))));
}

/// Whether `op` does more than a few operations for each element that it gives.
static bool isCostly(Operation *op) {
  if (auto structured = dyn_cast<linalg::LinalgOp>(op))
    return structured.getNumReductionLoops() > 0;
  return isa<scf::ForOp>(op) || (isa<AttnDialect>(op->getDialect()) &&
                                 !isa<Pointwise, AppendOp, GroupNormOp, MergeOp,
                                      PagedOp, RotateOp, SoftmaxOp>(op));
}

/// Whether `op` computes from `tensor` one of its shape that is no larger.
static bool finishes(Operation *op, Value tensor) {
  if (!isa<Pointwise, RotateOp, linalg::GenericOp>(op) &&
      !isElementwiseOnTensors(op))
    return false;
  Value result = op->getResult(0);
  auto bitsOf = [](Value x) {
    Type element = getElementTypeOrSelf(x);
    return element.isIndex() ? 64 : element.getIntOrFloatBitWidth();
  };
  auto runsAlong = [&](OpOperand &use) {
    auto generic = dyn_cast<linalg::GenericOp>(op);
    return use.get() == tensor &&
           (!generic || generic.getMatchingIndexingMap(&use).isIdentity());
  };
  return (isa<RotateOp>(op) || isPointwise(op)) &&
         shapeOf(result) == shapeOf(tensor) &&
         bitsOf(result) <= bitsOf(tensor) &&
         llvm::any_of(op->getOpOperands(), runsAlong);
}

/// The forward values that the backward pass is to be given, in their order.
static SetVector<Value> chooseSaved(JointFunction joint) {
  Block &body = joint.function.front();
  OperandRange returned = body.getTerminator()->getOperands();
  OperandRange results = returned.take_front(joint.results);
  DenseSet<Operation *> forward;
  for (Value value : findNeeded(results))
    forward.insert(value.getDefiningOp());
  auto isWorthSaving = [&](Value value) {
    Operation *op = value.getDefiningOp();
    return op && forward.contains(op) && isa<TensorType>(value.getType()) &&
           rankOf(value) <= ATTN_MAX_RANK && isCostly(op) &&
           !isQuadratic(value);
  };
  SetVector<Value> needed =
      findNeeded(returned.drop_front(joint.results), isWorthSaving);
  DenseMap<Value, SetVector<Operation *>> readers;
  for (Value value : needed)
    if (value.getDefiningOp() && !isWorthSaving(value))
      for (Value input : findInputs(value.getDefiningOp()))
        readers[input].insert(value.getDefiningOp());

  // What only feeds an epilogue is saved after it, so that the two still fuse.
  auto findLastStep = [&](Value value) {
    while (!llvm::is_contained(returned, value) && readers[value].size() == 1 &&
           forward.contains(readers[value].front()) &&
           finishes(readers[value].front(), value))
      value = readers[value].front()->getResult(0);
    return value;
  };
  DenseSet<Value> chosen;
  for (Value value : llvm::make_filter_range(needed, isWorthSaving))
    chosen.insert(findLastStep(value));
  needed = findNeeded(returned.drop_front(joint.results),
                      [&](Value value) { return chosen.contains(value); });
  SetVector<Value> saved;
  for (Operation &op : body)
    for (Value result : op.getResults())
      if (chosen.contains(result) && needed.contains(result))
        saved.insert(result);
  return saved;
}

/// `result`, and the tensors that it is a view of, as far as one of `saved`.
/// Empty if it comes to none.
static SmallVector<Value> findViewsOf(Value result,
                                      const SetVector<Value> &saved) {
  SmallVector<Value> chain = {result};
  while (!saved.contains(chain.back())) {
    if (!isInvertibleView(chain.back().getDefiningOp()))
      return {};
    chain.push_back(chain.back().getDefiningOp()->getOperand(0));
  }
  return chain;
}

void addResult(func::FuncOp function, Value value, const std::string &name) {
  unsigned count = function.getNumResults();
  auto nameAt = [&](unsigned i) { return getOutputName(function, i); };
  mlir::Builder b(function);
  function.front().getTerminator()->insertOperands(count, value);
  (void)function.insertResult(
      count, value.getType(),
      b.getDictionaryAttr(
          {{kNameAttr, b.getStringAttr(findFreeName(name, count, nameAt))}}));
}

static void eraseResults(func::FuncOp function, unsigned first, unsigned end) {
  BitVector erased(function.getNumResults());
  erased.set(first, end);
  function.front().getTerminator()->eraseOperands(erased);
  (void)function.eraseResults(erased);
}

/// The forward function has checked the data, and reads are safe whatever it
/// holds. A destination that is only overwritten need not be computed.
static void dropForwardWork(func::FuncOp function) {
  function.walk([](Operation *op) {
    if (op->hasAttr(kCheckAttr))
      return op->erase();
    for (OpOperand &use : op->getOpOperands())
      if (isOverwritten(use) && !isa<linalg::CopyOp>(op) &&
          !use.get().getDefiningOp<tensor::EmptyOp>()) {
        Builder b(op->getLoc(), op);
        use.set(createEmptyLike(b, use.get()));
      }
  });
}

/// `argument` is the first of `views`, each of which is a view of the next.
/// Sizes stay those that the other arguments imply, for checks to compare with.
static void replaceViews(ArrayRef<Value> views, Value argument) {
  Builder b(argument.getLoc(), argument.getParentBlock()->getTerminator());
  Operation *reader = nullptr;
  for (Value view : views) {
    if (reader)
      argument = invertView(b, reader, argument);
    view.replaceUsesWithIf(argument, [&](OpOperand &use) {
      return use.getOwner() != reader && !isa<tensor::DimOp>(use.getOwner());
    });
    reader = view.getDefiningOp();
  }
}

static void eraseCotangents(JointFunction joint) {
  func::FuncOp function = joint.function;
  eraseUnused(function.front());
  while (function.getNumArguments() > joint.arguments) {
    SetVector<Operation *> checks;
    getForwardSlice(function.getArguments().back(), &checks);
    for (Operation *op : llvm::reverse(checks))
      op->erase();
    (void)function.eraseArgument(function.getNumArguments() - 1);
  }
}

func::FuncOp splitJoint(JointFunction joint) {
  func::FuncOp forward = joint.function;
  SetVector<Value> saved = chooseSaved(joint);
  Builder b(forward.getLoc(), forward.getContext());
  b.setInsertionPointAfter(forward);
  IRMapping copies;
  auto backward = cast<func::FuncOp>(b.clone(*forward, copies));
  eraseResults(forward, joint.results, forward.getNumResults());
  eraseResults(backward, 0, joint.results);
  dropForwardWork(backward);

  // A saved tensor that a result already shows is not returned a second time.
  unsigned position = joint.arguments;
  Operation *terminator = forward.front().getTerminator();
  for (unsigned i = 0; !saved.empty(); ++i) {
    if (i >= joint.results)
      addResult(forward, saved.front(),
                fmt::format("saved{}", i - joint.results));
    SmallVector<Value> views = findViewsOf(terminator->getOperand(i), saved);
    if (views.empty())
      continue;
    saved.remove(views.back());
    forward.setResultAttr(i, kSavedAttr, b.getUnitAttr());
    for (Value &view : views)
      view = copies.lookup(view);
    replaceViews(views, addArgumentLike(backward, position++,
                                        getOutputName(forward, i), views[0]));
  }
  eraseCotangents(joint);
  return backward;
}

} // namespace attn
