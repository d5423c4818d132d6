#include "lib/Emit/Expr.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace attn {

SmallVector<Value> Carried::values() const {
  return llvm::map_to_vector(slots, [](Expr *slot) { return slot->value(); });
}

void Carried::rebind(ValueRange values) const {
  for (auto [slot, value] : llvm::zip_equal(slots, values))
    *slot = Expr(slot->builder(), value);
}

void forLoop(Builder &b, Term begin, Term end, Term step,
             const Carried &carried, function_ref<void(Expr)> body) {
  Type type = b.getIndexType();
  for (const Term &bound : {step, end, begin})
    if (bound.expr())
      type = bound.expr()->type();
  Exprs bounds = {constant(b, type, begin), constant(b, type, end),
                  constant(b, type, step)};
  if (std::optional<int64_t> first = bounds[0].asConstant();
      first && first == bounds[1].asConstant())
    return;
  auto loop = scf::ForOp::create(
      b, bounds[0].value(), bounds[1].value(), bounds[2].value(),
      carried.values(), [](OpBuilder &, Location, Value, ValueRange) {});
  {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToEnd(loop.getBody());
    carried.rebind(loop.getRegionIterArgs());
    body({b, loop.getInductionVar()});
    scf::YieldOp::create(b, carried.values());
  }
  carried.rebind(loop.getResults());
}

void whileLoop(Builder &b, const Carried &carried,
               function_ref<Expr()> condition, function_ref<void()> body) {
  SmallVector<Value> initial = carried.values();
  auto loop = scf::WhileOp::create(b, ValueRange(initial).getTypes(), initial,
                                   nullptr, nullptr);
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(loop.getBeforeBody());
  carried.rebind(loop.getBeforeArguments());
  scf::ConditionOp::create(b, condition().value(), carried.values());
  b.setInsertionPointToStart(loop.getAfterBody());
  carried.rebind(loop.getAfterArguments());
  body();
  scf::YieldOp::create(b, carried.values());
  carried.rebind(loop.getResults());
}

void ifThen(Expr condition, const Carried &carried, function_ref<void()> then,
            function_ref<void()> otherwise) {
  if (std::optional<int64_t> known = condition.asConstant()) {
    if (function_ref<void()> taken = *known ? then : otherwise)
      taken();
    return;
  }
  Builder &b = condition.builder();
  SmallVector<Value> before = carried.values();
  auto branch = scf::IfOp::create(
      b, ValueRange(before).getTypes(), condition.value(),
      /*addThenBlock=*/true, /*addElseBlock=*/otherwise || !before.empty());
  auto fill = [&](Region &region, function_ref<void()> body) {
    if (region.empty())
      return;
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToEnd(&region.front());
    carried.rebind(before);
    if (body)
      body();
    scf::YieldOp::create(b, carried.values());
  };
  fill(branch.getThenRegion(), then);
  fill(branch.getElseRegion(), otherwise);
  carried.rebind(branch.getResults());
}

} // namespace attn
