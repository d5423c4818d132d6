// The one call that an explanation is about.
#ifndef ATTN_INSPECT_SCENARIO_H
#define ATTN_INSPECT_SCENARIO_H

#include "dialect/Expr.h"
#include "lib/Inspect/Evaluator.h"
#include "lib/Inspect/Question.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace attn {

/// Without `--lengths`, an open number of queries or keys is this.
constexpr int64_t kDefaultLength = 1024;

/// Chooses every size of `function`, which is at Stage::Fused: those that the
/// question gives, those that follow from them, and 1 for the rest. Reports
/// sizes that the kernel would refuse.
mlir::FailureOr<Evaluator> chooseSizes(mlir::func::FuncOp function,
                                       const Question &question);

/// The sizes of a fused attention, in its own order of dimensions.
struct AttentionSizes {
  AttentionSizes(Builder &b, AttentionOp op);

  Expr matrices, queries, keys, keyWidth, valueWidth;
};

/// `op` if it is an attention, or null. For a backward pass, puts the attention
/// that it differentiates in front of it.
AttentionOp findAttention(mlir::Operation *op);

} // namespace attn

#endif // ATTN_INSPECT_SCENARIO_H
