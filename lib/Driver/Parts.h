// Host code in parts that threads compile apart: each task, the runtime, and
// the rest. Hidden symbols tie them together. A context serves one thread, so
// a part travels as bitcode.
#ifndef ATTN_DRIVER_PARTS_H
#define ATTN_DRIVER_PARTS_H

#include "llvm/ADT/StringSet.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/Error.h"

namespace attn {

/// A constant of this size exists once. Each part has a copy of a smaller one,
/// for the optimiser to read.
constexpr size_t kLeastWeightBytes = 4096;

/// Lets `function` use nothing beyond its architecture's baseline.
void useBaseline(llvm::Function &function, const llvm::Triple &triple);

/// Tells `module` what is known of the runtime's functions, and returns the
/// names of those that it may call.
llvm::StringSet<> declareRuntime(llvm::Module &module);

/// `functions` and what they use. The build has optimised them.
std::unique_ptr<llvm::Module> loadRuntime(const llvm::Triple &triple,
                                          const llvm::StringSet<> &functions,
                                          llvm::LLVMContext &context);

/// Moves each function whose address is taken into a part of its own.
std::vector<std::string> extractTasks(llvm::Module &module,
                                      const llvm::StringSet<> &exports);

std::string writePart(const llvm::Module &part);
std::unique_ptr<llvm::Module> readPart(llvm::StringRef bitcode,
                                       llvm::LLVMContext &context);

/// Links `parts` into `module`, whose only symbols are then `exports`.
llvm::Error joinParts(llvm::Module &module, llvm::ArrayRef<std::string> parts,
                      const llvm::StringSet<> &exports);

} // namespace attn

#endif // ATTN_DRIVER_PARTS_H
