#include "lib/Inspect/Evaluator.h"

#include "lib/Target/Target.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMTypes.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;

namespace attn {

using Number = Evaluator::Number;

static std::optional<unsigned> getArgumentNumber(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  if (!argument || !isa<func::FuncOp>(argument.getOwner()->getParentOp()))
    return std::nullopt;
  // A GPU's launcher has gained the runtime's state as its first argument.
  Type first = argument.getOwner()->getArgument(0).getType();
  return argument.getArgNumber() - isa<LLVM::LLVMPointerType>(first);
}

Number Evaluator::get(Variable variable) const {
  auto found = variables.find(variable);
  return found == variables.end() ? Number() : found->second;
}

Number Evaluator::look(Variable variable) {
  if (!get(variable))
    missing.insert(variable);
  return get(variable);
}

void Evaluator::set(Variable variable, Number number) {
  known.clear();
  if (number)
    variables[variable] = *number;
  else
    variables.erase(variable);
}

void Evaluator::bind(Value value, int64_t number) {
  known.clear();
  bound[value] = number;
}

Number Evaluator::valueOf(OpFoldResult given) {
  auto value = dyn_cast<Value>(given);
  if (!value)
    return getConstantIntValue(given);
  if (!known.contains(value)) {
    Number number = compute(value);
    known[value] = number;
  }
  return known[value];
}

/// Each op's own folder does the arithmetic.
Number Evaluator::compute(Value value) {
  if (bound.contains(value))
    return bound[value];
  if (std::optional<unsigned> argument = getArgumentNumber(value))
    return look({*argument, kScalar});
  Operation *op = value.getDefiningOp();
  if (!op || op->getNumRegions() != 0 || !value.getType().isIntOrIndex())
    return std::nullopt;
  if (auto dim = dyn_cast<ShapedDimOpInterface>(op)) {
    Number axis = valueOf(dim.getDimension());
    return axis ? sizeOf({dim.getShapedValue(), *axis}) : Number();
  }
  if (auto view = dyn_cast<memref::ExtractStridedMetadataOp>(op)) {
    for (auto [axis, size, stride] :
         llvm::enumerate(view.getSizes(), view.getStrides()))
      if (Extent extent(view.getSource(), axis);
          value == size || value == stride)
        return value == size ? sizeOf(extent) : strideOf(extent);
    return 0;
  }
  if (isa<memref::ExtractAlignedPointerAsIndexOp>(op))
    return 0;
  if (isa<ThreadsOp>(op)) {
    const Chip *chip = Target::of(op)->gpu;
    return chip ? chip->multiprocessors : 1;
  }

  OpFoldResult folded = fold(cast<OpResult>(value));
  return folded ? valueOf(folded) : Number();
}

/// For the few floats on the way to a size. Null if it is unknown.
Attribute Evaluator::foldFloat(Value value) {
  auto result = dyn_cast<OpResult>(value);
  OpFoldResult folded = result && result.getOwner()->getNumRegions() == 0
                            ? fold(result)
                            : OpFoldResult();
  auto same = dyn_cast_if_present<Value>(folded);
  return same ? foldFloat(same) : dyn_cast_if_present<Attribute>(folded);
}

OpFoldResult Evaluator::fold(OpResult result) {
  Operation *op = result.getOwner();
  SmallVector<Attribute> operands;
  for (Value operand : op->getOperands()) {
    Attribute &attribute = operands.emplace_back();
    Type type = operand.getType();
    if (Number number = type.isIntOrIndex() ? valueOf(operand) : Number())
      attribute = IntegerAttr::get(type, *number);
    else if (isa<FloatType>(type))
      attribute = foldFloat(operand);
  }
  // A folder may change its op, and that only for these numbers.
  OwningOpRef<Operation *> copy = op->clone();
  SmallVector<OpFoldResult> results;
  if (failed(copy.get()->fold(operands, results)) || results.empty())
    return {};
  return results[result.getResultNumber()];
}

Number Evaluator::sizeOf(Extent extent) {
  auto [shaped, axis] = extent;
  if (ShapedType::isStatic(extent.staticSize()))
    return extent.staticSize();
  if (std::optional<unsigned> argument = getArgumentNumber(shaped))
    return look({*argument, axis});
  auto result = dyn_cast<OpResult>(shaped);
  if (!result)
    return std::nullopt;
  Operation *op = result.getOwner();
  if (auto view = dyn_cast<memref::ReinterpretCastOp>(op))
    return valueOf(view.getMixedSizes()[axis]);
  if (isa<CastOpInterface, bufferization::ToBufferOp>(op))
    return sizeOf({op->getOperand(0), axis});
  if (auto choice = dyn_cast<arith::SelectOp>(op))
    return sizeOf({choice.getTrueValue(), axis});
  if (auto dps = dyn_cast<DestinationStyleOpInterface>(op))
    return sizeOf({dps.getTiedOpOperand(result)->get(), axis});
  if (auto transpose = dyn_cast<memref::TransposeOp>(op))
    return sizeOf(
        {transpose.getIn(), transpose.getPermutation().getDimPosition(axis)});
  if (auto collapse = dyn_cast<memref::CollapseShapeOp>(op)) {
    ReassociationIndices parts = collapse.getReassociationIndices()[axis];
    int64_t product = 1;
    for (int64_t part : parts) {
      Number size = sizeOf({collapse.getSrc(), part});
      if (!size || llvm::MulOverflow(product, *size, product))
        return std::nullopt;
    }
    return product;
  }
  if (auto branch = dyn_cast<scf::IfOp>(op))
    return sizeOf(
        {branch.thenYield().getOperand(result.getResultNumber()), axis});

  OpBuilder b(op->getNextNode());
  FailureOr<OpFoldResult> size =
      reifyDimOfResult(b, op, result.getResultNumber(), axis);
  if (succeeded(size))
    return valueOf(*size);
  if (!isa<MemRefType>(shaped.getType()))
    return std::nullopt;
  Value folded = b.createOrFold<memref::DimOp>(op->getLoc(), shaped, axis);
  auto same = folded.getDefiningOp<memref::DimOp>();
  return same && same.getSource() == shaped ? Number() : valueOf(folded);
}

Number Evaluator::strideOf(Extent extent) {
  if (auto transpose = extent.tensor.getDefiningOp<memref::TransposeOp>())
    return strideOf(
        {transpose.getIn(),
         transpose.getPermutation().getDimPosition(extent.dimension)});
  int64_t stride = 1;
  while (++extent.dimension < extent.type().getRank()) {
    Number size = sizeOf(extent);
    if (!size || llvm::MulOverflow(stride, *size, stride))
      return std::nullopt;
  }
  return stride;
}

std::set<Variable> Evaluator::findMissing(Value value) {
  known.clear();
  missing.clear();
  valueOf(value);
  return missing;
}

void Evaluator::walkReached(Operation *root,
                            function_ref<void(Operation *)> visit) {
  auto branch = dyn_cast<scf::IfOp>(root);
  Number condition = branch ? valueOf(branch.getCondition()) : Number();
  for (Region &region : root->getRegions()) {
    if (condition && (*condition != 0) != (region.getRegionNumber() == 0))
      continue;
    for (Operation &op : region.getOps()) {
      visit(&op);
      walkReached(&op, visit);
    }
  }
}

} // namespace attn
