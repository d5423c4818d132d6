// What --explain is asked about. This header pulls in no MLIR.
#ifndef ATTN_INSPECT_QUESTION_H
#define ATTN_INSPECT_QUESTION_H

#include <string>

namespace attn {

/// attn-compile's flags of the same names. Either may be empty.
struct Question {
  /// `QUERIES,KEYS`, or one number for both.
  std::string lengths;
  /// Shapes and scalars, such as `q=2x8x512x64,window=128`.
  std::string inputs;
};

} // namespace attn

#endif // ATTN_INSPECT_QUESTION_H
