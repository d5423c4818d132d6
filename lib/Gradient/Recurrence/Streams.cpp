#include "lib/Gradient/Recurrence/Streams.h"

#include "dialect/Axes.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "lib/Gradient/Adjoints.h"

using namespace mlir;

namespace attn {

Expr countSharers(Expr size, Extent own) {
  Builder &b = size.builder();
  OpBuilder::InsertionGuard guard(b);
  if (auto map = dyn_cast<linalg::LinalgOp>(b.getBlock()->getParentOp()))
    b.setInsertionPoint(map);
  Expr operands = sizeOf(b, own);
  return operands.value() == size.value() ? size.like(1)
                                          : size / max(operands, 1);
}

Expr readMatrices(const View &matrices, ArrayRef<Expr> batch,
                  const Point &point) {
  int64_t rank = rankOf(matrices.tensor);
  Exprs own(ArrayRef(point.batch).take_back(rank - 2)), at(rank);
  own.append({point.row, point.column});
  for (auto [i, coordinate] : llvm::enumerate(own)) {
    Extent extent = matrices[static_cast<int64_t>(i)];
    if (extent.staticSize() == 1)
      coordinate = coordinate.like(0);
    else if (std::cmp_less(i, rank - 2))
      coordinate = coordinate /
                   max(countSharers(batch.take_back(rank - 2)[i], extent), 1);
    at[extent.dimension] = coordinate;
  }
  return extract(point.row.builder(), matrices.tensor, at).toF32();
}

/// A tensor of `sizes`, each of whose elements is a sum of `count` terms.
static Value sumTerms(ArrayRef<Expr> sizes, Expr count,
                      function_ref<Expr(Exprs point, Expr term)> body) {
  Builder &b = count.builder();
  Value sums = createTensor(b, sizes, b.getF32Type());
  if (count.asConstant() == 1)
    return mapTensors(b, {}, whole(sums), [&](Elements) {
      return body(getPoint(b, sums), count.like(0));
    });
  // This operand only gives the loop its length, and says that rows are summed.
  auto rank = static_cast<int64_t>(sizes.size());
  Value terms = createTensor(b, {count, sizes.back()}, b.getF32Type());
  return mapTensors(b, Indexed(terms, {rank, rank - 1}),
                    whole(createZeros(b, sums)), [&](Elements x) {
                      Exprs point = getPoint(b, sums);
                      return x[1] + body(point, loopIndex(b, rank));
                    });
}

static Point pointOf(Exprs coordinates) {
  Expr column = coordinates.pop_back_val(), row = coordinates.pop_back_val();
  return {coordinates, row, column};
}

Value sumMatrices(ArrayRef<Expr> batch, Expr rows, Expr columns, Expr count,
                  function_ref<Expr(const Point &, Expr)> field) {
  Exprs sizes(batch);
  sizes.append({rows, columns});
  return sumTerms(sizes, count, [&](Exprs point, Expr term) {
    return field(pointOf(std::move(point)), term);
  });
}

Value sumSharers(const View &model, ArrayRef<Expr> batch, Expr rows,
                 const Field &field) {
  Builder &b = rows.builder();
  int64_t missing = std::ssize(batch) + 2 - rankOf(model.tensor);
  Exprs sharers(batch), sizes = sizesOf(b, model.tensor);
  sizes[model[kRows].dimension] = rows;
  Expr count = rows.like(1);
  for (int64_t i = 0; i < std::ssize(batch); ++i) {
    if (i >= missing)
      sharers[i] = countSharers(batch[i], model[i - missing]);
    count = count * sharers[i];
  }
  return sumTerms(sizes, count, [&](Exprs stored, Expr term) {
    Exprs point(missing, term.like(0));
    for (int64_t dimension : model.layout)
      point.push_back(stored[dimension]);
    for (auto [coordinate, share] : llvm::zip(point, sharers)) {
      Expr divisor = max(share, 1), first = coordinate * share;
      coordinate = first + term % divisor;
      term = term / divisor;
    }
    return field(pointOf(point));
  });
}

Expr Streams::holds(const Span &rows, Expr slot) const {
  Expr position = slots.tokenAt(slot),
       isAfter = position >= max(rows.offset, 0);
  return isAfter & (position - rows.offset < rows.count);
}

Field Streams::read(const View &operand, const Span &rows, double scale) const {
  return [=, this](const Point &point) {
    Expr row = slots.tokenAt(point.row) - rows.offset;
    row = clamp(row, 0, rows.count - 1);
    Expr element =
        readMatrices(operand, batch, {point.batch, row, point.column}) * scale;
    return select(holds(rows, point.row), element, 0);
  };
}

Value Streams::gather(const View &operand, const Span &rows,
                      const Field &gradient, double scale) const {
  return sumSharers(operand, batch, rows.count, [&](const Point &point) {
    Expr position = point.row + rows.offset;
    Expr slot = slots.slotOf(max(position, 0));
    Expr element = gradient({point.batch, slot, point.column}) * scale;
    return select(position >= 0, element, 0);
  });
}

Value Streams::store(Direction direction, Expr width, const Span &source,
                     const Field &field) const {
  Expr reads = mayLackRows ? min(source.count, 1) : width.like(1);
  return sumMatrices(batch, slots.count, width, reads, [&](Point point, Expr) {
    if (direction == Direction::Reverse)
      point.row = slots.count - 1 - point.row;
    return field(point);
  });
}

Field Streams::load(Direction direction, Value stream) const {
  return [=, this](const Point &point) {
    Expr slot = clamp(point.row, 0, slots.count - 1);
    Exprs at = point.batch;
    at.push_back(direction == Direction::Reverse ? slots.count - 1 - slot
                                                 : slot);
    at.push_back(atColumns(shapeOf(stream)) == 1 ? slot.like(0) : point.column);
    return extract(slot.builder(), stream, at);
  };
}

} // namespace attn
