// Reads the machine code that nvdisasm prints.
#ifndef ATTN_INSPECT_SASS_H
#define ATTN_INSPECT_SASS_H

#include "llvm/ADT/StringRef.h"

#include <optional>

namespace attn {

/// What one warp issues in a round of a loop.
struct Round {
  int instructions = 0, tensorInstructions = 0;
  /// Whether it has loops of products inside, which count once.
  bool hasInnerLoops = false;
};

/// The innermost loop of a kernel that waits for tiles and multiplies them, if
/// there is one. Its round takes every product and asynchronous copy, and
/// otherwise the shortest way. So it leaves out what few tiles need, such as a
/// mask.
std::optional<Round> findMainLoop(llvm::StringRef sass, llvm::StringRef kernel);

} // namespace attn

#endif // ATTN_INSPECT_SASS_H
