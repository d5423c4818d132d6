#include "lib/Fusion/Retention/RowSums.h"

#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/Scalarizer.h"
#include "lib/Sizes/Sizes.h"

using namespace mlir;

namespace attn {

Value createOnes(Builder &b, Extent rows, Type element) {
  auto type = RankedTensorType::get({rows.staticSize(), 1}, element);
  Value empty = createEmpty(b, type, {sizeOf(b, rows), indexConstant(b, 1)});
  return linalg::FillOp::create(b, constant(b, element, 1).value(), empty)
      .getResult(0);
}

/// Whether `op` adds up the last dimension of its one input.
static bool isRowSum(linalg::LinalgOp op) {
  if (op.getNumDpsInputs() != 1 || op.getNumDpsInits() != 1 ||
      op.getNumReductionLoops() != 1)
    return false;
  AffineMap map = op.getIndexingMapsArray().front();
  Block &body = *op.getBlock();
  auto sum = body.getTerminator()->getOperand(0).getDefiningOp<arith::AddFOp>();
  auto isOperand = [&](Value argument) {
    return llvm::count_if(sum->getOperands(), [&](Value operand) {
             auto widened = operand.getDefiningOp<arith::ExtFOp>();
             return (widened ? widened.getIn() : operand) == argument;
           }) == 1;
  };
  return sum && llvm::all_of(body.getArguments(), isOperand) &&
         map.isPermutation() &&
         op.getIteratorTypesArray()[map.getDimPosition(map.getNumDims() - 1)] ==
             utils::IteratorType::reduction;
}

/// The computed tensors that are as large as the scores, and that pointwise ops
/// join to the weights.
static SetVector<Value> findMatrices(MatmulOp dots, Value weights) {
  ArrayRef<int64_t> last = dots.getType().getShape().take_back(2);
  SetVector<Value> matrices;
  auto visit = [&](Value value) {
    auto type = dyn_cast<RankedTensorType>(value.getType());
    Operation *op = value.getDefiningOp();
    if (type && type.getShape().take_back(2) == last &&
        (op == dots || (op && isPointwise(op))))
      matrices.insert(value);
  };
  visit(weights);
  for (size_t next = 0; next < matrices.size();)
    if (Value matrix = matrices[next++]; matrix != dots)
      llvm::for_each(matrix.getDefiningOp()->getOperands(), visit);
  for (size_t next = 0; next < matrices.size();)
    for (Operation *user : matrices[next++].getUsers())
      if (isPointwise(user))
        visit(user->getResult(0));
  return matrices;
}

SmallVector<MatmulOp> turnRowSumsIntoProducts(MatmulOp dots, MatmulOp product) {
  SetVector<Value> matrices = findMatrices(dots, product.getLhs());
  SmallVector<MatmulOp> products;
  for (auto sum : product->getBlock()->getOps<linalg::LinalgOp>()) {
    if (!isRowSum(sum) || !matrices.contains(sum->getOperand(0)))
      continue;
    Value matrix = sum->getOperand(0);
    SmallVector<MatmulOp> behind = findProductsBehind(matrix);
    Builder b(sum.getLoc(), sum);
    Type element = llvm::is_contained(behind, dots)
                       ? dots.getLhs().getType().getElementType()
                       : b.getF32Type();
    auto type = cast<RankedTensorType>(matrix.getType());
    SmallVector<int64_t> shape(type.getShape());
    shape.back() = 1;
    products.push_back(MatmulOp::create(b, type.clone(shape), matrix,
                                        createOnes(b, {matrix, -1}, element)));
    sum->setOperand(0, products.back());
  }
  return products;
}

} // namespace attn
