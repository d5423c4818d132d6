#include "lib/Host/QueueLoops.h"

#include "lib/Host/RuntimeCalls.h"
#include "lib/Runtime/Threads.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace attn {

static void queueRelease(memref::DeallocOp op, Value queue) {
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Value address =
      memref::ExtractAlignedPointerAsIndexOp::create(b, op.getMemref());
  Value memory =
      LLVM::IntToPtrOp::create(b, queue.getType(), toLLVMValue(b, address));
  callRuntime(b, "attn_rt_queue_release", nullptr, {queue, memory});
  op.erase();
}

/// `mayWait` says whether the queue may hold loops when `block` begins, and the
/// result whether it may when it ends. Only a branch can leave any: the next
/// turn of a loop would overwrite their captures.
static bool placeRuns(Block &block, Value queue, bool mayWait) {
  for (Operation &op : llvm::make_early_inc_range(block)) {
    ImplicitLocOpBuilder b(op.getLoc(), &op);
    bool endsScope = op.hasTrait<OpTrait::IsTerminator>() &&
                     !isa<scf::IfOp>(op.getParentOp());
    if (isa<scf::ForallOp>(op)) {
      mayWait = true;
    } else if (auto branch = dyn_cast<scf::IfOp>(op)) {
      bool afterThen = placeRuns(*branch.thenBlock(), queue, mayWait);
      if (branch.elseBlock())
        mayWait = placeRuns(*branch.elseBlock(), queue, mayWait);
      mayWait |= afterThen;
    } else if (mayWait && isa<memref::AllocOp>(op)) {
      callRuntime(b, "attn_rt_make_room", nullptr, queue);
    } else if (mayWait && isa<memref::DeallocOp>(op)) {
      queueRelease(cast<memref::DeallocOp>(op), queue);
    } else if (endsScope || !isMemoryEffectFree(&op)) {
      if (std::exchange(mayWait, false))
        callRuntime(b, "attn_rt_run_queue", nullptr, queue);
      for (Region &region : op.getRegions())
        for (Block &inner : region)
          placeRuns(inner, queue, /*mayWait=*/false);
    }
  }
  return mayWait;
}

Value createLoopQueue(func::FuncOp host) {
  auto b = ImplicitLocOpBuilder::atBlockBegin(host.getLoc(), &host.front());
  Value queue = createStackSlot(
      b, LLVM::LLVMArrayType::get(b.getI64Type(), sizeof(runtime::LoopQueue) /
                                                      sizeof(int64_t)));
  callRuntime(b, "attn_rt_open_queue", nullptr, queue);
  for (Block &block : host)
    placeRuns(block, queue, /*mayWait=*/false);
  return queue;
}

} // namespace attn
