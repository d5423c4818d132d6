// From the command line to a kernel's arguments.
#ifndef ATTN_RUNNER_INPUTS_H
#define ATTN_RUNNER_INPUTS_H

#include "lib/Driver/Signature.h"
#include "lib/Inspect/Question.h"
#include "lib/Runner/HostTensor.h"

namespace attn {

/// Reads one tensor for each of the signature's inputs. A source is
/// `[NAME=]FILE`, or `[NAME=]NUMBER` for a scalar. An unnamed .safetensors file
/// binds by its tensors' names; other unnamed sources fill what is left, in
/// order.
llvm::Expected<std::vector<HostTensor>>
bindInputs(const Signature &signature, llvm::ArrayRef<std::string> sources);

/// The same, where inputs may be left out.
llvm::Expected<std::vector<std::optional<HostTensor>>>
bindSomeInputs(const Signature &signature, llvm::ArrayRef<std::string> sources);

/// Every name by which `sources` may bind an input.
std::vector<std::string> findInputNames(llvm::ArrayRef<std::string> sources);

/// An input for timing. Floats are random and booleans true. Integers decide
/// how much work a call is, so none is made up: a scalar needs its number, and
/// a tensor is refused.
llvm::Expected<HostTensor> makeSample(const TensorSpec &spec,
                                      const Survey::Input &input);

} // namespace attn

#endif // ATTN_RUNNER_INPUTS_H
