// From the element type of a file to that of an input.
#ifndef ATTN_RUNNER_CONVERSION_H
#define ATTN_RUNNER_CONVERSION_H

#include "lib/Driver/Signature.h"
#include "lib/Runner/HostTensor.h"

namespace attn {

/// Rounds floats to the nearest of `input`'s type, and copies integers. Fails
/// for a number beyond that type's range, and for one of another kind.
llvm::Expected<HostTensor> convertFor(const TensorSpec &input,
                                      HostTensor tensor);

} // namespace attn

#endif // ATTN_RUNNER_CONVERSION_H
