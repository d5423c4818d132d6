#include "dialect/Shapes.h"

#include "dialect/Tensors.h"
#include "dialect/Verify.h"

using namespace mlir;

namespace attn {

SizeFormula SizeFormula::product(Extent lhs, Extent rhs) {
  SizeFormula size(lhs);
  size.factors.push_back(rhs);
  size.known = (SaturatedInteger::wrap(lhs.staticSize()) *
                SaturatedInteger::wrap(rhs.staticSize()))
                   .asInteger();
  return size;
}

SizeFormula SizeFormula::quotient(Extent extent, int64_t divisor) {
  SizeFormula size(extent);
  size.divisor = divisor;
  if (ShapedType::isStatic(size.known))
    size.known /= divisor;
  return size;
}

SizeFormula SizeFormula::difference(Extent extent, int64_t subtrahend) {
  SizeFormula size(extent);
  size.subtrahend = subtrahend;
  if (ShapedType::isStatic(size.known))
    size.known -= subtrahend;
  return size;
}

std::optional<Extent> SizeFormula::asExtent() const {
  if (factors.size() != 1 || divisor != 1 || subtrahend != 0)
    return std::nullopt;
  return factors.front();
}

Expr SizeFormula::emit(Builder &b) const {
  if (factors.empty())
    return indexConstant(b, known);
  Expr size = sizeOf(b, factors.front());
  for (Extent factor : llvm::drop_begin(factors))
    size = size * sizeOf(b, factor);
  size = divisor == 1 ? size : size / divisor;
  return subtrahend == 0 ? size : size - subtrahend;
}

SizeFormulas formulasOf(Value tensor, int64_t dropped) {
  SizeFormulas sizes;
  for (int64_t i : llvm::seq(rankOf(tensor) - dropped))
    sizes.emplace_back(Extent(tensor, i));
  return sizes;
}

SmallVector<int64_t> getStaticShape(ArrayRef<SizeFormula> sizes) {
  return llvm::map_to_vector(
      sizes, [](const SizeFormula &size) { return size.staticSize(); });
}

//===----------------------------------------------------------------------===//
// Constraints
//===----------------------------------------------------------------------===//

bool ShapeFacts::equal(Extent lhs, Extent rhs) {
  if (checks)
    checks->requireEqual(lhs, rhs);
  return mayEqual(lhs.staticSize(), rhs.staticSize());
}

bool ShapeFacts::allEqual(ArrayRef<Extent> lhs, ArrayRef<Extent> rhs) {
  return llvm::equal(lhs, rhs, [&](Extent x, Extent y) { return equal(x, y); });
}

bool ShapeFacts::unify(SizeFormula &size, Extent other) {
  if (ShapedType::isDynamic(size.known))
    size.known = other.staticSize();
  if (std::optional<Extent> own = size.asExtent())
    return equal(*own, other);
  if (checks) {
    Exprs sizes = {sizeOf(checks->b, other), size.emit(checks->b)};
    checks->require(attn::equal(sizes[0], sizes[1]),
                    checks->describe(other) + " is {}, but should be {}",
                    sizes);
  }
  return mayEqual(size.known, other.staticSize());
}

bool ShapeFacts::equalLeading(Value lhs, Value rhs, int64_t count) {
  return llvm::all_of(llvm::seq(count),
                      [&](int64_t i) { return equal({lhs, i}, {rhs, i}); });
}

bool ShapeFacts::divides(Extent part, Extent whole) {
  if (checks)
    checks->requireDivides(part, whole);
  return mayDivide(part.staticSize(), whole.staticSize());
}

bool ShapeFacts::splits(Extent whole, int64_t parts, StringRef noun) {
  if (checks)
    checks->requireOf(
        whole, parts, "which {} " + noun + " do not divide",
        [](Expr size, Expr count) { return attn::equal(size % count, 0); });
  return parts > 0 && mayDivide(parts, whole.staticSize());
}

bool ShapeFacts::atLeast(Extent extent, int64_t number, StringRef why) {
  if (checks)
    checks->requireOf(extent, number, "but {} " + why,
                      [](Expr size, Expr least) { return size >= least; });
  return mayEqual(extent.staticSize(), number) || extent.staticSize() > number;
}

bool ShapeFacts::exactly(Extent extent, int64_t number, StringRef why) {
  if (checks)
    checks->requireOf(extent, number, "but {} " + why, attn::equal);
  return mayEqual(extent.staticSize(), number);
}

bool ShapeFacts::broadcasts(Value from, Value to, int64_t skipped) {
  int64_t offset = rankOf(to) - skipped - rankOf(from);
  return offset >= 0 && llvm::all_of(llvm::seq(rankOf(from)), [&](int64_t i) {
           return shapeOf(from)[i] == 1 || equal({from, i}, {to, offset + i});
         });
}

bool ShapeFacts::leads(Value from, int64_t count, Value matrices) {
  return count <= rankOf(matrices) - 2 &&
         llvm::all_of(llvm::seq(count), [&](int64_t i) {
           return shapeOf(from)[i] == 1 || equal({from, i}, {matrices, i});
         });
}

//===----------------------------------------------------------------------===//
// What follows from a rule
//===----------------------------------------------------------------------===//

LogicalResult verifyShapeRule(Operation *op) {
  ShapeFacts facts;
  if (failed(cast<ShapeRule>(op).stateShapes(facts)))
    return failure();
  for (auto [sizes, result] : llvm::zip(facts.results, op->getResults()))
    if (failed(verifyCompatibleShape(getStaticShape(sizes), shapeOf(result))))
      return op->emitOpError() << "gives " << toString(getStaticShape(sizes))
                               << ", not " << toString(shapeOf(result));
  return success();
}

void checkShapeRule(ShapeRule op, SizeChecks &checks) {
  ShapeFacts facts(&checks);
  (void)op.stateShapes(facts);
  for (auto [sizes, result] : llvm::zip(facts.results, op->getResults()))
    for (auto [i, size] : llvm::enumerate(sizes))
      if (ShapedType::isStatic(shapeOf(result)[i]) &&
          ShapedType::isDynamic(size.staticSize()))
        checks.requireDeclared(Extent(result, i), size.emit(checks.b));
}

std::optional<SizeFormulas> findFormulas(Value tensor) {
  auto op = tensor.getDefiningOp<ShapeRule>();
  ShapeFacts facts;
  if (!op || failed(op.stateShapes(facts)) || facts.results.empty())
    return std::nullopt;
  return std::move(facts.results[cast<OpResult>(tensor).getResultNumber()]);
}

LogicalResult reifyByRule(Operation *op, OpBuilder &builder,
                          ReifiedRankedShapedTypeDims &shapes) {
  ShapeFacts facts;
  if (failed(cast<ShapeRule>(op).stateShapes(facts)))
    return failure();
  Builder b(op->getLoc(), builder);
  for (auto [sizes, result] : llvm::zip(facts.results, op->getResults())) {
    SmallVector<OpFoldResult> &shape = shapes.emplace_back();
    for (auto [size, declared] : llvm::zip_equal(sizes, shapeOf(result)))
      shape.push_back(ShapedType::isStatic(declared)
                          ? OpFoldResult(b.getIndexAttr(declared))
                          : size.emit(b).value());
  }
  return success();
}

LogicalResult inferByRule(OwningOpRef<Operation *> draft,
                          SmallVectorImpl<ShapedTypeComponents> &shapes) {
  ShapeFacts facts;
  if (failed(cast<ShapeRule>(*draft).stateShapes(facts)))
    return failure();
  for (const SizeFormulas &sizes : facts.results)
    shapes.emplace_back(ArrayRef<int64_t>(getStaticShape(sizes)));
  return success();
}

} // namespace attn
