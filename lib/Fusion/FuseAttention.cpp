// Replaces each product of weights and values by attn.attention.
//
// Only that product is replaced. What else uses the scores or the weights keeps
// the original ops alive, and later passes see to those.

#include "lib/Analysis/MatchLog.h"
#include "lib/Analysis/Reach.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/FuseSoftmax.h"
#include "lib/Fusion/PeelZeros.h"
#include "lib/Fusion/Reasons.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Fusion/SplitWeights.h"
#include "lib/Sizes/Views.h"

namespace attn {
#define GEN_PASS_DEF_FUSEATTENTIONPASS
#include "attn/Passes.h.inc"

using namespace mlir;

namespace {

class AttentionFuser {
public:
  explicit AttentionFuser(const Backend &backend) : factory(backend) {}

  void fuse(MatmulOp product);

private:
  llvm::Error fuseUnnormalized(MatmulOp product, Location place);

  AttentionFactory factory;
  MatchLog log{"attn-fuse"};
};

struct FuseAttentionPass : impl::FuseAttentionPassBase<FuseAttentionPass> {
  void runOnOperation() override;
};

} // namespace

/// f(S) V, where f may read statistics of the rows that other kernels make.
llvm::Error AttentionFuser::fuseUnnormalized(MatmulOp product, Location place) {
  Builder b(place, product);
  llvm::Expected<AttentionOp> op = factory.createForKeyLoop(
      b, {.scores = product.getLhs(), .replaced = product, .product = product});
  if (!op)
    return op.takeError();
  // Dividing afterwards lets a row's sum share the pass.
  Value result = hoistRowFactors(b, *op, op->getResult(0));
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
    return reportNotFused(softmax, fuseSoftmax(factory, product, softmax));

  if (llvm::any_of(findAbove(product.getLhs(), movesScores),
                   llvm::IsaPred<SoftmaxOp>)) {
    Builder b(product.getLoc(), product);
    SplitWeights weights(b, product);
    if (weights.isLinear()) {
      fuseMixture(factory, product, weights);
      return;
    }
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
