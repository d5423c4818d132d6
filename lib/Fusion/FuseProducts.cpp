// Makes an attn.product of each attn.matmul that no attention has taken.

#include "dialect/AppendOp.h"
#include "dialect/Axes.h"
#include "dialect/ProductOps.h"
#include "dialect/ScoreRegions.h"
#include "dialect/Shapes.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/Epilogue.h"
#include "lib/Sizes/Sizes.h"
#include "lib/Sizes/Views.h"
#include "lib/Target/Backend.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace attn {
#define GEN_PASS_DEF_FUSEPRODUCTSPASS
#include "attn/Passes.h.inc"

/// Keeps the epilogues' code in proportion to the product's.
static constexpr unsigned kMaxOutputs = 8;

static bool isStorable(Value tensor) {
  return isa<Float16Type, BFloat16Type, Float32Type>(
      getElementTypeOrSelf(tensor));
}

/// Whether the target has a kernel for the product.
static bool hasKernel(MatmulOp op) {
  // Weights of a softmax must leave out the NaNs that they mask.
  return isStorable(op) && !SoftmaxOp::findBehind(op.getLhs()) &&
         llvm::all_of(op->getOperands(), isStorable);
}

/// Kernels widen their factors as they load them.
static Value skipWidening(Value factor) {
  auto widening = factor.getDefiningOp<arith::ExtFOp>();
  return widening ? widening.getIn() : factor;
}

/// The matrices of which `factor` holds the transposes, if there are any.
static Value findTransposed(Value factor) {
  auto transpose = factor.getDefiningOp<linalg::TransposeOp>();
  if (!transpose)
    return {};
  auto order = llvm::to_vector(transpose.getPermutation());
  std::swap(atRows(order), atColumns(order));
  return llvm::is_sorted(order) ? skipWidening(transpose.getInput()) : Value();
}

static int64_t getHeadWidth(RotateOp op) {
  return op.getHeadWidth() ? op.getHeadWidthAttr().getInt()
                           : op.getType().getShape().back();
}

static RotateOp findRotation(Value tensor, const Backend &backend) {
  SmallVector<OpOperand *> uses = findReads(tensor);
  auto op =
      uses.size() == 1 ? dyn_cast<RotateOp>(uses[0]->getOwner()) : nullptr;
  if (!op || op.getInput() != tensor ||
      op->getBlock() != tensor.getParentBlock() || getComputeType(op).isF64())
    return {};
  int64_t headWidth = getHeadWidth(op);
  return headWidth > 0 && backend.canRotate(headWidth) ? op : nullptr;
}

/// Whether an epilogue should compute a side input rather than read it.
static bool isWorthInlining(Operation *op, Value output) {
  if (isa<linalg::TransposeOp>(op))
    return false;
  auto linalg = dyn_cast<linalg::LinalgOp>(op);
  bool computes = linalg ? !llvm::hasSingleElement(*linalg.getBlock())
                         : op->getNumRegions() != 0 ||
                               isElementwiseOnTensors(op) ||
                               isa<AttnDialect>(op->getDialect());
  Value result = op->getResult(0);
  return !computes ||
         (shapeOf(result) == shapeOf(output) && !getComputeType(op).isF64() &&
          findReads(result).size() == 1);
}

static void simplifyEpilogues(ProductOp op) {
  IRRewriter rewriter(op.getContext());
  DominanceInfo dominance;
  (void)applyPatternsGreedily(op, RewritePatternSet(op.getContext()));
  eliminateCommonSubExpressions(rewriter, dominance, op);
}

static void widenToMatch(Builder &b, Value &lhs, Value &rhs) {
  if (getElementTypeOrSelf(lhs) == getElementTypeOrSelf(rhs))
    return;
  for (Value *factor : {&lhs, &rhs})
    if (auto type = cast<ShapedType>(factor->getType());
        !type.getElementType().isF32())
      *factor = arith::ExtFOp::create(b, type.clone(b.getF32Type()), *factor);
}

