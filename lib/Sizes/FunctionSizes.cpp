#include "lib/Sizes/FunctionSizes.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

/// In place of a dimension, marks a Source that is a scalar.
static constexpr int64_t kScalar = -1;

/// A longer polynomial would take more ops than the arithmetic that it
/// replaces.
static constexpr size_t kMaxLength = 8;

FunctionSizes::FunctionSizes(func::FuncOp function) : function(function) {
  if (!function)
    return;
  for (Value argument : function.getArguments())
    if (auto type = dyn_cast<RankedTensorType>(argument.getType()))
      for (int64_t i : llvm::seq(type.getRank()))
        if (type.isDynamicDim(i)) {
          sources.emplace_back(argument, i);
          algebra.declare(SizeAlgebra::Kind::Dimension);
        }
  dimensionCount = sources.size();
  forgetOps();
}

void FunctionSizes::forgetOps() {
  known.clear();
  emitted.clear();
  for (size_t number : llvm::seq(dimensionCount))
    known[sources[number]] = Size::symbol(number);
}

static bool isShort(const Size &size) {
  return size.isModest() && size.terms().size() <= kMaxLength &&
         llvm::all_of(size.terms(), [](const auto &term) {
           return term.first.size() <= kMaxLength;
         });
}

Size FunctionSizes::remember(Source source,
                             function_ref<std::optional<Size>()> compute) {
  if (auto found = known.find(source); found != known.end())
    return algebra.resolve(found->second);
  std::optional<Size> size = compute();
  if (size && isShort(*size))
    return known[source] = *size;
  sources.push_back(source);
  return known[source] = algebra.declare(SizeAlgebra::Kind::Integer);
}

Size FunctionSizes::of(Extent extent) {
  if (ShapedType::isStatic(extent.staticSize()))
    return extent.staticSize();
  return remember({extent.tensor, extent.dimension},
                  [&] { return compute(extent); });
}

Size FunctionSizes::of(OpFoldResult number) {
  if (std::optional<int64_t> constant = getConstantIntValue(number)) {
    auto value = dyn_cast<Value>(number);
    return value && value.getType().isInteger(1) ? *constant != 0 : *constant;
  }
  auto value = cast<Value>(number);
  return remember({value, kScalar}, [&] {
    Operation *op = value.getDefiningOp();
    return op ? compute(op) : std::nullopt;
  });
}

Sizes FunctionSizes::ofShape(Value tensor) {
  Sizes shape;
  for (int64_t i : llvm::seq(cast<ShapedType>(tensor.getType()).getRank()))
    shape.push_back(of(Extent(tensor, i)));
  return shape;
}

std::optional<Size> FunctionSizes::compute(Extent extent) {
  int64_t i = extent.dimension;
  if (auto empty = extent.tensor.getDefiningOp<tensor::EmptyOp>())
    return of(empty.getDynamicSize(i));
  if (auto expand = extent.tensor.getDefiningOp<tensor::ExpandShapeOp>())
    return of(expand.getMixedOutputShape()[i]);
  if (auto collapse = extent.tensor.getDefiningOp<tensor::CollapseShapeOp>()) {
    Size product = 1;
    ReassociationIndices group = collapse.getReassociationIndices()[i];
    for (int64_t part : group)
      product = product * of(Extent(collapse.getSrc(), part));
    return product;
  }
  if (auto concat = extent.tensor.getDefiningOp<tensor::ConcatOp>()) {
    Size sum;
    for (Value input : concat.getInputs().take_front(
             std::cmp_equal(i, concat.getDim()) ? concat->getNumOperands() : 1))
      sum = sum + of(Extent(input, i));
    return sum;
  }
  if (auto slice = extent.tensor.getDefiningOp<tensor::ExtractSliceOp>())
    return of(slice.getSizes()[extent.type().getDynamicDimIndex(i)]);
  if (std::optional<Extent> source = findSource(extent))
    return of(*source);
  return std::nullopt;
}

