// Prints why rewrites did not match, under `attn-opt --debug-only=PASS`. Unlike
// LLVM_DEBUG, this also works with a release build of LLVM.

#ifndef ATTN_ANALYSIS_MATCHLOG_H
#define ATTN_ANALYSIS_MATCHLOG_H

#include "mlir/IR/PatternMatch.h"
#include "llvm/ADT/StringSet.h"

namespace attn {

/// Adds the option --debug-only, unless LLVM has it.
void registerDebugOnly();

/// A listener for a rewriter or the greedy driver. It prints each reason once,
/// as `PASS: LOCATION: PATTERN: REASON`.
class MatchLog : public mlir::RewriterBase::Listener {
public:
  /// `debugType` is the pass's name.
  explicit MatchLog(const char *debugType) : debugType(debugType) {}

  /// For a matcher that is no pattern.
  void note(mlir::Location loc, llvm::StringRef matcher,
            const llvm::Twine &reason);

  void notifyPatternBegin(const mlir::Pattern &pattern,
                          mlir::Operation *op) override;
  void notifyPatternEnd(const mlir::Pattern &pattern,
                        mlir::LogicalResult status) override;
  void notifyMatchFailure(
      mlir::Location loc,
      llvm::function_ref<void(mlir::Diagnostic &)> reason) override;

private:
  bool isOn() const;

  const char *debugType;
  /// The pattern that is being tried, and where.
  llvm::StringRef current;
  mlir::LocationAttr place;
  llvm::StringSet<> printed;
};

} // namespace attn

#endif // ATTN_ANALYSIS_MATCHLOG_H