static ProductOp fuse(MatmulOp matmul, const Backend &backend) {
  PatternRewriter rewriter(matmul.getContext());
  while (succeeded(MatmulOp::canonicalize(matmul, rewriter))) {
  }
  SmallVector<Operation *> members = {matmul};
  for (const EpilogueStep &step :
       findEpilogue(View(matmul), EpilogueReach::Elements))
    members.push_back(step.op);
  Value last = members.back()->getResult(0);
  RotateOp rotate = findRotation(last, backend);
  Value replaced = rotate ? rotate.getResult() : last;
  Builder b(matmul.getLoc(), replaced.getDefiningOp());

  Region epilogue;
  Scalarizer scalarizer(b, epilogue, matmul, matmul.getType().getRank());
  scalarizer.inlines = [&](Operation *op) {
    return llvm::is_contained(members, op) || isWorthInlining(op, last);
  };
  scalarizer.yield(last);

  ReifiedRankedShapedTypeDims shapes;
  (void)reifyResultShapes(b, matmul, shapes);
  Value empty = createEmpty(
      b, last.getType(),
      wrap(b, getValueOrCreateConstantIndexOp(b, b.getLoc(), shapes.front())));
  Value lhs = skipWidening(matmul.getLhs()),
        rhs = skipWidening(matmul.getRhs());
  if (!backend.mixesFactorTypes())
    widenToMatch(b, lhs, rhs);
  Value transposed =
      backend.canTransposeInput() ? findTransposed(lhs) : Value();
  auto op = ProductOp::create(b, transposed ? transposed : lhs, ValueRange(rhs),
                              scalarizer.getCaptures(), ValueRange(empty));
  op.setTransposeInput(transposed != nullptr);
  op.setTransposeWeights(matmul.getTransposeRhs());
  op.setMayRoundInput(matmul->hasAttr(kMayRoundInputAttr));
  op.setInputIsBytes(matmul->hasAttr(kInputIsBytesAttr));
  if (rotate) {
    op.getRotationMutable().assign(rotate.getTable());
    op.setPairing(rotate.getPairing());
    op.setHeadWidths(ArrayRef<int64_t>(getHeadWidth(rotate)));
  }
  if (members.size() > 1) {
    op.getEpilogues()[0].takeBody(epilogue);
    widenFloats(op.getEpilogues()[0], b.getF32Type());
    simplifyEpilogues(op);
  }
  recordSources(op, replaced);
  replaced.replaceAllUsesWith(op.getResult(0));
  return op;
}

static bool canMerge(ProductOp first, ProductOp second,
                     const Backend &backend) {
  Value lhs = first.getWeights()[0], rhs = second.getWeights()[0];
  if (first.getInput() != second.getInput() ||
      first->getBlock() != second->getBlock() || first.getPacked() ||
      second.getPacked() || first.getNumResults() == 0 ||
      first.getNumResults() + second.getNumResults() > kMaxOutputs ||
      first.getPositions() || second.getPositions() || first.hasLoads() ||
      second.hasLoads() ||
      first.getMayRoundInput() != second.getMayRoundInput() ||
      first.getInputIsBytes() != second.getInputIsBytes() ||
      first.getTransposeInput() != second.getTransposeInput() ||
      first.getTransposeWeights() != second.getTransposeWeights() ||
      shapeOf(lhs).size() != 2 || shapeOf(rhs).size() != 2 ||
      getElementTypeOrSelf(lhs) != getElementTypeOrSelf(rhs) ||
      backend.packsWeights(lhs) != backend.packsWeights(rhs))
    return false;
  if (!first.getRotation() || !second.getRotation())
    return true;
  return first.getRotation() == second.getRotation() &&
         first.getPairing() == second.getPairing() &&
         *llvm::max_element(*first.getHeadWidths()) ==
             *llvm::max_element(*second.getHeadWidths());
}

