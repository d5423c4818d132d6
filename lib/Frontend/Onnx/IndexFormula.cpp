#include "lib/Frontend/Onnx/IndexFormula.h"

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
  Shape source;
  return TypeSwitch<Operation *, Formula>(tensor.getDefiningOp())
      .Case([&](arith::ConstantOp op) {
        return fit(cast<DenseIntElementsAttr>(op.getValue()), point);
      })
      .Case([&](linalg::GenericOp op) -> Formula {
        if (op.getNumReductionLoops() > 0)
          return std::nullopt;
        return scalarOf(op.getBody()->back().getOperand(0), op, point);
      })
      .Case([&](tensor::CastOp op) { return elementOf(op.getSource(), point); })
      .Case([&](tensor::ExpandShapeOp op) {
        for (const ReassociationIndices &group : op.getReassociationIndices()) {
          Size &position = source.emplace_back();
          for (int64_t i : group)
            position =
                position * sizeOf(op.getMixedOutputShape()[i]) + point[i];
        }
        return elementOf(op.getSrc(), source);
      })
      .Case([&](tensor::CollapseShapeOp op) -> Formula {
        source.resize(op.getSrcType().getRank());
        auto isLong = [&](int64_t i) {
          return op.getSrcType().getDimSize(i) != 1;
        };
        for (auto [group, x] : llvm::zip(op.getReassociationIndices(), point)) {
          if (llvm::count_if(group, isLong) > 1)
            return std::nullopt;
          for (int64_t i : llvm::make_filter_range(group, isLong))
            source[i] = x;
        }
        return elementOf(op.getSrc(), source);
      })
      .Case([&](tensor::ExtractSliceOp op) {
        for (auto [first, step, x] :
             llvm::zip_equal(op.getMixedOffsets(), op.getMixedStrides(), point))
          source.push_back(sizeOf(first) + sizeOf(step) * x);
        return elementOf(op.getSource(), source);
      })
      .Case([&](tensor::ConcatOp op) -> Formula {
        source.assign(point.begin(), point.end());
        Size &x = source[op.getDim()];
        for (Value part : op.getInputs()) {
          int64_t size =
              cast<ShapedType>(part.getType()).getShape()[op.getDim()];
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
