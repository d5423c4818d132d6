#include "lib/Frontend/Onnx/Symbols.h"

#include "dialect/AttnDialect.h"
#include "lib/Analysis/RegionValues.h"
#include "lib/Frontend/Onnx/Refuse.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

#include <numeric>
#include <set>

using namespace mlir;

namespace attn::import {

std::string withoutPlaceholders(StringRef name) {
  return llvm::join(llvm::split(name, "{}"), "{ }");
}

Size Symbols::add(Symbol symbol, SizeAlgebra::Kind kind) {
  symbols.push_back(std::move(symbol));
  supposed.declare(kind);
  return required.declare(kind);
}

Size Symbols::declare(Expr size, std::string name) {
  return sizes[size] = add({size, std::move(name), kMaxSize},
                           SizeAlgebra::Kind::Dimension);
}

Size Symbols::resolve(const Size &size) {
  Size resolved = required.resolve(size);
  if (resolved.isLost())
    refuse("a size overflows 64 bits, or has more than {} terms or a degree "
           "above {}",
           Size::kMaxTerms, Size::kMaxDegree);
  return resolved;
}

double Symbols::limitOf(const Size &size) {
  double sum = 0;
  for (const auto &[monomial, coefficient] : size.terms()) {
    double term = std::abs(static_cast<double>(coefficient));
    for (unsigned number : monomial)
      term *= symbols[number].limit;
    sum += term;
  }
  return sum;
}

std::string Symbols::print(const Size &size) {
  SmallVector<std::string> terms;
  for (const auto &[monomial, coefficient] : size.terms()) {
    SmallVector<std::string> factors;
    if (coefficient != 1 || monomial.empty())
      factors.push_back(std::to_string(coefficient));
    for (unsigned number : monomial) {
      if (symbols[number].name.empty())
        return "a computed size";
      factors.push_back(symbols[number].name);
    }
    terms.push_back(llvm::join(factors, " * "));
  }
  return terms.empty() ? "0" : llvm::join(terms, " + ");
}

Expr Symbols::valueOf(const Size &size) {
  Size resolved = resolve(size);
  auto [entry, isNew] = values.try_emplace(resolved);
  if (!isNew)
    return entry->second;
  Expr sum = emitSize(b, resolved,
                      [&](unsigned number) { return symbols[number].value; });
  sizes[sum] = resolved;
  return entry->second = sum;
}

Size Symbols::symbolFor(Value scalar, ArrayRef<Size> operands) {
  Operation *op = scalar.getDefiningOp();
  DictionaryAttr attributes = op ? op->getAttrDictionary() : nullptr;
  const void *kind = operands.empty() ? scalar.getAsOpaquePointer()
                                      : op->getName().getAsOpaquePointer();
  auto [entry, isNew] =
      ops.try_emplace({kind, attributes.getAsOpaquePointer(), operands.vec()},
                      Size::symbol(symbols.size()));
  if (!isNew)
    return entry->second;

  auto hasSign = [&](const Size &size) { return isNonNegative(size); };
  bool isNonNegative = scalar.getType().isInteger(1);
  double limit =
      scalar.getType().isIndex()
          ? 0x1p63
          : std::ldexp(
                1, static_cast<int>(scalar.getType().getIntOrFloatBitWidth())) /
                2;
  if (!operands.empty() &&
      isa<arith::MaxSIOp, arith::MinSIOp, arith::DivSIOp, arith::DivUIOp,
          arith::RemSIOp, arith::RemUIOp, arith::SelectOp>(op)) {
    isNonNegative = isa<arith::MaxSIOp>(op) ? llvm::any_of(operands, hasSign)
                                            : llvm::all_of(operands, hasSign);
    limit = 0;
    for (const Size &operand : operands)
      limit = std::max(limit, limitOf(operand));
  }
  using enum SizeAlgebra::Kind;
  return add({Expr(b, scalar).toIndex(), "", limit},
             isNonNegative ? Count : Integer);
}

Size Symbols::sizeOf(Value scalar) {
  if (std::optional<int64_t> number = Expr(b, scalar).asConstant())
    return *number;
  if (auto found = sizes.find(scalar); found != sizes.end())
    return resolve(found->second);

  // In fewer bits, sizes wrap around.
  auto holdsSizes = [](Type type) {
    return type.isIndex() || type.isInteger(64) || type.isInteger(32) ||
           type.isInteger(1);
  };
  Operation *op = scalar.getDefiningOp();
  Shape operands;
  if (op && holdsSizes(scalar.getType()) &&
      llvm::all_of(op->getOperandTypes(), holdsSizes))
    for (Value operand : op->getOperands())
      operands.push_back(sizeOf(operand));
  std::optional<Size> size;
  // Exporters write "to the end" as 2⁶³ − 1, which is no number to compute
  // with.
  if (!operands.empty() && isa<CastOpInterface>(op))
    size = operands[0];
  else if (!operands.empty() &&
           llvm::all_of(operands, std::mem_fn(&Size::isModest)))
    size = required.evaluate(op, operands);
  if (!size) {
    size = symbolFor(scalar, operands);
  } else if (scalar.getType().isInteger(32) && limitOf(*size) > INT32_MAX) {
    Size unwrapped = std::exchange(*size, symbolFor(scalar, {}));
    symbols.back().unwrapped = unwrapped;
  }
  sizes[scalar] = *size;
  return resolve(*size);
}

void Symbols::require(Expr condition, const Twine &message,
                      ArrayRef<Size> shown) {
  Size known = sizeOf(condition);
  if (known == 1)
    return;
  std::string text = message.str();
  if (known == 0) {
    for (const Size &size : shown)
      text.replace(text.find("{}"), 2,
                   withoutPlaceholders(print(resolve(size))));
    refuse("{}", text);
  }
  if (auto node = dyn_cast<NameLoc>(b.getLoc()))
    text = withoutPlaceholders(node.getName()) + ": " + text;
  RequireOp::create(b, excuse ? condition | *excuse : condition, text,
                    llvm::map_to_vector(shown, [&](const Size &size) {
                      return valueOf(size).value();
                    }));
}

void Symbols::requireOfPair(Expr condition, const Twine &demand,
                            const Size &lhs, const Size &rhs) {
  bool isKnown = sizeOf(condition) == 0;
  auto describe = [&](const Size &size) {
    return isKnown || size.asConstant()
               ? "{}"
               : withoutPlaceholders(print(size)) + " = {}";
  };
  require(condition,
          demand + ", but are " + describe(lhs) + " and " + describe(rhs),
          {lhs, rhs});
}

Size Symbols::requireEqual(const Size &lhs, const Size &rhs,
                           const Twine &what) {
  Size left = resolve(lhs), right = resolve(rhs);
  if (left == right)
    return left;
  Expr first = valueOf(left);
  requireOfPair(equal(first, valueOf(right)), what + " must be equal", left,
                right);
  required.equate(left, right);
  suppose(left, right);
  return resolve(right.asConstant() ? right : left);
}

/// The symbols of `size`, one by one.
static std::set<unsigned> symbolsOf(const Size &size) {
  std::set<unsigned> numbers;
  for (const Size::Monomial &monomial : llvm::make_first_range(size.terms()))
    numbers.insert(monomial.begin(), monomial.end());
  return numbers;
}

Size Symbols::requireUnwrapped(const Size &size) {
  for (unsigned number : symbolsOf(size))
    if (std::optional<Size> exact =
            std::exchange(symbols[number].unwrapped, {}))
      requireEqual(Size::symbol(number), requireUnwrapped(*exact),
                   "a size in 32 bits and its exact value");
  return resolve(size);
}

void Symbols::suppose(const Size &lhs, const Size &rhs) {
  supposed.equate(lhs, rhs);
}

void Symbols::requireSupposed(ArrayRef<Size> from, ArrayRef<Size> to) {
  auto guessCount = [&](ArrayRef<Size> shape) {
    return supposed.resolve(product(shape));
  };
  // A size of -1 in `to` only turns the sign.
  std::optional<Size> rest = guessCount(from).dividedBy(guessCount(to));
  if (!rest || (rest != 1 && !llvm::is_contained(to, -1)))
    return;
  auto partsOf = [&](ArrayRef<Size> shape) {
    std::set<Size> parts;
    for (const Size &size : shape) {
      Size known = resolve(size);
      if (!known.asConstant())
        parts.insert(known);
      for (unsigned number : symbolsOf(known))
        parts.insert(Size::symbol(number));
    }
    return parts;
  };
  auto requireOneSided = [&](ArrayRef<Size> lhs, ArrayRef<Size> rhs) {
    for (const Size &own : partsOf(lhs))
      for (const Size &wanted : partsOf(rhs))
        if (supposed.resolve(own - wanted) == 0 &&
            !partsOf(rhs).contains(resolve(own)) &&
            !partsOf(lhs).contains(resolve(wanted)))
          requireEqual(own, wanted,
                       "a size and the one that it is reshaped by");
  };
  requireOneSided(from, to);
  if (rest != 1)
    return;
  // One side may mention a size more often, as in [n, m] to [n, n].
  Shape left, right(to);
  for (const Size &own : from) {
    auto *twin = llvm::find_if(
        right, [&](const Size &size) { return resolve(own - size) == 0; });
    if (twin == right.end())
      left.push_back(own);
    else
      right.erase(twin);
  }
  requireOneSided(left, right);
}

bool Symbols::mayBeOne(const Size &size) {
  uint64_t factor = 0;
  for (int64_t coefficient : llvm::make_second_range(size.terms()))
    factor = std::gcd(factor, llvm::AbsoluteValue(coefficient));
  return factor == 1 && size != -1 && !isNonNegative(size - 2);
}

bool Symbols::stretches(const Size &own, const Size &size) {
  return own == 1 || own == size ||
         llvm::any_of(stretchable, [&](const auto &pair) {
           return resolve(pair.first) == own && resolve(pair.second) == size;
         });
}

void Symbols::requireStretches(const Size &given, const Size &wanted) {
  Size own = resolve(given), size = resolve(wanted);
  if (stretches(own, size))
    return;
  if (!mayBeOne(own) || size == 1) {
    requireEqual(own, size, "sizes that are broadcast");
    return;
  }
  Expr length = valueOf(own), isOne = equal(length, 1);
  requireOfPair(isOne | equal(length, valueOf(size)),
                "sizes that are broadcast must be equal, or the second 1", size,
                own);
  stretchable.emplace_back(own, size);
  suppose(own, size);
}

Size Symbols::broadcast(const Size &lhs, const Size &rhs) {
  Size left = resolve(lhs), right = resolve(rhs);
  if (stretches(left, right))
    return right;
  if (stretches(right, left))
    return left;
  if (!mayBeOne(left) && !mayBeOne(right))
    return requireEqual(left, right, "sizes that are broadcast");
  if (!mayBeOne(left) || !mayBeOne(right)) {
    if (mayBeOne(left))
      std::swap(left, right);
    requireStretches(right, left);
    return left;
  }

  // In one order, so that one pair has one result.
  Expr first = valueOf(std::min(left, right));
  Expr second = valueOf(std::max(left, right));
  Expr yields = equal(first, 1), fits = yields | equal(second, 1);
  Size size = sizeOf(select(yields, second, first));
  if (stretches(left, size) && stretches(right, size))
    return size;
  requireOfPair(fits | equal(first, second),
                "sizes that are broadcast must be equal or 1", left, right);
  std::set<Size> narrower = {left, right};
  for (const auto &[own, wide] : stretchable)
    if (resolve(wide) == left || resolve(wide) == right)
      narrower.insert(resolve(own));
  for (const Size &own : narrower)
    stretchable.emplace_back(own, size);
  suppose(left, right);
  suppose(size, left);
  return size;
}

void Symbols::unifyUses() {
  Operation *end = &*b.getInsertionPoint();
  SmallVector<std::pair<Value, Value>> replacements;
  for (const auto &[size, value] : std::map(values))
    if (resolve(size) != size)
      replacements.emplace_back(value, valueOf(size));
  for (auto [from, to] : replacements)
    from.replaceUsesWithIf(to, [&](OpOperand &use) {
      Operation *user = use.getOwner();
      return user->getBlock() != end->getBlock() || end->isBeforeInBlock(user);
    });
}

} // namespace attn::import
