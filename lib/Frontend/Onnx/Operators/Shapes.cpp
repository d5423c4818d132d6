// Operators that read shapes, make tensors of them, or rearrange a tensor.

#include "dialect/AttnDialect.h"
#include "lib/Frontend/Onnx/Node.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn::import {

static Tensors shapeAsTensor(const Node &node) {
  int64_t rank = node[0].rank();
  auto bound = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  int64_t start = bound(node.integer("start", 0));
  int64_t end = std::max(start, bound(node.integer("end", rank)));
  return {
      node.emit.fromSizes(ArrayRef(node[0].shape).slice(start, end - start))};
}

static Tensors sizeOf(const Node &node) {
  return {node.emit.reshape(node.emit.fromSizes(product(node[0].shape)), {})};
}

static Tensors constantOf(const Node &node) {
  if (node.attributes.size() != 1)
    refuse("it must have exactly one attribute");
  return {node.tensor(node.attributes.begin()->getKey())};
}

static Tensors constantOfShape(const Node &node) {
  Emitter &emit = node.emit;
  Tensor value = node.has("value")
                     ? node.tensor("value")
                     : emit.fromScalars(emit.b.getF32Type(), {},
                                        f32Constant(emit.prologue, 0).value());
  Tensor result = emit.expand(emit.reshape(value, {}), node.sizes(0));
  result.isUnsigned = value.isUnsigned;
  result.format = value.format;
  result.isNonNegative = value.isNonNegative;
  return {result};
}

static Size countSteps(const Node &node) {
  Emitter &emit = node.emit;
  Exprs x;
  for (size_t i : {0, 1, 2}) {
    if (!node[i].known || node[i].known->size() != 1)
      refuse("input {} must be one number that follows from constants and from "
             "the shapes of the model's inputs",
             i);
    x.emplace_back(emit.prologue, node[i].known->front());
  }
  emit.symbols.require(notEqual(x[2], 0), "the step must not be 0", {});
  if (node[0].isFloat()) {
    for (Expr &number : x)
      number = number.to(emit.b.getF64Type());
    Expr steps = apply<math::CeilOp>((x[1] - x[0]) / x[2]);
    return emit.symbols.sizeOf(max(steps.toIndex(), 0));
  }
  Shape given = {node.size(0), node.size(1), node.size(2)};
  if (llvm::all_of(given, [](const Size &y) { return bool(y.asConstant()); })) {
    // The distance between two constants may need 65 bits.
    auto wide = [&](size_t i) {
      return APInt(128, *given[i].asConstant(), /*isSigned=*/true);
    };
    APInt steps = llvm::APIntOps::RoundingSDiv(wide(1) - wide(0), wide(2),
                                               APInt::Rounding::UP);
    return std::max<int64_t>(steps.truncSSat(64).getSExtValue(), 0);
  }
  Expr distance = emit.symbols.valueOf(given[1] - given[0]);
  Expr step = emit.symbols.valueOf(given[2]);
  if (emit.symbols.excuse && !step.asConstant())
    step = select(*emit.symbols.excuse, 1, step);
  Expr isDown = step < 0;
  distance = max(select(isDown, -distance, distance), 0);
  return emit.symbols.sizeOf(ceilDiv(distance, select(isDown, -step, step)));
}

static Tensors range(const Node &node) {
  requireSameType({node[0], node[1], node[2]});
  Size count = countSteps(node);
  Type type = node[0].element(), wide = widened(type);
  Operand start = {node.emit.reshape(node[0], {}), {}};
  Operand step = {node.emit.reshape(node[2], {}), {}};
  Tensor result = node.emit.compute(
      type, count, {start, step}, {}, [&](Point point, Elements x) {
        Expr distance = point[0].to(wide);
        distance = distance * x[1].to(wide);
        return (distance + x[0].to(wide)).to(type);
      });
  result.isNonNegative |= node[0].isNonNegative && node[2].isNonNegative;
  return {result};
}

