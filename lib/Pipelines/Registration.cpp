// Makes the pipelines, and what they need, known to a tool.

#include "attn/Pipelines.h"

#include "dialect/AttnDialect.h"
#include "lib/Gradient/Rules/Rules.h"
#include "lib/Memory/BufferizableAttention.h"
#include "lib/Memory/Caches.h"
#include "lib/Pipelines/Backends.h"
#include "mlir/InitAllDialects.h"
#include "mlir/InitAllExtensions.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Target/LLVMIR/Dialect/All.h"

using namespace mlir;
using namespace attn;

namespace {

struct CpuFlags : PassPipelineOptions<CpuFlags> {
  template <typename T>
  Option<T> flag(StringRef name, StringRef help, const T &initial = T()) {
    return Option<T>(*this, name, llvm::cl::desc(help),
                     llvm::cl::init(initial));
  }

  Option<std::string> mcpu =
      flag<std::string>("mcpu", "LLVM's name of the CPU");
  Option<std::string> mtriple =
      flag<std::string>("mtriple", "The CPU's triple");
  Option<std::string> schedule =
      flag<std::string>("schedule", "Overrides the schedule");
  Option<bool> requireFusion =
      flag<bool>("require-fusion", "Fail rather than store a score matrix");
};

struct Flags : CpuFlags {
  Option<std::string> target =
      flag<std::string>("target", "cpu, or an NVIDIA chip", "cpu");
  Option<std::string> entry =
      flag<std::string>("entry", "The one function to compile");
  Option<bool> reference = flag<bool>("reference", "Compile the f64 reference");
  Option<bool> fuse = flag<bool>("fuse", "Fuse attention", true);
  Option<std::string> gradient = flag<std::string>(
      "gradient", "The part of attn-differentiate to compile");
};

struct Backends : BackendFactory {
  using BackendFactory::BackendFactory;

  std::unique_ptr<Backend> create(Target target) const override {
    return createBackend(target);
  }
};

} // namespace

static void registerPipeline(StringRef name, StringRef summary, Stage last) {
  PassPipelineRegistration<Flags>(
      name, summary, [last](OpPassManager &pm, const Flags &flags) {
        buildPipeline(pm,
                      {.target = flags.target,
                       .mcpu = flags.mcpu,
                       .mtriple = flags.mtriple,
                       .entry = flags.entry,
                       .schedule = flags.schedule,
                       .requireFusion = flags.requireFusion,
                       .reference = flags.reference,
                       .fuse = flags.fuse,
                       .gradient = flags.gradient},
                      Stage::Graph, last);
      });
}

void attn::registerPipelines() {
  registerPipeline("attn-to-fused", "Fuses a graph", Stage::Fused);
  registerPipeline("attn-to-tiled", "Lowers a graph to tiles", Stage::Tiled);
  registerPipeline("attn-to-vector", "Lowers a graph to the target's loops",
                   Stage::Vector);
  registerPipeline("attn-to-llvm", "Lowers a graph to the LLVM dialect",
                   Stage::LLVM);
  PassPipelineRegistration<CpuFlags>(
      "attn-to-upstream",
      "Replaces attn ops by CPU kernels in upstream dialects, in any module",
      [](OpPassManager &pm, const CpuFlags &flags) {
        buildUpstreamPipeline(pm, {.mcpu = flags.mcpu,
                                   .mtriple = flags.mtriple,
                                   .schedule = flags.schedule,
                                   .requireFusion = flags.requireFusion});
      });
}

void attn::registerDialects(DialectRegistry &registry) {
  registerAllDialects(registry);
  registerAllExtensions(registry);
  registerAllToLLVMIRTranslations(registry);
  registry.insert<AttnDialect>();
  registry.addExtension(+[](MLIRContext *, AttnDialect *dialect) {
    dialect->addInterfaces<Backends>();
  });
  registerBufferizableAttention(registry);
  registerBufferizableAppend(registry);
  registerGradientRules(registry);
}
