// Gives a load region to each matrix of a fused op that is better computed than
// copied.

#include "dialect/Loads.h"
#include "dialect/Shapes.h"
#include "lib/Analysis/RegionValues.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/OperandCode.h"
#include "lib/Fusion/StoreLoads.h"
#include "lib/Sizes/Sizes.h"
#include "lib/Sizes/Views.h"
#include "lib/Target/Backend.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace attn {
#define GEN_PASS_DEF_FUSELOADSPASS
#include "attn/Passes.h.inc"

/// So few queries pass over K once, and a copy would triple the bytes moved.
static constexpr int64_t kFewQueries = 16;

static View viewMatrix(LoadRegions op, unsigned operand) {
  auto attention = dyn_cast<AttentionOp>(*op);
  if (!attention)
    return View(op->getOperand(operand));
  return std::array{queryOf, keyOf, valueOf}[operand](attention);
}

/// Joined parts are worth reading apart if they are read once, or if V is one.
static bool readsPartsApart(LoadRegions op, unsigned operand) {
  auto attention = dyn_cast<AttentionOp>(*op);
  if (!attention || operand == kQuery)
    return false;
  int64_t queries = queryOf(attention)[kRows].staticSize();
  return attention.getValueInKey() ||
         (ShapedType::isStatic(queries) && queries <= kFewQueries);
}

static bool isWorthComputing(LoadRegions op, unsigned operand,
                             OperandCode &code) {
  // A product would gather its input again for each tile of its columns.
  bool gathers = isa<AttentionOp>(*op) || operand > 0;
  return code.isCheap() &&
         (code.isNarrower() || (gathers && code.isGathered()) ||
          (code.isJoined() && readsPartsApart(op, operand)));
}

static LoadRegions install(LoadRegions op, unsigned operand,
                           OperandCode &code) {
  Value placeholder = code.createPlaceholder();
  op = addLoadRegions(op);
  setLoad(op, operand, placeholder, code.finish(), code.getCaptures());
  if (auto attention = dyn_cast<AttentionOp>(*op))
    attention->removeAttr(std::array{
        attention.getQueryLayoutAttrName(), attention.getKeyLayoutAttrName(),
        attention.getValueLayoutAttrName()}[operand]);
  widenFloats(*op.getLoad(operand), Float32Type::get(op.getContext()));
  return op;
}

/// Where pages of a computed cache are read, K and V both become gathers.
static void unpage(AttentionOp op, const Backend &backend) {
  auto isWanted = [&](unsigned operand) {
    Builder b(op.getLoc(), op);
    OperandCode code(b, viewMatrix(op, operand));
    return isWorthComputing(op, operand, code);
  };
  if (!op.getPageTable() || op.getRank() != 4 ||
      !backend.canCompute(op, kKey) || !backend.canCompute(op, kValue) ||
      (!isWanted(kKey) && !isWanted(kValue)))
    return;
  Builder b(op.getLoc(), op);
  for (unsigned operand : {kKey, kValue}) {
    View view = viewMatrix(op, operand);
    op->setOperand(
        operand, createInferred<PagedOp>(b, getElementTypeOrSelf(view.tensor),
                                         transpose(b, view.tensor, view.layout),
                                         op.getPageTable()));
  }
  op.removeKeyLayoutAttr();
  op.removeValueLayoutAttr();
  op.getPageTableMutable().clear();
}

static void fuseLoads(LoadRegions op, const Backend &backend) {
  if (auto attention = dyn_cast<AttentionOp>(*op)) {
    if (!op.hasLoads() && hasValueInKey(attention))
      attention.setValueInKey(true);
    unpage(attention, backend);
  }
  for (unsigned operand : llvm::seq(op.countMatrices())) {
    auto attention = dyn_cast<AttentionOp>(*op);
    bool canCompute = backend.canCompute(op, operand);
    if (op.getLoad(operand) && !canCompute)
      storeLoad(op, operand);
    if (op.getLoad(operand) || !canCompute ||
        (attention && attention.getPageTable() && operand != kQuery))
      continue;
    Builder b(op.getLoc(), op);
    OperandCode code(b, viewMatrix(op, operand));
    if (isWorthComputing(op, operand, code))
      op = install(op, operand, code);
  }
  if (!op.hasLoads())
    return;
  IRRewriter rewriter(op.getContext());
  DominanceInfo dominance;
  (void)applyPatternsGreedily(op, RewritePatternSet(op.getContext()));
  eliminateCommonSubExpressions(rewriter, dominance, op);
}

namespace {

struct FuseLoadsPass : impl::FuseLoadsPassBase<FuseLoadsPass> {
  void runOnOperation() override {
    std::unique_ptr<Backend> backend = Backend::of(getOperation());
    if (!backend)
      return signalPassFailure();
    Scope scope(getOperation());
    SmallVector<LoadRegions> fused;
    getOperation().walk([&](LoadRegions op) {
      if (op->getNumResults() > 0)
        fused.push_back(op);
    });
    for (LoadRegions op : fused)
      fuseLoads(op, *backend);
    if (!fused.empty())
      resolveSizes(scope);
  }
};

} // namespace
} // namespace attn
