#include "lib/Sizes/SizeAlgebra.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

//===----------------------------------------------------------------------===//
// Polynomial
//===----------------------------------------------------------------------===//

void Polynomial::add(const Monomial &monomial, int64_t coefficient) {
  int64_t &sum = terms[monomial];
  (void)llvm::AddOverflow(sum, coefficient, sum);
  if (sum == 0)
    terms.erase(monomial);
}

Polynomial Polynomial::unknown(unsigned number) {
  Polynomial result;
  result.add({number}, 1);
  return result;
}

Polynomial Polynomial::operator+(const Polynomial &other) const {
  Polynomial sum = *this;
  for (const auto &[monomial, coefficient] : other.terms)
    sum.add(monomial, coefficient);
  return sum;
}

Polynomial Polynomial::operator-(const Polynomial &other) const {
  return *this + other * -1;
}

Polynomial Polynomial::operator*(const Polynomial &other) const {
  Polynomial product;
  for (const auto &[left, x] : terms)
    for (const auto &[right, y] : other.terms) {
      Monomial monomial;
      std::ranges::merge(left, right, std::back_inserter(monomial),
                         std::greater());
      int64_t coefficient = 0;
      (void)llvm::MulOverflow(x, y, coefficient);
      product.add(monomial, coefficient);
    }
  return product;
}

std::optional<Polynomial> Polynomial::divide(const Polynomial &divisor) const {
  if (divisor == 0)
    return std::nullopt;
  const auto &[lead, factor] = *divisor.terms.rbegin();
  Polynomial quotient, rest = *this;
  while (rest != 0) {
    const auto &[monomial, coefficient] = *rest.terms.rbegin();
    if (!rest.isSmall() || coefficient % factor != 0 ||
        !std::ranges::includes(monomial, lead, std::greater()))
      return std::nullopt;
    Monomial others;
    std::ranges::set_difference(monomial, lead, std::back_inserter(others),
                                std::greater());
    Polynomial step;
    step.add(others, coefficient / factor);
    quotient = quotient + step;
    rest = rest - step * divisor;
  }
  return quotient;
}

std::optional<int64_t> Polynomial::asConstant() const {
  if (terms.empty())
    return 0;
  const auto &[monomial, coefficient] = *terms.rbegin();
  return monomial.empty() ? std::optional(coefficient) : std::nullopt;
}

bool Polynomial::isSmall() const {
  constexpr size_t limit = 8;
  return terms.size() <= limit && llvm::all_of(terms, [](const auto &term) {
           return term.first.size() <= limit && llvm::isInt<32>(term.second);
         });
}

//===----------------------------------------------------------------------===//
// From values to polynomials
//===----------------------------------------------------------------------===//

/// In place of a dimension, marks a Source that is a scalar.
static constexpr int64_t kScalar = -1;

SizeAlgebra::SizeAlgebra(func::FuncOp function) : function(function) {
  for (Value argument : function.getArguments())
    if (auto type = dyn_cast<RankedTensorType>(argument.getType()))
      for (int64_t i : llvm::seq(type.getRank()))
        if (type.isDynamicDim(i)) {
          dimensions.emplace_back(argument, i);
          solutions.push_back(Polynomial::unknown(unknowns++));
        }
  forgetOps();
}

void SizeAlgebra::forgetOps() {
  known.clear();
  emitted.clear();
  for (auto [extent, solution] : llvm::zip_equal(dimensions, solutions))
    known[{extent.tensor, extent.dimension}] = solution;
}

bool SizeAlgebra::isSymbolic(const Polynomial &size) const {
  return llvm::all_of(size.terms, [&](const auto &term) {
    return term.first.empty() || term.first.front() < dimensions.size();
  });
}

bool SizeAlgebra::isAtLeastZero(const Polynomial &size) const {
  return isSymbolic(size) && llvm::all_of(size.terms, [](const auto &term) {
           return term.second > 0;
         });
}

Polynomial SizeAlgebra::substitute(const Polynomial &size) const {
  Polynomial sum;
  for (const auto &[monomial, coefficient] : size.terms) {
    Polynomial product = coefficient;
    for (unsigned unknown : monomial)
      product =
          product * (unknown < solutions.size() ? solutions[unknown]
                                                : Polynomial::unknown(unknown));
    sum = sum + product;
  }
  return sum;
}

