// Moves a recurrence's operands into slots, in either direction, and their
// gradients back. In slots everything is f32, and no two heads share anything.

#ifndef ATTN_GRADIENT_RECURRENCE_STREAMS_H
#define ATTN_GRADIENT_RECURRENCE_STREAMS_H

#include "lib/Fusion/MatchAttention.h"
#include "lib/Gradient/Recurrence/Slots.h"

namespace attn {

/// An element of a matrix of the batch. Its row is a slot, unless said
/// otherwise.
struct Point {
  Point movedBy(int64_t rows) const { return {batch, row + rows, column}; }
  Point inColumn(Expr other) const { return {batch, row, other}; }

  Exprs batch;
  Expr row, column;
};

/// Emits an element, in the body of a map.
using Field = std::function<Expr(const Point &)>;

enum class Direction : uint8_t { Forward, Reverse };

/// How many of `size` matrices share each of an operand's `own`.
Expr countSharers(Expr size, Extent own);

/// An element of `matrices`, whose batch divides `batch`. A static 1
/// broadcasts.
Expr readMatrices(const View &matrices, llvm::ArrayRef<Expr> batch,
                  const Point &point);

/// The sum, over `count` terms, of a field of `rows` × `columns`.
mlir::Value
sumMatrices(llvm::ArrayRef<Expr> batch, Expr rows, Expr columns, Expr count,
            llvm::function_ref<Expr(const Point &, Expr term)> field);

/// The transpose of `readMatrices`: a tensor with the batch and the layout of
/// `model`, in which each matrix is the sum of those that share it.
mlir::Value sumSharers(const View &model, llvm::ArrayRef<Expr> batch, Expr rows,
                       const Field &field);

/// The rows of an operand that lie at the positions from `offset` on.
struct Span {
  Expr offset, count;
};

class Streams {
public:
  /// With `mayLackRows`, an operand may be empty although there are positions.
  Streams(Exprs batch, const Slots &slots, bool mayLackRows)
      : batch(std::move(batch)), slots(slots), mayLackRows(mayLackRows) {}

  /// Whether one of `rows` lies in a slot.
  Expr holds(const Span &rows, Expr slot) const;
  /// An operand times `scale`, with zeros in the other slots.
  Field read(const View &operand, const Span &rows, double scale = 1) const;
  /// The gradient of such an operand.
  mlir::Value gather(const View &operand, const Span &rows,
                     const Field &gradient, double scale = 1) const;

  /// `[batch…, slots, width]`. `source` are the rows that the field reads.
  mlir::Value store(Direction direction, Expr width, const Span &source,
                    const Field &field) const;
  /// The field that such a tensor holds.
  Field load(Direction direction, mlir::Value stream) const;

  Exprs batch;

private:
  const Slots &slots;
  bool mayLackRows;
};

} // namespace attn

#endif // ATTN_GRADIENT_RECURRENCE_STREAMS_H
