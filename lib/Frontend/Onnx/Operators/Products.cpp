// Matrix products, and the operators that become one.

#include "dialect/Shapes.h"
#include "lib/Frontend/Onnx/Node.h"

using namespace mlir;

namespace attn::import {

static Tensor multiplyIntegers(Emitter &emit, const Tensor &lhs,
                               const Tensor &rhs, Shape shape,
                               bool transposeRhs) {
  int64_t depth = std::ssize(shape);
  Loops kept = loopRange(0, depth), left = kept, right = kept;
  atColumns(left) = atRows(right) = depth;
  if (transposeRhs)
    std::swap(atRows(right), atColumns(right));
  shape.push_back(lhs.size(-1));
  return emit.reduce(lhs.element(), shape, {{lhs, left}, {rhs, right}}, kept, 0,
                     [](Elements x) { return x[2] + x[0] * x[1]; });
}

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
  auto withinBatch = [&](const Tensor &factor) {
    size_t own = grouped ? 3 : 2;
    Shape wanted(ArrayRef(shape).drop_back(own - 2));
    llvm::append_range(wanted, ArrayRef(factor.shape).take_back(own));
    return emit.within(factor, wanted);
  };
  Tensor left = withinBatch(lhs), right = withinBatch(rhs);
  shape.append({lhs.size(-2), rhs.size(transposeRhs ? -2 : -1)});
  if (!lhs.isFloat())
    return multiplyIntegers(emit, left, right, shape, transposeRhs);
  return emit.withShape(createInferred<MatmulOp>(emit.b, element, left.value,
                                                 right.value, transposeRhs,
                                                 grouped),
                        shape);
}

Tensor multiplyAny(Emitter &emit, Tensor lhs, Tensor rhs, bool transposeRhs) {
  requireSameType({lhs, rhs});
  if (lhs.rank() == 0 || rhs.rank() == 0 || lhs.isBoolean())
    refuse("it takes numbers, in at least one dimension");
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
  return {multiplyAny(node.emit, node[0], node[1])};
}

Tensor addBias(Emitter &emit, const Tensor &tensor, const Tensor &bias) {
  if (!bias.value)
    return tensor;
  requireSameType({tensor, bias});
  return emit.map(tensor.element(), {tensor, emit.within(bias, tensor.shape)},
                  [](Elements x) { return x[0] + x[1]; });
}

static Tensor transposeMatrices(Emitter &emit, const Tensor &tensor) {
  Loops order = loopRange(0, tensor.rank());
  std::swap(atRows(order), atColumns(order));
  return emit.transpose(tensor, order);
}

static Tensors fusedMatMul(const Node &node) {
  Emitter &emit = node.emit;
  auto arrange = [&](size_t input, StringRef movesRows, StringRef transposes) {
    const Tensor &factor = node.floats(input, 1);
    Loops order = loopRange(0, factor.rank());
    // The rows then come before the batch.
    if (node.integer(movesRows, 0) && factor.rank() > 2)
      std::rotate(order.begin(), order.begin() + 1, order.end() - 1);
    if (node.integer(transposes, 0) && factor.rank() > 1)
      std::swap(atRows(order), atColumns(order));
    return emit.transpose(factor, order);
  };
  Tensor lhs = arrange(0, "transBatchA", "transA");
  Tensor result = multiplyAny(emit, lhs, arrange(1, "transBatchB", "transB"));
  double alpha = node.real("alpha", 1);
  if (alpha == 1)
    return {result};
  return {emit.map(result.element(), result,
                   [&](Elements x) { return x[0] * alpha; })};
}

static Tensors gemm(const Node &node) {
  Emitter &emit = node.emit;
  Tensor lhs = node[0];
  if (node.integer("transA", 0) && lhs.rank() > 1)
    lhs = transposeMatrices(emit, lhs);
  Tensors terms = {
      multiplyAny(emit, lhs, node[1], node.integer("transB", 0) != 0)};
  double alpha = node.real("alpha", 1), beta = node.real("beta", 1);
  if (node.has(2) && beta != 0)
    terms.push_back(emit.within(node[2], terms[0].shape));
  if (terms.size() == 1 && alpha == 1)
    return terms;
  requireSameType(terms);
  // Whole factors keep integers exact.
  auto isWhole = [](double x) {
    return x == std::round(x) && std::abs(x) < 0x1p31;
  };
  Type type = lhs.isFloat() || (isWhole(alpha) && isWhole(beta))
                  ? lhs.element()
                  : emit.b.getF64Type();
  return {emit.map(lhs.element(), terms, [&](Elements x) {
    Expr sum = x[0].to(type) * alpha;
    if (x.size() > 1)
      sum = sum + x[1].to(type) * beta;
    return sum.to(lhs.element());
  })};
}

namespace {

/// How a convolution's kernel moves along one dimension of the input.
struct Window {
  Size before, positions;
  int64_t stride, dilation;
  bool isPadded;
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
                       strides[i], dilations[i], pads[i] + pads[rank + i] > 0});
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
  // Without padding, an empty input has no patches.
  Integers padded;
  for (auto [i, window] : llvm::enumerate(windows))
    if (window.isPadded)
      padded.push_back(2 + static_cast<int64_t>(i));
  Tensor table = emit.nonEmpty(input, padded);
  Tensor patches = emit.compute(
      input.element(), shape, {}, table, [&](Point point, Elements) {
        Exprs at = {point[0],
                    point[1] * emit.index(channels) + point[2 + rank]};
        Expr isInside = constant(emit.scalars(), emit.b.getI1Type(), 1);
        for (auto [i, window] : llvm::enumerate(windows)) {
          Expr x = point[2 + i] * window.stride - emit.index(window.before);
          x = x + point[3 + rank + i] * window.dilation;
          at.push_back(x);
          isInside = (x >= 0) & isInside;
          isInside = (x < emit.index(input.shape[2 + i])) & isInside;
        }
        return select(isInside, emit.read(table, at), 0);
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
  if (node.has(2))
    result = addBias(emit, result, emit.reshape(node[2], grouped(1, width)));
  shape = {batch, kernels.shape[0]};
  shape.append(positions);
  return {emit.reshape(transposeMatrices(emit, result), shape)};
}

ArrayRef<Operator> getProductOperators() {
  // Choosing their order takes cubic time.
  constexpr size_t kMaxFactors = 128;
  static const Operator operators[] = {
      {"MatMul", 2, matMul},
      {"com.microsoft.FusedMatMul", 2, fusedMatMul,
       "alpha transA transB transBatchA transBatchB"},
      {"Gemm", 3, gemm, "alpha beta transA transB"},
      {"Einsum", kMaxFactors, einsum, "equation"},
      {"Conv", 3, convolution,
       "auto_pad dilations group kernel_shape pads strides"},
  };
  return operators;
}

} // namespace attn::import
