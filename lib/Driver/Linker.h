// Linking without a toolchain.
#ifndef ATTN_DRIVER_LINKER_H
#define ATTN_DRIVER_LINKER_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"

namespace attn {

/// Turns the bytes of compiled objects into those of a shared library. It
/// needs no library of the target system, so it also cross-links.
llvm::Expected<std::string>
linkSharedLibrary(llvm::ArrayRef<std::string> objects);

} // namespace attn

#endif // ATTN_DRIVER_LINKER_H
