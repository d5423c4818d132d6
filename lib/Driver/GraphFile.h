// Reading a graph, and reporting on places in it.
#ifndef ATTN_DRIVER_GRAPHFILE_H
#define ATTN_DRIVER_GRAPHFILE_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/Diagnostics.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/SourceMgr.h"

namespace attn {

/// Diagnostics that already carry their location and the word "error".
class LocatedError : public llvm::ErrorInfo<LocatedError, llvm::StringError> {
public:
  static char ID; // NOLINT(readability-identifier-naming)

  explicit LocatedError(const llvm::Twine &text)
      : ErrorInfo(text, llvm::inconvertibleErrorCode()) {}
};

/// Drops a byte-order mark, and converts the UTF-16 that one may announce.
std::unique_ptr<llvm::MemoryBuffer>
decodeText(std::unique_ptr<llvm::MemoryBuffer> file);

/// Holds a graph's source and takes its context's diagnostics. Errors are kept
/// for `takeError`; warnings, and remarks if asked for, go to `notes`.
class GraphFile {
public:
  GraphFile(mlir::MLIRContext &context, bool printRemarks,
            llvm::raw_ostream &notes);

  /// Parses and verifies MLIR text or bytecode, or imports an ONNX model. In
  /// text, an argument that has no `attn.name` takes its SSA name.
  llvm::Expected<mlir::OwningOpRef<mlir::ModuleOp>>
  read(std::unique_ptr<llvm::MemoryBuffer> file,
       llvm::ArrayRef<std::string> feeds = {});

  /// The errors reported so far. Call it after a step has failed.
  llvm::Error takeError();

private:
  void print(mlir::Diagnostic &diagnostic);
  void report(mlir::Diagnostic &diagnostic);
  mlir::OwningOpRef<mlir::ModuleOp> parse();

  mlir::MLIRContext &context;
  llvm::SourceMgr sources;
  std::string text;
  llvm::raw_string_ostream stream{text};
  mlir::SourceMgrDiagnosticHandler printer;
  mlir::ScopedDiagnosticHandler handler;
  std::string errors;
  bool printRemarks;
  llvm::raw_ostream &notes;
};

} // namespace attn

#endif // ATTN_DRIVER_GRAPHFILE_H
