// The whole lowering sequence, from top to bottom.

#include "attn/Pipelines.h"

#include "attn/Passes.h"
#include "lib/Pipelines/Backends.h"
#include "mlir/Conversion/Passes.h"
#include "mlir/Dialect/Affine/Transforms/Passes.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;
using namespace attn;

static void addCleanup(OpPassManager &pm) {
  pm.addPass(createCanonicalizerPass());
  pm.addPass(createCSEPass());
}

static void addTarget(OpPassManager &pm, const PipelineOptions &options) {
  pm.addPass(createSetTargetPass({.target = options.target,
                                  .mcpu = options.mcpu,
                                  .mtriple = options.mtriple}));
}

/// What comes before attn-differentiate.
static void addAttentions(OpPassManager &pm, const PipelineOptions &options) {
  pm.addPass(createPlaceStopsPass({.erase = options.gradient.empty()}));
  pm.addPass(createCheckShapesPass());
  pm.addPass(options.reference ? createLowerReferencePass()
                               : createRaisePass());
  if (!options.reference && options.fuse)
    pm.addPass(createFusePass({.products = false}));
}

static void addGraphStage(OpPassManager &pm, const PipelineOptions &options) {
  pm.addPass(createConvertForeignPass());
  pm.addPass(createSelectEntriesPass({.entry = options.entry}));
  if (options.gradient.empty())
    return;
  // This changes the signatures, which are fixed after this stage.
  addTarget(pm, options);
  addAttentions(pm, options);
  pm.addPass(createDifferentiatePass({.part = options.gradient,
                                      .wrt = llvm::to_vector(options.wrt),
                                      .of = llvm::to_vector(options.of)}));
  pm.addPass(createPlaceStopsPass({.erase = true}));
  pm.addPass(createCSEPass());
}

static void addFusedStage(OpPassManager &pm, const PipelineOptions &options) {
  addTarget(pm, options);
  if (options.gradient.empty())
    addAttentions(pm, options);
  if (!options.reference && options.fuse)
    pm.addPass(createFusePass(
        {.requireFusion = options.requireFusion, .attentions = false}));
  pm.addPass(createLowerGraphPass());
  if (!options.reference)
    pm.addPass(createFuseElementwisePass());
  addCleanup(pm);
}

static void addTiledStage(OpPassManager &pm, const PipelineOptions &options,
                          const Backend &backend) {
  backend.addTensorPasses(pm);
  pm.addPass(createBufferizePass());
  addCleanup(pm);
  backend.addBufferPasses(pm);
  pm.addPass(createTilePass({.schedule = options.schedule}));
}

// From here on nothing canonicalises: upstream would inline a parallel loop of
// one task, and so move its memory accesses into host code.
static void addVectorStage(OpPassManager &pm, const PipelineOptions &options,
                           const Backend &backend) {
  backend.addTilePasses(pm);
  pm.addPass(createDistributePass({.vectorize = !options.reference}));
  pm.addPass(createFreeBuffersPass());
  pm.addPass(createPlanWorkspacePass());
  backend.addLoopPasses(pm);
  pm.addPass(createCSEPass());
}

static void addUpstreamConversions(OpPassManager &pm) {
  pm.addPass(createConvertVectorToSCFPass(
      VectorTransferToSCFOptions().enableFullUnroll()));
  pm.addPass(createExpandForLLVMPass());
  pm.addPass(affine::createAffineExpandIndexOpsPass());
  pm.addPass(createLowerAffinePass());
  pm.addPass(createConvertMathToFuncs());
  pm.addPass(createConvertVectorToLLVMPass({.x86Vector = true}));
  pm.addPass(createSCFToControlFlowPass());
  pm.addPass(createConvertMathToLLVMPass({.approximateLog1p = false}));
  pm.addPass(createConvertMathToLibmPass());
  pm.addPass(createConvertToLLVMPass());
  pm.addPass(createReconcileUnrealizedCastsPass());
}

static void addLLVMStage(OpPassManager &pm, const Backend &backend) {
  backend.addLaunchPasses(pm);
  pm.addPass(createLowerHostPass());
  pm.addPass(createWrapABIPass());
  addUpstreamConversions(pm);
}

void attn::buildPipeline(OpPassManager &pm, const PipelineOptions &options,
                         Stage first, Stage last) {
  // attn-set-target reports an unknown target, before any of these passes run.
  std::unique_ptr<Backend> backend = createBackend(
      llvm::expectedToOptional(Target::get(options.target, "", ""))
          .value_or(Target()));
  auto wants = [&](Stage stage) { return first <= stage && stage <= last; };
  if (wants(Stage::Graph))
    addGraphStage(pm, options);
  if (wants(Stage::Fused))
    addFusedStage(pm, options);
  if (wants(Stage::Tiled))
    addTiledStage(pm, options, *backend);
  if (wants(Stage::Vector))
    addVectorStage(pm, options, *backend);
  if (wants(Stage::LLVM))
    addLLVMStage(pm, *backend);
}

void attn::buildUpstreamPipeline(OpPassManager &pm,
                                 const PipelineOptions &options) {
  pm.addPass(
      createSetTargetPass({.mcpu = options.mcpu, .mtriple = options.mtriple}));
  pm.addPass(createCheckShapesPass());
  pm.addPass(createFusePass({.requireFusion = options.requireFusion}));
  pm.addPass(createLowerGraphPass());
  pm.addPass(createTilePass({.schedule = options.schedule}));
  pm.addPass(createLowerCpuPass());
  pm.addPass(createDetachPass());
}
