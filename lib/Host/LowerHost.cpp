// Replaces the checks and allocations of host code by calls of the runtime.
#include "attn/Passes.h"
#include "dialect/AttnDialect.h"
#include "lib/Host/Failures.h"
#include "lib/Host/RuntimeCalls.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace attn {
#define GEN_PASS_DEF_LOWERHOSTPASS
#include "attn/Passes.h.inc"
} // namespace attn

using namespace mlir;
using namespace attn;

static void lowerThreads(ThreadsOp op, bool device) {
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Value threads =
      callRuntime(b, device ? "attn_rt_multiprocessors" : "attn_rt_threads",
                  b.getI64Type(), {});
  op.replaceAllUsesWith(fromLLVMValue(b, threads, op.getType()));
  op.erase();
}

/// Lowers `alloc` and its deallocations, given the prefix of the runtime's pair
/// of functions.
static void lowerAlloc(memref::AllocOp alloc, const std::string &prefix) {
  ImplicitLocOpBuilder b(alloc.getLoc(), alloc);
  Value memory =
      callRuntime(b, prefix + "allocate", b.getType<LLVM::LLVMPointerType>(),
                  createByteSize(b, alloc.getType(), alloc.getDynamicSizes()));
  Value buffer =
      createDenseMemRef(b, alloc.getType(), memory, alloc.getDynamicSizes());
  for (Operation *user : llvm::make_early_inc_range(alloc->getUsers())) {
    if (!isa<memref::DeallocOp>(user))
      continue;
    b.setInsertionPoint(user);
    callRuntime(b, prefix + "release", nullptr, memory);
    user->erase();
  }
  alloc.replaceAllUsesWith(buffer);
  alloc.erase();
}

/// Gives the users of a constant its copy on the device.
static void uploadConstant(memref::GetGlobalOp constant) {
  ImplicitLocOpBuilder b(constant.getLoc(), constant->getNextNode());
  auto address = memref::ExtractAlignedPointerAsIndexOp::create(b, constant);
  Value copy = callRuntime(
      b, "attn_rt_device_constant", b.getType<LLVM::LLVMPointerType>(),
      {address, createByteSize(b, constant.getType(), {})});
  constant.getResult().replaceAllUsesExcept(
      createDenseMemRef(b, constant.getType(), copy, {}), address);
}

namespace {

struct LowerHostPass : attn::impl::LowerHostPassBase<LowerHostPass> {
  using Base::Base;

  void runOnOperation() override {
    SmallVector<memref::AllocOp> allocs;
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      reportOnHost(function);
      function.walk([&](ThreadsOp op) { lowerThreads(op, device); });
      if (device)
        function.walk(uploadConstant);
      function.walk([&](memref::AllocOp alloc) { allocs.push_back(alloc); });
    }
    for (memref::AllocOp alloc : allocs)
      lowerAlloc(alloc, device ? "attn_rt_device_" : "attn_rt_");
  }
};

} // namespace
