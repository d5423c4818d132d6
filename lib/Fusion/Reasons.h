// Why something did not fuse, as data. A pass leaves a Reason on the op that it
// is about; remarks, --explain and --require-fusion are printed from that.

#ifndef ATTN_FUSION_REASONS_H
#define ATTN_FUSION_REASONS_H

#include "mlir/IR/Operation.h"
#include "llvm/Support/Error.h"

namespace attn {

enum class Obstacle {
  NoProduct,
  NoValues,
  DoublePrecision,
  OtherScore,
  NotElementwise,
  Tie,
  BeyondTarget,
  /// The op did fuse, but its time stays quadratic.
  NoRecurrence,
};

class Reason : public llvm::ErrorInfo<Reason> {
public:
  static char ID; // NOLINT(readability-identifier-naming)

  /// `subject` fills the gap in the obstacle's text.
  explicit Reason(Obstacle obstacle, std::string subject = {})
      : obstacle(obstacle), subject(std::move(subject)) {}

  /// The one that was left on an op, or that a remark was printed from.
  static std::optional<Reason> of(mlir::Operation *op);
  static std::optional<Reason> of(mlir::Diagnostic &remark);

  void leaveOn(mlir::Operation *op) const;
  Obstacle getObstacle() const { return obstacle; }

  void log(llvm::raw_ostream &out) const override;
  std::error_code convertToErrorCode() const override {
    return llvm::inconvertibleErrorCode();
  }

private:
  static std::optional<Reason> of(mlir::Attribute attribute);

  Obstacle obstacle;
  std::string subject;
};

inline llvm::Error refuse(Obstacle obstacle, const llvm::Twine &subject = {}) {
  return llvm::make_error<Reason>(obstacle, subject.str());
}

/// Leaves the Reason in `error` on `op` and prints its remark, once.
void reportNotFused(mlir::Operation *op, llvm::Error error);

} // namespace attn

#endif // ATTN_FUSION_REASONS_H
