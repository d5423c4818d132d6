// Finds matrix products in sums of products.

#include "lib/Emit/WidenFloats.h"
#include "lib/Frontend/Raise/Factors.h"
#include "lib/Frontend/Raise/Patterns.h"

using namespace mlir;

namespace attn {

/// The orders of a result's loops to try, nearest to its own first. The last
/// ones make a row of a vector.
static SmallVector<Loops> getOrders(const Loops &own) {
  auto endingIn = [&](int64_t row, int64_t column) {
    Loops loops = llvm::filter_to_vector(own, [&](int64_t loop) {
      return loop == kUnit || (loop != row && loop != column);
    });
    loops.append({row, column});
    return loops;
  };
  SmallVector<Loops> orders;
  if (own.size() >= 2 && own.back() != kUnit)
    orders.push_back(own);
  for (int64_t column : llvm::reverse(own))
    for (int64_t row : llvm::reverse(own))
      if (row != column && row != kUnit && column != kUnit)
        orders.push_back(endingIn(row, column));
  for (int64_t column : llvm::reverse(own))
    if (column != kUnit)
      orders.push_back(endingIn(kUnit, column));
  return orders;
}

namespace {

/// A term as a product of two tensors, and of smaller factors.
struct Factoring {
  struct Factor {
    Element element;
    bool divides;
  };

  static std::optional<Factoring> ofTwo(const Element &term);
  static std::optional<Factoring> ofAll(const Element &term,
                                        ArrayRef<int64_t> loops);
  bool collect(const Element &x, bool divides, ArrayRef<int64_t> loops);

