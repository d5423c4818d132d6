// The C and C++ views of compiled kernels.
#ifndef ATTN_DRIVER_HEADER_H
#define ATTN_DRIVER_HEADER_H

#include "lib/Driver/Signature.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"

namespace attn {

/// `name` if it can name a function in C and C++ programs, or else a name like
/// it that can.
std::string getCSymbol(llvm::StringRef name);

/// Distinct identifiers for the inputs and then the outputs.
std::vector<std::string> getParameterNames(const Signature &kernel);

/// The C declarations of `kernels`, without the types that they use.
std::string declareKernels(llvm::ArrayRef<Signature> kernels);

/// A self-contained C header that declares `kernels`, compiled for `target`.
std::string createHeader(llvm::ArrayRef<Signature> kernels,
                         llvm::StringRef target);

/// A C++ header with typed functions that call `kernels`.
std::string createWrapper(llvm::ArrayRef<Signature> kernels,
                          llvm::StringRef target);

} // namespace attn

#endif // ATTN_DRIVER_HEADER_H
