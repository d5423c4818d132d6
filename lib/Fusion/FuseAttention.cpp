// Replaces each product of weights and values by attn.attention.
//
// Only that product is replaced. What else uses the scores or the weights keeps
// the original ops alive, and later passes see to those.

#include "lib/Analysis/MatchLog.h"
#include "lib/Analysis/Reach.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/MapTensors.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/CreateAttention.h"
#include "lib/Fusion/PeelMasks.h"
#include "lib/Fusion/PeelZeros.h"
#include "lib/Fusion/Reasons.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Fusion/SplitWeights.h"
#include "lib/Sizes/Views.h"
#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace attn {
#define GEN_PASS_DEF_FUSEATTENTIONPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// The tensor to replace: the product, or its transpose.
static View viewOfResult(MatmulOp product) {
  auto transpose = product->hasOneUse()
                       ? dyn_cast<linalg::TransposeOp>(*product->user_begin())
                       : nullptr;
  if (!transpose || transpose.getInput() != product.getResult())
    return View(product.getResult());
  View view(transpose->getResult(0));
  view.layout = invertPermutationVector(transpose.getPermutation());
  return view;
}

static LogSumExpOp findLogSumExp(SoftmaxOp softmax, MatmulOp product) {
  for (Operation *user : softmax.getInput().getUsers())
    if (auto op = dyn_cast<LogSumExpOp>(user);
        op && op->getBlock() == product->getBlock() &&
        !op.getType().getElementType().isF64() &&
        shapeOf(op) == shapeOf(product).drop_back() &&
        !findDependents(op).contains(product))
      return op;
  return {};
}

/// A sink takes exp(sink) / (exp(sink) + Σ exp(score)) of a row's weight, so it
/// is applied to the finished row.
static Value applySink(Builder &b, AttentionOp op, SoftmaxOp softmax) {
  View output(op.getResult(0), op.getOutputLayoutAttr());
  if (!softmax.getSink())
    return output.tensor;
  ArrayRef<int64_t> layout = output.layout;
  return mapTensors(b,
                    {{op.getResult(1), layout.drop_back()},
                     {softmax.getSink(), batchOf(layout)}},
                    whole(output.tensor), [&](ArrayRef<Expr> x) {
                      Expr logSumExp = x[0], sink = x[1].toF32(),
                           element = x[2];
                      Expr share =
                          element.toF32() / (1 + exp(sink - logSumExp));
                      return select(equal(logSumExp, -INFINITY), element,
                                    share.to(element.type()));
                    });
}

static void reportFused(AttentionOp op) {
  SmallVector<StringRef> parts;
  for (auto [region, name] : {std::pair(&op.getScore(), "a score expression"),
                              {&op.getMask(), "a mask"},
                              {&op.getWeight(), "a factor for each weight"}})
    if (!region->empty())
      parts.push_back(name);
  emitRemark(op.getLoc()) << "fused into one attention"
                          << (parts.empty() ? "" : " with ")
                          << llvm::join(parts, " and ");
}

namespace {

class AttentionFuser {
public:
  explicit AttentionFuser(const Backend &backend) : factory(backend) {}

  void fuse(MatmulOp product);

private:
  llvm::Expected<AttentionOp> createSoftmax(Builder &b, SoftmaxOp softmax,
                                            Head head);
  llvm::Error fuseSoftmax(MatmulOp product, SoftmaxOp softmax);
  void fuseMixture(MatmulOp product, SplitWeights &weights);
  llvm::Error fuseUnnormalized(MatmulOp product, Location place);

  AttentionFactory factory;
  MatchLog log{"attn-fuse"};
};

struct FuseAttentionPass : impl::FuseAttentionPassBase<FuseAttentionPass> {
  void runOnOperation() override;
};

} // namespace

llvm::Expected<AttentionOp>
AttentionFuser::createSoftmax(Builder &b, SoftmaxOp softmax, Head head) {
  head.scores = softmax.getInput();
  head.isNormalized = true;
  head.hasRowResult |= softmax.getSink() != nullptr;
  b.setLoc(softmax.getLoc());
  softmax->setAttr(kScoresAttr, b.getUnitAttr());
  llvm::Expected<AttentionOp> op = factory.createForKeyLoop(b, head);
  if (op) {
    peelMask(*op);
    absorbScale(*op);
    simplifyRegions(*op);
  }
  return op;
}

