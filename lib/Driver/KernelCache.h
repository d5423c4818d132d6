// Compiled kernels on disk, shared by processes that take no locks.
#ifndef ATTN_DRIVER_KERNELCACHE_H
#define ATTN_DRIVER_KERNELCACHE_H

#include "lib/Driver/Compiler.h"
#include "lib/Target/Target.h"
#include "mlir/IR/BuiltinOps.h"

namespace attn {

/// One file, named by a hash of all that decides a kernel's code. It holds a
/// checksum and then the object, and it appears whole, by renaming.
class CacheEntry {
public:
  CacheEntry(const CompileOptions &options, const Target &target,
             mlir::ModuleOp graph, const Signature &signature);

  /// The object, unless the file is missing or damaged.
  std::optional<std::string> read() const;
  llvm::Error write(llvm::StringRef object) const;

private:
  std::string checksum(llvm::StringRef object) const;

  std::string folder, key, path;
};

} // namespace attn

#endif // ATTN_DRIVER_KERNELCACHE_H