/// The ops after `first`, up to and with `last`, that depend on it.
static SetVector<Operation *> findDependents(Operation *first,
                                             Operation *last) {
  SetVector<Operation *> dependents;
  for (Operation *op = first; op != last;) {
    op = op->getNextNode();
    op->walk([&](Operation *inner) {
      for (Value operand : inner->getOperands())
        if (Operation *producer = operand.getDefiningOp();
            producer == first || dependents.contains(producer))
          dependents.insert(op);
    });
  }
  return dependents;
}

/// Makes `merged` one product in place of both, if neither needs the other.
static bool tryMerge(ProductOp &merged, ProductOp second,
                     const Backend &backend) {
  ProductOp first = merged;
  if (!canMerge(first, second, backend))
    return false;
  Operation *earlier = first, *later = second;
  if (later->isBeforeInBlock(earlier))
    std::swap(earlier, later);
  SetVector<Operation *> dependents = findDependents(earlier, later);
  if (dependents.contains(later) ||
      !llvm::all_of(dependents, isMemoryEffectFree))
    return false;

  SmallVector<Value> weights, captures, outputs;
  SmallVector<int64_t> headWidths;
  SmallVector<Region *> epilogues;
  for (ProductOp part : {first, second}) {
    llvm::append_range(weights, part.getWeights());
    llvm::append_range(captures, part.getCaptures());
    llvm::append_range(outputs, part.getOutputs());
    for (auto [i, epilogue] : llvm::enumerate(part.getEpilogues())) {
      headWidths.push_back(part.getHeadWidth(i));
      epilogues.push_back(&epilogue);
    }
  }
  Builder b(
      FusedLoc::get(first.getContext(), {first.getLoc(), second.getLoc()}),
      later);
  auto op = ProductOp::create(b, first.getInput(), weights, captures, outputs);
  op.setTransposeInput(first.getTransposeInput());
  op.setTransposeWeights(first.getTransposeWeights());
  op.setMayRoundInput(first.getMayRoundInput());
  op.setInputIsBytes(first.getInputIsBytes());
  if (ProductOp rotating = first.getRotation() ? first : second;
      rotating.getRotation()) {
    op.getRotationMutable().assign(rotating.getRotation());
    op.setPairing(rotating.getPairing());
    op.setHeadWidths(headWidths);
  }

  // Each epilogue also takes the other product's captures.
  for (auto [i, epilogue] : llvm::enumerate(epilogues)) {
    bool isFirst = i < first.getNumResults();
    unsigned at = 1 + op.getRank() + (isFirst ? first.getCaptures().size() : 0);
    if (!epilogue->empty())
      for (Value capture : (isFirst ? second : first).getCaptures())
        epilogue->insertArgument(at++, typeInRegion(capture), capture.getLoc());
    op.getEpilogues()[i].takeBody(*epilogue);
  }
  for (Operation *dependent : dependents)
    dependent->moveBefore(later);
  first.replaceAllUsesWith(op.getResults().take_front(first.getNumResults()));
  second.replaceAllUsesWith(op.getResults().take_back(second.getNumResults()));
  first.erase();
  second.erase();
  merged = op;
  return true;
}

/// The result of a product whose heads `append` alone reads, if there is one.
/// `views` gains the ops between the two, from the last to the first.
static OpResult findProjection(AppendOp append,
                               SmallVector<Operation *> &views) {
  std::optional<ViewWalker> walker = ViewWalker(append.getRows());
  for (; walker && walker->getTensor().hasOneUse(); walker = walker->up()) {
    Operation *op = walker->getTensor().getDefiningOp();
    if (!isa_and_present<ProductOp>(op)) {
      views.push_back(op);
      continue;
    }
    int64_t rank = append.getType().getRank();
    SmallVector<ReassociationIndices> axes;
    for (int64_t i = 0; i < rank + kHeads; ++i)
      axes.push_back({i});
    axes.append({{rank + kRows}, {rank + kHeads, rank + kColumns}});
    if (walker->getAxes() == axes)
      return cast<OpResult>(walker->getTensor());
    break;
  }
  return {};
}

