#include "dialect/SizeChecks.h"

#include "dialect/Tensors.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

void SizeChecks::require(Expr condition, const Twine &message,
                         ArrayRef<Expr> values) {
  RequireOp::create(b, condition,
                    (op->getName().getStringRef() + ": " + message).str(),
                    unwrap(values));
}

void SizeChecks::requireOf(Extent extent, int64_t number, const Twine &why,
                           function_ref<Expr(Expr, Expr)> test) {
  Exprs sizes = {sizeOf(b, extent), indexConstant(b, number)};
  require(test(sizes[0], sizes[1]), describe(extent) + " is {}, " + why, sizes);
}

void SizeChecks::requireEqual(Extent lhs, Extent rhs) {
  Exprs sizes = {sizeOf(b, lhs), sizeOf(b, rhs)};
  require(equal(sizes[0], sizes[1]),
          describe(lhs) + " is {}, but " + describe(rhs) + " is {}", sizes);
}

void SizeChecks::requireDivides(Extent part, Extent whole) {
  Exprs sizes = {sizeOf(b, part), sizeOf(b, whole)};
  Expr quotient = sizes[1] / max(sizes[0], 1);
  require(equal(quotient * sizes[0], sizes[1]),
          describe(part) + " is {}, which does not divide " + describe(whole) +
              ", which is {}",
          sizes);
}

void SizeChecks::requireElements(Extent table, Expr unused) {
  require(unused | (sizeOf(b, table) > 0),
          describe(table) + " is 0, so there is no element to read", {});
}

void SizeChecks::requirePages(Extent pages, Value table, Expr tokens) {
  requireElements(pages, isEmpty(table));
  require(tokens <= kMaxSize, "{} tokens are more than a sequence can have",
          tokens);
}

void SizeChecks::requireDeclared(Extent result, Expr size) {
  int64_t declared = result.staticSize();
  if (ShapedType::isStatic(declared))
    require(equal(size, declared),
            fmt::format("dimension {} of the result is declared as {}, but is "
                        "{{}}",
                        result.dimension, declared),
            size);
}

void SizeChecks::requireSize(Expr size) {
  // One that is another tensor's already is a size.
  if (!size.value().getDefiningOp<tensor::DimOp>())
    require(isWithin(size, 0, kMaxSize),
            fmt::format("{{}} is not a size from 0 to {}", kMaxSize), size);
}

Expr SizeChecks::isEmpty(Value tensor) {
  Expr empty = constant(b, b.getI1Type(), 0);
  for (Expr size : sizesOf(b, tensor))
    empty = empty | equal(size, 0);
  return empty;
}

Expr SizeChecks::isWithin(Expr value, Term lowest, Term highest) {
  Expr isHighEnough = value >= lowest;
  return isHighEnough & (value <= highest);
}

} // namespace attn
