// The C view of compiled kernels.
#ifndef ATTN_DRIVER_HEADER_H
#define ATTN_DRIVER_HEADER_H

#include "lib/Driver/Signature.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"

namespace attn {

/// `name` if it can name a function in C and C++ programs, or else a name like
/// it that can.
std::string getCSymbol(llvm::StringRef name);

/// A self-contained C header that declares `kernels`, compiled for `target`.
std::string createHeader(llvm::ArrayRef<Signature> kernels,
                         llvm::StringRef target);

} // namespace attn

#endif // ATTN_DRIVER_HEADER_H
