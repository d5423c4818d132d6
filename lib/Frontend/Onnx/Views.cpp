// The Emitter's ways of rearranging a tensor.

#include "lib/Frontend/Onnx/Emitter.h"
#include "lib/Frontend/Onnx/Refuse.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn::import {

static OpFoldResult mixed(Emitter &emitter, const Size &size) {
  if (auto number = emitter.symbols.resolve(size).asConstant())
    return emitter.b.getIndexAttr(*number);
  return emitter.symbols.valueOf(size).value();
}

static SmallVector<OpFoldResult> mixed(Emitter &emitter, ArrayRef<Size> sizes) {
  return llvm::map_to_vector(
      sizes, [&](const Size &size) { return mixed(emitter, size); });
}

Size Emitter::divide(const Size &whole, const Size &parts, const Twine &what) {
  if (auto exact = symbols.resolve(whole).dividedBy(symbols.resolve(parts)))
    return *exact;
  Expr divisor = max(symbols.valueOf(parts), 1);
  Size quotient = symbols.sizeOf(symbols.valueOf(whole) / divisor);
  Expr rebuilt = symbols.valueOf(quotient * parts);
  symbols.require(equal(rebuilt, symbols.valueOf(whole)),
                  what + " of {} does not divide into {}", {whole, parts});
  return quotient;
}

using Groups = SmallVector<ReassociationIndices>;

/// Joins the dimensions of both shapes until they are the same, as [5, 2, 3]
/// and [5, 3, 2] both join into [5, 6].
static std::pair<Groups, Groups> coarsen(ArrayRef<Size> from,
                                         ArrayRef<Size> to) {
  Groups left, right;
  int64_t lastI = 0, lastJ = 0;
  auto cut = [&](int64_t i, int64_t j) {
    left.emplace_back(ArrayRef(loopRange(std::exchange(lastI, i), i)));
    right.emplace_back(ArrayRef(loopRange(std::exchange(lastJ, j), j)));
  };
  // The rest of two equal counts is equal too, unless a common part is 0.
  bool isIdentity = product(from) == product(to);
  auto cancel = [&](ArrayRef<Size> lhs, ArrayRef<Size> rhs) {
    Size part = product(lhs);
    return part == product(rhs) && (isIdentity || part.asConstant());
  };
  for (int64_t i = 1; i < std::ssize(from); ++i)
    for (int64_t j = lastJ + 1; j < std::ssize(to) && lastI < i; ++j)
      if (cancel(from.slice(lastI, i - lastI), to.slice(lastJ, j - lastJ)) ||
          cancel(from.drop_front(i), to.drop_front(j)))
        cut(i, j);
  cut(std::ssize(from), std::ssize(to));
  return {left, right};
}

static Value cutInto(Emitter &emitter, Value source, const Groups &groups,
                     ArrayRef<Size> shape) {
  if (shape.size() == groups.size())
    return source;
  // This refuses a shape that no tensor can have.
  emitter.typeOf(shape, getElementTypeOrSelf(source));
  return attn::expand(emitter.b, source, groups, mixed(emitter, shape));
}

std::optional<Tensor>
Emitter::viewWords(const Tensor &tensor,
                   function_ref<Tensor(const Tensor &)> view) {
  const Packed *found = findPacked(tensor);
  if (!found || found->format->perWord() > 1)
    return std::nullopt;
  Packed source = *found;
  Tensor words = view(source.words);
  return unpack(words, *source.format, words.shape);
}

Tensor Emitter::reshape(const Tensor &tensor, ArrayRef<Size> shape) {
  if (auto result =
          viewWords(tensor, [&](const Tensor &x) { return reshape(x, shape); }))
    return *result;
  RankedTensorType type = typeOf(shape, tensor.element());
  symbols.requireEqual(product(tensor.shape), product(shape),
                       "the numbers of elements");
  if (tensor.known && type.hasStaticShape())
    return fromScalars(tensor.element(), shape, *tensor.known);
  Tensor source = refresh(tensor);
  Shape target = llvm::map_to_vector<4>(
      shape, [&](const Size &size) { return symbols.resolve(size); });
  if (product(target) == 0 || product(source.shape) == 0)
    return withShape(createEmpty(target, tensor.element()), target);

  if (std::optional<Refinement> fine = Refinement::find(source.shape, target)) {
    Value expanded = cutInto(*this, source.value, fine->from, fine->pieces);
    return withShape(collapse(b, expanded, fine->to), target);
  }
  if (source.rank() == 0 || target.empty())
    return reshape(
        reshape(withShape(source.value, Shape(source.rank(), 1)), Size(1)),
        target);
  auto [join, split] = coarsen(source.shape, target);
  Value collapsed = collapse(b, source.value, join);
  return withShape(cutInto(*this, collapsed, split, target), target);
}

