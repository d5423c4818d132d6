// Host code that describes Q, K and V to TMA.

#include "lib/Codegen/Common/Operands.h"
#include "lib/Codegen/Host/RuntimeCalls.h"
#include "lib/Codegen/NVGPU/KeyLoops.h"
#include "lib/Codegen/NVGPU/Resources.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn::nvgpu {

static Value emitTensorMap(Builder &b, Value memref, int tileRows) {
  Strided memory(b, memref);
  auto inI64 = [&](const Exprs &numbers) {
    return createStackArray(b, llvm::map_to_vector(numbers, [](Expr number) {
                              return number.toI64().value();
                            }));
  };
  Expr base(b, memref::ExtractAlignedPointerAsIndexOp::create(b, memory.base));
  Expr address = base + memory.offset * 2;
  Value map = createStackSlot(
      b, LLVM::LLVMArrayType::get(b.getI8Type(), tensorMapBytes));
  callRuntime(b, "attn_rt_tensor_map", {},
              {map, address, i32Constant(b, std::ssize(memory.sizes)),
               inI64(memory.sizes), inI64(memory.strides),
               i32Constant(b, tileRows)});
  return map;
}

TensorMaps emitTensorMaps(Builder &b, PartialOp op) {
  TileShape shape(op);
  return {emitTensorMap(b, op.getQuery(), shape.queryTile),
          emitTensorMap(b, op.getKey(), shape.keyTile),
          emitTensorMap(b, op.getValue(), shape.keyTile)};
}

} // namespace attn::nvgpu
