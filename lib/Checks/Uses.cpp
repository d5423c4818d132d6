#include "lib/Checks/Uses.h"

#include "dialect/Pointwise.h"
#include "lib/Checks/Hazards.h"
#include "lib/Fusion/MatchAttention.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

using namespace mlir;

namespace attn {

static bool readsElements(OpOperand &use) {
  auto linalg = dyn_cast<linalg::LinalgOp>(use.getOwner());
  if (linalg && linalg.isDpsInit(&use) && isPointwise(linalg))
    return linalg.payloadUsesValueFromOperand(&use);
  return !isa<tensor::DimOp>(use.getOwner());
}

static bool mayDropElements(Operation *op) {
  if (auto pointwise = dyn_cast<Pointwise>(op))
    return pointwise.hidesElements();
  return isa<tensor::ExtractSliceOp>(op) ||
         op->walk([](Operation *inner) {
             return WalkResult(failure(isSelective(inner)));
           }).wasInterrupted();
}

/// The product whose right side `use` is.
static MatmulOp asRightSide(OpOperand &use) {
  return use.getOperandNumber() == 1 ? dyn_cast<MatmulOp>(use.getOwner())
                                     : MatmulOp();
}

/// The scores that weigh V in `product`, if they have a row for each of its.
static Value findScores(MatmulOp product) {
  SoftmaxOp softmax = SoftmaxOp::findBehind(product.getLhs());
  if (!softmax || findProductsBehind(softmax.getInput()).empty() ||
      softmax.getType().getRank() != product.getType().getRank())
    return {};
  for (int64_t i : llvm::seq(product.getType().getRank() - 2))
    if (Extent(softmax, i).staticSize() == 1 &&
        Extent(product, i).staticSize() != 1)
      return {};
  return softmax.getInput();
}

/// The product with V of the attention whose scores these are, if any.
static MatmulOp findValueProduct(Value scores) {
  for (Operation *user : scores.getUsers())
    if (auto softmax = dyn_cast<SoftmaxOp>(user))
      for (MatmulOp product : findProductsAfter(softmax))
        return product;
  return {};
}

namespace {

/// A way from a source passes at most one product, as K does.
struct SinkFinder {
  bool isWhollyUsed(Value tensor, bool isPastProduct);
  void follow(Operation *source, Value tensor, MatmulOp passed);

  Sinks sinks;
  DenseMap<std::pair<Value, unsigned>, bool> known;
  DenseSet<std::tuple<Operation *, Value, Operation *>> seen;
};

} // namespace

/// Stopping at such a tensor keeps a check from being repeated in each layer.
bool SinkFinder::isWhollyUsed(Value tensor, bool isPastProduct) {
  if (auto found = known.find({tensor, isPastProduct}); found != known.end())
    return found->second;
  bool isUsed = llvm::any_of(tensor.getUses(), [&](OpOperand &use) {
    Operation *user = use.getOwner();
    if (!readsElements(use) || isa<SoftmaxOp, LogSumExpOp>(user))
      return isa<SoftmaxOp>(user) && use.getOperandNumber() != 0;
    if (MatmulOp product = asRightSide(use); product && !isPastProduct)
      return !findScores(product) && isWhollyUsed(product, true);
    return !isPointwise(user) ||
           (!mayDropElements(user) &&
            isWhollyUsed(user->getResult(0), isPastProduct));
  });
  return known[{tensor, isPastProduct}] = isUsed;
}

void SinkFinder::follow(Operation *source, Value tensor, MatmulOp passed) {
  if (!seen.insert({source, tensor, passed}).second)
    return;
  auto reach = [&](Value end, MatmulOp product) -> Sink & {
    Sink &sink = sinks[{end, product}];
    sink.sources.insert(source);
    if (passed)
      sink.keyProducts.insert(passed);
    return sink;
  };
  if (isWhollyUsed(tensor, passed != nullptr)) {
    reach(tensor, {});
    return;
  }
  for (OpOperand &use :
       llvm::make_filter_range(tensor.getUses(), readsElements)) {
    MatmulOp product = asRightSide(use);
    if (isa<SoftmaxOp, LogSumExpOp>(use.getOwner()))
      reach(tensor, findValueProduct(tensor));
    else if (Value scores = product ? findScores(product) : Value())
      reach(scores, product).hasValues = true;
    else
      follow(source, use.getOwner()->getResult(0), product ? product : passed);
  }
}

Sinks findSinks(ArrayRef<Operation *> sources) {
  SinkFinder finder;
  for (Operation *source : sources)
    finder.follow(source, source->getResult(0), {});
  return std::move(finder.sinks);
}

} // namespace attn
