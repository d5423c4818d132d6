#include "lib/Inspect/Work.h"

#include "dialect/Axes.h"
#include "dialect/Loads.h"
#include "dialect/ProductOps.h"
#include "dialect/RecurrenceOps.h"
#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

static std::string formatAmount(double amount, double step,
                                ArrayRef<const char *> units) {
  if (std::isnan(amount))
    return fmt::format("? {}", units.front());
  while (amount >= 999.5 && units.size() > 1) {
    amount /= step;
    units = units.drop_front();
  }
  return fmt::format("{:.3g} {}", amount, units.front());
}

std::string formatBytes(double bytes) {
  return formatAmount(bytes, 1024, {"B", "KiB", "MiB", "GiB", "TiB"});
}

std::string formatWork(double flop, double bytes) {
  return formatAmount(flop, 1000,
                      {"FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"}) +
         ", " + formatBytes(bytes) + " read and written";
}

static double toAmount(Evaluator::Number number) {
  return number ? static_cast<double>(*number)
                : std::numeric_limits<double>::quiet_NaN();
}

double Amounts::valueOf(Value size) { return toAmount(numbers.valueOf(size)); }

double Amounts::sizeOf(Extent extent) {
  return toAmount(numbers.sizeOf(extent));
}

double Amounts::elementsOf(Value shaped) {
  double count = 1;
  for (int64_t axis : llvm::seq(std::ssize(shapeOf(shaped))))
    count *= sizeOf({shaped, axis});
  return count;
}

static double elementBytes(Value shaped) {
  return DataLayout().getTypeSize(getElementTypeOrSelf(shaped));
}

double Amounts::bytesOf(Value shaped) {
  return elementsOf(shaped) * elementBytes(shaped);
}

/// A region's last arguments are the captures. Null if `argument` is none.
static Value findCapture(LoadRegions op, BlockArgument argument) {
  OperandRange captures = op.getCapturesMutable();
  size_t fromEnd =
      argument.getOwner()->getNumArguments() - argument.getArgNumber();
  return fromEnd <= captures.size() ? captures[captures.size() - fromEnd]
                                    : Value();
}

static SmallVector<Value> findReadTensors(LoadRegions op, Region &region) {
  SmallVector<Value> tensors;
  region.walk([&](ReadOp read) {
    tensors.push_back(findCapture(op, cast<BlockArgument>(read.getTable())));
  });
  return tensors;
}

SmallVector<Value> findSources(LoadRegions op, unsigned matrix) {
  return findReadTensors(op, *op.getLoad(matrix));
}

/// For each row, a read takes one element if no column moves it, and at most
/// one row of its tensor if columns move its last index alone.
llvm::MapVector<Value, double> Amounts::countLoads(LoadRegions op,
                                                   unsigned matrix) {
  Value operand = op->getOperand(matrix);
  Region &region = *op.getLoad(matrix);
  SetVector<Operation *> moved;
  Value column = region.getArgument(shapeOf(operand).size() - 1);
  getForwardSlice(column, &moved);
  auto moves = [&](Value index) {
    return index == column || moved.contains(index.getDefiningOp());
  };
  double width = sizeOf({operand, kColumns});
  llvm::MapVector<Value, double> alongRows, amounts;
  region.walk([&](ReadOp read) {
    Value tensor = findCapture(op, cast<BlockArgument>(read.getTable()));
    if (read.getIndices().empty())
      amounts[tensor] += 1;
    else if (llvm::any_of(read.getIndices().drop_back(), moves))
      amounts[tensor] += width;
    else
      alongRows[tensor] += moves(read.getIndices().back()) ? width : 1;
  });
  for (auto [tensor, count] : alongRows)
    amounts[tensor] += std::min(count, sizeOf({tensor, kColumns}));
  double rows = elementsOf(operand) / std::max(width, 1.0);
  for (auto &[tensor, amount] : amounts)
    amount = std::min(rows * amount * elementBytes(tensor), bytesOf(tensor));
  return amounts;
}

static bool isPartOfKey(Operation *op, unsigned operand) {
  auto attention = dyn_cast<AttentionOp>(op);
  return attention && attention.getValueInKey() && operand == kValue;
}

