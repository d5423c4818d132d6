#include "lib/Emit/WidenFloats.h"

#include "dialect/NumberFormat.h"
#include "dialect/QuantizedOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

static Type withElement(Type type, Type element) {
  auto shaped = dyn_cast<ShapedType>(type);
  return shaped ? shaped.clone(element) : element;
}

Value convertFloats(Builder &b, Value value, Type element) {
  Type from = getElementTypeOrSelf(value);
  Type result = withElement(value.getType(), element);
  if (from == element)
    return value;
  if (from.getIntOrFloatBitWidth() == element.getIntOrFloatBitWidth())
    return convertFloats(b, convertFloats(b, value, b.getF32Type()), element);
  if (from.getIntOrFloatBitWidth() < element.getIntOrFloatBitWidth())
    return arith::ExtFOp::create(b, result, value);
  return arith::TruncFOp::create(b, result, value);
}

static Type widen(Type type, FloatType wide) {
  auto element = dyn_cast<FloatType>(getElementTypeOrSelf(type));
  return element && !isFloat8(element) && element.getWidth() < wide.getWidth()
             ? withElement(type, wide)
             : type;
}

/// The ops whose types must not change.
static SetVector<Operation *> findFixedOps(Region &region) {
  SetVector<Operation *> fixed;
  region.walk([&](Operation *op) {
    if (isa<arith::FPToSIOp, arith::FPToUIOp>(op) ||
        (isa<arith::TruncFOp>(op) && isFloat8(op->getResult(0).getType())))
      fixed.insert(op);
  });
  for (size_t i = 0; i < fixed.size(); ++i)
    for (Value operand : fixed[i]->getOperands())
      if (Operation *producer = operand.getDefiningOp();
          producer && producer->hasTrait<OpTrait::Elementwise>())
        fixed.insert(producer);

  region.walk([&](Operation *op) {
    if (isa<ReadOp, QuantizeOp, arith::BitcastOp, arith::ConstantOp,
            CallOpInterface>(op))
      fixed.insert(op);
  });
  for (Block &block : region)
    fixed.insert(block.getTerminator());
  return fixed;
}

void widenFloats(Region &region, FloatType wide) {
  SetVector<Operation *> fixed = findFixedOps(region);
  SmallVector<std::pair<OpOperand *, Type>> expected;
  region.walk([&](Operation *op) {
    for (OpOperand &use : op->getOpOperands()) {
      Type type = use.get().getType();
      expected.push_back({&use, fixed.contains(op) ? type : widen(type, wide)});
    }
  });

  region.walk([&](Operation *op) {
    if (fixed.contains(op))
      return;
    SmallVector<Value> defined(op->getResults());
    for (Region &inner : op->getRegions())
      for (Block &block : inner)
        llvm::append_range(defined, block.getArguments());
    for (Value value : defined)
      value.setType(widen(value.getType(), wide));
  });

  for (auto [use, type] : expected) {
    // The use may be in a scalar body, which is no place to convert a tensor.
    Builder b(use->getOwner()->getLoc(), region.getContext());
    b.setInsertionPointAfterValue(use->get());
    use->set(convertFloats(b, use->get(), getElementTypeOrSelf(type)));
  }
  region.walk([](Operation *op) {
    if (isa<arith::ExtFOp, arith::TruncFOp>(op) &&
        op->getOperand(0).getType() == op->getResult(0).getType()) {
      op->replaceAllUsesWith(op->getOperands());
      op->erase();
    }
  });
}

} // namespace attn
