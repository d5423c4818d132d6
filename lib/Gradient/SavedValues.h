// Cuts a function that computes results and gradients into two, and decides
// what the first hands to the second.

#ifndef ATTN_GRADIENT_SAVEDVALUES_H
#define ATTN_GRADIENT_SAVEDVALUES_H

#include "dialect/Expr.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace attn {

/// (arguments..., cotangents...) -> (results..., gradients...)
struct JointFunction {
  mlir::func::FuncOp function;
  unsigned arguments, results;
};

/// Makes `joint` the forward function, and gives the backward one, after it.
mlir::func::FuncOp splitJoint(JointFunction joint);

/// Gives `function` one more argument, at `position`, that must have the sizes
/// of `model`. Its name is `name`, unless that is taken.
mlir::Value addArgumentLike(mlir::func::FuncOp function, unsigned position,
                            std::string name, mlir::Value model);

/// Makes `function` return `value` too, under `name` unless that is taken.
void addResult(mlir::func::FuncOp function, mlir::Value value,
               const std::string &name);

/// Puts sizes in terms of the arguments', and erases what gives no result.
void cleanUp(mlir::ModuleOp module);

} // namespace attn

#endif // ATTN_GRADIENT_SAVEDVALUES_H
