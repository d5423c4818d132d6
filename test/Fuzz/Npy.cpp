// A .npy file that is accepted gives a tensor that can be written and read
// back.
#include "lib/Runner/TensorFiles.h"
#include "test/Fuzz/Fuzzer.h"

using namespace attn;

llvm::Error fuzz(llvm::StringRef bytes) {
  llvm::Expected<HostTensor> tensor = readNpy(bytes);
  if (!tensor)
    return tensor.takeError();
  std::string written;
  llvm::raw_string_ostream stream(written);
  writeNpy(*tensor, stream);
  llvm::Expected<HostTensor> again = readNpy(written);
  require(again && again->sizes() == tensor->sizes() &&
              std::as_const(*again).bytes() == std::as_const(*tensor).bytes(),
          "a written tensor reads back");
  return llvm::Error::success();
}
