// Reads constant tensors, from the model's file or from files beside it.

#ifndef ATTN_FRONTEND_ONNX_WEIGHTS_H
#define ATTN_FRONTEND_ONNX_WEIGHTS_H

#include "lib/Frontend/Onnx/Emitter.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/MemoryBuffer.h"

namespace onnx {
class TensorProto;
} // namespace onnx

namespace attn::import {

/// The type that holds one of ONNX's data types. Refuses those that kernels
/// lack.
mlir::Type getElementType(mlir::Builder &b, int64_t dataType);
bool isUnsigned(int64_t dataType);

class Weights {
public:
  Weights(Emitter &emitter, llvm::MemoryBufferRef model);

  Tensor load(const onnx::TensorProto &tensor);

private:
  llvm::StringRef readExternal(const onnx::TensorProto &tensor, size_t size);
  llvm::StringRef open(const std::string &location);

  Emitter &emitter;
  std::string modelPath;
  llvm::StringMap<std::unique_ptr<llvm::MemoryBuffer>> files;
  unsigned resources = 0;
};

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_WEIGHTS_H