  Element lhs, rhs;
  SmallVector<Factor> others;
};

} // namespace

static std::optional<Element> findFactor(const Element &factor) {
  std::optional<Element> stored = factor.stored();
  if (!stored && factor.is<arith::ExtFOp>())
    stored = factor.operand(0).stored();
  return stored;
}

std::optional<Factoring> Factoring::ofTwo(const Element &term) {
  if (!term.is<arith::MulFOp>())
    return std::nullopt;
  std::optional<Element> lhs = findFactor(term.operand(0));
  std::optional<Element> rhs = findFactor(term.operand(1));
  return lhs && rhs ? std::optional(Factoring{*lhs, *rhs}) : std::nullopt;
}

/// Takes apart what runs along all `loops`, which is too large to store.
bool Factoring::collect(const Element &x, bool divides,
                        ArrayRef<int64_t> loops) {
  constexpr size_t kMaxFactors = 8;
  std::optional<Element> stored = findFactor(x);
  if (!stored && x.settled().at.empty() &&
      !isa<linalg::LinalgOp>(x.settled().value.getParentBlock()->getParentOp()))
    stored = x.settled();
  if (stored && !stored->runsAlongAll(loops)) {
    others.push_back({*stored, divides});
    return others.size() <= kMaxFactors;
  }
  Element product = x.unconverted();
  return product.is<arith::MulFOp, arith::DivFOp>() &&
         collect(product.operand(0), divides, loops) &&
         collect(product.operand(1), divides != product.is<arith::DivFOp>(),
                 loops);
}

/// The last of `loops` is summed. The two factors are the largest along it.
std::optional<Factoring> Factoring::ofAll(const Element &term,
                                          ArrayRef<int64_t> loops) {
  Factoring result;
  if (!result.collect(term, /*divides=*/false, loops))
    return std::nullopt;
  auto breadth = [&](const Factor &x) {
    return x.divides || !x.element.runsAlong(loops.back())
               ? 0
               : std::ssize(x.element.at) - llvm::count(x.element.at, kUnit);
  };
  for (Element *factor : {&result.lhs, &result.rhs}) {
    Factor *broadest = std::ranges::max_element(result.others, {}, breadth);
    if (result.others.empty() || breadth(*broadest) == 0)
      return std::nullopt;
    *factor = broadest->element;
    result.others.erase(broadest);
  }
  bool isPlaced = llvm::all_of(result.others, [&](const Factor &x) {
    return !x.element.runsAlong(loops.back()) ||
           result.lhs.runsAlongAll(x.element.at) ||
           result.rhs.runsAlongAll(x.element.at);
  });
  return isPlaced ? std::optional(result) : std::nullopt;
}

/// `x`, times or divided by a factor that runs along none but its loops.
static Element apply(Builder &b, const Element &x,
                     const Factoring::Factor &factor) {
  Type own = getElementTypeOrSelf(x.value);
  Type other = getElementTypeOrSelf(factor.element.value);
  Type type = own == other                   ? own
              : own.isF64() || other.isF64() ? Type(b.getF64Type())
                                             : b.getF32Type();
  Value input = factor.element.value;
  if (isa<TensorType>(input.getType()))
    input = arrange(b, factor.element, x.at);
  Value empty = createEmpty(b, cast<ShapedType>(x.value.getType()).clone(type),
                            sizesOf(b, x.value));
  return {mapTensors(b, {whole(x.value), {input, loopsOf(x.value)}},
                     whole(empty),
                     [&](ArrayRef<Expr> y) {
                       Expr lhs = y[0].to(type), rhs = y[1].to(type);
                       return factor.divides ? lhs / rhs : lhs * rhs;
                     }),
          x.at};
}

/// The sum as a product, unless no loop belongs to one factor alone.
static std::optional<Element> multiply(Builder &b, const Factoring &factors,
                                       const Element &result,
                                       bool takesVectors) {
  int64_t depth = std::ssize(result.at);
  Product written{factors.lhs, factors.rhs, depth,
                  getElementTypeOrSelf(result.value)};
  if (!written.covers(result.at))
    return std::nullopt;
  for (const Loops &loops : getOrders(result.at))
    for (Product product : {written, written.swapped()}) {
      if (!product.fits(loops) || (atRows(loops) == kUnit && !takesVectors))
        continue;
      for (const Factoring::Factor &factor : factors.others)
        if (factor.element.runsAlong(depth)) {
          Element &side = product.lhs.runsAlongAll(factor.element.at)
                              ? product.lhs
                              : product.rhs;
          side = apply(b, side, factor);
        }
      Element total = product.create(b, loops);
      for (const Factoring::Factor &factor : factors.others)
        if (!factor.element.runsAlong(depth))
          total = apply(b, total, factor);
      total.value = convertFloats(b, total.value, product.elementType);
      return total;
    }
  return std::nullopt;
}

static LogicalResult raiseContraction(linalg::GenericOp op,
                                      PatternRewriter &rewriter, Builder &b,
                                      FunctionSizes &) {
  if (op.getNumResults() != 1 || op.getNumReductionLoops() == 0 ||
      !isMemoryEffectFree(op))
    return rewriter.notifyMatchFailure(
        op, "it is not one reduction without effects");
  Element result = Element::of(op.getResult(0));
  Loops loops = result.at;
  loops.push_back(std::ssize(result.at));
  std::optional<Reduction> sum = Reduction::match(result, loops.back());
  if (!sum || !isa<arith::AddFOp>(sum->combiner) ||
      !sum->term.unconverted().is<arith::MulFOp, arith::DivFOp>())
    return rewriter.notifyMatchFailure(
        op, "it is not a sum of products along one loop");

  // A weighted sum that was not written as a product is best left as it is.
  std::optional<Element> product;
  if (std::optional<Factoring> two = Factoring::ofTwo(sum->term))
    product = multiply(b, *two, result, /*takesVectors=*/!sum->term.stored());
  if (std::optional<Factoring> all =
          product ? std::nullopt : Factoring::ofAll(sum->term, loops))
    product = multiply(b, *all, result, /*takesVectors=*/false);
  if (!product)
    return rewriter.notifyMatchFailure(
        op, "no two stored factors have a loop each that the other lacks");
  Value total = arrangeLike(b, *product, result);
  if (sum->start.asNumber() != 0.0)
    total = arith::AddFOp::create(b, total, sum->start.value);
  rewriter.replaceOp(op, total);
  return success();
}

void addContractionRewrite(Rewrites &rewrites) {
  rewrites.add("raise-contraction", raiseContraction);
}

} // namespace attn
