#include "lib/Sizes/SizeAlgebra.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace attn {

Size SizeAlgebra::declare(Kind kind) {
  symbols.push_back({kind});
  return Size::symbol(symbols.size() - 1);
}

Size SizeAlgebra::resolve(const Size &size) {
  if (size.isLost())
    return size;
  Size result;
  for (const auto &[monomial, coefficient] : size.terms()) {
    Size term = coefficient;
    for (unsigned number : monomial) {
      std::optional<Size> &solution = symbols[number].solution;
      if (solution)
        solution = resolve(*solution);
      term = term * solution.value_or(Size::symbol(number));
    }
    result = result + term;
  }
  return result;
}

void SizeAlgebra::equate(const Size &lhs, const Size &rhs) {
  Size zero = resolve(lhs - rhs);
  // A computed size goes before an input's, and `total = past + tokens` is
  // better than `past = total − tokens`.
  std::optional<std::pair<std::tuple<bool, bool, unsigned>, Size>> best;
  for (const auto &[monomial, coefficient] : zero.terms()) {
    if (monomial.size() != 1)
      continue;
    unsigned number = monomial[0];
    Size rest = Size::symbol(number) * coefficient - zero;
    std::optional<Size> solution = rest.dividedBy(coefficient);
    if (!solution || llvm::any_of(rest.terms(), [&](const auto &term) {
          return llvm::is_contained(term.first, number);
        }))
      continue;
    std::tuple rank(symbols[number].kind != Kind::Dimension,
                    isNonNegative(*solution), number);
    if (!best || best->first < rank)
      best = {rank, *solution};
  }
  if (best)
    symbols[std::get<unsigned>(best->first)].solution = best->second;
}

bool SizeAlgebra::isNonNegative(const Size &size) {
  Size resolved = resolve(size);
  return !resolved.isLost() &&
         llvm::all_of(resolved.terms(), [&](const auto &term) {
           return term.second > 0 && llvm::none_of(term.first, [&](unsigned i) {
                    return symbols[i].kind == Kind::Integer;
                  });
         });
}

bool SizeAlgebra::isOfDimensions(const Size &size) const {
  return !size.isLost() && llvm::all_of(size.terms(), [&](const auto &term) {
    return llvm::all_of(term.first, [&](unsigned i) {
      return symbols[i].kind == Kind::Dimension;
    });
  });
}

std::optional<Size> SizeAlgebra::compare(Operation *op, const Size &lhs,
                                         const Size &rhs) {
  using enum arith::CmpIPredicate;
  auto comparison = cast<arith::CmpIOp>(op);
  Size excess = lhs - rhs;
  bool isAbove = isNonNegative(excess - 1);
  bool isBelow = isNonNegative(-1 - excess);
  for (bool holds : {true, false}) {
    arith::CmpIPredicate predicate = comparison.getPredicate();
    if (!holds)
      predicate = arith::invertPredicate(predicate);
    if ((predicate == eq && excess == 0) ||
        (predicate == ne && (isAbove || isBelow)) ||
        (predicate == sgt && isAbove) || (predicate == slt && isBelow) ||
        (predicate == sge && isNonNegative(excess)) ||
        (predicate == sle && isNonNegative(0 - excess)))
      return holds;
  }
  return std::nullopt;
}

std::optional<Size> SizeAlgebra::evaluate(Operation *op,
                                          ArrayRef<Size> operands) {
  using Result = std::optional<Size>;
  ArrayRef<Size> x = operands;
  auto choose = [&](const Size &ifLess, const Size &otherwise) -> Result {
    if (isNonNegative(x[1] - x[0]))
      return ifLess;
    return isNonNegative(x[0] - x[1]) ? Result(otherwise) : std::nullopt;
  };
  if (isa<arith::DivUIOp, arith::RemUIOp, arith::MinUIOp, arith::MaxUIOp>(op) &&
      x[0] != x[1] && !(isNonNegative(x[0]) && isNonNegative(x[1])))
    return std::nullopt;
  return TypeSwitch<Operation *, Result>(op)
      .Case([&](arith::AddIOp) { return x[0] + x[1]; })
      .Case([&](arith::SubIOp) { return x[0] - x[1]; })
      .Case([&](arith::MulIOp) { return x[0] * x[1]; })
      // Where the divisor is 0 at run time, this defines the result.
      .Case<arith::DivSIOp, arith::DivUIOp, arith::FloorDivSIOp>(
          [&](auto) { return x[0].dividedBy(x[1]); })
      .Case<arith::RemSIOp, arith::RemUIOp>(
          [&](auto) { return x[0].dividedBy(x[1]) ? Result(0) : std::nullopt; })
      .Case<arith::MinSIOp, arith::MinUIOp>(
          [&](auto) { return choose(x[0], x[1]); })
      .Case<arith::MaxSIOp, arith::MaxUIOp>(
          [&](auto) { return choose(x[1], x[0]); })
      .Case([&](arith::AndIOp) {
        return x[0] == 0 || x[1] == 0 ? Result(0) : std::nullopt;
      })
      .Case([&](arith::SelectOp) -> Result {
        if (x[0].asConstant() || x[1] == x[2])
          return x[0] == 0 ? x[2] : x[1];
        return std::nullopt;
      })
      .Case([&](arith::CmpIOp) { return compare(op, x[0], x[1]); })
      .Default(std::nullopt);
}

Expr emitSize(Builder &b, const Size &size,
              function_ref<Expr(unsigned)> valueOf) {
  Expr sum = indexConstant(b, 0);
  for (const auto &[monomial, coefficient] : size.terms()) {
    Expr term = indexConstant(b, coefficient);
    for (unsigned number : monomial)
      term = valueOf(number) * term;
    sum = term + sum;
  }
  return sum;
}

} // namespace attn