std::optional<Size> FunctionSizes::compute(AffineExpr expr,
                                           affine::AffineApplyOp op) {
  if (auto number = dyn_cast<AffineConstantExpr>(expr))
    return number.getValue();
  if (auto dim = dyn_cast<AffineDimExpr>(expr))
    return of(op.getDimOperands()[dim.getPosition()]);
  if (auto symbol = dyn_cast<AffineSymbolExpr>(expr))
    return of(op.getSymbolOperands()[symbol.getPosition()]);
  auto binary = cast<AffineBinaryOpExpr>(expr);
  std::optional<Size> lhs = compute(binary.getLHS(), op);
  std::optional<Size> rhs = compute(binary.getRHS(), op);
  if (!lhs || !rhs || expr.getKind() == AffineExprKind::Mod)
    return std::nullopt;
  if (expr.getKind() == AffineExprKind::Add)
    return *lhs + *rhs;
  return expr.getKind() == AffineExprKind::Mul ? *lhs * *rhs
                                               : lhs->dividedBy(*rhs);
}

static bool isWord(Type type) { return type.isIndex() || type.isInteger(64); }

std::optional<Size> FunctionSizes::compute(Operation *op) {
  if (auto dim = dyn_cast<tensor::DimOp>(op); dim && dim.getConstantIndex())
    return of(Extent(dim.getSource(), *dim.getConstantIndex()));
  if (auto apply = dyn_cast<affine::AffineApplyOp>(op))
    return compute(apply.getMap().getResult(0), apply);
  if (isa<arith::ExtUIOp>(op) && of(op->getOperand(0)) == 0)
    return 0;
  // In fewer bits, sizes wrap around.
  if (!isa<arith::SelectOp>(op) && !llvm::all_of(op->getOperandTypes(), isWord))
    return std::nullopt;
  if (isa<arith::IndexCastOp>(op) && isWord(op->getResult(0).getType()))
    return of(op->getOperand(0));
  return algebra.evaluate(
      op,
      llvm::map_to_vector(op->getOperands(), [&](Value x) { return of(x); }));
}

OpFoldResult FunctionSizes::emit(Builder &b, const Size &size) {
  if (std::optional<int64_t> constant = size.asConstant())
    return b.getIndexAttr(*constant);
  OpFoldResult &value = emitted[size];
  if (value)
    return value;
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(&function.front());
  return value = emitHere(b, size).value();
}

Expr FunctionSizes::emitHere(Builder &b, const Size &size) const {
  return emitSize(b, size, [&](unsigned number) {
    auto [value, dimension] = sources[number];
    return dimension == kScalar ? Expr(b, value).toIndex()
                                : sizeOf(b, {value, dimension});
  });
}

void FunctionSizes::learn(Value condition) {
  auto equation = condition.getDefiningOp<arith::CmpIOp>();
  if (!equation || equation.getPredicate() != arith::CmpIPredicate::eq ||
      !isWord(equation.getLhs().getType()))
    return;
  Size lhs = of(equation.getLhs()), rhs = of(equation.getRhs());
  if (canEmit(lhs - rhs))
    algebra.equate(lhs, rhs);
}

static bool isScalarArithmetic(Operation *op) {
  return isa<func::FuncOp>(op->getParentOp()) &&
         llvm::none_of(op->getResultTypes(), llvm::IsaPred<ShapedType>);
}

void FunctionSizes::replace(Value number, bool inChecksToo) {
  Type type = number.getType();
  if (number.use_empty() || (!isWord(type) && !type.isInteger(1)) ||
      matchPattern(number, m_Constant()))
    return;
  Size size = of(number);
  if (!canEmit(size))
    return;
  Builder b(number.getLoc(), number.getDefiningOp());
  Expr simple = size.asConstant()
                    ? constant(b, type, *size.asConstant())
                    : Expr(b, cast<Value>(emit(b, size))).to(type);
  number.replaceUsesWithIf(simple, [&](OpOperand &use) {
    return inChecksToo || !isScalarArithmetic(use.getOwner());
  });
}

void FunctionSizes::simplify() {
  // A check may assume those before it, and a tensor op all of them.
  auto getOps = [&] {
    return llvm::to_vector(llvm::make_pointer_range(function.front()));
  };
  for (Operation *op : getOps()) {
    if (auto require = dyn_cast<RequireOp>(op))
      learn(require.getCondition());
    for (Value result : op->getResults())
      replace(result, /*inChecksToo=*/true);
  }
  forgetOps();
  for (Operation *op : getOps())
    for (Value result : op->getResults())
      replace(result, /*inChecksToo=*/false);
}

} // namespace attn
