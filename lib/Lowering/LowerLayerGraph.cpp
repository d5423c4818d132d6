#include "lib/Lowering/LowerLayerGraph.h"

#include "lib/Emit/MapTensors.h"
#include "lib/Emit/Scope.h"
#include "lib/Memory/Caches.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

using namespace mlir;

namespace attn {

Value lowerRotation(Builder &b, RotateOp op) {
  Value input = op.getInput();
  Type type = getComputeType(op);
  ArrayRef<int64_t> table = op.getTable().getType().getShape();
  int64_t width = table.back(), headWidth = op.getHeadWidthAttr().getInt();
  Value empty = createEmpty(b, op.getType(), sizesOf(b, input));
  return mapTensors(b, whole(input), whole(empty), [&](ArrayRef<Expr> x) {
    Exprs point = getPoint(b, input);
    // Vectors divide quickly only in 32 bits. Channels that stay as they are
    // read the table too, and wrap around so that the reads stay consecutive.
    Expr column = point.back().toI32();
    Expr channel = headWidth ? column % headWidth : column;
    Expr own = channel % width;
    Expr partner = op.getPairing() == Pairing::Interleaved
                       ? own ^ 1
                       : (own + width / 2) % width;
    auto factor = [&](int64_t row) {
      Exprs at;
      for (auto [size, index] : llvm::zip(table.drop_back(3), point))
        at.push_back(size == 1 ? indexConstant(b, 0) : index);
      at.append({point.end()[-2], indexConstant(b, row), own.toIndex()});
      return Expr(b, tensor::ExtractOp::create(b, op.getTable(), unwrap(at)));
    };
    point.back() = (column - channel + partner).toIndex();
    Expr other(b, tensor::ExtractOp::create(b, input, unwrap(point)));
    Expr turned = x[0].to(type) * factor(0).to(type);
    turned = turned + other.to(type) * factor(1).to(type);
    return select(channel < width, turned.to(x[0].type()), x[0]);
  });
}

/// Chooses each element of the whole cache, which needs no scatter.
static Value selectRows(Builder &b, AppendOp op) {
  Expr count = sizeOf(b, {op.getRows(), -2});
  return mapTensors(
      b, whole(op.getPositions()), whole(op.getCache()), [&](ArrayRef<Expr> x) {
        Exprs point = getPoint(b, op.getCache());
        Expr &row = point.end()[-2];
        row = row - x[0].toIndex();
        Expr element = x[1], hasBegun = row >= 0;
        ifThen(hasBegun & (row < count), {element}, [&] {
          element = {b,
                     tensor::ExtractOp::create(b, op.getRows(), unwrap(point))};
        });
        return element;
      });
}

Value lowerAppend(Builder &b, AppendOp op) {
  Value cache = op.getCache();
  bool isKernel = op->getParentOfType<ModuleOp>()->hasAttr(kStandaloneAttr);
  // An argument is read-only. This copy goes straight to the result's buffer,
  // and is skipped when the caller makes that the argument's.
  if (isKernel && isa<BlockArgument>(cache) &&
      isa<FunctionOpInterface>(cache.getParentBlock()->getParentOp())) {
    auto copy = linalg::CopyOp::create(
        b, cache, createEmpty(b, cache.getType(), sizesOf(b, cache)));
    copy->setAttr(kCacheAttr, b.getUnitAttr());
    cache = copy.getResult(0);
  }
  if (!op.getPositions().getType().isIndex())
    return isKernel
               ? AppendOp::create(b, op.getRows(), cache, op.getPositions())
               : selectRows(b, op);

  int64_t rank = op.getType().getRank();
  SmallVector<OpFoldResult> offsets(rank, b.getIndexAttr(0));
  SmallVector<OpFoldResult> strides(rank, b.getIndexAttr(1));
  offsets[rank - 2] = op.getPositions();
  return tensor::InsertSliceOp::create(
      b, op.getRows(), cache, offsets,
      tensor::getMixedSizes(b, b.getLoc(), op.getRows()), strides);
}

} // namespace attn
