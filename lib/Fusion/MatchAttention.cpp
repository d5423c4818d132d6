#include "lib/Fusion/MatchAttention.h"

#include "lib/Fusion/ScalarRegions.h"
#include "lib/Fusion/Scalarizer.h"
#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

/// The widest head whose tiles fit a GPU's registers.
static constexpr int64_t kMaxGpuWidth = 256;

View::View(Value tensor)
    : tensor(tensor), layout(llvm::to_vector(llvm::seq(
                          cast<ShapedType>(tensor.getType()).getRank()))) {}

DenseI64ArrayAttr View::getLayoutAttr() const {
  if (isIdentityPermutation(layout))
    return {};
  return DenseI64ArrayAttr::get(tensor.getContext(), layout);
}

SmallVector<MatmulOp> findProductsBehind(Value scores) {
  SmallVector<MatmulOp> products;
  SmallVector<Value> stack = {scores};
  DenseSet<Operation *> seen;
  while (!stack.empty()) {
    Operation *op = stack.pop_back_val().getDefiningOp();
    if (!op || !seen.insert(op).second)
      continue;
    if (auto product = dyn_cast<MatmulOp>(op))
      products.push_back(product);
    else if (isPointwise(op))
      for (Value operand : llvm::reverse(op->getOperands()))
        if (isa<TensorType>(operand.getType()))
          stack.push_back(operand);
  }
  return products;
}