double Amounts::countBytesPerElement(Operation *op, unsigned matrix) {
  auto loads = dyn_cast<LoadRegions>(op);
  if (isPartOfKey(op, matrix))
    return 0;
  if (!loads || !loads.getLoad(matrix))
    return elementBytes(op->getOperand(matrix));
  return llvm::sum_of(llvm::make_second_range(countLoads(loads, matrix)), 0.0) /
         std::max(elementsOf(op->getOperand(matrix)), 1.0);
}

double Amounts::countBytes(Operation *op) {
  SetVector<Value> whole(op->result_begin(), op->result_end());
  llvm::MapVector<Value, double> parts;
  auto loads = dyn_cast<LoadRegions>(op);
  DenseSet<Value> onlyLoaded;
  for (unsigned matrix : llvm::seq(loads ? loads.countMatrices() : 0)) {
    if (!loads.getLoad(matrix))
      continue;
    onlyLoaded.insert(op->getOperand(matrix));
    for (auto [tensor, bytes] : countLoads(loads, matrix)) {
      onlyLoaded.insert(tensor);
      if (!isPartOfKey(op, matrix))
        parts[tensor] = std::min(parts[tensor] + bytes, bytesOf(tensor));
    }
  }
  if (!onlyLoaded.empty())
    for (Region *region : findCapturingRegions(loads))
      if (!llvm::is_contained(llvm::make_pointer_range(loads.getLoadRegions()),
                              region))
        for (Value tensor : findReadTensors(loads, *region))
          onlyLoaded.erase(tensor);

  auto dps = dyn_cast<DestinationStyleOpInterface>(op);
  for (OpOperand &use : op->getOpOperands()) {
    unsigned number = use.getOperandNumber();
    bool isStoredMatrix =
        loads && number < loads.countMatrices() && !loads.getLoad(number);
    if ((!dps || !dps.isDpsInit(&use)) && !isPartOfKey(op, number) &&
        (isStoredMatrix || !onlyLoaded.contains(use.get())))
      whole.insert(use.get());
  }
  for (Value tensor : whole)
    if (isa<TensorType>(tensor.getType()))
      parts[tensor] = bytesOf(tensor);
  return llvm::sum_of(llvm::make_second_range(parts), 0.0);
}

double Amounts::countFlop(Operation *op) {
  if (auto product = dyn_cast<ProductOp>(op)) {
    double sums = 0;
    for (auto [i, output] : llvm::enumerate(product.getOutputs()))
      sums += product.isCache(i)
                  ? elementsOf(output) * sizeOf({product.getInput(), kRows}) /
                        std::max<double>(sizeOf({output, kRows}), 1)
                  : elementsOf(output);
    return 2 * sums * sizeOf(product.getDepth());
  }
  if (auto convolution = dyn_cast<ConvolveOp>(op))
    return 2 * elementsOf(convolution.getOutput()) *
           sizeOf({convolution.getWeight(), 1});
  // Each row of the output reads a state, and each of V updates one.
  if (auto recurrence = dyn_cast<LinearAttentionOp>(op)) {
    auto layout = recurrence.getKeyLayout();
    double reads =
        recurrence.getOutput() ? elementsOf(recurrence.getOutput()) : 0;
    double updates =
        elementsOf(recurrence.getValue()) * (recurrence.getDelta() ? 2 : 1);
    return 2 * (reads + updates) *
           sizeOf({recurrence.getKey(), layout ? layout->back() : kColumns});
  }
  auto linalg = dyn_cast<linalg::LinalgOp>(op);
  if (!linalg)
    return 0;
  double flop = llvm::count_if(*linalg.getBlock(), [](Operation &scalar) {
    return scalar.hasTrait<OpTrait::Elementwise>() &&
           isa<FloatType>(scalar.getResult(0).getType()) &&
           !isa<CastOpInterface, arith::SelectOp>(scalar);
  });
  for (unsigned loop : llvm::seq(linalg.getNumLoops())) {
    Value operand;
    unsigned axis = 0;
    if (succeeded(linalg.mapIterationSpaceDimToOperandDim(loop, operand, axis)))
      flop *= sizeOf({operand, axis});
  }
  return flop;
}

} // namespace attn
