#include "lib/Fusion/FuseSoftmax.h"

#include "dialect/MapTensors.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/PeelMasks.h"
#include "lib/Fusion/Reasons.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/Views.h"
#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn {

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

static llvm::Expected<AttentionOp> createSoftmax(AttentionFactory &factory,
                                                 Builder &b, SoftmaxOp softmax,
                                                 Head head) {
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

llvm::Error fuseSoftmax(AttentionFactory &factory, MatmulOp product,
                        SoftmaxOp softmax) {
  Builder b(softmax.getLoc(), product);
  View output = viewOfResult(product);
  LogSumExpOp logSumExp = findLogSumExp(softmax, product);
  llvm::Expected<AttentionOp> op =
      createSoftmax(factory, b, softmax,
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

bool fuseMixture(AttentionFactory &factory, MatmulOp product,
                 SplitWeights &weights) {
  Builder b(product.getLoc(), product);
  SmallVector<AttentionOp> ops;
  Value sum;
  for (SoftmaxOp softmax : weights.getSoftmaxes()) {
    llvm::Expected<AttentionOp> op =
        createSoftmax(factory, b, softmax,
                      {.replaced = softmax.getResult(), .product = product});
    if (!op) {
      reportNotFused(softmax, op.takeError());
      return false;
    }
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
  return true;
}

} // namespace attn