/// Whether `size` is known to be that of a part of `input`, and so not to be
/// -1, nor 0 unless `input` is empty.
static bool isPartOf(Symbols &symbols, const Size &size, const Tensor &input) {
  auto isSize = [&](const Size &own) { return symbols.resolve(own) == size; };
  return llvm::any_of(input.shape, isSize) ||
         (symbols.isNonNegative(size) &&
          symbols.resolve(product(input.shape)).dividedBy(size));
}

/// Makes a size that turns out to be 0 in a call the input's.
static void copyZeros(const Node &node, Shape &shape) {
  Symbols &symbols = node.emit.symbols;
  const Tensor &input = node[0];
  Expr anyDiffers = equal(symbols.valueOf(0), 1), count = symbols.valueOf(1);
  for (auto [i, size] : llvm::enumerate(shape)) {
    Expr exact = symbols.valueOf(size);
    if (i < input.shape.size() && !size.asConstant()) {
      Expr given = exact;
      exact = select(equal(given, 0), symbols.valueOf(input.shape[i]), given);
      if (given.value() == symbols.valueOf(input.shape[i]).value())
        exact = given;
      else if (node.isAmongProducts && isPartOf(symbols, size, input))
        anyDiffers = anyDiffers | notEqual(exact, given);
      else
        size = symbols.sizeOf(exact);
    }
    count = count * max(exact, 0);
  }
  // Sizes that were left as they are hold unless the copy fits the input too.
  symbols.require(!(anyDiffers & equal(count, 0)),
                  "the input is empty, and a size of 0 would stand for another "
                  "of its sizes; export with allowzero",
                  {});
}

/// Makes a size that turns out to be -1 in a call take what the others leave.
static void inferAtCall(Symbols &symbols, const Tensor &input, Shape &shape) {
  auto mayInfer = [&](const Size &size) {
    return !size.asConstant() && !symbols.isNonNegative(size) &&
           !isPartOf(symbols, size, input);
  };
  if (llvm::none_of(shape, mayInfer))
    return;
  Expr others = symbols.valueOf(1);
  for (const Size &size : shape) {
    Expr given = symbols.valueOf(size);
    others = others * select(equal(given, -1), 1, given);
  }
  others = max(others, 1);
  Expr rest = symbols.valueOf(product(input.shape)) / others;
  for (Size &size : llvm::make_filter_range(shape, mayInfer)) {
    Expr given = symbols.valueOf(size);
    size = symbols.sizeOf(select(equal(given, -1), rest, given));
  }
}

static Tensors reshape(const Node &node) {
  Symbols &symbols = node.emit.symbols;
  Shape shape = node.sizes(1);
  bool copies = !node.integer("allowzero", 0);
  for (auto [i, size] : llvm::enumerate(shape))
    if (copies && size == 0)
      size = node[0].shape[normalize(static_cast<int64_t>(i), node[0].rank())];
  if (node.isAmongProducts)
    symbols.requireSupposed(node[0].shape, shape);
  for (Size &size : shape)
    size = symbols.resolve(size);
  if (copies)
    copyZeros(node, shape);
  if (auto *inferred = llvm::find(shape, -1); inferred != shape.end()) {
    *inferred = 1;
    if (llvm::is_contained(shape, -1))
      refuse("only one size may be -1");
    *inferred = node.emit.divide(product(node[0].shape), product(shape),
                                 "the number of elements");
  } else {
    inferAtCall(symbols, node[0], shape);
  }
  return {node.emit.reshape(node[0], shape)};
}

static Tensors flatten(const Node &node) {
  int64_t rank = node[0].rank(), axis = node.integer("axis", 1);
  axis = axis == rank ? rank : normalize(axis, rank);
  ArrayRef<Size> shape = node[0].shape;
  return {node.emit.reshape(node[0], {product(shape.take_front(axis)),
                                      product(shape.drop_front(axis))})};
}

