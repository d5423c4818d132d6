#include "lib/Memory/ByteSize.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Interfaces/DataLayoutInterfaces.h"

using namespace mlir;

namespace attn {

Expr createByteSize(Builder &b, MemRefType type, ValueRange dynamicSizes) {
  Expr limit = constant(b, b.getI64Type(), kTooManyBytes);
  Expr bytes = constant(
      b, limit.type(),
      llvm::PowerOf2Ceil(DataLayout().getTypeSize(type.getElementType())));
  auto next = dynamicSizes.begin();
  for (int64_t known : type.getShape()) {
    Expr size = ShapedType::isDynamic(known) ? Expr(b, *next++).toI64()
                                             : constant(b, limit.type(), known);
    SmallVector<Value, 2> halves;
    b.createOrFold<arith::MulUIExtendedOp>(halves, bytes, size);
    Expr fits = equal(Expr(b, halves[1]), 0);
    Expr low(b, b.createOrFold<arith::MinUIOp>(halves[0], limit));
    bytes = select(fits, low, limit);
  }
  return bytes;
}

} // namespace attn
