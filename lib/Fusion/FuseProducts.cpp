// Makes an attn.product of each attn.matmul that no attention has taken.

#include "dialect/Axes.h"
#include "dialect/ProductOps.h"
#include "dialect/ScoreRegions.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/Epilogue.h"
#include "lib/Sizes/Sizes.h"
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
  auto op = ProductOp::create(
      b, last.getType(), lhs, rhs, rotate ? rotate.getTable() : Value(),
      scalarizer.getCaptures(), empty, matmul.getTransposeRhs(),
      /*packed=*/false, PairingAttr(), DenseI64ArrayAttr(),
      /*epiloguesCount=*/1);
  if (rotate) {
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
  ProductOp rotating = first.getRotation() ? first : second;
  auto op = ProductOp::create(
      b, ValueRange(outputs).getTypes(), first.getInput(), weights,
      rotating.getRotation(), captures, outputs, first.getTransposeWeights(),
      /*packed=*/false, rotating.getPairingAttr(),
      rotating.getRotation() ? b.getDenseI64ArrayAttr(headWidths) : nullptr,
      epilogues.size());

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
