// Host code that describes Q, K and V to TMA.

#include "lib/Backend/NVGPU/Attention/KeyLoops.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "lib/Backend/Shared/Operands.h"
#include "lib/Host/RuntimeCalls.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace attn::nvgpu {

static Value emitTensorMap(Builder &b, Value memref, Expr rows, Expr heads) {
  Strided memory(b, memref);
  auto inI64 = [&](const Exprs &numbers) {
    return createStackArray(b, llvm::map_to_vector(numbers, [](Expr number) {
                              return number.toI64().value();
                            }));
  };
  Expr address = addressOf(memory) + memory.offset * 2;
  Value map = createStackSlot(
      b, LLVM::LLVMArrayType::get(b.getI8Type(), tensorMapBytes));
  callRuntime(b, "attn_rt_tensor_map", {},
              {map, address, i32Constant(b, std::ssize(memory.sizes)),
               inI64(memory.sizes), inI64(memory.strides), rows, heads});
  return map;
}

TensorMaps emitTensorMaps(Builder &b, PartialOp op) {
  TileShape shape(op);
  Expr one = i32Constant(b, 1), keys = one.like(shape.keyTile);
  Expr queries = one.like(shape.queryTile), heads = one;
  if (Exprs sizes = Strided(b, op.getQuery()).sizes;
      op.getHeads() && sizes.size() > 2) {
    queries = clamp(atRows(sizes).toI32(), 1, shape.queryTile);
    heads = shape.queryTile / queries;
  }
  Value query = emitTensorMap(b, op.getQuery(), queries, heads);
  if (op.getPageTable())
    return {.query = query, .queryRows = queries * heads};
  return {query, emitTensorMap(b, op.getKey(), keys, one),
          emitTensorMap(b, op.getValue(), keys, one), queries * heads};
}

} // namespace attn::nvgpu
