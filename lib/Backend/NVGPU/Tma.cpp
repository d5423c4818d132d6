#include "lib/Backend/NVGPU/Tma.h"

#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Host/RuntimeCalls.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace attn::nvgpu {

TensorMap::TensorMap(const Strided &memory, Expr rows, Expr matrices)
    : elementBytes(
          static_cast<int>(memory.elementType.getIntOrFloatBitWidth() / 8)) {
  Builder &b = rows.builder();
  auto inI64 = [&](const Exprs &numbers) {
    return createStackArray(b, llvm::map_to_vector(numbers, [](Expr number) {
                              return number.toI64().value();
                            }));
  };
  Expr address = addressOf(memory) + memory.offset * elementBytes;
  map = createStackSlot(
      b, LLVM::LLVMArrayType::get(b.getI8Type(), tensorMapBytes));
  callRuntime(b, "attn_rt_tensor_map", {},
              {map, address, i32Constant(b, std::ssize(memory.sizes)),
               inI64(memory.sizes), inI64(memory.strides),
               i32Constant(b, elementBytes), rows, matrices});
}

void TensorMap::copy(ArrayRef<Expr> corner, SwizzledLayout layout, Expr offset,
                     const MBarrier &done) const {
  Builder &b = offset.builder();
  Type clusterPointer = LLVM::LLVMPointerType::get(
      b.getContext(),
      static_cast<unsigned>(NVVM::NVVMMemorySpace::SharedCluster));
  for (int panel = 0; panel < layout.panels(); ++panel) {
    SmallVector<Value> at{corner.back() +
                          panel * SwizzledLayout::panelBytes / elementBytes};
    llvm::append_range(at, llvm::reverse(corner.drop_back()));
    // A block's own addresses are also its cluster's. A cast would get there by
    // way of a generic pointer.
    Value target = LLVM::IntToPtrOp::create(
        b, clusterPointer,
        sharedAddress(offset + panel * layout.panelSize()).value());
    NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
        b, target, map, at, done.pointer, /*im2colOffsets=*/{},
        /*multicastMask=*/{}, /*l2CacheHint=*/{}, NVVM::TMALoadMode::TILE,
        /*isCTAOnly=*/false, /*group=*/{}, /*predicate=*/{});
  }
}

void TileSource::copy(Expr firstRow, Expr offset, const MBarrier &done) const {
  Builder &b = offset.builder();
  Expr isElected = electOne(b);
  done.arriveIf(isElected, rows.materialize(b, offset.type()) *
                               (layout.panels() * SwizzledLayout::panelBytes));
  Exprs corner = batch;
  corner.append({firstRow, offset.like(0)});
  ifThen(isElected, {}, [&] { map.copy(corner, layout, offset, done); });
}

void TileSource::produce(Expr firstRow, const Ring &ring, Expr tile) const {
  ring.waitUntilFree(tile);
  copy(firstRow, ring.offsetOf(tile), ring.full(tile));
}

} // namespace attn::nvgpu
