// The way from a graph to the LLVM dialect, in stages.

#ifndef ATTN_PIPELINES_H
#define ATTN_PIPELINES_H

#include "mlir/IR/DialectRegistry.h"
#include "mlir/Pass/PassManager.h"

namespace attn {

/// attn-compile's flags of the same names.
struct PipelineOptions {
  std::string target = "cpu";
  std::string mcpu;
  std::string mtriple;
  std::string entry;
  std::string schedule;
  bool requireFusion = false;
  bool reference = false;
  bool fuse = true;
  /// Empty, or attn-differentiate's `part`.
  std::string gradient;
  std::vector<std::string> wrt, of;
};

/// What a module holds after each stage.
enum class Stage {
  /// The functions to compile, as they were written. Gradients are derived
  /// from fused attentions, so their functions have those already.
  Graph,
  /// `attn.attention` on tensors, and linalg for the rest.
  Fused,
  /// Buffers, and parallel loops of `attn.partial`.
  Tiled,
  /// The target's own loops and vectors, all inside parallel loops.
  Vector,
  /// The LLVM dialect, with C entry points.
  LLVM,
};

/// Adds the passes of the stages from `first` to `last`, for a module.
void buildPipeline(mlir::OpPassManager &pm, const PipelineOptions &options,
                   Stage first, Stage last);

/// Adds passes that replace the attn ops of any module by fused CPU kernels in
/// upstream dialects. Other ops, and every function's signature, stay as they
/// are. Of the options, `mcpu`, `mtriple`, `schedule` and `requireFusion`
/// apply.
void buildUpstreamPipeline(mlir::OpPassManager &pm,
                           const PipelineOptions &options = {});

/// Registers `attn-to-fused`, `attn-to-tiled`, `attn-to-vector`, `attn-to-llvm`
/// and `attn-to-upstream`, each of which starts from a graph.
void registerPipelines();

/// Adds the dialects, the interface models and the back ends that the pipelines
/// use.
void registerDialects(mlir::DialectRegistry &registry);

} // namespace attn

#endif // ATTN_PIPELINES_H
