// Reverse mode over ops on tensors.
//
// Rules write the backward pass after the forward pass, in one block, and use
// any forward value. What is saved and what is computed again is decided later.

#ifndef ATTN_GRADIENT_ADJOINTS_H
#define ATTN_GRADIENT_ADJOINTS_H

#include "dialect/Differentiable.h"
#include "dialect/MapTensors.h"
#include "mlir/IR/IRMapping.h"

namespace attn {

/// The cotangents found so far. That of a scalar is a tensor of rank 0.
class Adjoints {
public:
  explicit Adjoints(Builder &b) : b(b) {}

  /// Asks for the gradient of `value`.
  void watch(mlir::Value value) { isActive[value] = true; }
  /// Whether `value` is a float that depends on a watched one.
  bool wants(mlir::Value value);

  /// In the type of `value`. Null if nothing has been added.
  mlir::Value of(mlir::Value value);
  mlir::Value ofOrZeros(mlir::Value value);
  /// The same, and forgets it, for a rule that updates a cotangent in place.
  mlir::Value take(mlir::Value value);
  /// `term` has the sizes of `value`, and any float type. Nothing happens if it
  /// is null or `value` is not wanted.
  void add(mlir::Value value, mlir::Value term);

  /// Applies the rules of the ops that stand before the builder in its block.
  /// `seed` adds the first cotangents.
  mlir::LogicalResult sweepBlock(llvm::function_ref<void()> seed);
  /// `emit` writes more forward code, and adds cotangents to its values. This
  /// applies the rules of that code.
  mlir::LogicalResult sweep(llvm::function_ref<void()> emit);

  using Spelling = llvm::function_ref<llvm::SmallVector<mlir::Value>()>;
  /// Differentiates `op` as the ops that `spell` writes for its results. The
  /// forward pass keeps `op`. The operand `held` counts as a constant.
  mlir::LogicalResult through(mlir::Operation *op, Spelling spell,
                              mlir::Value held = {});
  /// The same, but the forward pass runs those ops too, in place of `op`.
  mlir::LogicalResult rewrite(mlir::Operation *op, Spelling spell);

  /// Copies a block with `values` for its arguments, and pulls the `cotangents`
  /// of what it yields back to `inputs`. Gives `sums` plus their gradients.
  mlir::FailureOr<llvm::SmallVector<mlir::Value>>
  pullBack(mlir::Block &block, mlir::IRMapping &values,
           mlir::ValueRange cotangents, mlir::ValueRange inputs,
           mlir::ValueRange sums);

  /// Stands at the end of the backward pass, with the location of the op whose
  /// rule is running.
  Builder &b;

private:
  using Ops = llvm::SmallVector<mlir::Operation *>;

  /// The ops from the one after `last` up to the builder. It may be null.
  Ops findOpsAfter(mlir::Operation *last);
  mlir::LogicalResult applyRules(const Ops &ops);
  mlir::LogicalResult applyRule(mlir::Operation *op);

  llvm::DenseMap<mlir::Value, bool> isActive;
  llvm::DenseMap<mlir::Value, llvm::SmallVector<mlir::Value, 1>> terms;
};

/// Whether `use` is a destination that its op only overwrites.
bool isOverwritten(mlir::OpOperand &use);

/// The values whose elements `op` reads: its operands, and what its regions
/// take from outside.
llvm::SetVector<mlir::Value> findInputs(mlir::Operation *op);

/// `wanted`, and the values whose elements they are computed from, as far back
/// as those that are given.
llvm::SetVector<mlir::Value>
findNeeded(mlir::ValueRange wanted,
           llvm::function_ref<bool(mlir::Value)> isGiven = nullptr);

mlir::RankedTensorType getCotangentType(mlir::Value value);
mlir::Value createEmptyCotangent(Builder &b, mlir::Value value,
                                 mlir::Type element = {});

/// f64 for f64, and f32 for any other float, or a tensor of one.
mlir::Type getWideType(mlir::Type type);

/// Zeros with the sizes of `model`, by default also with its type of element.
mlir::Value createZeros(Builder &b, mlir::Value model, mlir::Type element = {});

/// The type in which to add up `count` numbers of `element`. `count` may be
/// dynamic.
mlir::Type getSumType(mlir::Type element, int64_t count);

/// Undoes a broadcast: sums `terms` over the dimensions that `model` lacks or
/// has as a static 1. The two line up at the right.
mlir::Value sumTo(Builder &b, mlir::Value terms, mlir::Value model);

/// The located error of an op that has no rule.
mlir::InFlightDiagnostic refuseGradient(mlir::Operation *op);

} // namespace attn

#endif // ATTN_GRADIENT_ADJOINTS_H
