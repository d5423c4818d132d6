// From the LLVM dialect to machine code for the host.
#ifndef ATTN_DRIVER_HOSTCODEGEN_H
#define ATTN_DRIVER_HOSTCODEGEN_H

#include "lib/Target/MachineCode.h"
#include "lib/Target/Target.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/Error.h"
#include "llvm/Target/TargetMachine.h"

namespace attn {

/// Refuses a system that the runtime was not compiled for.
llvm::Expected<std::unique_ptr<llvm::TargetMachine>>
createHostMachine(const Target &target);

/// Failures are reported as diagnostics.
std::unique_ptr<llvm::Module> translateHostCode(mlir::ModuleOp module,
                                                llvm::LLVMContext &context);

/// Keeps the functions that check the CPU's features from using any.
void compileForBaseline(llvm::Module &module, const Target &target,
                        const llvm::StringSet<> &functions);

/// Optimises `module`, links in the parts of the runtime that it uses, and
/// hides every symbol but `exports`.
llvm::Error linkAndOptimize(llvm::Module &module, const Target &target,
                            const llvm::StringSet<> &exports);

/// The same code as several object files, for a linker or the JIT. They are
/// ready sooner than one, and do not depend on the number of threads.
llvm::Expected<std::vector<std::string>>
compileToObjects(llvm::Module &module, const Target &target,
                 const llvm::StringSet<> &exports);

} // namespace attn

#endif // ATTN_DRIVER_HOSTCODEGEN_H
