#include "lib/Backend/NVGPU/ScaledBytes.h"

#include "dialect/NumberFormat.h"
#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Emit/Regions.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"

#include <numeric>

using namespace mlir;

namespace attn::nvgpu {

static Value skipIndexCasts(Value index) {
  while (isa_and_nonnull<arith::IndexCastOp, arith::IndexCastUIOp>(
      index.getDefiningOp()))
    index = index.getDefiningOp()->getOperand(0);
  return index;
}

/// A view in blocks finds a position as `p / n · n + p % n`. This gives p.
static Value skipBlocks(Value index) {
  index = skipIndexCasts(index);
  auto sum = index.getDefiningOp<arith::AddIOp>();
  auto start = sum ? sum.getLhs().getDefiningOp<arith::MulIOp>() : nullptr;
  auto rest = sum ? sum.getRhs().getDefiningOp<arith::RemUIOp>() : nullptr;
  auto block = start ? start.getLhs().getDefiningOp<arith::DivUIOp>() : nullptr;
  if (!rest || !block || block.getLhs() != rest.getLhs() ||
      block.getRhs() != rest.getRhs() || start.getRhs() != rest.getRhs())
    return index;
  return skipIndexCasts(rest.getLhs());
}

/// A rounding to 16 bits or more may be left out.
static void collectFactors(Value value, SmallVectorImpl<Value> &factors) {
  Operation *op = value.getDefiningOp();
  if (!isa_and_nonnull<arith::MulFOp, arith::ExtFOp, arith::TruncFOp>(op) ||
      value.getType().getIntOrFloatBitWidth() < 16)
    return factors.push_back(value);
  for (Value operand : op->getOperands())
    collectFactors(operand, factors);
}

/// Nothing unless each index is a coordinate of its own or 0, and the last is
/// the last.
static std::optional<SmallVector<int>> findLayout(ReadOp read,
                                                  ArrayRef<int64_t> shape) {
  SmallVector<int> layout(shape.size(), -1);
  for (auto [i, index] : llvm::enumerate(read.getIndices())) {
    if (matchPattern(index, m_Zero()))
      continue;
    auto coordinate = dyn_cast<BlockArgument>(skipBlocks(index));
    if (!coordinate || coordinate.getArgNumber() >= shape.size() ||
        std::exchange(layout[coordinate.getArgNumber()], i) >= 0)
      return std::nullopt;
  }
  for (auto [dimension, size] : llvm::zip_equal(layout, shape))
    if (dimension < 0 && size != 1)
      return std::nullopt;
  if (layout.back() < 0 || layout.back() + 1 != std::ssize(read.getIndices()))
    return std::nullopt;
  return layout;
}

std::optional<ScaledBytes> ScaledBytes::match(LoadRegions op,
                                              unsigned operand) {
  ScaledBytes bytes;
  bytes.op = op;
  bytes.operand = operand;
  bytes.region = op.getLoad(operand);
  if (!bytes.region)
    return std::nullopt;
  collectFactors(bytes.region->front().back().getOperand(0), bytes.factors);
  for (Value &factor : bytes.factors) {
    bytes.read = factor.getDefiningOp<ReadOp>();
    if (!bytes.read || !isFloat8(factor.getType()))
      continue;
    bytes.layout.resize(shapeOf(op->getOperand(operand)).size());
    int64_t width = shapeOf(bytes.getTable().get()).back();
    if (width <= 0 || width % chunkBytes != 0)
      continue;
    if (auto layout =
            findLayout(bytes.read, shapeOf(op->getOperand(operand)))) {
      bytes.layout = *layout;
      bytes.factors.erase(&factor);
      return bytes;
    }
  }
  return std::nullopt;
}

SmallVector<ScaledBytes, 0> ScaledBytes::matchAll(LoadRegions op) {
  SmallVector<ScaledBytes, 0> all;
  for (unsigned operand : llvm::seq(op.countMatrices())) {
    std::optional<ScaledBytes> bytes = match(op, operand);
    if (!bytes)
      return {};
    all.push_back(*bytes);
  }
  return all;
}

OpOperand &ScaledBytes::getTable() const {
  unsigned argument = cast<BlockArgument>(read.getTable()).getArgNumber();
  return op.getCapturesMutable()[argument - layout.size()];
}

Strided ScaledBytes::getMemory(Builder &b) const {
  Strided table(b, getTable().get()), memory = table;
  memory.sizes = Strided(b, op->getOperand(operand)).sizes;
  memory.strides.clear();
  for (auto [size, dimension] : llvm::zip_equal(memory.sizes, layout)) {
    memory.strides.push_back(dimension < 0 ? size.like(0)
                                           : table.strides[dimension]);
    if (dimension >= 0)
      size = min(size, table.sizes[dimension]);
  }
  return memory;
}

int64_t ScaledBytes::findPeriod(unsigned axis) const {
  Value coordinate = region->getArgument(axis);
  DenseMap<Value, int64_t> periods = {{coordinate, 1}};
  auto periodOf = [&](ValueRange values) {
    int64_t period = 0;
    for (Value value : values)
      period = std::gcd(period, periods.lookup(value));
    return period;
  };
  for (Operation &inner : region->front()) {
    int64_t period = periodOf(inner.getOperands());
    APInt number;
    if (inner.getNumOperands() == 2 &&
        skipIndexCasts(inner.getOperand(0)) == coordinate &&
        matchPattern(inner.getOperand(1), m_ConstantInt(&number)) &&
        number.isStrictlyPositive()) {
      if (isa<arith::DivUIOp, arith::DivSIOp, arith::FloorDivSIOp>(inner))
        period = number.getSExtValue();
      else if (isa<arith::ShRUIOp, arith::ShRSIOp>(inner) && number.slt(31))
        period = int64_t{1} << number.getSExtValue();
    }
    for (Value result : inner.getResults())
      periods[result] = period;
  }
  int64_t size = shapeOf(op->getOperand(operand))[axis];
  return ShapedType::isStatic(size) && size <= periodOf(factors)
             ? 0
             : periodOf(factors);
}

Expr ScaledBytes::scaleAt(ArrayRef<Expr> point) const {
  Builder &b = point.front().builder();
  Exprs own;
  for (auto [index, argument] : llvm::zip_first(point, region->getArguments()))
    own.push_back(index.to(argument.getType()));
  IRMapping values;
  bindRegion(values, *region, {}, ArrayRef(own).drop_back(), own.back(),
             OperandRange(op.getCapturesMutable()));
  Expr scale = f32Constant(b, 1);
  for (Value factor : factors)
    scale = inlineValue(b, *region, factor, values, readTable).toF32() * scale;
  return scale;
}

} // namespace attn::nvgpu
