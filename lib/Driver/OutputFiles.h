// Writing results so that a failure leaves none of them behind.
#ifndef ATTN_DRIVER_OUTPUTFILES_H
#define ATTN_DRIVER_OUTPUTFILES_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"

#include <csignal>
#include <functional>

namespace attn {

/// While this lives, signals to its thread wait, so that an interrupt cannot
/// strand temporary files. Nothing in its scope may wait for long.
class SignalsHeld {
public:
  SignalsHeld();
  ~SignalsHeld();
  SignalsHeld(const SignalsHeld &) = delete;
  SignalsHeld &operator=(const SignalsHeld &) = delete;

private:
  sigset_t before{};
};

struct OutputFile {
  std::string path;
  std::string bytes;
  /// Writes a file that is too large for `bytes`.
  std::function<void(llvm::raw_ostream &)> produce;
};

/// Whether `path` is standard output (`-`), a device or a pipe.
bool isStream(llvm::StringRef path);

/// Fails if `path` holds something that lacks `mark` at `offset`. It is for a
/// file whose name follows from `flag`, and that the user may need.
llvm::Error checkIsOurs(llvm::StringRef path, llvm::StringRef mark,
                        size_t offset = 0, llvm::StringRef flag = "-o");

/// The same for a file of weights, which must also be one that can be mapped.
llvm::Error checkWeightPath(llvm::StringRef path, llvm::StringRef flag);

/// Writes each file beside its path, and renames them once all are complete.
/// A stream is written directly.
llvm::Error writeAllOrNone(llvm::ArrayRef<OutputFile> files);

} // namespace attn

#endif // ATTN_DRIVER_OUTPUTFILES_H
