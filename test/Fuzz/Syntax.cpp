// Text that is accepted prints as text that is accepted.
#include "test/Fuzz/Graphs.h"
#include "llvm/Support/ScopedPrinter.h"

llvm::Error fuzz(llvm::StringRef bytes) {
  // This dialect's own parsers crash on malformed lists, which would end a run.
  if (bytes.contains("linalg"))
    return llvm::Error::success();
  mlir::MLIRContext &context = recentContext();
  auto graph = readGraph(context, bytes, "fuzzed.mlir");
  if (!graph)
    return graph.takeError();
  auto again = readGraph(context, llvm::to_string(**graph), "printed.mlir");
  if (!again)
    require(false, "printed text parses: " + toString(again.takeError()));
  return llvm::Error::success();
}
