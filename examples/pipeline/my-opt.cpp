// An opt tool that hands the attention in its own modules to attnc.
#include "attn/Dialect.h"
#include "attn/Pipelines.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

using namespace mlir;

/// Replaces `call @causal_attention(%q, %k, %v)` with the textbook's graph.
static void expand(func::CallOp call) {
  OpBuilder b(call);
  Location loc = call.getLoc();
  Value q = call.getOperand(0), k = call.getOperand(1), v = call.getOperand(2);
  auto queries = cast<RankedTensorType>(q.getType());
  SmallVector<int64_t> shape(queries.getShape());
  shape.back() = cast<RankedTensorType>(k.getType()).getShape().end()[-2];

  Value scores = attn::MatmulOp::create(b, loc, queries.clone(shape), q, k,
                                        /*transpose_rhs=*/true);
  scores = attn::MaskOp::create(
      b, loc, scores, /*rule=*/Value(),
      attn::AlignmentAttr::get(b.getContext(), attn::Alignment::TopLeft));
  Value weights = attn::SoftmaxOp::create(b, loc, scores, /*sink=*/Value());
  call->replaceAllUsesWith(
      attn::MatmulOp::create(b, loc, call.getType(0), weights, v));
  call.erase();
}

namespace {

struct ExpandAttention : PassWrapper<ExpandAttention, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ExpandAttention)

  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<attn::AttnDialect>();
  }
  void runOnOperation() override {
    getOperation().walk([](func::CallOp call) {
      if (call.getCallee() == "causal_attention")
        expand(call);
    });
  }
};

} // namespace

int main(int argc, char **argv) {
  DialectRegistry registry;
  attn::registerDialects(registry);
  PassPipelineRegistration<>(
      "my-pipeline", "Compiles each @causal_attention", [](OpPassManager &pm) {
        pm.addPass(std::make_unique<ExpandAttention>());
        attn::buildUpstreamPipeline(pm, {.requireFusion = true});
      });
  return asMainReturnCode(MlirOptMain(argc, argv, "my-opt\n", registry));
}
