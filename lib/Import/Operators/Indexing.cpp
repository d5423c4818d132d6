// Operators whose elements come from computed positions.

#include "lib/Import/IndexFormula.h"
#include "lib/Import/Node.h"

using namespace mlir;

namespace attn::import {

/// A negative index counts from the end.
static Expr locate(Emitter &emit, const Tensor &indices, Expr index,
                   const Size &size) {
  Expr position = index.toIndex();
  if (indices.isNonNegative)
    return position;
  Expr fromEnd = position + emit.index(size);
  return select(position < 0, fromEnd, position);
}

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
  return {emit.compute(
      data.element(), shape, Operand{indices, loopRange(axis, end)}, data,
      [&](Point point, Elements x) {
        Exprs at(point.take_front(axis));
        at.push_back(locate(emit, indices, x[0], data.shape[axis]));
        llvm::append_range(at, point.drop_front(end));
        return emit.read(data, at);
      })};
}

static Tensors gatherElements(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &data = node[0], &indices = node.indices(1);
  int64_t axis = normalize(node.integer("axis", 0), data.rank());
  if (indices.rank() != data.rank())
    refuse("the data and the indices differ in rank");
  return {emit.compute(data.element(), indices.shape,
                       Operand{indices, loopRange(0, data.rank())}, data,
                       [&](Point point, Elements x) {
                         Exprs at(point);
                         at[axis] =
                             locate(emit, indices, x[0], data.shape[axis]);
                         return emit.read(data, at);
                       })};
}

/// One operand for each coordinate of the tuples along the last dimension.
static SmallVector<Operand, 2> unpackTuples(Emitter &emit,
                                            const Tensor &indices,
                                            int64_t maxLength,
                                            int64_t firstLoop) {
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
  const Tensor &data = node[0], &indices = node.indices(1);
  int64_t batch = node.integer("batch_dims", 0);
  if (batch < 0 || batch >= std::min(data.rank(), indices.rank()))
    refuse("'batch_dims' must be less than the rank of each input");
  auto coordinates = unpackTuples(emit, indices, data.rank() - batch, 0);
  Shape shape(ArrayRef(indices.shape).drop_back());
  Shape batchShape = emit.broadcast(ArrayRef(shape).take_front(batch),
                                    ArrayRef(data.shape).take_front(batch));
  llvm::copy(batchShape, shape.begin());
  llvm::append_range(
      shape, ArrayRef(data.shape).drop_front(batch + coordinates.size()));
  return {emit.compute(
      data.element(), shape, coordinates, data, [&](Point point, Elements x) {
        Exprs at(point.take_front(batch));
        for (Expr index : x)
          at.push_back(locate(emit, indices, index, data.shape[at.size()]));
        llvm::append_range(at, point.drop_front(indices.rank() - 1));
        return emit.read(data, at);
      })};
}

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
    return select(isInside, emit.read(updates, at), x[0]);
  };
  return emit.compute(data.element(), data.shape,
                      Operand{data, loopRange(0, data.rank())}, updates, body);
}

/// Each position searches the indices for the last update that names it.
static Tensor assignBySearch(Emitter &emit, const Tensor &data,
                             const Tensor &indices, const Tensor &updates) {
  Size count = product(ArrayRef(indices.shape).drop_back());
  int64_t length = indices.size(-1).asConstant().value_or(0);
  Shape sizes(ArrayRef(data.shape).take_front(length)), rows = {count};
  sizes.push_back(count);
  llvm::append_range(rows, ArrayRef(data.shape).drop_front(length));
  auto coordinates = unpackTuples(emit, emit.reshape(indices, {count, length}),
                                  data.rank(), length);
  Loops kept = loopRange(0, length);
  Tensor last = emit.reduce(
      emit.b.getI64Type(), sizes, coordinates, kept, -1, [&](Elements x) {
        Expr found = loopIndex(emit.b, length).toI64();
        for (int64_t i : kept) {
          Expr named = locate(emit, indices, x[i], data.shape[i]);
          found = select(equal(named, loopIndex(emit.b, i)), found, -1);
        }
        return max(x.back(), found);
      });
  Tensor table = emit.reshape(updates, rows);
  return emit.compute(data.element(), data.shape,
                      {{data, loopRange(0, data.rank())}, {last, kept}}, table,
                      [&](Point point, Elements x) {
                        Exprs at = {x[1].toIndex()};
                        llvm::append_range(at, point.drop_front(length));
                        Expr update = emit.read(table, at);
                        return select(x[1] >= 0, update, x[0]);
                      });
}

