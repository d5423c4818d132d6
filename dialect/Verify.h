// Checks that several verifiers share. Private to the dialect.

#ifndef ATTN_DIALECT_VERIFY_H
#define ATTN_DIALECT_VERIFY_H

#include "dialect/AttnDialect.h"
#include "dialect/Loads.h"

namespace attn {

using Shape = llvm::ArrayRef<int64_t>;

/// A shape as diagnostics print it: `[2, ?, 64]`.
std::string toString(Shape shape);

/// Whether two sizes can be equal at run time.
bool mayEqual(int64_t lhs, int64_t rhs);
bool mayDivide(int64_t part, int64_t whole);

/// Whether each batch size of `operand` can divide that of `output`.
bool mayServe(Shape operand, Shape output);

/// A fused op writes its destinations and reads its other memrefs.
void getBufferEffects(
    mlir::DestinationStyleOpInterface op,
    llvm::SmallVectorImpl<mlir::MemoryEffects::EffectInstance> &effects);

using Extents = llvm::SmallVector<Extent, 4>;

/// The dimensions of an attention's operands, in its own order.
struct AttentionExtents {
  Extents query, key, value, output;
  mlir::Value pageTable;
};

std::string toString(llvm::ArrayRef<Extent> extents);

/// The dimensions of `operand` as `layout`, a permutation, sees them.
Extents extentsOf(mlir::Value operand, std::optional<Shape> layout = {});

/// Whether there is no layout, or it is a permutation of `operand`.
bool permutes(std::optional<Shape> layout, mlir::Value operand);

/// Constraint C6 of attn.attention, for an op whose operands have layouts.
template <typename Op>
mlir::LogicalResult viewOperands(Op op, mlir::Value output,
                                 AttentionExtents &extents) {
  auto view = [](Extents &into, mlir::Value operand,
                 std::optional<Shape> layout) {
    if (!permutes(layout, operand))
      return false;
    into = extentsOf(operand, layout);
    return true;
  };
  if (!view(extents.query, op.getQuery(), op.getQueryLayout()) ||
      !view(extents.key, op.getKey(), op.getKeyLayout()) ||
      !view(extents.value, op.getValue(), op.getValueLayout()) ||
      !view(extents.output, output, op.getOutputLayout()))
    return op.emitOpError("has a layout that does not permute its operand");
  return mlir::success();
}

template <typename Op>
mlir::LogicalResult viewOperands(Op op, AttentionExtents &extents) {
  return viewOperands(op, op.getOutputs()[0], extents);
}

/// Whether a region maps a step to a begin, an end and an i1.
bool mapsStepsToTiles(mlir::Region &region);

/// Constraints C1 to C4 of attn.attention, which the other kernels' ops share.
mlir::LogicalResult stateOperands(mlir::Operation *op,
                                  const AttentionExtents &extents,
                                  ShapeFacts &facts);

/// Constraint C14 of attn.attention, which attn.partial shares.
mlir::LogicalResult verifySegments(mlir::Operation *op,
                                   std::optional<Shape> segments,
                                   const AttentionExtents &extents);

/// What attn.attention and attn.partial need of their regions beyond
/// ScoreRegions.
template <typename Op>
mlir::LogicalResult verifyAttentionRegions(Op op) {
  // C13
  if (op.getUnnormalized() && !op.getWeight().empty())
    return op.emitOpError("may have a weight region only with a softmax");
  // C14
  if (op.getSegments() && op.getScore().empty())
    return op.emitOpError("needs a score region to combine its segments");
  // C15
  if (op.getPageTable() && (op.getLoad(kKey) || op.getLoad(kValue)))
    return op.emitOpError("cannot have pages and compute K or V: a load region "
                          "reads the page table itself");
  return mlir::success();
}

inline ScalarRegion describeEpilogue(mlir::Region &epilogue, unsigned rank,
                                     mlir::ValueRange captures) {
  return {.region = &epilogue,
          .name = "row epilogue",
          .floats = 1,
          .rank = rank,
          .captures = captures,
          .mayNormalize = true};
}

/// The scalar regions of attn.attention and attn.partial.
template <typename Op>
llvm::SmallVector<ScalarRegion>
describeAttentionRegions(Op op, mlir::Type coordinate) {
  mlir::Builder b(op.getContext());
  auto describe = [&](mlir::Region &region, llvm::StringRef name,
                      unsigned floats,
                      llvm::SmallVector<mlir::Type, 2> results) {
    return ScalarRegion{&region,           name,       floats,
                        op.getRank(),      coordinate, op.getCaptures(),
                        std::move(results)};
  };
  // C11
  mlir::Region &score = op.getScore();
  bool yieldsTwo = op.getReduction() && !score.empty() &&
                   score.front().back().getNumOperands() == 2;
  llvm::SmallVector<mlir::Type, 2> scores(yieldsTwo ? 2 : 1, b.getF32Type());
  llvm::SmallVector<ScalarRegion> regions = {
      describe(score, "score", op.getProductCount(), scores),
      describe(op.getMask(), "mask", 0, {b.getI1Type()}),
      describe(op.getWeight(), "weight", 1, {b.getF32Type()}),
      describeEpilogue(op.getEpilogue(), op.getRank(),
                       op.getEpilogueCaptures())};
  regions.append(describeLoads(op, coordinate));
  return regions;
}

} // namespace attn

#endif // ATTN_DIALECT_VERIFY_H
