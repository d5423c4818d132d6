// LLVM's optimiser and code generator, for the host and for GPUs alike.

#ifndef ATTN_TARGET_MACHINECODE_H
#define ATTN_TARGET_MACHINECODE_H

#include "llvm/IR/Module.h"
#include "llvm/Support/Error.h"
#include "llvm/Target/TargetMachine.h"

namespace attn {

void optimize(llvm::Module &module, llvm::TargetMachine &machine);

llvm::Expected<std::string> emitMachineCode(llvm::Module &module,
                                            llvm::TargetMachine &machine,
                                            llvm::CodeGenFileType type);

} // namespace attn

#endif // ATTN_TARGET_MACHINECODE_H
