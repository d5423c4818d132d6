// Stands for the importer in a build without it.

#include "lib/Frontend/Onnx/ImportOnnx.h"

using namespace mlir;

OwningOpRef<ModuleOp> attn::importOnnx(llvm::MemoryBufferRef file,
                                       MLIRContext &context,
                                       ArrayRef<std::string> /*feeds*/) {
  emitError(FileLineColLoc::get(&context, file.getBufferIdentifier(), 0, 0),
            "this build cannot read ONNX; configure it with "
            "-DATTN_ENABLE_ONNX=ON");
  return nullptr;
}
