// What an operator's conversion sees of a node, and the table of operators.

#ifndef ATTN_FRONTEND_ONNX_NODE_H
#define ATTN_FRONTEND_ONNX_NODE_H

#include "lib/Frontend/Onnx/Emitter.h"
#include "lib/Frontend/Onnx/Refuse.h"
#include "llvm/ADT/StringMap.h"

namespace onnx {
class AttributeProto;
} // namespace onnx

namespace attn::import {

class Weights;

using Attributes = llvm::StringMap<const onnx::AttributeProto *>;
using Integers = llvm::SmallVector<int64_t>;

/// Each accessor refuses what is missing or has the wrong type.
struct Node {
  /// Whether an optional input is given.
  bool has(size_t input) const;
  const Tensor &operator[](size_t input) const;
  /// A tensor without a value, if the input is not given.
  Tensor optional(size_t input) const {
    return has(input) ? inputs[input] : Tensor();
  }
  /// For an optional input that is not supported.
  void refuseInput(size_t input, llvm::StringRef name) const;
  const Tensor &floats(size_t input, int64_t minRank = 0) const;
  const Tensor &indices(size_t input) const;
  /// The elements of an input that is computed from sizes and constants.
  Shape sizes(size_t input) const;
  /// The same for an input of one element.
  Size size(size_t input) const;
  Integers constants(size_t input) const;
  /// Whether an optional output is used.
  bool wants(size_t output) const {
    return output < outputs.size() && outputs[output];
  }

  bool has(llvm::StringRef name) const { return attributes.contains(name); }
  int64_t integer(llvm::StringRef name,
                  std::optional<int64_t> otherwise = {}) const;
  /// For an attribute of which only the default is supported.
  void requireDefault(llvm::StringRef name, int64_t number) const;
  double real(llvm::StringRef name, double otherwise) const;
  std::string text(llvm::StringRef name, llvm::StringRef otherwise) const;
  std::optional<Integers> integers(llvm::StringRef name) const;
  /// A list that was an attribute in earlier opsets and is an input now.
  std::optional<Integers> integers(llvm::StringRef name, size_t input) const;
  /// A tensor, a number or a list of numbers.
  Tensor tensor(llvm::StringRef name) const;
  mlir::Type elementType(llvm::StringRef name) const;

  Emitter &emit;
  Weights &weights;
  int64_t opset;
  /// Whether the model has products. Those fuse only if its reshapes are seen
  /// to keep batches, heads and tokens apart.
  bool isAmongProducts;
  /// One that is left out has no value.
  Tensors inputs;
  llvm::SmallVector<bool> outputs;
  Attributes attributes;
  /// Inlines the graph that an attribute holds, on these inputs.
  llvm::function_ref<Tensors(llvm::StringRef, llvm::ArrayRef<Tensor>)> call;
};

/// An axis from 0 up, for one that may count from the end.
int64_t normalize(int64_t axis, int64_t rank);
/// The same for several, which must differ.
Integers normalize(llvm::ArrayRef<int64_t> axes, int64_t rank);
void requireSameType(llvm::ArrayRef<Tensor> tensors);

/// Where the elements of an operator's results come from.
enum class Source : uint8_t {
  Anywhere,
  /// They are copies of the first input's.
  FirstInput,
  /// They are not negative unless one of some input is.
  MonotonicInputs,
  /// The operator reads or writes numbers of any `Format` itself.
  Quantized,
};

struct Operator {
  /// After its domain and a dot, unless that is the standard one.
  llvm::StringLiteral name;
  size_t maxInputs;
  std::function<Tensors(const Node &)> convert;
  /// Those it understands, separated by spaces. Others are refused.
  llvm::StringLiteral attributes = "";
  Source source = Source::Anywhere;
};

constexpr size_t kVariadic = SIZE_MAX;

llvm::ArrayRef<Operator> getAttentionOperators();
llvm::ArrayRef<Operator> getElementwiseOperators();
llvm::ArrayRef<Operator> getFusedNormOperators();
llvm::ArrayRef<Operator> getIndexingOperators();
llvm::ArrayRef<Operator> getProductOperators();
llvm::ArrayRef<Operator> getQuantizedOperators();
llvm::ArrayRef<Operator> getRecurrenceOperators();
llvm::ArrayRef<Operator> getReductionOperators();
llvm::ArrayRef<Operator> getRotaryOperators();
llvm::ArrayRef<Operator> getRuntimeAttentionOperators();
llvm::ArrayRef<Operator> getScatterOperators();
llvm::ArrayRef<Operator> getShapeOperators();

Tensors einsum(const Node &node);

/// `attn.matmul`, or its like for integers. With `grouped`, `rhs` may have
/// fewer heads.
Tensor multiply(Emitter &emit, const Tensor &lhs, const Tensor &rhs,
                mlir::Type element, bool transposeRhs = false,
                bool grouped = false);
/// The same as in NumPy, where a vector is a matrix of one row or one column.
Tensor multiplyAny(Emitter &emit, Tensor lhs, Tensor rhs,
                   bool transposeRhs = false);
/// `bias` broadcasts to `tensor`, or has no value.
Tensor addBias(Emitter &emit, const Tensor &tensor, const Tensor &bias);
/// The rows of a matrix that `ids` name. A negative one fails the call.
Tensor gatherRows(Emitter &emit, const Tensor &table, const Tensor &ids);
/// A layer or RMS norm along the last dimension. `bias` may have no value.
Tensor normalizeRows(Emitter &emit, const Tensor &input, const Tensor &weight,
                     const Tensor &bias, double epsilon, bool isRms);
/// One operand for each coordinate of the tuples along the last dimension.
llvm::SmallVector<Operand, 2> unpackTuples(Emitter &emit, const Tensor &indices,
                                           int64_t maxLength,
                                           int64_t firstLoop);
/// For the sizes across the axis of a gather or a scatter of elements.
void requireAtMost(Symbols &symbols, const Size &indices, const Size &data);
/// `tensor`, which holds integers, cut to unsigned bytes.
Tensor wrapToBytes(Emitter &emit, const Tensor &tensor);
/// `attn.softmax`.
Tensor softmax(Emitter &emit, const Tensor &scores);

/// One scalar op on operands of its result's type.
template <typename Op, typename... Rest>
Expr apply(Expr first, Rest... rest) {
  Builder &b = first.builder();
  return {b, b.createOrFold<Op>(first.value(), rest.value()...)};
}

/// These give NaN if either side is, as ONNX asks.
Expr maximum(Expr lhs, Expr rhs);
Expr minimum(Expr lhs, Expr rhs);
Expr magnitude(Expr x);

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_NODE_H
