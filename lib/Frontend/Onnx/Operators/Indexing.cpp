// Operators whose elements come from computed positions.

#include "lib/Frontend/Onnx/Node.h"

using namespace mlir;

namespace attn::import {

/// With one constant index, a gather is a view.
static Tensor takeOne(Emitter &emit, const Tensor &data, int64_t axis,
                      int64_t index, ArrayRef<Size> shape) {
  Size position = index < 0 ? data.shape[axis] + index : index;
  Expr at = emit.symbols.valueOf(position), isNonNegative = at >= 0;
  emit.symbols.require(
      isNonNegative & (at < emit.symbols.valueOf(data.shape[axis])),
      "the index {} is outside a dimension of {}", {index, data.shape[axis]});
  return emit.reshape(emit.slice(data, axis, {position, 1}), shape);
}

static Tensors gather(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &data = node[0], &indices = node.indices(1);
  int64_t axis = normalize(node.integer("axis", 0), data.rank());
  Shape shape(ArrayRef(data.shape).take_front(axis));
  shape.append(indices.shape);
  llvm::append_range(shape, ArrayRef(data.shape).drop_front(axis + 1));
  if (indices.known && indices.known->size() == 1)
    if (std::optional<int64_t> index = node.size(1).asConstant())
      return {takeOne(emit, data, axis, *index, shape)};
  int64_t end = axis + indices.rank();
  return {emit.compute(data.element(), shape,
                       Operand{indices, loopRange(axis, end)}, data,
                       [&](Point point, Elements x) {
                         Exprs at(point.take_front(axis));
                         at.push_back(emit.locate(x[0], data.shape[axis],
                                                  indices.isNonNegative));
                         llvm::append_range(at, point.drop_front(end));
                         return emit.gather(data, at);
                       })};
}

Tensor gatherRows(Emitter &emit, const Tensor &table, const Tensor &ids) {
  Shape shape = ids.shape;
  shape.push_back(table.size(1));
  return emit.compute(
      table.element(), shape, Operand{ids, loopRange(0, ids.rank())}, table,
      [&](Point point, Elements x) {
        Expr row = emit.locate(x[0], table.size(0), /*isNonNegative=*/true);
        return emit.gather(table, {row, point.back()});
      });
}

void requireAtMost(Symbols &symbols, const Size &indices, const Size &data) {
  symbols.require(symbols.valueOf(data - indices) >= 0,
                  "the indices have a size of {} where the data has {}",
                  {indices, data});
}

static Tensors gatherElements(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &data = node[0], &indices = node.indices(1);
  int64_t axis = normalize(node.integer("axis", 0), data.rank());
  if (indices.rank() != data.rank())
    refuse("the data and the indices differ in rank");
  for (int64_t i : llvm::seq(data.rank()))
    if (i != axis)
      requireAtMost(emit.symbols, indices.shape[i], data.shape[i]);
  return {emit.compute(data.element(), indices.shape,
                       Operand{indices, loopRange(0, data.rank())}, data,
                       [&](Point point, Elements x) {
                         Exprs at(point);
                         at[axis] = emit.locate(x[0], data.shape[axis],
                                                indices.isNonNegative);
                         return emit.gather(data, at);
                       })};
}

SmallVector<Operand, 2> unpackTuples(Emitter &emit, const Tensor &indices,
                                     int64_t maxLength, int64_t firstLoop) {
  int64_t last = indices.rank() - 1;
  int64_t length = last < 0 ? 0 : indices.shape[last].asConstant().value_or(0);
  if (length < 1 || length > maxLength)
    refuse("the indices' last size must be a constant from 1 to {}", maxLength);
  SmallVector<Operand, 2> coordinates;
  for (int64_t i : llvm::seq(length))
    coordinates.push_back(
        {takeOne(emit, indices, last, i, ArrayRef(indices.shape).drop_back()),
         loopRange(firstLoop, firstLoop + last)});
  return coordinates;
}

static Tensors gatherND(const Node &node) {
  Emitter &emit = node.emit;
  Tensor data = node[0], indices = node.indices(1);
  int64_t batch = node.integer("batch_dims", 0);
  if (batch < 0 || batch >= std::min(data.rank(), indices.rank()))
    refuse("'batch_dims' must be less than the rank of each input");
  Shape shape(ArrayRef(indices.shape).drop_back());
  for (int64_t i : llvm::seq(batch)) {
    shape[i] = emit.symbols.broadcast(shape[i], data.shape[i]);
    data = emit.stretch(data, i, shape[i]);
    indices = emit.stretch(indices, i, shape[i]);
  }
  auto coordinates = unpackTuples(emit, indices, data.rank() - batch, 0);
  llvm::append_range(
      shape, ArrayRef(data.shape).drop_front(batch + coordinates.size()));
  return {emit.compute(
      data.element(), shape, coordinates, data, [&](Point point, Elements x) {
        Exprs at;
        for (int64_t i : llvm::seq(batch))
          at.push_back(data.shape[i] == 1 ? emit.index(0) : point[i]);
        for (Expr index : x)
          at.push_back(
              emit.locate(index, data.shape[at.size()], indices.isNonNegative));
        llvm::append_range(at, point.drop_front(indices.rank() - 1));
        return emit.gather(data, at);
      })};
}

static Tensors trilu(const Node &node) {
  const Tensor &input = node[0];
  if (input.rank() < 2)
    refuse("the input must have at least 2 dimensions");
  SmallVector<Operand, 2> operands = {{input, loopRange(0, input.rank())}};
  if (node.has(1))
    operands.push_back({node.emit.reshape(node.indices(1), {}), {}});
  bool isUpper = node.integer("upper", 1) != 0;
  return {node.emit.compute(
      input.element(), input.shape, operands, {}, [&](Point point, Elements x) {
        Expr column = point.back(), diagonal = atRows(point);
        // A diagonal further out is the same, but the sum could overflow.
        if (node.has(1))
          diagonal = diagonal + clamp(x[1].toIndex(), -kMaxSize, kMaxSize);
        return select(isUpper ? column >= diagonal : column <= diagonal, x[0],
                      0);
      })};
}

/// Where `position`, which may be outside `size` elements, reads from.
static Expr extend(StringRef mode, Expr position, Expr size) {
  auto wrapAround = [&](Expr period) {
    Expr rest = apply<arith::RemSIOp>(position, period);
    Expr shifted = rest + period;
    return select(rest < 0, shifted, rest);
  };
  if (mode == "wrap")
    return wrapAround(max(size, 1));
  if (mode == "reflect") {
    Expr period = max(size * 2 - 2, 1), phase = wrapAround(period);
    return min(phase, period - phase);
  }
  if (mode != "constant" && mode != "edge")
    refuse("there is no mode '{}'", mode.str());
  return clamp(position, 0, size - 1);
}

static Tensors pad(const Node &node) {
  Emitter &emit = node.emit;
  Symbols &symbols = emit.symbols;
  const Tensor &data = node[0];
  Integers axes = node.has(3) ? normalize(node.constants(3), data.rank())
                              : loopRange(0, data.rank());
  Shape pads = node.sizes(1), shape = data.shape;
  if (pads.size() != 2 * axes.size())
    refuse("it needs two amounts for each of {} axes", axes.size());
  std::string mode = node.text("mode", "constant");
  Integers padded;
  // Where the result begins in the data, and the part that it may read.
  Shape origins(data.rank()), firsts(data.rank()), counts = data.shape;
  for (auto [i, axis] : llvm::enumerate(axes)) {
    const Size &before = pads[i], &after = pads[i + axes.size()];
    if (before == 0 && after == 0)
      continue;
    padded.push_back(axis);
    shape[axis] = shape[axis] + before + after;
    origins[axis] = before * -1;
    if (mode == "constant")
      continue;
    // Negative amounts crop, before anything wraps or reflects.
    auto cropOf = [&](const Size &amount) {
      return symbols.sizeOf(max(symbols.valueOf(amount * -1), 0));
    };
    firsts[axis] = cropOf(before);
    counts[axis] = counts[axis] - firsts[axis] - cropOf(after);
    Expr isEmpty = equal(symbols.valueOf(shape[axis]), 0);
    symbols.require(isEmpty | (symbols.valueOf(counts[axis]) > 0),
                    "only a constant can pad {} elements to {}",
                    {counts[axis], shape[axis]});
  }
  if (padded.empty())
    return {data};
  SmallVector<Operand, 1> filler;
  if (node.has(2)) {
    requireSameType({data, node[2]});
    filler.push_back({emit.reshape(node[2], {}), {}});
  }
  Tensor table = mode == "constant" ? emit.nonEmpty(data, padded) : data;
  return {emit.compute(
      data.element(), shape, filler, table, [&](Point point, Elements x) {
        Exprs at(point);
        Expr isInside = constant(emit.scalars(), emit.b.getI1Type(), 1);
        for (int64_t axis : padded) {
          Expr position =
              point[axis] + emit.index(origins[axis] - firsts[axis]);
          Expr count = emit.index(counts[axis]);
          at[axis] = extend(mode, position, count) + emit.index(firsts[axis]);
          isInside = (position >= 0) & isInside;
          isInside = (position < count) & isInside;
        }
        Expr element = emit.read(table, at);
        if (mode != "constant")
          return element;
        return select(isInside, element, x.empty() ? Term(0) : x[0]);
      })};
}

ArrayRef<Operator> getIndexingOperators() {
  using enum Source;
  static const Operator operators[] = {
      {"Gather", 2, gather, "axis", FirstInput},
      {"GatherElements", 2, gatherElements, "axis", FirstInput},
      {"GatherND", 2, gatherND, "batch_dims", FirstInput},
      {"Trilu", 2, trilu, "upper", FirstInput},
      {"Pad", 4, pad, "mode"},
  };
  return operators;
}

} // namespace attn::import
