// The .npy and .safetensors formats.
//
// Readers take a file's contents. Their errors leave naming it to the caller.
#ifndef ATTN_RUNNER_TENSORFILES_H
#define ATTN_RUNNER_TENSORFILES_H

#include "lib/Runner/HostTensor.h"

#include "llvm/Support/JSON.h"

namespace attn {

llvm::Expected<HostTensor> readNpy(llvm::StringRef contents);

/// Writers take tensors in C order.
void writeNpy(const HostTensor &tensor, llvm::raw_ostream &os);
void writeSafetensors(const HostTensor &tensor, llvm::StringRef name,
                      llvm::raw_ostream &os);

/// Reads tensors on demand, so that a checkpoint may hold many others, of any
/// type. The contents must outlive the reader.
class SafetensorsReader {
public:
  static llvm::Expected<SafetensorsReader> open(llvm::StringRef contents);

  /// In alphabetical order.
  std::vector<std::string> names() const;
  llvm::Expected<HostTensor> read(llvm::StringRef name) const;

private:
  llvm::json::Object header;
  llvm::StringRef data;
};

} // namespace attn

#endif // ATTN_RUNNER_TENSORFILES_H
