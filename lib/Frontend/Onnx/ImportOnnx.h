// Turns an ONNX model into a function of graph ops and upstream ops.

#ifndef ATTN_FRONTEND_ONNX_IMPORTONNX_H
#define ATTN_FRONTEND_ONNX_IMPORTONNX_H

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/MemoryBufferRef.h"

namespace attn {

/// By its name, or by its first byte: the tag of `ir_version`.
inline bool isOnnx(llvm::MemoryBufferRef file) {
  return file.getBufferIdentifier().ends_with_insensitive(".onnx") ||
         file.getBuffer().starts_with("\x08");
}

/// The buffer's identifier is the model's path, which names the function and
/// the folder of external weights. On failure, emits an error and returns null.
/// An input that has an initializer is a constant unless `feeds` names it. Then
/// it is an argument, after those that have none.
mlir::OwningOpRef<mlir::ModuleOp>
importOnnx(llvm::MemoryBufferRef file, mlir::MLIRContext &context,
           llvm::ArrayRef<std::string> feeds = {});

} // namespace attn

#endif // ATTN_FRONTEND_ONNX_IMPORTONNX_H
