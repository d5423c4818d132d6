// Compile a graph and run it on tensor files.
#ifndef ATTN_RUNNER_RUNNER_H
#define ATTN_RUNNER_RUNNER_H

#include "lib/Driver/Compiler.h"

namespace attn {

struct RunOptions {
  std::string graph;
  CompileOptions compile;
  /// Each is `[NAME=]FILE` or `[NAME=]NUMBER`.
  std::vector<std::string> inputs;
  /// Empty means that results are not written.
  std::string outputDirectory;
  /// 0 means the runtime's default.
  int threads = 0;
  bool check = false;
  bool benchmark = false;
};

/// Does all of attn-run's work. Reports go to `os`. A run that fails, its check
/// included, writes no results.
llvm::Error runGraph(const RunOptions &options, llvm::raw_ostream &os);

} // namespace attn

#endif // ATTN_RUNNER_RUNNER_H
