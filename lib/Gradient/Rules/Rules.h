// The models of Differentiable.

#ifndef ATTN_GRADIENT_RULES_RULES_H
#define ATTN_GRADIENT_RULES_RULES_H

#include "lib/Gradient/Adjoints.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace attn {

void registerGradientRules(mlir::DialectRegistry &registry);

void attachAttentionRule(mlir::MLIRContext *context);
void attachControlRules(mlir::MLIRContext *context);
void attachConvolutionRule(mlir::MLIRContext *context);
void attachGraphRules(mlir::MLIRContext *context);
void attachRecurrenceRules(mlir::MLIRContext *context);
void attachTensorRules(mlir::MLIRContext *context);

/// The rule of any structured op that has none of its own.
mlir::LogicalResult differentiateLinalg(mlir::linalg::LinalgOp op,
                                        Adjoints &adjoints);

/// Whether `tensor` is on its way into a softmax or a mask, element by element.
bool becomesScores(mlir::Value tensor);

/// Whether `op` is a view that keeps each element exactly once.
bool isInvertibleView(mlir::Operation *op);
/// What such a view was taken of, given its `result`. That is also its rule.
mlir::Value invertView(Builder &b, mlir::Operation *view, mlir::Value result);

template <auto Rule, typename Op>
struct RuleModel : Differentiable::ExternalModel<RuleModel<Rule, Op>, Op> {
  mlir::LogicalResult differentiate(mlir::Operation *op,
                                    Adjoints &adjoints) const {
    return Rule(llvm::cast<Op>(op), adjoints);
  }
};

/// Makes `Rule(op, adjoints)` the rule of each of `Ops`.
template <auto Rule, typename... Ops>
void attachRule(mlir::MLIRContext *context) {
  (Ops::template attachInterface<RuleModel<Rule, Ops>>(*context), ...);
}

} // namespace attn

#endif // ATTN_GRADIENT_RULES_RULES_H
