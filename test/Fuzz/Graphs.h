// Reading graphs many times over, as the tools do once.
#ifndef ATTN_TEST_FUZZ_GRAPHS_H
#define ATTN_TEST_FUZZ_GRAPHS_H

#include "attn/Pipelines.h"
#include "lib/Driver/GraphFile.h"
#include "mlir/IR/Verifier.h"
#include "test/Fuzz/Fuzzer.h"

/// A context is slow to make and only ever grows, so one serves many inputs.
inline mlir::MLIRContext &recentContext() {
  constexpr int inputsPerContext = 1000;
  static std::unique_ptr<mlir::MLIRContext> context;
  static int inputs = 0;
  if (inputs++ % inputsPerContext == 0) {
    mlir::DialectRegistry registry;
    attn::registerDialects(registry);
    context = std::make_unique<mlir::MLIRContext>(
        registry, mlir::MLIRContext::Threading::DISABLED);
  }
  return *context;
}

inline llvm::Expected<mlir::OwningOpRef<mlir::ModuleOp>>
readGraph(mlir::MLIRContext &context, llvm::StringRef bytes,
          llvm::StringRef name) {
  return attn::GraphFile(context, /*printRemarks=*/false, llvm::nulls())
      .read(llvm::MemoryBuffer::getMemBufferCopy(bytes, name));
}

#endif // ATTN_TEST_FUZZ_GRAPHS_H
