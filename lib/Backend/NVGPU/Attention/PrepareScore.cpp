#include "lib/Backend/NVGPU/Attention/PrepareScore.h"

#include "lib/Emit/Expr.h"
#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn::nvgpu {

using Flags = arith::FastMathFlags;

static void addIdentityScore(Builder &b, PartialOp op) {
  Block *body = b.createBlock(&op.getScore(), {}, b.getF32Type(), b.getLoc());
  for (size_t i = 0; i <= op.getOrigin().size(); ++i)
    body->addArgument(b.getI32Type(), b.getLoc());
  for (Value capture : op.getCaptures()) {
    Type type = capture.getType();
    if (auto table = dyn_cast<ShapedType>(type))
      type = b.getType<TableType>(table.getRank(), table.getElementType());
    body->addArgument(type, b.getLoc());
  }
  YieldOp::create(b, body->getArgument(0));
}

static void moveScaleIntoRegion(Builder &b, PartialOp op) {
  Value argument = op.getScore().getArgument(0);
  b.setInsertionPointToStart(&op.getScore().front());
  Value scaled = Expr(b, argument) * op.getScale().convertToDouble();
  if (scaled != argument)
    argument.replaceAllUsesExcept(scaled, scaled.getDefiningOp());
  op.setScaleAttr(b.getF64FloatAttr(1));
}

static void moveLastFactorOut(Builder &b, PartialOp op) {
  OpOperand &result = op.getScore().front().getTerminator()->getOpOperand(0);
  auto product = result.get().getDefiningOp<arith::MulFOp>();
  APFloat factor(0.0F);
  if (!product || !matchPattern(product.getRhs(), m_ConstantFloat(&factor)) ||
      !factor.isNormal() || factor.isNegative())
    return;
  result.set(product.getLhs());
  op.setScaleAttr(b.getF64FloatAttr(factor.convertToDouble()));
}

static void allow(Operation *op, Flags flags) {
  if (auto fast = dyn_cast<arith::ArithFastMathInterface>(op))
    op->setAttr(fast.getFastMathAttrName(),
                arith::FastMathFlagsAttr::get(op->getContext(), flags));
}

/// What does not depend on the score, such as a bucket's index, stays exact.
static void allowFastInstructions(PartialOp op) {
  bool isF32 = getElementTypeOrSelf(op.getQuery()).isF32();
  SetVector<Operation *> users;
  getForwardSlice(op.getScore().getArgument(0), &users);
  for (Operation *user : users) {
    allow(user,
          Flags::contract | Flags::arcp | (isF32 ? Flags::none : Flags::afn));
    for (Value operand : user->getOperands())
      if (auto product = operand.getDefiningOp<arith::MulFOp>())
        allow(product, Flags::contract);
  }
}

void prepareScore(PartialOp op) {
  Builder b(op.getLoc(), op.getContext());
  if (op.getScore().empty()) {
    if (op.getScale().convertToDouble() > 0)
      return;
    addIdentityScore(b, op);
  }
  moveScaleIntoRegion(b, op);
  moveLastFactorOut(b, op);
  allowFastInstructions(op);
}

} // namespace attn::nvgpu
