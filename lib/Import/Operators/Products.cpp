// Matrix products, and the operators that become one.

#include "dialect/AttnDialect.h"
#include "lib/Import/Node.h"

using namespace mlir;

namespace attn::import {

Tensor multiply(Emitter &emit, const Tensor &lhs, const Tensor &rhs,
                Type element, bool transposeRhs, bool grouped) {
  emit.symbols.requireEqual(lhs.size(-1), rhs.size(transposeRhs ? -1 : -2),
                            "the contracted sizes");
  Shape rhsBatch(ArrayRef(rhs.shape).drop_back(2));
  if (grouped) {
    emit.divide(lhs.size(-3), rhs.size(-3), "the number of query heads");
    rhsBatch.back() = 1;
  }
  Shape shape = emit.broadcast(ArrayRef(lhs.shape).drop_back(2), rhsBatch);
  shape.append({lhs.size(-2), rhs.size(transposeRhs ? -2 : -1)});
  Value left = emit.refresh(lhs).value, right = emit.refresh(rhs).value;
  return emit.withShape(MatmulOp::create(emit.b, emit.typeOf(shape, element),
                                         left, right, transposeRhs, grouped),
                        shape);
}

/// As in NumPy, a vector is a matrix of one row or one column.
static Tensor multiplyAny(Emitter &emit, Tensor lhs, Tensor rhs,
                          bool transposeRhs) {
  requireSameType({lhs, rhs});
  bool isRow = lhs.rank() == 1, isColumn = rhs.rank() == 1;
  if (isRow)
    lhs = emit.reshape(lhs, {1, lhs.shape[0]});
  if (isColumn)
    rhs = emit.reshape(rhs, {rhs.shape[0], 1});
  Tensor result =
      multiply(emit, lhs, rhs, lhs.element(), transposeRhs && !isColumn);
  Shape shape = result.shape;
  if (isRow)
    shape.erase(shape.end() - 2);
  if (isColumn)
    shape.pop_back();
  return emit.reshape(result, shape);
}

static Tensors matMul(const Node &node) {
  return {multiplyAny(node.emit, node.floats(0, 1), node.floats(1, 1), false)};
}

static Tensor transposeMatrices(Emitter &emit, const Tensor &tensor) {
  Loops order = loopRange(0, tensor.rank());
  std::swap(order.back(), order.end()[-2]);
  return emit.transpose(tensor, order);
}

static Tensors gemm(const Node &node) {
  Emitter &emit = node.emit;
  Tensor lhs = node.floats(0, 1);
  if (node.integer("transA", 0) && lhs.rank() > 1)
    lhs = transposeMatrices(emit, lhs);
  Tensors terms = {multiplyAny(emit, lhs, node.floats(1, 1),
                               node.integer("transB", 0) != 0)};
  double alpha = node.real("alpha", 1), beta = node.real("beta", 1);
  if (node.has(2) && beta != 0)
    terms.push_back(emit.within(node[2], terms[0].shape));
  if (terms.size() == 1 && alpha == 1)
    return terms;
  requireSameType(terms);
  return {emit.map(lhs.element(), terms, [&](Elements x) {
    Expr scaled = x[0] * alpha;
    return x.size() == 1 ? scaled : scaled + x[1] * beta;
  })};
}

/// One label for each of `rank` dimensions. Those that `...` stands for count
/// down to −1.
static Integers parseLabels(StringRef term, int64_t rank) {
  auto [before, after] = term.split("...");
  int64_t hidden = rank - std::ssize(before) - std::ssize(after);
  if (hidden < 0 || (hidden > 0 && !term.contains("...")) ||
      !llvm::all_of((before + after).str(), llvm::isAlpha))
    refuse("'{}' does not label {} dimensions", term.str(), rank);
  Integers labels(before.begin(), before.end());
  llvm::append_range(labels, llvm::seq<int64_t>(-hidden, 0));
  llvm::append_range(labels, after);
  return labels;
}

/// One `linalg.generic`, in which `attn-raise` finds the matrix product.
static Tensors einsum(const Node &node) {
  Emitter &emit = node.emit;
  std::string equation = node.text("equation", "");
  std::erase(equation, ' ');
  auto [left, right] = StringRef(equation).split("->");
  SmallVector<StringRef> terms(llvm::split(left, ','));
  if (terms.size() != node.inputs.size())
    refuse("the equation '{}' is not for {} inputs", equation,
           node.inputs.size());

  std::map<int64_t, Size> sizes;
  std::map<int64_t, int> counts;
  SmallVector<Operand, 2> operands;
  for (auto [i, term] : llvm::enumerate(terms)) {
    operands.push_back({node[i], parseLabels(term, node[i].rank())});
    for (auto [label, size] : llvm::zip(operands[i].loops, node[i].shape)) {
      Size &known = sizes.try_emplace(label, 1).first->second;
      known = emit.broadcast(known, size).front();
      ++counts[label];
    }
  }
  requireSameType(node.inputs);

  Integers labels;
  if (StringRef(equation).contains("->")) {
    int64_t hidden =
        sizes.empty() ? 0 : std::max<int64_t>(-sizes.begin()->first, 0);
    labels = parseLabels(right, std::ssize(right) +
                                    (right.contains("...") ? hidden - 3 : 0));
  } else {
    for (auto [label, count] : counts)
      if (label < 0 || count == 1)
        labels.push_back(label);
  }
  Loops kept = loopRange(0, std::ssize(labels));
  for (int64_t label : labels)
    if (!counts.erase(label))
      refuse("each label of the result must be in an input, and appear once");
  llvm::append_range(labels, llvm::make_first_range(counts));
  Shape loops =
      llvm::map_to_vector<4>(labels, [&](int64_t x) { return sizes[x]; });
  for (Operand &operand : operands)
    for (int64_t &loop : operand.loops)
      loop = llvm::find(labels, loop) - labels.begin();

  Type type = node[0].element(), wide = widened(type);
  auto multiplyAll = [&](Elements x) {
    Expr result = x[0].to(wide);
    for (Expr factor : x.drop_front())
      result = result * factor.to(wide);
    return result;
  };
  Tensor result =
      counts.empty()
          ? emit.compute(wide, loops, operands, {},
                         [&](Point, Elements x) { return multiplyAll(x); })
          : emit.reduce(wide, loops, operands, kept, 0, [&](Elements x) {
              return x.back() + multiplyAll(x.drop_back());
            });
  return {emit.convert(result, type)};
}

namespace {

/// How a convolution's kernel moves along one dimension of the input.
struct Window {
  Size before, positions;
  int64_t stride, dilation;
};

} // namespace

static SmallVector<Window, 2> windowsOf(const Node &node) {
  Symbols &symbols = node.emit.symbols;
  size_t rank = node[0].rank() - 2;
  auto list = [&](StringRef name, size_t count, int64_t least) {
    Integers numbers = node.integers(name).value_or(Integers(count, least));
    if (numbers.size() != count || *llvm::min_element(numbers) < least ||
        *llvm::max_element(numbers) > kMaxSize)
      refuse("'{}' needs {} numbers from {} up", name.str(), count, least);
    return numbers;
  };
  Integers strides = list("strides", rank, 1), pads = list("pads", 2 * rank, 0);
  Integers dilations = list("dilations", rank, 1);
  std::string padding = node.text("auto_pad", "NOTSET");
  SmallVector<Window, 2> windows;
  for (size_t i : llvm::seq(rank)) {
    Expr size = symbols.valueOf(node[0].shape[i + 2]);
    Expr reach = symbols.valueOf((node[1].shape[i + 2] - 1) * dilations[i] + 1);
    Expr before = symbols.valueOf(pads[i]), total = before + pads[rank + i];
    if (padding == "SAME_UPPER" || padding == "SAME_LOWER") {
      total =
          max((ceilDiv(size, strides[i]) - 1) * strides[i] + reach - size, 0);
      before = (total + (padding == "SAME_LOWER")) / 2;
    } else if (padding != "NOTSET" && padding != "VALID") {
      refuse("there is no padding '{}'", padding);
    }
    Expr positions = ceilDiv(max(size + total - reach + 1, 0), strides[i]);
    windows.push_back({symbols.sizeOf(before), symbols.sizeOf(positions),
                       strides[i], dilations[i]});
  }
  return windows;
}

/// The product of the input's patches with the kernels. It serves the patch
/// embeddings and short convolutions around attention.
static Tensors convolution(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &input = node.floats(0, 3), &kernels = node.floats(1, 3);
  requireSameType({input, kernels});
  int64_t groups = node.integer("group", 1), rank = input.rank() - 2;
  if (input.rank() != kernels.rank() || groups < 1)
    refuse("it needs kernels of the input's rank, and at least one group");
  Size batch = input.shape[0], channels = kernels.shape[1];
  emit.symbols.requireEqual(input.shape[1], channels * groups,
                            "the channels of the input and of the kernels");
  SmallVector<Window, 2> windows = windowsOf(node);
  Shape positions;
  for (const Window &window : windows)
    positions.push_back(window.positions);

  Shape shape = {batch, groups};
  shape.append(positions);
  llvm::append_range(shape, ArrayRef(kernels.shape).drop_front());
  Tensor patches = emit.compute(
      input.element(), shape, {}, input, [&](Point point, Elements) {
        Exprs at = {point[0],
                    point[1] * emit.index(channels) + point[2 + rank]};
        Expr isInside = constant(emit.scalars(), emit.b.getI1Type(), 1);
        for (auto [i, window] : llvm::enumerate(windows)) {
          Expr x = point[2 + i] * window.stride - emit.index(window.before);
          x = x + point[3 + rank + i] * window.dilation;
          at.push_back(clamp(x, 0, emit.index(input.shape[2 + i] - 1)));
          isInside = equal(x, at.back()) & isInside;
        }
        return select(isInside, emit.read(input, at), 0);
      });

  Size width = emit.divide(kernels.shape[0], groups, "the number of kernels");
  Size depth = product(ArrayRef(kernels.shape).drop_front());
  auto grouped = [&](const Size &rows, const Size &columns) {
    return groups == 1 ? Shape{rows, columns} : Shape{groups, rows, columns};
  };
  shape = grouped(product(positions), depth);
  shape.insert(shape.begin(), batch);
  patches = emit.reshape(patches, shape);
  Tensor result =
      multiply(emit, patches, emit.reshape(kernels, grouped(width, depth)),
               input.element(), /*transposeRhs=*/true);
  if (node.has(2)) {
    requireSameType({input, node[2]});
    result = emit.map(input.element(),
                      {result, emit.reshape(node[2], grouped(1, width))},
                      [](Elements x) { return x[0] + x[1]; });
  }
  shape = {batch, kernels.shape[0]};
  shape.append(positions);
  return {emit.reshape(transposeMatrices(emit, result), shape)};
}

ArrayRef<Operator> getProductOperators() {
  static const Operator operators[] = {
      {"MatMul", 2, matMul},
      {"Gemm", 3, gemm, "alpha beta transA transB"},
      {"Einsum", kVariadic, einsum, "equation"},
      {"Conv", 3, convolution,
       "auto_pad dilations group kernel_shape pads strides"},
  };
  return operators;
}

} // namespace attn::import
