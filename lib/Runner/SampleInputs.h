// Inputs for a call whose time matters and whose results do not.
#ifndef ATTN_RUNNER_SAMPLEINPUTS_H
#define ATTN_RUNNER_SAMPLEINPUTS_H

#include "lib/Driver/Signature.h"
#include "lib/Inspect/Question.h"
#include "lib/Runner/HostTensor.h"

namespace attn {

/// Floats are random and booleans true. Integers decide how much work a call
/// is, so none is made up: a scalar needs its number, and a tensor is refused.
llvm::Expected<HostTensor> makeSample(const TensorSpec &spec,
                                      const Survey::Input &input);

} // namespace attn

#endif // ATTN_RUNNER_SAMPLEINPUTS_H
