#include "lib/Backend/NVGPU/Ring.h"

#include "lib/Backend/NVGPU/Instructions.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace attn::nvgpu {

MBarrier::MBarrier(Expr byteOffset) : pointer(sharedPointer(byteOffset)) {}

void MBarrier::init(int arrivals) const {
  Builder &b = pointer.builder();
  NVVM::MBarrierInitOp::create(b, pointer, i32Constant(b, arrivals), Value());
}

void MBarrier::arriveIf(Expr condition, Term expectedBytes) const {
  Builder &b = pointer.builder();
  NVVM::MBarrierArriveExpectTxOp::create(
      b, Type(), pointer, expectedBytes.materialize(b, b.getI32Type()),
      NVVM::MemScopeKind::CTA,
      /*relaxed=*/false, condition);
}

void MBarrier::wait(Expr parity) const {
  // How long one attempt may sleep; the op retries until it succeeds.
  constexpr int nanoseconds = 10'000'000;
  Builder &b = pointer.builder();
  NVVM::MBarrierTryWaitParityOp::create(b, pointer, parity,
                                        i32Constant(b, nanoseconds));
}

void Ring::init(Builder &b, int consumers, int producers) const {
  for (int stage = 0; stage < stages; ++stage) {
    full(i32Constant(b, stage)).init(producers);
    empty(i32Constant(b, stage)).init(consumers);
  }
}

void Ring::handOver(Expr tile) const {
  Builder &b = tile.builder();
  fenceAsyncProxy(b);
  syncWarp(b);
  full(tile).arriveIf(electOne(b));
}

MBarrier Ring::full(Expr tile) const {
  return MBarrier(tile % stages * MBarrier::bytes + barriers);
}

MBarrier Ring::empty(Expr tile) const {
  return MBarrier(tile % stages * MBarrier::bytes +
                  (barriers + stages * MBarrier::bytes));
}

} // namespace attn::nvgpu
