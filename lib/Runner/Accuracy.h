// The rule that --check applies.
#ifndef ATTN_RUNNER_ACCURACY_H
#define ATTN_RUNNER_ACCURACY_H

#include "lib/Runner/HostTensor.h"

namespace attn {

/// The largest difference between two tensors of one shape and order. A NaN or
/// an infinity that only one of them has counts as infinite.
double maxError(const HostTensor &result, const HostTensor &reference);

/// The error that rounding alone explains: one unit in the last place of the
/// largest element, and a few of the f32 accumulator.
double roundingFloor(const HostTensor &reference);

/// Fusion may cost twice the error of the unfused graph, plus the floor.
double allowedError(const HostTensor &unfused, const HostTensor &reference);

} // namespace attn

#endif // ATTN_RUNNER_ACCURACY_H
