// The whole lowering sequence, from top to bottom.

#include "attn/Pipelines.h"

#include "attn/Passes.h"
#include "mlir/Conversion/Passes.h"
#include "mlir/Dialect/Affine/Transforms/Passes.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;
using namespace attn;

static bool isGpu(const PipelineOptions &options) {
  return options.target != "cpu";
}

static void addCleanup(OpPassManager &pm) {
  pm.addPass(createCanonicalizerPass());
  pm.addPass(createCSEPass());
}

static void addGraphStage(OpPassManager &pm, const PipelineOptions &options) {
  pm.addPass(createConvertForeignPass());
  pm.addPass(createSelectEntriesPass({.entry = options.entry}));
}

static void addFusedStage(OpPassManager &pm, const PipelineOptions &options) {
  pm.addPass(createSetTargetPass({.target = options.target,
                                  .mcpu = options.mcpu,
                                  .mtriple = options.mtriple}));
  pm.addPass(createCheckShapesPass());
  pm.addPass(options.reference ? createLowerReferencePass()
                               : createRaisePass());
  if (!options.reference && options.fuse)
    pm.addPass(createFusePass({.requireFusion = options.requireFusion}));
  pm.addPass(createLowerGraphPass());
  if (!options.reference)
    pm.addPass(createFuseElementwisePass());
  addCleanup(pm);
}

static void addTiledStage(OpPassManager &pm, const PipelineOptions &options) {
  if (!isGpu(options))
    pm.addPass(createPackWeightsPass());
  pm.addPass(createBufferizePass());
  addCleanup(pm);
  if (isGpu(options))
    pm.addPass(createAlignOperandsPass());
  pm.addPass(createTilePass({.schedule = options.schedule}));
}

// From here on nothing canonicalises: upstream would inline a parallel loop of
// one task, and so move its memory accesses into host code.
static void addVectorStage(OpPassManager &pm, const PipelineOptions &options) {
  if (!isGpu(options))
    pm.addPass(createLowerCpuPass());
  pm.addPass(createDistributePass(
      {.perElement = isGpu(options),
       .vectorize = !isGpu(options) && !options.reference}));
  pm.addPass(createFreeBuffersPass());
  pm.addPass(createPlanWorkspacePass());
  if (isGpu(options))
    pm.addPass(createLowerNVGPUPass());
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

static void addKernelConversions(OpPassManager &pm) {
  pm.addPass(createExpandNVGPUPass());
  OpPassManager &kernels = pm.nest<gpu::GPUModuleOp>();
  kernels.addPass(affine::createAffineExpandIndexOpsPass());
  kernels.addPass(createLowerAffinePass());
  kernels.addPass(createSCFToControlFlowPass());
  kernels.addPass(createConvertNVVMToLLVMPass());
  // These come first, since the next would choose libdevice for their ops.
  kernels.addPass(createConvertMathToLLVMPass());
  kernels.addPass(createArithToLLVMConversionPass());
  kernels.addPass(createConvertGpuOpsToNVVMOps());
  kernels.addPass(createReconcileUnrealizedCastsPass());
  pm.addPass(createEmbedPtxPass());
}

static void addLLVMStage(OpPassManager &pm, const PipelineOptions &options) {
  if (isGpu(options))
    addKernelConversions(pm);
  else
    pm.addPass(createOutlineTasksPass());
  pm.addPass(createLowerHostPass({.device = isGpu(options)}));
  pm.addPass(createWrapABIPass());
  addUpstreamConversions(pm);
}

void attn::buildPipeline(OpPassManager &pm, const PipelineOptions &options,
                         Stage first, Stage last) {
  for (auto [stage, add] : {std::pair(Stage::Graph, &addGraphStage),
                            std::pair(Stage::Fused, &addFusedStage),
                            std::pair(Stage::Tiled, &addTiledStage),
                            std::pair(Stage::Vector, &addVectorStage),
                            std::pair(Stage::LLVM, &addLLVMStage)})
    if (first <= stage && stage <= last)
      add(pm, options);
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