static Tensors squeeze(const Node &node) {
  std::optional<Integers> axes = node.integers("axes", 1);
  if (axes)
    axes = normalize(*axes, node[0].rank());
  Shape shape;
  for (auto [i, size] : llvm::enumerate(node[0].shape)) {
    if (axes && llvm::is_contained(*axes, i)) {
      node.emit.symbols.requireEqual(size, 1, "a squeezed size and 1");
    } else if (axes || size != 1) {
      if (!axes)
        node.emit.symbols.require(
            notEqual(node.emit.symbols.valueOf(size), 1),
            "without axes, a dynamic size of 1 would change the rank", {});
      shape.push_back(size);
    }
  }
  return {node.emit.reshape(node[0], shape)};
}

static Tensors unsqueeze(const Node &node) {
  std::optional<Integers> given = node.integers("axes", 1);
  if (!given || std::ssize(*given) > kMaxRank)
    refuse("it needs up to {} axes", kMaxRank);
  Integers axes = normalize(*given, node[0].rank() + std::ssize(*given));
  llvm::sort(axes);
  Shape shape = node[0].shape;
  for (int64_t axis : axes)
    shape.insert(shape.begin() + axis, 1);
  return {node.emit.reshape(node[0], shape)};
}

static Tensors transpose(const Node &node) {
  int64_t rank = node[0].rank();
  Integers permutation = node.integers("perm").value_or(
      llvm::to_vector(llvm::reverse(llvm::seq(rank))));
  if (std::ssize(permutation) != rank)
    refuse("'perm' must name each of the {} dimensions", rank);
  return {node.emit.transpose(node[0], normalize(permutation, rank))};
}

static Tensors expand(const Node &node) {
  Shape shape = node.emit.broadcast(node[0].shape, node.sizes(1));
  return {node.emit.expand(node[0], shape)};
}

/// A broadcast along new dimensions, as repeated heads are spelled elsewhere.
static Tensors tile(const Node &node) {
  Shape repeats = node.sizes(1), spaced, repeated, shape;
  if (std::ssize(repeats) != node[0].rank())
    refuse("it needs one count for each of the {} dimensions", node[0].rank());
  for (auto [size, count] : llvm::zip_equal(node[0].shape, repeats)) {
    if (count != 1 && size != 1) {
      spaced.push_back(1);
      repeated.push_back(count);
    }
    spaced.push_back(size);
    repeated.push_back(size == 1 ? count : size);
    shape.push_back(size * count);
  }
  Emitter &emit = node.emit;
  return {emit.reshape(emit.expand(emit.reshape(node[0], spaced), repeated),
                       shape)};
}

/// Python's rules for `start:end:step`.
static Span spanOf(Symbols &symbols, const Size &size, const Size &start,
                   const Size &end, int64_t step) {
  Expr length = symbols.valueOf(size);
  int64_t shift = step < 0 ? -1 : 0;
  auto locate = [&](const Size &bound, int64_t lowest) {
    if (std::optional<int64_t> number = bound.asConstant()) {
      if (*number > kMaxSize)
        return length + shift;
      if (*number < -kMaxSize)
        return min(length + shift, lowest);
    }
    Expr given = symbols.valueOf(bound);
    Expr fromEnd = max(given + length, lowest);
    Expr position = select(given < 0, fromEnd, given);
    return min(position, length + shift);
  };
  Expr first = locate(start, 0), last = locate(end, shift);
  Expr distance = max(step > 0 ? last - first : first - last, 0);
  return {symbols.sizeOf(first),
          symbols.sizeOf(ceilDiv(distance, std::abs(step))), step};
}

