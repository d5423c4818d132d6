#include "lib/Fusion/MatchAttention.h"

#include "lib/Analysis/Reach.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Fusion/Scalarizer.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

View::View(Value tensor, DenseI64ArrayAttr order)
    : tensor(tensor),
      layout(
          order ? llvm::to_vector(order.asArrayRef())
                : llvm::to_vector(llvm::seq<int64_t>(shapeOf(tensor).size()))) {
}

DenseI64ArrayAttr View::getLayoutAttr() const {
  if (isIdentityPermutation(layout))
    return {};
  return DenseI64ArrayAttr::get(tensor.getContext(), layout);
}

Extent View::operator[](int64_t dimension) const {
  return {tensor, layout[Extent(tensor, dimension).dimension]};
}

View viewOf(Value operand, bool transposed, double *scale) {
  View view(operand);
  if (transposed)
    std::swap(atRows(view.layout), atColumns(view.layout));
  while (true) {
    auto factor = view.tensor.getDefiningOp<ScaleOp>();
    if (auto transpose = view.tensor.getDefiningOp<linalg::TransposeOp>()) {
      view.tensor = transpose.getInput();
      view.layout = applyPermutation(transpose.getPermutation(), view.layout);
    } else if (scale && factor && factor.getConstant() &&
               tryScale(*scale, factor.getConstant()->convertToDouble())) {
      view.tensor = factor.getInput();
    } else {
      return view;
    }
  }
}

SetVector<Operation *> findDependents(Value tensor) {
  return findBelow(tensor,
                   [](Operation *op) { return !isa<tensor::DimOp>(op); });
}

SmallVector<MatmulOp> findProductsBehind(Value scores) {
  SmallVector<MatmulOp> products;
  for (Operation *op : findAbove(scores, isPointwise))
    if (auto product = dyn_cast<MatmulOp>(op))
      products.push_back(product);
  return products;
}

bool movesScores(Operation *op) {
  return isPointwise(op) || isa<tensor::ConcatOp>(op);
}

SmallVector<MatmulOp> findProductsAfter(SoftmaxOp softmax) {
  SmallVector<MatmulOp> products;
  for (Operation *op :
       findBelow(softmax, llvm::IsaPred<arith::ExtFOp, arith::TruncFOp>))
    if (auto product = dyn_cast<MatmulOp>(op);
        product && SoftmaxOp::findBehind(product.getLhs()) == softmax)
      products.push_back(product);
  return products;
}

// Two projections with an activation between them look like an attention, but
// for their right sides: weights are constant, or shared by a batch.
Operation *findPlainScores(MatmulOp product) {
  auto isData = [&](Value operand) {
    View view = viewOf(operand);
    return !matchPattern(view.tensor, m_Constant()) &&
           (view.layout.size() > 2 || product.getType().getRank() == 2);
  };
  auto looksLikeScores = [&](Operation *op) {
    auto dots = dyn_cast<MatmulOp>(op);
    if (!dots)
      return true;
    View key = viewOf(dots.getRhs(), !dots.getTransposeRhs());
    return atColumns(key.layout) > atRows(key.layout) && isData(dots.getRhs());
  };
  SetVector<Operation *> above = findAbove(product.getLhs(), movesScores);
  bool isDecayed = llvm::any_of(above, llvm::IsaPred<DecayOp>);
  bool isJoined = llvm::any_of(above, llvm::IsaPred<tensor::ConcatOp>);
  bool weighsData = !product.getTransposeRhs() && isData(product.getRhs());
  auto makesScores = [&](Operation *op) {
    ArrayRef<int64_t> own = shapeOf(op->getResult(0)).take_back(2),
                      whole = shapeOf(product.getLhs()).take_back(2);
    return (own == whole || (isJoined && own.front() == whole.front())) &&
           (isDecayed || (weighsData && looksLikeScores(op)));
  };
  for (Operation *op : above)
    if (isa<MatmulOp>(op) && makesScores(op))
      return op;
  for (Operation *op : above)
    if (auto linalg = dyn_cast<linalg::LinalgOp>(op);
        linalg && linalg.getNumReductionLoops() > 0 &&
        linalg.getNumParallelLoops() > 1 && makesScores(op))
      return op;
  return nullptr;
}

void recordSources(Operation *fused, Value replaced, ValueRange inputs) {
  DenseSet<Operation *> given;
  for (Value input : llvm::concat<Value>(fused->getOperands(), inputs))
    given.insert(input.getDefiningOp());
  SmallVector<Location> places = {fused->getLoc()};
  for (Operation *op :
       findAbove(replaced, [&](Operation *op) { return !given.contains(op); }))
    if (!given.contains(op))
      places.push_back(op->getLoc());
  fused->setLoc(FusedLoc::get(fused->getContext(), places));
}

} // namespace attn
