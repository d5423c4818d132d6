#include "attn/Passes.h"
#include "dialect/ProductOps.h"
#include "dialect/RecurrenceOps.h"
#include "lib/Backend/CPU/Attention/Task.h"
#include "lib/Backend/CPU/Backward/Backward.h"
#include "lib/Backend/CPU/Functions.h"
#include "lib/Backend/CPU/MicroKernel/Amx.h"
#include "lib/Backend/CPU/Product/Product.h"
#include "lib/Backend/CPU/Recurrence/Chunks.h"
#include "lib/Backend/CPU/Recurrence/Convolution.h"
#include "lib/Backend/CPU/Schedules.h"
#include "lib/Emit/MoveToBuffers.h"
#include "mlir/Dialect/AMX/AMXDialect.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ArmNeon/ArmNeonDialect.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/X86Vector/X86VectorDialect.h"

using namespace mlir;

namespace attn {
#define GEN_PASS_DEF_LOWERCPUPASS
#include "attn/Passes.h.inc"

namespace {

void emitTile(PartialBackwardOp op, const cpu::Simd &simd) {
  Builder b(op.getLoc(), op);
  cpu::emitBackward(b, op, simd);
  op.erase();
}

void emitTile(PartialOp op, const cpu::Simd &simd) {
  Builder b(op.getLoc(), op);
  cpu::Task task(b, op, simd);
  if (task.schedule.getKeyLoop() == KeyLoop::Lanes)
    cpu::emitLanesLoop(task);
  else
    cpu::emitDotsLoop(task);
  op.erase();
}

template <typename Op>
LogicalResult lowerTile(Op op, cpu::Simd simd) {
  if (failed(cpu::checkSchedule(op.getSchedule(), simd, op.getLoc())))
    return failure();
  auto tasks = op->template getParentOfType<scf::ForallOp>();
  simd.mayUseTiles &= tasks != nullptr;
  cpu::MicroKernel kernel = cpu::chooseKernel(op, simd);
  if (!kernel.usesTiles()) {
    emitTile(op, simd);
    return success();
  }
  Builder b(op.getLoc(), tasks);
  cpu::branchOnTiles(
      b, simd, kernel.format.elementType(), [&](const cpu::Simd &given) {
        IRMapping copies;
        b.clone(*tasks, copies);
        emitTile(cast<Op>(copies.lookup(op.getOperation())), given);
      });
  tasks.erase();
  return success();
}

template <typename Op>
LogicalResult lowerTiles(ModuleOp module, const cpu::Simd &simd) {
  SmallVector<Op> ops;
  module.walk([&](Op op) { ops.push_back(op); });
  return success(
      llvm::all_of(ops, [&](Op op) { return succeeded(lowerTile(op, simd)); }));
}

void lower(ProductOp op, const cpu::Simd &simd, const Scope &scope) {
  // Someone else's module has no runtime of ours to ask.
  constexpr int64_t likelyThreads = 8;
  op = cast<ProductOp>(moveToBuffers(op));
  Builder b(op.getLoc(), op);
  cpu::emitProduct(op, simd,
                   scope.isStandalone()
                       ? Expr(b, ThreadsOp::create(b, b.getIndexType()))
                       : indexConstant(b, likelyThreads));
  op.erase();
}

struct LowerCpu : impl::LowerCpuPassBase<LowerCpu> {
  void getDependentDialects(DialectRegistry &registry) const override {
    registry
        .insert<amx::AMXDialect, arith::ArithDialect, arm_neon::ArmNeonDialect,
                bufferization::BufferizationDialect, LLVM::LLVMDialect,
                math::MathDialect, memref::MemRefDialect, scf::SCFDialect,
                vector::VectorDialect, x86vector::X86VectorDialect>();
  }

  void runOnOperation() override {
    FailureOr<Target> target = Target::of(getOperation());
    if (failed(target))
      return signalPassFailure();
    cpu::Simd simd = cpu::Simd::of(*target);
    Scope scope(getOperation());
    // It takes our runtime to ask the system for them.
    simd.mayUseTiles = scope.isStandalone();
    WalkResult products = getOperation().walk([&](ProductOp op) -> WalkResult {
      if (op.getLoad(0))
        return op.emitOpError(
            "cannot compute its input on a CPU: attn-fuse-loads stores it");
      lower(op, simd, scope);
      return success();
    });
    if (products.wasInterrupted())
      return signalPassFailure();
    getOperation().walk(
        [&](ConvolveOp op) { cpu::lowerConvolution(op, simd); });
    getOperation().walk([&](ChunksOp op) {
      Builder b(op.getLoc(), op);
      cpu::emitChunks(b, op, simd);
      op.erase();
    });
    if (failed(lowerTiles<PartialOp>(getOperation(), simd)) ||
        failed(lowerTiles<PartialBackwardOp>(getOperation(), simd)))
      return signalPassFailure();
    if (failed(cpu::expandFunctions(scope, simd)))
      signalPassFailure();
  }
};

} // namespace
} // namespace attn
