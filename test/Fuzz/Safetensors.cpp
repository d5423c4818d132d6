// Each tensor of a .safetensors file is refused, or lies within the file.
#include "lib/Runner/TensorFiles.h"
#include "test/Fuzz/Fuzzer.h"

using namespace attn;

llvm::Error fuzz(llvm::StringRef bytes) {
  llvm::Expected<SafetensorsReader> reader = SafetensorsReader::open(bytes);
  if (!reader)
    return reader.takeError();
  llvm::Error errors = llvm::Error::success();
  for (const std::string &name : reader->names()) {
    llvm::Expected<HostTensor> tensor = reader->read(name);
    if (!tensor)
      errors = joinErrors(std::move(errors), tensor.takeError());
    else if (tensor->type().dtype != ATTN_BOOL)
      require(bytes.contains(std::as_const(*tensor).bytes()),
              "a tensor's bytes are the file's");
  }
  return errors;
}
