// Shape rules that recurrences and convolutions share across the levels.
// Private to the dialect.

#ifndef ATTN_DIALECT_RECURRENCESHAPES_H
#define ATTN_DIALECT_RECURRENCESHAPES_H

#include "dialect/Shapes.h"
#include "dialect/Verify.h"

namespace attn {

/// `from` lines up with the last of `to`, and a static 1 stretches.
bool broadcasts(llvm::ArrayRef<Extent> from, llvm::ArrayRef<Extent> to,
                ShapeFacts &facts);

/// Constraint C6 of attn.recurrence. The first of `states`, the sizes of the
/// states, becomes the number of sequences.
mlir::LogicalResult stateSequences(mlir::Operation *op, mlir::Value sequences,
                                   Extent tokens, SizeFormulas &states,
                                   ShapeFacts &facts);

/// `tensor`, which may be null, has these sizes.
mlir::LogicalResult stateSizes(mlir::Operation *op, llvm::StringRef noun,
                               mlir::Value tensor, SizeFormulas &sizes,
                               ShapeFacts &facts);

/// The constraints of attn.causal_conv. `states` gets the sizes of its states.
template <typename Op>
mlir::LogicalResult stateConvolution(Op op, SizeFormulas &states,
                                     ShapeFacts &facts) {
  constexpr int64_t mostTaps = 256;
  mlir::Value input = op.getInput(), weight = op.getWeight();
  // C1
  if (rankOf(input) < 2 || rankOf(weight) != 2 ||
      !facts.equal(op.getChannels(), {weight, 0}))
    return op.emitOpError()
           << "needs a weight of [channels, taps] for "
           << toString(shapeOf(input)) << ", not " << toString(shapeOf(weight));
  // C2
  int64_t dilation = op.getDilationAttr().getInt();
  if (op.getTaps() < 1 || op.getTaps() > mostTaps || dilation < 1 ||
      dilation > kMaxSize / mostTaps)
    return op.emitOpError()
           << "needs a static number of taps from 1 to " << mostTaps
           << ", and a dilation from 1 to " << kMaxSize / mostTaps;
  // C3
  SizeFormulas channels = {op.getChannels()};
  if (failed(stateSizes(op, "a bias", op.getBias(), channels, facts)))
    return mlir::failure();
  // C4, C5
  states = formulasOf(input, 2);
  states.append({op.getChannels(), SizeFormula(op.getHistory())});
  if (failed(
          stateSequences(op, op.getSequences(), op.getTokens(), states, facts)))
    return mlir::failure();
  return stateSizes(op, "a state", op.getState(), states, facts);
}

} // namespace attn

#endif // ATTN_DIALECT_RECURRENCESHAPES_H
