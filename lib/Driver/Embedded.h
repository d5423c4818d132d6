// Files that the build puts inside the compiler, so that it needs none at run
// time.
#ifndef ATTN_DRIVER_EMBEDDED_H
#define ATTN_DRIVER_EMBEDDED_H

#include "llvm/ADT/StringRef.h"
#include "llvm/TargetParser/Triple.h"

namespace attn {

/// The text of attn/Runtime.h.
llvm::StringRef getRuntimeHeader();

/// A `#define` line for each macro of the headers in SystemHeaders.h.
llvm::StringRef getSystemMacros();

/// lib/Runtime as LLVM bitcode for `architecture`, which is x86-64 or aarch64.
llvm::StringRef getRuntimeBitcode(llvm::Triple::ArchType architecture);

} // namespace attn

#endif // ATTN_DRIVER_EMBEDDED_H
