// The passes of fusion, in their order.

#include "attn/Passes.h"
#include "mlir/Pass/PassManager.h"

namespace attn {
#define GEN_PASS_DEF_FUSEPASS
#include "attn/Passes.h.inc"

using namespace mlir;

namespace {

struct FusePass : impl::FusePassBase<FusePass> {
  using Base::Base;

  OpPassManager buildPipeline() const {
    OpPassManager pm(ModuleOp::getOperationName());
    if (attentions) {
      pm.addPass(createExpandLayersPass());
      pm.addPass(createFindRecurrencesPass());
      pm.addPass(createFuseRetentionPass());
      pm.addPass(createFuseAttentionPass());
      pm.addPass(createReduceInBlocksPass());
      pm.addPass(createFuseReductionsPass());
    }
    if (!products)
      return pm;
    pm.addPass(createFuseRecurrencesPass());
    pm.addPass(createFuseEpiloguesPass());
    if (requireFusion)
      pm.addPass(createRequireFusionPass());
    pm.addPass(createFuseProductsPass());
    pm.addPass(createFuseLoadsPass());
    return pm;
  }

  void getDependentDialects(DialectRegistry &registry) const override {
    buildPipeline().getDependentDialects(registry);
  }

  void runOnOperation() override {
    OpPassManager pm = buildPipeline();
    if (failed(runPipeline(pm, getOperation())))
      signalPassFailure();
  }
};

} // namespace
} // namespace attn