/// softmax(S) V
llvm::Error AttentionFuser::fuseSoftmax(MatmulOp product, SoftmaxOp softmax) {
  Builder b(softmax.getLoc(), product);
  View output = viewOfResult(product);
  LogSumExpOp logSumExp = findLogSumExp(softmax, product);
  llvm::Expected<AttentionOp> op =
      createSoftmax(b, softmax,
                    {.replaced = output.tensor,
                     .product = product,
                     .hasRowResult = logSumExp != nullptr,
                     .output = output});
  if (!op)
    return op.takeError();
  output.tensor.replaceAllUsesWith(applySink(b, *op, softmax));
  if (logSumExp) {
    recordSources(*op, logSumExp, softmax.getInput());
    logSumExp.replaceAllUsesWith(
        convertFloats(b, op->getResult(1), getElementTypeOrSelf(logSumExp)));
    sortTopologically(product->getBlock());
  }
  reportFused(*op);
  return llvm::Error::success();
}

/// (G₁ ⊙ softmax(S₁) + G₂ ⊙ softmax(S₂) + …) V
void AttentionFuser::fuseMixture(MatmulOp product, SplitWeights &weights) {
  Builder b(product.getLoc(), product);
  SmallVector<AttentionOp> ops;
  Value sum;
  for (SoftmaxOp softmax : weights.getSoftmaxes()) {
    llvm::Expected<AttentionOp> op = createSoftmax(
        b, softmax, {.replaced = softmax.getResult(), .product = product});
    if (!op)
      return reportNotFused(softmax, op.takeError());
    ops.push_back(*op);
    weights.addTerm(softmax, *op);
    SmallVector<Value> inputs(op->getOperands());
    llvm::append_range(inputs, weights.getSoftmaxes());
    recordSources(*op, product, inputs);
    Value term = hoistRowFactors(b, *op, applySink(b, *op, softmax));
    sum = sum ? arith::AddFOp::create(b, sum, term) : term;
  }
  product.replaceAllUsesWith(
      convertFloats(b, sum, getElementTypeOrSelf(product)));
  llvm::for_each(ops, reportFused);
}

/// f(S) V, where f may read statistics of the rows that other kernels make.
llvm::Error AttentionFuser::fuseUnnormalized(MatmulOp product, Location place) {
  Builder b(place, product);
  llvm::Expected<AttentionOp> op = factory.createForKeyLoop(
      b, {.scores = product.getLhs(), .replaced = product, .product = product});
  if (!op)
    return op.takeError();
  // Dividing afterwards lets a row's sum share the pass. But tensor cores round
  // weights to V's type, and f16 may not hold them until they are divided.
  Value result = op->getResult(0);
  if (!getElementTypeOrSelf(op->getValue()).isF16())
    result = hoistRowFactors(b, *op, result);
  peelZeros(*op);
  absorbScale(*op);
  simplifyRegions(*op);
  product.replaceAllUsesWith(
      convertFloats(b, result, getElementTypeOrSelf(product)));

  InFlightDiagnostic remark = emitRemark(op->getLoc());
  remark << "fused into one attention without softmax";
  if (std::optional<Reason> reason = Reason::of(product))
    remark << ", in quadratic time: " << reason->message();
  return llvm::Error::success();
}

void AttentionFuser::fuse(MatmulOp product) {
  if (SoftmaxOp softmax = SoftmaxOp::findBehind(product.getLhs()))
    return reportNotFused(softmax, fuseSoftmax(product, softmax));

  if (llvm::any_of(findAbove(product.getLhs(), movesScores),
                   llvm::IsaPred<SoftmaxOp>)) {
    Builder b(product.getLoc(), product);
    SplitWeights weights(b, product);
    if (weights.isLinear())
      return fuseMixture(product, weights);
    if (SmallVector<SoftmaxOp> inner = weights.getSoftmaxes(); !inner.empty()) {
      log.note(product.getLoc(), "mixture",
               "the weights are not linear in their softmaxes");
      return reportNotFused(inner.front(),
                            fuseUnnormalized(product, product.getLoc()));
    }
  }

  Operation *scores = findPlainScores(product);
  if (!scores)
    return log.note(product.getLoc(), "attention",
                    "the left side is no function of queries and keys");
  llvm::Error error = fuseUnnormalized(product, scores->getLoc());
  // Any other reduction only looked like scores.
  if (scores->hasAttr(kScoresAttr))
    reportNotFused(scores, std::move(error));
  else if (error)
    log.note(product.getLoc(), "attention", toString(std::move(error)));
}

void FuseAttentionPass::runOnOperation() {
  std::unique_ptr<Backend> backend = Backend::of(getOperation());
  if (!backend)
    return signalPassFailure();
  Scope scope(getOperation());
  SmallVector<MatmulOp> products;
  getOperation().walk([&](MatmulOp op) { products.push_back(op); });
  AttentionFuser fuser(*backend);
  for (MatmulOp product : products)
    fuser.fuse(product);
  getOperation().walk([](SoftmaxOp op) {
    if (!op->hasAttr(kScoresAttr))
      reportNotFused(op, refuse(Obstacle::NoValues));
  });
  resolveSizes(scope);
}

} // namespace attn
