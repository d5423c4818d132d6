// Operators that put updates into a copy of a tensor.

#include "lib/Frontend/Onnx/IndexFormula.h"
#include "lib/Frontend/Onnx/Node.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

using namespace mlir;

namespace attn::import {

namespace {

/// A coordinate that runs along one axis of the indices, if along any.
struct Ramp {
  Span span;
  std::optional<int64_t> axis;
};

} // namespace

/// Exporters spell an assignment to a slice as a scatter, with a grid of ranges
/// for its indices. Returns one ramp for each coordinate of such a grid.
static std::optional<SmallVector<Ramp, 4>> findGrid(Emitter &emit,
                                                    const Tensor &indices) {
  constexpr unsigned kFirstFreeSymbol = 1U << 30;
  Shape point;
  for (const Size &size : indices.shape)
    point.push_back(size == 1 ? 0
                              : Size::symbol(kFirstFreeSymbol + point.size()));
  Shape unused = point;
  unused.back() = 0;
  SmallVector<Ramp, 4> ramps;
  for (int64_t i : llvm::seq(indices.size(-1).asConstant().value_or(0))) {
    point.back() = i;
    std::optional<Size> formula =
        findFormula(emit.symbols, indices.value, point);
    if (!formula)
      return std::nullopt;
    Ramp &ramp = ramps.emplace_back(Span{*formula, 1});
    for (const auto &[monomial, step] : formula->terms()) {
      if (monomial.empty() || monomial.back() < kFirstFreeSymbol)
        continue;
      int64_t axis = monomial.back() - kFirstFreeSymbol;
      if (monomial.size() > 1 || step < 0 || ramp.axis || unused[axis] == 0)
        return std::nullopt;
      ramp = {{*formula - point[axis] * step, indices.shape[axis], step}, axis};
      unused[axis] = 0;
    }
    if (!emit.symbols.isNonNegative(ramp.span.first))
      return std::nullopt;
  }
  if (llvm::count(unused, 0) != std::ssize(unused))
    return std::nullopt;
  return ramps;
}

static Tensor assignToGrid(Emitter &emit, const Tensor &data,
                           ArrayRef<Ramp> ramps, const Tensor &updates) {
  int64_t gridRank = updates.rank() - data.rank() + std::ssize(ramps);
  Size total = product(ArrayRef(updates.shape).take_front(gridRank));
  for (auto [ramp, size] : llvm::zip(ramps, data.shape)) {
    Size last = ramp.span.first + (ramp.span.count - 1) * ramp.span.step;
    Expr fits = emit.symbols.valueOf(size - last) > 0;
    emit.symbols.require(fits | equal(emit.symbols.valueOf(total), 0),
                         "the index {} is outside a dimension of {}",
                         {last, size});
  }
  Tensor table = emit.nonEmpty(updates, loopRange(0, gridRank));
  auto body = [&](Point point, Elements x) {
    Expr isInside = constant(emit.scalars(), emit.b.getI1Type(), 1);
    Exprs at(gridRank, emit.index(0));
    for (auto [i, ramp] : llvm::enumerate(ramps)) {
      const auto &[first, count, step] = ramp.span;
      Expr distance = point[i] - emit.index(first);
      if (first != 0)
        isInside = (distance >= 0) & isInside;
      if (!emit.symbols.isNonNegative(first + count * step - data.shape[i]))
        isInside = (distance < emit.index(count * step)) & isInside;
      isInside = equal(distance % step, 0) & isInside;
      if (ramp.axis)
        at[*ramp.axis] = distance / step;
    }
    llvm::append_range(at, point.drop_front(ramps.size()));
    return select(isInside, emit.read(table, at), x[0]);
  };
  return emit.compute(data.element(), data.shape,
                      Operand{data, loopRange(0, data.rank())}, table, body);
}

static Expr combine(StringRef reduction, Expr old, Expr update) {
  bool isBoolean = old.type().isInteger(1);
  if (reduction == "none")
    return update;
  if (isBoolean && (reduction == "add" || reduction == "max"))
    return old | update;
  if (isBoolean && (reduction == "mul" || reduction == "min"))
    return old & update;
  if (reduction == "add" || reduction == "mul")
    return reduction == "add" ? old + update : old * update;
  if (reduction == "max" || reduction == "min")
    return reduction == "max" ? maximum(old, update) : minimum(old, update);
  refuse("there is no reduction '{}'", reduction.str());
}

namespace {

/// The updates' coordinate along one dimension of the data: the indices'
/// elements, or else the position of one of their `loops`.
struct Key {
  int64_t axis;
  Operand indices;
};

} // namespace

/// Each element of the data takes the updates whose keys name it. The data runs
/// along the first loops. See SparseReductions.h for why this takes linear
/// time.
static Tensor scatter(const Node &node, ArrayRef<Key> keys,
                      const Operand &updates) {
  Emitter &emit = node.emit;
  const Tensor &data = node[0];
  SmallVector<Indexed> inputs;
  for (const auto &[axis, indices] : keys) {
    if (!indices.tensor.value)
      continue;
    Tensor places =
        emit.map(emit.b.getI64Type(), indices.tensor, [&](Elements x) {
          return emit
              .locate(x[0], data.shape[axis], node[1].isNonNegative,
                      /*isChecked=*/true)
              .toI64();
        });
    inputs.emplace_back(places.value, indices.loops);
  }
  inputs.emplace_back(emit.refresh(updates.tensor).value, updates.loops);
  Value source = emit.refresh(data).value;
  Value copy = linalg::CopyOp::create(
                   emit.b, source, emit.createEmpty(data.shape, data.element()))
                   .getResult(0);
  std::string reduction = node.text("reduction", "none");
  Value result = mapTensors(emit.b, inputs, whole(copy), [&](Elements x) {
    Expr isNamed = constant(emit.b, emit.b.getI1Type(), 1);
    for (const auto &[axis, indices] : keys) {
      Expr place = indices.tensor.value ? x.consume_front().toIndex()
                                        : loopIndex(emit.b, indices.loops[0]);
      isNamed = equal(place, loopIndex(emit.b, axis)) & isNamed;
    }
    return select(isNamed, combine(reduction, x[1], x[0]), x[1]);
  });
  return emit.withShape(result, data.shape);
}

static Tensors scatterND(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &data = node[0], &indices = node.indices(1), &updates = node[2];
  requireSameType({data, updates});
  auto coordinates = unpackTuples(emit, indices, data.rank(), data.rank());
  int64_t length = std::ssize(coordinates);
  Shape shape(ArrayRef(indices.shape).drop_back());
  llvm::append_range(shape, ArrayRef(data.shape).drop_front(length));
  if (shape.size() != updates.shape.size())
    refuse("the updates must have the shape {}", emit.print(shape));
  for (auto [size, given] : llvm::zip_equal(shape, updates.shape))
    emit.symbols.requireEqual(size, given, "the sizes of indices and updates");
  if (emit.symbols.resolve(product(shape)) == 0)
    return {data};
  if (node.text("reduction", "none") == "none")
    if (auto ramps = findGrid(emit, indices))
      return {assignToGrid(emit, data, *ramps, updates)};

  SmallVector<Key, 2> keys;
  for (int64_t axis : llvm::seq(length))
    keys.push_back({axis, coordinates[axis]});
  Loops loops = coordinates.front().loops;
  loops.append(loopRange(length, data.rank()));
  return {scatter(node, keys, {updates, loops})};
}

static Tensors scatterElements(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &data = node[0], &indices = node.indices(1), &updates = node[2];
  requireSameType({data, updates});
  int64_t rank = data.rank(), axis = normalize(node.integer("axis", 0), rank);
  if (indices.rank() != rank || updates.rank() != rank)
    refuse("the data, the indices and the updates differ in rank");
  SmallVector<Key, 2> keys;
  Loops loops;
  for (int64_t i : llvm::seq(rank)) {
    Size size = emit.symbols.requireEqual(indices.shape[i], updates.shape[i],
                                          "the sizes of indices and updates");
    if (i != axis && size == emit.symbols.resolve(data.shape[i])) {
      loops.push_back(i);
      continue;
    }
    if (i != axis)
      requireAtMost(emit.symbols, size, data.shape[i]);
    loops.push_back(rank + std::ssize(keys));
    keys.push_back({i, {Tensor(), {loops.back()}}});
  }
  keys[loops[axis] - rank].indices = {indices, loops};
  return {scatter(node, keys, {updates, loops})};
}

/// Where each sequence's update begins, checked or brought into the cache.
static Tensor findStarts(const Node &node, int64_t axis, bool isCircular) {
  Emitter &emit = node.emit;
  const Size &capacity = node[0].shape[axis], &count = node[1].shape[axis];
  Tensor starts = emit.within(node.indices(2), node[0].shape[0]);
  return emit.map(emit.b.getI64Type(), starts, [&](Elements x) {
    Expr start = x[0].toIndex(), isPositive = start >= 0;
    if (isCircular) {
      emit.require(isPositive, "the index {} is negative", start);
      return (start % max(emit.index(capacity), 1)).toI64();
    }
    Expr room = emit.index(capacity), rows = emit.index(count);
    emit.require(isPositive & (start <= room - rows),
                 "a cache of {} has no room for {} rows from {} on",
                 {room, rows, start});
    return start.toI64();
  });
}

static Tensors tensorScatter(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &cache = node[0], &update = node[1];
  requireSameType({cache, update});
  int64_t axis = normalize(node.integer("axis", -2), cache.rank());
  std::string mode = node.text("mode", "linear");
  if (axis == 0 || update.rank() != cache.rank() ||
      (mode != "linear" && mode != "circular"))
    refuse("it needs two inputs of one rank, an axis after the batch, and the "
           "mode 'linear' or 'circular'");
  for (int64_t i : llvm::seq(cache.rank()))
    if (i != axis)
      emit.symbols.requireEqual(cache.shape[i], update.shape[i],
                                "the sizes of the cache and of the update");
  const Size &capacity = cache.shape[axis], &count = update.shape[axis];
  emit.symbols.require(emit.symbols.valueOf(capacity - count) >= 0,
                       "a cache of {} has no room for {} rows",
                       {capacity, count});
  // attn.append writes only the new rows, where the caller lets it.
  if (mode == "linear" && axis == cache.rank() - 2 && node.has(2) &&
      !cache.findPacking() && cache.rank() > 2 &&
      (cache.isFloat() || cache.element().isInteger(8))) {
    Value starts = emit.refresh(findStarts(node, axis, false)).value;
    Value rows = emit.refresh(update).value;
    return {emit.withShape(
        AppendOp::create(emit.b, rows, emit.refresh(cache).value, starts),
        cache.shape)};
  }
  SmallVector<Operand, 2> operands = {{cache, loopRange(0, cache.rank())}};
  if (node.has(2))
    operands.push_back({findStarts(node, axis, mode == "circular"), {0}});
  Tensor table = emit.nonEmpty(update, axis);
  return {emit.compute(cache.element(), cache.shape, operands, table,
                       [&](Point point, Elements x) {
                         Exprs at(point);
                         Expr &row = at[axis];
                         if (node.has(2))
                           row = row - x[1].toIndex();
                         if (mode == "circular") {
                           Expr wrapped = row + emit.index(capacity);
                           row = select(row < 0, wrapped, row);
                         }
                         Expr isWritten = row >= 0;
                         isWritten = isWritten & (row < emit.index(count));
                         return select(isWritten, emit.read(table, at), x[0]);
                       })};
}

ArrayRef<Operator> getScatterOperators() {
  static const Operator operators[] = {
      {"ScatterElements", 3, scatterElements, "axis reduction"},
      {"ScatterND", 3, scatterND, "reduction"},
      {"TensorScatter", 3, tensorScatter, "axis mode"},
  };
  return operators;
}

} // namespace attn::import
