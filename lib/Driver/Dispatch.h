// One object with kernels for several CPUs.
#ifndef ATTN_DRIVER_DISPATCH_H
#define ATTN_DRIVER_DISPATCH_H

#include "lib/Target/Target.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/IR/Module.h"

namespace attn {

/// The targets that flags name, where `mcpu` may be a list. The one that needs
/// the most of a CPU comes first.
llvm::Expected<std::vector<Target>> getLevels(llvm::StringRef target,
                                              llvm::StringRef mcpu,
                                              llvm::StringRef mtriple);

/// Joins the finished modules of `levels`. Each of `exports` then calls that of
/// the first level that the CPU can run.
llvm::Expected<std::unique_ptr<llvm::Module>>
joinLevels(llvm::ArrayRef<Target> levels,
           std::vector<std::unique_ptr<llvm::Module>> modules,
           const llvm::StringSet<> &exports);

} // namespace attn

#endif // ATTN_DRIVER_DISPATCH_H
