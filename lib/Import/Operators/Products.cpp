// Matrix products.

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

static Tensors gemm(const Node &node) {
  Emitter &emit = node.emit;
  Tensor lhs = node.floats(0, 1);
  if (node.integer("transA", 0) && lhs.rank() > 1) {
    Loops order = loopRange(0, lhs.rank());
    std::swap(order.back(), order.end()[-2]);
    lhs = emit.transpose(lhs, order);
  }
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

ArrayRef<Operator> getProductOperators() {
  static const Operator operators[] = {
      {"MatMul", 2, matMul},
      {"Gemm", 3, gemm, "alpha beta transA transB"},
      {"Einsum", kVariadic, einsum, "equation"},
  };
  return operators;
}

} // namespace attn::import
