// What a tuner may change in a schedule. This header pulls in no MLIR.
#ifndef ATTN_TARGET_CHOICES_H
#define ATTN_TARGET_CHOICES_H

#include <string>
#include <vector>

namespace attn {

/// Each choice lists overrides that exclude one another, such as "key_tile=64"
/// and "key_tile=128". The first is what the schedule has now.
using Choices = std::vector<std::vector<std::string>>;

} // namespace attn

#endif // ATTN_TARGET_CHOICES_H
