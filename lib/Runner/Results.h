// From a kernel's results to files.
#ifndef ATTN_RUNNER_RESULTS_H
#define ATTN_RUNNER_RESULTS_H

#include "lib/Driver/Signature.h"
#include "lib/Runner/HostTensor.h"

namespace attn {

/// Fails if `directory` is a file.
llvm::Error checkResultDirectory(llvm::StringRef directory);

/// Creates `directory` and writes NAME.npy (NAME.safetensors for bf16) for each
/// result. A name that no file can have is changed as little as will do. No
/// file appears until all are complete.
llvm::Error writeResults(llvm::StringRef directory,
                         llvm::ArrayRef<TensorSpec> specs,
                         llvm::ArrayRef<HostTensor> results);

} // namespace attn

#endif // ATTN_RUNNER_RESULTS_H
