// Finds the fastest schedule for one call by timing candidates.
#ifndef ATTN_RUNNER_TUNER_H
#define ATTN_RUNNER_TUNER_H

#include "lib/Driver/Compiler.h"

namespace attn {

struct TuneOptions {
  CompileOptions compile;
  /// The sizes of the call.
  Question question;
  /// Inputs that are not to be made up, as `bindInputs` takes them.
  std::vector<std::string> inputs;
  /// 0 means the runtime's default.
  int threads = 0;
};

struct Tuned {
  std::string schedule;
  /// What was timed and how it went, for people.
  std::string summary;
};

/// Writes a line to `progress` for each candidate.
llvm::Expected<Tuned> tune(llvm::MemoryBufferRef graph,
                           const TuneOptions &options,
                           llvm::raw_ostream &progress);

} // namespace attn

#endif // ATTN_RUNNER_TUNER_H
