// Compiled kernels on disk, shared by processes that take no locks.
#ifndef ATTN_DRIVER_KERNELCACHE_H
#define ATTN_DRIVER_KERNELCACHE_H

#include "lib/Driver/Compiler.h"
#include "lib/Target/Target.h"
#include "mlir/IR/BuiltinOps.h"

namespace attn {

/// The most bytes that a cache may hold: $ATTNC_CACHE_SIZE, or 1 GiB.
llvm::Expected<uint64_t> getCacheLimit();

/// One file, named by a hash of all that decides a kernel's code. It holds a
/// checksum and then the objects, and it appears whole, by renaming. Its date
/// is that of its last use.
class CacheEntry {
public:
  CacheEntry(const CompileOptions &options, const Target &target,
             mlir::ModuleOp graph, const Signature &signature);

  /// The objects, unless the file is missing or damaged.
  std::optional<std::vector<std::string>> read() const;
  /// Deletes the entries that were used longest ago, until the cache is within
  /// `limit`. A kernel that alone exceeds it is not kept.
  llvm::Error write(llvm::ArrayRef<std::string> objects, uint64_t limit) const;

private:
  std::string checksum(llvm::StringRef contents) const;
  void evictOthers(uint64_t room) const;

  std::string folder, key, path;
};

} // namespace attn

#endif // ATTN_DRIVER_KERNELCACHE_H
