// Linking without a toolchain.
#ifndef ATTN_DRIVER_LINKER_H
#define ATTN_DRIVER_LINKER_H

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

namespace attn {

/// Turns the bytes of a compiled object into those of a shared library. It
/// needs no library of the target system, so it also cross-links.
llvm::Expected<std::string> linkSharedLibrary(llvm::StringRef object);

} // namespace attn

#endif // ATTN_DRIVER_LINKER_H
