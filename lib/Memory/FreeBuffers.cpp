// Frees each temporary after its last use.
//
// Upstream's ownership-based deallocation handles buffers that escape their
// block, but does so with helper code that allocates and reads memory on the
// host, which a GPU launcher cannot do. No buffer of a graph needs to escape.
#include "attn/Passes.h"

#include "mlir/Dialect/Bufferization/Transforms/BufferViewFlowAnalysis.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace attn {
#define GEN_PASS_DEF_FREEBUFFERSPASS
#include "attn/Passes.h.inc"
} // namespace attn

using namespace mlir;

/// Upstream's analysis follows control flow, but does not know every view:
/// memref.transpose is none to it. So whatever an op makes of a view is one.
static SetVector<Value> findViews(Value buffer,
                                  const BufferViewFlowAnalysis &flow) {
  SetVector<Value> views;
  views.insert(buffer);
  for (size_t i = 0; i < views.size(); ++i) {
    Value view = views[i];
    views.insert_range(flow.resolve(view));
    for (Operation *user : view.getUsers())
      for (Value result : user->getResults())
        if (isa<BaseMemRefType>(result.getType()))
          views.insert(result);
  }
  return views;
}

static LogicalResult freeAfterLastUse(memref::AllocOp alloc,
                                      const BufferViewFlowAnalysis &flow) {
  Operation *last = alloc;
  for (Value view : findViews(alloc, flow)) {
    for (Operation *user : view.getUsers()) {
      Operation *use = alloc->getBlock()->findAncestorOpInBlock(*user);
      if (!use || use->hasTrait<OpTrait::IsTerminator>())
        return alloc.emitError("a tensor made inside control flow cannot leave "
                               "it; write into one that is made outside");
      if (last->isBeforeInBlock(use))
        last = use;
    }
  }
  OpBuilder b(alloc.getContext());
  b.setInsertionPointAfter(last);
  memref::DeallocOp::create(b, alloc.getLoc(), alloc);
  return success();
}

namespace {

struct FreeBuffersPass : attn::impl::FreeBuffersPassBase<FreeBuffersPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      BufferViewFlowAnalysis flow(function);
      WalkResult result = function.walk([&](memref::AllocOp alloc) {
        bool isScratch = alloc->getParentOfType<scf::ForallOp>() != nullptr;
        return isScratch ? WalkResult::advance()
                         : WalkResult(freeAfterLastUse(alloc, flow));
      });
      if (result.wasInterrupted())
        return signalPassFailure();
    }
  }
};

} // namespace
