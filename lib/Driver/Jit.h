// Loading a compiled kernel into this process.
#ifndef ATTN_DRIVER_JIT_H
#define ATTN_DRIVER_JIT_H

#include "lib/Driver/Compiler.h"

#include "llvm/ADT/StringSet.h"
#include "llvm/IR/Module.h"

namespace attn {

/// Adds entry points that take arrays of descriptors, since C++ cannot make a
/// call whose number of arguments is known only at run time. Returns their
/// names.
llvm::StringSet<> addPackedEntries(llvm::Module &module,
                                   const Signature &signature);

/// Links and loads object files, one of which has the packed entry points.
/// The file `weights`, unless that is empty, stays mapped while the kernel
/// lives.
llvm::Expected<Kernel> loadKernel(llvm::ArrayRef<std::string> objects,
                                  Signature signature, bool needsOpenMP,
                                  const std::string &weights);

} // namespace attn

#endif // ATTN_DRIVER_JIT_H