SoftmaxOp findSoftmax(Value tensor) {
  while (
      isa_and_present<arith::ExtFOp, arith::TruncFOp>(tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor.getDefiningOp<SoftmaxOp>();
}

SmallVector<MatmulOp> findProductsAfter(SoftmaxOp softmax) {
  SmallVector<MatmulOp> products;
  SmallVector<Value> stack = {softmax};
  while (!stack.empty())
    for (OpOperand &use : stack.pop_back_val().getUses()) {
      Operation *user = use.getOwner();
      if (isa<arith::ExtFOp, arith::TruncFOp>(user))
        stack.push_back(user->getResult(0));
      else if (isa<MatmulOp>(user) && use.getOperandNumber() == 0)
        products.push_back(cast<MatmulOp>(user));
    }
  return products;
}

/// Looks through transposes and, if `scale` is given, through constant factors.
static void lookThrough(View &view, double *scale) {
  while (true) {
    auto factor = view.tensor.getDefiningOp<ScaleOp>();
    if (auto transpose = view.tensor.getDefiningOp<linalg::TransposeOp>()) {
      view.tensor = transpose.getInput();
      view.layout = applyPermutation(transpose.getPermutation(), view.layout);
    } else if (scale && factor && factor.getConstant() &&
               tryScale(*scale, factor.getConstant()->convertToDouble())) {
      view.tensor = factor.getInput();
    } else {
      return;
    }
  }
}

View viewOf(Value operand, bool transposed, double *scale) {
  View view(operand);
  if (transposed)
    std::swap(view.layout.end()[-2], view.layout.back());
  lookThrough(view, scale);
  return view;
}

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

/// Reads K and V in place if one table pages both.
static void matchPages(AttentionMatch &match) {
  auto keys = match.key.tensor.getDefiningOp<PagedOp>();
  auto values = match.value.tensor.getDefiningOp<PagedOp>();
  if (!keys || !values || keys.getTable() != values.getTable() ||
      match.key.getLayoutAttr() || match.value.getLayoutAttr() ||
      match.output.layout.size() != 4)
    return;
  // The table has a row for each sequence; one row does not broadcast.
  if (keys.getType().getDimSize(0) == 1 &&
      match.product.getType().getDimSize(0) != 1)
    return;
  match.pageTable = keys.getTable();
  match.key = viewOf(keys.getCache(), /*transposed=*/false, nullptr);
  match.value = viewOf(values.getCache(), /*transposed=*/false, nullptr);
}

static LogSumExpOp findLogSumExp(SoftmaxOp softmax, MatmulOp product) {
  for (Operation *user : softmax.getInput().getUsers()) {
    auto op = dyn_cast<LogSumExpOp>(user);
    if (!op || op->getBlock() != product->getBlock() ||
        op.getType().getElementType().isF64() ||
        op.getType().getShape() != product.getType().getShape().drop_back())
      continue;
    SetVector<Operation *> dependents;
    getForwardSlice(op.getResult(), &dependents);
    if (!dependents.contains(product))
      return op;
  }
  return {};
}

static llvm::Error refuse(const Twine &why) {
  return llvm::createStringError(why);
}

static llvm::Error checkTypes(const AttentionMatch &match) {
  MatmulOp dots = match.dots, product = match.product;
  SmallVector<Type> types;
  for (Value tensor :
       SmallVector<Value>{dots.getLhs(), dots.getRhs(), product.getRhs(), dots,
                          product.getLhs(), product})
    types.push_back(getElementTypeOrSelf(tensor));
  if (llvm::any_of(types, llvm::IsaPred<Float64Type>))
    return refuse("fused kernels compute in f32, and this attention is in f64");
  if (!llvm::all_equal(ArrayRef(types).take_front(3)))
    return refuse("Q, K and V differ in element type");
  return llvm::Error::success();
}

SetVector<Operation *> findDependents(Operation *op) {
  SetVector<Operation *> dependents;
  getForwardSlice(op, &dependents, {std::not_fn(llvm::IsaPred<tensor::DimOp>)});
  return dependents;
}

llvm::Error checkCaptures(MatmulOp dots, ArrayRef<Value> captures) {
  SetVector<Operation *> dependents = findDependents(dots);
  for (Value capture : captures) {
    Operation *producer = capture.getDefiningOp();
    if (producer == dots)
      return llvm::createStringError(
          "a score depends on the product of another query and key");
    if (isa<TensorType>(capture.getType()) && dependents.contains(producer))
      return llvm::createStringError("the scores pass through '" +
                                     producer->getName().getStringRef() +
                                     "', which is not elementwise");
  }
  return llvm::Error::success();
}

llvm::Error checkGpuWidth(const View &view, StringRef name) {
  int64_t width = Extent(view.tensor, view.layout.back()).staticSize();
  if (ShapedType::isDynamic(width))
    return refuse("a GPU kernel needs the width of " + name + " to be static");
  if (width < 1 || width > kMaxGpuWidth)
    return refuse(fmt::format("a GPU kernel takes widths of 1 to {}, and {} "
                              "has {}",
                              kMaxGpuWidth, name.str(), width));
  return llvm::Error::success();
}

llvm::Expected<AttentionMatch>
matchAttention(SoftmaxOp softmax, MatmulOp product, const Target &target) {
  SmallVector<MatmulOp> behind = findProductsBehind(softmax.getInput());
  if (behind.empty())
    return refuse("no chain of elementwise ops leads from an attn.matmul to "
                  "this softmax");
  MatmulOp dots = behind.front();
  double scale = 1;
  AttentionMatch match = {
      .dots = dots,
      .softmax = softmax,
      .product = product,
      .logSumExp = findLogSumExp(softmax, product),
      .query = viewOf(dots.getLhs(), /*transposed=*/false, &scale),
      .key = viewOf(dots.getRhs(), !dots.getTransposeRhs(), &scale),
      .value = viewOf(product.getRhs(), product.getTransposeRhs(), nullptr),
      .output = viewOfResult(product),
      .scale = scale};
  matchPages(match);

  if (llvm::Error error = checkTypes(match))
    return error;
  for (int64_t i : {-2, -1})
    if (Extent(dots, i).staticSize() == 1 &&
        Extent(softmax, i).staticSize() != 1)
      return refuse("the first product is broadcast over queries or keys");
  if (target.gpu)
    for (auto [view, name] :
         {std::pair(&match.query, "Q"), {&match.key, "K"}, {&match.value, "V"}})
      if (llvm::Error error = checkGpuWidth(*view, name))
        return error;
  return match;
}

} // namespace attn