Polynomial
SizeAlgebra::remember(Source source,
                      function_ref<std::optional<Polynomial>()> compute) {
  if (auto found = known.find(source); found != known.end())
    return substitute(found->second);
  std::optional<Polynomial> size = compute();
  return known[source] =
             size && size->isSmall() ? *size : Polynomial::unknown(unknowns++);
}

Polynomial SizeAlgebra::of(Extent extent) {
  if (ShapedType::isStatic(extent.staticSize()))
    return extent.staticSize();
  return remember({extent.tensor, extent.dimension},
                  [&] { return compute(extent); });
}

Polynomial SizeAlgebra::of(OpFoldResult number) {
  if (std::optional<int64_t> constant = getConstantIntValue(number))
    return *constant;
  auto value = cast<Value>(number);
  return remember({value, kScalar}, [&] {
    Operation *op = value.getDefiningOp();
    return op ? compute(op) : std::nullopt;
  });
}

std::optional<Polynomial> SizeAlgebra::compute(Extent extent) {
  int64_t i = extent.dimension;
  if (auto empty = extent.tensor.getDefiningOp<tensor::EmptyOp>())
    return of(empty.getDynamicSize(i));
  if (auto expand = extent.tensor.getDefiningOp<tensor::ExpandShapeOp>())
    return of(expand.getMixedOutputShape()[i]);
  if (auto collapse = extent.tensor.getDefiningOp<tensor::CollapseShapeOp>()) {
    Polynomial product = 1;
    ReassociationIndices group = collapse.getReassociationIndices()[i];
    for (int64_t part : group)
      product = product * of(Extent(collapse.getSrc(), part));
    return product;
  }
  if (auto concat = extent.tensor.getDefiningOp<tensor::ConcatOp>()) {
    Polynomial sum;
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

/// An i1 is 0 or −1, as its constants are.
std::optional<Polynomial> SizeAlgebra::compare(arith::CmpIOp op) {
  using enum arith::CmpIPredicate;
  if (op.getLhs().getType().isInteger(1))
    return std::nullopt;
  Polynomial excess = of(op.getLhs()) - of(op.getRhs());
  for (bool holds : {true, false}) {
    arith::CmpIPredicate predicate =
        holds ? op.getPredicate() : arith::invertPredicate(op.getPredicate());
    if ((predicate == eq && excess == 0) ||
        (predicate == sge && isAtLeastZero(excess)) ||
        (predicate == sle && isAtLeastZero(excess * -1)) ||
        (llvm::is_contained({sgt, ne}, predicate) &&
         isAtLeastZero(excess - 1)) ||
        (llvm::is_contained({slt, ne}, predicate) &&
         isAtLeastZero(excess * -1 - 1)))
      return holds ? -1 : 0;
  }
  return std::nullopt;
}

std::optional<Polynomial> SizeAlgebra::compute(AffineExpr expr,
                                               affine::AffineApplyOp op) {
  if (auto number = dyn_cast<AffineConstantExpr>(expr))
    return number.getValue();
  if (auto dim = dyn_cast<AffineDimExpr>(expr))
    return of(op.getDimOperands()[dim.getPosition()]);
  if (auto symbol = dyn_cast<AffineSymbolExpr>(expr))
    return of(op.getSymbolOperands()[symbol.getPosition()]);
  auto binary = cast<AffineBinaryOpExpr>(expr);
  std::optional<Polynomial> lhs = compute(binary.getLHS(), op);
  std::optional<Polynomial> rhs = compute(binary.getRHS(), op);
  if (!lhs || !rhs || expr.getKind() == AffineExprKind::Mod)
    return std::nullopt;
  if (expr.getKind() == AffineExprKind::Add)
    return *lhs + *rhs;
  return expr.getKind() == AffineExprKind::Mul ? *lhs * *rhs
                                               : divide(*lhs, *rhs);
}

/// Where the divisor is 0 at run time, this defines the quotient.
std::optional<Polynomial> SizeAlgebra::divide(const Polynomial &lhs,
                                              const Polynomial &rhs) const {
  return isAtLeastZero(lhs) && isAtLeastZero(rhs) ? lhs.divide(rhs)
                                                  : std::nullopt;
}

static bool isWord(Type type) { return type.isIndex() || type.isInteger(64); }

std::optional<Polynomial> SizeAlgebra::compute(Operation *op) {
  auto operand = [&](unsigned i) { return of(op->getOperand(i)); };
  if (auto dim = dyn_cast<tensor::DimOp>(op); dim && dim.getConstantIndex())
    return of(Extent(dim.getSource(), *dim.getConstantIndex()));
  if (isa<arith::SelectOp>(op) && operand(0).asConstant())
    return operand(operand(0) != 0 ? 1 : 2);
  if (isa<arith::SelectOp>(op) && operand(1) == operand(2))
    return operand(1);
  if (isa<arith::ExtUIOp>(op) && operand(0) == 0)
    return 0;
  if (!llvm::all_of(op->getOperandTypes(), isWord))
    return std::nullopt;
  if (auto comparison = dyn_cast<arith::CmpIOp>(op))
    return compare(comparison);
  if (!isWord(op->getResult(0).getType()))
    return std::nullopt;

  if (isa<arith::IndexCastOp>(op))
    return operand(0);
  if (isa<arith::AddIOp>(op))
    return operand(0) + operand(1);
  if (isa<arith::SubIOp>(op))
    return operand(0) - operand(1);
  if (isa<arith::MulIOp>(op))
    return operand(0) * operand(1);
  if (isa<arith::MaxUIOp, arith::MinUIOp>(op) && operand(0) == operand(1))
    return operand(0);
  if (isa<arith::MaxSIOp, arith::MinSIOp>(op))
    for (unsigned i : {0, 1})
      if (isAtLeastZero(operand(i) - operand(1 - i)))
        return operand(isa<arith::MaxSIOp>(op) ? i : 1 - i);
  if (isa<arith::DivSIOp, arith::DivUIOp, arith::FloorDivSIOp>(op))
    return divide(operand(0), operand(1));
  if (auto apply = dyn_cast<affine::AffineApplyOp>(op))
    return compute(apply.getMap().getResult(0), apply);
  return std::nullopt;
}

//===----------------------------------------------------------------------===//
// Rewriting
//===----------------------------------------------------------------------===//

OpFoldResult SizeAlgebra::emit(Builder &b, const Polynomial &size) {
  if (std::optional<int64_t> constant = size.asConstant())
    return b.getIndexAttr(*constant);
  OpFoldResult &value = emitted[size];
  if (value)
    return value;
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(&function.front());
  Expr sum = indexConstant(b, 0);
  for (const auto &[monomial, coefficient] : size.terms) {
    Expr product = indexConstant(b, 1);
    for (unsigned unknown : monomial)
      product = product * sizeOf(b, dimensions[unknown]);
    sum = sum + product * coefficient;
  }
  return value = sum.value();
}

/// Solves a required equation for its last dimension.
void SizeAlgebra::learn(Value condition) {
  auto equation = condition.getDefiningOp<arith::CmpIOp>();
  if (!equation || equation.getPredicate() != arith::CmpIPredicate::eq ||
      !isWord(equation.getLhs().getType()))
    return;
  Polynomial zero = of(equation.getLhs()) - of(equation.getRhs());
  if (zero.asConstant() || !isSymbolic(zero))
    return;
  auto [monomial, coefficient] = *zero.terms.rbegin();
  std::optional<Polynomial> monic = zero.divide(coefficient);
  if (monomial.size() != 1 || !monic)
    return;
  Polynomial solution = solutions[monomial.front()] - *monic;
  if (!isAtLeastZero(solution))
    return;
  solutions[monomial.front()] = solution;
  for (Polynomial &other : solutions)
    other = substitute(other);
}

static bool isScalarArithmetic(Operation *op) {
  return isa<func::FuncOp>(op->getParentOp()) &&
         llvm::none_of(op->getResultTypes(), llvm::IsaPred<ShapedType>);
}

void SizeAlgebra::replace(Value number, bool inChecksToo) {
  Type type = number.getType();
  if (number.use_empty() || (!isWord(type) && !type.isInteger(1)) ||
      matchPattern(number, m_Constant()))
    return;
  Polynomial size = of(number);
  if (!isSymbolic(size))
    return;
  Builder b(number.getLoc(), number.getDefiningOp());
  Expr simple = size.asConstant()
                    ? constant(b, type, *size.asConstant())
                    : Expr(b, cast<Value>(emit(b, size))).to(type);
  number.replaceUsesWithIf(simple, [&](OpOperand &use) {
    return inChecksToo || !isScalarArithmetic(use.getOwner());
  });
}

void SizeAlgebra::simplify() {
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
