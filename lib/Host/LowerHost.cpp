// Replaces the checks and allocations of host code by calls of the runtime.
#include "attn/Passes.h"
#include "lib/Host/Failures.h"
#include "lib/Host/RuntimeCalls.h"
#include "lib/Memory/ByteSize.h"
#include "lib/Target/Backend.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace attn {
#define GEN_PASS_DEF_LOWERHOSTPASS
#include "attn/Passes.h.inc"
} // namespace attn

using namespace mlir;
using namespace attn;

static void lowerThreads(ThreadsOp op, const Launcher &launcher) {
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Value threads = callRuntime(b, launcher.countThreads, b.getI64Type(), {});
  op.replaceAllUsesWith(fromLLVMValue(b, threads, op.getType()));
  op.erase();
}

/// Lowers `alloc` and its deallocations.
static void lowerAlloc(memref::AllocOp alloc, const Launcher &launcher) {
  ImplicitLocOpBuilder b(alloc.getLoc(), alloc);
  Value memory = callRuntime(
      b, launcher.allocate, b.getType<LLVM::LLVMPointerType>(),
      createByteSize(b, alloc.getType(), alloc.getDynamicSizes()).value());
  Value buffer =
      createDenseMemRef(b, alloc.getType(), memory, alloc.getDynamicSizes());
  for (Operation *user : llvm::make_early_inc_range(alloc->getUsers())) {
    if (!isa<memref::DeallocOp>(user))
      continue;
    b.setInsertionPoint(user);
    callRuntime(b, launcher.release, nullptr, memory);
    user->erase();
  }
  alloc.replaceAllUsesWith(buffer);
  alloc.erase();
}

/// Gives the users of a constant the copy that tasks can read.
static void uploadConstant(memref::GetGlobalOp constant,
                           const Launcher &launcher) {
  ImplicitLocOpBuilder b(constant.getLoc(), constant->getNextNode());
  auto address = memref::ExtractAlignedPointerAsIndexOp::create(b, constant);
  Value copy =
      callRuntime(b, launcher.upload, b.getType<LLVM::LLVMPointerType>(),
                  {address, createByteSize(b, constant.getType(), {})});
  constant.getResult().replaceAllUsesExcept(
      createDenseMemRef(b, constant.getType(), copy, {}), address);
}

namespace {

struct LowerHostPass : attn::impl::LowerHostPassBase<LowerHostPass> {
  void runOnOperation() override {
    std::unique_ptr<Backend> backend = Backend::of(getOperation());
    if (!backend)
      return signalPassFailure();
    Launcher launcher = backend->getLauncher();
    SmallVector<memref::AllocOp> allocs;
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      reportOnHost(function);
      function.walk([&](ThreadsOp op) { lowerThreads(op, launcher); });
      if (!launcher.upload.empty())
        function.walk(
            [&](memref::GetGlobalOp op) { uploadConstant(op, launcher); });
      function.walk([&](memref::AllocOp alloc) { allocs.push_back(alloc); });
    }
    for (memref::AllocOp alloc : allocs)
      lowerAlloc(alloc, launcher);
  }
};

} // namespace
