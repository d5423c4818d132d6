// However a softmax is spelled, it sums exponentials of its scores, alone or
// times V. An activation such as a sigmoid adds to its exponential first.

#include "lib/Fusion/UnraisedSoftmax.h"

#include "dialect/AttnDialect.h"
#include "dialect/RecurrenceOps.h"
#include "lib/Fusion/MatchAttention.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Tosa/IR/TosaOps.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {
namespace {

/// How a value follows from a product, element by element.
struct Lineage {
  Operation *product = nullptr;
  /// The exponential that it is a multiple of, if any.
  Operation *power = nullptr;
};

class Tracer {
public:
  void visit(Operation *op);
  Operation *findStored() const;

private:
  void visitLinalg(linalg::LinalgOp op);
  void visitProduct(Operation *op);
  void noteSum(Value term);
  bool keepsPower(Operation *op, OpOperand &operand) const;

  DenseMap<Value, Lineage> lineages;
  SmallVector<Lineage> summed;
  DenseSet<Operation *> returned;
};

} // namespace

/// A projection's weight is a constant, or one matrix for the whole batch.
static bool isWeight(Value factor, Operation *product) {
  while (
      isa_and_present<linalg::TransposeOp, tosa::TransposeOp, tosa::ReshapeOp>(
          factor.getDefiningOp()))
    factor = factor.getDefiningOp()->getOperand(0);
  auto type = dyn_cast<RankedTensorType>(factor.getType());
  auto result = dyn_cast<RankedTensorType>(product->getResult(0).getType());
  return matchPattern(factor, m_Constant()) ||
         (type && result && type.hasStaticShape() && type.getRank() == 2 &&
          result.getRank() > 2);
}

void Tracer::noteSum(Value term) {
  if (Lineage lineage = lineages.lookup(term); lineage.power)
    summed.push_back(lineage);
}

void Tracer::visitProduct(Operation *op) {
  ValueRange factors = op->getOperands().take_front(2);
  for (Value factor : factors)
    noteSum(factor);
  if (!op->hasAttr(kBlockAttr) &&
      llvm::none_of(factors, [&](Value x) { return isWeight(x, op); }))
    lineages[op->getResult(0)] = {op};
}

void Tracer::visitLinalg(linalg::LinalgOp op) {
  for (OpOperand *operand : op.getOpOperandsMatchingBBargs())
    lineages[op.getMatchingBlockArgument(operand)] =
        lineages.lookup(operand->get());
  for (Operation &scalar : op.getBlock()->without_terminator())
    visit(&scalar);
  bool reduces = op.getNumReductionLoops() > 0;
  for (auto [result, yielded] : llvm::zip(
           op->getResults(), op.getBlock()->getTerminator()->getOperands())) {
    if (!reduces)
      lineages[result] = lineages.lookup(yielded);
    else if (auto sum = yielded.getDefiningOp<arith::AddFOp>())
      for (Value term : sum->getOperands())
        noteSum(term);
  }
  if (reduces && op.getNumDpsInputs() == 2 && op->getNumResults() == 1 &&
      linalg::isaContractionOpInterface(op))
    visitProduct(op);
}

/// Whether `op` scales, converts, moves or hides the elements of `operand`.
bool Tracer::keepsPower(Operation *op, OpOperand &operand) const {
  if (isa<arith::SelectOp, tosa::SelectOp>(op))
    return operand.getOperandNumber() > 0 &&
           !lineages.lookup(op->getOperand(3 - operand.getOperandNumber()))
                .product;
  if (isa<arith::DivFOp>(op))
    return operand.getOperandNumber() == 0;
  return isa<arith::MulFOp, arith::ExtFOp, arith::TruncFOp, ScaleOp,
             tosa::MulOp, tosa::CastOp, tosa::ReshapeOp, tosa::TransposeOp,
             tosa::SliceOp, tosa::ConcatOp, tosa::PadOp>(op) ||
         isa<tensor::TensorDialect>(op->getDialect());
}

void Tracer::visit(Operation *op) {
  if (!op->isRegistered())
    return;
  if (auto linalg = dyn_cast<linalg::LinalgOp>(op))
    return visitLinalg(linalg);
  if (isa<MatmulOp, tosa::MatMulOp>(op))
    return visitProduct(op);
  if (isa<tosa::ReduceSumOp>(op))
    return noteSum(op->getOperand(0));
  if (isa<func::ReturnOp>(op))
    for (Value result : op->getOperands())
      returned.insert(lineages.lookup(result).product);
  if (isa<AttentionOp, LinearAttentionOp, GroupNormOp, LogSumExpOp,
          tensor::DimOp, tensor::EmptyOp, tosa::ReduceMaxOp, tosa::ReduceMinOp>(
          op))
    return;
  for (Region &region : op->getRegions())
    for (Operation &inner : region.getOps())
      visit(&inner);

  Lineage lineage;
  for (OpOperand &operand : op->getOpOperands()) {
    Lineage own = lineages.lookup(operand.get());
    if (own.power && keepsPower(op, operand))
      lineage = own;
    else if (!lineage.product)
      lineage.product = own.product;
  }
  bool isPower = isa<math::PowFOp, tosa::PowOp>(op)
                     ? lineages.lookup(op->getOperand(1)).product != nullptr
                     : isa<math::ExpOp, math::Exp2Op, tosa::ExpOp>(op);
  if (lineage.product && isPower)
    lineage.power = op;
  for (Value result : op->getResults())
    lineages[result] = lineage;
}

Operation *Tracer::findStored() const {
  for (const Lineage &lineage : summed)
    if (!returned.contains(lineage.product))
      return lineage.power;
  return nullptr;
}

Operation *findUnraisedSoftmax(Operation *root) {
  Tracer tracer;
  tracer.visit(root);
  return tracer.findStored();
}

} // namespace attn
