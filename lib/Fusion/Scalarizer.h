// Turns a chain of tensor ops into the scalar code for one of its elements.

#ifndef ATTN_FUSION_SCALARIZER_H
#define ATTN_FUSION_SCALARIZER_H

#include "dialect/Pointwise.h"
#include "lib/Emit/Expr.h"
#include "lib/Sizes/Stretch.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/IRMapping.h"

#include <map>

namespace attn {

/// Whether no part can be empty. One that may be has no element that the others
/// could read in vain, so such a join cannot be opened.
bool hasFilledParts(mlir::tensor::ConcatOp op);

/// Fills the score region of an attention. The walk goes up from the softmax
/// and stops at the first product, which is the region's first argument, and at
/// whatever is not pointwise, which is captured.
class Scalarizer {
public:
  /// `outer` writes the arithmetic on sizes that the region captures.
  Scalarizer(Builder &outer, mlir::Region &region, mlir::Value dots,
             unsigned rank);

  /// Ends the region with the element of `scores` at its coordinates.
  void yield(mlir::Value scores);

  /// If set, a pointwise op that this refuses is captured too.
  std::function<bool(mlir::Operation *)> inlines;

  llvm::ArrayRef<mlir::Value> getCaptures() const {
    return captures.getArrayRef();
  }

  // For a region that is more than one tensor's element.

  using Point = llvm::ArrayRef<Expr>;
  Expr getArgument() { return {b, block->getArgument(0)}; }
  Point getCoordinates() const { return coordinates; }
  Expr elementOf(mlir::Value tensor, Point point);
  /// Makes `element` stand for that of `tensor` at `point`.
  void bind(mlir::Value tensor, Point point, Expr element);
  /// A number from outside the region.
  Expr scalar(mlir::OpFoldResult outside);
  Expr size(mlir::Value tensor, int64_t dimension);
  Expr read(mlir::Value tensor, Point point);
  /// What the region's `argument` stands for.
  mlir::Value getCapture(mlir::Value argument) const;
  /// What a region of an attn.attention yields, given its leading f32s.
  Exprs inlineRegion(mlir::Region &region, llvm::ArrayRef<Expr> floats,
                     mlir::ValueRange outside);

  /// If set, it may give the element of an op that is not pointwise.
  std::function<std::optional<Expr>(mlir::Operation *, Point)> supplies;
  /// If set, the tensors that it accepts are computed, and not read, also where
  /// they are joined or gathered from.
  std::function<bool(mlir::Value)> opens;
  /// Whether the walk has passed a slice, a join or a gather, so that equal
  /// coordinates do not mean equal sizes.
  bool isInPart() const { return inPart; }
  /// If set, it is shown each scalar op as it is copied. For a read, it gets
  /// the table and the indices, and otherwise no table and the operands.
  std::function<void(mlir::Operation *, mlir::Value table, Point operands,
                     Expr result)>
      watches;

private:
  using Key = std::vector<void *>;

  static Key keyOf(mlir::Value tensor, Point own);
  Exprs broadcast(mlir::Value tensor, Point point);
  Expr compute(mlir::Operation *op, Point point);
  Expr computePointwise(Pointwise op, Point point);
  Expr computeElementwise(mlir::Operation *op, Point point);
  Expr computeLinalg(mlir::linalg::LinalgOp op, Point point);
  Expr computeView(mlir::Operation *op, Point point);
  Expr computeConcat(mlir::tensor::ConcatOp op, Point point);
  Exprs inlineBody(mlir::Block &body, mlir::IRMapping &values, Point point);

  bool isOpen(mlir::Value tensor) const { return opens && opens(tensor); }
  Expr elementOfPart(mlir::Value tensor, Point point);
  Expr gather(mlir::Value table, Point point, bool isGuarded);
  Expr inlineRead(mlir::Operation *op, mlir::Value table, Point point);
  Expr readView(mlir::Value tensor, Exprs point);
  mlir::Value capture(mlir::Value outside);

  Builder &outer;
  Builder b;
  mlir::Block *block;
  mlir::Value dots;
  Exprs coordinates;
  llvm::DenseMap<mlir::Attribute, Expr> constants;
  bool inPart = false;
  llvm::SetVector<mlir::Value> captures;
  /// The elements written so far, by tensor and point.
  std::map<Key, Expr> known;
  /// For an index behind a stretch, that stretch and the index in front of it.
  llvm::DenseMap<mlir::Value, std::pair<Stretch, Expr>> stretched;
};

} // namespace attn

#endif // ATTN_FUSION_SCALARIZER_H
