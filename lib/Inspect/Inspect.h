// Shows people what the compiler makes of a graph.
#ifndef ATTN_INSPECT_INSPECT_H
#define ATTN_INSPECT_INSPECT_H

#include "attn/Pipelines.h"
#include "lib/Inspect/Question.h"
#include "mlir/IR/BuiltinOps.h"

namespace attn {

// All take a module at the end of Stage::Graph, and report their errors on it.

/// The graph in Graphviz's language, with a cluster for each fused kernel.
mlir::FailureOr<std::string> drawGraph(mlir::ModuleOp graph,
                                       const PipelineOptions &options);

/// What fused and what did not, and what one call costs.
mlir::FailureOr<std::string> explainGraph(mlir::ModuleOp graph,
                                          const PipelineOptions &options,
                                          const Question &question);

/// For tuning a graph of one function.
mlir::FailureOr<Survey> surveyGraph(mlir::ModuleOp graph,
                                    const PipelineOptions &options,
                                    const Question &question);

} // namespace attn

#endif // ATTN_INSPECT_INSPECT_H
