// Checks that several verifiers share. Private to the dialect.

#ifndef ATTN_DIALECT_VERIFY_H
#define ATTN_DIALECT_VERIFY_H

#include "dialect/AttnDialect.h"

namespace attn {

using Shape = llvm::ArrayRef<int64_t>;

/// A shape as diagnostics print it: `[2, ?, 64]`.
std::string toString(Shape shape);

/// Whether two sizes can be equal at run time.
bool mayEqual(int64_t lhs, int64_t rhs);

/// Whether `from`, lined up at the right, has 1 wherever it differs from `to`.
bool mayBroadcast(Shape from, Shape to);

/// Whether each batch size of `operand` can divide that of `output`.
bool mayServe(Shape operand, Shape output);

/// A fused op writes its destinations and reads its other memrefs.
void getBufferEffects(
    mlir::DestinationStyleOpInterface op,
    llvm::SmallVectorImpl<mlir::MemoryEffects::EffectInstance> &effects);

/// The shapes of an attention's operands, in its own order of dimensions.
struct AttentionShapes {
  llvm::SmallVector<int64_t> query, key, value, output;
  bool paged = false;
};

/// Sets `shape` to that of `operand` as `layout` sees it. False if the layout
/// is no permutation of its dimensions.
bool viewShape(mlir::Value operand, std::optional<Shape> layout,
               llvm::SmallVectorImpl<int64_t> &shape);

/// Fills `shapes` from an op whose Q, K, V and output have layouts.
template <typename Op>
mlir::LogicalResult viewShapes(Op op, AttentionShapes &shapes) {
  if (!viewShape(op.getQuery(), op.getQueryLayout(), shapes.query) ||
      !viewShape(op.getKey(), op.getKeyLayout(), shapes.key) ||
      !viewShape(op.getValue(), op.getValueLayout(), shapes.value) ||
      !viewShape(op.getOutputs()[0], op.getOutputLayout(), shapes.output))
    return op.emitOpError("has a layout that does not permute its operand");
  return mlir::success();
}

/// Constraints C1 to C4 of attn.attention, which attn.partial shares.
mlir::LogicalResult verifyOperands(mlir::Operation *op,
                                   const AttentionShapes &shapes);

/// Constraint C14 of attn.attention, which attn.partial shares.
mlir::LogicalResult verifySegments(mlir::Operation *op,
                                   std::optional<Shape> segments,
                                   const AttentionShapes &shapes);

/// Constraints C7 to C9 of attn.attention, for a region that takes `leading`
/// and then the captures.
mlir::LogicalResult verifyScalarRegion(mlir::Region &region,
                                       llvm::StringRef name,
                                       llvm::ArrayRef<mlir::Type> leading,
                                       mlir::ValueRange captures,
                                       llvm::ArrayRef<mlir::Type> results);

/// Constraint C12 of attn.attention, which the ops of retention share.
mlir::LogicalResult verifyEpilogue(mlir::Region &epilogue, unsigned rank,
                                   mlir::ValueRange captures);

/// All constraints on the regions of attn.attention and attn.partial.
template <typename Op>
mlir::LogicalResult verifyAttentionRegions(Op op, mlir::Type coordinate) {
  mlir::Builder b(op.getContext());
  auto check = [&](mlir::Region &region, llvm::StringRef name, unsigned floats,
                   llvm::ArrayRef<mlir::Type> results) {
    llvm::SmallVector<mlir::Type> leading(floats, b.getF32Type());
    leading.append(op.getRank(), coordinate);
    return mlir::succeeded(
        verifyScalarRegion(region, name, leading, op.getCaptures(), results));
  };
  mlir::Region &score = op.getScore();
  // C13
  if (op.getUnnormalized() && !op.getWeight().empty())
    return op.emitOpError("may have a weight region only with a softmax");
  // C14
  if (op.getSegments() && score.empty())
    return op.emitOpError("needs a score region to combine its segments");
  // C11
  bool yieldsTwo = op.getReduction() && !score.empty() &&
                   score.front().back().getNumOperands() == 2;
  llvm::SmallVector<mlir::Type> scores(yieldsTwo ? 2 : 1, b.getF32Type());
  if (!check(score, "score", op.getProductCount(), scores) ||
      !check(op.getMask(), "mask", 0, b.getI1Type()) ||
      !check(op.getWeight(), "weight", 1, b.getF32Type()))
    return mlir::failure();
  return verifyEpilogue(op.getEpilogue(), op.getRank(),
                        op.getEpilogueCaptures());
}

} // namespace attn

#endif // ATTN_DIALECT_VERIFY_H