static Tensors slice(const Node &node) {
  Shape starts = node.sizes(1), ends = node.sizes(2);
  Integers axes = normalize(node.has(3) ? node.constants(3)
                                        : loopRange(0, std::ssize(ends)),
                            node[0].rank());
  Integers steps = node.has(4) ? node.constants(4) : Integers(ends.size(), 1);
  if (!llvm::all_equal({starts.size(), ends.size(), axes.size(), steps.size()}))
    refuse("the starts, ends, axes and steps differ in number");
  if (llvm::is_contained(steps, 0))
    refuse("a step must not be 0");
  SmallVector<Span, 4> spans;
  for (const Size &size : node[0].shape)
    spans.push_back({0, size});
  for (auto [axis, start, end, step] : llvm::zip(axes, starts, ends, steps))
    spans[axis] = spanOf(node.emit.symbols, node[0].shape[axis], start, end,
                         std::clamp<int64_t>(step, -kMaxSize, kMaxSize));
  return {node.emit.slice(node[0], spans)};
}

static Tensors split(const Node &node) {
  Symbols &symbols = node.emit.symbols;
  int64_t axis = normalize(node.integer("axis", 0), node[0].rank());
  int64_t count = std::ssize(node.outputs);
  const Size &size = node[0].shape[axis];
  Shape parts;
  if (node.has(1)) {
    parts = node.sizes(1);
  } else if (std::optional<Integers> given = node.integers("split")) {
    parts.assign(given->begin(), given->end());
  } else if (count > 0 && node.integer("num_outputs", count) == count) {
    // The last part takes what is left.
    parts.assign(count, size.dividedBy(count).value_or(symbols.sizeOf(
                            ceilDiv(symbols.valueOf(size), count))));
    parts.back() = size - parts.front() * (count - 1);
  }
  if (std::ssize(parts) != count)
    refuse("it has {} outputs, but not as many parts", count);
  symbols.requireEqual(std::accumulate(parts.begin(), parts.end(), Size()),
                       size, "the sum of the parts and the size");
  Tensors results;
  Size first = 0;
  for (const Size &part : parts) {
    node.emit.typeOf(part, node[0].element());
    results.push_back(node.emit.slice(node[0], axis, {first, part}));
    first = first + part;
  }
  return results;
}

static Tensors concat(const Node &node) {
  // PyTorch lets a tensor of the shape [0] join those of any rank.
  Tensors parts;
  for (size_t i : llvm::seq(node.inputs.size()))
    if (node[i].shape != Shape{0})
      parts.push_back(node[i]);
  if (parts.empty())
    return {node[0]};
  requireSameType(parts);
  Emitter &emit = node.emit;
  int64_t axis = normalize(node.integer("axis"), parts[0].rank());
  const Format *format = parts[0].findPacking();
  if (!format || format->perWord() > 1 || !emit.hasWords(parts[0])) {
    Tensor joined = emit.concat(parts, axis);
    return {format ? joined.holding(*format) : joined};
  }
  // A cache grows as it is stored.
  for (Tensor &part : parts)
    part = emit.pack(part);
  Tensor words = emit.concat(parts, axis);
  return {emit.unpack(words, *format, words.shape)};
}

ArrayRef<Operator> getShapeOperators() {
  using enum Source;
  static const Operator operators[] = {
      {"Shape", 1, shapeAsTensor, "start end"},
      {"Size", 1, sizeOf},
      {"Constant", 0, constantOf,
       "value value_float value_floats value_int value_ints"},
      {"ConstantOfShape", 1, constantOfShape, "value"},
      {"Range", 3, range, "stash_type"},
      {"Reshape", 2, reshape, "allowzero", FirstInput},
      {"Flatten", 1, flatten, "axis", FirstInput},
      {"Squeeze", 2, squeeze, "axes", FirstInput},
      {"Unsqueeze", 2, unsqueeze, "axes", FirstInput},
      {"Transpose", 1, transpose, "perm", FirstInput},
      {"Expand", 2, expand, "", FirstInput},
      {"Tile", 2, tile, "", FirstInput},
      {"Slice", 5, slice, "", FirstInput},
      {"Split", 2, split, "axis split num_outputs", FirstInput},
      {"Concat", kVariadic, concat, "axis", MonotonicInputs},
  };
  return operators;
}

} // namespace attn::import
