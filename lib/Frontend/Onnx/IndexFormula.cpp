#include "lib/Frontend/Onnx/IndexFormula.h"

#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn::import {
namespace {

using Formula = std::optional<Size>;

class Finder {
public:
  explicit Finder(Symbols &symbols) : symbols(symbols) {}

  Formula elementOf(Value tensor, ArrayRef<Size> point);

private:
  Formula scalarOf(Value scalar, linalg::LinalgOp op, ArrayRef<Size> loops);
  Size sizeOf(OpFoldResult size) {
    std::optional<int64_t> number = getConstantIntValue(size);
    return number ? *number : symbols.sizeOf(cast<Value>(size));
  }

  Symbols &symbols;
  /// The ops that may still be visited.
  int budget = 200;
};

} // namespace

/// Fits a linear function to the constants that `point` ranges over.
static Formula fit(DenseIntElementsAttr constants, ArrayRef<Size> point) {
  ArrayRef<int64_t> shape = constants.getType().getShape();
  SmallVector<int64_t> strides = computeStrides(shape), ranging(shape);
  auto at = [&](int64_t position) {
    return Size(constants.getValues<APInt>()[position].getSExtValue());
  };
  int64_t origin = 0;
  for (auto [i, coordinate] : llvm::enumerate(point))
    if (std::optional<int64_t> fixed = coordinate.asConstant()) {
      if (*fixed < 0 || *fixed >= shape[i])
        return std::nullopt;
      origin += *fixed * strides[i];
      ranging[i] = 1;
    }
  if (constants.empty())
    return std::nullopt;
  auto line = [&](const auto &coordinates) {
    Size sum = at(origin);
    for (auto [size, stride, x] : llvm::zip(ranging, strides, coordinates))
      if (size > 1)
        sum = sum + (at(origin + stride) - at(origin)) * x;
    return sum;
  };
  for (int64_t position : llvm::seq(computeProduct(ranging))) {
    SmallVector<int64_t> offsets =
        delinearize(position, computeStrides(ranging));
    if (at(origin + linearize(offsets, strides)) != line(offsets))
      return std::nullopt;
  }
  return line(point);
}

Formula Finder::scalarOf(Value scalar, linalg::LinalgOp op,
                         ArrayRef<Size> loops) {
  if (!scalar.getType().isIndex() && !scalar.getType().isInteger(64))
    return std::nullopt;
  if (auto argument = dyn_cast<BlockArgument>(scalar)) {
    OpOperand *operand = op.getMatchingOpOperand(argument);
    Shape point;
    for (AffineExpr index : op.getMatchingIndexingMap(operand).getResults()) {
      auto loop = dyn_cast<AffineDimExpr>(index);
      point.push_back(loop ? loops[loop.getPosition()] : 0);
    }
    return elementOf(operand->get(), point);
  }
  Operation *inner = scalar.getDefiningOp();
  if (inner->getParentOp() != op || isa<arith::ConstantOp>(inner))
    return symbols.sizeOf(scalar);
  if (auto index = dyn_cast<linalg::IndexOp>(inner))
    return loops[index.getDim()];
  if (!isa<arith::IndexCastOp, arith::AddIOp, arith::SubIOp, arith::MulIOp>(
          inner))
    return std::nullopt;
  Formula lhs = scalarOf(inner->getOperand(0), op, loops);
  if (!lhs || isa<arith::IndexCastOp>(inner))
    return lhs;
  Formula rhs = scalarOf(inner->getOperand(1), op, loops);
  if (!rhs)
    return std::nullopt;
  if (isa<arith::MulIOp>(inner))
    return *lhs * *rhs;
  return isa<arith::AddIOp>(inner) ? *lhs + *rhs : *lhs - *rhs;
}

Formula Finder::elementOf(Value tensor, ArrayRef<Size> point) {
  if (!tensor.getDefiningOp() || --budget < 0)
    return std::nullopt;
  Operation *producer = tensor.getDefiningOp();
  if (auto source = findSourcePoint<Size>(
          producer, point, [&](OpFoldResult size) { return sizeOf(size); }))
    return elementOf(getViewed(producer), *source);
  return TypeSwitch<Operation *, Formula>(producer)
      .Case([&](arith::ConstantOp op) {
        return fit(cast<DenseIntElementsAttr>(op.getValue()), point);
      })
      .Case([&](linalg::GenericOp op) -> Formula {
        if (op.getNumReductionLoops() > 0)
          return std::nullopt;
        return scalarOf(op.getBody()->back().getOperand(0), op, point);
      })
      .Case([&](tensor::ConcatOp op) -> Formula {
        Shape source(point);
        Size &x = source[op.getDim()];
        for (Value part : op.getInputs()) {
          int64_t size = shapeOf(part)[op.getDim()];
          if (!x.asConstant() || ShapedType::isDynamic(size))
            break;
          if (x.asConstant() < size)
            return elementOf(part, source);
          x = x - size;
        }
        return std::nullopt;
      })
      .Default(std::nullopt);
}

Formula findFormula(Symbols &symbols, Value tensor, ArrayRef<Size> point) {
  return Finder(symbols).elementOf(tensor, point);
}

} // namespace attn::import