Tensor Emitter::transpose(const Tensor &tensor, ArrayRef<int64_t> permutation) {
  if (isIdentityPermutation(permutation))
    return tensor;
  Shape shape;
  for (int64_t axis : permutation)
    shape.push_back(tensor.shape[axis]);
  if (tensor.known)
    return compute(tensor.element(), shape,
                   Operand{tensor, invertPermutationVector(permutation)}, {},
                   [](Point, Elements x) { return x[0]; });
  Value source = refresh(tensor).value;
  auto op = linalg::TransposeOp::create(
      b, source, createEmpty(shape, tensor.element()), permutation);
  return withShape(op->getResult(0), shape);
}

Tensor Emitter::slice(const Tensor &tensor, ArrayRef<Span> spans) {
  if (auto result =
          viewWords(tensor, [&](const Tensor &x) { return slice(x, spans); }))
    return *result;
  Shape firsts, counts, steps;
  for (const Span &span : spans) {
    firsts.push_back(span.first);
    counts.push_back(symbols.resolve(span.count));
    steps.push_back(span.step);
  }
  RankedTensorType type = typeOf(counts, tensor.element());
  auto startsAtEnd = [&](const auto &pair) {
    const auto &[span, size] = pair;
    return span.step > 0 && symbols.resolve(span.first - size) == 0;
  };
  if (llvm::is_contained(counts, 0) ||
      (!type.hasStaticShape() &&
       llvm::any_of(llvm::zip(spans, tensor.shape), startsAtEnd)))
    return type.hasStaticShape()
               ? fromScalars(tensor.element(), counts, {})
               : withShape(createEmpty(counts, tensor.element()), counts);
  if (tensor.known ||
      llvm::any_of(spans, [](const Span &span) { return span.step < 0; }))
    return compute(tensor.element(), counts, {}, tensor,
                   [&](Point point, Elements) {
                     Exprs source;
                     for (auto [span, i] : llvm::zip_equal(spans, point))
                       source.push_back(i * span.step + index(span.first));
                     return read(tensor, source);
                   });
  Value source = refresh(tensor).value;
  return withShape(b.createOrFold<tensor::ExtractSliceOp>(
                       source, mixed(*this, firsts), mixed(*this, counts),
                       mixed(*this, steps)),
                   counts);
}

Tensor Emitter::slice(const Tensor &tensor, int64_t axis, const Span &span) {
  SmallVector<Span, 4> spans;
  for (const Size &size : tensor.shape)
    spans.push_back({0, size});
  spans[axis] = span;
  return slice(tensor, spans);
}

Tensor Emitter::concat(ArrayRef<Tensor> tensors, int64_t axis) {
  Shape shape = tensors.front().shape;
  shape[axis] = 0;
  for (const Tensor &tensor : tensors) {
    if (tensor.shape.size() != shape.size() ||
        tensor.element() != tensors.front().element())
      refuse("the inputs differ in rank or in type");
    for (int64_t i : llvm::seq(tensor.rank()))
      shape[i] = i == axis ? shape[i] + tensor.shape[i]
                           : symbols.requireEqual(shape[i], tensor.shape[i],
                                                  "the sizes across the axis");
  }
  Tensors parts;
  for (const Tensor &tensor : tensors)
    if (tensor.shape[axis] != 0)
      parts.push_back(refresh(tensor));
  if (parts.size() <= 1)
    return parts.empty() ? tensors.front() : parts.front();

  Type element = parts.front().element();
  RankedTensorType type = typeOf(shape, element);
  if (!llvm::all_of(parts, [](const Tensor &x) { return bool(x.known); }) ||
      type.getNumElements() > kMaxKnownElements)
    return withShape(tensor::ConcatOp::create(
                         b, axis,
                         llvm::map_to_vector(
                             parts, [](const Tensor &x) { return x.value; })),
                     shape);
  SmallVector<Value> scalars;
  int64_t rows = computeProduct(type.getShape().take_front(axis));
  for (int64_t row : llvm::seq(axis == 0 ? 1 : rows))
    for (const Tensor &part : parts) {
      size_t length = part.known->size() / (axis == 0 ? 1 : rows);
      llvm::append_range(scalars,
                         ArrayRef(*part.known).slice(row * length, length));
    }
  return fromScalars(element, shape, scalars);
}

} // namespace attn::import
