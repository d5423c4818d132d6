// What --explain and --tune ask about a graph. This header pulls in no MLIR.
#ifndef ATTN_INSPECT_QUESTION_H
#define ATTN_INSPECT_QUESTION_H

#include "lib/Target/Choices.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace attn {

/// attn-compile's flags of the same names. Either may be empty.
struct Question {
  /// `QUERIES,KEYS`, or one number for both.
  std::string lengths;
  /// Shapes and scalars, such as `q=2x8x512x64,window=128`.
  std::string inputs;
};

/// The call that a question describes, and the schedules that it could have.
struct Survey {
  struct Input {
    std::vector<int64_t> sizes;
    /// Of an integer scalar, if the question gives it.
    std::optional<int64_t> number;
  };

  std::string machine;
  std::vector<Input> inputs;
  /// Those of the graph's attentions, each once. Never empty.
  std::vector<Choices> attentions;
};

} // namespace attn

#endif // ATTN_INSPECT_QUESTION_H
