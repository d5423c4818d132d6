// From the LLVM dialect to machine code for the host.
#ifndef ATTN_DRIVER_HOSTCODEGEN_H
#define ATTN_DRIVER_HOSTCODEGEN_H

#include "lib/Target/MachineCode.h"
#include "lib/Target/Target.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/Error.h"
#include "llvm/Target/TargetMachine.h"

namespace attn {

/// Refuses a system that the runtime was not compiled for.
llvm::Expected<std::unique_ptr<llvm::TargetMachine>>
createHostMachine(const Target &target);

/// Links in the parts of the runtime that `module` uses, hides every symbol but
/// `exports`, and optimises the result. `entries` check the CPU's features.
llvm::Error linkAndOptimize(llvm::Module &module, llvm::TargetMachine &machine,
                            const llvm::StringSet<> &entries,
                            const llvm::StringSet<> &exports);

} // namespace attn

#endif // ATTN_DRIVER_HOSTCODEGEN_H