static bool canAppend(ProductOp op, unsigned output, AppendOp append,
                      const Backend &backend) {
  ArrayRef<int64_t> cache = shapeOf(append.getCache());
  int64_t width = atColumns(cache), rotated = op.getHeadWidth(output);
  return !append.getTable() && atHeads(cache) > 0 && width > 0 &&
         backend.canAppend(width) && (rotated == 0 || width % rotated == 0) &&
         !op.getTransposeInput() && shapeOf(op.getWeights()[0]).size() == 2 &&
         rankOf(append.getPositions()) <= op.getRank() - 2 &&
         op->getBlock() == append->getBlock() &&
         (!op.getPositions() || op.getPositions() == append.getPositions());
}

/// Lets a product store its rows in the cache. It moves down to `append`, and
/// so behind the checks of the positions.
static void tryAppend(AppendOp append, const Backend &backend) {
  SmallVector<Operation *> views;
  OpResult result = findProjection(append, views);
  if (!result)
    return;
  auto op = cast<ProductOp>(result.getOwner());
  if (!canAppend(op, result.getResultNumber(), append, backend))
    return;
  SetVector<Operation *> dependents = findDependents(op, append);
  auto dependsOnProduct = [&](Value value) {
    Operation *producer = value.getDefiningOp();
    return producer == op || dependents.contains(producer);
  };
  if (dependsOnProduct(append.getCache()) ||
      dependsOnProduct(append.getPositions()) ||
      !llvm::all_of(dependents, isMemoryEffectFree))
    return;

  Builder b(append.getLoc(), append);
  op.getOutputsMutable()[result.getResultNumber()].set(
      makeCacheWritable(b, append.getCache()));
  op.getPositionsMutable().assign(append.getPositions());
  result.setType(append.getType());
  op->moveBefore(append);
  for (Operation *dependent : dependents.getArrayRef().drop_back())
    dependent->moveBefore(append);
  append.getResult().replaceAllUsesWith(result);
  append.erase();
  for (Operation *view : views)
    view->erase();
}

static void fuseProducts(Scope &scope, const Backend &backend) {
  SmallVector<MatmulOp> matmuls;
  scope.getModule().walk([&](MatmulOp op) {
    if (hasKernel(op))
      matmuls.push_back(op);
  });
  if (matmuls.empty())
    return;
  DenseMap<Operation *, size_t> order;
  for (auto [i, op] : llvm::enumerate(matmuls))
    order[fuse(op, backend)] = i;
  resolveSizes(scope);

  SmallVector<ProductOp> products;
  scope.getModule().walk([&](ProductOp op) { products.push_back(op); });
  // An epilogue moves a product down, but outputs keep the graph's order.
  llvm::sort(products, [&](ProductOp lhs, ProductOp rhs) {
    return order.lookup(lhs) < order.lookup(rhs);
  });
  DenseMap<Value, SmallVector<ProductOp>> byInput;
  for (ProductOp op : products) {
    SmallVector<ProductOp> &siblings = byInput[op.getInput()];
    if (llvm::none_of(siblings, [&](ProductOp &sibling) {
          return tryMerge(sibling, op, backend);
        }))
      siblings.push_back(op);
  }

  // In someone else's module, the outputs of a product are new buffers.
  if (!scope.isStandalone())
    return;
  SmallVector<AppendOp> appends;
  scope.getModule().walk([&](AppendOp op) { appends.push_back(op); });
  for (AppendOp append : appends)
    tryAppend(append, backend);
  scope.eraseUnused();
}

namespace {

struct FuseProductsPass : impl::FuseProductsPassBase<FuseProductsPass> {
  void runOnOperation() override {
    std::unique_ptr<Backend> backend = Backend::of(getOperation());
    if (!backend)
      return signalPassFailure();
    Scope scope(getOperation());
    fuseProducts(scope, *backend);
  }
};

} // namespace
} // namespace attn
