// Follows a graph's ops through the pipeline, by their locations.
#ifndef ATTN_INSPECT_TRACE_H
#define ATTN_INSPECT_TRACE_H

#include "attn/Pipelines.h"
#include "lib/Fusion/Reasons.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <map>

namespace attn {

/// The real passes run on copies, so what is shown is what would be compiled.
class Trace {
public:
  struct Remark {
    mlir::Operation *source;
    std::string text;
    /// Set if the remark is about something that did not fuse.
    std::optional<Reason> reason;
  };

  struct Fusion {
    /// At Stage::Fused.
    mlir::Operation *op;
    /// The ops of the graph that it computes. Another may do so too.
    llvm::SetVector<mlir::Operation *> members;
  };

  static mlir::FailureOr<Trace> run(mlir::ModuleOp graph,
                                    const PipelineOptions &options, Stage last);

  /// What a function of the graph has become by the end of a stage.
  mlir::func::FuncOp at(Stage stage, mlir::func::FuncOp function);
  llvm::SmallVector<Fusion> getFusions(mlir::func::FuncOp function);
  llvm::ArrayRef<Remark> getRemarks() const { return remarks; }

  /// The top-level ops of the graph that a later op stands for.
  static llvm::SetVector<mlir::Operation *> sourcesOf(mlir::Location place);
  /// The first of those, where remarks about it point. May be null.
  static mlir::Operation *anchorOf(mlir::Location place);

private:
  std::map<Stage, mlir::OwningOpRef<mlir::ModuleOp>> stages;
  std::vector<Remark> remarks;
};

/// Whether `op` computes a tensor, rather than a size or room for one.
bool computesTensor(mlir::Operation *op);

/// The ops of the function's body and of its branches, in order.
llvm::SmallVector<mlir::Operation *> getGraphOps(mlir::func::FuncOp function);

} // namespace attn

#endif // ATTN_INSPECT_TRACE_H
