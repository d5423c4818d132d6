// Finds the masks that a score region spells as arithmetic.

#ifndef ATTN_FUSION_PEELMASKS_H
#define ATTN_FUSION_PEELMASKS_H

#include "dialect/AttnDialect.h"

namespace attn {

/// Moves the conditions under which the score is −inf to the mask region. The
/// op's result stays the same.
void peelMask(AttentionOp op);

/// The bound `constant + slope · |x|` on a score, where x is the region's
/// argument: the scaled product of a query and a key.
struct Ceiling {
  double constant = 0, slope = 0;
};

/// Likewise moves the conditions under which the score meets a low finite
/// value, where the score then has a ceiling, and returns that. The result
/// changes in rows whose other scores are not far above it.
std::optional<Ceiling> peelFiniteMask(AttentionOp op);

} // namespace attn

#endif // ATTN_FUSION_PEELMASKS_H
