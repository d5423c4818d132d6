// Expands the ops that LLVM lacks, or would turn into a call for each element.
#include "attn/Passes.h"
#include "lib/Codegen/Common/Target.h"

#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/MemRef/Transforms/Transforms.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace attn {
#define GEN_PASS_DEF_EXPANDFORLLVMPASS
#include "attn/Passes.h.inc"
} // namespace attn

using namespace mlir;

namespace {

struct ExpandForLLVMPass
    : attn::impl::ExpandForLLVMPassBase<ExpandForLLVMPass> {
  void runOnOperation() override {
    FailureOr<attn::Target> target = attn::Target::of(getOperation());
    if (failed(target))
      return signalPassFailure();
    RewritePatternSet patterns(&getContext());
    memref::populateExpandStridedMetadataPatterns(patterns);
    arith::populateCeilFloorDivExpandOpsPatterns(patterns);
    if (!target->has("avx512bf16") && !target->has("bf16"))
      arith::populateExpandBFloat16Patterns(patterns);
    (void)applyPatternsGreedily(getOperation(), std::move(patterns));
  }
};

} // namespace
