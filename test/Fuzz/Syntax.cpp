// Text that is accepted prints as text that is accepted.
#include "test/Fuzz/Graphs.h"
#include "llvm/Support/ScopedPrinter.h"

llvm::Error fuzz(llvm::StringRef bytes) {
  mlir::MLIRContext &context = recentContext();
  auto graph = readGraph(context, bytes, "fuzzed.mlir");
  if (!graph)
    return graph.takeError();
  auto again = readGraph(context, llvm::to_string(**graph), "printed.mlir");
  if (!again)
    require(false, "printed text parses: " + toString(again.takeError()));
  return llvm::Error::success();
}
