// Checks of the data that a graph indexes or divides with.
//
// They are written before fusion, as loops of their own. Every lowering thus
// fails on the same inputs, and no kernel has a check in its key loop. Kernels
// still clamp, so that they are safe to run on bad data.

#ifndef ATTN_CHECKS_CHECKDATA_H
#define ATTN_CHECKS_CHECKDATA_H

#include "lib/Emit/Scope.h"

namespace attn {

/// `tile` is the side of what one task searches.
void checkData(Scope &scope, int64_t tile);

/// Makes the appends with a tensor of positions fail, and write nothing, unless
/// all their rows fit.
void checkAppends(Scope &scope);

/// Makes the ops on packed sequences fail unless the boundaries rise from 0 to
/// the number of tokens.
void checkSequences(Scope &scope);

} // namespace attn

#endif // ATTN_CHECKS_CHECKDATA_H
