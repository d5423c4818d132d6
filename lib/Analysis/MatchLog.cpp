#include "lib/Analysis/MatchLog.h"

#include "llvm/Support/CommandLine.h"
#include "llvm/Support/Debug.h"
#include "llvm/Support/ScopedPrinter.h"

#include <fmt/format.h>

#ifdef NDEBUG
// Every build of LLVM has these, but its header then hides them.
#undef isCurrentDebugType
#undef setCurrentDebugTypes
namespace llvm {
bool isCurrentDebugType(const char *type, int level);
void setCurrentDebugTypes(const char **types, unsigned count);
} // namespace llvm
#endif

using namespace mlir;

namespace attn {

void registerDebugOnly() {
  namespace cl = llvm::cl;
  if (cl::getRegisteredOptions().contains("debug-only"))
    return;
  static cl::list<std::string> passes(
      "debug-only", cl::CommaSeparated, cl::value_desc("pass,..."),
      cl::desc("Print why the rewrites of these passes did not match"));
  passes.setCallback([](const std::string &) {
    auto names = llvm::map_to_vector(
        passes, [](const std::string &name) { return name.c_str(); });
    llvm::setCurrentDebugTypes(names.data(), names.size());
    llvm::DebugFlag = true;
  });
}

bool MatchLog::isOn() const {
  return llvm::DebugFlag && llvm::isCurrentDebugType(debugType, /*level=*/1);
}

/// The line in a file, or else the name, such as that of an ONNX node.
static std::string describe(Location loc) {
  if (auto name = loc->findInstanceOf<NameLoc>())
    return name.getName().str();
  if (auto line = loc->findInstanceOf<FileLineColLoc>())
    return fmt::format("{}:{}:{}", line.getFilename().str(), line.getLine(),
                       line.getColumn());
  return llvm::to_string(loc);
}

void MatchLog::note(Location loc, StringRef matcher, const Twine &reason) {
  if (!isOn())
    return;
  std::string line = fmt::format("{}: {}: {}: {}\n", debugType, describe(loc),
                                 matcher.str(), reason.str());
  if (printed.insert(line).second)
    llvm::dbgs() << line;
}

void MatchLog::notifyPatternBegin(const Pattern &pattern, Operation *op) {
  current = pattern.getDebugName();
  place = op->getLoc();
}

void MatchLog::notifyPatternEnd(const Pattern &, LogicalResult status) {
  if (succeeded(status))
    note(place, current, "matched");
  current = {};
}

void MatchLog::notifyMatchFailure(Location loc,
                                  function_ref<void(Diagnostic &)> reason) {
  if (!isOn())
    return;
  Diagnostic diagnostic(loc, DiagnosticSeverity::Remark);
  reason(diagnostic);
  note(loc, current, diagnostic.str());
}

} // namespace attn
