// What an object knows of the file that holds its weights.
#ifndef ATTN_RUNTIME_WEIGHTFILE_H
#define ATTN_RUNTIME_WEIGHTFILE_H

#include <stdint.h>

namespace attn::runtime {

/// How the file's JSON header begins. A hash of all that it holds follows.
constexpr char kWeightsMark[] = R"({"__metadata__":{"attnc_weights":")";

/// The first bytes of the file.
struct WeightFileStart {
  uint64_t headerBytes;
  char mark[sizeof(kWeightsMark) - 1];
  char hash[32];
} __attribute__((packed));

struct ExpectedWeightFile {
  uint64_t bytes;
  WeightFileStart start;
  /// Without a folder.
  char name[256];
};

} // namespace attn::runtime

#endif // ATTN_RUNTIME_WEIGHTFILE_H
