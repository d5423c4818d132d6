#include "lib/Frontend/Onnx/Branch.h"

#include "lib/Frontend/Onnx/Node.h"

using namespace mlir;

namespace attn::import {

Branch::Branch(Emitter &emit, Expr isTaken)
    : emit(emit), isTaken(isTaken), excuse(emit.symbols.excuse) {
  emit.symbols.excuse = excuse.get() ? *excuse.get() | !isTaken : !isTaken;
}

Size Branch::admit(const Size &size) {
  Symbols &symbols = emit.symbols;
  Size outer = symbols.resolve(size);
  if (outer.asConstant())
    return outer;
  auto [entry, isNew] = sizes.try_emplace(outer);
  if (isNew) {
    Expr inner = select(isTaken, symbols.valueOf(outer), 0);
    entry->second = symbols.isNonNegative(outer)
                        ? symbols.declare(inner, symbols.print(outer))
                        : symbols.sizeOf(inner);
    symbols.suppose(outer, entry->second);
  }
  return entry->second;
}

Tensor Branch::admit(const Tensor &tensor) {
  if (!tensor.value || (tensor.known && tensor.isFloat()))
    return tensor;
  Tensor inner;
  if (tensor.known) {
    auto admitScalar = [&](Value scalar) -> Value {
      Size size = admit(emit.symbols.sizeOf(scalar));
      return size.asConstant()
                 ? scalar
                 : emit.symbols.valueOf(size).to(scalar.getType()).value();
    };
    inner = emit.fromScalars(tensor.element(), tensor.shape,
                             llvm::map_to_vector(*tensor.known, admitScalar));
  } else {
    inner = emit.slice(tensor,
                       llvm::map_to_vector(tensor.shape, [&](const Size &size) {
                         return Span{0, admit(size)};
                       }));
  }
  inner.isNonNegative = tensor.isNonNegative;
  inner.isUnsigned = tensor.isUnsigned;
  inner.format = tensor.format;
  return inner;
}

static Tensor chooseByData(Emitter &emit, const Tensor &condition,
                           const Tensor &ifTrue, const Tensor &ifFalse) {
  for (auto [first, second] : llvm::zip_equal(ifTrue.shape, ifFalse.shape))
    emit.symbols.requireEqual(
        first, second, "as data decides, the sizes that its branches give");
  return emit.map(ifTrue.element(),
                  {emit.reshape(condition, {}), emit.refresh(ifTrue),
                   emit.refresh(ifFalse)},
                  [](Elements x) { return select(x[0], x[1], x[2]); });
}

static Tensor chooseBySizes(Emitter &emit, const Tensor &condition,
                            const Tensor &ifTrue, const Tensor &ifFalse) {
  Symbols &symbols = emit.symbols;
  Expr isTrue(emit.prologue, condition.known->front());
  Shape shape;
  for (auto [first, second] : llvm::zip_equal(ifTrue.shape, ifFalse.shape)) {
    Expr size = symbols.valueOf(first);
    shape.push_back(
        symbols.sizeOf(select(isTrue, size, symbols.valueOf(second))));
  }
  Loops axes = loopRange(0, ifTrue.rank());
  Tensor first = emit.nonEmpty(ifTrue, axes);
  Tensor second = emit.nonEmpty(ifFalse, axes);
  return emit.compute(ifTrue.element(), shape,
                      Operand{emit.reshape(condition, {}), {}}, {first, second},
                      [&](Point point, Elements x) {
                        Expr element = emit.read(first, point);
                        return select(x[0], element, emit.read(second, point));
                      });
}

Tensor choose(Emitter &emit, const Tensor &condition, const Tensor &ifTrue,
              const Tensor &ifFalse) {
  requireSameType({ifTrue, ifFalse});
  if (ifTrue.rank() != ifFalse.rank())
    refuse("its branches give {} and {}, so its condition must be the same for "
           "all inputs",
           emit.print(ifTrue.shape), emit.print(ifFalse.shape));
  Tensor result = condition.known
                      ? chooseBySizes(emit, condition, ifTrue, ifFalse)
                      : chooseByData(emit, condition, ifTrue, ifFalse);
  result.isNonNegative |= ifTrue.isNonNegative && ifFalse.isNonNegative;
  result.isUnsigned = ifTrue.isUnsigned;
  result.format = ifTrue.format;
  return result;
}

} // namespace attn::import
