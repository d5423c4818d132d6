// The safetensors file that holds a program's weights in place of its object.
#ifndef ATTN_DRIVER_WEIGHTFILE_H
#define ATTN_DRIVER_WEIGHTFILE_H

#include "mlir/IR/BuiltinOps.h"
#include "llvm/IR/Module.h"

#include <map>

namespace attn {

class WeightFile {
public:
  /// Takes the large globals of a module in the LLVM dialect, which then reads
  /// them from the mapped file. Equal bytes are stored once.
  void takeWeights(mlir::ModuleOp module);

  /// Tells the runtime in `code` what to expect. All weights must be taken.
  void describeTo(llvm::Module &code, llvm::StringRef path) const;

  void write(llvm::raw_ostream &stream) const;

private:
  struct Entry {
    mlir::ElementsAttr value;
    int64_t offset;
  };

  int64_t add(mlir::ElementsAttr value);
  /// All that comes before the tensors' bytes.
  std::string createHeader() const;

  std::vector<Entry> entries;
  /// By the hash of the bytes.
  std::map<std::string, int64_t> offsets;
  int64_t dataBytes = 0;
};

} // namespace attn

#endif // ATTN_DRIVER_WEIGHTFILE_H
