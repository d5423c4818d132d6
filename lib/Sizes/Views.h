// Views are the ops that only move elements: transposes, broadcasts, reshapes,
// slices and casts. This is the one place that knows where they move them.

#ifndef ATTN_SIZES_VIEWS_H
#define ATTN_SIZES_VIEWS_H

#include "dialect/Axes.h"
#include "lib/Sizes/FunctionSizes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace attn {

/// The tensor that `op` is a view of. Null if `op` is null or no view.
mlir::Value getViewed(mlir::Operation *op);

/// `tensor` before any changes of its float type.
mlir::Value skipConversions(mlir::Value tensor);

/// Follows the dimensions of one tensor, its axes, up or down the graph through
/// views and elementwise ops. A step fails if it would keep only some elements.
class ViewWalker {
public:
  /// The digit `position / stride % size` of an axis.
  struct Part {
    bool isWhole() const { return stride == 1 && !size; }
    bool operator==(const Part &) const = default;

    int64_t axis;
    Size stride = 1;
    /// None for the outermost part.
    std::optional<Size> size;
  };
  using Parts = llvm::SmallVector<Part, 1>;

  /// With `sizes`, a reshape may cut an axis into parts. Without, that fails.
  explicit ViewWalker(mlir::Value origin, FunctionSizes *sizes = nullptr);

  /// To an operand of the op that makes the tensor. That lacks the axes along
  /// which it is broadcast. If the op reduces one loop, `reduced` names it.
  std::optional<ViewWalker> up(mlir::OpOperand &operand,
                               std::optional<int64_t> reduced = {}) const;
  /// To the tensor that this one is a view of.
  std::optional<ViewWalker> up() const;
  /// To the result of an op that has one element for each of the tensor's.
  /// It may only reduce the axis `reduced`.
  std::optional<ViewWalker> down(mlir::OpOperand &use,
                                 std::optional<int64_t> reduced = {}) const;

  /// To a tensor of the same shape, across an op that is not elementwise.
  ViewWalker across(mlir::Value other) const {
    ViewWalker next = *this;
    next.tensor = other;
    return next;
  }

  mlir::Value getTensor() const { return tensor; }
  /// What each dimension of the tensor joins, outermost first.
  llvm::ArrayRef<Parts> getParts() const { return parts; }
  /// The same as numbers of axes.
  llvm::SmallVector<mlir::ReassociationIndices> getAxes() const;
  /// The dimension of each axis, if the tensor only permutes them.
  std::optional<llvm::SmallVector<int64_t>> getLayout() const;

private:
  using Groups = llvm::ArrayRef<mlir::ReassociationIndices>;

  std::optional<ViewWalker> step(mlir::OpOperand &operand, bool isUp,
                                 std::optional<int64_t> reduced) const;
  ViewWalker join(mlir::Value coarse, Groups groups) const;
  std::optional<ViewWalker> cut(mlir::Value fine, Groups groups) const;
  std::optional<Parts> takeInner(Parts &from, Extent wanted) const;

  mlir::Value origin, tensor;
  FunctionSizes *sizes;
  llvm::SmallVector<Parts, 4> parts;
};

/// Where the element of `view` at `point` lies in the tensor that it views.
/// `number` gives a size, an offset or a stride as an Index. `divide` takes a
/// position along joined dimensions apart: it returns the part along the last
/// of them, and leaves the rest. Without it, only units can be joined.
template <typename Index>
std::optional<llvm::SmallVector<Index, 4>> findSourcePoint(
    mlir::Operation *view, llvm::ArrayRef<Index> point,
    llvm::function_ref<Index(mlir::OpFoldResult)> number,
    llvm::function_ref<Index(Index &position, Extent last)> divide = nullptr) {
  using namespace mlir;
  Value viewed = getViewed(view);
  if (!viewed)
    return std::nullopt;
  auto type = cast<ShapedType>(viewed.getType());
  Index zero = number(mlir::Builder(view->getContext()).getIndexAttr(0));
  SmallVector<Index, 4> source(type.getRank(), zero);
  if (auto op = dyn_cast<tensor::ExpandShapeOp>(view)) {
    for (auto [x, group] : llvm::zip(source, op.getReassociationIndices()))
      for (int64_t i : group)
        x = x * number(op.getMixedOutputShape()[i]) + point[i];
  } else if (auto op = dyn_cast<tensor::CollapseShapeOp>(view)) {
    for (auto [x, group] : llvm::zip(point, op.getReassociationIndices())) {
      llvm::erase_if(group, [&](int64_t i) { return type.getDimSize(i) == 1; });
      if (group.size() > 1 && !divide)
        return std::nullopt;
      Index position = x;
      for (int64_t i : llvm::reverse(group))
        source[i] =
            i == group.front() ? position : divide(position, {viewed, i});
    }
  } else if (auto op = dyn_cast<tensor::ExtractSliceOp>(view)) {
    llvm::SmallBitVector dropped = op.getDroppedDims();
    for (auto [i, offset, stride] :
         llvm::enumerate(op.getMixedOffsets(), op.getMixedStrides())) {
      Index step = (dropped[i] ? zero : point.consume_front()) * number(stride);
      source[i] = step + number(offset);
    }
  } else {
    ViewWalker walker = *ViewWalker(view->getResult(0)).up();
    for (auto [x, axes] : llvm::zip_equal(source, walker.getAxes()))
      x = point[axes.front()];
  }
  return source;
}

/// Whether each index of each operand is one loop, or 0.
bool hasPlainMaps(mlir::linalg::LinalgOp op);

// Each of these makes a view, or returns `tensor` if there is nothing to do.

/// Dimension i of the result is dimension `permutation[i]` of `tensor`.
mlir::Value transpose(Builder &b, mlir::Value tensor,
                      llvm::ArrayRef<int64_t> permutation);
mlir::Value expand(Builder &b, mlir::Value tensor,
                   llvm::ArrayRef<mlir::ReassociationIndices> groups,
                   llvm::ArrayRef<mlir::OpFoldResult> sizes);
mlir::Value collapse(Builder &b, mlir::Value tensor,
                     llvm::ArrayRef<mlir::ReassociationIndices> groups);
/// `type` differs at most in which sizes are static.
mlir::Value castTo(Builder &b, mlir::Value tensor, mlir::Type type);

} // namespace attn

#endif // ATTN_SIZES_VIEWS_H