static Tensors scatterND(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &data = node[0], &indices = node.indices(1), &updates = node[2];
  requireSameType({data, updates});
  if (node.text("reduction", "none") != "none")
    refuse("a reduction is not supported");
  size_t length = unpackTuples(emit, indices, data.rank(), 0).size();
  Shape shape(ArrayRef(indices.shape).drop_back());
  llvm::append_range(shape, ArrayRef(data.shape).drop_front(length));
  if (shape.size() != updates.shape.size())
    refuse("the updates must have the shape {}", emit.print(shape));
  for (auto [size, given] : llvm::zip_equal(shape, updates.shape))
    emit.symbols.requireEqual(size, given, "the sizes of indices and updates");
  if (product(shape) == 0)
    return {data};
  if (auto ramps = findGrid(emit, indices))
    return {assignToGrid(emit, data, *ramps, updates)};
  return {assignBySearch(emit, data, indices, updates)};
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
        Expr column = point.back(), diagonal = point.end()[-2];
        if (node.has(1))
          diagonal = diagonal + x[1].toIndex();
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
    return wrapAround(size);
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
  Tensor data = node[0];
  Integers axes = node.has(3) ? normalize(node.constants(3), data.rank())
                              : loopRange(0, data.rank());
  Shape pads = node.sizes(1), before(data.rank()), shape = data.shape;
  if (pads.size() != 2 * axes.size())
    refuse("it needs two amounts for each of {} axes", axes.size());
  Integers padded;
  for (auto [i, axis] : llvm::enumerate(axes)) {
    Size first = pads[i], last = pads[i + axes.size()];
    shape[axis] = shape[axis] + first + last;
    // Negative amounts crop, before anything wraps or reflects.
    auto takeCrop = [](Size &amount) {
      return amount.asConstant().value_or(0) < 0 ? std::exchange(amount, 0) * -1
                                                 : Size(0);
    };
    Size skipped = takeCrop(first), cropped = skipped + takeCrop(last);
    if (cropped != 0 && node.text("mode", "constant") != "constant")
      data = emit.slice(data, axis, {skipped, data.shape[axis] - cropped});
    else
      first = pads[i];
    before[axis] = first;
    if (pads[i] != 0 || pads[i + axes.size()] != 0)
      padded.push_back(axis);
  }
  if (padded.empty())
    return {data};
  SmallVector<Operand, 1> filler;
  if (node.has(2)) {
    requireSameType({data, node[2]});
    filler.push_back({emit.reshape(node[2], {}), {}});
  }
  std::string mode = node.text("mode", "constant");
  return {emit.compute(
      data.element(), shape, filler, data, [&](Point point, Elements x) {
        Exprs at(point);
        Expr isInside = constant(emit.scalars(), emit.b.getI1Type(), 1);
        for (int64_t axis : padded) {
          Expr position = point[axis] - emit.index(before[axis]);
          at[axis] = extend(mode, position, emit.index(data.shape[axis]));
          isInside = equal(at[axis], position) & isInside;
        }
        Expr element = emit.read(data, at);
        if (mode != "constant")
          return element;
        return select(isInside, element, x.empty() ? Term(0) : x[0]);
      })};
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
  SmallVector<Operand, 2> operands = {{cache, loopRange(0, cache.rank())}};
  if (node.has(2))
    operands.push_back({emit.within(node.indices(2), cache.shape[0]), {0}});
  return {emit.compute(
      cache.element(), cache.shape, operands, update,
      [&](Point point, Elements x) {
        Exprs at(point);
        if (node.has(2))
          at[axis] = at[axis] - x[1].toIndex();
        if (mode == "circular")
          at[axis] = extend("wrap", at[axis], emit.index(cache.shape[axis]));
        Expr isWritten = at[axis] >= 0;
        isWritten = isWritten & (at[axis] < emit.index(update.shape[axis]));
        return select(isWritten, emit.read(update, at), x[0]);
      })};
}

ArrayRef<Operator> getIndexingOperators() {
  using enum Source;
  static const Operator operators[] = {
      {"Gather", 2, gather, "axis", FirstInput},
      {"GatherElements", 2, gatherElements, "axis", FirstInput},
      {"GatherND", 2, gatherND, "batch_dims", FirstInput},
      {"ScatterND", 3, scatterND, "reduction"},
      {"Trilu", 2, trilu, "upper", FirstInput},
      {"Pad", 4, pad, "mode"},
      {"TensorScatter", 3, tensorScatter, "axis mode"},
  };
  return operators;
}

} // namespace attn::import
